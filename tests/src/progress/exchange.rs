//! Correct kernels, for tests that get in their way.

use super::stamp;
use outrigger_device::{Block, Caller, Comm, Fault, Limit, Memory, Signal, Window, grid, kernel};

/// Words of the flags that [`gated_put`] shares with the host.
pub const STARTED: usize = 0;
pub const GO: usize = 1;

/// The first block to start puts once the host says go. Every block waits, under `limit`, for the
/// previous rank's put, and then counts itself in `blocks[1]`. A communicator runs this once.
#[kernel(max_threads = 1024)]
pub fn gated_put(
    comm: Comm,
    limit: Limit,
    flags: Memory<u32>,
    blocks: Memory<u32>,
    from: Window<u8>,
    to: Window<u8>,
) -> Result<(), Fault> {
    let gin = comm.gin(1);
    if grid::thread() == 0 && blocks.atomic_add(0, 1) == 0 {
        flags.atomic_store(STARTED, 1);
        comm.with_limit(limit).wait_until(|| flags.atomic_load(GO) != 0)?;
        gin.put(comm.next(), to.at(0), from.all()).signal(Signal(0)).post()?;
    }
    gin.by(Block).with_limit(limit).wait_signal(Signal(0), 1)?;
    if grid::thread() == 0 {
        blocks.atomic_add(1, 1);
    }
    Ok(())
}

/// One round, by one block: after a pause that differs between ranks, passes this round's stamps
/// to the next rank and checks the previous rank's. `tally` counts rounds, and stamps that were right.
#[kernel]
pub fn relay(
    comm: Comm,
    tally: Memory<u64>,
    from: Window<u64>,
    to: Window<u64>,
) -> Result<(), Fault> {
    let (round, rank, gin) = (tally.get(0), comm.rank().0, comm.gin(0).by(Block));
    let resume = grid::nanos() + stamp(round, rank, 0) % 30_000;
    comm.wait_until(|| grid::nanos() >= resume)?;
    for index in Block.share(from.len()) {
        from.set(index, stamp(round, rank, index));
    }
    comm.port(comm.next(), 0).by(Block).put_with_signal(to.at(0), from.all())?;
    comm.port(comm.previous(), 0).by(Block).wait()?;
    let is_right = |&index: &usize| to.get(index) == stamp(round, comm.previous().0, index);
    tally.atomic_add(1, Block.share(to.len()).filter(is_right).count() as u64);
    gin.signal(comm.previous(), Signal(0)).post()?;
    gin.wait_next(Signal(0), 1)?;
    if grid::thread() == 0 {
        tally.set(0, round + 1);
    }
    Ok(())
}

/// Puts each element on its own, and ends without waiting for any.
#[kernel]
pub fn fire_and_forget(comm: Comm, from: Window<u64>, to: Window<u64>) -> Result<(), Fault> {
    for index in grid::share(from.len()) {
        comm.gin(0).put(comm.next(), to.at(index), from.span(index, 1)).post()?;
    }
    Ok(())
}

/// Every block waits until all have started.
#[kernel(max_threads = 1024)]
pub fn meet(comm: Comm, arrived: Memory<u32>) -> Result<(), Fault> {
    if grid::thread() == 0 {
        arrived.atomic_add(0, 1);
        comm.wait_until(|| arrived.atomic_load(0) as usize == grid::blocks())?;
    }
    Block.sync();
    Ok(())
}
