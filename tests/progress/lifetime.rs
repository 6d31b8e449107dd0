//! A communicator's end: shutdown drains, and a drop aborts.

use crate::jobs::{PATIENCE, Relay, Stall, assert_says, each, is_plain_cpu, peek, report_of};
use outrigger::{Cause, Communicator, Grid, Location, Rank, Result};
use outrigger_device::{Comm, Memory, kernel};
use outrigger_tests::collectives::stir;
use outrigger_tests::harness::{Setup, Test, assert_same};
use outrigger_tests::progress::exchange::fire_and_forget;
use outrigger_tests::progress::stamp;
use outrigger_tests::progress::waits::{cause, wait};
use outrigger_tests::test;
use std::cell::RefCell;
use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

pub fn tests() -> Vec<Test> {
    vec![
        test!(shutdown_drains_what_is_queued),
        test!(a_drop_ends_every_wait).only(|setup| setup.location == Location::Gpu),
        test!(a_drop_ends_queued_launches).only(Setup::is_plain),
        test!(dropping_a_rank_whose_kernel_has_ended_ends_its_group).only(Setup::is_plain),
        test!(a_thread_that_panics_releases_its_peers).only(Setup::is_plain),
        test!(a_launch_outlives_its_arguments).only(Setup::is_plain),
        test!(no_handle_outlives_its_launch_in_a_thread_local).only(is_plain_cpu),
    ]
}

fn shutdown_drains_what_is_queued(setup: &Setup) -> Result<()> {
    let (comms, len) = (setup.job_with(2, |it| it.queue_depth(256))?, setup.scale(100_000, 500));
    let stamps = |round, rank| (0..len).map(|index| stamp(round, rank, index)).collect::<Vec<_>>();
    let mut rounds = Vec::new();
    for round in 0..4 {
        rounds.push(each(&comms, |comm| {
            Ok((setup.window_of(comm, &stamps(round, comm.rank().0))?, setup.window(comm, len)?))
        })?);
    }
    for windows in &rounds {
        outrigger::group(|| {
            each(&comms, |comm| {
                let (from, to) = &windows[comm.rank().index()];
                comm.launch(fire_and_forget, Grid::new(2, 64), (from, to))
            })
        })?;
    }
    comms.into_iter().try_for_each(Communicator::shutdown)?;
    for (round, windows) in (0..).zip(&rounds) {
        for (sender, (_, to)) in [1, 0].into_iter().zip(windows) {
            assert_same(&peek(to)?, &stamps(round, sender));
        }
    }
    Ok(())
}

fn a_drop_ends_every_wait(setup: &Setup) -> Result<()> {
    let mut comms = setup.job_with(2, |builder| builder.timeout(PATIENCE).queue_depth(64))?;
    let mut stalls = each(&comms, |comm| Stall::new(comm, [0, wait::COUNT - 1]))?;
    let launch =
        |comm: &Communicator| stalls[comm.rank().index()].launch(comm, cause::NOTHING, None);
    outrigger::group(|| each(&comms, launch))?;
    stalls.iter().try_for_each(Stall::await_start)?;
    drop(comms.pop());
    let report = report_of(comms[0].synchronize());
    assert_eq!((report.fault().cause(), report.fault().rank()), (Cause::Aborted, Rank(1)));
    assert_says(&report, "dropped while a launch was running");
    for stall in &mut stalls {
        assert_eq!(stall.statuses()?, [report.fault().to_bits(); wait::COUNT as usize]);
        stall.unstick();
    }
    Ok(())
}

fn a_drop_ends_queued_launches(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, |builder| builder.timeout(PATIENCE))?;
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    (0..50).try_for_each(|_| relays[0].launch(&comms[0]))?;
    drop(comms);
    assert_eq!(report_of(relays[0].tally.to_vec()).fault().cause(), Cause::Aborted);
    assert_eq!(peek(&relays[0].tally)?, [0, 0]);
    Relay::once(setup, &setup.job(2)?)
}

fn dropping_a_rank_whose_kernel_has_ended_ends_its_group(setup: &Setup) -> Result<()> {
    let mut comms = setup.job_with(2, |builder| builder.timeout(PATIENCE))?;
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    let values = comms[0].buffer_in::<u64>(Location::Host, 1)?;
    values.write(0, &[1])?;
    outrigger::group(|| {
        comms[0].launch(stir, Grid::new(1, 1), (&values, 0))?;
        relays[1].launch(&comms[1])
    })?;
    while peek(&values)? == [1] {
        thread::yield_now();
    }
    // Time for a launch that did not wait for its group to end.
    thread::sleep(Duration::from_millis(50));
    drop(comms.remove(0));
    assert_eq!(report_of(comms[0].synchronize()).fault().cause(), Cause::Aborted);
    Ok(())
}

fn a_thread_that_panics_releases_its_peers(setup: &Setup) -> Result<()> {
    let mut comms = setup.job_with(2, |builder| builder.timeout(PATIENCE))?;
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    relays[0].launch(&comms[0])?;
    let doomed = comms.pop();
    let dying = thread::spawn(move || {
        let _held = doomed;
        resume_unwind(Box::new("before its launch"))
    });
    assert!(dying.join().is_err());
    let report = report_of(comms[0].synchronize());
    assert_eq!((report.fault().cause(), report.fault().rank()), (Cause::Aborted, Rank(1)));
    assert_says(&report, "panic");
    Ok(())
}

fn a_launch_outlives_its_arguments(setup: &Setup) -> Result<()> {
    let comms = setup.job(2)?;
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    (0..20).try_for_each(|_| Relay::launch_all(&relays, &comms))?;
    let tallies: Vec<_> = relays.into_iter().map(|relay| relay.tally).collect();
    // These would take the windows' place.
    let newcomers =
        (0..8).map(|_| comms[0].buffer::<u64>(Relay::STAMPS)).collect::<Result<Vec<_>>>()?;
    for tally in tallies {
        assert_eq!(tally.to_vec()?, [20, 20 * Relay::STAMPS as u64]);
    }
    for newcomer in newcomers {
        assert_eq!(newcomer.to_vec()?, [0; Relay::STAMPS]);
    }
    Ok(())
}

fn no_handle_outlives_its_launch_in_a_thread_local(setup: &Setup) -> Result<()> {
    struct CountsWhenDropped(Memory<u32>);
    impl Drop for CountsWhenDropped {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(20));
            self.0.atomic_add(0, 1);
        }
    }
    thread_local!(static KEPT: RefCell<Vec<CountsWhenDropped>> = const { RefCell::new(Vec::new()) });
    #[kernel]
    fn keep(_: Comm, dropped: Memory<u32>) {
        KEPT.with_borrow_mut(|kept| kept.push(CountsWhenDropped(dropped)));
    }

    let comm = setup.job(1)?.remove(0);
    let dropped = comm.buffer(1)?;
    for launches in 1..=2 {
        comm.launch(keep, Grid::new(1, 1), (&dropped,))?;
        assert_eq!(dropped.to_vec()?, [launches]);
    }
    Ok(())
}
