//! Any fault ends every wait on every rank, and a new communicator then works.

use crate::jobs::{PATIENCE, Relay, Stall, assert_says, each, is_plain_cpu, report_of};
use outrigger::{Cause, Communicator, Grid, Operation, Rank, Result};
use outrigger_tests::harness::{Setup, Test, on_all};
use outrigger_tests::progress::waits::{self, cause, wait};
use outrigger_tests::test;
use std::thread;

pub fn tests() -> Vec<Test> {
    let varied = |setup: &Setup| setup.location == outrigger::Location::Gpu;
    vec![
        test!(a_kernels_fault_ends_every_wait).only(varied),
        test!(a_bad_descriptor_ends_every_wait).only(varied),
        test!(a_handlers_panic_ends_every_wait).only(varied),
        test!(an_abort_from_another_thread_ends_every_wait).only(varied),
        test!(an_abort_ends_a_kernels_own_loop).only(varied),
        test!(a_fault_is_kept_and_spares_other_communicators).only(Setup::is_plain),
        test!(racing_aborts_agree_on_one_fault).only(is_plain_cpu),
        test!(a_split_barrier_is_a_fault_on_the_cpu).only(is_plain_cpu),
        test!(a_call_by_a_group_with_exited_threads_is_a_fault_on_the_cpu).only(is_plain_cpu),
    ]
}

/// While both ranks make every wait, the last block of rank 1 commits `crime`, or the host does.
fn check(
    setup: &Setup,
    crime: u32,
    on_host: impl FnOnce(&Communicator),
    (cause, operation): (Cause, Operation),
    detail: &str,
) -> Result<()> {
    let comms = setup.job_with(2, |builder| builder.timeout(PATIENCE).queue_depth(64))?;
    let mut stalls = each(&comms, |comm| Stall::new(comm, [0, wait::COUNT - 1]))?;
    outrigger::group(|| {
        stalls[0].launch(&comms[0], cause::NOTHING, None)?;
        stalls[1].launch(&comms[1], crime, None)
    })?;
    stalls.iter().try_for_each(Stall::await_start)?;
    comms.iter().try_for_each(Communicator::check)?;
    stalls[1].provoke()?;
    on_host(&comms[1]);
    for (comm, stall) in comms.iter().zip(&mut stalls) {
        let report = report_of(comm.synchronize());
        let fault = report.fault();
        assert_eq!((fault.cause(), fault.operation(), fault.rank()), (cause, operation, Rank(1)));
        assert_says(&report, detail);
        assert_eq!(stall.statuses()?, [fault.to_bits(); wait::COUNT as usize], "{report}");
        stall.unstick();
    }
    Ok(())
}

fn a_kernels_fault_ends_every_wait(setup: &Setup) -> Result<()> {
    let panic = if setup.is_cuda() { "thread 37, at line" } else { "thread 37: index 4 is out" };
    let crimes = [
        (cause::TIMEOUT, Cause::Timeout, Operation::WaitSignal, "block 16, thread 37 waited for"),
        (cause::ABORT, Cause::Aborted, Operation::None, "block 16, thread 37, with code 42"),
        (cause::PANIC, Cause::Panic, Operation::None, panic),
        (cause::BAD_PEER, Cause::BadPeer, Operation::WaitSemaphore, "number 9, and there are 2"),
        (cause::MISMATCH, Cause::Mismatch, Operation::None, "code 7: 11 here, 12 there"),
    ];
    for (crime, cause, operation, detail) in crimes {
        check(setup, crime, |_| (), (cause, operation), detail)?;
    }
    Relay::once(setup, &setup.job(2)?)
}

fn a_bad_descriptor_ends_every_wait(setup: &Setup) -> Result<()> {
    let crimes = [
        (cause::BAD_GFD, Cause::BadOperation, Operation::None, "starts with 0x1"),
        (cause::BAD_TRIGGER, Cause::BadChannel, Operation::Push, "semaphore 1000"),
        (cause::OUT_OF_RANGE, Cause::OutOfRange, Operation::Put, "(32 bytes)"),
    ];
    for (crime, cause, operation, detail) in crimes {
        check(setup, crime, |_| (), (cause, operation), detail)?;
    }
    Relay::once(setup, &setup.job(2)?)
}

