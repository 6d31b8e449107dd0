//! Every operation of the device API, in every setup.

mod atomics;
mod fifo;
mod gin;
mod ordering;
mod ports;
mod stage;
mod threads;
mod transfers;
mod ucx;

use outrigger_tests::harness::Test;

fn main() {
    let areas = [
        atomics::tests(),
        fifo::tests(),
        gin::tests(),
        ordering::tests(),
        ports::tests(),
        threads::tests(),
        transfers::tests().into_iter().map(Test::across_processes).collect(),
        ucx::tests(),
    ];
    outrigger_tests::harness::main(areas.into_iter().flatten())
}
