//! Loads `libucp` once, and keeps it from changing the process around it.

use std::error::Error;
use std::ffi::{CStr, OsStr, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::{env, fs, mem};

use libloading::Library;

use super::sys::{self, Api, Status};
use super::{UcxError, environment};

/// What UCX reads as it loads. Where the program has loaded it already, as MPI does, its own
/// choices stand.
const DEFAULTS: [&CStr; 9] = [
    // Standard output and signal handlers belong to the program.
    c"UCX_LOG_FILE=stderr",
    c"UCX_HANDLE_ERRORS=none",
    c"UCX_DEBUG_SIGNO=0",
    // UCX sees only the staging buffer, which is host memory and is registered once. So it needs no
    // hook on `mmap` or `malloc`, and no GPU module.
    c"UCX_MEM_EVENTS=no",
    c"UCX_MEM_MMAP_HOOK_MODE=none",
    c"UCX_MEM_CUDA_HOOK_MODE=none",
    c"UCX_MEMTYPE_CACHE=no",
    c"UCX_MODULES=^cuda,gda,rocm,ze",
    // It would warn of our default for TCP wherever TCP is not used.
    c"UCX_WARN_UNUSED_ENV_VARS=no",
];

/// UCP's entry points. The first call loads the library.
pub fn api() -> Result<&'static Api, UcxError> {
    static API: OnceLock<Result<Api, UcxError>> = OnceLock::new();
    API.get_or_init(|| load(&library_name())).as_ref().map_err(Clone::clone)
}

fn library_name() -> OsString {
    let named = env::var_os("OUTRIGGER_UCX_LIBRARY").filter(|name| !name.is_empty());
    named.unwrap_or_else(|| "libucp.so.0".into())
}

fn load(name: &OsStr) -> Result<Api, UcxError> {
    // SAFETY: with these defaults, UCX's constructors only read its settings.
    let open = || unsafe { Library::new(name) };
    let library = environment::with_defaults(&DEFAULTS, open).map_err(missing)?;
    // UCX starts threads and registers exit handlers, so it is never unloaded.
    let library = Box::leak(Box::new(library));
    // SAFETY: it has just been leaked, and a library that is not UCP lacks these names.
    let api = unsafe { Api::resolve(library) }.map_err(missing)?;

    let (major, minor, _) = api.version();
    if (major, minor) < sys::API_VERSION {
        return Err(UcxError::TooOld(major, minor));
    }
    Ok(api)
}

fn missing(error: libloading::Error) -> UcxError {
    UcxError::Missing(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

/// The shared library that holds `function`.
fn file_of(function: *const c_void) -> Option<OsString> {
    // SAFETY: the structure is four pointers, and on success the first is to a C string.
    unsafe {
        let mut found = mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(function, &raw mut found) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).to_owned())
    }
}

impl Api {
    pub fn version(&self) -> (u32, u32, u32) {
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: the three pointers are to live integers.
        unsafe { (self.ucp_get_version)(&mut major, &mut minor, &mut release) };
        (major, minor, release)
    }

    /// Whether UCT was built with its assertions, as Debian's is. In doubt, it was.
    pub fn has_assertions(&self) -> bool {
        // No call tells, but the text of an assertion is in the library only if it is checked.
        const ASSERTION: &[u8] = b"comp->count > 0";
        static FOUND: OnceLock<bool> = OnceLock::new();
        *FOUND.get_or_init(|| {
            let image =
                file_of(self.uct_iface_close as *const c_void).and_then(|file| fs::read(file).ok());
            image.is_none_or(|image| image.windows(ASSERTION.len()).any(|text| text == ASSERTION))
        })
    }

    /// Turns a status into a `Result`; `action` completes "UCX could not".
    pub fn check(&self, action: &'static str, status: Status) -> Result<(), UcxError> {
        if status >= sys::OK {
            return Ok(());
        }
        // SAFETY: UCX returns a static C string for every value.
        let status = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        Err(UcxError::Call { action, status: status.to_string_lossy().to_lowercase() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_the_remedy() {
        let message = load("/nowhere/libucp.so.0".as_ref()).err().unwrap().to_string();
        assert!(message.contains("/nowhere/libucp.so.0"), "{message}");
        assert!(message.contains("OUTRIGGER_UCX_LIBRARY"), "{message}");
    }

    #[test]
    fn another_library_is_refused_by_the_name_it_lacks() {
        let message = load("libc.so.6".as_ref()).err().unwrap().to_string();
        assert!(message.contains("ucs_status_string"), "{message}");
    }
}
