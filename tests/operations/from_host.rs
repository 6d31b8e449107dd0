//! The host's puts, signals and waits, and windows that several communicators share.

use crate::stage::{Role, small};
use outrigger::device::Signal;
use outrigger::{Cause, Communicator, Error, Location, Rank, Result, Window};
use outrigger_tests::harness::capture::Graph;
use outrigger_tests::harness::{Setup, Test, meet, on_all};
use outrigger_tests::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_host_puts_signals_flushes_and_waits).across_processes(),
        test!(a_hosts_wait_lasts_until_the_signal).only(Setup::is_transport),
        test!(the_hosts_mistakes_are_errors_but_for_the_peers_range).only(Setup::is_plain),
        test!(the_hosts_calls_join_a_capture).only(|it| it.name == "cuda"),
        test!(two_jobs_share_a_window_and_either_may_end_first).across_processes(),
        test!(a_window_that_other_processes_cannot_map_is_not_shared)
            .across_processes()
            .only(|it| it.name.ends_with("processes_host")),
    ]
}

/// Each rank's is its own number in every element, plus 1.
fn numbered(setup: &Setup, comm: &Communicator) -> Result<Window<u32>> {
    setup.window_of(comm, &[comm.rank().0 + 1; 6])
}

/// Sends the first element to the next rank's element `to`, and waits for the previous rank's.
fn pass_on(comm: &Communicator, window: &Window<u32>, to: usize) -> Result<()> {
    let gin = comm.gin(0);
    gin.put(Rank(Role::of(comm).next), window, to, window, ..1).signal(Signal(0)).post()?;
    gin.wait_next(Signal(0), 1).map(drop)
}

fn the_host_puts_signals_flushes_and_waits(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, small)?;
    let windows = on_all(&comms, |comm| {
        let next = Rank(Role::of(comm).next);
        let from = setup.window_of(comm, &[10, 20, 30, 40 + comm.rank().0])?;
        let to = setup.window::<u32>(comm, 5)?;
        comm.gin(1).put(next, &to, 3, &from, 2..).post()?;
        comm.gin(1).flush()?;
        comm.gin(2).put(next, &to, 0, &from, 1..2).signal_add(Signal(3), 5).post()?;
        comm.gin(2).signal(next, Signal(3)).post()?;
        comm.gin(2).wait_signal(Signal(3), 6)?;
        let library = comm.library("cache")?;
        let own = numbered(setup, &library)?;
        pass_on(&library, &own, 1)?;
        Ok((to, own))
    })?;
    for (comm, (to, own)) in comms.iter().zip(windows) {
        let previous = Role::of(comm).previous;
        assert_eq!(to.to_vec()?, [20, 0, 0, 30, 40 + previous]);
        assert_eq!(own.to_vec()?[1], previous + 1);
    }
    Ok(())
}

fn a_hosts_wait_lasts_until_the_signal(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, small)?;
    let signal = || comms[0].gin(0).signal(Rank(1), Signal(0)).post()?.wait();
    for _ in 0..2 {
        signal()?;
        let waiting = comms[1].gin(0).wait_next(Signal(0), 2)?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(!waiting.is_done()?);
        signal()?;
        waiting.wait()?;
    }
    Ok(())
}

fn the_hosts_mistakes_are_errors_but_for_the_peers_range(setup: &Setup) -> Result<()> {
    let comm = setup.job_with(1, small)?.remove(0);
    let window = numbered(setup, &comm)?;
    let gin = comm.gin(0);
    let put = |range| gin.put(Rank(0), &window, 0, &window, range);
    let mistakes = [
        (comm.gin(1 << 40).flush(), "context"),
        (gin.signal(Rank(1), Signal(0)).post(), "rank 1"),
        (gin.wait_next(Signal(1 << 20), 1), "signal 1048576"),
        (put(2..7).post(), "out of range"),
        (put(2..3).signal(Signal(0)).signal(Signal(1)).post(), "one signal"),
    ];
    for (outcome, cause) in mistakes {
        assert!(matches!(&outcome, Err(Error::Invalid(it)) if it.contains(cause)), "{outcome:?}");
    }
    comm.synchronize()?;
    gin.put(Rank(0), &window, 5, &window, ..2).post()?;
    let fault = gin.flush().and_then(|launch| launch.wait()).unwrap_err().fault();
    assert_eq!(fault.map(|fault| fault.cause()), Some(Cause::OutOfRange));
    Ok(())
}

fn the_hosts_calls_join_a_capture(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, small)?;
    let windows = on_all(&comms, |comm| numbered(setup, comm))?;
    let pass_all =
        || outrigger::group(|| comms.iter().zip(&windows).try_for_each(|(c, w)| pass_on(c, w, 1)));
    pass_all()?;
    on_all(&comms, |_| Ok(()))?;
    let graph = Graph::capture(&comms, pass_all)?;
    for value in 7..10 {
        windows[0].write(0, &[value])?;
        graph.replay();
        graph.synchronize();
        assert_eq!(windows[1].to_vec()?[1], value);
    }
    Ok(())
}

fn two_jobs_share_a_window_and_either_may_end_first(setup: &Setup) -> Result<()> {
    for first_to_end in [0, 1] {
        let mut jobs = vec![setup.job_with(2, small)?, setup.job_with(2, small)?];
        let made = on_all(&jobs[0], |comm| numbered(setup, comm))?;
        let over = jobs[1].iter().zip(&made).map(|(comm, window)| comm.window_over(window));
        let over = over.collect::<Result<Vec<_>>>()?;
        let mut windows = vec![made, over];
        let pass_all = |comms: &[Communicator], windows: &[Window<u32>], to| {
            let mut windows = windows.iter();
            on_all(comms, |comm| pass_on(comm, windows.next().expect("each rank has one"), to))
        };
        pass_all(&jobs[0], &windows[0], 1)?;
        pass_all(&jobs[1], &windows[1], 2)?;
        windows.remove(first_to_end);
        jobs.remove(first_to_end).into_iter().try_for_each(Communicator::shutdown)?;
        // It would take the shared memory's place, if that had been released.
        let _others = on_all(&jobs[0], |comm| setup.window::<u32>(comm, 6))?;
        pass_all(&jobs[0], &windows[0], 4)?;
        for (comm, window) in jobs[0].iter().zip(&windows[0]) {
            let Role { rank, previous, .. } = Role::of(comm);
            let wanted = [rank, previous, previous, rank, previous, rank].map(|rank| rank + 1);
            assert_eq!(window.to_vec()?, wanted);
        }
    }
    Ok(())
}

fn a_window_that_other_processes_cannot_map_is_not_shared(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, small)?;
    let alone = small(setup.builder()).local(1)?.remove(0);
    for comm in &comms {
        let error = comm.window_over(&alone.window_in::<u32>(Location::Host, 6)?).unwrap_err();
        assert!(error.to_string().contains("create it on this communicator"), "{error}");
        let window = numbered(setup, comm)?;
        let same = alone.window_over(&window)?;
        // Otherwise the peer's put could land before the window is filled.
        meet(&comms);
        pass_on(comm, &window, 1)?;
        // A read waits only for its own communicator's launches.
        comm.synchronize()?;
        assert_eq!(same.to_vec()?[1], Role::of(comm).previous + 1);
    }
    meet(&comms);
    Ok(())
}
