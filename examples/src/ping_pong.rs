//! Two ranks pass a message back and forth, without leaving their kernels.

use outrigger_device::{Block, Caller, Comm, Fault, Memory, Rank, Signal, Window, grid, kernel};

const ARRIVED: Signal = Signal(0);

/// Rank 0 serves. Whoever holds the ball adds 1 to each of its elements and puts it to the other.
/// `nanos[0]` gets the time that all the rounds took. Launch one block.
#[kernel]
pub fn rally(comm: Comm, ball: Window<u32>, rounds: u32, nanos: Memory<u64>) -> Result<(), Fault> {
    let (gin, serves) = (comm.gin(0).by(Block), comm.rank() == Rank(0));
    let start = grid::nanos();
    for stroke in 0..2 * rounds {
        if stroke.is_multiple_of(2) == serves {
            for index in Block.share(ball.len()) {
                ball.set(index, ball.get(index) + 1);
            }
            // No flush is needed before the ball changes again: its return shows that it landed.
            gin.put(comm.next(), ball.at(0), ball.all()).signal(ARRIVED).post()?;
        } else {
            gin.wait_next(ARRIVED, 1)?;
        }
    }
    if grid::thread() == 0 {
        nanos.set(0, grid::nanos() - start);
    }
    Ok(())
}
