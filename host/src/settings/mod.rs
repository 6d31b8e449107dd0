//! What a communicator can be told, and how that becomes what it does.

mod choices;
pub mod parse;

pub use choices::{Algorithm, Backend, Mover, Rdma, ReductionOrder, Transport};

use crate::error::{Error, Result};
use outrigger_shared::state::MAX_MOVER_BLOCKS;
use outrigger_shared::{Limit, ProxyTrigger};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

const MAX_RANKS: u64 = 1 << 15;
const MAX_SLOTS: u64 = 1 << 24;
pub(crate) const MAX_COLLECTIVE_BLOCKS: u32 = 32;
/// The GFD slots that a rank has by default, over all its queues: 16 MiB.
const SLOT_BUDGET: u32 = 1 << 18;
const MAX_QUEUE_BYTES: u64 = 16 << 30;

/// What code has asked for. A variable fills what it leaves open, and a default the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    pub backend: Option<Backend>,
    pub device: Option<usize>,
    pub timeout: Option<Limit>,
    pub join_timeout: Option<Limit>,
    pub mover: Option<Mover>,
    pub transport: Option<Transport>,
    pub rdma: Option<Rdma>,
    pub algorithm: Option<Algorithm>,
    pub reduction_order: Option<ReductionOrder>,
    pub collective_blocks: Option<usize>,
    pub mover_blocks: Option<usize>,
    pub boost_blocks: Option<usize>,
    pub contexts: Option<usize>,
    pub signals: Option<usize>,
    pub counters: Option<usize>,
    pub channels: Option<usize>,
    pub queue_depth: Option<usize>,
    pub fifo_depth: Option<usize>,
    pub seed: Option<u64>,
    pub counts_start_at: u64,
    /// For tests: a local job acts as if its links had no atomics.
    pub pretends_no_atomics: bool,
    pub pretended_hosts: Option<Arc<[u32]>>,
}

/// What set the limit on waits.
#[derive(Clone, Copy, Debug)]
pub(crate) enum TimeoutOrigin {
    Default,
    Variable,
    Builder,
}

/// Checked settings. What is still optional depends on the device.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub ranks: u32,
    pub backend: Backend,
    pub device: Option<u32>,
    pub timeout: Limit,
    pub timeout_origin: TimeoutOrigin,
    pub join_timeout: Option<Limit>,
    pub mover: Mover,
    pub transport: Transport,
    pub rdma: Rdma,
    pub algorithm: Algorithm,
    pub reduction_order: ReductionOrder,
    pub collective_blocks: Option<u32>,
    pub mover_blocks: Option<u32>,
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub boost_blocks: Option<u32>,
    pub contexts: u32,
    pub signals: u32,
    pub counters: u32,
    pub channels: u32,
    pub queue_depth: u32,
    pub fifo_depth: u32,
    pub seed: Option<u64>,
    pub counts_start_at: u64,
    /// For tests: a local job acts as if its links had no atomics.
    pub pretends_no_atomics: bool,
    /// For tests: the host that the collectives take each rank of a local job to be on.
    pub pretended_hosts: Option<Arc<[u32]>>,
}

/// The value of a variable that is set and not blank.
pub(crate) fn variable<T>(
    name: &'static str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    let text = value.to_string_lossy();
    let parsed = Some(text.trim()).filter(|text| !text.is_empty()).map(parse);
    parsed.transpose().map_err(|problem| Error::Setting { name, problem })
}

fn choice<T: FromStr<Err = Error> + Default>(given: Option<T>, name: &'static str) -> Result<T> {
    let from_variable =
        || variable(name, |text| text.parse().map_err(|error: Error| error.to_string()));
    Ok(given.map_or_else(from_variable, |given| Ok(Some(given)))?.unwrap_or_default())
}

fn within(range: RangeInclusive<u64>) -> impl Fn(u64) -> Result<u64, String> {
    move |value| match range.contains(&value) {
        true => Ok(value),
        false => Err(format!(
            "{value} is out of range; the limits are {} and {}",
            range.start(),
            range.end()
        )),
    }
}

/// A number of slots for a queue.
pub(crate) fn depth(slots: u64) -> Result<u64, String> {
    let slots = within(1..=MAX_SLOTS)(slots)?;
    if slots.is_power_of_two() { Ok(slots) } else { Err(format!("{slots} is not a power of two")) }
}

