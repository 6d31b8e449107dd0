//! How far a long run has come, on standard error.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// A terminal gets one line that is redrawn, and a log a line now and then. A short run gets none.
pub struct Progress {
    expected: Option<u64>,
    start: Instant,
    due: Duration,
    on_screen: bool,
}

impl Progress {
    pub fn start(expected: Option<u64>) -> Self {
        let due = Duration::from_millis(if io::stderr().is_terminal() { 500 } else { 2000 });
        Self { expected, start: Instant::now(), due, on_screen: false }
    }

    pub fn update(&mut self, done: u64) {
        let elapsed = self.start.elapsed();
        if elapsed < self.due {
            return;
        }
        let share = match self.expected.filter(|&all| all > 0 && all >= done) {
            Some(all) => format!(" of {} ({:.0}%)", size(all), 100.0 * done as f64 / all as f64),
            None => String::new(),
        };
        let line = format!("{}{share}, {}", size(done), rate(done, elapsed));
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r{line}\x1b[K");
            self.on_screen = true;
            self.due = elapsed + Duration::from_millis(100);
        } else {
            note!("{line}");
            self.due =
                elapsed + (elapsed / 4).clamp(Duration::from_secs(2), Duration::from_secs(60));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_screen {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(2, 4);
    let unit = ["MiB", "GiB", "TiB"][power as usize - 2];
    format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64)
}

pub fn rate(bytes: u64, time: Duration) -> String {
    let per_second = bytes as f64 / time.as_secs_f64().max(1e-9);
    match per_second >= 1e9 {
        true => format!("{:.2} GB/s", per_second / 1e9),
        false => format!("{:.2} MB/s", per_second / 1e6),
    }
}
