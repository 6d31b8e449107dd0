//! Windows: their limits, their lives, direct pointers to them, and other people's memory.

use crate::stage::{By, Role, Stage, line, sees, small};
use outrigger::{Error, Grid, Result, Transport};
use outrigger_tests::calls::{list_team, slice_every_way, store_directly};
use outrigger_tests::harness::{Setup, Test, assert_same, on_all, pattern};
use outrigger_tests::script::call::*;
use outrigger_tests::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_kernel_slices_memory_by_any_range).only(Setup::is_plain),
        test!(more_windows_or_channels_than_ids_are_refused).only(Setup::is_plain),
        test!(parts_may_differ_in_length),
        test!(a_part_outlives_its_owners_handle_while_a_peer_has_one),
        test!(someone_elses_memory_becomes_a_window),
        test!(mapped_parts_take_direct_stores),
        test!(teams_list_their_members).only(Setup::is_plain),
    ]
}

fn more_windows_or_channels_than_ids_are_refused(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(1, small)?;
    let others = (0..510).map(|_| comms[0].window::<u8>(1)).collect::<Result<Vec<_>>>()?;
    let stage = Stage::on(setup, comms, 64)?;
    let error = stage.comms[0].window::<u8>(1).unwrap_err();
    assert!(matches!(error, Error::TooMany { limit: 512, .. }), "{error}");
    assert!(error.to_string().contains("512"), "{error}");
    stage.run(By::Thread, |_| {
        vec![line(PORT_PUT_SIGNAL).bytes(0, 0, 64), line(PORT_WAIT), sees(0, &pattern(0, 64))]
    })?;
    drop(others);
    assert_eq!(stage.comms[0].window::<u8>(3)?.to_vec()?, [0; 3]);

    let error = setup.builder().channels(513).local(2).unwrap_err();
    assert!(matches!(error, Error::TooMany { asked: 1026, limit: 1024, .. }), "{error}");
    Ok(())
}

fn parts_may_differ_in_length(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, small)?;
    let windows = on_all(&comms, |comm| {
        let (source, target) = if comm.rank().0 == 0 { (500, 0) } else { (0, 9000) };
        Ok([setup.window_of(comm, &pattern(0, source))?, setup.window(comm, target)?])
    })?;
    Stage { windows, comms }.run(By::Warp, |me| match me.rank {
        0 => vec![line(PUT).peer(1).bytes(8500, 0, 500).signal(0)],
        _ => vec![
            line(GET).peer(0).bytes(0, 0, 500),
            line(FLUSH),
            line(WAIT_SIGNAL).value(1),
            sees(0, &pattern(0, 500)),
            sees(8500, &pattern(0, 500)),
        ],
    })
}

fn a_part_outlives_its_owners_handle_while_a_peer_has_one(setup: &Setup) -> Result<()> {
    const BYTES: usize = 1 << 16;
    let mut stage = Stage::new(setup, 2, BYTES)?;
    stage.run(By::Thread, |_| Vec::new())?;
    // Rank 1 lets go of both its parts. New memory would take their place if they were freed.
    let mut successors = Vec::new();
    for (comm, windows) in stage.comms.iter().zip(&mut stage.windows) {
        let stand_in = setup.window::<u8>(comm, 1)?;
        if comm.rank().0 == 1 {
            *windows = [stand_in.clone(), stand_in];
            for _ in 0..4 {
                successors.push(comm.buffer_in::<u8>(setup.location, BYTES)?);
            }
        }
    }
    stage.run(By::Block, |me| match me.rank {
        0 => vec![
            line(PUT).peer(1).bytes(0, 0, BYTES),
            line(GET).peer(1).bytes(0, 0, BYTES),
            line(FLUSH),
            sees(0, &pattern(1, BYTES)),
        ],
        _ => Vec::new(),
    })?;
    successors.iter().try_for_each(|new| new.to_vec().map(|new| assert_same(&new, &[0; BYTES])))
}

