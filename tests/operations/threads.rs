//! Warps and blocks: divergence, shared memory, and operations across lanes.

use crate::stage::{Role, small};
use outrigger::{Grid, Result};
use outrigger_tests::calls::{choice, diverge, use_shared_memory, warp_operations, warps_put_rows};
use outrigger_tests::harness::{Setup, Test, assert_same, on_all};
use outrigger_tests::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(divergent_lanes_post_to_several_peers),
        test!(the_warps_of_a_block_call_apart),
        test!(static_and_dynamic_shared_memory_do_not_overlap).only(Setup::is_plain),
        test!(ballots_sums_and_shuffles_in_whole_and_partial_warps).only(Setup::is_plain),
    ]
}

fn divergent_lanes_post_to_several_peers(setup: &Setup) -> Result<()> {
    const RANKS: usize = 3;
    const THREADS: usize = 75;
    let jobs = setup.scale(1500, 300);
    let value = |rank: usize, job: usize| ((rank as i64 + 1) << 40) + job as i64;
    for depth in [1, 8] {
        let comms =
            setup.job_with(RANKS, |builder| builder.queue_depth(depth).fifo_depth(depth))?;
        let results = on_all(&comms, |comm| {
            let sent: Vec<_> = (0..jobs).map(|job| value(comm.rank().index(), job)).collect();
            let (from, to) = (setup.window_of(comm, &sent)?, setup.window(comm, RANKS * jobs)?);
            let signals = comm.buffer(2)?;
            comm.launch(diverge, Grid::new(2, THREADS), (&from, &to, &signals))?;
            Ok((Role::of(comm), to, signals))
        })?;
        for (me, to, signals) in results {
            let (mut wanted, mut raised) = (vec![0; RANKS * jobs], [0; 2]);
            for (rank, job) in (0..RANKS).flat_map(|rank| (0..jobs).map(move |job| (rank, job))) {
                let (peer, call) = choice(job, RANKS);
                if peer == me.rank && call < 4 {
                    wanted[rank * jobs + job] = value(rank, job);
                    raised[job / THREADS % 2] += [0, 0, 1, 1000][call as usize];
                }
            }
            assert_same(&to.to_vec()?, &wanted);
            assert_eq!(signals.to_vec()?, raised);
        }
    }
    Ok(())
}

fn the_warps_of_a_block_call_apart(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, |builder| small(builder).queue_depth(2))?;
    let targets = on_all(&comms, |comm| {
        let (from, to) = (setup.window(comm, 700)?, setup.window::<u32>(comm, 700)?);
        comm.launch(warps_put_rows, Grid::new(1, 6 * 32 + 5), (&from, &to)).map(|_| to)
    })?;
    let wanted: Vec<u32> = (1..=700).collect();
    targets.iter().try_for_each(|to| to.to_vec().map(|to| assert_same(&to, &wanted)))
}

fn static_and_dynamic_shared_memory_do_not_overlap(setup: &Setup) -> Result<()> {
    let comm = &setup.job_with(1, small)?[0];
    // The last is more than a GPU gives a kernel that does not ask.
    for dynamic in [0, 3, 1000, 20_000] {
        let len = 200 + dynamic;
        let out = comm.buffer::<u32>(3 * len)?;
        comm.launch(use_shared_memory, Grid::new(3, 96).shared_bytes(4 * dynamic), (&out,))?;
        let row = |block: u32| (0..len as u32).rev().map(move |at| block * 1_000_000 + at);
        assert_same(&out.to_vec()?, &(0..3).flat_map(row).collect::<Vec<_>>());
    }
    Ok(())
}

fn ballots_sums_and_shuffles_in_whole_and_partial_warps(setup: &Setup) -> Result<()> {
    const THREADS: u64 = 75;
    let comm = &setup.job_with(1, small)?[0];
    let out = comm.buffer(THREADS as usize)?;
    comm.launch(warp_operations, Grid::new(1, THREADS as usize), (&out,))?;
    let row = |thread: u64| {
        let warp = thread / 32 * 32..THREADS.min(thread / 32 * 32 + 32);
        [
            warp.clone().filter(|other| other % 3 == 0).map(|other| 1 << (other % 32)).sum(),
            warp.clone().sum(),
            if thread + 1 == warp.end { warp.start } else { thread + 1 },
            warp.start << 40 | 7,
            warp.contains(&40).into(),
            1,
        ]
    };
    assert_same(&out.to_vec()?, &(0..THREADS).map(row).collect::<Vec<[u64; 6]>>());
    Ok(())
}
