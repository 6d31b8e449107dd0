//! Loaded modules. They stay for the life of the process, as their images do.

use super::api::{Current, Handle, call};
use crate::backend::call::{Code, Grid};
use crate::backend::{libcuda, ptx};
use crate::error::{Error, Result};
use crate::os::cores;
use cust::sys::{self, CUcontext, CUfunction, CUjit_option, CUmodule};
use outrigger_shared::LAYOUT_VERSION;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

/// `CU_JIT_SPLIT_COMPILE`: the threads that compile a module. The machine code is the same.
const JIT_SPLIT_COMPILE: u32 = 34;
const SPLIT_COMPILE_VERSION: u32 = 13_000;
/// All of a host's ranks may be compiling at once.
const MAX_JIT_THREADS: usize = 16;

/// Shapes are unbounded, as dynamic shared memory is part of one.
const MAX_REMEMBERED: usize = 128;

/// A kernel, made ready for blocks of one shape.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub handle: Handle<CUfunction>,
    /// How many such blocks a multiprocessor holds; never 0.
    pub per_multiprocessor: u32,
}

impl Function {
    /// The bytes in each parameter. The context must be current.
    pub fn parameter_sizes(self) -> Result<Vec<usize>> {
        type Query = unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> u32;
        // SAFETY: this is the type in `cuda.h`.
        let query = unsafe { libcuda::function::<Query>("cuFuncGetParamInfo") }?;
        let size_of = |index| {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the function is loaded. The driver refuses an index past the last.
            let code = unsafe { query(self.handle.0, index, &raw mut offset, &raw mut size) };
            (code == 0).then_some(size)
        };
        Ok((0..).map_while(size_of).collect())
    }
}

/// Empty until the module is loaded.
type Slot = Arc<Mutex<Option<Handle<CUmodule>>>>;

/// The driver can take seconds to compile a module. Meanwhile only that module's slot is locked, so
/// other modules' kernels still launch. The two tables' locks are taken last, and never over a call.
pub(super) struct Modules {
    /// The GPU can start a kernel while the one before it runs.
    can_chain: bool,
    /// By the address of their images.
    modules: Mutex<HashMap<usize, Slot>>,
    functions: Mutex<Vec<([usize; 6], Function)>>,
}

fn find(module: Handle<CUmodule>, name: &str) -> Result<Handle<CUfunction>> {
    let text = CString::new(name)
        .map_err(|_| Error::Invalid(format!("{name:?} is not a kernel's name")))?;
    let mut function = ptr::null_mut();
    // SAFETY: the module is loaded, and the name ends in a zero.
    let found = unsafe { call!(cuModuleGetFunction(&raw mut function, module.0, text.as_ptr())) };
    found.map_err(|error| Error::Invalid(format!("the module has no kernel {name}: {error}")))?;
    Ok(Handle(function))
}

/// The machine code that the build embedded, if it was made of this PTX.
fn machine_code(ptx: &[u8]) -> Option<&'static [u8]> {
    static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/fatbin"));
    let (hash, fatbin) = EMBEDDED.split_first_chunk::<32>()?;
    (Sha256::digest(ptx)[..] == hash[..]).then_some(fatbin)
}

fn load(image: &[u8], can_chain: bool) -> Result<Handle<CUmodule>> {
    // A cubin or a fatbin is not text.
    let text = str::from_utf8(image).unwrap_or_default();
    let assembled = machine_code(image).and_then(|fatbin| {
        // It may be for other GPUs, or too new for the driver.
        let loaded = load_image(fatbin.to_vec(), "");
        loaded.inspect_err(|error| tracing::debug!(%error, "the driver compiles the kernels")).ok()
    });
    let module = match assembled {
        Some(module) => module,
        None => {
            let chained = can_chain.then(|| ptx::with_dependent_launch(text)).flatten();
            load_image(chained.map_or_else(|| image.to_vec(), String::into_bytes), text)?
        }
    };
    // Loading a kernel later, lazily, could block behind one that waits for it.
    for entry in ptx::entries(text) {
        find(module, entry)?;
    }
    Ok(module)
}

/// `text` is the PTX that an error is explained by, if any.
fn load_image(mut bytes: Vec<u8>, text: &str) -> Result<Handle<CUmodule>> {
    bytes.push(0);
    let (mut module, mut log) = (ptr::null_mut(), [0u8; 2048]);
    let mut options = [
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER as u32,
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES as u32,
        JIT_SPLIT_COMPILE,
    ];
    let threads = cores::available().min(MAX_JIT_THREADS);
    let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void, threads as _];
    let count = if libcuda::version()? >= SPLIT_COMPILE_VERSION { 3 } else { 2 };
    // SAFETY: the image ends in a zero, and the log is as long as the options say.
    let loaded = unsafe {
        call!(cuModuleLoadDataEx(
            &raw mut module,
            bytes.as_ptr().cast(),
            count,
            options.as_mut_ptr().cast(),
            values.as_mut_ptr()
        ))
    };
    loaded.map_err(|mut error| {
        if let (Error::Cuda { message, .. }, Ok(log)) =
            (&mut error, CStr::from_bytes_until_nul(&log))
        {
            *message = format!("{message} {}", log.to_string_lossy()).trim_end().into();
            if let Some(target @ 81..) = ptx::target(text) {
                *message += &format!("; this module was compiled for sm_{target} and later GPUs");
            }
        }
        error
    })?;
    Ok(Handle(module))
}

