//! Port channels' verbs and semaphores.

use crate::stage::{By, CALLERS, Stage, line, play, sees};
use outrigger::{Grid, Result};
use outrigger_tests::calls::{count_polls, signal_often};
use outrigger_tests::harness::{Setup, Test, on_all, pattern};
use outrigger_tests::script::call::*;
use outrigger_tests::script::option::RELAXED;
use outrigger_tests::test;
use outrigger_tests::transfers::BY_TRIGGER;

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_form_of_a_port_put_lands_before_its_signal),
        test!(a_poll_uses_up_one_signal_of_its_own_channel),
        test!(racing_polls_take_each_signal_once),
        test!(semaphores_keep_their_counts_between_launches).only(Setup::is_plain),
        test!(the_last_of_1024_channels_works).only(Setup::is_plain),
    ]
}

fn each_form_of_a_port_put_lands_before_its_signal(setup: &Setup) -> Result<()> {
    play(setup, 3, 4000, |me| {
        let (sent, wait) = (pattern(me.previous, 4000), line(PORT_WAIT).peer(me.previous));
        vec![
            line(PORT_PUT).peer(me.next).bytes(5, 100, 900),
            line(PORT_SIGNAL).peer(me.next),
            wait,
            sees(5, &sent[100..1000]),
            line(PORT_PUT_SIGNAL).peer(me.next).bytes(1000, 1, 999),
            wait.with(RELAXED),
            sees(1000, &sent[1..1000]),
            line(PORT_PUT_SIGNAL_FLUSH).peer(me.next).bytes(2000, 2000, 2000),
            me.meet(),
            sees(2000, &sent[2000..]),
            line(PORT_POLL).peer(me.previous).gives(1),
            line(PORT_POLL).peer(me.previous).gives(0),
            sees(0, &[0; 5]),
            sees(905, &[0; 95]),
        ]
    })
}

fn a_poll_uses_up_one_signal_of_its_own_channel(setup: &Setup) -> Result<()> {
    play(setup, 3, 1, |me| {
        let (poll, signal) = (line(PORT_POLL).peer(me.previous), line(PORT_SIGNAL).peer(me.next));
        vec![
            poll.lane(1).gives(0),
            me.meet(),
            signal.lane(1),
            signal.lane(1),
            signal.lane(1),
            line(PORT_FLUSH).peer(me.next).lane(1),
            me.meet(),
            poll.lane(0).gives(0),
            poll.lane(1).peer(me.next).gives(0),
            poll.lane(1).gives(1),
            line(PORT_WAIT).peer(me.previous).lane(1),
            poll.lane(1).gives(1),
            poll.lane(1).gives(0),
        ]
    })
}

fn racing_polls_take_each_signal_once(setup: &Setup) -> Result<()> {
    let stage = Stage::new(setup, 2, 1)?;
    on_all(&stage.comms, |comm| comm.launch(signal_often, Grid::new(1, 100), (BY_TRIGGER, 7)))?;
    stage.run(By::Thread, |me| vec![line(PORT_FLUSH).peer(me.next)])?;
    let counts = on_all(&stage.comms, |comm| {
        let count = comm.buffer(1)?;
        comm.launch(count_polls, Grid::new(3, 64), (&count,)).map(|_| count)
    })?;
    counts.iter().try_for_each(|count| count.to_vec().map(|count| assert_eq!(count, [700])))
}

fn semaphores_keep_their_counts_between_launches(setup: &Setup) -> Result<()> {
    let stage = Stage::new(setup, 2, 1)?;
    stage.run(By::Thread, |me| {
        [vec![line(PORT_SIGNAL).peer(me.next); 3], vec![line(PORT_FLUSH).peer(me.next)]].concat()
    })?;
    for by in CALLERS {
        stage.run(by, |me| vec![line(PORT_POLL).peer(me.previous).gives(1)])?;
    }
    stage.run(By::Thread, |me| vec![line(PORT_POLL).peer(me.previous).gives(0)])
}

fn the_last_of_1024_channels_works(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(2, |builder| builder.queue_depth(4).channels(512))?;
    Stage::on(setup, comms, 64)?.run(By::Thread, |me| {
        vec![
            line(PORT_PUT_SIGNAL).peer(me.next).lane(511).bytes(0, 0, 64),
            line(PORT_WAIT).peer(me.previous).lane(511),
            sees(0, &pattern(me.previous, 64)),
            line(PORT_POLL).peer(me.previous).lane(255).gives(0),
        ]
    })
}
