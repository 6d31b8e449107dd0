//! How fast the proxy drains a full queue into the mover's ring.
//!
//! The same core fills the queue, so its slots come from the cache: a GPU's would not.

use criterion::{Criterion, Throughput};
use outrigger::internal::MockGpu;
use outrigger::{Backend, Communicator, Location};
use outrigger_benches::slot;
use outrigger_shared::{Action, Gfd, GfdFields, Place, ProxyTrigger, SignalOp, TriggerFields};
use std::time::{Duration, Instant};

const DEPTH: usize = 8192;
/// Both the channel and the queue to rank 1.
const LANE: u32 = 1;

fn fill(gpu: &mut MockGpu, window: u64, by_gfd: bool, signal: bool) {
    for index in 0..DEPTH {
        let [from, to] = [index, slot(index, DEPTH)].map(|at| Place::new(window, 8 * at as u64));
        let put = Action::Put { from, to, size: 8 };
        if by_gfd {
            let signal = signal.then_some(SignalOp::Increment(0));
            gpu.post(
                LANE as usize,
                Gfd::encode(GfdFields { signal, ..GfdFields::new(put) }).unwrap(),
            );
        } else {
            gpu.push(
                ProxyTrigger::encode(TriggerFields { signal, ..TriggerFields::new(LANE, put) })
                    .unwrap(),
            );
        }
    }
}

pub fn run(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("drain");
    group.throughput(Throughput::Elements(DEPTH as u64));
    let builder =
        Communicator::builder().backend(Backend::Cpu).queue_depth(DEPTH).fifo_depth(DEPTH);
    for (name, by_gfd, signal) in [
        ("trigger/put", false, false),
        ("trigger/put_signal", false, true),
        ("gfd/put", true, false),
        ("gfd/put_signal", true, true),
    ] {
        let mut gpu = MockGpu::new(&builder, 2).unwrap();
        let handle = gpu.window(0, Location::Gpu, 0, &[8 * DEPTH as u64; 2]).unwrap();
        let mut once = || {
            fill(&mut gpu, if by_gfd { handle } else { 0 }, by_gfd, signal);
            let start = Instant::now();
            while gpu.step() {}
            let time = start.elapsed();
            assert_eq!((gpu.retire(), gpu.fault()), (8 * DEPTH as u64, None));
            time
        };
        group.bench_function(name, |b| {
            b.iter_custom(|runs| (0..runs).map(|_| once()).sum::<Duration>())
        });
    }
}
