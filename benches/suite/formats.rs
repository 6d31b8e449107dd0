//! Encoding and decoding one descriptor.

use criterion::Criterion;
use outrigger_shared::{Action, Gfd, GfdFields, Place, ProxyTrigger, SignalOp, TriggerFields};
use std::hint::black_box;

pub fn run(criterion: &mut Criterion) {
    let put = Action::Put { from: Place::new(1, 0x100), to: Place::new(2, 0x200), size: 4096 };
    let mut group = criterion.benchmark_group("formats");

    let fields = TriggerFields { signal: true, ..TriggerFields::new(3, put) };
    let trigger = ProxyTrigger::encode(fields).unwrap();
    assert_eq!(trigger.decode(), fields);
    group.bench_function("trigger/encode", |b| b.iter(|| ProxyTrigger::encode(black_box(fields))));
    group.bench_function("trigger/decode", |b| b.iter(|| black_box(trigger).decode()));

    let fields =
        GfdFields { signal: Some(SignalOp::Add(5, 7)), counter: Some(3), ..GfdFields::new(put) };
    let gfd = Gfd::encode(fields).unwrap();
    assert_eq!(gfd.decode(), Ok(fields));
    group.bench_function("gfd/encode", |b| b.iter(|| Gfd::encode(black_box(fields))));
    group.bench_function("gfd/decode", |b| b.iter(|| black_box(&gfd).decode()));
}
