//! GPU-initiated communication: the host's side.
//!
//! A kernel, written with [`device`], pushes descriptors into queues. Each [`Communicator`] has a
//! proxy thread that checks them and has the data moved. It makes no CUDA call, so no other
//! thread's call can block it, and every wait is bounded: a launch ends, or fails with a
//! [`Report`] of who waited for what.
//!
//! ```
//! use outrigger::{Communicator, Grid};
//! use outrigger_device::{Block, Comm, Fault, Signal, Window, kernel};
//!
//! #[kernel]
//! fn shift(comm: Comm, from: Window<u32>, to: Window<u32>) -> Result<(), Fault> {
//!     let gin = comm.gin(0).by(Block);
//!     gin.put(comm.next(), to.at(0), from.all()).signal(Signal(0)).post()?;
//!     gin.wait_next(Signal(0), 1)
//! }
//!
//! # fn main() -> outrigger::Result<()> {
//! let comms = Communicator::builder().backend(outrigger::Backend::Cpu).local(2)?;
//! let mut received = Vec::new();
//! outrigger::group(|| {
//!     for comm in &comms {
//!         let (from, to) = (comm.window::<u32>(3)?, comm.window::<u32>(3)?);
//!         from.write(0, &[comm.rank().0; 3])?;
//!         comm.launch(shift, Grid::new(1, 64), (&from, &to))?;
//!         received.push(to);
//!     }
//!     Ok(())
//! })?;
//! assert_eq!(received[0].to_vec()?, [1, 1, 1]);
//! # Ok(()) }
//! ```

mod arguments;
mod backend;
mod backoff;
mod bootstrap;
mod buffer;
mod builder;
mod collectives;
mod communicator;
mod creation;
mod descriptors;
mod directory;
mod error;
mod fifo;
mod group;
mod handler;
mod health;
mod helper;
mod job;
mod joining;
mod launch;
mod layout;
mod local_job;
mod member;
mod messages;
mod mock;
mod proxy;
mod recorded;
mod region;
mod registry;
mod report;
mod ring;
mod seat;
mod segment;
mod settings;
mod spans;
mod staged;
mod staging;
mod transport;
mod window;

pub use arguments::{Argument, Arguments};
pub use backend::{Grid, Stream};
pub use bootstrap::UniqueId;
pub use buffer::Buffer;
pub use builder::Builder;
pub use collectives::{Element, Reduction};
pub use communicator::Communicator;
pub use error::{Error, Result};
pub use fifo::Fifo;
pub use group::{group, group_end, group_start, try_group};
pub use half::{bf16, f16};
pub use joining::Joining;
pub use launch::{ExternalKernel, Launch};
pub use outrigger_device as device;
pub use outrigger_shared::{Cause, Fault, Limit, Operation, ProxyTrigger, Rank};
pub use proxy::Stats;
pub use region::Location;
pub use report::{Report, Waiter};
pub use settings::{Backend, Mover, Transport};
pub use window::Window;

/// For Outrigger's command line, tests and fuzz targets, which change together with this crate.
#[doc(hidden)]
pub mod internal {
    pub use crate::communicator::{await_kernels, with_proxy_stopped};
    #[cfg(fuzzing)]
    pub use crate::job::fuzz::decode_anything as fuzz_job;
    pub use crate::joining::launched_ranks;
    pub use crate::launch::shape_of;
    pub use crate::mock::MockGpu;
    pub use crate::settings::parse::{count as parse_count, limit as parse_limit};
    #[cfg(fuzzing)]
    pub use crate::transport::ucx::rig::receive_anything as fuzz_ucx;
    pub use crate::transport::ucx::survey as survey_ucx;
}
