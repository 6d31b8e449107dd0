//! The collectives that only move data.

use crate::data::{Fenced, SEVERAL_TURNS, parcel};
use outrigger::{Communicator, Rank, Result};
use outrigger_tests::harness::{Setup, Test, on_all};
use outrigger_tests::test;
use std::time::Duration;

pub fn tests() -> Vec<Test> {
    vec![
        test!(broadcast),
        test!(all_gather),
        test!(all_to_all),
        test!(all_to_all_uneven),
        test!(a_barrier_holds_every_rank_until_the_last_comes).only(Setup::is_plain),
        test!(many_ranks).only(Setup::is_plain),
    ]
}

/// Runs `check` on jobs of 1, 3 and 7 ranks, with parts of many sizes, apart and in place.
/// Only the plain setups get the largest size, and every size both ways.
pub fn in_every_shape(
    setup: &Setup,
    check: impl Fn(&[Communicator], usize, bool) -> Result<()>,
) -> Result<()> {
    let jobs =
        [(1, &[0, 33][..]), (3, &[0, 1, 4096, 100_003, SEVERAL_TURNS / 3]), (7, &[5, 40_001])];
    for (ranks, sizes) in jobs {
        let comms = setup.job(ranks)?;
        for (index, &bytes) in sizes.iter().enumerate() {
            if setup.is_plain() || bytes < 1 << 20 {
                check(&comms, bytes, index % 2 == 0)?;
            }
            if setup.is_plain() && bytes < 1 << 20 {
                check(&comms, bytes, index % 2 == 1)?;
            }
        }
    }
    Ok(())
}

fn broadcast(setup: &Setup) -> Result<()> {
    in_every_shape(setup, |comms, part, in_place| {
        let ranks = comms[0].ranks();
        let (root, len) = ((part + 1) % ranks, if part > 1 << 20 { part * ranks } else { part });
        let outputs = on_all(comms, |comm| {
            let input = Fenced::skewed(setup, comm, len % 5, &parcel(comm.rank().index(), 0, len))?;
            let apart = (!in_place).then(|| Fenced::new(setup, comm, &vec![0; len])).transpose()?;
            comm.broadcast(&input, apart.as_ref().unwrap_or(&input), Rank(root as u32))?;
            Ok(apart.unwrap_or(input))
        })?;
        outputs.iter().try_for_each(|output| output.assert_holds(&parcel(root, 0, len)))
    })
}

fn all_gather(setup: &Setup) -> Result<()> {
    in_every_shape(setup, |comms, len, in_place| check_all_gather(setup, comms, len, in_place))
}

fn check_all_gather(
    setup: &Setup,
    comms: &[Communicator],
    len: usize,
    in_place: bool,
) -> Result<()> {
    let outputs = on_all(comms, |comm| {
        let (rank, output) =
            (comm.rank().index(), Fenced::new(setup, comm, &vec![0; len * comm.ranks()])?);
        let input =
            if in_place { output.slice(rank * len..(rank + 1) * len) } else { comm.buffer(len) }?;
        input.write_now(0, &parcel(rank, 0, len))?;
        comm.all_gather(&input, &output).map(|_| output)
    })?;
    let wanted: Vec<_> = (0..comms[0].ranks()).flat_map(|from| parcel(from, 0, len)).collect();
    outputs.iter().try_for_each(|output| output.assert_holds(&wanted))
}

/// Exchanges `count(from, to)` bytes between every two ranks.
fn check_exchange(
    setup: &Setup,
    comms: &[Communicator],
    (even, in_place): (bool, bool),
    count: impl Fn(usize, usize) -> usize,
) -> Result<()> {
    let peers = 0..comms[0].ranks();
    let outputs = on_all(comms, |comm| {
        let rank = comm.rank().index();
        let sent: Vec<_> = peers.clone().map(|to| count(rank, to)).collect();
        let received: Vec<_> = peers.clone().map(|from| count(from, rank)).collect();
        let parts: Vec<_> = peers.clone().map(|to| parcel(rank, to, sent[to])).collect();
        let (input, zeros) =
            (Fenced::new(setup, comm, &parts.concat())?, vec![0; received.iter().sum()]);
        let apart = (!in_place).then(|| Fenced::new(setup, comm, &zeros)).transpose()?;
        let output = apart.as_ref().unwrap_or(&input);
        match even {
            true => comm.all_to_all(&input, output),
            false => comm.all_to_all_uneven(&input, &sent, output, &received),
        }?;
        Ok((rank, apart.unwrap_or(input)))
    })?;
    outputs.iter().try_for_each(|&(rank, ref output)| {
        let parts: Vec<_> =
            peers.clone().map(|from| parcel(from, rank, count(from, rank))).collect();
        output.assert_holds(&parts.concat())
    })
}

fn all_to_all(setup: &Setup) -> Result<()> {
    in_every_shape(setup, |comms, len, in_place| {
        check_exchange(setup, comms, (true, in_place), |_, _| len)
    })
}

fn all_to_all_uneven(setup: &Setup) -> Result<()> {
    check_exchange(setup, &setup.job(1)?, (false, false), |_, _| 9)?;
    check_exchange(setup, &setup.job(7)?, (false, false), |from, to| {
        (from * 5 + to * 3) % 4 * 13_001
    })?;
    let comms = setup.job(3)?;
    check_exchange(setup, &comms, (false, false), |_, _| 0)?;
    check_exchange(setup, &comms, (false, true), |from, to| from * to * 30_000 + 1)?;
    // Rank 2 has nothing to send or receive, and must still keep step with the others.
    check_exchange(setup, &comms, (false, false), |from, to| {
        if (from, to) == (1, 0) { SEVERAL_TURNS } else { 0 }
    })?;
    check_exchange(setup, &comms, (true, false), |_, _| 200_000)
}

fn a_barrier_holds_every_rank_until_the_last_comes(setup: &Setup) -> Result<()> {
    let comms = setup.builder().local(3)?;
    let early = outrigger::group(|| Ok([comms[0].barrier()?, comms[1].barrier()?]))?;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| early[0].wait());
        std::thread::sleep(Duration::from_millis(100));
        assert!(!waiter.is_finished(), "rank 0 left the barrier before rank 2 came");
        comms[2].barrier()?.wait().and(waiter.join().expect("the waiter panicked"))
    })?;
    early[1].wait()
}

/// On the CPU, more ranks than a block has threads.
fn many_ranks(setup: &Setup) -> Result<()> {
    let comms =
        setup.job_with(setup.scale(19, 67), |builder| builder.contexts(0).queue_depth(2))?;
    check_all_gather(setup, &comms, 3, true)?;
    check_exchange(setup, &comms, (true, false), |_, _| 600)
}
