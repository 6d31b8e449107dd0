//! What launches of the collectives' kernels have in common: their grid and their arguments.

use crate::backend::{Code, Grid, Hold, Purpose};
use crate::collectives::scratch::{Scratch, Table, TableKey};
use crate::comm::untyped::UntypedBuffer;
use crate::error::{Error, Result};
use crate::inner::CommInner;
use crate::launch::args::{Argument, Passing};
use crate::memory::allocation::{Allocation, Location};
use crate::runtime::accesses::Access;
use crate::settings::{Backend, MAX_COLLECTIVE_BLOCKS};
use crate::window::registration::Registration;
use outrigger_device::{self as device, internal};
use outrigger_kernels::collectives::{CollDesc, Collective, THREADS};
use outrigger_shared::Rank;
use std::ops::Range;
use std::sync::{Arc, Weak};

/// On the CPU, more threads only add switches between fibers.
const CPU_GRID: Grid = Grid::new(2, 64);

/// A collective whose arguments have been checked.
pub(super) struct Request {
    pub what: CollDesc,
    /// The elements that ranks must agree on, and their bytes. In an uneven all-to-all, 0 and a
    /// bound on the bytes of this rank's parts.
    pub count: usize,
    pub bytes: usize,
    /// The input and the output. One that this rank does not use is empty.
    pub buffers: [Bytes; 2],
    /// Their bytes on a rank that uses them.
    pub lengths: [usize; 2],
    /// The windows of the buffers that the program passed, used or not.
    pub windows: [Weak<Registration>; 2],
    /// Empty, or the parts of an uneven all-to-all.
    pub uneven: Bytes,
}

pub(super) fn fit_to_cpu(inner: &CommInner, grid: Grid) -> Grid {
    match inner.resources.settings.backend {
        Backend::Cpu => Grid {
            blocks: grid.blocks.min(CPU_GRID.blocks),
            threads: grid.threads.min(CPU_GRID.threads),
            ..grid
        },
        _ => grid,
    }
}

/// More blocks than shorten the longest block's share would only take room.
fn blocks_for(jobs: usize, most: usize) -> usize {
    jobs.div_ceil(jobs.div_ceil(most))
}

/// A grid for `jobs` lanes or links, all of whose blocks run at once. Unless the user has chosen
/// the blocks, a job takes at most half of the GPU, so that two jobs' collectives fit together.
pub(super) fn resident_grid(
    inner: &CommInner,
    code: Code,
    jobs: usize,
    threads: usize,
    posts: bool,
) -> Result<Grid> {
    let settings = &inner.resources.settings;
    let wanted = jobs.min(settings.collective_blocks.unwrap_or(MAX_COLLECTIVE_BLOCKS) as usize);
    let mut grid = Grid::new(wanted, threads).all_at_once();
    grid.without_mover = !posts;
    if settings.backend == Backend::Cpu {
        return Ok(fit_to_cpu(inner, grid));
    }
    let room = inner.engine.resident_blocks(code, grid)?;
    let room = if settings.collective_blocks.is_some() { room } else { room / 2 };
    Ok(Grid { blocks: blocks_for(jobs, room.clamp(1, wanted)), ..grid })
}

/// [`resident_grid`] for jobs that each copy up to `bytes` at a time, 4 KiB to a warp.
pub(super) fn copying_grid(
    inner: &CommInner,
    code: Code,
    jobs: usize,
    bytes: usize,
    posts: bool,
) -> Result<Grid> {
    let threads = if bytes <= 0x4000 { THREADS / 4 } else { THREADS };
    resident_grid(inner, code, jobs, threads, posts)
}

/// A window of this communicator in GPU memory, and its number, if every rank has created it.
pub(super) fn common_window(
    inner: &CommInner,
    window: &Weak<Registration>,
) -> Option<(u32, Arc<Registration>)> {
    let window = window.upgrade().filter(|window| {
        Arc::ptr_eq(&window.registry, &inner.registry)
            && window.allocation.location == Location::Gpu
    })?;
    Some((window.common_number()?, window))
}

