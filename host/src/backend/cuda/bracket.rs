//! The kernels round a launch: start the mover, wait until it is resident, run the user's kernels,
//! drain, and stop it. As one graph, no other thread's blocking call can come between them.

use super::gpu::Gpu;
use super::graph::{Graphs, Node, Plan};
use super::stream::RawStream;
use crate::backend::call::{Call, Code, Grid, Hold, Holds, Parameters, Sibling, mover_blocks};
use crate::backend::engine::sibling_elsewhere;
use crate::error::{Error, Result};
use crate::memory::allocation::Location;
use crate::rank::RankResources;
use outrigger_device::Kernel;
use outrigger_kernels::{bracket, mover};
use outrigger_shared::Limit;
use outrigger_shared::handle::{CommHandle, MAX_RANKS_PER_GPU};
use smallvec::{SmallVec, smallvec};
use std::sync::Arc;
use std::time::Duration;

const MOVER_THREADS: usize = 1024;

pub(super) type MoverBlocks = SmallVec<[u32; 8]>;

/// One of Outrigger's own kernels. `rest` appends the parameters after the communicator.
pub(super) fn node<P>(
    gpu: &Gpu,
    kernel: Kernel<P>,
    grid: Grid,
    comm: &CommHandle,
    rest: impl FnOnce(Parameters) -> Parameters,
) -> Result<Node> {
    Ok(Node {
        function: gpu.function(Code::of(kernel), grid)?.handle,
        grid,
        parameters: rest(Parameters::default().with(comm)),
    })
}

pub(super) fn resident_blocks(
    gpu: &Gpu,
    resources: &RankResources,
    code: Code,
    grid: Grid,
) -> Result<usize> {
    let sharing = resources.placement.sharing;
    let movers = resources.mover_blocks_for(!grid.without_mover) * sharing;
    let free = gpu.multiprocessors.saturating_sub(movers);
    Ok((free * gpu.function(code, grid)?.per_multiprocessor / sharing) as usize)
}

/// Refuses blocks that must run together and cannot. `needs` has each rank's largest such call:
/// its blocks, and how many of them a multiprocessor holds.
fn check_residency(gpu: &Gpu, movers: u32, needs: &[(usize, u32)]) -> Result<()> {
    let needed = needs.iter().map(|&(blocks, each)| blocks as f64 / f64::from(each)).sum::<f64>();
    // Sums of fractions that are exactly whole must not round up.
    let needed = ((needed - 1e-6).ceil() as u64).max(1);
    if needed + u64::from(movers) <= gpu.multiprocessors.into() {
        return Ok(());
    }
    let (ranks, blocks) = (needs.len(), needs.iter().map(|(blocks, _)| blocks).sum::<usize>());
    Err(Error::not_resident(format!(
        "{blocks} blocks of {ranks} rank(s) must run at once and need {needed} multiprocessors, their movers need {movers}, and {} has {}",
        gpu.name, gpu.multiprocessors
    )))
}

/// A user's kernel, and what must come before and after it.
struct Step {
    /// The index of its rank in the bracket.
    rank: usize,
    /// Its index among that rank's calls.
    call: u32,
    node: Node,
    after_siblings: Vec<Sibling>,
    /// The state, the launch number and the index of each earlier call that it waits for.
    after_calls: Vec<(u64, u64, u32)>,
    marked: bool,
}

pub(super) struct Bracket<'a> {
    gpu: &'a Gpu,
    ranks: Vec<&'a RankResources>,
    /// The blocks of each one's resident mover, or 0. A block's registers fill a multiprocessor.
    mover_blocks: MoverBlocks,
    /// Ranks of other communicators, which the movers serve in their idle moments.
    others: Vec<Arc<RankResources>>,
    /// Each rank's in order, one rank after another.
    steps: Vec<Step>,
    /// Whether programmatic dependent launch may start each kernel early. It may not where a rank
    /// has several, because such a kernel completes only once the mover before it has; where a kernel
    /// is not ours, and might start the finish early; or where it can write host memory or another
    /// GPU's, which only its completion makes visible.
    chainable: bool,
    /// No kernel posts, and each can report its rank's end. Then there is no `finish`.
    ends_itself: bool,
}

