//! A rank's launches on a GPU: their order, what they hold until they end, and the movers beside them.

use super::bracket::{self, node};
use super::completion::Completion;
use super::copy_ops::StreamDriver;
use super::gpu::Gpu;
use super::graph::Graphs;
use super::stream::OwnedStream;
use crate::backend::{Code, Driver, Grid, Holds, Stream};
use crate::error::{Misuse, Result};
use crate::fault::report::FaultRecord;
use crate::os::backoff::Backoff;
use crate::os::clock::Stopwatch;
use crate::rank::RankResources;
use outrigger_kernels::{bracket::add_word, mover};
use outrigger_shared::Cause;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

const MAX_OWN_STREAMS: usize = 8;
/// A wait for a launch spins for this long before it naps.
const EAGER_WAIT: Duration = Duration::from_millis(2);
/// How long the host waits for the last writes of kernels that have already stopped their work.
const LAST_WRITES: Duration = Duration::from_secs(1);

/// Locked over a submission, which blocks while CUDA's launch queue is full. So nothing that a
/// kernel may be waiting for, such as a drop in a FIFO's handler, locks it.
#[derive(Default)]
pub(super) struct State {
    /// From `set_stream`.
    pub stream: Option<Stream>,
    /// The end of the latest launch that was not captured.
    pub last: Option<Arc<Completion>>,
    /// That launch's stream, if it is one of Outrigger's.
    pub last_stream: Option<Arc<OwnedStream>>,
    pub last_captured: Option<Arc<Completion>>,
    /// A stream for each set of ranks that was launched with this one first. Were sets to share a
    /// stream, a rank could be queued behind a launch that waits for it.
    own_streams: Vec<(Vec<u64>, Arc<OwnedStream>)>,
    pub graphs: Graphs,
}

impl State {
    /// The stream for launches of exactly `ranks` that name none.
    pub fn own_stream(
        &mut self,
        gpu: &Gpu,
        ranks: impl Iterator<Item = u64> + Clone,
    ) -> Result<Arc<OwnedStream>> {
        let known =
            self.own_streams.iter().find(|(known, _)| known.iter().copied().eq(ranks.clone()));
        if let Some((_, stream)) = known {
            return Ok(stream.clone());
        }
        if self.own_streams.len() == MAX_OWN_STREAMS {
            self.own_streams.remove(1);
        }
        let stream = Arc::new(OwnedStream::new(gpu.context, false)?);
        self.own_streams.push((ranks.collect(), stream.clone()));
        Ok(stream)
    }
}

pub(crate) struct Engine {
    pub(super) gpu: &'static Gpu,
    pub resources: Arc<RankResources>,
    pub(super) state: Mutex<State>,
    /// What each launch that may still be running holds, by its number.
    held: Mutex<VecDeque<(u64, Holds)>>,
    /// For transient movers, or for the driver mover.
    side: OnceLock<OwnedStream>,
}

impl Engine {
    pub fn new(gpu: &'static Gpu, resources: Arc<RankResources>) -> Result<Self> {
        let mut state = State::default();
        let own = state.own_stream(gpu, [resources.id()].into_iter())?;
        if resources.mover_blocks > 0 {
            bracket::test_overlap(gpu, &resources, own.stream)?;
        }
        gpu.rank_list.lock().push(Arc::downgrade(&resources));
        let side = OnceLock::new();
        let engine =
            Self { gpu, resources, state: Mutex::new(state), held: Mutex::default(), side };
        if engine.resources.has_remote || engine.resources.mover_blocks == 0 {
            engine.side()?;
        }
        // Loads Outrigger's module now: later, a waiting kernel could block that.
        engine.resident_blocks(
            Code::of(outrigger_kernels::bracket::detect_overlap()),
            Grid::new(1, 1),
        )?;
        Ok(engine)
    }

    /// Made on first use: streams share the GPU's few hardware queues, and most ranks never need this one.
    fn side(&self) -> Result<&OwnedStream> {
        if let Some(side) = self.side.get() {
            return Ok(side);
        }
        let side = OwnedStream::new(self.gpu.context, true)?;
        Ok(self.side.get_or_init(|| side))
    }

