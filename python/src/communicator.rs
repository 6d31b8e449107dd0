//! One rank, which `outrigger.Communicator` wraps.

use crate::array::{Allocations, Array, Lease, Memory};
use crate::collectives::Operands;
use crate::dtype::Dtype;
use crate::errors::{invalid, rank_of};
use crate::launch::{Launch, in_stream, is_in_group, submit};
use crate::settings;
use crate::tensor::{Access, Tensor};
use crate::waiting::{detached, interruptible};
use dlpark::ffi::DLDevice;
use outrigger::{Buffer, CommView, Communicator, Location, UniqueId};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use std::net::IpAddr;
use std::sync::Arc;

#[pyclass(frozen, module = "outrigger._native")]
pub struct Rank {
    /// Every call goes through this, and fails once the rank is closed.
    pub comm: CommView,
    /// Until it is closed.
    open: Mutex<Option<Communicator>>,
    pub device: DLDevice,
    pub allocations: Arc<Allocations>,
    /// Stands for tensors with no elements, which may have no address.
    pub empty: Buffer<u8>,
}

impl Rank {
    fn new(comm: Communicator) -> outrigger::Result<Self> {
        Ok(Self {
            comm: comm.named(UNNAMED)?,
            device: comm.device().map_or(DLDevice::CPU, |it| DLDevice::cuda(it as i32)),
            allocations: Arc::default(),
            empty: comm.buffer(0)?,
            open: Mutex::new(Some(comm)),
        })
    }

    /// The name includes the type, so that ranks which disagree on either fault.
    fn for_window(&self, name: Option<&str>, dtype: Dtype) -> outrigger::Result<CommView> {
        self.comm.named(&format!("{} of {}", name.unwrap_or(UNNAMED), dtype.name))
    }

    /// Lets the memory that Python has dropped be reused, once `stream` has finished with it.
    fn reuse_dropped(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        if !self.allocations.has_dropped() {
            return Ok(());
        }
        if self.device == DLDevice::CPU {
            return detached(py, || self.allocations.release_after(|| Ok(())));
        }
        if is_in_group() { Ok(()) } else { self.synchronize(py, stream) }
    }

    pub fn leased(&self, memory: Memory, dtype: Dtype, shape: Vec<i64>) -> Array {
        Array { lease: self.allocations.lease(memory), dtype, shape, device: self.device }
    }
}

const UNNAMED: &str = "tensor";

impl Drop for Rank {
    fn drop(&mut self) {
        // Closing waits for peers, which may be other threads of this interpreter.
        if let Some(comm) = self.open.get_mut().take() {
            Python::try_attach(|py| py.detach(|| drop(comm)));
        }
    }
}

#[pymethods]
impl Rank {
    #[staticmethod]
    fn local(py: Python<'_>, ranks: usize, settings: &Bound<'_, PyDict>) -> PyResult<Vec<Self>> {
        let builder = settings::builder(settings)?;
        detached(py, || builder.local(ranks)?.into_iter().map(Self::new).collect())
    }

    #[staticmethod]
    fn from_env(py: Python<'_>, settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        let builder = settings::builder(settings)?;
        interruptible(py, move || Self::new(builder.from_env()?))
    }

    #[staticmethod]
    fn join(
        py: Python<'_>,
        id: String,
        rank: i64,
        ranks: usize,
        settings: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let builder = settings::builder(settings)?;
        let rank = rank_of(rank)?;
        interruptible(py, move || Self::new(builder.join(&id.parse()?, rank, ranks)?.wait()?))
    }

    fn shrink(&self, py: Python<'_>, excluded: Vec<i64>) -> PyResult<Self> {
        let comm = self.comm.clone();
        let excluded = excluded.into_iter().map(rank_of).collect::<PyResult<Vec<_>>>()?;
        interruptible(py, move || Self::new(comm.shrink(&excluded)?.wait()?))
    }

    #[getter]
    fn rank(&self) -> u32 {
        self.comm.rank().0
    }

    #[getter]
    fn ranks(&self) -> usize {
        self.comm.ranks()
    }

    #[getter]
    fn device(&self) -> Option<usize> {
        self.comm.device()
    }

    #[getter]
    fn parent_ranks(&self) -> Vec<u32> {
        self.comm.parent_ranks().iter().map(|rank| rank.0).collect()
    }

