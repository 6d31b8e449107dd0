//! The consumer's end of a trigger FIFO. It never clears a slot: the lap bit tells old from new.

use super::{PREFETCH_BYTES, prefetch};
use outrigger_device::internal::arch::word::{Ordering, at_u64};
use outrigger_shared::ProxyTrigger;
use outrigger_shared::handle::FifoHandle;

const SLOT: u64 = size_of::<ProxyTrigger>() as u64;

#[derive(Clone, Copy)]
pub(crate) struct TriggerConsumer {
    fifo: FifoHandle,
    tail: u64,
}

impl TriggerConsumer {
    /// Takes over a zeroed FIFO whose first position is `start`.
    ///
    /// # Safety
    /// The slots and the tail must outlive every use of the result, and have no other consumer.
    pub unsafe fn new(fifo: FifoHandle, start: u64) -> Self {
        let consumer = Self { fifo, tail: start };
        // Zeroed slots are empty only for a first lap that is even.
        for position in (start..start + fifo.size)
            .filter(|&position| ProxyTrigger::lap(position, fifo.size) == 0)
        {
            // SAFETY: the slot is in the ring.
            unsafe { at_u64(consumer.slot(position) + 8) }
                .store(ProxyTrigger::LAP, Ordering::Relaxed);
        }
        consumer.publish();
        consumer
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> u64 {
        self.fifo.slots + (position & (self.fifo.size - 1)) * SLOT
    }

    /// Triggers popped.
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// A copy of the next trigger, without its lap bit.
    #[inline(always)]
    pub fn peek(&self) -> Option<ProxyTrigger> {
        let slot = self.slot(self.tail);
        // Pairs with the producer's fence and its single store of both words.
        // SAFETY: the slot is in the ring.
        let snd = unsafe { at_u64(slot + 8) }.load(Ordering::Acquire)
            ^ ProxyTrigger::lap(self.tail, self.fifo.size);
        // SAFETY: as above.
        let fst = || unsafe { at_u64(slot) }.load(Ordering::Relaxed);
        (snd & ProxyTrigger::LAP == 0).then(|| ProxyTrigger { fst: fst(), snd })
    }

    /// Moves past the trigger that [`Self::peek`] has found. Its slot stays taken until [`Self::publish`].
    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch(self.slot(self.tail) + PREFETCH_BYTES);
        self.tail += 1;
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<ProxyTrigger> {
        self.peek().inspect(|_| self.advance())
    }

    /// Frees the slots popped so far. Pairs with the producers' acquire of the tail.
    #[inline]
    pub fn publish(&self) {
        // SAFETY: the creator vouched for the tail.
        unsafe { at_u64(self.fifo.tail) }.store(self.tail, Ordering::Release);
    }
}
