//! The demo's use of Outrigger: windows on every rank, and one launch for each batch.

use crate::job::Queue;
use outrigger::{Backend, Buffer, Builder, Communicator, Grid, Result, Window};
use outrigger_cli_kernels::demo::{END, SLOTS, demo_by_gfd, demo_by_trigger};
use std::time::{Duration, Instant};

/// Streams of pieces that go round side by side.
const LANES: usize = 4;

/// Asks for the queues that the kernels use, and no others.
pub fn builder(queue: Queue) -> Builder {
    match queue {
        Queue::Gfd => Communicator::builder().contexts(LANES).channels(0),
        Queue::Trigger => Communicator::builder().contexts(0).channels(2 * LANES),
    }
}

/// This process's part of the ring.
pub struct Ring<'a> {
    stations: Vec<Station<'a>>,
    queue: Queue,
    slot_bytes: usize,
    /// The time spent in launches that carried data.
    pub busy: Duration,
}

/// One rank's memory. Only rank 0 has a source and a sink, and only the others have a relay.
struct Station<'a> {
    comm: &'a Communicator,
    mail: Window<u64>,
    passed: Buffer<u64>,
    source: Window<u8>,
    relay: Window<u8>,
    sink: Window<u8>,
}

impl<'a> Ring<'a> {
    pub fn new(comms: &'a [Communicator], queue: Queue) -> Result<Self> {
        let (batch_bytes, slot_bytes) = match comms[0].backend() {
            Backend::Cuda => (32 << 20, 1 << 20),
            _ => (8 << 20, 64 << 10),
        };
        let station = |comm: &'a Communicator| {
            let (ends, relay) = match comm.rank().0 {
                0 => (batch_bytes, 0),
                _ => (0, LANES * SLOTS * slot_bytes),
            };
            Ok(Station {
                comm,
                mail: comm.window(2 * LANES)?,
                passed: comm.buffer(1)?,
                source: comm.window(ends)?,
                relay: comm.window(relay)?,
                sink: comm.window(ends)?,
            })
        };
        let stations = comms.iter().map(station).collect::<Result<_>>()?;
        Ok(Self { stations, queue, slot_bytes, busy: Duration::ZERO })
    }

    /// The most that [`Self::pass`] takes at once.
    pub fn batch_bytes(&self) -> usize {
        self.stations[0].source.len()
    }

    /// Rank 0: sends a batch round the ring, and fills `arrived` with what comes back.
    pub fn pass(&mut self, sent: &[u8], arrived: &mut [u8]) -> Result<()> {
        self.stations[0].source.write(0, sent)?;
        let start = Instant::now();
        self.launch(sent.len() as u64)?;
        self.busy += start.elapsed();
        self.stations[0].sink.read(0, arrived)
    }

    /// Rank 0: sends an empty batch, so that other processes do not time out during a slow read.
    pub fn keep_alive(&self) -> Result<()> {
        self.launch(0)
    }

    /// Rank 0: tells the others that no more batches follow.
    pub fn end(&self) -> Result<()> {
        self.launch(END)
    }

    /// A process without rank 0: forwards batches until the end.
    pub fn forward(&self) -> Result<()> {
        while self.stations[0].passed.to_vec()? != [END] {
            self.launch(0)?;
        }
        Ok(())
    }

    fn launch(&self, len: u64) -> Result<()> {
        let (grid, slot_bytes) = (Grid::new(LANES, 1), self.slot_bytes as u64);
        outrigger::group(|| {
            for Station { comm, mail, passed, source, relay, sink } in &self.stations {
                let arguments = (len, mail, passed, source, relay, sink, slot_bytes);
                match self.queue {
                    Queue::Gfd => comm.launch(demo_by_gfd, grid, arguments)?,
                    Queue::Trigger => comm.launch(demo_by_trigger, grid, arguments)?,
                };
            }
            Ok(())
        })?;
        self.stations.iter().try_for_each(|station| station.comm.synchronize())
    }
}
