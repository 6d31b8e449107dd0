//! The small kernels round a user's: each block, of one warp, serves one rank.

use bytemuck::{Pod, Zeroable};
use outrigger_device::internal::arch::{self, Order, Scope, fence};
use outrigger_device::internal::{Waiting, Watch, handle_of, state_of};
use outrigger_device::{Comm, Memory, Operation, grid, kernel};
use outrigger_shared::command::Command;
use outrigger_shared::handle::RankList;
use outrigger_shared::state::{COUNTS_AT_ONCE, ISSUED_OFFSET, Mailbox, RankState};
use outrigger_shared::{Limit, field};

/// How long [`detect_overlap`] looks for the mover.
pub const OVERLAP_NANOS: u64 = 1_000_000_000;

/// Waits until the mover's `blocks` blocks are resident, so that a large grid cannot take their place.
#[kernel]
pub unsafe fn gate(comm: Comm, ranks: RankList, blocks: u32) {
    let state = ranks.state(arch::block());
    if arch::thread() < blocks {
        let started = field!(state, RankState, starts) + 8 * u64::from(arch::thread());
        // SAFETY: the launch holds its ranks' states.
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
/// `with_movers` has a bit for each rank that has a resident mover in this launch.
#[kernel]
pub unsafe fn finish(_: Comm, ranks: RankList, counted: u32, with_movers: u32) {
    let state = ranks.state(arch::block());
    // SAFETY: the launch holds its ranks' states, and so their mailboxes and counts.
    unsafe {
        // Each launch waits for this kernel, so all that it needs is read in one trip to memory.
        let four_counts =
            |index: u32| arch::stream_read_16(state + ISSUED_OFFSET + 16 * u64::from(index));
        let read_settled = || {
            arch::load_u32(field!(state, RankState, settled), Order::Relaxed, Scope::System).into()
        };
        let (mut counts, mut settled) = (four_counts(arch::lane()), Some(read_settled()));
        let lanes = arch::read_4(field!(state, RankState, settings.0.lanes));
        let mailbox = arch::read_8(field!(state, RankState, settings.0.mailbox));
        let limit = bytemuck::cast(arch::read_8(field!(state, RankState, settings.0.limit)));
        let launches = arch::read_8(field!(state, RankState, launches)) + u64::from(counted);
        let stalls = arch::load_u64(field!(state, RankState, stalls), Order::Relaxed, Scope::Gpu);
        let watch = Watch::new(state, limit);
        let healthy = watch.check();
        let (mut issued, mut next) = (0u32, COUNTS_AT_ONCE);
        loop {
            issued = counts.iter().fold(issued, |sum, &two| {
                sum.wrapping_add(two as u32).wrapping_add((two >> 32) as u32)
            });
            if next >= lanes {
                break;
            }
            (counts, next) = (four_counts(next / 4 + arch::lane()), next + COUNTS_AT_ONCE);
        }
        let issued = arch::warp_sum(u32::MAX, issued);
        if arch::thread() != 0 {
            return;
        }
        let poll = || settled.take().unwrap_or_else(read_settled);
        let drained = watch.wait(Waiting::new(Operation::Drain, None, 0), issued.into(), 32, poll);
        // A mover ends when the stops have caught up with its own count of starts.
        if with_movers >> arch::block() & 1 != 0 {
            arch::add_u64(field!(state, RankState, stops), 1, Scope::Gpu);
        }
        // Pairs with the mover's fence before it settles, and with the host's acquire of the outcome.
        fence(Scope::System);
        let fault = healthy.and(drained).map_or_else(|fault| fault.to_bits(), |_| 0);
        arch::store_u64(field!(mailbox, Mailbox, stalls), stalls, Scope::System);
        arch::store_u64(field!(state, RankState, launches), launches, Scope::Gpu);
        arch::store_pair(field!(mailbox, Mailbox, outcome), [fault, launches]);
    }
}

/// The first parameter, after its `Comm`, of a kernel that can stand in for [`finish`] when its
/// launch posts nothing. The back end sets it to 1 if it must.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ending(pub u32);

impl Ending {
    /// Every thread calls this last. The last block to do so tells the host.
    #[inline(always)]
    pub(crate) fn report(self, comm: Comm) {
        if self.0 == 0 {
            return;
        }
        arch::sync_block();
        if arch::thread() != 0 {
            return;
        }
        let state = state_of(comm);
        let ended = field!(state, RankState, ended_blocks);
        // SAFETY: the launch holds the state, and so its mailbox.
        unsafe {
            let mailbox = arch::read_8(field!(state, RankState, settings.0.mailbox));
            let launches = arch::read_8(field!(state, RankState, launches)) + 1;
            if arch::blocks() > 1 {
                // Pairs with the fence below, in the last block.
                fence(Scope::Gpu);
                if arch::fetch_add_u32(ended, 1, Scope::Gpu) + 1 < arch::blocks() {
                    return;
                }
                arch::store_u32(ended, 0, Scope::Gpu);
            }
            // Pairs with the fence in `await_call`. The host reads GPU memory only through the GPU.
            fence(Scope::Gpu);
            let fault = arch::load_u64(field!(state, RankState, fault), Order::Relaxed, Scope::Gpu);
            arch::store_u64(field!(state, RankState, launches), launches, Scope::Gpu);
            arch::store_pair(field!(mailbox, Mailbox, outcome), [fault, launches]);
        }
    }
}

/// Says that the call with index `call` in the running launch has ended, for [`await_call`].
#[kernel]
pub fn mark_call(comm: Comm, call: u32) {
    let state = state_of(comm);
    // Pairs with the fence in `await_call`: the call's writes come before the mark.
    fence(Scope::System);
    // SAFETY: the launch holds the state.
    unsafe {
        let launches = arch::read_8(field!(state, RankState, launches));
        arch::store_u64(
            field!(state, RankState, mark),
            launches << 32 | u64::from(call + 1),
            Scope::Gpu,
        );
    }
}

/// Tells the host whether a replay runs on a rank that has no resident mover to do so.
#[kernel]
pub fn mark_replay(comm: Comm, is_running: u32) {
    // SAFETY: the launch holds the state, and so its mailbox.
    unsafe {
        let mailbox = arch::read_8(field!(state_of(comm), RankState, settings.0.mailbox));
        arch::store_u64(field!(mailbox, Mailbox, serving), is_running.into(), Scope::System);
    }
}

/// Waits until another rank of this GPU has ended its launch number `launch`, or has marked that
/// launch's call `call`. It has no limit of its own, since that launch has, and ends at a fault.
#[kernel]
pub unsafe fn await_call(comm: Comm, other: u64, launch: u64, call: u32) {
    // SAFETY: the launch holds both ranks' states.
    unsafe {
        let watch = Watch::new(state_of(comm), Limit::NONE);
        let load = |word| arch::load_u64(word, Order::Relaxed, Scope::Gpu);
        let has_ended = || {
            let mark = load(field!(other, RankState, mark));
            let is_marked = (mark >> 32) as u32 == (launch - 1) as u32 && mark as u32 > call;
            is_marked || load(field!(other, RankState, launches)) >= launch
        };
        while !has_ended() && watch.check_host().is_ok() {
            arch::relax(100);
        }
    }
    // Pairs with the fence in `mark_call`, or in `finish`.
    fence(Scope::System);
}

/// Sets `found[0]` to whether a mover runs beside this kernel. CUDA does not promise that.
#[kernel]
pub fn detect_overlap(comm: Comm, found: Memory<u32>) {
    let (lease, start) = (field!(state_of(comm), RankState, lease), grid::nanos());
    // SAFETY: the launch holds the state.
    let leased = || unsafe { arch::load_u64(lease, Order::Relaxed, Scope::Gpu) } != 0;
    while !leased() && grid::nanos() - start < OVERLAP_NANOS / 2 {
        arch::relax(100);
    }
    found.set(0, leased().into());
}

/// The driver mover's atomic add or fetching atomic, on one thread.
#[kernel]
pub unsafe fn add_word(_: Comm, command: [u64; 2]) {
    // Pairs with the acquire of whoever waits for the word: earlier copies of the stream come first.
    fence(Scope::System);
    let command = Command(command);
    // SAFETY: the proxy has checked the command.
    unsafe {
        if command.is_fetch() {
            crate::mover::run_fetch(command);
        } else {
            arch::add_u64(command.target(), command.value(), Scope::System);
        }
    }
}
