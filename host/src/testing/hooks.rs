//! Ways into a communicator's internals.

use crate::comm::Communicator;
use crate::comm::builder::Builder;
use crate::error::Result;

impl Builder {
    /// Has a local job's ranks reach each other as GPUs do over a link without atomics.
    #[doc(hidden)]
    pub fn pretend_no_atomics(mut self) -> Self {
        self.overrides.pretends_no_atomics = true;
        self
    }

    /// Starts queue indices and counters at `count`, so that a test can cross their wraps.
    #[doc(hidden)]
    pub fn counts_start_at(mut self, count: u64) -> Self {
        self.overrides.counts_start_at = count;
        self
    }

    /// Has a local job's collectives take rank `r` to be on host `hosts[r]`. What they send between
    /// hosts is posted, so [`Communicator::stats`] counts just what a network would carry.
    #[doc(hidden)]
    pub fn pretend_hosts(mut self, hosts: &[u32]) -> Self {
        self.overrides.pretended_hosts = Some(hosts.into());
        self
    }
}

/// Has UCX's contexts and shared staging memory outlive their communicators, for the next job to
/// use. Making them takes longer than most tests do.
pub fn keep_ucx_runtimes() {
    crate::transport::ucx::KEPT_RUNTIMES.lock().get_or_insert_default();
}

/// Runs `work` while the rank's proxy stands still, as a stalled host's would. The rank must run no kernel.
pub fn with_proxy_stopped<T>(comm: &Communicator, work: impl FnOnce() -> T) -> T {
    let proxy = &comm.inner.resources.proxy;
    let _claim = proxy.claim();
    // Waits for the step that may be under way.
    drop(proxy.lock());
    work()
}

/// Waits for the rank's launches, and not for the handlers of what they pushed.
pub fn await_kernels(comm: &Communicator) -> Result<()> {
    comm.inner.engine.synchronize(None)
}

/// Waits until the peers have confirmed all that the rank has posted.
pub fn await_confirmations(comm: &Communicator) -> Result<()> {
    while !comm.inner.resources.proxy.lock().is_drained() {
        comm.check()?;
        std::thread::yield_now();
    }
    Ok(())
}
