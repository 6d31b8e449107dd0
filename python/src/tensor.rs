//! Other libraries' tensors, taken by DLPack with no copy.

use crate::array::Array;
use crate::communicator::Rank;
use crate::dtype::Dtype;
use crate::errors::{exception, invalid};
use crate::launch::in_stream;
use dlpark::DlpackFlags;
use dlpark::ffi::{DLDevice, DLDeviceType};
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, StreamArg, from_dlpack};
use outrigger::{Buffer, Location};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use std::ffi::c_void;

/// What a call does with a tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Reads its elements, which must be contiguous.
    Read,
    /// Writes them too.
    Write,
    /// Passes its address to a kernel, which knows its strides.
    Strided,
}

/// A tensor on a communicator's device. It keeps the memory alive.
pub struct Tensor {
    pub address: usize,
    /// From the first element to the end of the last.
    pub bytes: usize,
    pub dtype: Dtype,
    pub shape: Vec<i64>,
    pub owner: Box<dyn Send>,
}

/// The call goes in the stream that the tensor is made in, or the caller orders the two.
struct Unsynchronized;

// SAFETY: see above.
unsafe impl DlpackStream for Unsynchronized {
    fn as_python_arg(&self, _: Python<'_>, device: DLDevice) -> PyResult<StreamArg> {
        let is_gpu = device.device_type == DLDeviceType::CUDA;
        Ok(if is_gpu { stream::no_sync() } else { stream::none() })
    }

    unsafe fn wait_for_producer(&self, _: DLDevice, _: *mut c_void) -> PyResult<bool> {
        Ok(true)
    }
}

fn describe(device: DLDevice) -> String {
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => "the CPU".into(),
        DLDeviceType::CUDA => format!("cuda:{}", device.device_id),
        DLDeviceType(other) => format!("a device of DLPack's type {other}"),
    }
}

/// How many elements lie from a tensor's first to its last, and whether they are all its own, in order.
fn extent(shape: &[i64], strides: &[i64]) -> Option<(usize, bool)> {
    if shape.contains(&0) {
        return Some((0, true));
    }
    let mut axes = shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1);
    axes.try_fold((1usize, true), |(span, is_contiguous), (&len, &stride)| {
        let stride = usize::try_from(stride).ok()?;
        let span_with_axis = stride.checked_mul(len as usize - 1)?.checked_add(span)?;
        Some((span_with_axis, is_contiguous && stride == span))
    })
}

impl Tensor {
    /// Takes `object`, which errors call `name`, for a call of `rank`.
    pub fn of(
        rank: &Rank,
        object: &Bound<'_, PyAny>,
        name: &str,
        access: Access,
    ) -> PyResult<Self> {
        let (tensor, device) = match object.cast::<Array>() {
            Ok(array) => (array.get().as_tensor(), array.get().device),
            Err(_) => Self::import(object, name, access)?,
        };
        let is_pinned = device.device_type == DLDeviceType::CUDAHOST;
        if rank.device != if is_pinned { DLDevice::CPU } else { device } {
            let (theirs, ours) = (describe(device), describe(rank.device));
            return Err(invalid(format!("{name} is on {theirs}, and the communicator on {ours}")));
        }
        Ok(tensor)
    }

    fn import(object: &Bound<'_, PyAny>, name: &str, access: Access) -> PyResult<(Self, DLDevice)> {
        if !object.hasattr(pyo3::intern!(object.py(), "__dlpack__"))? {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "{name} must be a tensor with DLPack, as PyTorch's, CuPy's and NumPy's are, not {kind}"
            )));
        }
        let imported = from_dlpack(object.as_borrowed(), Some(&Unsynchronized), None)?;
        let malformed = |error| invalid(format!("{name} is malformed: {error}"));
        let view = imported.validate().map_err(malformed)?;
        let dtype = Dtype::of(view.dtype())
            .ok_or_else(|| invalid(format!("{name} has the unknown type {:?}", view.dtype())))?;
        let (shape, strides) = (view.shape(), view.strides_or_compact().map_err(malformed)?);
        let (elements, _) = extent(shape, &strides)
            .filter(|&(_, is_contiguous)| is_contiguous || access == Access::Strided)
            .ok_or_else(|| {
                invalid(format!(
                    "{name} is not contiguous: its shape is {shape:?} and its strides are {strides:?}"
                ))
            })?;
        if access == Access::Write && imported.flags().contains(DlpackFlags::READ_ONLY) {
            return Err(invalid(format!("{name} is read-only")));
        }
        let address = view.data_ptr() as usize + view.byte_offset() as usize;
        let bytes = elements.saturating_mul(dtype.size());
        let (shape, device) = (shape.to_vec(), view.device());
        let owner = Box::new(imported.into_deleter());
        Ok((Self { address, bytes, dtype, shape, owner }, device))
    }

    /// Its bytes. If they are in one of `rank`'s windows, collectives will know. Memory that is
    /// allocated during a capture is known only through the captured `stream`.
    pub fn into_buffer(
        self,
        py: Python<'_>,
        rank: &Rank,
        stream: Option<usize>,
    ) -> PyResult<Buffer<u8>> {
        let buffer = match rank.allocations.find(self.address, self.bytes) {
            Some(buffer) => buffer,
            None if self.bytes == 0 => rank.empty.slice(..),
            // SAFETY: the owner keeps the bytes, to which Python makes no Rust reference.
            None => in_stream(&rank.comm, stream, |comm| unsafe {
                comm.buffer_from_owner(Location::Gpu, self.address as _, self.bytes, self.owner)
            }),
        };
        buffer.map_err(|error| exception(py, &error))
    }
}
