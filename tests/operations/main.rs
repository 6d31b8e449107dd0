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

fn main() {
    let areas = [
        atomics::tests(),
        fifo::tests(),
        gin::tests(),
        ordering::tests(),
        ports::tests(),
        threads::tests(),
        transfers::tests(),
        ucx::tests(),
    ];
    outrigger_tests::harness::main(areas.into_iter().flatten())
}
