//! A raw FIFO's memory, and the thread that runs the user's closure on it.

use crate::backend::Device;
use crate::backoff::Backoff;
use crate::error::{Error, Result};
use crate::health::Health;
use crate::region::{Location, Region};
use crate::ring::TriggerConsumer;
use crate::seat::Seat;
use outrigger_device::internal::arch::word::at_u64;
use outrigger_shared::handle::FifoHandle;
use outrigger_shared::state::FifoState;
use outrigger_shared::{Cause, ProxyTrigger, field};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The tail has the first line of the pinned memory to itself.
const SLOTS_OFFSET: u64 = 128;
/// The tail is published after this many messages, or when there are no more.
const BATCH: u32 = 512;
/// How long a drop waits for a closure that may be stuck, once the communicator has faulted.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) struct Handler {
    pub seat: Arc<Seat>,
    pub handle: FifoHandle,
    _memory: [Arc<Region>; 2],
    quit: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

fn consume(
    mut fifo: TriggerConsumer,
    mut handle: impl FnMut(ProxyTrigger),
    quit: &AtomicBool,
    health: &Health,
    eager: Duration,
) {
    let mut backoff = Backoff::new(eager);
    while !health.is_over() {
        // Pairs with the release in `drop`: what was pushed before is still handled.
        let (last_round, before) = (quit.load(Ordering::Acquire), fifo.tail());
        for _ in 0..BATCH {
            let Some(message) = fifo.pop() else { break };
            handle(message);
        }
        if fifo.tail() != before {
            fifo.publish();
            backoff.reset();
        } else if last_round {
            return;
        } else {
            backoff.idle();
        }
    }
}

impl Handler {
    pub fn start(
        seat: Arc<Seat>,
        device: &Device,
        slots: u64,
        handle: impl FnMut(ProxyTrigger) + Send + 'static,
    ) -> Result<Self> {
        let pinned =
            Arc::new(device.allocate(
                SLOTS_OFFSET + slots * size_of::<ProxyTrigger>() as u64,
                Location::Host,
            )?);
        let state = Arc::new(device.allocate(size_of::<FifoState>() as u64, Location::Gpu)?);
        let fifo = FifoHandle {
            slots: pinned.address + SLOTS_OFFSET,
            size: slots,
            state: state.address,
            tail: pinned.address,
        };
        let start = seat.settings.counts_start_at;
        for word in [field!(fifo.state, FifoState, head), field!(fifo.state, FifoState, replica)] {
            // SAFETY: the word is in the new state.
            unsafe { device.write(word, Location::Gpu, &start.to_le_bytes()) }?;
        }
        // SAFETY: the ring is new, and the thread holds it.
        let consumer = unsafe { TriggerConsumer::new(fifo, start) };
        let quit = Arc::new(AtomicBool::new(false));
        let held = (pinned.clone(), quit.clone(), seat.health.clone(), device.clone());
        let thread =
            thread::Builder::new().name(format!("fifo-{}", seat.handle.rank)).spawn(move || {
                let (_ring, quit, health, device) = held;
                device.move_thread_near();
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| {
                    consume(consumer, handle, &quit, &health, device.eagerness())
                })) {
                    let text = panic
                        .downcast_ref::<&str>()
                        .copied()
                        .or(panic.downcast_ref::<String>().map(String::as_str));
                    health.fail(Cause::HandlerPanic, text.unwrap_or_default());
                }
            });
        let thread = Some(thread.map_err(|error| Error::system("start a FIFO's thread", error))?);
        Ok(Self { seat, handle: fifo, _memory: [pinned, state], quit, thread })
    }

    /// Says that messages are about to come.
    pub fn nudge(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Waits until all that has been pushed so far is handled, or the communicator faults.
    pub fn drain(&self, device: &Device) -> Result<()> {
        if self
            .thread
            .as_ref()
            .is_some_and(|handler| handler.thread().id() == thread::current().id())
        {
            return Ok(());
        }
        let mut head = [0; 8];
        // SAFETY: `self` holds the state.
        unsafe {
            device.read(field!(self.handle.state, FifoState, head), Location::Gpu, &mut head)
        }?;
        // Pairs with the consumer's release: what the closure did is visible afterwards.
        // SAFETY: `self` holds the tail.
        let tail = || unsafe { at_u64(self.handle.tail) }.load(Ordering::Acquire);
        let (mut backoff, mut last) =
            (Backoff::new(Duration::from_micros(200)), (tail(), Instant::now()));
        while last.0 < u64::from_le_bytes(head) && !self.seat.health.is_over() {
            self.nudge();
            backoff.rest();
            if tail() != last.0 {
                last = (tail(), Instant::now());
            } else if last.1.elapsed() > self.seat.settings.host_timeout() {
                self.seat.health.fail(Cause::Timeout, "a FIFO's handler has not returned");
            }
        }
        Ok(())
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        self.quit.store(true, Ordering::Release);
        self.nudge();
        let Some(handler) =
            self.thread.take().filter(|handler| handler.thread().id() != thread::current().id())
        else {
            return;
        };
        let (start, mut backoff) = (Instant::now(), Backoff::new(Duration::ZERO));
        while !handler.is_finished() {
            if start.elapsed()
                > if self.seat.health.is_over() { GRACE } else { self.seat.settings.host_timeout() }
            {
                return tracing::warn!(
                    "a FIFO's handler has not returned; its thread is left running"
                );
            }
            backoff.rest();
        }
        // Its panic, if any, is the communicator's fault already.
        let _ = handler.join();
    }
}
