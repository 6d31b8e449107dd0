//! Kernels with the mistakes that users make. Each is correct when `mended` is 1.

use outrigger_device::{Comm, Fault, Memory, Signal, Window, grid, kernel};

const ARRIVED: Signal = Signal(0);

/// Takes its own flush as proof that the peer's put has come too.
#[kernel]
pub fn read_before_signal(
    comm: Comm,
    mended: u32,
    from: Window<u64>,
    to: Window<u64>,
    result: Memory<u64>,
) -> Result<(), Fault> {
    let gin = comm.gin(0);
    gin.put(comm.next(), to.at(0), from.all()).signal(ARRIVED).post()?;
    if mended == 1 { gin.wait_next(ARRIVED, 1) } else { gin.flush() }?;
    result.set(0, to.get(0));
    Ok(())
}

/// Takes the peer's signal as proof that its own put has gone too.
#[kernel]
pub fn reuse_before_flush(
    comm: Comm,
    mended: u32,
    from: Window<u64>,
    to: Window<u64>,
    result: Memory<u64>,
) -> Result<(), Fault> {
    let (out, back) = (comm.port(comm.next(), 0), comm.port(comm.previous(), 0));
    out.put_with_signal(to.at(0), from.all())?;
    back.wait()?;
    if mended == 1 {
        out.flush()?;
    }
    from.set(0, 0);
    result.set(0, to.get(0));
    Ok(())
}

/// Each rank waits for the other before it signals.
#[kernel]
pub fn wait_for_each_other(comm: Comm, mended: u32) -> Result<(), Fault> {
    let (gin, goes_first) = (comm.gin(0), mended == 1 && comm.rank().0 == 0);
    if !goes_first {
        gin.wait_next(ARRIVED, 1)?;
    }
    gin.signal(comm.next(), ARRIVED).post()?;
    gin.wait_signal(ARRIVED, 1)
}

/// Logs, after its first word, the order in which threads ran and the signal that each then saw.
#[kernel]
pub fn race(comm: Comm, log: Memory<u64>) -> Result<(), Fault> {
    let gin = comm.gin(grid::block());
    gin.signal(comm.next(), ARRIVED).post()?;
    gin.flush()?;
    let entry = gin.read_signal(ARRIVED)? << 32 | grid::global_thread() as u64;
    log.set(1 + log.atomic_add(0, 1) as usize, entry);
    Ok(())
}
