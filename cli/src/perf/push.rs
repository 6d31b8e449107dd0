//! The raw FIFO's rate, and the time of one push and sync.

use super::bench::{Bench, Job, Row, seconds};
use anyhow::Result;
use outrigger::device::bytemuck::Zeroable;
use outrigger::{Buffer, Fifo, Grid, ProxyTrigger};
use outrigger_cli_kernels::perf::{Run, message, option, push};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Changes if a message is lost, doubled or altered, whatever the order.
fn digest(sum: u64, message: ProxyTrigger) -> u64 {
    sum.wrapping_add((message.fst + 1).wrapping_mul(message.snd | 1) ^ message.snd)
}

/// Only each process's first rank pushes: a FIFO has no peer.
pub struct Push<'a> {
    job: &'a Job<'a>,
    fifo: Fifo,
    times: Buffer<[u64; 2]>,
    received: Arc<AtomicU64>,
    sent: u64,
}

impl<'a> Push<'a> {
    pub fn new(job: &'a Job) -> Result<Self> {
        let (comm, received) = (&job.comms[0], Arc::new(AtomicU64::new(0)));
        let (published, mut sum) = (received.clone(), 0);
        let fifo = comm.fifo(job.args.queue_depth.unwrap_or(1 << 16), move |message| {
            sum = digest(sum, message);
            published.store(sum, Relaxed);
        })?;
        Ok(Self { job, fifo, times: comm.buffer(job.shape().0)?, received, sent: 0 })
    }
}

impl Bench for Push<'_> {
    fn measure(&mut self, bytes: u64) -> Result<Row> {
        let (job, sync) = (self.job, self.job.args.sync);
        let (ctas, threads) = if sync {
            (job.args.ctas.unwrap_or(1), job.args.threads.unwrap_or(1))
        } else {
            job.shape()
        };
        let width = (ctas * threads) as u64;
        let roomy = job.args.queue_depth.is_none_or(|depth| depth >= 1024);
        let (warmup, iters) = job.iterations(
            (if job.on_gpu() && roomy { 1 << 24 } else { 1 << 15 } / width).min(20_000),
        );
        for iterations in [warmup, iters] {
            let run = Run {
                width,
                iterations,
                options: if sync { option::EACH_TIME } else { 0 },
                ..Run::zeroed()
            };
            job.comms[0].launch(push, Grid::new(ctas, threads), (run, &self.fifo, &self.times))?;
        }
        let seconds = seconds(&self.times, ctas)?;
        self.sent = [warmup, iters]
            .iter()
            .flat_map(|iterations| 0..iterations * width)
            .map(message)
            .fold(self.sent, digest);
        let wrong = job.total_wrong((self.received.load(Relaxed) != self.sent).into())?;
        Ok(Row { bytes, ctas, threads, iters, seconds, operations: width, wrong, ..Row::default() })
    }
}
