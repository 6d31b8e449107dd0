//! The small kernels round a user's: each block, of one warp, serves one seat.

use outrigger_device::internal::arch::{self, Order, Scope, fence};
use outrigger_device::internal::{Waiting, Watch, handle_of, state_of};
use outrigger_device::{Caller, Comm, Memory, Operation, Warp, bytemuck, grid, kernel};
use outrigger_shared::field;
use outrigger_shared::handle::Seats;
use outrigger_shared::state::{Mailbox, RankState};

/// How long [`detect_overlap`] looks for the mover.
pub const OVERLAP_NANOS: u64 = 1_000_000_000;

/// Waits until the mover's `blocks` blocks are resident, so that a large grid cannot take their place.
#[kernel]
pub unsafe fn gate(comm: Comm, seats: Seats, blocks: u32) {
    let state = seats.state(arch::block());
    if arch::thread() < blocks {
        let started = field!(state, RankState, starts) + 8 * u64::from(arch::thread());
        // SAFETY: the launch holds its seats' states.
        unsafe {
            let epoch = arch::read_8(field!(state, RankState, stops)) + 1;
            let poll = || arch::load_u64(started, Order::Relaxed, Scope::Gpu);
            // A failure is on record, and ends the user's kernel too.
            let _ = Watch::new(state, handle_of(comm).limit).wait(
                Waiting::new(Operation::Start, None, 0),
                epoch,
                64,
                poll,
            );
        }
    }
}

/// Waits until every descriptor issued so far has let go of its source, stops the mover, and
/// tells the host. `counted` is 0 in a captured launch, whose replays the host cannot count.
#[kernel]
pub unsafe fn finish(_: Comm, seats: Seats, counted: u32) {
    let state = seats.state(arch::block());
    // SAFETY: the launch holds its seats' states, and so their mailboxes and lanes, whose array
    // is padded with zeros to 16 bytes.
    unsafe {
        let (watch, mailbox) = (
            Watch::new(
                state,
                bytemuck::cast(arch::read_8(field!(state, RankState, settings.0.limit))),
            ),
            arch::read_8(field!(state, RankState, settings.0.mailbox)),
        );
        let (lanes, counts) = (
            arch::read_4(field!(state, RankState, settings.0.lanes)),
            arch::read_8(field!(state, RankState, settings.0.issued)),
        );
        let launches = arch::read_8(field!(state, RankState, launches)) + u64::from(counted);
        let mut issued = 0u32;
        for four in Warp.share(lanes.div_ceil(4) as usize) {
            for two in arch::stream_read_16(counts + 16 * four as u64) {
                issued = issued.wrapping_add(two as u32).wrapping_add((two >> 32) as u32);
            }
        }
        let issued = Warp.sum(issued);
        if arch::thread() != 0 {
            return;
        }
        let settled = || {
            arch::load_u32(field!(state, RankState, settled), Order::Acquire, Scope::System).into()
        };
        let drained =
            watch.wait(Waiting::new(Operation::Drain, None, 0), issued.into(), 32, settled);
        arch::add_u64(field!(state, RankState, stops), 1, Scope::Gpu);
        arch::write_8(field!(state, RankState, launches), launches);
        let stalls = arch::load_u64(field!(state, RankState, stalls), Order::Relaxed, Scope::Gpu);
        let fault = watch.check().and(drained).map_or_else(|fault| fault.to_bits(), |_| 0);
        arch::store_u64(field!(mailbox, Mailbox, stalls), stalls, Scope::System);
        arch::store_pair(field!(mailbox, Mailbox, outcome), [fault, launches]);
    }
}

/// Sets `found[0]` to whether a mover runs beside this kernel. CUDA does not promise that.
#[kernel]
pub fn detect_overlap(comm: Comm, found: Memory<u32>) {
    let (lease, start) = (field!(state_of(comm), RankState, lease), grid::nanos());
    // SAFETY: the launch holds the state.
    let leased = || unsafe { arch::load_u64(lease, Order::Relaxed, Scope::Gpu) } != 0;
    while !leased() && grid::nanos() - start < OVERLAP_NANOS / 2 {
        arch::relax(true);
    }
    found.set(0, leased().into());
}

/// The driver mover's atomic add, on one thread.
#[kernel]
pub unsafe fn add_word(_: Comm, address: u64, value: u64) {
    // Pairs with the acquire of whoever waits for the word: earlier copies of the stream come first.
    fence(Scope::System);
    // SAFETY: the proxy has checked the address.
    unsafe { arch::add_u64(address, value, Scope::System) };
}