    fn allocate(
        &self,
        py: Python<'_>,
        shape: Vec<i64>,
        dtype: &str,
        is_window: bool,
        name: Option<&str>,
        stream: Option<usize>,
    ) -> PyResult<Array> {
        let dtype = Dtype::named(dtype)?;
        let times = |bytes: usize, &len: &i64| bytes.checked_mul(len.try_into().ok()?);
        let bytes = shape.iter().try_fold(dtype.size(), times);
        let bytes = bytes.ok_or_else(|| invalid(format!("no array has the shape {shape:?}")))?;
        self.reuse_dropped(py, stream)?;
        let memory = detached(py, || match is_window {
            true => self.for_window(name, dtype)?.window(bytes).map(Memory::Window),
            false => self.comm.buffer(bytes).map(Memory::Buffer),
        })?;
        Ok(self.leased(memory, dtype, shape))
    }

    fn window_from_tensor(
        &self,
        py: Python<'_>,
        tensor: &Bound<'_, PyAny>,
        name: Option<&str>,
        stream: Option<usize>,
    ) -> PyResult<Array> {
        let Tensor { address, bytes, dtype, shape, owner } =
            Tensor::of(self, tensor, "the tensor", Access::Write)?;
        self.reuse_dropped(py, stream)?;
        let window = detached(py, || match self.for_window(name, dtype)? {
            comm if bytes == 0 => comm.window(0),
            // SAFETY: the owner keeps the bytes, to which Python makes no Rust reference.
            comm => unsafe { comm.window_from_owner(Location::Gpu, address as _, bytes, owner) },
        })?;
        Ok(self.leased(Memory::Window(window), dtype, shape))
    }

    /// A kernel's argument.
    fn borrow(
        &self,
        tensor: &Bound<'_, PyAny>,
        name: &str,
        is_strided: bool,
        stream: Option<usize>,
    ) -> PyResult<Array> {
        let py = tensor.py();
        let access = if is_strided { Access::Strided } else { Access::Read };
        let mut tensor = Tensor::of(self, tensor, name, access)?;
        let (dtype, shape) = (tensor.dtype, std::mem::take(&mut tensor.shape));
        let lease = Lease::untracked(tensor.into_buffer(py, self, stream)?);
        Ok(Array { lease, dtype, shape, device: self.device })
    }

    #[allow(clippy::too_many_arguments, reason = "Python passes them quickest one by one")]
    fn collective(
        &self,
        name: &str,
        input: &Bound<'_, PyAny>,
        output: Option<&Bound<'_, PyAny>>,
        writes: bool,
        reduction: Option<&str>,
        other: i64,
        stream: Option<usize>,
    ) -> PyResult<Launch> {
        let operands = Operands::new(self, input, output, writes, stream)?;
        operands.launch(input.py(), self, name, reduction, rank_of(other)?, stream)
    }

    fn all_to_all_uneven(
        &self,
        input: &Bound<'_, PyAny>,
        output: Option<&Bound<'_, PyAny>>,
        counts: [Vec<usize>; 2],
        stream: Option<usize>,
    ) -> PyResult<Launch> {
        Operands::new(self, input, output, true, stream)?.all_to_all_uneven(
            input.py(),
            self,
            counts,
            stream,
        )
    }

    fn barrier(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<Launch> {
        submit(py, &self.comm, stream, Communicator::barrier)
    }

    fn synchronize(&self, py: Python<'_>, stream: Option<usize>) -> PyResult<()> {
        let (comm, allocations) = (self.comm.clone(), self.allocations.clone());
        interruptible(py, move || {
            allocations.release_after(|| in_stream(&comm, stream, Communicator::synchronize))
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.comm.check())
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.comm.abort());
    }

    /// With `drain` it waits for what was posted; otherwise what still runs is aborted.
    fn close(&self, py: Python<'_>, drain: bool) -> PyResult<()> {
        let comm = self.open.lock().take();
        let allocations = self.allocations.clone();
        interruptible(py, move || {
            let drained = comm.filter(|_| drain).map_or(Ok(()), Communicator::shutdown);
            allocations.release_after(|| Ok(())).and(drained)
        })
    }
}

/// The text of a new id, which listens at `address` if there is one.
#[pyfunction]
pub fn unique_id(py: Python<'_>, address: Option<&str>) -> PyResult<String> {
    let parse = |text: &str| {
        text.parse::<IpAddr>().map_err(|_| invalid(format!("{text:?} is not an IP address")))
    };
    let address = address.map(parse).transpose()?;
    detached(py, || address.map_or_else(UniqueId::new, UniqueId::at)).map(|id| id.to_string())
}
