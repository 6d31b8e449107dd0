//! Who learns of a fault, and how.

use super::{Finding, Waiter};
use crate::ring::Mailbox;
use outrigger_shared::{Cause, Fault, Operation, Rank};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock, Weak};

type Listener = Box<dyn Fn(&Finding) + Send + Sync>;

/// A job's first fault, shared by those of its ranks that were made together.
#[derive(Default)]
pub(crate) struct Verdict {
    first: OnceLock<Finding>,
    ranks: Mutex<Vec<Weak<Health>>>,
    /// Tells other processes of a fault that was found here. It must not block.
    pub listener: OnceLock<Listener>,
}

impl Verdict {
    /// Keeps `finding` if it is the first, and ends every wait. Returns whether it was.
    pub fn adopt(&self, finding: Finding) -> bool {
        let first = self.first.set(finding).is_ok();
        if let Some(finding) = self.first.get().filter(|_| first) {
            tracing::error!(fault = %finding.fault, detail = finding.detail, "the communicator has faulted");
            self.ranks().iter().for_each(|health| health.mailbox.set_verdict(finding.fault));
        }
        first
    }

    /// [`Self::adopt`], for a fault that was found in this process.
    pub fn raise(&self, finding: Finding) {
        if self.adopt(finding.clone())
            && let Some(listener) = self.listener.get()
        {
            listener(&finding);
        }
    }

    fn ranks(&self) -> Vec<Arc<Health>> {
        self.ranks.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// One rank's view of its job's verdict.
pub(crate) struct Health {
    pub rank: Rank,
    pub mailbox: Mailbox,
    verdict: Arc<Verdict>,
}

impl Health {
    pub fn new(rank: Rank, mailbox: Mailbox, verdict: Arc<Verdict>) -> Arc<Self> {
        let health = Arc::new(Self { rank, mailbox, verdict });
        health.verdict.ranks.lock().push(Arc::downgrade(&health));
        if let Some(finding) = health.verdict.first.get() {
            health.mailbox.set_verdict(finding.fault);
        }
        health
    }

    /// Whether the rank has faulted or closed. Spreads a fault that its kernel has just raised.
    #[inline]
    pub fn is_over(&self) -> bool {
        if self.mailbox.verdict().is_some() {
            return true;
        }
        self.mailbox
            .raised()
            .map(|(fault, note)| self.raise(Finding::of_note(fault, note)))
            .is_some()
    }

    pub fn raise(&self, finding: Finding) {
        self.verdict.raise(finding);
    }

    /// Raises a fault that involves no operation and no peer.
    pub fn fail(&self, cause: Cause, detail: impl Into<String>) {
        self.raise(Finding::new(cause, Operation::None, self.rank, None, detail));
    }

    /// Makes a captured launch that is replayed later end at once, without faulting the job.
    pub fn close(&self) {
        if !self.is_over() {
            self.mailbox.set_verdict(Fault::new(Cause::Aborted, Operation::None, self.rank, None));
        }
    }

    /// The fault as this rank's kernels saw it: their own, if they raised one before they heard of another.
    pub fn finding(&self) -> Option<Finding> {
        let own = self.is_over().then(|| self.mailbox.raised())?;
        own.map(|(fault, note)| Finding::of_note(fault, note))
            .or_else(|| self.verdict.first.get().cloned())
    }

    pub fn waiters(&self) -> Vec<Waiter> {
        let waiter = |health: &Arc<Health>| {
            let timed_out =
                health.mailbox.raised().filter(|(fault, _)| fault.cause() == Cause::Timeout);
            timed_out
                .or_else(|| health.mailbox.interrupted())
                .map(|(fault, note)| Waiter::new(fault, note))
        };
        self.verdict.ranks().iter().filter_map(waiter).collect()
    }
}
