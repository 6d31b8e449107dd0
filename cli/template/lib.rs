//! The kernels. This library is compiled twice: for the GPU, and for the CPU back end.
#![no_std]

use outrigger_device::{Block, Comm, Fault, Signal, Window, kernel};

outrigger_device::kernel_crate!();

const ARRIVED: Signal = Signal(0);

/// Sends `from` to the next rank's `to`, and waits until the previous rank's has arrived.
/// Launch it with one block.
#[kernel]
pub fn shift(comm: Comm, from: Window<f32>, to: Window<f32>) -> Result<(), Fault> {
    let gin = comm.gin(0).by(Block);
    let put = gin.put(comm.next(), to.at(0), from.all());
    put.signal(ARRIVED).post()?;
    gin.wait_next(ARRIVED, 1)
}
