//! Work to put between collectives.

use outrigger_device::{Comm, Fault, Memory, grid, kernel};

/// Mixes `value` so that a wrong or misplaced one never comes right again.
#[inline(always)]
pub fn stirred(value: u64, rank: usize, index: usize) -> u64 {
    (value ^ value >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (rank << 32 | index) as u64
}

/// Stirs every value. One time in eight it takes `pause` nanoseconds, to put the ranks out of step.
#[kernel]
pub fn stir(comm: Comm, values: Memory<u64>, pause: u64) -> Result<(), Fault> {
    for index in grid::share(values.len()) {
        let (value, start) =
            (stirred(values.get(index), comm.rank().index(), index), grid::nanos());
        values.set(index, value);
        if index == 0 && stirred(value, 0, 0) >> 61 == 0 {
            comm.wait_until(|| grid::nanos() - start >= pause)?;
        }
    }
    Ok(())
}

/// Does nothing with the memory that it is given.
#[kernel]
pub fn touch(_: Comm, _values: Memory<u8>) {}
