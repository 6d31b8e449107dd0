//! Plain puts, over either kind of queue.

use outrigger_device::{Block, Caller, Comm, Fault, Memory, Signal, Window, grid, kernel};

pub const BY_TRIGGER: u32 = 0;
pub const BY_GFD: u32 = 1;

/// Each job is a source offset, a destination offset and a length. The grid's threads share them,
/// and put to the next rank. Each block then signals, and waits for the previous rank's.
#[kernel]
pub fn scatter(
    comm: Comm,
    queue: u32,
    jobs: Memory<[u64; 3]>,
    from: Window<u8>,
    to: Window<u8>,
) -> Result<(), Fault> {
    let (port, gin) = (comm.port(comm.next(), 0), comm.gin(0));
    for job in grid::share(jobs.len()) {
        let [source, destination, len] = jobs.get(job).map(|number| number as usize);
        match queue {
            BY_TRIGGER => port.put(to.at(destination), from.span(source, len))?,
            _ => gin.put(comm.next(), to.at(destination), from.span(source, len)).post()?,
        }
    }
    Block.sync();
    if queue == BY_TRIGGER {
        port.by(Block).signal()?;
        comm.port(comm.previous(), 0).by(Block).wait()
    } else {
        gin.by(Block).signal(comm.next(), Signal(0)).post()?;
        gin.by(Block).wait_next(Signal(0), 1)
    }
}
