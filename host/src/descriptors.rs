//! Room for file descriptors.

use std::os::fd::RawFd;

/// How many descriptors to leave for the rest of the program.
const HEADROOM: libc::rlim_t = 512;

/// Raises this process's soft limit on descriptors, within the hard one, if `newest` is near it.
///
/// The usual soft limit of 1,024 is too low for one connection to each of 1,024 ranks, or for one
/// descriptor to each of 1,024 shared windows.
pub(crate) fn keep_headroom(newest: RawFd) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    let wanted = newest as libc::rlim_t + HEADROOM;
    // SAFETY: both calls get a pointer to a live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0
            && limit.rlim_cur < wanted.min(limit.rlim_max)
        {
            limit.rlim_cur = (2 * wanted).min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
