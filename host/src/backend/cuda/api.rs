//! Calls into the driver, through `cust`'s bindings.
//!
//! Their `CUresult` is a Rust enum, for which a code newer than the crate would be undefined
//! behaviour. So every call is made through a pointer that returns the code as an integer.

use crate::error::{Error, Result};
use cust::sys::{self, CUresult};
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::LazyLock;

pub(super) const NOT_READY: u32 = CUresult::CUDA_ERROR_NOT_READY as u32;

pub(super) trait DriverFunction {
    type Untyped;
    fn untyped(self) -> Self::Untyped;
}

macro_rules! driver_functions {
    () => {};
    ($First:ident $($Rest:ident)*) => {
        impl<$First, $($Rest),*> DriverFunction for unsafe extern "C" fn($First, $($Rest),*) -> CUresult {
            type Untyped = unsafe extern "C" fn($First, $($Rest),*) -> u32;

            fn untyped(self) -> Self::Untyped {
                // SAFETY: the enum is `repr(u32)`, so the two have one ABI.
                unsafe { std::mem::transmute::<Self, Self::Untyped>(self) }
            }
        }
        driver_functions!($($Rest)*);
    };
}
driver_functions!(A B C D E F G H I J K);

/// Calls a function of `cust::sys`, giving a [`Result`]. It needs `unsafe`.
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let typed: unsafe extern "C" fn($(call!(@inferred $argument)),*) -> _ = cust::sys::$function;
        $crate::backend::cuda::api::check(stringify!($function), $crate::backend::cuda::api::DriverFunction::untyped(typed)($($argument),*))
    }};
}
pub(super) use call;

pub(super) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    let message = unsafe {
        LATE.error_string.map(|describe| describe(code, &raw mut text));
        if text.is_null() {
            "unknown error".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    };
    Err(Error::Cuda { call, code, message })
}

/// Turns the result of a query into whether the work is done.
pub(super) fn is_ready(query: Result<()>) -> Result<bool> {
    match query {
        Err(Error::Cuda { code: NOT_READY, .. }) => Ok(false),
        other => other.map(|()| true),
    }
}

/// `CUgraphEdgeData`.
#[repr(C)]
pub(super) struct EdgeData {
    pub from_port: u8,
    pub to_port: u8,
    pub kind: u8,
    pub reserved: [u8; 5],
}

type WriteValue<T> = unsafe extern "C" fn(sys::CUstream, u64, T, u32) -> u32;
type AddEdges = unsafe extern "C" fn(
    sys::CUgraph,
    *const sys::CUgraphNode,
    *const sys::CUgraphNode,
    *const EdgeData,
    usize,
) -> u32;

/// Functions that `cust` lacks or mistypes, and that an old driver may lack too.
pub(super) struct Late {
    error_string: Option<unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32>,
    pub write_u32: Option<WriteValue<u32>>,
    pub write_u64: Option<WriteValue<u64>>,
    pub add_edges: Option<AddEdges>,
}

pub(super) static LATE: LazyLock<Late> = LazyLock::new(|| {
    /// `F` must be the type of the driver's function of that name.
    unsafe fn find<F>(name: &CStr) -> Option<F> {
        // SAFETY: the library is linked, so it stays loaded; the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(
                libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD),
                name.as_ptr(),
            );
            (!address.is_null()).then(|| std::mem::transmute_copy::<*mut c_void, F>(&address))
        }
    }
    // SAFETY: the types are those of `cuda.h`.
    unsafe {
        Late {
            error_string: find(c"cuGetErrorString"),
            write_u32: find(c"cuStreamWriteValue32_v2"),
            write_u64: find(c"cuStreamWriteValue64_v2"),
            add_edges: find(c"cuGraphAddDependencies_v2"),
        }
    }
});

/// One of the driver's objects, which any thread may use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Handle<T>(pub T);

// SAFETY: the driver locks its objects itself; graphs, which it does not, are behind a mutex.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// While this lives, a context is current, and another thread's stream capture forbids none of
/// this thread's calls. Dropping it puts the thread back as it was.
pub(super) struct Current {
    capture_mode: sys::CUstreamCaptureMode,
    this_thread: std::marker::PhantomData<*const ()>,
}

impl Current {
    pub fn new(context: Handle<sys::CUcontext>) -> Result<Self> {
        let mut capture_mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained for good.
        unsafe {
            call!(cuCtxPushCurrent_v2(context.0))?;
            log_failure(call!(cuThreadExchangeStreamCaptureMode(&raw mut capture_mode)));
        }
        Ok(Self { capture_mode, this_thread: std::marker::PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: these undo what `new` did, on the same thread.
        unsafe {
            log_failure(call!(cuThreadExchangeStreamCaptureMode(&raw mut self.capture_mode)));
            log_failure(call!(cuCtxPopCurrent_v2(ptr::null_mut())));
        }
    }
}

/// For calls in `drop`, which has nobody to return an error to.
pub(super) fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a CUDA call failed while cleaning up");
    }
}
