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
const WARP: usize = 32;
/// Both the first channel and the first queue to rank 1.
const LANE: u32 = 1;

/// Writes a queue's descriptor number `index`, given the window's handle.
type Post = fn(&mut MockGpu, u64, usize);

fn put(window: u64, index: usize) -> Action {
    let [from, to] = [index, slot(index, DEPTH)].map(|at| Place::new(window, 8 * at as u64));
    Action::Put { from, to, size: 8 }
}

fn push_put(gpu: &mut MockGpu, index: usize, signal: bool) {
    let fields = TriggerFields { signal, ..TriggerFields::new(LANE, put(0, index)) };
    gpu.push(ProxyTrigger::encode(fields).unwrap());
}

/// Each warp has a channel of its own, as in `outrigger perf atomic_add`.
fn push_add(gpu: &mut MockGpu, index: usize) {
    let add = Action::Add { to: Place::new(0, 8 * slot(index, DEPTH) as u64), operand: 1 };
    let fields = TriggerFields::new(LANE + 2 * (index / WARP) as u32, add);
    gpu.push(ProxyTrigger::encode(fields).unwrap().with_concurrent(!index.is_multiple_of(WARP)));
}

fn post(gpu: &mut MockGpu, action: Action, signal: bool) {
    let signal = signal.then_some(SignalOp::Increment(0));
    gpu.post(LANE as usize, Gfd::encode(GfdFields { signal, ..GfdFields::new(action) }).unwrap());
}

pub fn run(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("drain");
    group.throughput(Throughput::Elements(DEPTH as u64));
    let builder = Communicator::builder().backend(Backend::Cpu).channels(DEPTH / WARP);
    let builder = builder.queue_depth(DEPTH).fifo_depth(DEPTH);
    // With the bytes that each asks the mover to copy.
    let cases: [(&str, Post, u64); 6] = [
        ("trigger/put", |gpu, _, index| push_put(gpu, index, false), 8),
        ("trigger/put_signal", |gpu, _, index| push_put(gpu, index, true), 8),
        ("trigger/add", |gpu, _, index| push_add(gpu, index), 0),
        ("gfd/put", |gpu, window, index| post(gpu, put(window, index), false), 8),
        ("gfd/put_signal", |gpu, window, index| post(gpu, put(window, index), true), 8),
        ("gfd/signal", |gpu, _, _| post(gpu, Action::None, true), 0),
    ];
    for (name, post, bytes) in cases {
        let mut gpu = MockGpu::new(&builder, 2).unwrap();
        let window = gpu.window(0, Location::Gpu, 0, &[8 * DEPTH as u64; 2]).unwrap();
        let mut once = || {
            (0..DEPTH).for_each(|index| post(&mut gpu, window, index));
            let (before, start) = (gpu.stats().operations, Instant::now());
            while gpu.step() {}
            let time = start.elapsed();
            assert_eq!(
                (gpu.stats().operations - before, gpu.retire(), gpu.fault()),
                (DEPTH as u64, bytes * DEPTH as u64, None)
            );
            time
        };
        group.bench_function(name, |b| {
            b.iter_custom(|runs| (0..runs).map(|_| once()).sum::<Duration>())
        });
    }
}
