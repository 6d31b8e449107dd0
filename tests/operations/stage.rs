//! Runs scripts on a job with a source and a target window, and the words that scripts are made of.

use outrigger::device::Kernel;
use outrigger::{Buffer, Builder, Communicator, Fault, Grid, Result, Window, device};
use outrigger_tests::harness::{Setup, on_all, pattern};
use outrigger_tests::script::{self, Outcome, Step, call, option, weigh};

/// The context of the barriers that keep ranks in step, which tests leave alone.
const BACKSTAGE: u32 = 3;

type Parameters =
    (device::Memory<Step>, device::Memory<Outcome>, device::Window<u8>, device::Window<u8>);

#[derive(Clone, Copy, Debug)]
pub enum By {
    Thread,
    Warp,
    Block,
}

pub const CALLERS: [By; 3] = [By::Thread, By::Warp, By::Block];

impl By {
    fn threads(self) -> usize {
        [1, 32, 70][self as usize]
    }

    fn kernel(self) -> Kernel<Parameters> {
        [script::script_by_thread, script::script_by_warp, script::script_by_block][self as usize]()
    }
}

/// A step, and the value that it must give.
#[derive(Clone, Copy, Debug)]
pub struct Line(pub Step, u64);

pub fn line(call: u32) -> Line {
    Line(Step { call, bits: 64, ..Step::default() }, 0)
}

impl Line {
    pub fn peer(self, peer: u32) -> Self {
        Self(Step { peer, ..self.0 }, self.1)
    }

    pub fn lane(self, lane: u32) -> Self {
        Self(Step { lane, ..self.0 }, self.1)
    }

    pub fn bytes(self, to: usize, from: usize, len: usize) -> Self {
        Self(Step { to, from, len, ..self.0 }, self.1)
    }

    pub fn value(self, value: u64) -> Self {
        Self(Step { value, ..self.0 }, self.1)
    }

    pub fn bits(self, bits: u64) -> Self {
        Self(Step { bits, ..self.0 }, self.1)
    }

    pub fn with(self, options: u32) -> Self {
        Self(Step { options: self.0.options | options, ..self.0 }, self.1)
    }

    /// The signal that a post increments, or that any other call is about.
    pub fn signal(self, signal: u32) -> Self {
        Self(Step { signal, ..self.0 }, self.1).with(option::INCREMENT)
    }

    pub fn signal_add(self, signal: u32, amount: u64) -> Self {
        Self(Step { signal, amount, ..self.0 }, self.1).with(option::SIGNAL_ADD)
    }

    /// The counter that a post raises, or that any other call is about.
    pub fn counter(self, counter: u32) -> Self {
        Self(Step { counter, ..self.0 }, self.1).with(option::COUNTER)
    }

    pub fn gives(self, value: u64) -> Self {
        Self(self.0, value)
    }
}

/// The kernel itself must see `bytes` in its target window, from `offset` on.
pub fn sees(offset: usize, bytes: &[u8]) -> Line {
    let weights = (offset..).zip(bytes).map(|(at, &byte)| weigh(at, byte));
    line(call::DIGEST).bytes(offset, 0, bytes.len()).gives(weights.fold(0, u64::wrapping_add))
}

/// The rank that a script is for.
#[derive(Clone, Copy)]
pub struct Role {
    pub rank: u32,
    pub next: u32,
    pub previous: u32,
    pub ranks: u32,
}

impl Role {
    pub fn of(comm: &Communicator) -> Self {
        let (rank, ranks) = (comm.rank().0, comm.ranks() as u32);
        Self { rank, next: (rank + 1) % ranks, previous: (rank + ranks - 1) % ranks, ranks }
    }

    /// A barrier of all ranks on context 0.
    pub fn barrier(self) -> Line {
        line(call::BARRIER).bytes(0, 0, self.ranks as usize).value(1)
    }

    /// A barrier that says nothing of what was posted on the contexts that tests use.
    pub fn meet(self) -> Line {
        self.barrier().lane(BACKSTAGE)
    }
}

/// Settings that pin little memory, which makes a job quick to create.
pub fn small(builder: Builder) -> Builder {
    builder.queue_depth(256).fifo_depth(1024)
}

pub struct Stage {
    /// Each local rank's source and target.
    pub windows: Vec<[Window<u8>; 2]>,
    pub comms: Vec<Communicator>,
}