/// `<outrigger/device.cuh>` leaves an empty kernel, `outrigger::detail::layout<VERSION>`, in a module.
fn check_header(function: Handle<CUfunction>, name: &str) -> Result<()> {
    let mut module = ptr::null_mut();
    // SAFETY: the function is loaded.
    unsafe { call!(cuFuncGetModule(&raw mut module, function.0)) }?;
    let marker = format!("_ZN9outrigger6detail6layoutILj{LAYOUT_VERSION}EEEvv");
    find(Handle(module), &marker).map(drop).map_err(|_| {
        Error::Invalid(format!(
            "{name} was not compiled with the <outrigger/device.cuh> of this version of Outrigger, \
             whose layouts are number {LAYOUT_VERSION}; compile it again"
        ))
    })
}

/// Makes a kernel ready for `grid`'s blocks.
fn prepare(handle: Handle<CUfunction>, name: &str, grid: Grid) -> Result<Function> {
    let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let (mut allowed, mut blocks) = (0, 0);
    // SAFETY: the function is loaded.
    unsafe {
        call!(cuFuncGetAttribute(&raw mut allowed, limit, handle.0))?;
        if grid.shared_bytes <= allowed as usize
            || call!(cuFuncSetAttribute(handle.0, limit, grid.shared_bytes as i32)).is_ok()
        {
            call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &raw mut blocks,
                handle.0,
                grid.threads as i32,
                grid.shared_bytes
            ))?;
        }
    }
    if blocks == 0 {
        let Grid { threads, shared_bytes, .. } = grid;
        return Err(Error::not_resident(format!(
            "a block of {name} with {threads} threads and {shared_bytes} bytes of dynamic shared memory does not fit on a multiprocessor; \
             #[kernel(max_threads = {threads})] limits its registers"
        )));
    }
    Ok(Function { handle, per_multiprocessor: blocks as u32 })
}

impl Modules {
    pub fn new(can_chain: bool) -> Self {
        Self { can_chain, modules: Mutex::default(), functions: Mutex::default() }
    }

    /// It makes no CUDA call for a function that it remembers.
    pub fn function(&self, context: Handle<CUcontext>, code: Code, grid: Grid) -> Result<Function> {
        let Code { name, image, signature, loaded, uses_header } = code;
        let prepare = |function| {
            if uses_header {
                check_header(function, name)?;
            }
            prepare(function, name, grid)
        };
        if let Some(function) = loaded {
            // It is not remembered, since its owner may unload it.
            let _current = Current::new(context)?;
            return prepare(Handle(function as CUfunction));
        }
        let image = image.ok_or_else(|| {
            Error::unavailable(format!(
                "the kernel {name} has no PTX; its crate's build.rs must call \
                 outrigger_build::Ptx::new().build()"
            ))
        })?;
        // A launch looks up ten kernels of a few dozen, which is quicker by address than by hash.
        let key = [
            image.as_ptr() as usize,
            name.as_ptr() as usize,
            name.len(),
            signature.map_or(0, |signature| signature.hash as usize),
            grid.threads,
            grid.shared_bytes,
        ];
        if let Some((_, function)) = self.functions.lock().iter().find(|(known, _)| *known == key) {
            return Ok(*function);
        }
        if let Some(signature) = signature {
            let text = str::from_utf8(image).unwrap_or_default();
            let refuse = |why| Error::Invalid(format!("{name} cannot run on a GPU: {why}"));
            signature.check(text, name).map_err(refuse)?;
        }

        let _current = Current::new(context)?;
        let slot = self.modules.lock().entry(image.as_ptr() as usize).or_default().clone();
        // Held to the end: two threads that both raised a kernel's limit on shared memory could
        // otherwise leave it at the lower value.
        let mut slot = slot.lock();
        let module = match *slot {
            Some(module) => module,
            None => *slot.insert(load(image, self.can_chain)?),
        };
        let function = prepare(find(module, name)?)?;

        let mut functions = self.functions.lock();
        if functions.len() == MAX_REMEMBERED {
            functions.clear();
        }
        functions.push((key, function));
        Ok(function)
    }
}
