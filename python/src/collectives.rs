//! Collectives, sends and receives on tensors.

use crate::communicator::Rank;
use crate::dtype::Dtype;
use crate::errors::invalid;
use crate::launch::{Launch, submit};
use crate::tensor::{Access, Tensor};
use outrigger::{Buffer, ElementType, Reduction};
use pyo3::prelude::*;

/// A call's tensors, which have one type.
pub struct Operands {
    input: Buffer<u8>,
    output: Buffer<u8>,
    dtype: Dtype,
}

impl Operands {
    /// Without an `output`, the `input` stands for it, and is written if `writes` says so.
    pub fn new(
        rank: &Rank,
        input: &Bound<'_, PyAny>,
        output: Option<&Bound<'_, PyAny>>,
        writes: bool,
        stream: Option<usize>,
    ) -> PyResult<Self> {
        let py = input.py();
        let access = if writes { Access::Write } else { Access::Read };
        let Some(output) = output else {
            let tensor = Tensor::of(rank, input, "the tensor", access)?;
            let dtype = tensor.dtype;
            let buffer = tensor.into_buffer(py, rank, stream)?;
            return Ok(Self { input: buffer.clone(), output: buffer, dtype });
        };
        let input = Tensor::of(rank, input, "the input", Access::Read)?;
        let output = Tensor::of(rank, output, "the output", access)?;
        let dtype = input.dtype;
        if output.dtype != dtype {
            let (input, output) = (dtype.name, output.dtype.name);
            return Err(invalid(format!("the input is {input}, and the output is {output}")));
        }
        Ok(Self {
            input: input.into_buffer(py, rank, stream)?,
            output: output.into_buffer(py, rank, stream)?,
            dtype,
        })
    }

    fn element(&self) -> ElementType {
        self.dtype.element.unwrap_or(ElementType::U8)
    }

    fn reduction(&self, name: &str) -> PyResult<Reduction> {
        if self.dtype.element.is_none() {
            return Err(invalid(format!("{} can be moved, but not reduced", self.dtype.name)));
        }
        match name {
            "sum" => Ok(Reduction::Sum),
            "product" | "prod" => Ok(Reduction::Product),
            "min" => Ok(Reduction::Min),
            "max" => Ok(Reduction::Max),
            "average" | "avg" | "mean" => Ok(Reduction::Average),
            _ => Err(invalid(format!("{name:?} is not one of: sum, product, min, max, average"))),
        }
    }

    /// Launches the communicator's method `name`. `other` is its root or its peer.
    pub fn launch(
        self,
        py: Python<'_>,
        rank: &Rank,
        name: &str,
        reduction: Option<&str>,
        other: outrigger::Rank,
        stream: Option<usize>,
    ) -> PyResult<Launch> {
        let reduction = reduction.map_or(Ok(Reduction::Sum), |name| self.reduction(name))?;
        // The buffers are moved in, since their drop may wait for the driver.
        submit(py, &rank.comm.elements_as(self.element()), stream, move |comm| {
            let Self { input, output, .. } = &self;
            match name {
                "all_reduce" => comm.all_reduce(input, output, reduction),
                "all_gather" => comm.all_gather(input, output),
                "reduce_scatter" => comm.reduce_scatter(input, output, reduction),
                "all_to_all" => comm.all_to_all(input, output),
                "broadcast" => comm.broadcast(input, output, other),
                "reduce" => comm.reduce(input, output, reduction, other),
                "gather" => comm.gather(input, output, other),
                "scatter" => comm.scatter(input, output, other),
                "send" => comm.send(input, other),
                "receive" => comm.receive(output, other),
                _ => Err(outrigger::Error::Invalid(format!("there is no collective {name:?}"))),
            }
        })
    }

    /// `counts` has the elements sent to each rank, and those received from each.
    pub fn all_to_all_uneven(
        self,
        py: Python<'_>,
        rank: &Rank,
        mut counts: [Vec<usize>; 2],
        stream: Option<usize>,
    ) -> PyResult<Launch> {
        let scale = self.dtype.size() / self.element().size();
        counts.iter_mut().flatten().for_each(|count| *count = count.saturating_mul(scale));
        submit(py, &rank.comm.elements_as(self.element()), stream, move |comm| {
            comm.all_to_all_uneven(&self.input, &counts[0], &self.output, &counts[1])
        })
    }
}
