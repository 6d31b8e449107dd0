//! What only a transport with a proxy at each end can get wrong.

use outrigger::internal::with_proxy_stopped;
use outrigger::{Cause, Communicator, Grid, Location, Rank, Result, Window};
use outrigger_tests::collectives::touch;
use outrigger_tests::harness::{Setup, Test, assert_same, pattern};
use outrigger_tests::test;
use outrigger_tests::transfers::{BY_GFD, BY_TRIGGER};
use outrigger_tests::ucx::{put_and_go, stream_to_each, there_and_back};
use std::thread;
use std::time::Duration;

pub fn tests() -> Vec<Test> {
    let tests = [
        test!(a_stalled_peer_pushes_back_and_holds_up_no_other),
        test!(a_target_that_runs_no_kernel_serves_puts_adds_and_gets),
        test!(a_target_serves_while_its_launch_is_queued_behind_the_senders),
        test!(a_launch_ends_without_its_peer_and_shutdown_delivers),
        test!(a_put_lands_in_a_slice_that_outlives_every_window),
        test!(a_put_to_a_rank_that_has_closed_names_it),
    ];
    let seeded = test!(a_rank_whose_kernel_has_ended_serves_a_seeded_group);
    let tests = tests.into_iter().map(|test| test.only(Setup::is_ucx));
    tests.chain([seeded.only(|setup| setup.name == "cpu_ucx")]).collect()
}

/// A window on each rank, of which the first holds `elements`.
fn windows(setup: &Setup, comms: &[Communicator], elements: &[u8]) -> Result<Vec<Window<u8>>> {
    let windows =
        comms.iter().map(|comm| setup.window(comm, elements.len())).collect::<Result<Vec<_>>>()?;
    windows[0].write(0, elements).map(|()| windows)
}

fn a_stalled_peer_pushes_back_and_holds_up_no_other(setup: &Setup) -> Result<()> {
    // More than a peer's share of the staging memory, in more pieces than a queue has credit for.
    let (sent, piece) = (pattern(1, 10 << 20), 512u64);
    for queue in [BY_TRIGGER, BY_GFD] {
        let comms = setup.builder().queue_depth(256).local(3)?;
        let (from, to) =
            (windows(setup, &comms, &sent)?, windows(setup, &comms, &vec![0; sent.len()])?);
        let flushed = comms[0].buffer_in::<u32>(Location::Host, 2)?;
        with_proxy_stopped(&comms[1], || -> Result<()> {
            comms[0].launch(
                stream_to_each,
                Grid::new(2, 32),
                (queue, piece, &from[0], &to[0], &flushed),
            )?;
            let mut flags = [0; 2];
            while flags[1] == 0 {
                thread::sleep(Duration::from_millis(1));
                comms[0].check().and_then(|()| flushed.read_now(0, &mut flags))?;
            }
            assert_same(&to[2].to_vec()?, &sent);
            assert_eq!(flags[0], 0, "a flush to the stalled peer returned");
            assert!(comms[0].stats().bytes < 2 * sent.len() as u64, "the kernel was not held back");
            Ok(())
        })?;
        comms[0].synchronize()?;
        assert_same(&to[1].to_vec()?, &sent);
        assert!(comms[0].stats().kernel_stalls > 0);
    }
    Ok(())
}

fn a_target_that_runs_no_kernel_serves_puts_adds_and_gets(setup: &Setup) -> Result<()> {
    let (comms, sent) = (setup.builder().local(2)?, pattern(2, (9 << 20) + 3));
    let zeros = vec![0; sent.len()];
    let (from, there, back) = (
        windows(setup, &comms, &sent)?,
        windows(setup, &comms, &zeros)?,
        windows(setup, &comms, &zeros)?,
    );
    let sums = [setup.window::<i64>(&comms[0], 1)?, setup.window(&comms[1], 1)?];
    comms[0]
        .launch(there_and_back, Grid::new(1, 64), (&from[0], &there[0], &back[0], &sums[0]))?
        .wait()?;
    assert_same(&there[1].to_vec()?, &sent);
    assert_same(&back[0].to_vec()?, &sent);
    assert_eq!(sums[1].to_vec()?, [64]);
    Ok(())
}

