//! The consumer's end of one GFD queue. Credit goes back through the mover, not from here.

use super::{PREFETCH_BYTES, prefetch};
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

    /// A copy of the next descriptor, once all its words have come. Clears the slot; the release
    /// of the command that returns its credit orders that before the producer's next write.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Gfd> {
        let slot = self.slot();
        // SAFETY: the slot is in the ring.
        let word = |index: usize| unsafe { at_u64(slot + 8 * index as u64) };
        // Pairs with the producer's fence before its stores.
        let gfd = Gfd(std::array::from_fn(|index| word(index).load(Ordering::Acquire)));
        if !gfd.is_complete() {
            return None;
        }
        prefetch(slot + PREFETCH_BYTES);
        (0..8).for_each(|index| word(index).store(0, Ordering::Relaxed));
        self.next = self.next.wrapping_add(1);
        Some(gfd)
    }
}
