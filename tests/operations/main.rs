//! Every operation of the device API, in every setup.

mod atomics;
mod direct;
mod extremes;
mod fetching;
mod fifo;
mod footprint;
mod from_host;
mod fused;
mod generic;
mod gin;
mod libraries;
mod nccl;
mod ordering;
mod packets;
mod pages;
mod ports;
mod programs;
mod refusals;
mod shareable;
mod stage;
mod threads;
mod transfers;
mod trying;
mod ucx;
mod windows;

use outrigger_tests::harness::Test;

fn across_processes(tests: Vec<Test>) -> Vec<Test> {
    tests.into_iter().map(Test::across_processes).collect()
}

fn main() {
    outrigger::internal::keep_ucx_runtimes();
    let areas = [
        across_processes(atomics::tests()),
        direct::tests(),
        extremes::tests(),
        across_processes(fetching::tests()),
        fifo::tests(),
        footprint::tests(),
        from_host::tests(),
        fused::tests(),
        generic::tests(),
        across_processes(gin::tests()),
        libraries::tests(),
        nccl::tests(),
        across_processes(ordering::tests()),
        packets::tests(),
        across_processes(pages::tests()),
        across_processes(ports::tests()),
        programs::tests(),
        refusals::tests(),
        across_processes(shareable::tests()),
        across_processes(threads::tests()),
        across_processes(transfers::tests()),
        trying::tests(),
        ucx::tests(),
        windows::tests(),
    ];
    outrigger_tests::harness::main(areas.into_iter().flatten())
}
