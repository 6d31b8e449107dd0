//! The transport between hosts: batched active messages, and RDMA, over UCX. `docs/ucx.md` describes it.
//!
//! A request goes from `transport` through `outbound`, `frame` and `send_queue` to the `carrier`, and
//! at its target through `inbound` and `apply` to the local transport. A large put or get first
//! goes through `rma`, if both its windows are in a `region`. Only `ucp` knows of UCX.

mod apply;
mod auth;
mod carrier;
mod error;
mod frame;
mod inbound;
mod memory;
#[cfg(any(test, fuzzing))]
pub mod mock;
mod outbound;
mod pool;
mod region;
mod rma;
mod send_queue;
mod staging;
#[cfg(test)]
mod tests;
mod transport;
mod ucp;
mod wire;

pub(crate) use region::{Region, RegionTable, RemoteKey};
#[cfg(feature = "test-hooks")]
pub(crate) use ucp::KEPT_RUNTIMES;
#[cfg(fuzzing)]
pub use ucp::fuzz::read_anything;
pub(crate) use ucp::{Reach, Registrar};

use super::Remote;
use crate::backend::Device;
use crate::error::Result;
use crate::os::fd_limit::Reservation;
use crate::queue::layout::Layout;
use crate::settings::Settings;
use auth::Credentials;
use outrigger_shared::Rank;
use staging::Staging;
use std::sync::Arc;
use std::time::Duration;
use transport::UcxTransport;
use ucp::{UcxError, UcxRuntime, Worker};

/// An RDMA connection may take half the timeout, within these bounds. UCX's own limit is 30 s.
const MIN_CONNECT_LIMIT: Duration = Duration::from_secs(5);
const MAX_CONNECT_LIMIT: Duration = Duration::from_secs(20);

/// Every rank's [`UcxListener::address`], in rank order.
pub(crate) type Addresses = Arc<[Vec<u8>]>;

/// UCX's version, and each `transport/device` that a job on several hosts could use.
pub fn ucx_info() -> Result<(String, Vec<String>)> {
    ucp::ucx_info().map_err(UcxError::into_error)
}

/// A UCX worker that has an address, and does not know its peers yet.
pub(crate) struct UcxListener {
    /// Before `staging`, which it uses until it is dropped.
    worker: Worker,
    staging: Staging,
    address: Vec<u8>,
    signal_bytes: u64,
    registrar: Option<Registrar>,
}

impl UcxListener {
    /// Starts a worker for a rank on `device`. The first call loads UCX.
    pub fn open(settings: &Settings, device: &Device, reach: Reach) -> Result<Self> {
        // Two ranks that call each other at once have two sockets for a while.
        let sockets = Reservation::new(2 * u64::from(settings.ranks));
        match sockets.secure(format_args!("connect {} ranks by TCP", settings.ranks)) {
            // An RDMA network needs no sockets.
            Err(error) if reach != Reach::Host => tracing::warn!(%error),
            secured => secured?,
        }
        let runtime = UcxRuntime::get(device, reach, settings.ranks)?;
        let staging = runtime.new_staging()?;
        let registrar = runtime.registrar(settings.rdma);
        let limit = (settings.host_timeout() / 2).clamp(MIN_CONNECT_LIMIT, MAX_CONNECT_LIMIT);
        // SAFETY: the worker and its staging memory stay together, and the worker is dropped first.
        let mut worker =
            unsafe { Worker::new(runtime, sockets, limit) }.map_err(UcxError::into_error)?;
        let address = worker.address().map_err(UcxError::into_error)?;
        Ok(Self {
            worker,
            staging,
            address,
            signal_bytes: Layout::new(settings).signal_bytes,
            registrar,
        })
    }

    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// Joins the job whose key is `key`, without waiting for any connection.
    ///
    /// # Safety
    /// Each rank's address must be what its listener gave: UCX does not check it.
    pub unsafe fn connect(
        self,
        rank: Rank,
        addresses: Addresses,
        key: &[u8; 32],
    ) -> Box<dyn Remote> {
        // SAFETY: the caller vouches for the addresses.
        Box::new(unsafe { self.into_transport(Credentials { key: *key, rank, addresses }) })
    }

    /// # Safety
    /// As for [`Self::connect`].
    unsafe fn into_transport(mut self, credentials: Credentials) -> UcxTransport<Worker> {
        // SAFETY: the caller vouches for the addresses.
        unsafe { self.worker.set_peers(credentials.rank, credentials.addresses.clone()) };
        let mut transport =
            UcxTransport::new(self.worker, self.staging, credentials, self.signal_bytes);
        transport.registrar = self.registrar.map(Arc::new);
        transport
    }
}
