//! Heat spreads over a torus that is cut into strips of rows, one for each rank. A rank updates
//! the inside of its strip while its first and last rows travel to its neighbours.

use outrigger_device::{Block, Caller, Comm, Fault, Memory, Signal, Window, kernel};

/// Cells in a row.
pub const WIDTH: usize = 128;
/// Rows in a strip. They are numbered from 1: rows 0 and `ROWS + 1`, the halo, are the neighbours'.
pub const ROWS: usize = 16;
/// Cells in a strip with its halo.
pub const CELLS: usize = (ROWS + 2) * WIDTH;

const FROM_ABOVE: Signal = Signal(0);
const FROM_BELOW: Signal = Signal(1);

/// Takes `steps` steps, from `even` to `odd` and back in turn. Launch one block.
///
/// It needs no flush and no barrier. A neighbour sends a step's row only once it has finished the
/// step before, so that row's signal also says that it is done with what this rank sent it then.
#[kernel]
pub fn diffuse(comm: Comm, even: Window<f32>, odd: Window<f32>, steps: u32) -> Result<(), Fault> {
    let gin = comm.gin(0).by(Block);
    let (mut old, mut new) = (even, odd);
    for _ in 0..steps {
        let (first, last) = (old.span(WIDTH, WIDTH), old.span(ROWS * WIDTH, WIDTH));
        gin.put(comm.previous(), old.at((ROWS + 1) * WIDTH), first).signal(FROM_BELOW).post()?;
        gin.put(comm.next(), old.at(0), last).signal(FROM_ABOVE).post()?;

        for row in 2..ROWS {
            update(*new, *old, row);
        }

        gin.wait_next(FROM_ABOVE, 1)?;
        update(*new, *old, 1);
        gin.wait_next(FROM_BELOW, 1)?;
        update(*new, *old, ROWS);
        (old, new) = (new, old);
    }
    Ok(())
}

/// Each cell of `row` becomes the mean of its four neighbours.
#[inline(always)]
fn update(new: Memory<f32>, old: Memory<f32>, row: usize) {
    let cell = |row: usize, column: usize| old.get(row * WIDTH + column % WIDTH);
    for column in Block.share(WIDTH) {
        let vertical = cell(row - 1, column) + cell(row + 1, column);
        let horizontal = cell(row, column + WIDTH - 1) + cell(row, column + 1);
        new.set(row * WIDTH + column, (vertical + horizontal) * 0.25);
    }
}
