//! One GPU's primary context, and what its communicators share.

use super::affinity::NearCores;
use super::api::{Current, Handle, LATE, call};
use super::module::{Function, Modules};
use super::pool::Pool;
use super::stream::{Event, OwnedStream, Streams};
use crate::backend::call::{Code, Grid};
use crate::backend::libcuda::{self, GpuInfo};
use crate::error::{Error, Result};
use crate::os::fork::Creator;
use crate::rank::RankResources;
use cust::sys::CUcontext;
use outrigger_shared::handle::MAX_RANKS_PER_GPU;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use std::ptr;
use std::sync::{Arc, Weak};

const DEFAULT_MOVER_BLOCKS: u32 = 4;

/// Opened once, and kept for the life of the process.
pub(crate) struct Gpu {
    pub ordinal: u32,
    pub name: String,
    pub(super) multiprocessors: u32,
    pub(super) context: Handle<CUcontext>,
    /// It can *chain* kernels, starting one before the last has ended (programmatic dependent
    /// launch), and the driver can put that in a graph.
    pub(super) can_chain: bool,
    /// Whether chained kernels really run at the same time here. The first communicator tests that.
    pub(super) chains: Mutex<Option<bool>>,
    /// The stream for copies and fills that must not queue behind a launch.
    pub(super) service: OwnedStream,
    /// The boosts' stream, an event before the latest of them, and its number.
    pub(super) boosts: Mutex<(OwnedStream, Event, u64)>,
    /// Every communicator's ranks on this GPU.
    pub(super) rank_list: Mutex<Vec<Weak<RankResources>>>,
    /// Read-locked while a launch is submitted, and write-locked while memory is freed.
    pub(super) launching: RwLock<()>,
    pub(super) pool: Pool,
    modules: Modules,
    pub(super) near: NearCores,
    pub(super) streams: Streams,
}

/// In the order in which they were opened.
static OPENED: RwLock<Vec<&'static Gpu>> = RwLock::new(Vec::new());

/// The GPU of the thread's current context. It asks whether there is one first, because
/// compute-sanitizer reports every call that fails.
fn current_ordinal() -> Option<u32> {
    let (mut context, mut ordinal) = (ptr::null_mut(), 0);
    // SAFETY: each call writes one value.
    unsafe {
        call!(cuCtxGetCurrent(&raw mut context)).ok().filter(|()| !context.is_null())?;
        call!(cuCtxGetDevice(&raw mut ordinal)).ok()?;
    }
    Some(ordinal as u32)
}

impl Gpu {
    /// Without an ordinal, the GPU of the thread's current context, or else the first.
    pub fn open(ordinal: Option<u32>) -> Result<&'static Self> {
        // Apart from `OPENED`, which every drop reads, because making a context is slow.
        static OPENING: Mutex<()> = Mutex::new(());
        static FIRST_USER: std::sync::OnceLock<Creator> = std::sync::OnceLock::new();
        let count = libcuda::gpu_count()?;
        if FIRST_USER.get_or_init(Creator::this_process).is_ancestor() {
            return Err(Error::unavailable(
                "CUDA does not work in a child that was forked after its parent used it".into(),
            ));
        }
        let ordinal = ordinal.or_else(current_ordinal).unwrap_or(0);
        if count == 0 {
            return Err(Error::unavailable("no GPU: the CUDA driver lists none".into()));
        } else if ordinal >= count {
            return Err(Error::unavailable(format!(
                "there is no GPU {ordinal}: this process sees {count}"
            )));
        }
        let _opening = OPENING.lock();
        if let Some(gpu) = Self::opened().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::new(ordinal)?));
        OPENED.write().push(gpu);
        Ok(gpu)
    }

    /// The GPUs that this process has opened so far.
    pub(super) fn opened() -> impl Iterator<Item = &'static Self> + Clone {
        SmallVec::<[_; 8]>::from_slice(&OPENED.read()).into_iter()
    }

    fn new(ordinal: u32) -> Result<Self> {
        let info = GpuInfo::of(ordinal)?;
        let (name, (major, _)) = (info.name.clone(), info.capability);
        if !info.is_usable() {
            return Err(Error::unavailable(format!(
                "{name} has compute capability {major}.x, and Outrigger needs 8.0 or later"
            )));
        }
        let mut context = Handle(ptr::null_mut());
        // SAFETY: the call writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&raw mut context.0, libcuda::device(ordinal)?)) }?;
        let can_chain = major >= 9 && LATE.add_edges.is_some();
        Ok(Self {
            ordinal,
            name,
            multiprocessors: info.multiprocessors,
            context,
            can_chain,
            chains: Mutex::default(),
            streams: Streams::default(),
            service: OwnedStream::new(context, true)?,
            boosts: Mutex::new((OwnedStream::new(context, true)?, Event::new(context)?, 0)),
            rank_list: Mutex::default(),
            launching: RwLock::default(),
            pool: Pool::default(),
            modules: Modules::new(can_chain),
            near: NearCores::of(&info.pci_bus_id),
        })
    }

    pub(super) fn enter(&self) -> Result<Current> {
        Current::new(self.context)
    }

    pub(super) fn function(&self, code: Code, grid: Grid) -> Result<Function> {
        self.modules.function(self.context, code, grid)
    }

    pub(super) fn live_ranks(&self) -> Vec<Arc<RankResources>> {
        let mut rank_list = self.rank_list.lock();
        rank_list.retain(|resources| resources.strong_count() > 0);
        rank_list.iter().filter_map(Weak::upgrade).collect()
    }

    /// Fails once a kernel has trapped. The context must be current.
    pub(super) fn check_alive(&self) -> Result<()> {
        self.service.stream.is_idle().map(drop)
    }

    pub fn move_thread_near(&self) {
        std::mem::forget(self.near.move_here());
    }

    pub fn mover_blocks(&self, asked: Option<u32>, sharing: u32) -> Result<u32> {
        Error::unless_within(
            "ranks of one process on one GPU",
            sharing.into(),
            MAX_RANKS_PER_GPU as u64,
        )?;
        Ok(asked.unwrap_or((self.multiprocessors / 3 / sharing).clamp(1, DEFAULT_MOVER_BLOCKS)))
    }
}
