//! Counts that wrap, offsets past 4 GiB, and a great many signals.

use crate::stage::{By, CALLERS, Stage, line, sees, small};
use outrigger::{Grid, Result};
use outrigger_tests::calls::{count_polls, signal_often};
use outrigger_tests::harness::{Setup, Test, on_all, pattern};
use outrigger_tests::script::call::*;
use outrigger_tests::test;
use outrigger_tests::transfers::{BY_GFD, BY_TRIGGER};

pub fn tests() -> Vec<Test> {
    vec![
        test!(indices_counters_and_signals_wrap_without_effect),
        test!(offsets_past_4_gib_reach_the_right_bytes).only(Setup::is_plain),
        test!(a_size_past_4_gib_is_copied_whole).only(|setup| setup.name == "cuda"),
        test!(a_million_signals_without_a_flush_are_counted_exactly),
    ]
}

fn indices_counters_and_signals_wrap_without_effect(setup: &Setup) -> Result<()> {
    const COUNTER_MASK: u64 = (1 << 56) - 1;
    // The low half is as near to the indices' wrap as the whole is to the counters'.
    const START: u64 = (1 << 56) - 10;
    const SIGNAL_START: u64 = u64::MAX - 9;
    for (by, depth) in CALLERS.into_iter().zip([1, 4, 64]) {
        let comms = setup.job_with(2, |builder| {
            builder.queue_depth(depth).fifo_depth(depth).counts_start_at(START)
        })?;
        Stage::on(setup, comms, 2400)?.run(by, |me| {
            let sent = pattern(me.previous, 2400);
            let mut script =
                vec![line(SIGNAL).peer(me.next).signal_add(0, SIGNAL_START), me.barrier()];
            // Four at a time, so that some waits begin before a wrap and end after it.
            for round in 1..=6 {
                let (start, count) = (400 * (round - 1), 4 * round as u64);
                for at in (start..start + 400).step_by(100) {
                    script.push(line(PUT).peer(me.next).bytes(at, at, 50).signal(0).counter(0));
                    script.push(line(PORT_PUT).peer(me.next).bytes(at + 50, at + 50, 50));
                }
                script.extend([
                    line(WAIT_COUNTER).value((START + count) & COUNTER_MASK),
                    line(READ_COUNTER).gives((START + count) & COUNTER_MASK),
                    line(PORT_FLUSH).peer(me.next),
                    line(WAIT_SIGNAL).value(SIGNAL_START.wrapping_add(count)),
                    line(READ_SIGNAL).gives(SIGNAL_START.wrapping_add(count)),
                    line(FLUSH),
                    me.meet(),
                    sees(start, &sent[start..start + 400]),
                ]);
            }
            script
        })?;
    }
    Ok(())
}

const GIB_4: usize = 1 << 32;

/// One window of a little over 4 GiB for each rank, as both source and target.
fn vast_stage(setup: &Setup, ranks: usize, bytes: usize) -> Result<Stage> {
    let comms = setup.job_with(ranks, small)?;
    let windows = on_all(&comms, |comm| comm.window::<u8>(bytes).map(|it| [it.clone(), it]))?;
    Ok(Stage { windows, comms })
}

fn offsets_past_4_gib_reach_the_right_bytes(setup: &Setup) -> Result<()> {
    let stage = vast_stage(setup, 2, GIB_4 + 4096)?;
    for (me, window) in stage.targets() {
        window.write(GIB_4 + 3000, &pattern(me.rank, 1000))?;
    }
    stage.run(By::Warp, |me| {
        let sent = pattern(me.previous, 1000);
        vec![
            line(PUT).peer(me.next).bytes(GIB_4 - 300, GIB_4 + 3000, 600),
            line(GET).peer(me.previous).bytes(GIB_4 + 1000, GIB_4 + 3000, 1000),
            line(PUT_VALUE).peer(me.next).bytes(GIB_4 + 2000, 0, 2).value(0x0201),
            line(ADD).peer(me.next).bytes(GIB_4 + 2008, 0, 0).value(3),
            line(FLUSH),
            me.barrier(),
            sees(GIB_4 - 300, &sent[..600]),
            sees(GIB_4 + 1000, &sent),
            sees(GIB_4 + 2000, &[1, 2, 0, 0, 0, 0, 0, 0, 3, 0]),
            sees(0, &[0; 4096]),
        ]
    })
}

/// Only on a GPU, where it takes milliseconds.
fn a_size_past_4_gib_is_copied_whole(setup: &Setup) -> Result<()> {
    const SIZE: usize = GIB_4 + 1000;
    let stage = vast_stage(setup, 1, 2 * SIZE)?;
    // Samples straddle every 64 MiB, where the proxy cuts a put.
    let samples = || (0..=64).map(|part| (part, ((part as usize) << 26).saturating_sub(500)));
    for (_, window) in stage.targets() {
        samples().try_for_each(|(salt, at)| window.write(at, &pattern(salt, 1500)))?;
    }
    stage.run(By::Block, |_| {
        let seen = samples().map(|(salt, at)| sees(SIZE + at, &pattern(salt, 1500)));
        [line(PUT).bytes(SIZE, 0, SIZE), line(FLUSH)].into_iter().chain(seen).collect()
    })
}

fn a_million_signals_without_a_flush_are_counted_exactly(setup: &Setup) -> Result<()> {
    let each = if setup.is_plain() { 2000 } else { 10 };
    let comms = setup.job_with(2, |builder| builder.queue_depth(4096))?;
    let stage = Stage::on(setup, comms, 1)?;
    // Each poll is an atomic on one word, so the semaphore gets fewer.
    for (queue, each) in [(BY_GFD, each), (BY_TRIGGER, each / 10)] {
        on_all(&stage.comms, |comm| {
            let each = if comm.rank().0 == 0 { each } else { 1u32 };
            comm.launch(signal_often, Grid::new(2, 250), (queue, each))
        })?;
    }
    let total = |rank: u32, each: u32| if rank == 1 { 500 * u64::from(each) } else { 500 };
    stage.run(By::Thread, |me| {
        vec![
            line(WAIT_SIGNAL).value(total(me.rank, each)),
            line(PORT_FLUSH).peer(me.next),
            me.barrier(),
            line(READ_SIGNAL).gives(total(me.rank, each)),
        ]
    })?;
    let counts = on_all(&stage.comms, |comm| {
        let count = comm.buffer(1)?;
        comm.launch(count_polls, Grid::new(1, 1), (&count,)).map(|_| count)
    })?;
    for (comm, count) in stage.comms.iter().zip(counts) {
        assert_eq!(count.to_vec()?, [total(comm.rank().0, each / 10)]);
    }
    Ok(())
}
