//! Long runs of calls with no wait on the host, launched or replayed, with the ranks out of step.

use crate::data::Fenced;
use outrigger::{Communicator, Grid, Rank, Reduction, Result};
use outrigger_tests::collectives::{stir, stirred};
use outrigger_tests::harness::capture::Graph;
use outrigger_tests::harness::{Setup, Test};
use outrigger_tests::test;
use std::slice;

const RANKS: usize = 3;
const PAUSE_NANOS: u64 = 60_000;

pub fn tests() -> Vec<Test> {
    vec![
        test!(back_to_back_in_groups).across_processes(),
        test!(back_to_back_rank_by_rank).only(Setup::is_plain),
        test!(a_thousand_replays_with_ranks_out_of_step).only(|setup| setup.name == "cuda"),
    ]
}

/// Two arrays of `RANKS` parts. Each call of a round takes what the one before it left.
struct State {
    values: Fenced<u64>,
    spare: Fenced<u64>,
}

impl State {
    fn on_each(setup: &Setup, comms: &[Communicator], part: usize) -> Result<Vec<Self>> {
        let zeros = |comm| Fenced::new(setup, comm, &vec![0; RANKS * part]);
        comms.iter().map(|comm| Ok(Self { values: zeros(comm)?, spare: zeros(comm)? })).collect()
    }

    fn round(&self, comm: &Communicator) -> Result<()> {
        let (Self { values, spare }, part, rank) = (self, self.values.len() / RANKS, comm.rank().0);
        let (first, counts) = (spare.slice(..part)?, [part; RANKS]);
        comm.launch(stir, Grid::new(1, 64), (&**values, PAUSE_NANOS))?;
        comm.all_to_all(values, spare)?;
        outrigger::group(|| {
            comm.send(spare, Rank((rank + 1) % 3))?;
            comm.receive(values, Rank((rank + 2) % 3))
        })?;
        comm.all_to_all_uneven(values, &counts, values, &counts)?;
        comm.reduce_scatter(values, &first, Reduction::Sum)?;
        comm.all_gather(&first, values)?;
        comm.launch(stir, Grid::new(1, 64), (&**values, PAUSE_NANOS))?;
        comm.barrier()?;
        comm.all_reduce(values, values, Reduction::Sum)?;
        comm.broadcast(&first, &values.slice(..part)?, Rank(1)).map(drop)
    }
}

/// What every rank holds after `rounds`.
fn model(part: usize, rounds: usize) -> Vec<u64> {
    let sum = |term: &dyn Fn(usize) -> u64| (0..RANKS).map(term).fold(0, u64::wrapping_add);
    let mut values = vec![0; RANKS * part];
    for _ in 0..rounds {
        // After the two exchanges and the shift, part `p` of rank `r` is rank `r`'s part `p - 1`.
        let source = |index: usize| (index + (RANKS - 1) * part) % (RANKS * part);
        let scattered = |index| sum(&|rank| stirred(values[source(index)], rank, source(index)));
        let gathered: Vec<_> = (0..RANKS * part).map(scattered).collect();
        let reduced = |index: usize| sum(&|rank| stirred(gathered[index], rank, index));
        values = (0..RANKS * part).map(reduced).collect();
        values[..part].copy_from_slice(&gathered[part..2 * part]);
    }
    values
}

fn check(states: &[State], rounds: usize) -> Result<()> {
    let wanted = model(states[0].values.len() / RANKS, rounds);
    states.iter().try_for_each(|state| state.values.assert_holds(&wanted))
}

fn back_to_back_in_groups(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(RANKS, |builder| builder.queue_depth(2))?;
    for (part, rounds) in [(5, setup.scale(100, 4)), (4001, setup.scale(20, 2))] {
        let states = State::on_each(setup, &comms, part)?;
        for _ in 0..rounds {
            let round = |(comm, state): (_, &State)| state.round(comm);
            outrigger::group(|| comms.iter().zip(&states).try_for_each(round))?;
        }
        check(&states, rounds)?;
    }
    Ok(())
}

fn back_to_back_rank_by_rank(setup: &Setup) -> Result<()> {
    let comms = setup.job(RANKS)?;
    let states = State::on_each(setup, &comms, 4001)?;
    // A kernel's first launch loads it, which would wait for the ranks that are running.
    outrigger::group(|| comms.iter().zip(&states).try_for_each(|(comm, state)| state.round(comm)))?;
    for _ in 0..3 {
        comms.iter().zip(&states).try_for_each(|(comm, state)| state.round(comm))?;
    }
    check(&states, 4)
}

fn a_thousand_replays_with_ranks_out_of_step(setup: &Setup) -> Result<()> {
    let comms = setup.job(RANKS)?;
    let states = State::on_each(setup, &comms, 4001)?;
    let capture =
        |(comm, state): (_, &State)| Graph::capture(slice::from_ref(comm), || state.round(comm));
    let graphs = comms.iter().zip(&states).map(capture).collect::<Result<Vec<_>>>()?;
    for replay in 0..1000 {
        (0..graphs.len()).for_each(|turn| graphs[(replay + turn) % graphs.len()].replay());
    }
    graphs.iter().for_each(Graph::synchronize);
    outrigger::group(|| comms.iter().zip(&states).try_for_each(|(comm, state)| state.round(comm)))?;
    check(&states, 1001)
}