impl<'a> Bracket<'a> {
    /// Takes the calls' parameters and dependencies. The context must be current.
    pub fn new(gpu: &'a Gpu, works: Vec<(&'a RankResources, &mut [Call])>) -> Result<Self> {
        Error::unless_within(
            "communicators of one GPU in a group",
            works.len() as u64,
            MAX_RANKS_PER_GPU as u64,
        )?;
        let shared = works.len() > 1;
        let mut needs = Vec::with_capacity(works.len());
        let mut this = Self {
            gpu,
            ranks: Vec::with_capacity(works.len()),
            mover_blocks: MoverBlocks::new(),
            others: Vec::new(),
            steps: Vec::with_capacity(works.len()),
            chainable: true,
            ends_itself: true,
        };
        for (resources, calls) in works {
            this.chainable &= matches!(
                calls,
                [Call { external: false, in_host_memory: false, marked: false, .. }]
            ) && resources.mover_blocks > 0
                && !resources.placement.maps_other_gpus;
            let movers = mover_blocks(resources, calls);
            this.mover_blocks.push(movers);
            this.ends_itself &=
                movers == 0 && calls.iter().all(|call| call.has_ending && !call.in_host_memory);
            let mut largest = (0, 1);
            for (index, call) in (0..).zip(calls) {
                let function = gpu.function(call.code, call.grid)?;
                if (shared || call.grid.all_at_once)
                    && call.grid.blocks * largest.1 as usize
                        > largest.0 * function.per_multiprocessor as usize
                {
                    largest = (call.grid.blocks, function.per_multiprocessor);
                }
                let mut after_calls = Vec::new();
                for earlier in &call.after_calls {
                    if let Some((rank, number)) = earlier.rank.upgrade().zip(earlier.started.number)
                    {
                        after_calls.push((rank.handle.state, number, earlier.call));
                        call.holds.push(rank);
                    }
                }
                this.chainable &= after_calls.is_empty() && call.after_siblings.is_empty();
                let parameters = std::mem::take(&mut call.parameters);
                this.steps.push(Step {
                    rank: this.ranks.len(),
                    call: index,
                    node: Node { function: function.handle, grid: call.grid, parameters },
                    after_siblings: std::mem::take(&mut call.after_siblings),
                    after_calls,
                    marked: call.marked,
                });
            }
            needs.push(largest);
            this.ranks.push(resources);
        }
        check_residency(gpu, this.mover_blocks.iter().sum(), &needs)?;
        Ok(this)
    }

    pub fn into_mover_blocks(self) -> MoverBlocks {
        self.mover_blocks
    }

    /// Has the movers of a launch that is not captured also serve the GPU's other communicators
    /// that get work over the network. The launch must hold what this returns.
    pub fn serve_others(&mut self) -> Holds {
        self.others = self.gpu.live_ranks();
        self.others.retain(|other| {
            other.has_remote
                && other.mover_blocks > 0
                && !other.faults.is_over()
                && self.ranks.iter().all(|own| !std::ptr::eq(*own, &**other))
        });
        self.others.iter().map(|other| other.clone() as Hold).collect()
    }

    /// `counted`: it is not captured, so the host will know this launch by its number.
    pub fn plan(&self, counted: bool) -> Result<Plan> {
        let chained = self.chainable && *self.gpu.chains.lock() == Some(true);
        self.lay_out(&self.ranks[0].handle, chained, counted, u64::MAX)
    }

    /// `longest` bounds the movers' lives, in nanoseconds.
    fn lay_out(
        &self,
        comm: &CommHandle,
        chained: bool,
        counted: bool,
        longest: u64,
    ) -> Result<Plan> {
        let mut plan = Plan::new(chained, self.steps.len() + self.ranks.len() + 3);
        if self.ends_itself {
            let mut lasts = vec![None; self.ranks.len()];
            self.add_steps(&mut plan, &mut lasts, counted)?;
            if chained {
                // CUDA launches a line of kernels sooner than as many branches.
                plan.edges.extend((1..plan.nodes.len()).map(|later| (later - 1, later)));
            }
            return Ok(plan);
        }
        let mut lasts = self.add_movers(&mut plan, comm, counted, longest)?;
        if !counted {
            self.mark_replays(&mut plan, &mut lasts, true)?;
        }
        self.add_steps(&mut plan, &mut lasts, counted)?;
        let ranks = RankResources::list(self.ranks.iter().copied(), []);
        let with_movers = self.mover_blocks.iter().rfold(0u32, |bits, &it| bits << 1 | it.min(1));
        // SAFETY: the launch holds the ranks that it lists.
        let finish = unsafe { bracket::finish() };
        let finish = node(self.gpu, finish, Grid::new(self.ranks.len(), 32), comm, |it| {
            it.with(&ranks).with(&u32::from(counted)).with(&with_movers)
        })?;
        let finish = plan.add(finish, lasts.iter().copied().flatten());
        if !counted {
            lasts.fill(Some(finish));
            self.mark_replays(&mut plan, &mut lasts, false)?;
        }
        Ok(plan)
    }

    /// Shows the host the replays of the ranks that use the driver mover, so that a drop aborts them.
    fn mark_replays(
        &self,
        plan: &mut Plan,
        lasts: &mut [Option<usize>],
        are_running: bool,
    ) -> Result<()> {
        for (rank, last) in self.ranks.iter().zip(lasts).filter(|(it, _)| it.mover_blocks == 0) {
            let mark =
                node(self.gpu, bracket::mark_replay(), Grid::new(1, 1), &rank.handle, |it| {
                    it.with(&u32::from(are_running))
                })?;
            *last = Some(plan.add(mark, *last));
        }
        Ok(())
    }

    /// Returns, for each rank, the node that its first kernel follows, if there is any mover.
    fn add_movers(
        &self,
        plan: &mut Plan,
        comm: &CommHandle,
        counted: bool,
        longest: u64,
    ) -> Result<Vec<Option<usize>>> {
        let others = || self.others.iter().map(|other| &**other).filter(|_| counted);
        let mut starts = vec![None; self.ranks.len()];
        for first in 0..self.ranks.len() {
            let blocks = self.mover_blocks[first];
            if blocks == 0 || starts[first].is_some() {
                continue;
            }
            // Ranks with as many mover blocks share one launch of the mover, and one gate.
            let alike =
                || (0..self.ranks.len()).filter(|&index| self.mover_blocks[index] == blocks);
            let ranks = RankResources::list(alike().map(|index| self.ranks[index]), others());
            let grid = Grid::new((ranks.own * blocks) as usize, MOVER_THREADS);
            // SAFETY: the launch holds the ranks that it lists.
            let (mover, gate) = unsafe { (mover::mover(), bracket::gate()) };
            let mover = node(self.gpu, mover, grid, comm, |it| {
                it.with(&ranks).with(&blocks).with(&longest)
            })?;
            let mut start = plan.add(mover, []);
            if !plan.chained {
                let grid = Grid::new(ranks.own as usize, 32);
                start = plan
                    .add(node(self.gpu, gate, grid, comm, |it| it.with(&ranks).with(&blocks))?, []);
            }
            alike().for_each(|index| starts[index] = Some(start));
        }
        if plan.chained && self.ranks.len() > 1 && starts.iter().all(Option::is_none) {
            // A graph with one root is quicker to launch. A gate for no blocks waits for nothing.
            let ranks = RankResources::list([self.ranks[0]], []);
            // SAFETY: the launch holds the rank.
            let gate = unsafe { bracket::gate() };
            let gate =
                node(self.gpu, gate, Grid::new(1, 1), comm, |it| it.with(&ranks).with(&0u32))?;
            starts[0] = Some(plan.add(gate, []));
        }
        // The grid of a rank without a mover could take the place of another rank's.
        let last = starts.iter().copied().max().flatten();
        starts.iter_mut().for_each(|start| *start = start.or(last));
        Ok(starts)
    }

    /// `lasts` has each rank's latest node, before and after.
    fn add_steps(&self, plan: &mut Plan, lasts: &mut [Option<usize>], counted: bool) -> Result<()> {
        let one_thread = Grid::new(1, 1);
        let mut nodes = Vec::with_capacity(self.steps.len());
        for (index, step) in self.steps.iter().enumerate() {
            let comm = &self.ranks[step.rank].handle;
            let last = &mut lasts[step.rank];
            for (state, number, call) in &step.after_calls {
                // SAFETY: the launch holds the other rank's state.
                let kernel = unsafe { bracket::await_call() };
                let wait = node(self.gpu, kernel, one_thread, comm, |it| {
                    it.with(state).with(number).with(call)
                })?;
                *last = Some(plan.add(wait, *last));
            }
            let mut kernel = step.node.clone();
            let is_last = self.steps.get(index + 1).is_none_or(|next| next.rank != step.rank);
            // The host cannot count a captured launch's replays, so nothing reports their ends.
            let reports = self.ends_itself && is_last && counted;
            if reports {
                kernel.parameters.set(1, &bracket::Ending(1));
            }
            *last = Some(*nodes.push_mut(plan.add(kernel, *last)));
            if step.marked && counted && !reports {
                let mark = node(self.gpu, bracket::mark_call(), one_thread, comm, |it| {
                    it.with(&step.call)
                })?;
                *last = Some(plan.add(mark, *last));
            }
        }
        for (step, &later) in self.steps.iter().zip(&nodes) {
            for sibling in &step.after_siblings {
                let rank = self.ranks.iter().position(|rank| rank.id() == sibling.rank);
                let rank = rank.ok_or_else(sibling_elsewhere)?;
                let first = self.steps.partition_point(|step| step.rank < rank);
                plan.edges.push((nodes[first + sibling.call as usize], later));
            }
        }
        Ok(())
    }
}

