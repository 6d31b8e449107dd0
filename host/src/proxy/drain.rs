//! The loops that empty the queues.
//!
//! A warp's descriptors come in a row, and mostly differ only in their offsets. So the first gets
//! the full check, and the *run* of those that resemble it a tight loop of its own.

use super::Proxy;
use super::check::{self, Precedent};
use crate::report::Finding;
use crate::ring::{CommandWriter, GfdConsumer, TriggerConsumer};
use outrigger_shared::command::Command;
use outrigger_shared::{Action, Cause, Gfd, Operation, ProxyTrigger};

/// The most descriptors taken from one queue in a step. Their completions go out together.
const BATCH: u32 = 1024;

/// Turns up to `most` triggers that resemble `like` into commands. Returns how many, and their bytes.
#[inline(never)]
fn trigger_run(
    fifo: &mut TriggerConsumer,
    ring: &mut CommandWriter,
    most: u32,
    like: ProxyTrigger,
    command: impl Fn(ProxyTrigger) -> Option<(Command, u64)>,
) -> (u32, u64) {
    let (mut row, mut total) = (fifo.row(most.into()), 0);
    let count = ring.extend(most, || {
        let (command, bytes) = command(row.peek().filter(|trigger| trigger.resembles(like))?)?;
        row.advance();
        total += bytes;
        Some(command)
    });
    fifo.catch_up(row);
    (count, total)
}

/// As [`trigger_run`], for GFDs.
#[inline(never)]
fn gfd_run(
    consumer: &mut GfdConsumer,
    ring: &mut CommandWriter,
    most: u32,
    like: &Gfd,
    command: impl Fn(&Gfd) -> Option<Command>,
) -> (u32, u64) {
    // A copy, so that it stays in registers.
    let (mut queue, mut total) = (*consumer, 0);
    let count = ring.extend(most, || {
        let gfd = queue.peek();
        let command = if gfd.resembles(like) { command(&gfd)? } else { return None };
        queue.advance();
        total += gfd.measures()[2];
        Some(command)
    });
    *consumer = queue;
    (count, total)
}

/// As [`gfd_run`], for bare signals, which need no command each.
#[inline(never)]
fn signal_run(consumer: &mut GfdConsumer, most: u32, like: &Gfd) -> (u32, u64) {
    let (mut queue, mut count) = (*consumer, 0);
    while count < most
        && Some(queue.peek()).is_some_and(|gfd| gfd.resembles(like) && gfd.measures()[2] == 0)
    {
        queue.advance();
        count += 1;
    }
    *consumer = queue;
    (count, 0)
}

impl Proxy {
    #[inline(never)]
    pub(super) fn drain_triggers(&mut self) -> Result<(), Box<Finding>> {
        let Self { triggers, router, windows, .. } = self;
        let (mut left, rank) = (BATCH, self.health.rank);
        while left > 0
            && let Some(trigger) = triggers.pop()
        {
            let fields = trigger.decode();
            let index = self.queues.len() as u32 + fields.channel;
            let Some(lane) = router.lanes.get(index as usize) else {
                let detail = format!("semaphore {}", trigger.decode().channel);
                return Err(
                    Finding::new(Cause::BadChannel, Operation::Push, rank, None, detail).into()
                );
            };
            let (peer, direct) = (lane.peer, lane.direct);
            let request = check::trigger(windows, lane, fields).map_err(|refusal| {
                check::explain(refusal, windows, rank, peer, trigger.decode().action)
            })?;
            router.route(index, &request)?;
            let in_run = direct && triggers.peek().is_some_and(|next| next.resembles(trigger));
            let precedent = if in_run { Precedent::of(windows, peer, fields.action) } else { None };
            let (count, bytes) = match (fields.action, precedent) {
                (Action::Put { .. }, Some(known)) => {
                    trigger_run(triggers, &mut router.local.ring, left - 1, trigger, move |next| {
                        Some((known.copy(next.measures())?, next.measures()[2]))
                    })
                }
                (Action::Add { .. }, Some(known))
                    if fields.concurrent && router.local.open_wave(index) =>
                {
                    trigger_run(triggers, &mut router.local.ring, left - 1, trigger, move |next| {
                        Some((known.add(next.measures()[1], next.fst)?, 8))
                    })
                }
                _ => (0, 0),
            };
            router.repeated(index, &request, count);
            router.local.ring.show_if_many();
            self.bytes = self.bytes.wrapping_add(request.transfer.bytes() + bytes);
            self.operations += u64::from(count + 1);
            left -= count + 1;
        }
        triggers.publish();
        Ok(())
    }

    #[inline(never)]
    pub(super) fn drain_gfds(&mut self, index: u32) -> Result<(), Box<Finding>> {
        let Self { queues, router, windows, .. } = self;
        let (queue, mut left, rank) = (&mut queues[index as usize].0, BATCH, self.health.rank);
        while left > 0
            && let Some(gfd) = queue.pop()
        {
            let lane = &router.lanes[index as usize];
            let (peer, direct) = (lane.peer, lane.direct);
            let Ok(fields) = gfd.decode() else {
                let detail = format!("a descriptor that starts with {:#x}", { gfd.0[0] });
                return Err(Finding::new(
                    Cause::BadOperation,
                    Operation::None,
                    rank,
                    Some(peer),
                    detail,
                )
                .into());
            };
            let request = check::gfd(windows, lane, fields)
                .map_err(|refusal| check::explain(refusal, windows, rank, peer, fields.action))?;
            router.route(index, &request)?;
            let in_run = direct && queue.peek().resembles(&gfd);
            let precedent = if in_run { Precedent::of(windows, peer, fields.action) } else { None };
            // An add's own signal must follow it, which leaves no run of adds.
            let lone_add = fields.concurrent && fields.signal.is_none() && fields.counter.is_none();
            let (count, bytes) = match (fields.action, precedent) {
                (Action::None, _) if in_run => signal_run(queue, left - 1, &gfd),
                (Action::Put { .. } | Action::Get { .. }, Some(known)) => {
                    gfd_run(queue, &mut router.local.ring, left - 1, &gfd, move |next| {
                        known.copy(next.measures())
                    })
                }
                (Action::Inline { .. }, Some(known)) => {
                    gfd_run(queue, &mut router.local.ring, left - 1, &gfd, move |next| {
                        known.store(next.measures()[1], next.value(), next.measures()[2])
                    })
                }
                (Action::Add { .. }, Some(known)) if lone_add && router.local.open_wave(index) => {
                    gfd_run(queue, &mut router.local.ring, left - 1, &gfd, move |next| {
                        known
                            .add(next.measures()[1], next.value())
                            .filter(|_| next.measures()[2] == 8 && next.is_concurrent())
                    })
                }
                _ => (0, 0),
            };
            router.repeated(index, &request, count);
            router.local.ring.show_if_many();
            self.bytes = self.bytes.wrapping_add(request.transfer.bytes() + bytes);
            self.operations += u64::from(count + 1);
            left -= count + 1;
        }
        Ok(())
    }
}
