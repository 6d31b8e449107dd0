//! The clock for heartbeats.

use std::time::{Duration, Instant};

/// How many ticks without a word make a rank lost.
///
/// Silence is counted in ticks that the listener was awake for, not in time, so a job that is
/// suspended and resumed as a whole loses nobody.
pub(super) const SILENT_TICKS: u32 = 8;

pub(super) struct Ticker {
    interval: Duration,
    last: Instant,
}

impl Ticker {
    /// A ticker by which a silent rank is lost after at most `silence`.
    pub fn new(silence: Duration) -> Self {
        Self { interval: silence / SILENT_TICKS, last: Instant::now() }
    }

    pub fn until_next(&self) -> Duration {
        self.interval.saturating_sub(self.last.elapsed())
    }

    /// Whether a tick is due; it then counts as taken.
    pub fn tick(&mut self) -> bool {
        let due = self.until_next().is_zero();
        if due {
            self.last = Instant::now();
        }
        due
    }
}