fn someone_elses_memory_becomes_a_window(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, small)?;
    let owned = on_all(&comms, |comm| comm.buffer_in::<u8>(setup.location, 1000))?;
    let mut wholes = owned.iter();
    let windows = on_all(&comms, |comm| {
        let inside = wholes.next().unwrap().slice(301..)?.as_ptr();
        // SAFETY: `owned` outlives the stage, and each rank's last launch ends in a barrier.
        let target = unsafe { comm.window_from_raw(setup.location, inside, 400) }?;
        // SAFETY: a null pointer is refused, and so never used.
        let null = unsafe { comm.buffer_from_raw(setup.location, std::ptr::null_mut::<u8>(), 1) };
        assert!(matches!(null, Err(Error::Invalid(_))));
        Ok([setup.window_of(comm, &pattern(comm.rank().0, 400))?, target])
    })?;
    let stage = Stage { windows, comms };
    stage.run(By::Thread, |me| {
        vec![
            line(PUT).peer(me.next).bytes(0, 0, 392),
            line(PORT_PUT).peer(me.next).bytes(392, 392, 8),
            line(PORT_FLUSH).peer(me.next),
            me.barrier(),
        ]
    })?;
    for ((me, _), whole) in stage.targets().zip(&owned) {
        let wanted = [vec![0; 301], pattern(me.previous, 400), vec![0; 299]].concat();
        assert_same(&whole.to_vec()?, &wanted);
    }
    Ok(())
}

fn mapped_parts_take_direct_stores(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(3, small)?;
    let results = on_all(&comms, |comm| {
        let (window, lengths) = (setup.window(comm, 3 + comm.rank().index())?, comm.buffer(4)?);
        comm.launch(store_directly, Grid::new(1, 32), (&window, &lengths))?;
        Ok((window, lengths))
    })?;
    for (comm, (window, lengths)) in comms.iter().zip(results) {
        let (stored, lengths) = (window.to_vec()?, lengths.to_vec()?);
        for peer in 0..3 {
            let mapped = comm.transport() != Transport::Ucx || lengths[peer] >= 0;
            let wanted = if mapped { (3 + peer as i64, 1 + peer as u32) } else { (-1, 0) };
            assert_eq!((lengths[peer], stored[peer]), wanted, "{comm:?}, peer {peer}");
        }
        assert_eq!(lengths[3], -1, "there is no rank 3");
    }
    Ok(())
}

fn teams_list_their_members(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(5, small)?;
    let strides: [(usize, usize, &[i32]); 4] =
        [(0, 1, &[0, 1, 2, 3, 4]), (1, 2, &[1, 3]), (4, 9, &[4]), (5, 1, &[])];
    // Where peers are reached over the network, they may not count as being on this host.
    let teams = if comms[0].transport() == Transport::Ucx { 0..1u32 } else { 0..2 };
    for (same_host, (first, stride, members)) in teams.flat_map(|team| strides.map(|it| (team, it)))
    {
        let lists = on_all(&comms, |comm| {
            let list = comm.buffer(10)?;
            comm.launch(list_team, Grid::new(1, 1), (same_host, first, stride, &list))?;
            Ok((Role::of(comm), list))
        })?;
        let listed = (0..5).map(|index| members.get(index).copied().unwrap_or(-1));
        let place =
            |rank| members.iter().position(|&member| member == rank).map_or(-1, |at| at as i32);
        let wanted: Vec<_> = listed.chain((0..5).map(place)).collect();
        for (me, list) in lists {
            assert_eq!(list.to_vec()?, wanted, "rank {}", me.rank);
        }
    }
    Stage::on(setup, comms, 1)?.run(By::Thread, |_| Vec::new())
}

fn a_kernel_slices_memory_by_any_range(setup: &Setup) -> Result<()> {
    let comm = setup.job(1)?.remove(0);
    let (values, found) = (comm.buffer(5)?, comm.buffer(5)?);
    values.write(0, &[10, 11, 12, 13, 14])?;
    comm.launch(slice_every_way, Grid::new(1, 1), (&values, &found))?;
    assert_eq!(found.to_vec()?, [[10, 5], [12, 3], [10, 3], [11, 2], [13, 1]]);
    Ok(())
}
