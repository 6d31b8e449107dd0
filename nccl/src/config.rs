//! From `ncclConfig_t` and the environment to Outrigger's settings.

use crate::device;
use crate::error::{Failure, Result};
use crate::types::Config;
use outrigger::{Backend, Builder, Communicator, Limit, Mover, Transport};
use std::env;
use std::num::NonZeroUsize;

const MAX_BLOCKS: usize = 32;

/// What a program may choose for a communicator.
#[derive(Clone, Copy)]
pub struct Options {
    pub is_blocking: bool,
    max_blocks: Option<usize>,
}

impl Options {
    pub const DEFAULT: Self = Self { is_blocking: true, max_blocks: None };

    /// What `config` sets. Its other fields tune what only NCCL has.
    ///
    /// # Safety
    /// `config` must be null, or point to as many bytes as it starts by saying.
    pub unsafe fn read(config: *const Config) -> Result<Self> {
        let mut options = Self::DEFAULT;
        if config.is_null() {
            return Ok(options);
        }
        // SAFETY: every release's struct has these three fields.
        let (size, magic, blocking) =
            unsafe { ((*config).size, (*config).magic, (*config).blocking) };
        if magic != Config::MAGIC {
            return Err(Failure::argument("config was not set to NCCL_CONFIG_INITIALIZER"));
        }
        match blocking {
            Config::UNSET => {}
            0 | 1 => options.is_blocking = blocking == 1,
            other => return Err(Failure::argument(format!("config.blocking is {other}"))),
        }
        // SAFETY: the struct is that long.
        match (size >= size_of::<Config>()).then(|| unsafe { (*config).max_ctas }) {
            None | Some(Config::UNSET) => {}
            Some(blocks @ 1..) => options.max_blocks = Some(MAX_BLOCKS.min(blocks as usize)),
            Some(other) => return Err(Failure::argument(format!("config.maxCTAs is {other}"))),
        }
        Ok(options)
    }

    pub fn builder(self, device: usize) -> Builder {
        let backend = if device::is_cpu() { Backend::Cpu } else { Backend::Cuda };
        // The program launches no kernel of its own through Outrigger, so it needs no queues.
        let mut builder =
            Communicator::builder().backend(backend).device(device).contexts(0).channels(0);
        builder = builder.fifo_depth(64);
        if !is_set("OUTRIGGER_TIMEOUT") {
            // NCCL's callers bring a watchdog, and may keep a rank waiting for hours.
            builder = builder.timeout(Limit::NONE);
        }
        if serializing_variable().is_some() {
            // Collectives between mapped peers need no mover, and this kind needs no second kernel.
            builder = builder.mover(Mover::Driver);
        }
        // As in NCCL, the variable overrides the program.
        let blocks = env::var("NCCL_MAX_CTAS").ok().and_then(|text| parse_blocks(&text));
        blocks.or(self.max_blocks).into_iter().fold(builder, Builder::collective_blocks)
    }
}

/// NCCL, too, only logs a value that it cannot use.
fn parse_blocks(text: &str) -> Option<usize> {
    let blocks = text.trim().parse::<NonZeroUsize>().inspect_err(|error| {
        tracing::warn!("NCCL_MAX_CTAS={text:?} is ignored: {error}");
    });
    blocks.ok().map(|blocks| blocks.get().min(MAX_BLOCKS))
}

/// The variable, if any, that keeps a GPU from running two of this process's kernels at once.
fn serializing_variable() -> Option<&'static str> {
    let is_one = |name: &&str| env::var(name).is_ok_and(|value| value.trim() == "1");
    ["CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING"].into_iter().find(is_one)
}

/// Refuses a rank whose collectives would wait for ever for their mover.
pub fn check_mover(comm: &Communicator) -> Result<()> {
    let needs_mover = comm.backend() == Backend::Cuda && comm.transport() == Transport::Ucx;
    serializing_variable().filter(|_| needs_mover).map_or(Ok(()), |variable| {
        Err(Failure::usage(format!(
            "to reach a rank over UCX a GPU must run two kernels at once; unset {variable}"
        )))
    })
}

fn is_set(variable: &str) -> bool {
    env::var(variable).is_ok_and(|value| !value.trim().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_capped_and_nonsense_is_ignored() {
        let parsed = [" 16", "64", "0", "-1", "many"].map(parse_blocks);
        assert_eq!(parsed, [Some(16), Some(32), None, None, None]);
    }
}
