//! The benchmarks' kernels.
#![no_std]

outrigger_device::kernel_crate!();

use outrigger_device::{
    Block, Caller, Comm, Fault, Memory, Rank, Scope, Signal, Window, grid, kernel,
};

/// Where put number `index` of `count`, a power of two, lands. Neighbours land far apart.
#[inline(always)]
pub fn slot(index: usize, count: usize) -> usize {
    index.wrapping_mul(40503) & (count - 1)
}

/// Posts `count` 8-byte puts, or bare signals, to rank 1 and flushes. Each block leaves its first
/// and last clock reading in `times`. NCCL's client has a twin of this kernel.
#[kernel(max_threads = 512)]
pub fn stream(
    comm: Comm,
    count: usize,
    with_data: u32,
    released: u32,
    from: Window<u64>,
    to: Window<u64>,
    times: Memory<u64>,
) -> Result<(), Fault> {
    let (gin, peer) = (comm.gin(0), Rank(1));
    let given = if released != 0 { Scope::System } else { Scope::Thread };
    let start = grid::nanos();
    for index in grid::share(count) {
        if with_data != 0 {
            gin.put(peer, to.at(slot(index, count)), from.span(index, 1)).released(given).post()?;
        } else {
            gin.signal(peer, Signal(0)).released(given).post()?;
        }
    }
    gin.by(Block).flush()?;
    if Block.index() == 0 {
        times.set(2 * grid::block(), start);
        times.set(2 * grid::block() + 1, grid::nanos());
    }
    Ok(())
}

/// Moves signal 0 into `count`.
#[kernel]
pub fn take_signals(comm: Comm, count: Memory<u64>) -> Result<(), Fault> {
    count.set(0, comm.gin(0).read_signal(Signal(0))?);
    comm.gin(0).reset_signal(Signal(0))
}

/// Puts `from` to the next rank in `pieces` scattered pieces, a power of two, and flushes.
#[kernel]
pub fn put_pieces(
    comm: Comm,
    by_gfd: u32,
    pieces: usize,
    from: Window<u64>,
    to: Window<u64>,
) -> Result<(), Fault> {
    let (port, gin, len) = (comm.port(comm.next(), 0), comm.gin(0), from.len() / pieces);
    for index in grid::share(pieces) {
        let (to, from) = (to.at(slot(index, pieces) * len), from.span(index * len, len));
        if by_gfd != 0 { gin.put(comm.next(), to, from).post() } else { port.put(to, from) }?;
    }
    if by_gfd != 0 { gin.by(Block).flush() } else { port.by(Block).flush() }
}

/// Two ranks pass a word back and forth `rounds` times, each adding 1 to it.
#[kernel]
pub fn ping_pong(comm: Comm, rounds: u32, ball: Window<u64>) -> Result<(), Fault> {
    let port = comm.port(comm.next(), 0);
    for turn in 0..2 * rounds {
        if turn % 2 == comm.rank().0 {
            ball.set(0, ball.get(0) + 1);
            port.put_with_signal(ball.at(0), ball.all())?;
        } else {
            port.wait()?;
        }
    }
    Ok(())
}
