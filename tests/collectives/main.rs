//! Collectives, sends and receives, and groups, in every setup.

mod algorithms;
mod batching;
mod counted;
mod data;
mod groups;
mod hosts;
mod jobs;
mod joins;
mod messages;
mod mistakes;
mod moving;
mod reducing;
mod scaling;
mod sequences;
mod splitting;
mod thread_ends;
mod types;

fn main() {
    outrigger::internal::keep_ucx_runtimes();
    let areas = [
        moving::tests(),
        reducing::tests(),
        scaling::tests(),
        counted::tests(),
        types::tests(),
        algorithms::tests(),
        hosts::tests(),
        messages::tests(),
        batching::tests(),
        sequences::tests(),
        mistakes::tests(),
        groups::tests(),
        jobs::tests(),
        joins::tests(),
        splitting::tests(),
        thread_ends::tests(),
    ];
    outrigger_tests::harness::main(areas.into_iter().flatten())
}
