//! Every kind of wait, for something that never comes, and every way to raise a fault.

use outrigger_device::internal::{arch, handle_of, post_unchecked, push_unchecked};
use outrigger_device::{
    Block, Comm, Counter, Fault, Fifo, Gfd, Limit, Memory, ProxyTrigger, Rank, Scope, Signal, Warp,
    Window, grid, kernel,
};

pub mod wait {
    pub const SIGNAL: u32 = 0;
    pub const COUNTER: u32 = 1;
    pub const SEMAPHORE: u32 = 2;
    pub const BARRIER: u32 = 3;
    pub const CONDITION: u32 = 4;
    pub const QUEUE_FLUSH: u32 = 5;
    pub const CHANNEL_FLUSH: u32 = 6;
    pub const QUEUE_CREDIT: u32 = 7;
    pub const CHANNEL_CREDIT: u32 = 8;
    pub const FIFO_SYNC: u32 = 9;
    pub const FIFO_ROOM: u32 = 10;
    /// The rest are loops of the kernel's own, which have no limit.
    pub const READ_SIGNAL: u32 = 11;
    pub const READ_COUNTER: u32 = 12;
    pub const POLL_SEMAPHORE: u32 = 13;
    pub const POLL_FIFO: u32 = 14;
    pub const CHECK: u32 = 15;
    pub const COUNT: u32 = 16;
}

pub mod cause {
    pub const NOTHING: u32 = 0;
    pub const TIMEOUT: u32 = 1;
    pub const ABORT: u32 = 2;
    pub const PANIC: u32 = 3;
    pub const BAD_PEER: u32 = 4;
    pub const BAD_GFD: u32 = 5;
    pub const BAD_TRIGGER: u32 = 6;
    pub const OUT_OF_RANGE: u32 = 7;
    pub const MISMATCH: u32 = 8;
    pub const HANDLER_PANIC: u32 = 9;
}

/// The thread of each block that acts.
pub const ACTOR: usize = 37;
/// A wait that lasts this long was not ended by the fault.
pub const PATIENCE_NANOS: u64 = 20_000_000_000;
/// A block's status while it waits. Afterwards it is the fault, or [`MISSED`].
pub const WAITING: u64 = 2;
pub const MISSED: u64 = 4;

/// Claims indices on a lane and never writes their slots, as a thread that is stuck would.
fn hold_up(comm: Comm, lane: u32, count: u32) {
    // SAFETY: the callers name lanes that the default settings have.
    unsafe { arch::add_u32(handle_of(comm).issued + 4 * u64::from(lane), count, Scope::Gpu) }
}

/// `fifo` has one slot, and a handler that does not return.
#[inline(always)]
fn wait_in_vain(comm: Comm, kind: u32, fifo: Fifo, until: u64) -> Result<(), Fault> {
    let (handle, peer) = (handle_of(comm), comm.next());
    let queue = |context| context * handle.ranks + peer.0;
    let channel = |number| handle.first_channel + queue(number);
    match kind {
        wait::SIGNAL => comm.gin(1).wait_signal(Signal(3), 7),
        wait::COUNTER => comm.gin(1).wait_counter(Counter(2), 5),
        wait::SEMAPHORE => comm.port(peer, 1).wait(),
        wait::BARRIER => comm.gin(2 + comm.rank().index()).barrier(comm.world()),
        wait::CONDITION => comm.wait_until(|| false),
        wait::QUEUE_FLUSH => {
            hold_up(comm, queue(0), 1);
            comm.gin(0).flush()
        }
        wait::CHANNEL_FLUSH => {
            hold_up(comm, channel(2), 1);
            comm.port(peer, 2).flush()
        }
        wait::QUEUE_CREDIT => {
            hold_up(comm, queue(1), handle.queue_size);
            comm.gin(1).signal(peer, Signal(0)).post()
        }
        wait::CHANNEL_CREDIT => {
            hold_up(comm, channel(3), handle.channel_credit);
            comm.port(peer, 3).signal()
        }
        wait::FIFO_SYNC => fifo.sync(0),
        wait::FIFO_ROOM => loop {
            fifo.push(ProxyTrigger::default())?;
        },
        _ => {
            while grid::nanos() < until {
                match kind {
                    wait::READ_SIGNAL => _ = comm.gin(0).read_signal(Signal(0))?,
                    wait::READ_COUNTER => _ = comm.gin(0).read_counter(Counter(0))?,
                    wait::POLL_SEMAPHORE => _ = comm.port(peer, 0).poll()?,
                    wait::POLL_FIFO => _ = fifo.poll(0)?,
                    _ => comm.check()?,
                }
            }
            Ok(())
        }
    }
}

