//! A mixture-of-experts exchange, which `outrigger.moe` wraps.

use crate::array::{Array, Memory};
use crate::communicator::Rank;
use crate::dtype::Dtype;
use crate::errors::{exception, invalid};
use crate::launch::{Launch, is_in_group};
use crate::tensor::{Access, Tensor};
use crate::waiting::detached;
use outrigger::device::{F8E4M3, Pod};
use outrigger::{Buffer, Stream, bf16};
use outrigger_moe::{Choice, Combine, Config, Dispatch, Exchange, Fp8, Layout, Route};
use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen, module = "outrigger._native")]
pub struct MoeExchange {
    rank: Py<Rank>,
    exchange: Exchange,
}

/// A call's tensors, by name. One that it does not use is missing, or `None`.
struct Tensors<'a, 'py> {
    rank: &'a Rank,
    named: &'a Bound<'py, PyDict>,
    stream: Option<usize>,
    /// The launch goes at once into PyTorch's current stream, for which its allocator keeps the
    /// memory. Holding the tensors would make a captured graph keep those of every layer.
    is_stream_ordered: bool,
}

impl Tensors<'_, '_> {
    fn bytes(&self, name: &str, dtypes: &[&str]) -> PyResult<Option<(Buffer<u8>, usize)>> {
        let Some(object) = self.named.get_item(name)?.filter(|it| !it.is_none()) else {
            return Ok(None);
        };
        let mut tensor = Tensor::of(self.rank, &object, &format!("`{name}`"), Access::Read)?;
        let dtype = tensor.dtype;
        if !dtypes.contains(&dtype.name) {
            let dtypes = dtypes.join(" or ");
            return Err(invalid(format!("`{name}` must be {dtypes}, not {}", dtype.name)));
        }
        if self.is_stream_ordered {
            tensor.owner = Box::new(());
        }
        Ok(Some((tensor.into_buffer(object.py(), self.rank, self.stream)?, dtype.size())))
    }

    fn cast<T: Pod>(&self, bytes: &Buffer<u8>) -> PyResult<Buffer<T>> {
        bytes.cast().map_err(|error| exception(self.named.py(), &error))
    }

    fn optional<T: Pod>(&self, name: &str, dtype: &str) -> PyResult<Option<Buffer<T>>> {
        self.bytes(name, &[dtype])?.map(|(bytes, _)| self.cast(&bytes)).transpose()
    }

    fn required<T: Pod>(&self, name: &str, dtype: &str) -> PyResult<Buffer<T>> {
        self.optional(name, dtype)?.ok_or_else(|| missing(name))
    }

    fn pair(&self, names: [&str; 2]) -> PyResult<Option<(Buffer<f32>, Buffer<f32>)>> {
        Ok(self.optional(names[0], "float32")?.zip(self.optional(names[1], "float32")?))
    }
}

fn missing(name: &str) -> PyErr {
    invalid(format!("`{name}` is missing"))
}

enum Rows {
    Bf16(Buffer<bf16>),
    Fp8(Buffer<F8E4M3>, Buffer<f32>, (bool, bool)),
}

impl Rows {
    fn dispatch<'a>(
        &'a self,
        tokens: &'a Buffer<bf16>,
        choices: &'a Buffer<impl Choice>,
        route: &'a Route,
    ) -> Dispatch<'a> {
        match self {
            Self::Bf16(rows) => Dispatch::new(tokens, choices, route, rows),
            Self::Fp8(rows, scales, (power_of_two, column_major)) => {
                let rows = Fp8::new(rows, scales).power_of_two(*power_of_two);
                Dispatch::fp8(tokens, choices, route, rows.column_major(*column_major))
            }
        }
    }
}

impl MoeExchange {
    fn tensors<'a, 'py>(
        &'a self,
        named: &'a Bound<'py, PyDict>,
        stream: Option<usize>,
    ) -> Tensors<'a, 'py> {
        let is_stream_ordered = stream.is_some() && !is_in_group();
        Tensors { rank: self.rank.get(), named, stream, is_stream_ordered }
    }

    /// Returns a launch that the host must wait for, since on the CPU no stream orders it.
    fn submit(
        &self,
        py: Python<'_>,
        stream: Option<usize>,
        call: impl FnOnce(&Exchange) -> outrigger::Result<outrigger::Launch> + Send,
    ) -> PyResult<Option<Launch>> {
        let launch = detached(py, || match stream {
            // SAFETY: as with any CUDA library, whoever names a stream vouches for it.
            Some(stream) => call(&self.exchange.on(unsafe { Stream::from_raw(stream as _) })),
            None => call(&self.exchange),
        })?;
        Ok((stream.is_none() && !is_in_group()).then_some(Launch(launch)))
    }
}

