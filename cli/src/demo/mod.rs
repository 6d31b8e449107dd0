//! `outrigger demo`.

use crate::job::{JobArgs, Queue};
use anyhow::Result;
use outrigger::Communicator;

/// Create the ranks, and say where they run
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobArgs,
    /// The queue that the kernels post to
    #[arg(long, default_value_t = Queue::Gfd, ignore_case = true)]
    queue: Queue,
}

pub fn run(args: &Args) -> Result<()> {
    let comms = args.job.join(Communicator::builder())?;
    say!("{} ranks on {}, {} queue", comms[0].ranks(), comms[0].device_name(), args.queue)
}