fn a_target_serves_while_its_launch_is_queued_behind_the_senders(setup: &Setup) -> Result<()> {
    let (comms, sent) = (setup.builder().local(2)?, pattern(5, 4096));
    let (from, to) = (windows(setup, &comms, &sent)?, windows(setup, &comms, &[0; 4096])?);
    let (unused, flushed) = (windows(setup, &comms, &[0])?, comms[0].buffer::<u32>(1)?);
    let grid = Grid::new(1, 32);
    with_proxy_stopped(&comms[1], || {
        comms[0].launch(stream_to_each, grid, (BY_GFD, 512u64, &from[0], &to[0], &flushed))?;
        let mut both = comms.iter().zip(&unused);
        outrigger::group(|| {
            both.try_for_each(|(comm, it)| comm.launch(put_and_go, grid, (it, it)).map(drop))
        })
    })?;
    comms.iter().try_for_each(Communicator::synchronize)?;
    assert_same(&to[1].to_vec()?, &sent);
    Ok(())
}

fn a_launch_ends_without_its_peer_and_shutdown_delivers(setup: &Setup) -> Result<()> {
    let (comms, sent) = (setup.builder().local(2)?, pattern(3, 3 << 20));
    let zeros = vec![0; sent.len()];
    let (from, to) = (windows(setup, &comms, &sent)?, windows(setup, &comms, &zeros)?);
    with_proxy_stopped(&comms[1], || {
        comms[0].launch(put_and_go, Grid::new(1, 32), (&from[0], &to[0]))?.wait()?;
        from[0].write(0, &zeros)
    })?;
    // The target goes first, with nothing of its own to wait for.
    comms.into_iter().rev().try_for_each(Communicator::shutdown)?;
    assert_same(&to[1].to_vec()?, &sent);
    Ok(())
}

fn a_put_lands_in_a_slice_that_outlives_every_window(setup: &Setup) -> Result<()> {
    let (comms, sent) = (setup.builder().local(2)?, pattern(6, 100_000));
    let from = windows(setup, &comms, &sent)?;
    let mut to = windows(setup, &comms, &vec![0; sent.len()])?;
    let (own, view) = (to.remove(0), to.remove(0).slice(..)?);
    with_proxy_stopped(&comms[1], || {
        comms[0].launch(put_and_go, Grid::new(1, 32), (&from[0], &own))?.wait().map(|()| drop(own))
    })?;
    comms.into_iter().try_for_each(Communicator::shutdown)?;
    assert_same(&view.to_vec()?, &sent);
    Ok(())
}

fn a_rank_whose_kernel_has_ended_serves_a_seeded_group(setup: &Setup) -> Result<()> {
    let (comms, sent) = (setup.builder().seed(1).local(2)?, pattern(7, 4096));
    let (from, to) = (windows(setup, &comms, &sent)?, windows(setup, &comms, &[0; 4096])?);
    let (flushed, grid) = (comms[0].buffer::<u32>(1)?, Grid::new(1, 32));
    outrigger::group(|| {
        for _ in 0..4 {
            comms[0].launch(stream_to_each, grid, (BY_GFD, 512u64, &from[0], &to[0], &flushed))?;
        }
        comms[1].launch(touch, grid, (&from[1],))
    })?;
    assert_same(&to[1].to_vec()?, &sent);
    Ok(())
}

fn a_put_to_a_rank_that_has_closed_names_it(setup: &Setup) -> Result<()> {
    let mut comms = setup.builder().local(2)?;
    let data = windows(setup, &comms, &pattern(4, 64))?;
    comms[0].launch(put_and_go, Grid::new(1, 32), (&data[0], &data[0]))?.wait()?;
    comms.remove(1).shutdown()?;
    comms[0].launch(put_and_go, Grid::new(1, 32), (&data[0], &data[0]))?;
    let fault = comms.remove(0).shutdown().unwrap_err().fault().unwrap();
    assert_eq!((fault.cause(), fault.peer()), (Cause::PeerLost, Some(Rank(1))));
    Ok(())
}
