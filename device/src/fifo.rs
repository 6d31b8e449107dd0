//! The raw FIFO, whose triggers go to the user's own handler on the host.

use crate::arch::{self, Order, Scope};
use crate::caller::Thread;
use crate::pace::Pace;
use crate::queue::{Lanes, trigger};
use crate::watch::{Waiting, Watch};
use outrigger_shared::handle::FifoHandle;
use outrigger_shared::state::FifoState;
use outrigger_shared::{Cause, Fault, Limit, Operation, ProxyTrigger, field};

/// A FIFO of 127-bit messages to a closure on the host. Any number of threads may push.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fifo {
    pub(crate) handle: FifoHandle,
    pub(crate) watch: Watch,
    /// Its addresses live only as long as the launch.
    pub(crate) local: core::marker::PhantomData<*const ()>,
}

impl Fifo {
    /// The same FIFO, with another bound on its waits.
    #[inline(always)]
    #[must_use]
    pub fn with_limit(mut self, limit: impl Into<Limit>) -> Self {
        self.watch.limit = limit.into();
        self
    }

    /// Waits for room, publishes `message`, and returns its position. The handler sees the
    /// thread's earlier writes. The top bit of `snd` is the FIFO's own, and must be clear.
    #[inline(always)]
    pub fn push(self, message: ProxyTrigger) -> Result<u64, Fault> {
        if message.snd & ProxyTrigger::LAP != 0 {
            return Err(self.watch.raise(
                Cause::TooLarge,
                Waiting::new(Operation::Push, None, 0),
                0,
                0,
            ));
        }
        let lanes = Lanes::with_key::<Thread>(self.handle.state);
        let order =
            if lanes.fence_acquires(Scope::System) { Order::Relaxed } else { Order::Acquire };
        // SAFETY: the launch holds the FIFO.
        unsafe {
            let reserve = || {
                Ok((trigger::claim(self.handle, lanes.count), trigger::replica(self.handle, order)))
            };
            trigger::push(self.handle, self.watch, lanes, message, Scope::System, reserve)
        }
    }

    /// Waits until the handler has returned from the message at `position`.
    #[inline(always)]
    pub fn sync(self, position: u64) -> Result<(), Fault> {
        let doing = Waiting::new(Operation::Sync, None, 0);
        let least = position.wrapping_add(1);
        // SAFETY: the launch holds the FIFO.
        let tail = || unsafe { trigger::tail(self.handle) };
        let (asked, kept) = (arch::cycles(), field!(self.handle.state, FifoState, pace));
        // SAFETY: the launch holds the FIFO.
        let pace = Pace(unsafe { arch::load_u32(kept, Order::Relaxed, Scope::Gpu) });
        pace.wait(asked);
        let found = tail() >= least;
        // SAFETY: the launch holds the FIFO.
        unsafe { arch::store_u32(kept, pace.after(found).0, Scope::Gpu) };
        if found { Ok(()) } else { self.watch.wait(doing, least, 64, tail).map(drop) }
    }

    /// Whether [`Self::sync`] would return at once.
    #[inline(always)]
    pub fn poll(self, position: u64) -> Result<bool, Fault> {
        // SAFETY: the launch holds the FIFO.
        Ok(unsafe { trigger::tail(self.handle) } > position
            || self.watch.polled().map(|()| false)?)
    }
}
