//! Asks the NVIDIA driver what it has. It is loaded at run time, so a build without CUDA can ask too.

use libloading::Library;
use std::error::Error;
use std::ffi::{CStr, c_char, c_int};

pub struct Survey {
    /// The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
    pub cuda: i32,
    pub gpus: Vec<Gpu>,
}

pub struct Gpu {
    pub name: String,
    pub capability: (i32, i32),
    pub multiprocessors: i32,
    pub memory_bytes: usize,
    /// The other GPUs whose memory it can map.
    pub peers: Vec<i32>,
}

pub enum Trouble {
    NotInstalled(String),
    NoGpu,
    Call(String),
}

// From cuda.h.
const ERROR_NO_DEVICE: c_int = 100;
const MULTIPROCESSOR_COUNT: c_int = 16;
const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;

/// Calls the driver's function `$name`, whose parameters have the types given.
macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr => $type:ty),*)) => {
        match $driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name)) {
            Ok(function) => outcome($driver, stringify!($name), function($($argument),*)),
            Err(_) => Err(Trouble::Call(format!("the driver has no {}", stringify!($name)))),
        }
    };
}

pub fn survey() -> Result<Survey, Trouble> {
    // SAFETY: the driver's initialisers ask nothing of the process that loads it.
    let driver = unsafe { Library::new("libcuda.so.1") }.map_err(|error| {
        Trouble::NotInstalled(error.source().map_or(error.to_string(), ToString::to_string))
    })?;
    // It starts threads, so it must stay loaded.
    let driver = &*Box::leak(Box::new(driver));
    let (mut cuda, mut count) = (0, 0);
    // SAFETY: these are the signatures in cuda.h, and the pointers are to live integers.
    unsafe {
        call!(driver.cuInit(0 => u32))?;
        call!(driver.cuDriverGetVersion(&raw mut cuda => *mut c_int))?;
        call!(driver.cuDeviceGetCount(&raw mut count => *mut c_int))?;
    }
    let device = |ordinal| {
        let mut device = 0;
        // SAFETY: as above.
        unsafe { call!(driver.cuDeviceGet(&raw mut device => *mut c_int, ordinal => c_int)) }?;
        Ok(device)
    };
    let devices = (0..count).map(device).collect::<Result<Vec<_>, _>>()?;
    let gpus = devices.iter().map(|&device| describe(driver, device, &devices));
    Ok(Survey { cuda, gpus: gpus.collect::<Result<_, _>>()? })
}

fn describe(driver: &Library, device: c_int, all: &[c_int]) -> Result<Gpu, Trouble> {
    let (mut name, mut memory_bytes, mut peers) = ([0u8; 128], 0, Vec::new());
    // SAFETY: these are the signatures in cuda.h, and `name` is longer than the length given.
    unsafe {
        call!(driver.cuDeviceGetName(name.as_mut_ptr() => *mut u8, 127 => c_int, device => c_int))?;
        call!(driver.cuDeviceTotalMem_v2(&raw mut memory_bytes => *mut usize, device => c_int))?;
    }
    let ask = |function: &str, first: c_int, second: c_int| {
        let mut answer = 0;
        // SAFETY: both functions that are asked have this signature.
        let code = unsafe {
            driver
                .get::<unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int>(function)
                .map(|function| function(&raw mut answer, first, second))
        };
        let code = code.map_err(|_| Trouble::Call(format!("the driver has no {function}")))?;
        outcome(driver, function, code).map(|()| answer)
    };
    for (ordinal, &other) in (0..).zip(all) {
        if other != device && ask("cuDeviceCanAccessPeer", device, other)? != 0 {
            peers.push(ordinal);
        }
    }
    let attribute = |which| ask("cuDeviceGetAttribute", which, device);
    Ok(Gpu {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        capability: (attribute(CAPABILITY_MAJOR)?, attribute(CAPABILITY_MINOR)?),
        multiprocessors: attribute(MULTIPROCESSOR_COUNT)?,
        memory_bytes,
        peers,
    })
}

fn outcome(driver: &Library, function: &str, code: c_int) -> Result<(), Trouble> {
    match code {
        0 => return Ok(()),
        ERROR_NO_DEVICE => return Err(Trouble::NoGpu),
        _ => {}
    }
    let mut words = std::ptr::null();
    // SAFETY: this is the signature in cuda.h. It leaves `words` null, or points it at a static string.
    let words = unsafe {
        type Explain = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
        if let Ok(explain) = driver.get::<Explain>("cuGetErrorString") {
            explain(code, &raw mut words);
        }
        if words.is_null() { c"no reason given" } else { CStr::from_ptr(words) }
    };
    Err(Trouble::Call(format!(
        "{function} failed: {} (CUDA error {code})",
        words.to_string_lossy()
    )))
}
