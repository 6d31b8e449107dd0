//! The raw FIFO, with a closure at the host's end.

use crate::stage::small;
use outrigger::{Cause, Communicator, Grid, Location, ProxyTrigger, Result};
use outrigger_tests::calls::{ask_the_host, push_all, push_and_go};
use outrigger_tests::harness::{Setup, Test, assert_same, on_all};
use outrigger_tests::test;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

pub fn tests() -> Vec<Test> {
    // A raw FIFO has no window and no mover.
    let suits = |setup: &Setup| setup.is_plain() || setup.seed.is_some();
    vec![
        test!(many_producers_arrive_once_and_in_position_order).only(suits),
        test!(all_zero_and_all_one_messages_cross_laps).only(suits),
        test!(positions_pass_32_bits).only(suits),
        test!(sync_and_poll_follow_the_handler).only(suits),
        test!(a_backlog_is_handled_though_everything_is_dropped).only(Setup::is_plain),
        test!(a_slow_handlers_every_return_shows).only(Setup::is_plain),
        test!(a_handler_cannot_wait_for_its_own_rank).only(Setup::is_plain),
        test!(the_fifos_own_bit_is_refused).only(Setup::is_plain),
        test!(a_size_that_is_no_power_of_two_is_refused).only(Setup::is_plain),
    ]
}

fn numbered(count: u64) -> Vec<ProxyTrigger> {
    let message =
        |id: u64| ProxyTrigger { fst: id, snd: id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1 };
    (0..count).map(message).collect()
}

/// The handler must get exactly `messages`, each at the position that its push returned.
fn check_delivery(
    comm: &Communicator,
    first: u64,
    slots: usize,
    grid: Grid,
    messages: &[ProxyTrigger],
) -> Result<()> {
    let (sender, received) = mpsc::channel();
    let fifo = comm.fifo(slots, move |message| sender.send(message).unwrap())?;
    let (list, positions) = (comm.buffer(messages.len())?, comm.buffer::<u64>(messages.len())?);
    list.write(0, messages)?;
    comm.launch(push_all, grid, (&fifo, &list, &positions))?.wait()?;
    let mut pushed: Vec<_> =
        positions.to_vec()?.into_iter().zip(messages.iter().copied()).collect();
    pushed.sort_by_key(|&(position, _)| position);
    assert_same(&(first..).zip(received.try_iter()).collect::<Vec<_>>(), &pushed);
    Ok(())
}

fn many_producers_arrive_once_and_in_position_order(setup: &Setup) -> Result<()> {
    let comm = &setup.job_with(1, small)?[0];
    check_delivery(comm, 0, 1, Grid::new(1, 100), &numbered(200))?;
    check_delivery(comm, 0, 128, Grid::new(setup.scale(50, 4), 256), &numbered(13_000))?;
    check_delivery(comm, 0, 512, Grid::new(setup.scale(200, 4), 256), &numbered(52_000))
}

fn all_zero_and_all_one_messages_cross_laps(setup: &Setup) -> Result<()> {
    let comm = &setup.job_with(1, small)?[0];
    for message in [ProxyTrigger::default(), ProxyTrigger { fst: u64::MAX, snd: u64::MAX >> 1 }] {
        check_delivery(comm, 0, 8, Grid::new(1, 40), &[message; 100])?;
    }
    Ok(())
}

fn positions_pass_32_bits(setup: &Setup) -> Result<()> {
    let first = (1 << 32) - 37;
    let comm = &setup.job_with(1, |builder| small(builder).counts_start_at(first))?[0];
    check_delivery(comm, first, 16, Grid::new(1, 64), &numbered(200))
}

