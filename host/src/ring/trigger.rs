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

    /// Up to `most` slots from the tail on, as far as they lie in a row.
    #[inline(always)]
    pub fn row(&self, most: u64) -> Row {
        let (at, to_end) =
            (self.slot(self.tail), self.fifo.size - (self.tail & (self.fifo.size - 1)));
        Row {
            at,
            end: at + most.min(to_end) * SLOT,
            lap: ProxyTrigger::lap(self.tail, self.fifo.size),
        }
    }

    /// Moves up to where `row` is. The slots stay taken until [`Self::publish`].
    #[inline(always)]
    pub fn catch_up(&mut self, row: Row) {
        self.tail += (row.at - self.slot(self.tail)) / SLOT;
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<ProxyTrigger> {
        self.row(1).peek()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<ProxyTrigger> {
        let mut row = self.row(1);
        let trigger = row.next()?;
        self.catch_up(row);
        Some(trigger)
    }

    /// Frees the slots popped so far. Pairs with the producers' acquire of the tail.
    #[inline]
    pub fn publish(&self) {
        // SAFETY: the creator vouched for the tail.
        unsafe { at_u64(self.fifo.tail) }.store(self.tail, Ordering::Release);
    }
}

/// A place in a FIFO, small enough that a loop keeps it in registers.
pub(crate) struct Row {
    at: u64,
    end: u64,
    lap: u64,
}

impl Row {
    /// A copy of the next trigger, without its lap bit.
    #[inline(always)]
    pub fn peek(&self) -> Option<ProxyTrigger> {
        if self.at == self.end {
            return None;
        }
        // Pairs with the producer's fence and its single store of both words.
        // SAFETY: the slot is in the ring.
        let snd = unsafe { at_u64(self.at + 8) }.load(Ordering::Acquire) ^ self.lap;
        // SAFETY: as above.
        let fst = || unsafe { at_u64(self.at) }.load(Ordering::Relaxed);
        (snd & ProxyTrigger::LAP == 0).then(|| ProxyTrigger { fst: fst(), snd })
    }

    /// Moves past the trigger that [`Self::peek`] has found.
    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch(self.at + PREFETCH_BYTES);
        self.at += SLOT;
    }
}

impl Iterator for Row {
    type Item = ProxyTrigger;

    #[inline(always)]
    fn next(&mut self) -> Option<ProxyTrigger> {
        self.peek().inspect(|_| self.advance())
    }
}
