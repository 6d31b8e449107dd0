//! What the communicators of one device share: a UCP context, and most of their staging memory.
//!
//! Each has its own worker. So none waits for another's lock or connections, and closing one
//! cancels only its own operations.

use super::config::Reach;
use super::context::UcpContext;
use super::datatype::Datatypes;
use super::registrar::Registrar;
use super::{UcxError, gpu_check, sys};
use crate::backend::Device;
use crate::error::Result;
use crate::memory::allocation::Location;
use crate::os::fork::PerProcess;
use crate::settings::Rdma;
use crate::transport::ucx::staging::{SharedStaging, Slab, Staging};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock, Weak};

/// Jobs up to this size all get the same transports from UCX, so one context suits them all.
const SMALL_JOB: u32 = 16;

/// No proxy takes this lock.
static RUNTIMES: PerProcess<Mutex<Vec<Weak<UcxRuntime>>>> = PerProcess::new();

/// Set by a test hook, to hold every runtime that is made from then on.
#[cfg(feature = "test-hooks")]
pub static KEPT_RUNTIMES: PerProcess<Mutex<Option<Vec<Arc<UcxRuntime>>>>> = PerProcess::new();

/// It lives as long as any worker that was made from it.
pub struct UcxRuntime {
    device: Device,
    reach: Reach,
    /// The size of job that the context was tuned for.
    max_ranks: u32,
    staging: SharedStaging,
    pub(super) context: Arc<UcpContext>,
    pub(super) datatypes: Datatypes,
    /// Held while a worker is created, which writes to the context without UCP's own lock.
    pub(super) creating_worker: Mutex<()>,
    /// Whether the cards reach the device's memory, once a communicator has asked for that.
    reaches_gpu: OnceLock<bool>,
}

impl UcxRuntime {
    /// The runtime for one more communicator. The first call loads UCX.
    pub fn get(device: &Device, reach: Reach, ranks: u32) -> Result<Arc<Self>> {
        let mut runtimes = RUNTIMES.lock();
        runtimes.retain(|runtime| runtime.strong_count() > 0);
        let suits =
            |it: &Arc<Self>| it.device.is(device) && it.reach == reach && it.max_ranks >= ranks;
        if let Some(runtime) = runtimes.iter().filter_map(Weak::upgrade).find(suits) {
            return Ok(runtime);
        }
        let max_ranks = ranks.max(SMALL_JOB);
        let gpu = device.gpu_info().map(|gpu| gpu.pci_bus_id);
        let context = UcpContext::new(&reach, max_ranks, gpu.as_deref());
        let context = Arc::new(context.map_err(UcxError::into_error)?);
        let runtime = Arc::new(Self {
            device: device.clone(),
            reach,
            max_ranks,
            staging: SharedStaging::default(),
            datatypes: Datatypes::new(&context),
            context,
            creating_worker: Mutex::new(()),
            reaches_gpu: OnceLock::new(),
        });
        runtimes.push(Arc::downgrade(&runtime));
        #[cfg(feature = "test-hooks")]
        KEPT_RUNTIMES.lock().iter_mut().for_each(|kept| kept.push(runtime.clone()));
        Ok(runtime)
    }

    /// What registers a new communicator's windows, unless all are staged. It may call CUDA.
    pub fn registrar(self: &Arc<Self>, rdma: Rdma) -> Option<Registrar> {
        let check = || {
            let outcome = gpu_check::check(self, &self.device);
            if let Err(error) = &outcome {
                tracing::warn!("GPUDirect RDMA is off, so GPU windows will be staged: {error}");
            }
            outcome.is_ok()
        };
        let takes_gpu_memory = rdma == Rdma::Gpu && *self.reaches_gpu.get_or_init(check);
        (self.context.has_rdma && rdma != Rdma::Off)
            .then(|| Registrar::new(self.context.clone(), &self.device, takes_gpu_memory))
    }

    /// The staging memory of a new communicator. It calls CUDA, so the proxy must not call it.
    pub fn new_staging(self: &Arc<Self>) -> Result<Staging> {
        self.staging.attach(Arc::strong_count(self), |bytes| {
            let memory = self.device.allocate_unpooled(bytes as u64, Location::Host)?;
            let start = memory.address as *mut u8;
            // SAFETY: a slab drops its registration before its memory.
            let registration =
                unsafe { self.context.register(start, bytes, sys::MEMORY_TYPE_HOST) }
                    .map_err(UcxError::into_error)?;
            Ok(Slab::new(memory, Some(registration)))
        })
    }
}