fn a_handlers_panic_ends_every_wait(setup: &Setup) -> Result<()> {
    let fault = (Cause::HandlerPanic, Operation::None);
    check(setup, cause::HANDLER_PANIC, |_| (), fault, Stall::HANDLER_PANIC)?;
    Relay::once(setup, &setup.job(2)?)
}

fn an_abort_from_another_thread_ends_every_wait(setup: &Setup) -> Result<()> {
    let abort = |comm: &Communicator| thread::scope(|scope| _ = scope.spawn(|| comm.abort()));
    check(setup, cause::NOTHING, abort, (Cause::Aborted, Operation::None), "by the host")?;
    Relay::once(setup, &setup.job(2)?)
}

/// One at a time, so that no other wait brings the news.
fn an_abort_ends_a_kernels_own_loop(setup: &Setup) -> Result<()> {
    for kind in wait::READ_SIGNAL..wait::COUNT {
        let comms = setup.job_with(1, |builder| builder.queue_depth(64))?;
        let stall = Stall::new(&comms[0], [kind; 2])?;
        stall.launch(&comms[0], cause::NOTHING, None)?;
        stall.await_start()?;
        comms[0].abort();
        let fault = report_of(comms[0].synchronize()).fault();
        assert_eq!(stall.statuses()?, [fault.to_bits()], "wait {kind}");
    }
    Ok(())
}

fn a_fault_is_kept_and_spares_other_communicators(setup: &Setup) -> Result<()> {
    let (comms, others) = (setup.job(2)?, setup.job(2)?);
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    comms[1].abort();
    comms[0].abort();
    let first = report_of(comms[1].check()).fault();
    assert_eq!((first.cause(), first.rank()), (Cause::Aborted, Rank(1)));
    let later = [
        comms[0].synchronize(),
        comms[0].window::<u8>(1).map(drop),
        comms[0].fifo(1, drop).map(drop),
        relays[0].tally.to_vec().map(drop),
        Relay::launch_all(&relays, &comms),
    ];
    for result in later.into_iter().chain(comms.into_iter().map(Communicator::shutdown)) {
        assert_eq!(report_of(result).fault(), first);
    }
    Relay::once(setup, &others)
}

fn racing_aborts_agree_on_one_fault(setup: &Setup) -> Result<()> {
    for _ in 0..20 {
        let comms = setup.job(4)?;
        let abort = |comm: &Communicator| {
            comm.abort();
            report_of(comm.check()).fault()
        };
        let faults: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = comms.iter().map(|comm| scope.spawn(|| abort(comm))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(faults, [faults[0]; 4]);
    }
    Ok(())
}

/// A GPU would hang.
fn a_split_barrier_is_a_fault_on_the_cpu(setup: &Setup) -> Result<()> {
    let comms = setup.job(1)?;
    let report =
        report_of(on_all(&comms, |comm| comm.launch(waits::split_barrier, Grid::new(1, 32), ())));
    assert_eq!(report.fault().cause(), Cause::Deadlock);
    assert_says(&report, "the threads of block 0 wait for each other");
    Relay::once(setup, &setup.job(2)?)
}

/// A GPU would skip the wait, which is the first thread's to make.
fn a_call_by_a_group_with_exited_threads_is_a_fault_on_the_cpu(setup: &Setup) -> Result<()> {
    for by_warp in [0u32, 1] {
        let comm = &setup.job(1)?[0];
        let report = report_of(comm.launch(waits::deserted, Grid::new(1, 40), (by_warp,))?.wait());
        assert_eq!(report.fault().cause(), Cause::Panic);
        assert_says(&report, "needs all of its threads");
    }
    Ok(())
}
