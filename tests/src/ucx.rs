//! Kernels that only rank 0 runs, towards ranks that run none.

use crate::transfers::BY_TRIGGER;
use outrigger_device::{Block, Caller, Comm, Fault, Memory, Rank, Window, grid, kernel};

/// Block `b` puts all of `from` to rank `b + 1` in pieces, flushes, and then sets `flushed[b]`.
#[kernel]
pub fn stream_to_each(
    comm: Comm,
    queue: u32,
    piece: u64,
    from: Window<u8>,
    to: Window<u8>,
    flushed: Memory<u32>,
) -> Result<(), Fault> {
    let (peer, piece) = (Rank(grid::block() as u32 + 1), piece as usize);
    let (port, gin) = (comm.port(peer, 0), comm.gin(grid::block()));
    for offset in (grid::thread() * piece..from.len()).step_by(grid::threads() * piece) {
        match queue {
            BY_TRIGGER => port.put(to.at(offset), from.span(offset, piece))?,
            _ => gin.put(peer, to.at(offset), from.span(offset, piece)).post()?,
        }
    }
    Block.sync();
    if queue == BY_TRIGGER {
        port.by(Block).flush()?
    } else {
        gin.by(Block).flush()?
    }
    flushed.atomic_store(grid::block(), 1);
    Ok(())
}

/// Puts `from` to the next rank, and does not wait.
#[kernel]
pub fn put_and_go(comm: Comm, from: Window<u8>, to: Window<u8>) -> Result<(), Fault> {
    comm.gin(0).by(Block).put(comm.next(), to.at(0), from.all()).post()
}

/// Puts `from` to the next rank's `there`, adds 1 to its `sum` from each thread, and gets `there` back.
#[kernel]
pub fn there_and_back(
    comm: Comm,
    from: Window<u8>,
    there: Window<u8>,
    back: Window<u8>,
    sum: Window<i64>,
) -> Result<(), Fault> {
    let (gin, peer) = (comm.gin(0), comm.next());
    gin.atomic_add(peer, sum.at(0), 1).post()?;
    gin.by(Block).put(peer, there.at(0), from.all()).post()?;
    gin.by(Block).flush()?;
    gin.by(Block).get(peer, back.at(0), there.all()).post()?;
    gin.by(Block).flush()
}
