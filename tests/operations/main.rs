//! Every operation of the device API, in every setup.

mod atomics;
mod extremes;
mod fifo;
mod footprint;
mod gin;
mod nccl;
mod ordering;
mod ports;
mod programs;
mod refusals;
mod stage;
mod threads;
mod transfers;
mod ucx;
mod windows;

use outrigger_tests::harness::Test;

fn main() {
    let areas = [
        atomics::tests(),
        extremes::tests(),
        fifo::tests(),
        footprint::tests(),
        gin::tests(),
        nccl::tests(),
        ordering::tests(),
        ports::tests(),
        programs::tests(),
        refusals::tests(),
        threads::tests(),
        transfers::tests().into_iter().map(Test::across_processes).collect(),
        ucx::tests(),
        windows::tests(),
    ];
    outrigger_tests::harness::main(areas.into_iter().flatten())
}
