//! Puts land byte for byte, and touch nothing else.

use outrigger::{Builder, Grid, Result};
use outrigger_tests::harness::{Setup, Test, assert_same, on_all, pattern};
use outrigger_tests::test;
use outrigger_tests::transfers::{BY_GFD, BY_TRIGGER, scatter};

pub fn tests() -> Vec<Test> {
    vec![
        test!(eight_ranks_pass_pieces_round_a_ring),
        test!(every_alignment_of_source_and_destination),
        test!(large_puts_are_shared_between_blocks),
        test!(more_threads_than_slots),
    ]
}

/// Lays out jobs, given each one's misalignments and length, with gaps between them.
fn lay_out(shapes: impl IntoIterator<Item = (u64, u64, u64)>) -> (Vec<[u64; 3]>, usize) {
    let mut end = 0;
    let place = |(source, destination, len): (u64, u64, u64)| {
        let start = end;
        end = (start + len + 32).next_multiple_of(16);
        [start + source, start + destination, len]
    };
    (shapes.into_iter().map(place).collect(), end as usize)
}

fn check_scatter(
    setup: &Setup,
    ranks: usize,
    grid: Grid,
    adjust: impl Fn(Builder) -> Builder,
    shapes: impl IntoIterator<Item = (u64, u64, u64)>,
) -> Result<()> {
    let (jobs, bytes) = lay_out(shapes);
    let comms = setup.job_with(ranks, adjust)?;
    for queue in [BY_TRIGGER, BY_GFD] {
        let targets = on_all(&comms, |comm| {
            let (from, to) = (
                setup.window_of(comm, &pattern(comm.rank().0, bytes))?,
                setup.window::<u8>(comm, bytes)?,
            );
            let list = comm.buffer(jobs.len())?;
            list.write(0, &jobs)?;
            comm.launch(scatter, grid, (queue, &list, &from, &to)).map(|_| to)
        })?;
        for (comm, to) in comms.iter().zip(targets) {
            let (sent, mut wanted) = (
                pattern(((comm.rank().index() + ranks - 1) % ranks) as u32, bytes),
                vec![0; bytes],
            );
            for [source, destination, len] in
                jobs.iter().map(|job| job.map(|number| number as usize))
            {
                wanted[destination..][..len].copy_from_slice(&sent[source..][..len]);
            }
            assert_same(&to.to_vec()?, &wanted);
        }
    }
    Ok(())
}

fn eight_ranks_pass_pieces_round_a_ring(setup: &Setup) -> Result<()> {
    check_scatter(
        setup,
        8,
        Grid::new(2, 256),
        |builder| builder,
        (0..1000).map(|job| (job % 3, job % 5, job * 37 % 700)),
    )
}

fn every_alignment_of_source_and_destination(setup: &Setup) -> Result<()> {
    let lengths = [0, 1, 4, 7, 8, 9, 16, 17, 31, 32, 33, 47, 64, 72, 1551, 4096, 4113];
    let shapes = (0..256).flat_map(|both| lengths.map(|len| (both / 16, both % 16, len)));
    check_scatter(setup, 2, Grid::new(1, 96), |builder| builder, shapes)
}

fn large_puts_are_shared_between_blocks(setup: &Setup) -> Result<()> {
    let largest = setup.scale(70 << 20, 3 << 20) as u64;
    check_scatter(
        setup,
        2,
        Grid::new(1, 32),
        |builder| builder,
        [(0, 0, largest), (3, 9, (2 << 20) + 5), (8, 0, 300_000)],
    )
}

fn more_threads_than_slots(setup: &Setup) -> Result<()> {
    [1, 4, 64].into_iter().try_for_each(|slots| {
        let shapes = (0..800).map(|job| (0, 0, 8 + job % 3));
        check_scatter(
            setup,
            2,
            Grid::new(2, 200),
            |builder| builder.queue_depth(slots).fifo_depth(slots),
            shapes,
        )
    })
}
