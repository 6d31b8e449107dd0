//! The warps that poll the ring. They meet no barrier, so nobody waits for a read that came too early.

use super::desk::{Desk, DeskLayout, Ring, SCOUTED};
use outrigger_device::Limit;
use outrigger_device::internal::Watch;
use outrigger_device::internal::arch::{self, Order, Scope, fence};
use outrigger_shared::field;

/// Cursors that name no position.
pub const PAUSE: u64 = 0;
pub const DISMISS: u64 = u64::MAX;

const LANES: u32 = (1 << SCOUTED) - 1;
/// Somewhat under half a read across the bus, which keeps the two scouts out of step.
const CYCLES_BETWEEN_POLLS: u32 = 850;
const POLLS_PER_VERDICT: u32 = 64;

#[inline(always)]
pub fn cursor(seat: u32, position: u64) -> u64 {
    (position + 1) << 8 | u64::from(seat)
}

/// Waits for a cursor other than `answered`, and for this scout's turn.
#[inline(always)]
unsafe fn next_cursor(desk: Desk, answered: u64) -> u64 {
    let last_poll = field!(desk.0, DeskLayout, last_poll);
    loop {
        arch::relax(false);
        // SAFETY: see the mover's doc.
        unsafe {
            // Pairs with the conductor's fence: it has finished with this scout's inbox.
            let cursor = arch::load_u64(desk.cursor(), Order::Acquire, Scope::Block);
            if cursor == PAUSE || cursor == answered {
                continue;
            }
            let Some(now) = arch::cycles().filter(|_| cursor != DISMISS) else { return cursor };
            if now.wrapping_sub(arch::load_u32(last_poll, Order::Relaxed, Scope::Block))
                >= CYCLES_BETWEEN_POLLS
            {
                arch::store_u32(last_poll, now, Scope::Block);
                return cursor;
            }
        }
    }
}

#[inline(always)]
pub unsafe fn scout(own_seat: u32, desk: Desk, scout: u32) {
    let lane = arch::lane();
    if lane >= SCOUTED {
        return;
    }
    // SAFETY: see the mover's doc.
    unsafe {
        let (mut seat, mut ring) = (own_seat, Ring::of(arch::read_8(desk.seat(own_seat))));
        let (mut answered, mut polls) = (PAUSE, 0u32);
        loop {
            let [cursor] =
                arch::shuffle(LANES, [if lane == 0 { next_cursor(desk, answered) } else { 0 }], 0);
            if cursor == DISMISS {
                return;
            }
            if cursor as u8 != seat as u8 {
                seat = u32::from(cursor as u8);
                ring = Ring::of(arch::read_8(desk.seat(seat)));
            }
            let position = (cursor >> 8) - 1 + u64::from(lane);
            let command = ring.read(position);
            if arch::ballot(LANES, command.is_at(position)) & 1 != 0 {
                arch::write_16(desk.inbox(scout), command.0);
                arch::sync_warp(LANES);
                if lane == 0 {
                    // Pairs with the conductor's acquire of `found`.
                    fence(Scope::Block);
                    arch::store_u64(desk.found(scout), cursor, Scope::Block);
                }
                answered = cursor;
                continue;
            }
            polls = polls.wrapping_add(1);
            if lane == 0 && polls % POLLS_PER_VERDICT == 0 {
                // This copies a fault that the host has found to GPU memory, where waits look for it.
                let _ = Watch::new(ring.state, Limit::NONE).check_host();
            }
        }
    }
}
