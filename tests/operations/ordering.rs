//! What a signal, a counter, a flush and a barrier prove.

use crate::stage::{By, Line, Stage, line, play, sees, small};
use outrigger::{Grid, Result};
use outrigger_tests::calls::ping_pong;
use outrigger_tests::harness::{Setup, Test, assert_same, on_all, pattern};
use outrigger_tests::script::call::*;
use outrigger_tests::test;
use outrigger_tests::transfers::{BY_GFD, BY_TRIGGER};

pub fn tests() -> Vec<Test> {
    vec![
        test!(ping_pong_from_one_element_to_four_million),
        test!(a_bare_signal_follows_a_large_put_and_a_small_one),
        test!(the_source_is_free_after_a_flush_or_a_counter),
        test!(a_flush_orders_two_puts_to_the_same_bytes),
        test!(a_barrier_brings_every_members_data),
        test!(teams_pass_their_barriers_apart),
    ]
}

fn ping_pong_from_one_element_to_four_million(setup: &Setup) -> Result<()> {
    let most = if setup.is_plain() { 4 << 20 } else { 1 << 16 };
    let comms = setup.job_with(2, small)?;
    let grid = Grid::new(1, if setup.is_cuda() { 1024 } else { 3 });
    for queue in [BY_TRIGGER, BY_GFD] {
        let balls = on_all(&comms, |comm| setup.window::<u32>(comm, most + 1))?;
        let mut wanted = vec![0; most + 1];
        for len in (0..=22).step_by(2).map(|power| 1 << power).take_while(|&len| len <= most) {
            let (rounds, mut balls) = (if len < 1000 { 5 } else { 1 }, balls.iter());
            on_all(&comms, |comm| {
                comm.launch(ping_pong, grid, (queue, rounds, len, balls.next().unwrap()))
            })?;
            wanted[..len].iter_mut().for_each(|element| *element += 2 * rounds);
        }
        balls.iter().try_for_each(|ball| ball.to_vec().map(|ball| assert_same(&ball, &wanted)))?;
    }
    Ok(())
}

fn a_bare_signal_follows_a_large_put_and_a_small_one(setup: &Setup) -> Result<()> {
    let large = if setup.name == "cuda" { 16 << 20 } else { 1 << 20 };
    let sent = [0, 1].map(|rank| pattern(rank, large + 8));
    for [put, signal, wait] in [[PUT, SIGNAL, WAIT_NEXT], [PORT_PUT, PORT_SIGNAL, PORT_WAIT]] {
        let stage = Stage::new(setup, 2, large + 8)?;
        stage.run(By::Block, |me| {
            let mut script = vec![
                line(put).peer(me.next).bytes(0, 0, large),
                line(put).peer(me.next).bytes(large, large, 8),
                line(signal).peer(me.next),
                line(wait).peer(me.previous).value(1),
            ];
            // Samples are quick enough to overtake a copy that is still running.
            let samples = (0..=16).rev().map(|sixteenth| (large / 16 * sixteenth).max(62) - 62);
            script.extend(samples.map(|at| sees(at, &sent[me.previous as usize][at..at + 70])));
            script
        })?;
        for (me, target) in stage.targets() {
            assert_same(&target.to_vec()?, &sent[me.previous as usize]);
        }
    }
    Ok(())
}

fn the_source_is_free_after_a_flush_or_a_counter(setup: &Setup) -> Result<()> {
    let bytes = if setup.name == "cuda" { 8 << 20 } else { 1 << 19 };
    let sent = [0, 1].map(|rank| pattern(rank, bytes));
    let ways: [&[Line]; 4] = [
        &[line(PUT), line(FLUSH)],
        &[line(PUT).counter(0), line(WAIT_COUNTER).value(1)],
        &[line(PORT_PUT), line(PORT_FLUSH)],
        &[line(PORT_PUT_SIGNAL_FLUSH)],
    ];
    for way in ways {
        let stage = Stage::new(setup, 2, bytes)?;
        stage.run(By::Block, |me| {
            let way = way.iter().map(|line| line.peer(me.next).bytes(0, 0, bytes));
            let spoil = (1..=16).rev().map(|part| line(FILL).bytes(0, bytes / 16 * part - 70, 70));
            way.chain(spoil).chain([me.barrier()]).collect()
        })?;
        for (me, target) in stage.targets() {
            assert_same(&target.to_vec()?, &sent[me.previous as usize]);
        }
    }
    Ok(())
}

fn a_flush_orders_two_puts_to_the_same_bytes(setup: &Setup) -> Result<()> {
    const BYTES: usize = 1 << 19;
    Stage::new(setup, 2, BYTES)?.run(By::Warp, |me| {
        let (end, small) = (BYTES - 8, &pattern(me.previous, 8));
        let mut script = Vec::new();
        for [first, flush, second] in [[PUT, FLUSH, PORT_PUT], [PORT_PUT, PORT_FLUSH, PUT]] {
            let steps = [
                line(first).bytes(0, 0, BYTES),
                line(flush),
                line(second).bytes(end, 0, 8),
                line(FLUSH),
                line(PORT_FLUSH),
            ];
            script.extend(steps.map(|step| step.peer(me.next)));
            script.extend([me.meet(), sees(end, small), me.meet()]);
        }
        script
    })
}

fn a_barrier_brings_every_members_data(setup: &Setup) -> Result<()> {
    const ROW: usize = 300;
    play(setup, 4, 4 * 4 * ROW, |me| {
        let mut script = Vec::new();
        for round in 0..4 {
            let at = |rank: u32| (4 * round + rank as usize) * ROW;
            script.extend((0..4).map(|peer| line(PUT).peer(peer).bytes(at(me.rank), round, ROW)));
            script.push(me.barrier());
            script.extend((0..4).map(|peer| sees(at(peer), &pattern(peer, ROW + round)[round..])));
        }
        script
    })
}

fn teams_pass_their_barriers_apart(setup: &Setup) -> Result<()> {
    // The odd ranks pass more barriers than the even ones, so neither team can be waiting for the other.
    Stage::new(setup, 5, 600)?.run(By::Warp, |me| {
        let (first, size) = if me.rank % 2 == 0 { (0, 3) } else { (1, 2) };
        let member = |step: u32| first + (me.rank / 2 + step) % size * 2;
        let barrier = line(BARRIER).bytes(0, first as usize, size as usize).value(2);
        let sent = pattern(member(size - 1), 600);
        let round = |at: usize| {
            [line(PUT).peer(member(1)).bytes(at, at, 100), barrier, sees(at, &sent[at..at + 100])]
        };
        let rounds = (0..2 + 4 * first as usize).flat_map(|index| round(100 * index));
        rounds.chain([me.barrier()]).collect()
    })
}
