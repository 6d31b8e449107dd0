//! GPU-initiated communication: the host's side.
//!
//! A kernel, written with [`device`], pushes descriptors into queues. Each [`Communicator`] has a
//! proxy, on a host thread, that checks them and has the data moved. It makes no CUDA call, so no other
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

mod backend;
mod bootstrap;
mod collectives;
mod comm;
mod control;
mod error;
mod fault;
mod host_fifo;
mod init;
mod inner;
mod launch;
mod memory;
mod os;
mod proxy;
mod queue;
mod rank;
mod recorder;
mod runtime;
mod settings;
mod status;
#[cfg(any(test, feature = "test-hooks"))]
#[cfg_attr(not(feature = "test-hooks"), allow(dead_code, reason = "unit tests use a part"))]
mod testing;
mod transport;
mod window;

pub use backend::{Grid, Stream};
pub use bootstrap::UniqueId;
pub use collectives::{Element, ElementType, Reduction};
pub use comm::Communicator;
pub use comm::buffer::Buffer;
pub use comm::builder::Builder;
pub use comm::fifo::Fifo;
pub use comm::gin::{HostGin, HostPost};
pub use comm::join::Joining;
pub use comm::view::CommView;
pub use comm::window::Window;
pub use error::{Error, ErrorKind, Result};
pub use fault::report::{Report, Waiter};
pub use half::{bf16, f16};
pub use launch::args::{Argument, Arguments};
pub use launch::group::{group, group_end, group_start, try_group};
pub use launch::{ExternalKernel, Launch};
pub use memory::allocation::Location;
pub use outrigger_device as device;
pub use outrigger_shared::{Cause, Fault, Limit, Operation, ProxyTrigger, Rank};
pub use proxy::Stats;
pub use settings::{Algorithm, Backend, Mover, Rdma, ReductionOrder, Transport};

/// For Outrigger's command line, Python package, tests and fuzz targets, which change together with this crate.
#[doc(hidden)]
pub mod internal {
    pub use crate::backend::libcuda;
    #[cfg(fuzzing)]
    pub use crate::backend::ptx::read_anything as fuzz_ptx;
    pub use crate::comm::{join::launched_ranks, routes::route_to};
    #[cfg(fuzzing)]
    pub use crate::control::fuzz::decode_anything as fuzz_job;
    pub use crate::launch::foreign::{ForeignKernel, Parameter};
    pub use crate::launch::shape_of;
    pub use crate::os::interrupt::set_interrupt_check;
    pub use crate::os::{launcher::REPORT_VARIABLE, limits::limits_behind};
    pub use crate::recorder::position::Reply;
    pub use crate::settings::parse::{count as parse_count, limit as parse_limit};
    pub use crate::status::{JobStatus, status_of};
    #[cfg(feature = "test-hooks")]
    pub use crate::testing::{hooks::*, mock::MockGpu};
    pub use crate::transport::ucx::ucx_info;
    #[cfg(fuzzing)]
    pub use crate::transport::ucx::{
        mock::receive_anything as fuzz_ucx, read_anything as fuzz_ucx_text,
    };
}
