//! The CPU's atomics, by address. Simulated kernels and the proxy both reach shared words through
//! these, so that loom can stand in for them: the `model` crate replaces this file.

use core::sync::atomic::{AtomicU32, AtomicU64};

pub use core::sync::atomic::{Ordering, fence};
pub use outrigger_sim::thread::relax;

#[inline(always)]
pub unsafe fn at_u32<'a>(address: u64) -> &'a AtomicU32 {
    // SAFETY: the caller vouches for the address, for as long as it uses the result.
    unsafe { AtomicU32::from_ptr(address as *mut u32) }
}

#[inline(always)]
pub unsafe fn at_u64<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: the caller vouches for the address, for as long as it uses the result.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}
