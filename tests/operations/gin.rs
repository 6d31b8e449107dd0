//! GIN's verbs, its signals, counters and shadows, and the options of a post.

use crate::stage::{By, CALLERS, Stage, line, play, sees};
use outrigger::{Grid, Result};
use outrigger_tests::calls::trickle;
use outrigger_tests::harness::{Setup, Test, assert_same, on_all, pattern};
use outrigger_tests::script::call::*;
use outrigger_tests::script::option::*;
use outrigger_tests::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(signals_and_counters_count_apart_and_reset),
        test!(values_of_every_size_land_bit_for_bit),
        test!(a_get_has_landed_after_its_counter_or_a_flush),
        test!(shadows_remember_what_was_waited_for),
        test!(a_width_narrows_reads_and_comparisons),
        test!(every_combination_of_options_delivers),
        test!(the_last_context_signal_and_counter_work).only(Setup::is_plain),
        // Both need a proxy that keeps pace with the kernel, as a thread on a busy host may not.
        test!(aggregated_posts_share_their_commands)
            .only(|setup| matches!(setup.name, "cpu_seeded" | "cuda")),
    ]
}

fn signals_and_counters_count_apart_and_reset(setup: &Setup) -> Result<()> {
    const LARGE: u64 = 0x1122_3344_5566_7788;
    play(setup, 3, 300, |me| {
        let (put, signal) = (line(PUT).peer(me.next), line(SIGNAL).peer(me.next));
        let (read_signal, read_counter) = (line(READ_SIGNAL), line(READ_COUNTER));
        vec![
            put.bytes(0, 0, 100).signal(0).counter(0),
            put.bytes(100, 100, 100).signal_add(5, LARGE).counter(3),
            put.bytes(300, 300, 0).signal(0).counter(3),
            signal.signal_add(0, 0),
            signal.signal(1).counter(3),
            put.bytes(200, 200, 100).lane(1).signal_add(0, 40).counter(0),
            line(WAIT_SIGNAL).signal(1).value(1),
            line(WAIT_SIGNAL).lane(1).signal(0).value(40),
            sees(0, &pattern(me.previous, 300)),
            read_signal.signal(0).gives(2),
            read_signal.signal(5).gives(LARGE),
            read_signal.signal(2).gives(0),
            read_signal.lane(1).signal(1).gives(0),
            line(WAIT_COUNTER).counter(3).value(3),
            line(WAIT_COUNTER).lane(1).counter(0).value(1),
            line(FLUSH),
            read_counter.counter(0).gives(1),
            read_counter.counter(3).gives(3),
            read_counter.lane(1).counter(3).gives(0),
            line(RESET_SIGNAL).signal(0),
            line(RESET_COUNTER).counter(3),
            read_signal.signal(0).gives(0),
            read_signal.signal(1).gives(1),
            read_counter.counter(3).gives(0),
            read_counter.counter(0).gives(1),
            me.meet(),
            signal.signal(0).counter(3),
            me.barrier(),
            line(FLUSH),
            read_signal.signal(0).gives(1),
            read_counter.counter(3).gives(1),
        ]
    })
}