    /// An error that the driver reports here is a kernel's trap, which ends the context.
    fn watch<T>(&self, ask: impl FnOnce() -> Result<T>) -> Result<T> {
        self.gpu
            .enter()
            .and_then(|_current| ask())
            .inspect_err(|error| self.resources.faults.fail(Cause::Gpu, error.to_string()))
    }

    pub fn has_trapped(&self) -> bool {
        self.watch(|| self.gpu.check_alive()).is_err()
    }

    /// A kernel that reports its own launch's end cannot do so if that thread has panicked.
    fn has_ended_unreported(&self) -> bool {
        let last = || self.state.try_lock()?.last.clone();
        let has_passed = |last: Arc<Completion>| self.watch(|| last.event().has_passed());
        self.resources.faults.is_over() && last().is_some_and(|it| has_passed(it).unwrap_or(true))
    }

    /// Numbers a launch that has just been queued, and keeps `holds` until it has ended.
    pub(super) fn count_launch(&self, holds: Holds) -> u64 {
        let number = self.resources.launched.fetch_add(1, Relaxed) + 1;
        self.held.lock().push_back((number, holds));
        number
    }

    /// Waits for the launch numbered `number`.
    pub fn wait(&self, number: u64) {
        let faults = &self.resources.faults;
        // With one core, spinning would keep the proxy from the work that the launch waits for.
        let eager = if self.resources.has_one_core { Duration::ZERO } else { EAGER_WAIT };
        let mut backoff = Backoff::new(eager);
        while faults.mailbox.launches() < number {
            backoff.idle();
            if !backoff.is_spinning() && (self.has_trapped() || self.has_ended_unreported()) {
                return;
            }
        }
        // The kernel that raised a fault wrote its note before it ended, but the note may be behind.
        let start = Stopwatch::start();
        while let Some(fault) = faults.mailbox.outcome().filter(|_| !faults.is_over()) {
            if start.elapsed() > LAST_WRITES {
                faults.raise(FaultRecord { fault, detail: String::new() });
            }
            backoff.rest();
        }
    }

    pub fn synchronize(&self, also: Option<Stream>) -> Result<()> {
        let state = self.state.lock();
        let named = [state.stream, also];
        let last = state.last.clone();
        let launched = self.resources.launched.load(Relaxed);
        drop(state);
        let _current = self.gpu.enter()?;
        let resolve = |stream| self.gpu.streams.resolve(self.gpu.context, stream);
        let streams = named.into_iter().flatten().map(resolve).collect::<Result<Vec<_>>>()?;
        for stream in &streams {
            if self.watch(|| stream.capture())?.is_some() {
                return Err(Misuse::SynchronizeInCapture.error());
            }
        }
        if self.resources.has_one_core {
            // The driver's own waits spin.
            self.wait(launched);
        }
        self.watch(|| {
            last.map_or(Ok(()), |last| last.event().synchronize())?;
            streams.iter().try_for_each(|stream| stream.synchronize())
        })
    }

    pub fn finish_launches(&self) -> Result<()> {
        self.wait(self.resources.launched.load(Relaxed));
        self.state.lock().stream = None;
        self.synchronize(None)?;
        if self.resources.faults.is_over() { self.await_boosts() } else { Ok(()) }
    }

    /// A fault ends a launch without waiting for its boost, which may still be copying a piece to
    /// memory that its owner reuses next. A boost that has not started by now will copy nothing.
    fn await_boosts(&self) -> Result<()> {
        let _current = self.gpu.enter()?;
        let end = Completion::new(self.gpu, None)?;
        end.record(self.gpu.boosts.lock().0.stream)?;
        let start = Stopwatch::start();
        let mut backoff = Backoff::new(Duration::ZERO);
        while !end.event().has_passed()? && start.elapsed() < LAST_WRITES {
            backoff.rest();
        }
        Ok(())
    }

    pub fn reap(&self) {
        let ended = self.resources.faults.mailbox.launches();
        // One at a time, and outside the lock: letting go of a FIFO joins a thread.
        loop {
            let holds = self.held.lock().pop_front_if(|(number, _)| *number <= ended);
            if holds.is_none() {
                return;
            }
        }
    }

    pub fn close(&self) {
        if let Some(side) = self.side.get() {
            // A transient mover may still be running commands. A trap has ended it too.
            let _trapped = self.gpu.enter().and_then(|_current| side.stream.synchronize());
        }
        let state = std::mem::take(&mut *self.state.lock());
        let held = std::mem::take(&mut *self.held.lock());
        drop((state, held));
        // After a trap, launches that never ended must not keep memory from being freed.
        self.resources.launched.store(0, Relaxed);
    }