fn number(
    given: Option<usize>,
    [method, name]: [&'static str; 2],
    check: impl Fn(u64) -> Result<u64, String>,
) -> Result<Option<u32>> {
    let value = match given {
        Some(given) => {
            Some(check(given as u64).map_err(|problem| Error::Setting { name: method, problem })?)
        }
        None => variable(name, |text| check(parse::count(text)?))?,
    };
    Ok(value.map(|value| value as u32))
}

impl Overrides {
    pub fn resolve(&self, ranks: usize) -> Result<Settings> {
        if ranks == 0 {
            return Err(Error::Invalid("a communicator needs at least one rank".into()));
        }
        Error::unless_within("ranks", ranks as u64, MAX_RANKS)?;
        let ranks = ranks as u32;
        let contexts = number(self.contexts, ["contexts", "OUTRIGGER_CONTEXTS"], within(0..=1024))?
            .unwrap_or(4);
        let channels =
            number(self.channels, ["channels", "OUTRIGGER_CHANNELS"], within(0..=u32::MAX.into()))?;
        let channels = channels.unwrap_or((ProxyTrigger::CHANNELS / ranks).min(4));
        let semaphores = u64::from(channels) * u64::from(ranks);
        Error::unless_within(
            "port channels over all peers",
            semaphores,
            ProxyTrigger::CHANNELS.into(),
        )?;
        let queues = (contexts + 1) * ranks;
        let queue_depth =
            number(self.queue_depth, ["queue_depth", "OUTRIGGER_QUEUE_DEPTH"], depth)?;
        let queue_depth =
            queue_depth.unwrap_or(1 << (SLOT_BUDGET / queues).clamp(64, 16384).ilog2());
        Error::unless_within(
            "bytes of GFD queues",
            u64::from(queues) * u64::from(queue_depth) * 64,
            MAX_QUEUE_BYTES,
        )?;
        let timeout = self
            .timeout
            .map_or_else(|| variable("OUTRIGGER_TIMEOUT", parse::limit), |given| Ok(Some(given)))?;
        Ok(Settings {
            ranks,
            backend: choice(self.backend, "OUTRIGGER_BACKEND")?,
            device: number(self.device, ["device", "OUTRIGGER_DEVICE"], within(0..=1023))?,
            timeout: timeout.unwrap_or(Limit::time(Duration::from_secs(30))),
            timeout_origin: match (self.timeout, timeout) {
                (Some(_), _) => TimeoutOrigin::Builder,
                (None, Some(_)) => TimeoutOrigin::Variable,
                (None, None) => TimeoutOrigin::Default,
            },
            join_timeout: self.join_timeout.map_or_else(
                || variable("OUTRIGGER_JOIN_TIMEOUT", parse::limit),
                |given| Ok(Some(given)),
            )?,
            mover: choice(self.mover, "OUTRIGGER_MOVER")?,
            transport: choice(self.transport, "OUTRIGGER_TRANSPORT")?,
            rdma: choice(self.rdma, "OUTRIGGER_RDMA")?,
            algorithm: choice(self.algorithm, "OUTRIGGER_ALGORITHM")?,
            reduction_order: choice(self.reduction_order, "OUTRIGGER_REDUCTION_ORDER")?,
            collective_blocks: number(
                self.collective_blocks,
                ["collective_blocks", "OUTRIGGER_COLLECTIVE_BLOCKS"],
                within(1..=MAX_COLLECTIVE_BLOCKS.into()),
            )?,
            mover_blocks: number(
                self.mover_blocks,
                ["mover_blocks", "OUTRIGGER_MOVER_BLOCKS"],
                within(1..=MAX_MOVER_BLOCKS as u64),
            )?,
            boost_blocks: number(
                self.boost_blocks,
                ["boost_blocks", "OUTRIGGER_BOOST_BLOCKS"],
                within(0..=4096),
            )?,
            contexts,
            signals: number(self.signals, ["signals", "OUTRIGGER_SIGNALS"], within(0..=1 << 15))?
                .unwrap_or(256),
            counters: number(
                self.counters,
                ["counters", "OUTRIGGER_COUNTERS"],
                within(0..=1 << 16),
            )?
            .unwrap_or(64),
            channels,
            queue_depth,
            fifo_depth: number(self.fifo_depth, ["fifo_depth", "OUTRIGGER_FIFO_DEPTH"], depth)?
                .unwrap_or(1 << 16),
            seed: self
                .seed
                .map_or_else(|| variable("OUTRIGGER_SEED", parse::count), |seed| Ok(Some(seed)))?,
            counts_start_at: self.counts_start_at,
            pretends_no_atomics: self.pretends_no_atomics,
            pretended_hosts: self.pretended_hosts.clone(),
        })
    }
}

impl Settings {
    /// How long the host waits for a peer. A limit in spins means nothing here.
    pub fn host_timeout(&self) -> Duration {
        on_host(self.timeout)
    }

    /// How long a new rank waits for the others.
    pub fn join_timeout(&self) -> Duration {
        on_host(self.join_timeout.unwrap_or(self.timeout))
    }
}

fn on_host(limit: Limit) -> Duration {
    let otherwise = if limit == Limit::NONE { Duration::MAX } else { Duration::from_secs(30) };
    limit.as_time().unwrap_or(otherwise)
}
