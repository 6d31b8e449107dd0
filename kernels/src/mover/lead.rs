//! The leading block: who does what, and when it leaves.

use super::desk::{Desk, DeskLayout, Ring, SCOUTED, SCOUTS, workers};
use super::{WARP, batch, peek, scout};
use outrigger_device::internal::arch::{self, Order, Scope, fence};
use outrigger_shared::command::Command;
use outrigger_shared::field;
use outrigger_shared::handle::Seats;
use outrigger_shared::state::{Mailbox, RankState};

const FOREVER: u64 = u64::MAX;
const POLLS_PER_CHECK: u32 = 16;
/// A stream of wide batches comes up for air this often, to see whether its duty is over.
const BATCHES_PER_STREAM: u32 = 64;

/// How long to serve a ring: until `word` reaches `until`, a fault, or either time in nanoseconds.
/// Only the conductor's first lane holds a meaningful one.
#[derive(Clone, Copy)]
pub struct Duty {
    word: u64,
    until: u64,
    idle: u64,
    longest: u64,
    resident: bool,
}

impl Duty {
    #[inline(always)]
    pub fn resident(state: u64, epoch: u64, guests: u32, longest: u64) -> Self {
        let idle = if guests > 0 { 100_000 } else { FOREVER };
        Self { word: field!(state, RankState, stops), until: epoch, idle, longest, resident: true }
    }

    /// Until the rank's own mover starts. Short, because `cudaFree` waits for every kernel.
    #[inline(always)]
    pub unsafe fn visit(state: u64) -> Self {
        // SAFETY: see the mover's doc.
        let until = unsafe { peek(field!(state, RankState, stops)) } + 1;
        Self {
            word: field!(state, RankState, starts),
            until,
            idle: 200_000,
            longest: 5_000_000,
            resident: false,
        }
    }

    #[inline(always)]
    unsafe fn is_over(self, state: u64) -> bool {
        // SAFETY: see the mover's doc.
        unsafe { (peek(self.word) >= self.until) | (peek(field!(state, RankState, fault)) != 0) }
    }
}

/// The value that the conductor's first lane computes.
#[inline(always)]
fn decide(decision: impl FnOnce() -> u32) -> u32 {
    let decided = arch::shuffle_u32(WARP, if arch::lane() == 0 { decision() } else { 0 }, 0);
    arch::order_lanes(WARP);
    decided
}

#[inline(always)]
pub unsafe fn lead(seats: &Seats, seat: u32, desk: Desk, duty: impl FnOnce() -> Duty) {
    let thread = arch::thread();
    // SAFETY: see the mover's doc.
    unsafe {
        if thread < 32 {
            arch::write_8(desk.seat(thread), seats.state(thread));
        }
        if thread < SCOUTS {
            arch::write_8(desk.found(thread), scout::PAUSE);
            arch::write_8(desk.cursor(), scout::PAUSE);
        }
        arch::sync_block();
        if thread >= workers() {
            scout::scout(seat, desk, (thread - workers()) / 32);
        } else if thread >= 32 {
            follow(desk);
        } else {
            conduct(seats, seat, desk, duty());
            arch::store_u64(desk.cursor(), scout::DISMISS, Scope::Block);
            batch::order(desk, batch::DISMISS, 0, 0);
        }
    }
}

#[inline(always)]
unsafe fn follow(desk: Desk) {
    loop {
        arch::sync_some(workers());
        // SAFETY: see the mover's doc.
        unsafe {
            let read = |address| arch::read_8(address);
            let (order, state) =
                (read(field!(desk.0, DeskLayout, order)), read(field!(desk.0, DeskLayout, state)));
            match order {
                batch::DISMISS => return,
                batch::STREAM => {
                    _ = stream(state, desk, read(field!(desk.0, DeskLayout, position)))
                }
                pieces => batch::copy_together(state, desk, pieces as u32),
            }
        }
    }
}

/// Serves the own seat, and in its idle moments each guest, whose own mover might find no room.
#[inline(always)]
unsafe fn conduct(seats: &Seats, own_seat: u32, desk: Desk, own_duty: Duty) {
    let mut turn = 0;
    // SAFETY: see the mover's doc.
    unsafe {
        loop {
            let seat = if turn == 0 { own_seat } else { seats.own + turn - 1 };
            let state = arch::read_8(desk.seat(seat));
            let duty = if turn == 0 {
                own_duty
            } else {
                Duty { idle: 4_000, longest: 200_000, ..Duty::visit(state) }
            };
            let ring = Ring::of(state);
            if decide(|| take_lease(ring, duty).into()) != 0 {
                let position = serve(ring, seat, desk, duty);
                if arch::lane() == 0 {
                    return_lease(ring, position);
                }
            }
            if seats.guests == 0
                || decide(|| own_duty.is_over(arch::read_8(desk.seat(own_seat))).into()) != 0
            {
                return;
            }
            turn = if turn == seats.guests { 0 } else { turn + 1 };
        }
    }
}