    pub fn set_stream(&self, stream: Option<Stream>) -> Result<()> {
        let _current = self.gpu.enter()?;
        let mut state = self.state.lock();
        let resolve = |stream| self.gpu.streams.resolve(self.gpu.context, stream);
        // Later launches follow all that is in the old stream, such as replays of a graph.
        if let Some(old) = state.stream.map(resolve).transpose()?
            && old.capture()?.is_none()
        {
            let end = Completion::new(self.gpu, None)?;
            state.last.iter().try_for_each(|last| last.precede(old, None))?;
            end.record(old)?;
            state.last = Some(end);
            state.last_stream = None;
        }
        if let Some((new, last)) = stream.map(resolve).transpose()?.zip(state.last.as_ref()) {
            last.precede(new, new.capture()?)?;
        }
        state.stream = stream;
        Ok(())
    }

    pub fn resident_blocks(&self, code: Code, grid: Grid) -> Result<usize> {
        bracket::resident_blocks(self.gpu, &self.resources, code, grid)
    }

    pub fn parameter_sizes(&self, code: Code, grid: Grid) -> Result<Vec<usize>> {
        let _current = self.gpu.enter()?;
        self.gpu.function(code, grid)?.parameter_sizes()
    }

    fn boost_blocks(&self) -> u32 {
        if self.resources.mover_blocks == 0 {
            0
        } else {
            self.resources.settings.boost_blocks.unwrap_or(self.gpu.multiprocessors)
        }
    }

    /// One boost may queue behind the one that runs, which could be just leaving.
    pub fn boost(&self) -> Result<()> {
        let Some(mut boosts) = self.gpu.boosts.try_lock().filter(|_| self.boost_blocks() > 0)
        else {
            return Ok(());
        };
        let (stream, before_latest, generation) = &mut *boosts;
        let _current = self.gpu.enter()?;
        if !before_latest.has_passed()? {
            return Ok(());
        }
        let others = self.gpu.live_ranks();
        let wants_boost = |other: &&Arc<RankResources>| {
            other.is_busy()
                && other.settings.boost_blocks != Some(0)
                && !Arc::ptr_eq(other, &self.resources)
        };
        let served = [&self.resources].into_iter().chain(others.iter().filter(wants_boost));
        let ranks = RankResources::list(served.map(|resources| &**resources), []);
        let grid = Grid::new(self.boost_blocks() as usize, mover::BOOST_THREADS as usize);
        *generation += 1;
        before_latest.record(stream.stream)?;
        // SAFETY: the ranks' memory is held until the launch is queued. It is never reused, and a
        // free waits for the launch from then on.
        unsafe {
            node(self.gpu, mover::boost(), grid, &self.resources.handle, |it| {
                it.with(&ranks).with(generation)
            })?
            .launch(stream.stream)
        }
    }

    pub fn start_transient_mover(&self) -> Result<()> {
        let _current = self.gpu.enter()?;
        let side = self.side()?;
        let ranks = RankResources::list([&*self.resources], []);
        // SAFETY: `self` holds the rank's resources, and `close` waits for the kernel.
        unsafe {
            node(self.gpu, mover::mover(), Grid::new(1, 512), &self.resources.handle, |it| {
                it.with(&ranks).with(&0u32).with(&0u64)
            })?
            .launch(side.stream)
        }
    }

    pub fn has_transient_mover(&self) -> Result<bool> {
        let Some(side) = self.side.get() else { return Ok(false) };
        let _current = self.gpu.enter()?;
        side.stream.is_idle().map(|idle| !idle)
    }

    pub fn with_driver(&self, work: impl FnOnce(&mut dyn Driver) -> Result<()>) -> Result<()> {
        let _current = self.gpu.enter()?;
        let side = self.side()?;
        // SAFETY: each launch of it is given a checked command.
        let add =
            node(self.gpu, unsafe { add_word() }, Grid::new(1, 1), &self.resources.handle, |it| {
                it.with(&[0u64; 2])
            })?;
        work(&mut StreamDriver { stream: side.stream, add })
    }
}
