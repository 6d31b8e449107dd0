//! The criterion benchmarks. Each checks its results, outside the time that it measures.

mod formats;
mod operations;
mod proxy;

fn main() {
    let mut criterion = criterion::Criterion::default().configure_from_args();
    formats::run(&mut criterion);
    proxy::run(&mut criterion);
    operations::run(&mut criterion, outrigger::Backend::Cpu);
    if cfg!(feature = "cuda") {
        operations::run(&mut criterion, outrigger::Backend::Cuda);
    }
    criterion.final_summary();
}
