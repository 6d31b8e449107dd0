//! One rank's end of an exchange.

use super::explain::explain;
use super::tensors::{check_aligned, invalid};
use super::{Combine, Config, Dispatch, Route};
use crate::kernels::geometry::Geometry;
use crate::kernels::{RECEIVE, SEND, THREADS, combine, dispatch, route, zero_copy};
use outrigger::device::Kernel;
use outrigger::{Backend, Buffer, CommView, Communicator, Grid, Launch, Rank, Result};
use outrigger::{Mover, Stream, Transport, Window, bf16};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

const LIBRARY: &str = "moe-exchange";
/// Half of what an H100 holds, so that a kernel which waits leaves room for others.
const DEFAULT_BLOCKS: usize = 128;
/// On the CPU, more threads would only take turns.
const CPU_BLOCKS: usize = 2;
const CPU_THREADS: usize = 64;

/// One rank's end of an exchange. Its calls only launch kernels, so they can be captured in a graph.
///
/// Every rank makes the same calls in the same order, also when it has no tokens. A send must be
/// received before the exchange's next call; to overlap two batches, make two exchanges.
///
/// It does not borrow its communicator, and its calls fail once that has been dropped. A clone is
/// the same exchange.
#[derive(Clone)]
pub struct Exchange {
    pub(super) comm: CommView,
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub config: Config,
    pub geometry: Geometry,
    pub window: Window<u8>,
    pub results: Buffer<bf16>,
    /// Whether any peer takes the proxy.
    pub has_network: bool,
    pub dispatch_grid: Grid,
    pub combine_grid: Grid,
    pub zero_copy_grid: Grid,
    /// They stand for the tensors that a call leaves out.
    pub no_floats: Buffer<f32>,
    pub no_words: Buffer<u32>,
}

impl Exchange {
    /// Allocates the exchange's window. It waits for no rank, but all must create their exchanges
    /// in the same order.
    pub fn new(comm: &Communicator, config: Config) -> Result<Self> {
        let ranks = comm.ranks();
        config.check(ranks)?;
        let comm = comm.library(LIBRARY)?;
        comm.explain_faults(explain);
        let has_network = comm.transport() == Transport::Ucx
            || config.ranks_per_host.is_some_and(|per_host| per_host < ranks);
        let (geometry, results) = config.geometry(comm.rank().index(), ranks, has_network);
        let (dispatch, combine) = match has_network {
            true => (dispatch::dispatch_network(), combine::combine_network()),
            false => (dispatch::dispatch_mapped(), combine::combine_mapped()),
        };
        let shared_bytes = dispatch::shared_bytes(geometry, ranks);
        let window = comm.window(results.end)?;
        let shared = Shared {
            dispatch_grid: grid(&comm, dispatch, config, has_network, shared_bytes)?,
            combine_grid: grid(&comm, combine, config, has_network, 0)?,
            zero_copy_grid: grid(&comm, zero_copy::combine_zero_copy(), config, false, 0)?,
            results: window.slice(results)?.cast()?,
            window,
            no_floats: comm.buffer(0)?,
            no_words: comm.buffer(0)?,
            config,
            geometry,
            has_network,
        };
        Ok(Self { comm, shared: Arc::new(shared) })
    }

    /// The same exchange, with its calls in `stream`. See [`Communicator::on`].
    #[must_use]
    pub fn on(&self, stream: Stream) -> Self {
        Self { comm: self.comm.on(stream), shared: self.shared.clone() }
    }

    /// This rank's experts.
    pub fn experts(&self) -> Range<usize> {
        self.experts_of(self.comm.rank())
    }

    /// A rank's experts. Where they do not divide evenly, the first ranks have one more.
    pub fn experts_of(&self, rank: Rank) -> Range<usize> {
        self.shared.config.experts_of(rank.index(), self.comm.ranks())
    }

    /// The bytes of GPU memory that it holds.
    pub fn bytes(&self) -> usize {
        self.shared.window.len()
    }

