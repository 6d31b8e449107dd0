//! The seeded CPU back end finds users' bugs, passes correct kernels, and repeats its runs.

use crate::jobs::{assert_says, is_plain_cpu, report_of};
use outrigger::device::{Kernel, Memory, Window};
use outrigger::{Cause, Communicator, Grid, Operation, Rank, Result};
use outrigger_tests::harness::{Setup, Test, on_all};
use outrigger_tests::progress::bugs;
use outrigger_tests::test;
use std::collections::HashSet;
use std::env;
use std::process::Command;
use std::time::Duration;

const SEEDS: u64 = 32;

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(seeds_catch_a_read_before_the_signal),
        test!(seeds_catch_a_source_reused_before_flush),
        test!(ranks_that_wait_for_each_other_are_both_named),
        test!(a_seed_repeats_its_run),
        test!(a_failing_test_prints_its_seed),
    ];
    tests.map(|test| test.only(is_plain_cpu)).into()
}

fn seeded(setup: &Setup, seed: u64) -> Result<Vec<Communicator>> {
    setup.job_with(2, |builder| builder.seed(seed))
}

type Swap = Kernel<(u32, Window<u64>, Window<u64>, Memory<u64>)>;

/// Whether each rank ends up with the other's value.
fn swaps(comms: &[Communicator], kernel: Swap, mended: u32) -> Result<bool> {
    let results = on_all(comms, |comm| {
        let (from, to, result) = (comm.window(1)?, comm.window(1)?, comm.buffer(1)?);
        from.write(0, &[10 + u64::from(comm.rank().0)])?;
        comm.launch(kernel, Grid::new(1, 1), (mended, &from, &to, &result)).map(|_| result)
    })?;
    Ok([results[0].to_vec()?, results[1].to_vec()?] == [[11], [10]])
}

fn check_caught(setup: &Setup, kernel: Swap) -> Result<()> {
    let mut caught = 0;
    for seed in 0..SEEDS {
        assert!(swaps(&seeded(setup, seed)?, kernel, 1)?, "seed {seed} fails the mended kernel");
        let passed = swaps(&seeded(setup, seed)?, kernel, 0)?;
        assert_eq!(swaps(&seeded(setup, seed)?, kernel, 0)?, passed, "seed {seed} did not repeat");
        caught += u64::from(!passed);
    }
    eprintln!("{caught} of {SEEDS} seeds catch {}", kernel.name());
    assert!(caught >= SEEDS / 4);
    Ok(())
}

fn seeds_catch_a_read_before_the_signal(setup: &Setup) -> Result<()> {
    check_caught(setup, bugs::read_before_signal())
}

fn seeds_catch_a_source_reused_before_flush(setup: &Setup) -> Result<()> {
    check_caught(setup, bugs::reuse_before_flush())
}

fn ranks_that_wait_for_each_other_are_both_named(setup: &Setup) -> Result<()> {
    let run = |comms: &[Communicator], mended: u32| {
        on_all(comms, |comm| comm.launch(bugs::wait_for_each_other, Grid::new(1, 1), (mended,)))
    };
    for seed in 0..4 {
        run(&seeded(setup, seed)?, 1)?;
        let comms = setup.job_with(2, |it| it.seed(seed).timeout(Duration::from_millis(20)))?;
        let report = report_of(run(&comms, 0));
        assert_eq!((report.fault().cause(), report.seed()), (Cause::Timeout, Some(seed)));
        let waiters: Vec<_> = report.waiters().iter().map(|it| (it.rank, it.operation)).collect();
        assert_eq!(waiters, [0, 1].map(|rank| (Rank(rank), Operation::WaitSignal)), "{report}");
        for rank in 0..2 {
            assert_says(&report, &format!("rank {rank}, block 0, thread 0 waited for signal 0"));
        }
        assert_says(&report, &format!("repeat this run with OUTRIGGER_SEED={seed}"));
    }
    Ok(())
}

fn a_seed_repeats_its_run(setup: &Setup) -> Result<()> {
    let history = |seed| -> Result<Vec<Vec<u64>>> {
        let (comms, mut logs) = (seeded(setup, seed)?, Vec::new());
        for _ in 0..3 {
            logs.extend(on_all(&comms, |comm| {
                let log = comm.buffer(1 + 2 * 40)?;
                comm.launch(bugs::race, Grid::new(2, 40), (&log,)).map(|_| log)
            })?);
        }
        logs.iter().map(|log| log.to_vec()).collect()
    };
    let mut distinct = HashSet::new();
    for seed in 0..8 {
        let first = history(seed)?;
        assert!(first == history(seed)?, "seed {seed} did not repeat");
        distinct.insert(first);
    }
    assert_eq!(distinct.len(), 8);
    Ok(())
}

fn a_failing_test_prints_its_seed(setup: &Setup) -> Result<()> {
    const IN_CHILD: &str = "OUTRIGGER_TEST_FAIL_ON_PURPOSE";
    if env::var_os(IN_CHILD).is_some() {
        let _comms = setup.job(2)?;
        panic!("on purpose");
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["a_failing_test_prints_its_seed::cpu", "--exact"])
        .envs([(IN_CHILD, "1"), ("OUTRIGGER_SEED", "77"), ("RUST_BACKTRACE", "0")])
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert_eq!(printed.matches("repeat this run with OUTRIGGER_SEED=77").count(), 1, "{printed}");
    Ok(())
}
