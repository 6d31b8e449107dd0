//! The host's ends of the rings in pinned memory. One thread at a time uses each.

mod commands;
mod gfd;
mod mailbox;
mod trigger;

pub(crate) use commands::{CommandReader, CommandWriter};
pub(crate) use gfd::GfdConsumer;
pub(crate) use mailbox::Mailbox;
pub(crate) use trigger::TriggerConsumer;

/// How far ahead of its position a consumer asks for lines that the GPU has written.
const PREFETCH_BYTES: u64 = 4096;
/// The same for lines that it writes, which must fit the first-level cache.
const WRITE_AHEAD_BYTES: u64 = 1024;

#[inline(always)]
fn prefetch(_address: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
            _address as *const i8,
        );
    }
}

/// As [`prefetch`], for a line that is to be written.
#[inline(always)]
fn prefetch_to_write(_address: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above. Processors that lack the instruction skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