    /// [`Config::result_rows`] rows that mapped peers can read, for [`Combine::zero_copy`]. They
    /// are yours to write, also as a dispatch's rows.
    pub fn results(&self) -> &Buffer<bf16> {
        &self.shared.results
    }

    /// Allocates a route.
    pub fn route(&self) -> Result<Route> {
        self.comm.buffer(self.route_len()).map(Route)
    }

    /// The words in a route.
    pub fn route_len(&self) -> usize {
        route::words(self.shared.geometry, self.comm.ranks())
    }

    /// Sends and receives the tokens, in one kernel.
    pub fn dispatch(&self, dispatch: &Dispatch<'_>) -> Result<Launch> {
        dispatch.launch(self, SEND | RECEIVE)
    }

    /// The first half of [`Self::dispatch`]. After it the tokens, choices and weights may change.
    ///
    /// It waits for no other rank, unless the exchange's last call was a dispatch too.
    pub fn send_tokens(&self, dispatch: &Dispatch<'_>) -> Result<Launch> {
        dispatch.launch(self, SEND)
    }

    /// The second half, with the same `dispatch`. It waits for every rank's first half.
    pub fn receive_tokens(&self, dispatch: &Dispatch<'_>) -> Result<Launch> {
        dispatch.launch(self, RECEIVE)
    }

    /// Sends and receives the results, in one kernel.
    pub fn combine(&self, combine: &Combine<'_>) -> Result<Launch> {
        combine.launch(self, SEND | RECEIVE)
    }

    /// The first half of [`Self::combine`]. After it the rows may change.
    ///
    /// It waits for no other rank, unless the exchange's last call was a combine too, or the ranks
    /// of [a host](Config::ranks_per_host) sum their rows together.
    pub fn send_results(&self, combine: &Combine<'_>) -> Result<Launch> {
        combine.launch(self, SEND)
    }

    /// The second half, with the same `combine`. It waits for every rank's first half.
    pub fn receive_results(&self, combine: &Combine<'_>) -> Result<Launch> {
        combine.launch(self, RECEIVE)
    }

    pub(super) fn words_of<'a>(&self, Route(words): &'a Route) -> Result<&'a Buffer<u32>> {
        let (has, needs) = (words.len(), self.route_len());
        if has != needs {
            return invalid(format!("`route` has {has} words, and this exchange's have {needs}"));
        }
        check_aligned("route", words).map(|()| words)
    }

    /// Fails unless the exchange has room for the `tokens` that the tensor `name` has.
    pub(super) fn check_tokens(&self, name: &str, tokens: usize) -> Result<()> {
        let most = self.shared.config.tokens;
        if tokens > most {
            return invalid(format!("`{name}` has {tokens} tokens, and the exchange takes {most}"));
        }
        Ok(())
    }
}

fn grid<P>(
    comm: &Communicator,
    kernel: Kernel<P>,
    config: Config,
    has_network: bool,
    shared_bytes: usize,
) -> Result<Grid> {
    let of = |blocks, threads| Grid::new(blocks, threads).shared_bytes(shared_bytes).all_at_once();
    let launched = |grid: Grid| if has_network { grid } else { grid.without_mover() };
    let most = config.blocks.unwrap_or(DEFAULT_BLOCKS);
    if comm.backend() != Backend::Cuda {
        return Ok(launched(of(most.min(CPU_BLOCKS), CPU_THREADS)));
    }
    let fitting = match config.blocks {
        Some(_) => comm.resident_blocks(kernel, launched(of(1, THREADS)))?,
        // One to a multiprocessor, beside the movers. So ranks that wait leave whole ones for a
        // rank that is behind, whose kernel may need another split of shared memory and cache.
        None => {
            // The driver mover's copies are such kernels too.
            let spare = usize::from(comm.mover() == Mover::Driver);
            (comm.resident_blocks(kernel, of(1, THREADS))? / 2).saturating_sub(spare)
        }
    };
    Ok(launched(of(fitting.clamp(1, most), THREADS)))
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("comm", &*self.comm)
            .field("config", &self.shared.config)
            .finish()
    }
}