/// One mover at a time holds a ring. A resident one waits for a visitor to leave.
#[inline(always)]
unsafe fn take_lease(ring: Ring, duty: Duty) -> bool {
    // SAFETY: see the mover's doc.
    unsafe {
        // After a fault, the commands that are left may name memory that is gone.
        while peek(field!(ring.state, RankState, fault)) == 0 {
            // Pairs with the fence in `return_lease`.
            if arch::replace_u64(field!(ring.state, RankState, lease), 0, 1) == 0 {
                arch::store_u64(field!(ring.mailbox, Mailbox, serving), 1, Scope::System);
                return true;
            }
            if !duty.resident || duty.is_over(ring.state) {
                break;
            }
            arch::relax(true);
        }
        false
    }
}

#[inline(always)]
unsafe fn return_lease(ring: Ring, position: u64) {
    // SAFETY: see the mover's doc.
    unsafe {
        arch::store_u64(field!(ring.state, RankState, position), position, Scope::Gpu);
        arch::store_u64(field!(ring.mailbox, Mailbox, serving), 0, Scope::System);
        // Pairs with the next holder's acquire in `take_lease`.
        fence(Scope::Gpu);
        arch::store_u64(field!(ring.state, RankState, lease), 0, Scope::Gpu);
    }
}

/// Runs commands until the duty is over. Returns the next position.
#[inline(always)]
unsafe fn serve(ring: Ring, seat: u32, desk: Desk, duty: Duty) -> u64 {
    let (lane, began) = (arch::lane(), arch::nanos());
    let mut polls = 0u32;
    // SAFETY: see the mover's doc.
    unsafe {
        let point = |cursor| {
            arch::order_lanes(WARP);
            if lane == 0 {
                // Pairs with the scouts' acquire of the cursor, before they overwrite their inboxes.
                fence(Scope::Block);
                arch::store_u64(desk.cursor(), cursor, Scope::Block);
            }
        };
        let mut position = peek(field!(ring.state, RankState, position));
        point(scout::cursor(seat, position));
        loop {
            let scout = decide(|| {
                let (cursor, idle_since) = (scout::cursor(seat, position), arch::nanos());
                loop {
                    polls = polls.wrapping_add(1);
                    if polls % POLLS_PER_CHECK == 0 {
                        let now = arch::nanos();
                        if duty.is_over(ring.state)
                            || now - idle_since > duty.idle
                            || now - began > duty.longest
                        {
                            return SCOUTS;
                        }
                    }
                    // Pairs with the scout's fence after it filled its inbox.
                    let answered = |&scout: &u32| {
                        arch::load_u64(desk.found(scout), Order::Acquire, Scope::Block) == cursor
                    };
                    if let Some(scout) = (0..SCOUTS).find(answered) {
                        return scout;
                    }
                    arch::relax(false);
                }
            });
            if scout == SCOUTS {
                point(scout::PAUSE);
                return position;
            }
            let command = if lane < SCOUTED {
                Command(arch::read_16(desk.inbox(scout)))
            } else {
                Command::MARK
            };
            let count =
                arch::ballot(WARP, lane >= SCOUTED || !command.is_at(position + u64::from(lane)))
                    .trailing_zeros();
            let crowded = count == SCOUTED;
            point(if crowded {
                scout::PAUSE
            } else {
                scout::cursor(seat, position + u64::from(count))
            });
            if crowded {
                batch::order(desk, batch::STREAM, ring.state, position);
                position = stream(ring.state, desk, position);
                point(scout::cursor(seat, position));
                polls |= POLLS_PER_CHECK - 1;
            } else {
                position += u64::from(batch::run::<false>(ring, desk, position, command, count));
            }
        }
    }
}

/// Every worker fetches a command of its own, for as long as the ring stays crowded.
#[inline(never)]
unsafe fn stream(state: u64, desk: Desk, mut position: u64) -> u64 {
    // SAFETY: see the mover's doc.
    let ring = unsafe { Ring::of(state) };
    for _ in 0..BATCHES_PER_STREAM {
        let mine = position + u64::from(arch::thread());
        // SAFETY: see the mover's doc.
        let count = unsafe {
            let command = ring.read(mine);
            batch::run::<true>(
                ring,
                desk,
                position,
                command,
                arch::ballot(WARP, !command.is_at(mine)).trailing_zeros(),
            )
        };
        position += u64::from(count);
        if count < 4 * SCOUTED {
            break;
        }
    }
    position
}