fn values_of_every_size_land_bit_for_bit(setup: &Setup) -> Result<()> {
    // Values of 4 and 8 bytes travel as floats: signalling and quiet NaNs, -0, a subnormal, 1.5.
    let singles = [0x7f80_0001, 0xffc1_2345, 0x8000_0000, 1, 0x3fc0_0000];
    let doubles = [0x7ff0_0000_0000_0001, 0xfff8_1234_5678_9abc, 1 << 63, 1, 0x3ff8 << 48];
    let others = [1, 2, 3, 4, 6, 8].map(|size| (size, 0xf1e2_d3c4_b5a6_9788));
    let values = [&singles.map(|bits| (4, bits))[..], &doubles.map(|bits| (8, bits)), &others];
    let values: Vec<(usize, u64)> = values.concat().repeat(8);
    // Each value meets each alignment, on a background that shows a write which is too wide.
    let offset = |index: usize| 16 * index + index / 16;
    let bytes = offset(values.len());
    play(setup, 2, bytes, |me| {
        let mut wanted = pattern(me.previous, bytes);
        let mut script = vec![line(PUT).peer(me.next).bytes(0, 0, bytes), line(FLUSH)];
        for (index, &(size, value)) in values.iter().enumerate() {
            wanted[offset(index)..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
            let put = line(PUT_VALUE).peer(me.next).bytes(offset(index), 0, size).value(value);
            script.push(put.signal(0));
        }
        script.extend([line(WAIT_SIGNAL).signal(0).value(values.len() as u64), sees(0, &wanted)]);
        script
    })
}

fn a_get_has_landed_after_its_counter_or_a_flush(setup: &Setup) -> Result<()> {
    play(setup, 3, 40_000, |me| {
        let of = |rank| pattern(rank, 40_000);
        vec![
            line(GET).peer(me.next).bytes(3, 10, 30_000).counter(1),
            line(WAIT_COUNTER).counter(1).value(1),
            sees(3, &of(me.next)[10..30_010]),
            line(GET).peer(me.previous).bytes(31_000, 39_999, 1),
            line(GET).peer(me.rank).bytes(32_000, 0, 8000),
            line(GET).peer(me.next).bytes(40_000, 40_000, 0),
            line(FLUSH),
            sees(31_000, &[of(me.previous)[39_999], 0]),
            sees(32_000, &of(me.rank)[..8000]),
            sees(30_003, &[0; 997]),
        ]
    })
}

fn shadows_remember_what_was_waited_for(setup: &Setup) -> Result<()> {
    let (shadow, follow) = (line(READ_SHADOW).signal(2), line(WAIT_FOLLOW).signal(2));
    for by in CALLERS {
        let stage = Stage::new(setup, 2, 1)?;
        stage.run(by, |me| {
            vec![
                shadow.gives(0),
                line(SIGNAL).peer(me.next).signal_add(2, 10),
                line(WAIT_NEXT).signal(2).value(3),
                shadow.gives(3),
                follow.value(2).gives(3 << 32 | 7),
                shadow.gives(10),
            ]
        })?;
        stage.run(by, |me| {
            vec![
                line(SIGNAL).peer(me.next).signal_add(2, 5),
                line(WAIT_NEXT).signal(2).value(5),
                line(READ_SIGNAL).signal(2).gives(15),
                follow.value(0).gives(15 << 32),
                line(READ_SHADOW).signal(1).gives(0),
                line(RESET_SIGNAL).signal(2),
                shadow.gives(0),
            ]
        })?;
    }
    Ok(())
}

fn a_width_narrows_reads_and_comparisons(setup: &Setup) -> Result<()> {
    play(setup, 2, 1, |me| {
        let (signal, read) = (line(SIGNAL).peer(me.next), line(READ_SIGNAL).signal(0));
        let wait = line(WAIT_SIGNAL).signal(0).bits(8);
        vec![
            signal.signal_add(0, 0x1234_00f0).counter(0),
            me.barrier(),
            read.bits(8).gives(0xf0),
            read.bits(20).gives(0x4_00f0),
            // In 64 bits this would never come.
            wait.value(0x7fff_ffff_ff00_00f0),
            me.meet(),
            signal.signal_add(0, 0x20).counter(0),
            // In 8 bits, 0xf0 has not reached 0x10.
            wait.value(0x10),
            read.gives(0x1234_0110),
            line(WAIT_FOLLOW).signal(0).bits(8).value(1).gives(0x10),
            signal.signal(1).counter(0),
            line(FLUSH),
            line(READ_COUNTER).counter(0).bits(1).gives(1),
            line(WAIT_COUNTER).counter(0).bits(2).value(0x103),
        ]
    })
}

fn every_combination_of_options_delivers(setup: &Setup) -> Result<()> {
    let switches = [AGGREGATE, SKIP_CREDIT, BLOCK_SHARING, SCRATCH];
    play(setup, 2, 48 * 50, |me| {
        let mut script = Vec::new();
        for round in 0..48 {
            let chosen = (0..4).filter(|bit| round >> bit & 1 != 0).map(|bit| switches[bit]);
            let options =
                chosen.sum::<u32>() | [0, RELEASED_TO_GPU, RELEASED_TO_SYSTEM][round / 16];
            let (at, byte) = (round * 50, round as u8 + 1);
            script.extend([
                line(FILL).bytes(0, at, 50).value(byte.into()),
                line(PUT).peer(me.next).bytes(at, at, 50).signal(0).counter(0).with(options),
                line(FLUSH).with(RELAXED),
                line(READ_COUNTER).counter(0).gives(byte.into()),
                line(WAIT_NEXT).signal(0).value(1).with(RELAXED),
                sees(at, &[byte; 50]),
            ]);
        }
        script
    })
}

fn the_last_context_signal_and_counter_work(setup: &Setup) -> Result<()> {
    for (contexts, signals, counters) in [(1024, 1, 1), (4, 1 << 15, 1 << 16)] {
        let comms = setup.job_with(2, |builder| {
            builder.queue_depth(2).contexts(contexts).signals(signals).counters(counters)
        })?;
        let [lane, signal, counter] = [contexts, signals, counters].map(|count| count as u32 - 1);
        Stage::on(setup, comms, 64)?.run(By::Thread, |me| {
            vec![
                line(PUT).peer(me.next).bytes(0, 0, 64).lane(lane).signal(signal).counter(counter),
                line(WAIT_SIGNAL).lane(lane).signal(signal).value(1),
                line(WAIT_COUNTER).lane(lane).counter(counter).value(1),
                sees(0, &pattern(me.previous, 64)),
                line(READ_SIGNAL).signal(signal).gives(0),
                line(READ_COUNTER).counter(counter).gives(0),
            ]
        })?;
    }
    Ok(())
}

fn aggregated_posts_share_their_commands(setup: &Setup) -> Result<()> {
    let sent: Vec<u32> = (1..=1000).collect();
    let commands = |aggregate: u32| -> Result<u64> {
        let comms = setup.job_with(1, |builder| builder.queue_depth(1024))?;
        let targets = on_all(&comms, |comm| {
            let (from, to) = (setup.window_of(comm, &sent)?, setup.window(comm, sent.len())?);
            comm.launch(trickle, Grid::new(1, 1), (aggregate, &from, &to)).map(|_| to)
        })?;
        assert_same(&targets[0].to_vec()?, &sent);
        Ok(comms[0].stats().commands)
    };
    // Each put needs a copy. The rest are signals, counters and credit.
    let (apart, together) = (commands(0)? - 1000, commands(1)? - 1000);
    assert!(together * 2 < apart, "{together} further commands with aggregation, {apart} without");
    Ok(())
}