fn sync_and_poll_follow_the_handler(setup: &Setup) -> Result<()> {
    let comm = &setup.job_with(1, small)?[0];
    let (words, seen) = (comm.buffer_in::<u64>(Location::Host, 3)?, comm.buffer::<u64>(3)?);
    let address = words.as_ptr() as usize;
    let fifo = comm.fifo(4, move |_| {
        // SAFETY: the buffer has three words, and outlives the FIFO.
        let [question, go, answer] = unsafe { &*(address as *const [AtomicU64; 3]) };
        let (asked, start) = (question.load(Ordering::Relaxed), Instant::now());
        while go.load(Ordering::Acquire) == 0 && start.elapsed() < Duration::from_secs(60) {
            thread::yield_now();
        }
        answer.store(asked + 1, Ordering::Relaxed);
    })?;
    comm.launch(ask_the_host, Grid::new(1, 1), (&fifo, &words, &seen))?;
    assert_eq!(seen.to_vec()?, [0, 43, 1]);
    Ok(())
}

fn a_backlog_is_handled_though_everything_is_dropped(setup: &Setup) -> Result<()> {
    let (comm, (sender, received)) = (setup.job_with(1, small)?.remove(0), mpsc::channel());
    let fifo = comm.fifo(1024, move |message| {
        thread::sleep(Duration::from_micros(500));
        sender.send(message).unwrap();
    })?;
    comm.launch(push_and_go, Grid::new(1, 1), (&fifo, 1000u64))?;
    outrigger::internal::await_kernels(&comm)?;
    drop((comm, fifo));
    assert_eq!(received.try_iter().count(), 1000);
    Ok(())
}

/// The handler takes a message only when it is let. It looks for a fault whenever it shows its progress.
fn a_slow_handlers_every_return_shows(setup: &Setup) -> Result<()> {
    let (comm, (sender, received)) = (setup.job_with(1, small)?.remove(0), mpsc::channel());
    let (permit, permits) = mpsc::sync_channel(0);
    let fifo = comm.fifo(64, move |message| {
        let _may_be_closed = permits.recv();
        sender.send(message).unwrap();
    })?;
    comm.launch(push_and_go, Grid::new(1, 1), (&fifo, 64u64))?;
    outrigger::internal::await_kernels(&comm)?;
    for _ in 0..3 {
        thread::sleep(Duration::from_millis(5));
        permit.send(()).unwrap();
    }
    comm.abort();
    drop((permit, comm, fifo));
    let handled = received.iter().count();
    assert!((3..=4).contains(&handled), "{handled} were handled, and the abort came after 3");
    Ok(())
}

fn a_handler_cannot_wait_for_its_own_rank(setup: &Setup) -> Result<()> {
    let (comm, (sender, received)) = (setup.job_with(1, small)?.remove(0), mpsc::channel());
    let values = comm.buffer::<u8>(1)?;
    let fifo = comm.fifo(1, move |_| sender.send(values.to_vec()).unwrap())?;
    comm.launch(push_and_go, Grid::new(1, 1), (&fifo, 1u64))?.wait()?;
    let error = received.recv().unwrap().unwrap_err().to_string();
    assert!(error.contains("use read_now"), "{error}");
    Ok(())
}

fn the_fifos_own_bit_is_refused(setup: &Setup) -> Result<()> {
    let (sender, received) = mpsc::channel();
    let comms = setup.job_with(1, small)?;
    let fifo = comms[0].fifo(4, move |message| sender.send(message).unwrap())?;
    let result = on_all(&comms, |comm| {
        let (list, positions) = (comm.buffer(1)?, comm.buffer::<u64>(1)?);
        list.write(0, &[ProxyTrigger { fst: 1, snd: 1 << 63 }])?;
        comm.launch(push_all, Grid::new(1, 1), (&fifo, &list, &positions))
    });
    assert_eq!(result.unwrap_err().fault().map(|fault| fault.cause()), Some(Cause::TooLarge));
    drop(fifo);
    assert_eq!(received.try_iter().count(), 0);
    Ok(())
}

fn a_size_that_is_no_power_of_two_is_refused(setup: &Setup) -> Result<()> {
    let comm = &setup.job_with(1, small)?[0];
    for (slots, why) in [(0, "out of range"), (3, "power of two"), (100, "power of two")] {
        let errors = [
            comm.fifo(slots, drop).unwrap_err(),
            setup.builder().fifo_depth(slots).local(1).unwrap_err(),
            setup.builder().queue_depth(slots).local(1).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.to_string().contains(why)), "{errors:?}");
    }
    Ok(())
}
