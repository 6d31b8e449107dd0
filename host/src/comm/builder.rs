//! Making communicators.

use crate::backend::Device;
use crate::bootstrap::{BootstrapConfig, JoinError, UniqueId};
use crate::comm::Communicator;
use crate::error::Result;
use crate::init::distributed::PendingRank;
use crate::init::group::{Creation, Outcome, PendingInit, create_all};
use crate::init::local;
use crate::settings::{Algorithm, Backend, Mover, Overrides, Rdma, ReductionOrder, Transport};
use outrigger_shared::Limit;
use std::net::Ipv4Addr;

/// Settings for new communicators. What is not set here comes from its `OUTRIGGER_*` variable, or
/// else has its default. Every rank of a job must have the same counts and depths.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    pub(crate) overrides: Overrides,
    devices: Vec<usize>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.overrides.$name = Some($name.into());
            self
        }
    )*};
}

impl Communicator {
    /// Settings at their defaults.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// `ranks` ranks in this process, on one device, with the default settings.
    pub fn local(ranks: usize) -> Result<Vec<Self>> {
        Self::builder().local(ranks)
    }
}

impl Builder {
    setters! {
        /// What runs kernels.
        backend: Backend;
        /// The GPU's ordinal.
        device: usize;
        /// The bound on every wait, 30 s by default. A kernel can set another for one call.
        timeout: impl Into<Limit>;
        /// How long a new rank waits for the ranks of other processes; by default, the timeout.
        join_timeout: impl Into<Limit>;
        /// What moves data on this host.
        mover: Mover;
        /// How ranks reach each other.
        transport: Transport;
        /// Which windows use RDMA.
        rdma: Rdma;
        /// How collectives move their data.
        algorithm: Algorithm;
        /// Whether reductions keep the order of the ranks, as they do by default.
        reduction_order: ReductionOrder;
        /// The most blocks that a collective, send or receive takes on this rank: 1 to 32. By default
        /// it is 32, or fewer if ranks that share a GPU would then leave no room for another job's call.
        collective_blocks: usize;
        /// The resident mover's blocks, 1 to 32. Each takes a whole multiprocessor during a launch.
        mover_blocks: usize;
        /// The blocks that join in on large copies while there is room for them. 0 turns that off.
        boost_blocks: usize;
        /// GIN contexts: 4 by default, at most 1,024.
        contexts: usize;
        /// Signals in each context: 256 by default, at most 32,768.
        signals: usize;
        /// Counters in each context: 64 by default, at most 65,536.
        counters: usize;
        /// Port channels to each peer: 4 by default, or as many as fit. There may be 1,024 over all peers.
        channels: usize;
        /// Slots in each GFD queue, a power of two. By default the queues share 16 MiB.
        queue_depth: usize;
        /// Slots in the port channels' FIFO, a power of two: 65,536 by default.
        fifo_depth: usize;
        /// Makes the CPU back end vary the order of threads, and delay and reorder completions as
        /// far as the guarantees allow. A seed repeats its run, for ranks launched in one group.
        seed: u64;
    }

    /// The ordinals of the GPUs between which [`local`](Self::local) divides its ranks, in equal runs. It
    /// takes the place of [`device`](Self::device) there. The CPU back end ignores it.
    ///
    /// ```no_run
    /// let one_for_each = outrigger::Communicator::builder().devices(0..8).local(8)?;
    /// # Ok::<(), outrigger::Error>(())
    /// ```
    pub fn devices(mut self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        self.devices = ordinals.into_iter().collect();
        self
    }

    /// Creates `ranks` ranks in this process, on one device unless it has [`devices`](Self::devices).
    /// Launch them in a [`group`](crate::group()).
    pub fn local(&self, ranks: usize) -> Result<Vec<Communicator>> {
        let of_rank = |rank: usize| {
            let listed = self.devices.get(rank * self.devices.len() / ranks.max(1));
            Overrides {
                device: listed.copied().or(self.overrides.device),
                ..self.overrides.clone()
            }
        };
        let first = of_rank(0);
        let settings = first.resolve(ranks)?;
        let device = Device::open(&settings)?;
        if device.backend() == Backend::Cpu
            || (1..ranks).all(|it| of_rank(it).device == first.device)
        {
            return local::create(&settings, &device, Communicator::new);
        }
        // Ranks on different GPUs must find their routes, as those of different processes do.
        let id = UniqueId::at(Ipv4Addr::LOCALHOST.into())?;
        let init = |rank: u32| {
            let config =
                BootstrapConfig::from_id(&id, rank, settings.ranks).map_err(JoinError::public)?;
            let rank = PendingRank::new(config, &of_rank(rank as usize))?;
            Ok(PendingInit { rank: Creation::Join(Box::new(rank)), outcome: Outcome::default() })
        };
        let inits = (0..settings.ranks).map(init).collect::<Result<Vec<_>>>()?;
        let outcomes: Vec<_> = inits.iter().map(|init| init.outcome.clone()).collect();
        create_all(inits)?;
        outcomes
            .iter()
            .filter_map(|it| it.lock().take())
            .map(|it| it.map(Communicator::new))
            .collect()
    }
}
