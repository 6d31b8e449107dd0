//! Shows UCX environment variables that the process does not have.
//!
//! UCX installs signal handlers and patches `mmap` while it loads, before any call could tell it
//! not to, and reads only the environment to decide. `setenv` may free an array that another thread
//! is reading. So `environ` is pointed at a longer copy for a moment, and no copy is ever freed.

use std::env;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Every copy made so far, as addresses. The lock also keeps two calls from overlapping.
static COPIES: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());

/// Runs `call` with `defaults`, each `NAME=value`, for the variables that the user has not set.
pub fn with_defaults<T>(defaults: &[&'static CStr], call: impl FnOnce() -> T) -> T {
    let mut copies = COPIES.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the C library defines `environ` as one pointer.
    let current = unsafe { &environ };
    let original = current.load(Ordering::Relaxed);

    let mut copy = Vec::new();
    // SAFETY: the array ends with a null, and whoever changes the environment must see to it that
    // no other thread reads it meanwhile.
    let entries = (0..).map_while(|index| unsafe { original.wrapping_add(index).as_ref() });
    for entry in entries.take_while(|entry| !entry.is_null()) {
        copy.push(entry.expose_provenance());
    }
    // The first entry of a name is the one that counts, so the user's come before ours.
    copy.extend(defaults.iter().map(|entry| entry.as_ptr().expose_provenance()));
    copy.push(0);
    let index = copies.iter().position(|old| *old == copy).unwrap_or_else(|| {
        copies.push(copy);
        copies.len() - 1
    });

    // Pairs with the address dependency in another thread's `getenv`.
    current.store(copies[index].as_mut_ptr().cast(), Ordering::Release);
    let result = call();
    let ours = copies[index].as_mut_ptr().cast();
    // If `call` set a variable, the C library has made an array of its own, which stays.
    let _ = current.compare_exchange(ours, original, Ordering::Release, Ordering::Relaxed);
    result
}

/// Whether the user has set `UCX_<name>`.
pub fn is_set(name: &CStr) -> bool {
    // Without the lock, another thread's defaults could pass for the user's.
    let _no_defaults = COPIES.lock();
    env::var_os(format!("UCX_{}", name.to_string_lossy())).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_show_only_during_the_call_and_yield_to_the_user() {
        let path = env::var_os("PATH").unwrap();
        let read = || (env::var("OUTRIGGER_A_DEFAULT").ok(), env::var_os("PATH").unwrap());
        let during = with_defaults(&[c"OUTRIGGER_A_DEFAULT=1", c"PATH=ours"], read);
        assert_eq!(during, (Some("1".to_owned()), path.clone()));
        assert_eq!(read(), (None, path));
    }

    #[test]
    fn another_threads_default_is_not_taken_for_the_users() {
        let asker = with_defaults(&[c"UCX_OUTRIGGER_DEFAULT=1"], || {
            let asker = std::thread::spawn(|| is_set(c"OUTRIGGER_DEFAULT"));
            std::thread::sleep(std::time::Duration::from_millis(20));
            asker
        });
        assert!(!asker.join().unwrap());
    }
}