impl Stage {
    /// Each rank's source holds its [`pattern`], and its target zeros.
    pub fn new(setup: &Setup, ranks: usize, bytes: usize) -> Result<Self> {
        Self::on(setup, setup.job_with(ranks, small)?, bytes)
    }

    pub fn on(setup: &Setup, comms: Vec<Communicator>, bytes: usize) -> Result<Self> {
        let windows = |comm: &Communicator| {
            Ok([setup.window_of(comm, &pattern(comm.rank().0, bytes))?, setup.window(comm, bytes)?])
        };
        Ok(Self { windows: comms.iter().map(windows).collect::<Result<_>>()?, comms })
    }

    /// Each local rank's role and target window.
    pub fn targets(&self) -> impl Iterator<Item = (Role, &Window<u8>)> {
        self.comms.iter().zip(&self.windows).map(|(comm, [_, target])| (Role::of(comm), target))
    }

    fn start(
        &self,
        by: By,
        script: impl Fn(Role) -> Vec<Line>,
    ) -> Result<Vec<(Vec<Line>, Buffer<Outcome>)>> {
        let launch = |(comm, [source, target]): (&Communicator, &[Window<u8>; 2])| {
            let role = Role::of(comm);
            let lines = [vec![role.meet()], script(role), vec![role.meet()]].concat();
            let (steps, outcomes) =
                (comm.buffer(lines.len())?, comm.buffer(lines.len() * by.threads())?);
            steps.write(0, &lines.iter().map(|line| line.0).collect::<Vec<_>>())?;
            comm.launch(
                by.kernel(),
                Grid::new(1, by.threads()),
                (&steps, &outcomes, source, target),
            )?;
            Ok((lines, outcomes))
        };
        outrigger::group(|| self.comms.iter().zip(&self.windows).map(launch).collect())
    }

    /// Runs each rank's script between two meetings, and checks what every step gave every thread.
    pub fn run(&self, by: By, script: impl Fn(Role) -> Vec<Line>) -> Result<()> {
        let started = self.start(by, script)?;
        on_all(&self.comms, |_| Ok(()))?;
        for (comm, (lines, outcomes)) in self.comms.iter().zip(started) {
            let outcomes = outcomes.to_vec()?;
            for (index, (line, row)) in lines.iter().zip(outcomes.chunks(by.threads())).enumerate()
            {
                let mut values: Vec<_> = row.iter().map(|[value, _]| *value).collect();
                if line.0.call == call::DIGEST {
                    values = vec![values.into_iter().fold(0, u64::wrapping_add)];
                }
                values.dedup();
                assert_eq!(values, [line.1], "{comm:?}, by {by:?}, step {index}: {line:?}");
            }
        }
        Ok(())
    }

    /// Runs scripts that must fault. Returns the fault, once every thread and host has given the same.
    pub fn fault(&self, by: By, script: impl Fn(Role) -> Vec<Line>) -> Result<Fault> {
        let endless = line(call::WAIT_SIGNAL).lane(BACKSTAGE).value(1);
        let started = self.start(by, |role| [script(role), vec![endless]].concat())?;
        let mut faults = Vec::new();
        for (comm, (_, outcomes)) in self.comms.iter().zip(started) {
            let error = comm.synchronize().expect_err("the script must fault");
            let fault = error.fault().ok_or(error)?;
            let seen = contents(&outcomes)?.into_iter().map(|[_, fault]| fault);
            let seen: Vec<_> = seen.filter_map(Fault::from_bits).collect();
            assert_eq!(seen, vec![fault; by.threads()], "{comm:?}, by {by:?}");
            faults.push(fault);
        }
        faults.dedup();
        assert_eq!(faults.len(), 1, "the ranks have different faults: {faults:?}");
        Ok(faults[0])
    }
}

/// A buffer's elements, even after a fault.
pub fn contents<T: device::Pod>(buffer: &Buffer<T>) -> Result<Vec<T>> {
    let mut elements = vec![T::zeroed(); buffer.len()];
    buffer.read_now(0, &mut elements).map(|()| elements)
}

/// Runs `script` by each kind of caller, each time on a new stage.
pub fn play(
    setup: &Setup,
    ranks: usize,
    bytes: usize,
    script: impl Fn(Role) -> Vec<Line>,
) -> Result<()> {
    CALLERS.into_iter().try_for_each(|by| Stage::new(setup, ranks, bytes)?.run(by, &script))
}
