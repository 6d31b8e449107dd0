//! Whole operations between two ranks, from the launch until the data has landed.

use criterion::{Bencher, Criterion, Throughput};
use outrigger::{Backend, Communicator, Grid, Result, Window};
use outrigger_benches::{ping_pong, put_pieces, slot};
use std::time::{Duration, Instant};

const ROUNDS: u32 = 100;

fn parts(comms: &[Communicator], len: usize) -> Result<[Window<u64>; 2]> {
    Ok([comms[0].window(len)?, comms[1].window(len)?])
}

fn time(runs: u64, once: impl Fn() -> Result<()>) -> Duration {
    let start = Instant::now();
    (0..runs).try_for_each(|_| once()).unwrap();
    start.elapsed()
}

/// Rank 0 puts `pieces` pieces of `words` words each.
fn puts(b: &mut Bencher, comms: &[Communicator], by_gfd: u32, pieces: usize, words: usize) {
    let len = pieces * words;
    let (from, to) = (parts(comms, len).unwrap(), parts(comms, len).unwrap());
    let sent: Vec<u64> = (1..=len as u64).collect();
    from[0].write(0, &sent).unwrap();
    let grid = Grid::new(1, pieces.min(256));
    b.iter_custom(|runs| {
        let arguments = (by_gfd, pieces, &from[0], &to[0]);
        time(runs, || comms[0].launch(put_pieces, grid, arguments)?.wait())
    });
    let landed = to[1].to_vec().unwrap();
    for (index, piece) in sent.chunks(words).enumerate() {
        assert!(landed[slot(index, pieces) * words..][..words] == *piece, "piece {index} is wrong");
    }
}

fn round_trips(b: &mut Bencher, comms: &[Communicator]) {
    b.iter_custom(|runs| {
        let balls = parts(comms, 1).unwrap();
        let launch =
            |rank: usize| comms[rank].launch(ping_pong, Grid::new(1, 1), (ROUNDS, &balls[rank]));
        let play = || {
            outrigger::group(|| Ok([launch(0)?, launch(1)?]))?.iter().try_for_each(|it| it.wait())
        };
        let time = time(runs, play);
        assert_eq!(balls[0].to_vec().unwrap(), [2 * u64::from(ROUNDS) * runs]);
        time
    });
}

pub fn run(criterion: &mut Criterion, backend: Backend) {
    let comms = Communicator::builder().backend(backend).local(2).unwrap();
    let (name, scale) = if backend == Backend::Cuda { ("cuda", 16) } else { ("cpu", 1) };
    let mut group = criterion.benchmark_group(name);
    group.sample_size(20).warm_up_time(Duration::from_millis(300));
    group.measurement_time(Duration::from_secs(1));
    for (queue, by_gfd) in [("trigger", 0), ("gfd", 1)] {
        for (size, pieces, words) in [("8B", 8192, 1), ("14KiB", 256, 1792), ("1MiB", 4, 1 << 17)] {
            let pieces = pieces * scale;
            group.throughput(match words {
                1 => Throughput::Elements(pieces as u64),
                _ => Throughput::BytesDecimal((8 * pieces * words) as u64),
            });
            group.bench_function(format!("{queue}/put/{size}"), |b| {
                puts(b, &comms, by_gfd, pieces, words)
            });
        }
    }
    group.throughput(Throughput::Elements(ROUNDS.into()));
    group.bench_function("trigger/ping_pong", |b| round_trips(b, &comms));
}