/// CUDA promises in neither form that a mover and a kernel run at once, so try it, once for each GPU.
pub(super) fn test_overlap(
    gpu: &'static Gpu,
    resources: &RankResources,
    stream: RawStream,
) -> Result<()> {
    let mut chains = gpu.chains.lock();
    if chains.is_some() {
        return Ok(());
    }
    let (_current, found) = (gpu.enter()?, gpu.allocate(4, Location::Gpu)?);
    let comm = CommHandle {
        limit: Limit::time(Duration::from_nanos(bracket::OVERLAP_NANOS)),
        ..resources.handle
    };
    let overlaps = |chained| -> Result<bool> {
        let detect = node(gpu, bracket::detect_overlap(), Grid::new(1, 1), &comm, |it| {
            it.with(&[found.address, 1])
        })?;
        let step = Step {
            rank: 0,
            call: 0,
            node: detect,
            after_siblings: Vec::new(),
            after_calls: Vec::new(),
            marked: false,
        };
        let bracket = Bracket {
            gpu,
            ranks: vec![resources],
            mover_blocks: smallvec![resources.mover_blocks],
            others: Vec::new(),
            steps: vec![step],
            chainable: chained,
            ends_itself: false,
        };
        let (mut graphs, mut answer) = (Graphs::default(), 0u32);
        // SAFETY: the rank's resources and the word outlive the launch, which ends here.
        unsafe {
            graphs.prepare(
                gpu.context,
                bracket.lay_out(&comm, chained, false, bracket::OVERLAP_NANOS)?,
            )?;
            graphs.launch(stream)?;
            stream.synchronize()?;
            gpu.copy_now(&raw mut answer as u64, found.address, 4)?;
        }
        Ok(answer != 0)
    };
    if !overlaps(false)? {
        return Err(Error::unavailable(format!(
            "{} does not run two kernels at once, which the resident mover needs; a profiler, a debugger, CUDA_LAUNCH_BLOCKING or \
             CUDA_DEVICE_MAX_CONNECTIONS=1 can cause that, and the driver mover does not need it",
            gpu.name
        )));
    }
    *chains = Some(gpu.can_chain && overlaps(true).unwrap_or(false));
    tracing::debug!(gpu = gpu.name, chained = *chains, "movers overlap with kernels");
    Ok(())
}
