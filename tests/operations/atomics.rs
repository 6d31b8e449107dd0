//! Atomic adds, over both kinds of queue.

use crate::stage::{By, Stage, line, play, sees, small};
use outrigger::{Grid, Location, Result};
use outrigger_tests::calls::pile_on;
use outrigger_tests::harness::{Setup, Test, on_all, pattern};
use outrigger_tests::script::call::*;
use outrigger_tests::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(adds_of_zero_large_negative_and_wrapping_operands),
        test!(an_add_carries_a_signal_and_a_counter),
        test!(seven_ranks_add_to_one_word_while_its_owner_does),
    ]
}

fn adds_of_zero_large_negative_and_wrapping_operands(setup: &Setup) -> Result<()> {
    let sums: [&[i64]; 7] = [
        &[0],
        &[7, 0, 0],
        &[0x1_0000_0001, 0x7654_3210_ffff_ffff],
        &[-1],
        &[5, -0x1234_5678_9abc],
        &[i64::MAX, 2],
        &[i64::MIN, -1, i64::MIN, i64::MIN],
    ];
    let totals = sums.map(|operands| operands.iter().copied().fold(0, i64::wrapping_add));
    play(setup, 2, 2 * 56, |me| {
        let mut script = Vec::new();
        for (start, [add, signal, wait]) in
            [(0, [ADD, SIGNAL, WAIT_NEXT]), (56, [PORT_ADD, PORT_SIGNAL, PORT_WAIT])]
        {
            for (word, operands) in sums.iter().enumerate() {
                let add = line(add).peer(me.next).bytes(start + 8 * word, 0, 0);
                script.extend(operands.iter().map(|&operand| add.value(operand as u64)));
            }
            script.extend([
                line(signal).peer(me.next),
                line(wait).peer(me.previous).value(1),
                sees(start, &totals.map(i64::to_le_bytes).concat()),
            ]);
        }
        script
    })
}

fn an_add_carries_a_signal_and_a_counter(setup: &Setup) -> Result<()> {
    Stage::new(setup, 2, 1008)?.run(By::Thread, |me| {
        vec![
            line(PUT).peer(me.next).bytes(8, 0, 1000),
            line(ADD).peer(me.next).value(-2i64 as u64).signal_add(4, 9).counter(2),
            line(WAIT_SIGNAL).signal(4).value(9),
            sees(0, &[&(-2i64).to_le_bytes()[..], &pattern(me.previous, 1000)].concat()),
            line(WAIT_COUNTER).counter(2).value(1),
        ]
    })
}

fn seven_ranks_add_to_one_word_while_its_owner_does(setup: &Setup) -> Result<()> {
    const THREADS: usize = 40;
    let operands = [0, 1, -3, 1 << 33, i64::MAX, 77, -(1 << 50), 0x0123_4567_89ab_cdef];
    let each = setup.scale(200, 4) as u32;
    // In host memory an add is not atomic with a GPU's own, so there the owner posts its adds too.
    let own_atomics = u32::from(setup.location == Location::Gpu);
    let comms = setup.job_with(8, small)?;
    let windows = on_all(&comms, |comm| {
        let (list, words) = (comm.buffer(8)?, setup.window::<i64>(comm, 2)?);
        list.write(0, &operands)?;
        comm.launch(pile_on, Grid::new(1, THREADS), (each, own_atomics, &list, &words))?;
        Ok(words)
    })?;
    let adds = i64::from(each) * THREADS as i64;
    let theirs = operands.into_iter().fold(0, i64::wrapping_add).wrapping_mul(adds);
    for (comm, window) in comms.iter().zip(windows) {
        let words = window.to_vec()?;
        if comm.rank().0 == 0 {
            assert!(words[1] >= adds, "the owner made {} adds", words[1]);
            assert_eq!(words[0], theirs.wrapping_add(words[1]));
        } else {
            assert_eq!(words, [0, 0]);
        }
    }
    Ok(())
}
