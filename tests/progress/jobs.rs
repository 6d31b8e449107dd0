//! Launches that several areas start, get in the way of, and check.

use outrigger::{Buffer, Communicator, Error, Fifo, Grid, Limit, Location, Report, Result, Window};
use outrigger_tests::harness::{Setup, assert_same, on_all, pattern};
use outrigger_tests::progress::{exchange, waits};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a crowded machine. Only a failure waits for it.
pub const PATIENCE: Duration = Duration::from_nanos(waits::PATIENCE_NANOS);

pub fn is_plain_cuda(setup: &Setup) -> bool {
    setup.name == "cuda"
}

pub fn is_plain_cpu(setup: &Setup) -> bool {
    setup.name == "cpu"
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !condition()? {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

#[track_caller]
pub fn report_of<T>(result: Result<T>) -> Arc<Report> {
    match result {
        Err(Error::Fault(report)) => report,
        Err(other) => panic!("not a fault: {other}"),
        Ok(_) => panic!("there was no fault"),
    }
}

#[track_caller]
pub fn assert_says(message: &impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "`{part}` is not in: {message}");
}

/// The elements, even while a kernel runs or after a fault.
pub fn peek<T: outrigger::device::Pod>(buffer: &Buffer<T>) -> Result<Vec<T>> {
    let mut elements = vec![T::zeroed(); buffer.len()];
    buffer.read_now(0, &mut elements).map(|()| elements)
}

/// Makes something for each rank.
pub fn each<T>(
    comms: &[Communicator],
    make: impl Fn(&Communicator) -> Result<T>,
) -> Result<Vec<T>> {
    comms.iter().map(make).collect()
}

/// One rank's arguments for [`exchange::relay`].
pub struct Relay {
    pub tally: Buffer<u64>,
    pub from: Window<u64>,
    pub to: Window<u64>,
}

impl Relay {
    pub const STAMPS: usize = 100;

    pub fn new(setup: &Setup, comm: &Communicator) -> Result<Self> {
        let (from, to) = (setup.window(comm, Self::STAMPS)?, setup.window(comm, Self::STAMPS)?);
        Ok(Self { tally: comm.buffer(2)?, from, to })
    }

    pub fn launch(&self, comm: &Communicator) -> Result<()> {
        comm.launch(exchange::relay, Grid::new(1, 32), (&self.tally, &self.from, &self.to))
            .map(drop)
    }

    pub fn launch_all(relays: &[Self], comms: &[Communicator]) -> Result<()> {
        outrigger::group(|| {
            relays.iter().zip(comms).try_for_each(|(relay, comm)| relay.launch(comm))
        })
    }

    pub fn check_all(relays: &[Self], rounds: usize) -> Result<()> {
        for relay in relays {
            assert_eq!(relay.tally.to_vec()?, [rounds as u64, (rounds * Self::STAMPS) as u64]);
        }
        Ok(())
    }

    /// Shows that the communicators work.
    pub fn once(setup: &Setup, comms: &[Communicator]) -> Result<()> {
        let relays = each(comms, |comm| Self::new(setup, comm))?;
        Self::launch_all(&relays, comms)?;
        Self::check_all(&relays, 1)
    }
}

/// A running [`exchange::gated_put`]: kernels that wait for a put until the test lets it go.
pub struct Gate {
    ranks: Vec<(Buffer<u32>, Buffer<u32>, Window<u8>)>,
    blocks: usize,
}

impl Gate {
    /// Returns once a block of every rank runs.
    pub fn launch(
        setup: &Setup,
        comms: &[Communicator],
        [blocks, threads]: [usize; 2],
        bytes: usize,
        limit: Option<Limit>,
    ) -> Result<Self> {
        let (limit, grid) = (limit.unwrap_or(PATIENCE.into()), Grid::new(blocks, threads));
        let launch = |comm: &Communicator| {
            let (flags, counts) = (comm.buffer_in(Location::Host, 2)?, comm.buffer(2)?);
            let from = setup.window_of(comm, &pattern(comm.rank().0, bytes))?;
            let to = setup.window(comm, bytes)?;
            comm.launch(exchange::gated_put, grid, (limit, &flags, &counts, &from, &to))?;
            Ok((flags, counts, to))
        };
        let ranks = outrigger::group(|| each(comms, launch))?;
        for (flags, ..) in &ranks {
            wait_until("the kernel starts", || Ok(peek(flags)?[exchange::STARTED] == 1))?;
        }
        Ok(Self { ranks, blocks })
    }

    /// Makes no CUDA call.
    pub fn open(&self) -> Result<()> {
        self.ranks.iter().try_for_each(|(flags, ..)| flags.write_now(exchange::GO, &[1]))
    }

    /// Waits for the launch, and checks that every block saw its put land.
    pub fn check(&self) -> Result<()> {
        for (rank, (_, counts, to)) in self.ranks.iter().enumerate() {
            let sender = (rank + self.ranks.len() - 1) % self.ranks.len();
            assert_same(&to.to_vec()?, &pattern(sender as u32, to.len()));
            assert_eq!(counts.to_vec()?, [self.blocks as u32; 2]);
        }
        Ok(())
    }
}

/// One rank's arguments for [`waits::stall`].
pub struct Stall {
    pub status: Buffer<u64>,
    kinds: [u32; 2],
    // First of the two, so that the stuck handler returns before its FIFO is dropped.
    release: Option<mpsc::Sender<()>>,
    stuck: Fifo,
    fragile: Fifo,
    window: Window<u64>,
}

impl Stall {
    pub const HANDLER_PANIC: &str = "the handler has had enough";

    /// For the waits `kinds[0]..=kinds[1]`.
    pub fn new(comm: &Communicator, kinds: [u32; 2]) -> Result<Self> {
        let (release, released) = mpsc::channel();
        Ok(Self {
            status: comm.buffer_in(Location::Host, (kinds[1] - kinds[0]) as usize + 2)?,
            kinds,
            release: Some(release),
            stuck: comm.fifo(1, move |_| _ = released.recv())?,
            // Unlike `panic!`, this prints nothing.
            fragile: comm.fifo(1, |_| std::panic::resume_unwind(Box::new(Self::HANDLER_PANIC)))?,
            window: comm.window(4)?,
        })
    }

    /// `limit` replaces the communicator's for the waits.
    pub fn launch(&self, comm: &Communicator, cause: u32, limit: Option<Limit>) -> Result<()> {
        let limits = comm.buffer(limit.as_slice().len())?;
        limits.write_now(0, limit.as_slice())?;
        let blocks = self.status.len() - usize::from(cause == waits::cause::NOTHING);
        let Self { status, window, stuck, fragile, .. } = self;
        let arguments = (self.kinds, cause, &limits, status, window, stuck, fragile);
        comm.launch(waits::stall, Grid::new(blocks, waits::ACTOR + 1), arguments).map(drop)
    }

    /// Each waiting block's status.
    pub fn statuses(&self) -> Result<Vec<u64>> {
        peek(&self.status.slice(..self.status.len() - 1)?)
    }

    pub fn await_start(&self) -> Result<()> {
        wait_until("every block waits", || Ok(!self.statuses()?.contains(&0)))
    }

    /// Lets the last block commit its fault.
    pub fn provoke(&self) -> Result<()> {
        self.status.write_now(self.status.len() - 1, &[1])
    }

    pub fn unstick(&mut self) {
        self.release = None;
    }

    /// The report after rank 0 of `comms` has made the one wait `kind`, in its block 0.
    pub fn time_out(
        comms: &[Communicator],
        kind: u32,
        limit: Option<Limit>,
    ) -> Result<Arc<Report>> {
        let stalls = each(comms, |comm| Self::new(comm, [kind; 2]))?;
        let launch = |comm: &Communicator| match comm.rank().0 {
            0 => stalls[0].launch(comm, waits::cause::NOTHING, limit),
            _ => Ok(()),
        };
        let report = report_of(on_all(comms, launch));
        assert_eq!(stalls[0].statuses()?, [report.fault().to_bits()], "{report}");
        Ok(report)
    }
}