#[pymethods]
impl MoeExchange {
    /// `sizes` are those of `Config::new`.
    #[new]
    fn new(
        py: Python<'_>,
        rank: Py<Rank>,
        sizes: (usize, usize, usize, usize),
        ranks_per_host: Option<usize>,
        network_rows: Option<usize>,
        blocks: Option<usize>,
        result_rows: usize,
    ) -> PyResult<Self> {
        let config = Config::new(sizes.0, sizes.1, sizes.2, sizes.3).result_rows(result_rows);
        let config = ranks_per_host.into_iter().fold(config, Config::ranks_per_host);
        let config = network_rows.into_iter().fold(config, Config::network_rows);
        let config = blocks.into_iter().fold(config, Config::blocks);
        let exchange = detached(py, || Exchange::new(&rank.get().comm, config))?;
        Ok(Self { rank, exchange })
    }

    #[getter]
    fn experts(&self) -> (usize, usize) {
        let experts = self.exchange.experts();
        (experts.start, experts.end)
    }

    #[getter]
    fn route_len(&self) -> usize {
        self.exchange.route_len()
    }

    fn results(&self, py: Python<'_>) -> PyResult<Array> {
        let results = self.exchange.results();
        let bytes = results.cast().map_err(|error| exception(py, &error))?;
        let shape = vec![results.len() as i64];
        Ok(self.rank.get().leased(Memory::Buffer(bytes), Dtype::named("bfloat16")?, shape))
    }

    /// `layout` has an alignment and perhaps a capacity. `scaling` says whether scales are powers
    /// of two, and whether they are column-major.
    fn dispatch(
        &self,
        step: &str,
        named: &Bound<'_, PyDict>,
        layout: (usize, Option<usize>),
        scaling: (bool, bool),
        stream: Option<usize>,
    ) -> PyResult<Option<Launch>> {
        let tensors = self.tensors(named, stream);
        let tokens = tensors.required("tokens", "bfloat16")?;
        let route = Route::from(tensors.required("route", "int32")?);
        let rows = match tensors.optional("scales", "float32")? {
            Some(scales) => Rows::Fp8(tensors.required("rows", "uint8")?, scales, scaling),
            None => Rows::Bf16(tensors.required("rows", "bfloat16")?),
        };
        let (narrow, wide);
        let mut dispatch = match tensors.bytes("choices", &["int32", "int64"])? {
            Some((bytes, 4)) => {
                narrow = tensors.cast::<i32>(&bytes)?;
                rows.dispatch(&tokens, &narrow, &route)
            }
            Some((bytes, _)) => {
                wide = tensors.cast::<i64>(&bytes)?;
                rows.dispatch(&tokens, &wide, &route)
            }
            None => return Err(missing("choices")),
        };
        dispatch = dispatch.layout(match layout {
            (_, Some(capacity)) => Layout::Padded { capacity },
            (alignment, None) => Layout::Packed { alignment },
        });
        let weights = tensors.pair(["weights", "row_weights"])?;
        if let Some((weights, row_weights)) = &weights {
            dispatch = dispatch.weights(weights, row_weights);
        }
        let (counts, starts) =
            (tensors.required("counts", "int32")?, tensors.required("starts", "int32")?);
        let load = tensors.optional("load", "int32")?;
        let dispatch = load.iter().fold(dispatch.counts(&counts).starts(&starts), Dispatch::load);
        self.submit(named.py(), stream, |exchange| match step {
            "send" => exchange.send_tokens(&dispatch),
            "receive" => exchange.receive_tokens(&dispatch),
            _ => exchange.dispatch(&dispatch),
        })
    }

    fn combine(
        &self,
        step: &str,
        named: &Bound<'_, PyDict>,
        zero_copy: bool,
        stream: Option<usize>,
    ) -> PyResult<Option<Launch>> {
        let tensors = self.tensors(named, stream);
        let rows = tensors.required("rows", "bfloat16")?;
        let route = Route::from(tensors.required("route", "int32")?);
        let output = tensors.required("out", "bfloat16")?;
        let weights = tensors.optional("weights", "float32")?;
        let row_weights = tensors.optional("row_weights", "float32")?;
        let values = tensors.pair(["row_values", "values"])?;
        let combine = weights.iter().fold(Combine::new(&rows, &route, &output), Combine::weights);
        let combine = row_weights.iter().fold(combine, Combine::row_weights);
        let combine = values.iter().fold(combine, |combine, (from, to)| combine.values(from, to));
        let combine = if zero_copy { combine.zero_copy() } else { combine };
        self.submit(named.py(), stream, |exchange| match step {
            "send" => exchange.send_results(&combine),
            "receive" => exchange.receive_results(&combine),
            _ => exchange.combine(&combine),
        })
    }
}
