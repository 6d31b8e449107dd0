//! Other threads' CUDA calls, which block behind a waiting kernel, do not stop its put.
#![cfg_attr(not(feature = "cuda"), allow(unused))]

use crate::jobs::{Gate, Relay, assert_says, each, is_plain_cuda, report_of, wait_until};
use outrigger::{Result, Stream};
use outrigger_tests::harness::capture::{OwnStream, enter_context};
use outrigger_tests::harness::{Setup, Test};
use outrigger_tests::{cuda, test};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

pub fn tests() -> Vec<Test> {
    let with_resident_mover = |setup: &Setup| matches!(setup.name, "cuda" | "cuda_ucx");
    vec![
        test!(a_free_while_a_kernel_waits).only(with_resident_mover),
        test!(frees_in_a_loop_during_a_thousand_launches).only(Setup::is_plain),
        test!(the_first_launch_from_another_module).only(with_resident_mover),
        test!(a_blocking_copy_on_the_null_stream).only(with_resident_mover),
        test!(thousands_of_launches_queued_behind).only(Setup::is_plain),
        test!(no_mover_is_left_between_launches).only(with_resident_mover),
        test!(ranks_launched_one_by_one_run_together).only(Setup::is_plain),
        test!(a_timeout_names_ranks_launched_one_by_one).only(is_plain_cuda),
    ]
}

fn allocate() -> u64 {
    let mut address = 0u64;
    let into = &raw mut address;
    // SAFETY: the driver writes one address.
    unsafe { cuda!(cuMemAlloc_v2(into, 1 << 20)) };
    address
}

fn free(address: u64) {
    // SAFETY: each caller frees what it got from `allocate`, once.
    unsafe { cuda!(cuMemFree_v2(address)) };
}

/// Lets the put go only once another thread has had time to block in `disturb`.
fn check_despite(
    setup: &Setup,
    stream: Option<Stream>,
    disturb: impl FnOnce() + Send,
) -> Result<()> {
    let comms = setup.job(2)?;
    comms.iter().try_for_each(|comm| comm.set_stream(stream))?;
    let (gate, ready) = (Gate::launch(setup, &comms, [2, 64], 1 << 20, None)?, Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            enter_context();
            ready.wait();
            disturb();
        });
        ready.wait();
        thread::sleep(Duration::from_millis(50));
        gate.open()
    })?;
    gate.check()
}

fn a_free_while_a_kernel_waits(setup: &Setup) -> Result<()> {
    enter_context();
    let address = allocate();
    check_despite(setup, None, || free(address))
}

fn frees_in_a_loop_during_a_thousand_launches(setup: &Setup) -> Result<()> {
    let (comms, done, rounds) = (setup.job(2)?, AtomicBool::new(false), setup.scale(1000, 100));
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    let free_in_a_loop = || -> Result<u32> {
        let mut frees = 0;
        setup.is_cuda().then(enter_context);
        while frees == 0 || !done.load(Relaxed) {
            setup.is_cuda().then(|| free(allocate()));
            drop(comms[0].buffer::<u8>(1 << 16)?);
            frees += 1;
            thread::sleep(Duration::from_micros(50));
        }
        Ok(frees)
    };
    thread::scope(|scope| {
        let other = scope.spawn(free_in_a_loop);
        let launched = (0..rounds).try_for_each(|round| {
            Relay::launch_all(&relays, &comms)?;
            if round % 10 == 0 { comms[0].synchronize() } else { Ok(()) }
        });
        done.store(true, Relaxed);
        assert!(other.join().unwrap()? > 0);
        launched
    })?;
    Relay::check_all(&relays, rounds)
}

fn the_first_launch_from_another_module(setup: &Setup) -> Result<()> {
    let ptx = c".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry nothing() { ret; }";
    let load_and_launch = || {
        let (stream, [mut module, mut function]) = (OwnStream::create(), [null_mut::<c_void>(); 2]);
        let (module, function) = (&raw mut module, &raw mut function);
        // SAFETY: the driver writes the two handles, and the kernel has no parameters.
        unsafe {
            cuda!(cuModuleLoadData(module.cast(), ptx.as_ptr().cast()));
            cuda!(cuModuleGetFunction(function.cast(), (*module).cast(), c"nothing".as_ptr()));
            let (function, on) = ((*function).cast::<c_void>(), stream.raw());
            cuda!(cuLaunchKernel(
                function.cast(),
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                on.cast(),
                null_mut(),
                null_mut()
            ));
            stream.synchronize();
            cuda!(cuModuleUnload((*module).cast()));
        }
    };
    check_despite(setup, None, load_and_launch)
}

fn a_blocking_copy_on_the_null_stream(setup: &Setup) -> Result<()> {
    enter_context();
    // SAFETY: the null stream is always there. With the kernels in it, the copy must wait for them.
    let (address, null_stream) = (allocate(), unsafe { Stream::from_raw(null_mut()) });
    for stream in [None, Some(null_stream)] {
        check_despite(setup, stream, || {
            let mut bytes = vec![0u8; 1 << 20];
            let (into, len) = (bytes.as_mut_ptr(), bytes.len());
            // SAFETY: both ends have that many bytes.
            unsafe { cuda!(cuMemcpyDtoH_v2(into.cast(), address, len)) };
        })?;
    }
    free(address);
    Ok(())
}

fn thousands_of_launches_queued_behind(setup: &Setup) -> Result<()> {
    let (comms, rounds) = (setup.job(2)?, setup.scale(4000, 200));
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    Relay::launch_all(&relays, &comms)?;
    let gate = Gate::launch(setup, &comms, [1, 32], 4096, None)?;
    thread::scope(|scope| {
        let queuing =
            scope.spawn(|| (1..rounds).try_for_each(|_| Relay::launch_all(&relays, &comms)));
        thread::sleep(Duration::from_millis(100));
        gate.open().and(queuing.join().unwrap())
    })?;
    gate.check()?;
    Relay::check_all(&relays, rounds)
}

fn no_mover_is_left_between_launches(setup: &Setup) -> Result<()> {
    let comms = setup.job(2)?;
    // Large enough to bring the boost.
    let gate = Gate::launch(setup, &comms, [1, 32], setup.scale(16 << 20, 1 << 20), None)?;
    gate.open()?;
    gate.check()?;
    let waiting = thread::spawn(|| {
        enter_context();
        // SAFETY: it takes nothing.
        unsafe { cuda!(cuCtxSynchronize()) };
        free(allocate());
    });
    wait_until("the GPU is idle", || Ok(waiting.is_finished()))?;
    waiting.join().unwrap();
    Relay::once(setup, &comms)
}

fn ranks_launched_one_by_one_run_together(setup: &Setup) -> Result<()> {
    let comms = setup.job(2)?;
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    thread::scope(|scope| {
        let ranks = relays.iter().zip(&comms);
        let threads: Vec<_> = ranks
            .map(|(relay, comm)| scope.spawn(|| (0..20).try_for_each(|_| relay.launch(comm))))
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    Relay::check_all(&relays, 20)
}

fn a_timeout_names_ranks_launched_one_by_one(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, |builder| builder.timeout(Duration::from_millis(50)))?;
    let relays = each(&comms, |comm| Relay::new(setup, comm))?;
    relays[0].launch(&comms[0])?;
    assert_says(&report_of(comms[0].synchronize()), "launch them in one group");
    Ok(())
}
