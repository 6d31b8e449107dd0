//! Every collective by every algorithm, on buffers and on windows, against one plain model.

use crate::data::{assert_says, refusal};
use outrigger::{Algorithm, Buffer, Communicator, Launch, Rank, Reduction, Result, Window};
use outrigger_tests::harness::{Setup, Test, assert_same, on_all};
use outrigger_tests::test;
use std::ops::Range;

pub fn tests() -> Vec<Test> {
    vec![
        test!(every_algorithm_gives_the_same_bits).only(Setup::is_plain),
        test!(rooted_calls_and_windows),
        test!(only_some_ranks_pass_windows).only(Setup::is_plain),
        test!(a_window_that_a_peer_has_yet_to_make_is_staged).only(Setup::is_plain),
        test!(ranks_that_choose_different_algorithms_are_told).only(Setup::is_plain),
        test!(ranks_may_have_different_grids).only(Setup::is_plain),
        test!(ranks_may_fill_the_gpu).only(|setup| matches!(setup.name, "cuda" | "cuda_ucx")),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    Scatter,
    AllGather,
    Gather,
    AllToAll,
}
use Call::*;

const CALLS: [Call; 8] =
    [AllReduce, Reduce, ReduceScatter, Broadcast, Scatter, AllGather, Gather, AllToAll];

#[derive(Clone, Copy, Debug)]
struct Case {
    call: Call,
    ranks: usize,
    /// The elements in a part.
    len: usize,
    in_place: bool,
}

impl Case {
    fn root(self) -> usize {
        (self.len + usize::from(self.in_place)) % self.ranks
    }

    /// Where `rank`'s input and output lie in its memory. Each rank starts somewhere else.
    fn spans(self, rank: usize) -> [Range<usize>; 2] {
        let Self { call, ranks, len, .. } = self;
        let lengths = match call {
            AllReduce | Reduce | Broadcast => [len, len],
            ReduceScatter | Scatter => [len * ranks, len],
            AllGather | Gather => [len, len * ranks],
            AllToAll => [len * ranks, len * ranks],
        };
        let starts = match self.in_place {
            true => [0, 1].map(|it| if lengths[it] < lengths[1 - it] { rank * len } else { 0 }),
            false => [0, lengths[0].next_multiple_of(4) + 4],
        };
        [0, 1].map(|it| 4 * rank + starts[it]..4 * rank + starts[it] + lengths[it])
    }

    fn launch(self, comm: &Communicator, memory: &Buffer<f32>) -> Result<Launch> {
        let [input, output] = self.spans(comm.rank().index());
        let (input, output) = (&memory.slice(input)?, &memory.slice(output)?);
        let root = Rank(self.root() as u32);
        match self.call {
            AllReduce => comm.all_reduce(input, output, Reduction::Sum),
            Reduce => comm.reduce(input, output, Reduction::Sum, root),
            ReduceScatter => comm.reduce_scatter(input, output, Reduction::Sum),
            Broadcast => comm.broadcast(input, output, root),
            Scatter => comm.scatter(input, output, root),
            AllGather => comm.all_gather(input, output),
            Gather => comm.gather(input, output, root),
            AllToAll => comm.all_to_all(input, output),
        }
    }

    /// All of `rank`'s memory afterwards.
    fn wanted(self, rank: usize, size: usize) -> Vec<f32> {
        let (Self { call, ranks, len, .. }, mut memory) = (self, contents(rank, size));
        let starts: Vec<_> = (0..ranks).map(|rank| self.spans(rank)[0].start).collect();
        let input = |rank: usize, index: usize| element(rank, starts[rank] + index);
        let sum = |index| (1..ranks).fold(input(0, index), |sum, rank| sum + input(rank, index));
        if matches!(call, Reduce | Gather) && rank != self.root() {
            return memory;
        }
        for (index, at) in self.spans(rank)[1].clone().enumerate() {
            memory[at] = match call {
                AllReduce | Reduce => sum(index),
                ReduceScatter => sum(rank * len + index),
                Broadcast => input(self.root(), index),
                Scatter => input(self.root(), rank * len + index),
                AllGather | Gather => input(index / len, index % len),
                AllToAll => input(index / len, rank * len + index % len),
            };
        }
        memory
    }
}

/// Every digit is in use, so the order of a sum shows in its bits.
fn element(rank: usize, index: usize) -> f32 {
    ((index * 64 + rank + 1) as u32).wrapping_mul(0x9e37_79b9) as i32 as f32 / 1e9
}

fn contents(rank: usize, size: usize) -> Vec<f32> {
    (0..size).map(|index| element(rank, index)).collect()
}

/// Runs every call with parts of `len`. `uses_window` says whether a rank passes its window.
pub fn check(
    setup: &Setup,
    comms: &[Communicator],
    len: usize,
    uses_window: impl Fn(usize) -> bool,
) -> Result<()> {
    let ranks = comms[0].ranks();
    let size = 2 * len * ranks + 4 * ranks + 16;
    let windows: Vec<Window<f32>> = on_all(comms, |comm| comm.window_in(setup.location, size))?;
    let buffers: Vec<Buffer<f32>> = on_all(comms, |comm| comm.buffer_in(setup.location, size))?;
    let memory = |comm: &Communicator| {
        let index = comms.iter().position(|it| it.rank() == comm.rank()).unwrap();
        if uses_window(comm.rank().index()) { &*windows[index] } else { &buffers[index] }
    };
    for (call, in_place) in CALLS.into_iter().flat_map(|call| [(call, false), (call, true)]) {
        let case = Case { call, ranks, len, in_place };
        for comm in comms {
            memory(comm).write(0, &contents(comm.rank().index(), size))?;
        }
        on_all(comms, |comm| case.launch(comm, memory(comm)))?;
        for comm in comms {
            let (got, wanted) = (memory(comm).to_vec()?, case.wanted(comm.rank().index(), size));
            if got != wanted {
                eprintln!("{case:?}, on rank {}", comm.rank());
                assert_same(&got, &wanted);
            }
        }
    }
    Ok(())
}

fn every_algorithm_gives_the_same_bits(setup: &Setup) -> Result<()> {
    for algorithm in [Algorithm::Auto, Algorithm::ZeroCopy, Algorithm::Staged, Algorithm::Proxy] {
        for (ranks, lengths) in
            [(1, &[4][..]), (2, &[0, 4, 20_000]), (5, &[3, 1000, 17_001, 17_004])]
        {
            let comms = setup.job_with(ranks, |builder| builder.algorithm(algorithm))?;
            lengths.iter().try_for_each(|&len| check(setup, &comms, len, |_| true))?;
        }
    }
    Ok(())
}

fn rooted_calls_and_windows(setup: &Setup) -> Result<()> {
    let comms = setup.job(3)?;
    check(setup, &comms, 7, |_| false)?;
    check(setup, &comms, 20_000, |_| true)?;
    if setup.is_plain() {
        // Every lane takes several turns.
        let comms = setup.job_with(2, |builder| builder.algorithm(Algorithm::Staged))?;
        check(setup, &comms, setup.scale(2_300_004, 1_200_004), |_| false)?;
    }
    Ok(())
}

fn only_some_ranks_pass_windows(setup: &Setup) -> Result<()> {
    for algorithm in [Algorithm::Auto, Algorithm::ZeroCopy] {
        let comms = setup.job_with(3, |builder| builder.algorithm(algorithm))?;
        (0..3).try_for_each(|odd| check(setup, &comms, 20_000, |rank| rank != odd))?;
    }
    Ok(())
}

fn a_window_that_a_peer_has_yet_to_make_is_staged(setup: &Setup) -> Result<()> {
    let comms = setup.builder().algorithm(Algorithm::ZeroCopy).local(2)?;
    let (early, buffer) = (comms[0].window::<u32>(50_000)?, comms[1].buffer::<u32>(50_000)?);
    early.write(0, &[2; 50_000])?;
    buffer.write(0, &[3; 50_000])?;
    outrigger::group(|| {
        comms[0].all_reduce(&early, &early, Reduction::Sum)?;
        comms[1].all_reduce(&buffer, &buffer, Reduction::Sum)
    })?;
    assert_same(&early.to_vec()?, &[5; 50_000]);
    Ok(())
}

fn ranks_that_choose_different_algorithms_are_told(setup: &Setup) -> Result<()> {
    let comms = setup.builder().local(2)?;
    let buffers = [comms[0].buffer::<f32>(10)?, comms[1].buffer(1 << 20)?];
    let sum = |rank: usize| comms[rank].all_reduce(&buffers[rank], &buffers[rank], Reduction::Sum);
    for launch in outrigger::group(|| Ok([sum(0)?, sum(1)?]))? {
        assert_says(&refusal(launch.wait()), "the count differs");
    }
    Ok(())
}

fn ranks_may_have_different_grids(setup: &Setup) -> Result<()> {
    let id = outrigger::UniqueId::at([127, 0, 0, 1].into())?;
    let joins = outrigger::group(|| {
        let join = |rank: u32| {
            setup.builder().collective_blocks([1, 32][rank as usize]).join(&id, Rank(rank), 2)
        };
        Ok([join(0)?, join(1)?])
    })?;
    let comms = joins.into_iter().map(|join| join.wait()).collect::<Result<Vec<_>>>()?;
    check(setup, &comms, 3000, |_| false)?;
    check(setup, &comms, 40_000, |_| false)?;
    check(setup, &comms, 40_000, |_| true)
}

fn ranks_may_fill_the_gpu(setup: &Setup) -> Result<()> {
    let comms = setup.job_with(8, |builder| builder.collective_blocks(32))?;
    check(setup, &comms, 40_000, |_| true)?;
    check(setup, &comms, 40_001, |_| false)
}
