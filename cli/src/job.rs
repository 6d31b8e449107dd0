//! The flags that say which ranks a command runs on.

use anyhow::{Result, ensure};
use outrigger::{Backend, Builder, Communicator, Mover, Transport};
use std::fmt;

/// A flag that is not given leaves the choice to its `OUTRIGGER_*` variable.
#[derive(clap::Args, Clone, Debug)]
#[group(skip)]
#[command(about = None, long_about = None)]
pub struct JobArgs {
    /// What runs the kernels [default: the GPU if there is one]
    #[arg(long, value_name = "auto|cpu|cuda")]
    pub backend: Option<Backend>,
    /// Ranks in this process [default: 2, or one for each process under a launcher]
    #[arg(long, value_name = "N", value_parser = count::<usize>)]
    pub ranks: Option<usize>,
    /// What moves data on this host [default: resident]
    #[arg(long, value_name = "resident|driver")]
    pub mover: Option<Mover>,
    /// How ranks reach each other [default: mapped memory on one host, UCX between hosts]
    #[arg(long, value_name = "auto|ucx")]
    pub transport: Option<Transport>,
}

impl JobArgs {
    /// This process's ranks, in order.
    pub fn join(&self, mut builder: Builder) -> Result<Vec<Communicator>> {
        if let Some(backend) = self.backend {
            builder = builder.backend(backend);
        }
        if let Some(mover) = self.mover {
            builder = builder.mover(mover);
        }
        if let Some(transport) = self.transport {
            builder = builder.transport(transport);
        }
        let Some(launched) = outrigger::internal::launched_ranks()? else {
            return Ok(builder.local(self.ranks.unwrap_or(2))?);
        };
        let asked = self.ranks.unwrap_or(launched);
        ensure!(
            asked == launched,
            "--ranks is {asked}, but the launcher started {launched}; leave --ranks out"
        );
        Ok(vec![builder.from_env()?])
    }
}

/// The format of the descriptors that kernels post.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// 16-byte triggers, through port channels
    Trigger,
    /// 64-byte GFDs, through a GIN context
    Gfd,
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Trigger => "trigger",
            Self::Gfd => "gfd",
        })
    }
}

/// A `value_parser` for counts and sizes such as `4096`, `4k` and `4KiB`.
pub fn count<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let count = outrigger::internal::parse_count(text)?;
    T::try_from(count).map_err(|_| format!("{:?} is too large", text.trim()))
}
