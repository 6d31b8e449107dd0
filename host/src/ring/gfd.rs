//! The consumer's end of one GFD queue. Credit goes back through the mover, not from here.

use super::{WRITE_AHEAD_BYTES, prefetch_to_write};
use outrigger_device::internal::arch::word::{Ordering, at_u64};
use outrigger_shared::Gfd;

#[derive(Clone, Copy)]
pub(crate) struct GfdConsumer {
    slots: u64,
    mask: u32,
    next: u32,
}

impl GfdConsumer {
    /// Takes over a zeroed queue of `size` slots whose first index is `start`.
    ///
    /// # Safety
    /// The slots must outlive every use of the result, and have no other consumer.
    pub unsafe fn new(slots: u64, size: u32, start: u32) -> Self {
        Self { slots, mask: size - 1, next: start }
    }

    /// The index of the next descriptor.
    pub fn next(&self) -> u32 {
        self.next
    }

    #[inline(always)]
    fn slot(&self) -> u64 {
        self.slots + u64::from(self.next & self.mask) * size_of::<Gfd>() as u64
    }

    /// Whether the next descriptor has begun to arrive.
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        // SAFETY: the slot is in the ring.
        unsafe { at_u64(self.slot()) }.load(Ordering::Relaxed) & 1 != 0
    }

    /// A copy of the next slot, of which some words may not have come yet.
    #[inline(always)]
    pub fn peek(&self) -> Gfd {
        let slot = self.slot();
        // Pairs with the producer's fence before its stores.
        Gfd(std::array::from_fn(|word| {
            // SAFETY: the slot is in the ring.
            unsafe { at_u64(slot + 8 * word as u64) }.load(Ordering::Acquire)
        }))
    }

    /// Clears the slot, which was complete, and moves past it. The release of the command that
    /// returns its credit orders that before the producer's next write.
    #[inline(always)]
    pub fn advance(&mut self) {
        let slot = self.slot();
        prefetch_to_write(slot + 2 * WRITE_AHEAD_BYTES);
        // SAFETY: the slot is in the ring.
        (0..8).for_each(|word| unsafe { at_u64(slot + 8 * word) }.store(0, Ordering::Relaxed));
        self.next = self.next.wrapping_add(1);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Gfd> {
        Some(self.peek()).filter(Gfd::is_complete).inspect(|_| self.advance())
    }
}