#[inline(always)]
fn commit(comm: Comm, cause: u32, window: Window<u64>, fragile: Fifo) -> Result<(), Fault> {
    let (me, gin) = (comm.rank(), comm.gin(2 + comm.rank().index()));
    match cause {
        cause::TIMEOUT => gin.with_limit(Limit::spins(3)).wait_signal(Signal(0), 1),
        cause::ABORT => Err(comm.abort(42)),
        cause::PANIC => {
            window.set(window.len(), 0);
            Ok(())
        }
        cause::BAD_PEER => comm.port(Rank(9), 0).wait(),
        cause::BAD_GFD => post_unchecked(gin, me, Gfd([1; 8])),
        cause::BAD_TRIGGER => {
            push_unchecked(comm.port(me, 0), ProxyTrigger { fst: 0, snd: 1000 << 53 })
        }
        cause::OUT_OF_RANGE => comm.port(me, 0).put(window.at(1), window.all()),
        cause::MISMATCH => Err(comm.disagree(7, comm.next(), 11, 12)),
        cause::HANDLER_PANIC => fragile.push(ProxyTrigger::default()).map(drop),
        _ => Ok(()),
    }
}

/// Block `n` makes the wait `kinds[0] + n`, under `limit` if it is given, and keeps `status[n]`.
/// A block past `kinds[1]` commits `cause` once the host has set its status.
#[kernel]
pub fn stall(
    comm: Comm,
    kinds: [u32; 2],
    cause: u32,
    limit: Memory<Limit>,
    status: Memory<u64>,
    window: Window<u64>,
    stuck: Fifo,
    fragile: Fifo,
) -> Result<(), Fault> {
    let (block, until) = (grid::block(), grid::nanos() + PATIENCE_NANOS);
    let kind = kinds[0] + block as u32;
    if grid::thread() != ACTOR {
        return Ok(());
    }
    if kind > kinds[1] {
        comm.wait_until(|| status.atomic_load(block) != 0)?;
        return commit(comm, cause, window, fragile);
    }
    let (comm, stuck) = match limit.is_empty() {
        true => (comm, stuck),
        false => (comm.with_limit(limit.get(0)), stuck.with_limit(limit.get(0))),
    };
    status.atomic_store(block, WAITING);
    let fault = wait_in_vain(comm, kind, stuck, until).err().filter(|_| grid::nanos() < until);
    status.atomic_store(block, fault.map_or(MISSED, Fault::to_bits));
    Ok(())
}

/// Puts the whole window, and gives its flush too few polls.
#[kernel]
pub fn hasty_flush(comm: Comm, from: Window<u8>, to: Window<u8>) -> Result<(), Fault> {
    let port = comm.port(comm.next(), 1);
    port.put(to.at(16), from.all())?;
    port.with_limit(Limit::spins(150)).flush()
}

/// Half of a warp waits in a block's barrier, and the other half in the warp's.
#[kernel]
pub fn split_barrier(_: Comm) {
    use outrigger_device::Caller;
    if grid::lane() < 16 { Block.sync() } else { Warp.sync() }
}

/// Thread 0 exits, and its block or its warp then waits for a signal that nobody sends.
#[kernel]
pub fn deserted(comm: Comm, by_warp: u32) -> Result<(), Fault> {
    match (grid::thread(), by_warp) {
        (0, _) | (32.., 1) => Ok(()),
        (_, 0) => comm.gin(0).by(Block).wait_signal(Signal(0), 1),
        _ => comm.gin(0).by(Warp).wait_signal(Signal(0), 1),
    }
}