/// Whether every rank's kernels can use `allocation` at its own address.
pub(super) fn is_addressable(inner: &CommInner, allocation: &Allocation) -> bool {
    let placement = &inner.resources.placement;
    placement.is_one_process
        && allocation.location == Location::Gpu
        && (allocation.follows_peer_access || !placement.maps_other_gpus)
}

pub(crate) fn invalid(inner: &CommInner, call: Collective, problem: String) -> Error {
    Error::Invalid(format!("{call} on rank {}: {problem}", inner.resources.handle.rank))
}

pub(crate) fn check_rank(
    inner: &CommInner,
    call: Collective,
    role: &str,
    rank: Rank,
) -> Result<()> {
    match inner.resources.settings.ranks {
        ranks if rank.0 < ranks => Ok(()),
        ranks => {
            Err(invalid(inner, call, format!("the {role} is {rank}, and there are {ranks} ranks")))
        }
    }
}

/// `contents`, where a kernel can read them.
pub(crate) fn table(inner: &CommInner, scratch: &Scratch, contents: Vec<u8>) -> Result<Bytes> {
    scratch
        .table(&inner.device, TableKey::Contents(contents.clone()), || contents)
        .map(Bytes::of_table)
}

/// GPU memory for one call to fill and a later one to read.
pub(super) fn temporary(inner: &Arc<CommInner>, bytes: usize) -> Result<UntypedBuffer> {
    let purpose = Purpose { overwritten: true, ..Purpose::default() };
    let allocation = inner.device.allocate_as(bytes as u64, Location::Gpu, purpose)?;
    Ok(UntypedBuffer::new(inner, allocation, true))
}

/// Memory of any type, or none, for a kernel that takes bytes.
#[derive(Clone, Default)]
pub(crate) struct Bytes {
    pub allocation: Option<Arc<Allocation>>,
    pub span: Range<u64>,
}

impl Bytes {
    pub fn of(inner: &Arc<CommInner>, buffer: &UntypedBuffer) -> Result<Self> {
        buffer.lend_to(inner)?;
        Ok(Self { allocation: Some(buffer.allocation.clone()), span: buffer.span.clone() })
    }

    pub(super) fn of_table(Table { allocation, bytes }: Table) -> Self {
        Self { span: allocation.address..allocation.address + bytes, allocation: Some(allocation) }
    }

    pub fn access(&self, writes: bool) -> Access {
        Access { span: self.span.clone(), writes }
    }
}

impl Argument<device::Memory<u8>> for Bytes {
    fn pass(self, passing: &mut Passing<'_>) -> Result<device::Memory<u8>> {
        let Range { start, end } = self.span;
        passing.in_host_memory |= self
            .allocation
            .as_ref()
            .is_some_and(|allocation| allocation.location == Location::Host);
        passing.holds.extend(self.allocation.map(|allocation| allocation as Hold));
        // SAFETY: the launch holds the allocation that the span is in.
        Ok(unsafe { internal::memory(start, (end - start) as usize) })
    }
}

impl Argument<device::Window<u8>> for &Scratch {
    fn pass(self, _: &mut Passing<'_>) -> Result<device::Window<u8>> {
        let window = &self.library.reservation;
        // SAFETY: a library's launch holds its reservation, and with it every part that is mapped.
        Ok(unsafe {
            internal::window(internal::memory(window.allocation.address, self.bytes), window.handle)
        })
    }
}

/// All of a window, for a kernel that takes bytes.
pub(super) struct WindowArgument(pub Arc<Registration>);

impl Argument<device::Window<u8>> for WindowArgument {
    fn pass(self, passing: &mut Passing<'_>) -> Result<device::Window<u8>> {
        let Allocation { address, bytes, .. } = *self.0.allocation;
        // SAFETY: the launch holds the registration, and with it every part that is mapped.
        let window =
            unsafe { internal::window(internal::memory(address, bytes as usize), self.0.handle) };
        passing.holds.push(self.0.clone());
        passing.windows.push(self.0);
        Ok(window)
    }
}
