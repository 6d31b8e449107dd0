//! Times the real NCCL's collectives beside Outrigger's.
//!
//! Each library and number of ranks has a process of its own, one after another, so that neither
//! library's threads and memory are in the other's way, and so that a hang ends.

mod nccl;
mod ours;
mod plot;
mod sweep;
mod table;

pub use sweep::Sweep;

use anyhow::{Context, Result, ensure};
use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use sweep::{Point, Range};

/// What lets NCCL's ranks share a GPU. The user's own values stay.
const NCCL_SETTINGS: [(&str, &str); 5] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_CGA_CLUSTER_SIZE", "0"),
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
];

/// NCCL's collectives and Outrigger's, with all ranks in one process
///
/// The elements are f32, and a size is the larger buffer's. A time is the host's, for calls back to
/// back: the median of three batches. Both may use 128 blocks in all, and 32 for a rank.
///
/// In a bundle: `pip install --no-deps --target n nvidia-nccl-cu13==2.32.7`, and then
/// `./bench-peers collectives --nccl n/nvidia/nccl/lib/libnccl.so.2 --plot nccl.svg`.
#[derive(clap::Args)]
pub struct Args {
    /// NCCL's library, of version 2.30.3 or later [default: time Outrigger alone]
    #[arg(long, value_name = "libnccl.so.2", env = "OUTRIGGER_NCCL_LIBRARY")]
    nccl: Option<PathBuf>,
    /// Call Outrigger through this library, which has NCCL's interface, and not from Rust
    #[arg(long, value_name = "libnccl.so.2")]
    stand_in: Option<PathBuf>,
    /// The numbers of ranks
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "2,8")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=32))]
    ranks: Vec<u32>,
    #[command(flatten)]
    range: Range,
    /// Also draw both libraries' times
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Also write every time, as {"outrigger": SERIES, "nccl": SERIES}
    #[arg(long, value_name = "FILE.json")]
    json: Option<PathBuf>,
}

/// One library's results.
#[derive(Default, serde::Serialize)]
struct Series {
    library: String,
    device: String,
    points: Vec<Point>,
}

impl Series {
    /// Adds a sweep through `library`, or through Outrigger's Rust interface. If that fails, what
    /// it measured until then is kept.
    fn extend(&mut self, library: Option<&Path>, ranks: u32, range: &Range) -> Result<()> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["sweep", &ranks.to_string(), &serde_json::to_string(range)?]).args(library);
        let is_unset = |name: &str| env::var_os(name).is_none();
        if library.is_some() {
            command.envs(NCCL_SETTINGS.into_iter().filter(|(name, _)| is_unset(name)));
        }
        let blocks = (128 / ranks).min(32).to_string();
        let limits = ["NCCL_MAX_CTAS", "OUTRIGGER_COLLECTIVE_BLOCKS"].into_iter();
        command.envs(limits.filter(|name| is_unset(name)).map(|name| (name, &blocks)));
        let start = Instant::now();
        let output = command.stderr(Stdio::inherit()).output()?;
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            match serde_json::from_str(line) {
                Ok(sweep::Line::Start { library, device }) => {
                    self.library = library;
                    self.device = device;
                }
                Ok(sweep::Line::Point(point)) => self.points.push(point),
                // NCCL logs to standard output.
                Err(_) => eprintln!("{line}"),
            }
        }
        let name = library.map_or("Outrigger".into(), Path::to_string_lossy);
        eprintln!("{name}, {ranks} ranks: {:.1} s", start.elapsed().as_secs_f64());
        ensure!(output.status.success(), "{name} failed on {ranks} ranks ({})", output.status);
        Ok(())
    }
}

pub fn compare(args: &Args) -> Result<()> {
    args.range.check()?;
    // Absolute, or the loader would search its own folders for a bare name.
    let find = |path: &Option<PathBuf>| {
        let found = |path: &PathBuf| {
            path.canonicalize().with_context(|| format!("cannot find {}", path.display()))
        };
        path.as_ref().map(found).transpose()
    };
    let nccl = find(&args.nccl)?;
    let stand_in = find(&args.stand_in)?;
    let mut ours = Series::default();
    let mut theirs = Series::default();
    let mut outcome = Ok(());
    for &ranks in &args.ranks {
        outcome = outcome.and(ours.extend(stand_in.as_deref(), ranks, &args.range));
        if nccl.is_some() {
            outcome = outcome.and(theirs.extend(nccl.as_deref(), ranks, &args.range));
        }
    }
    if ours.points.is_empty() {
        return outcome;
    }
    if stand_in.is_some() {
        ours.library = "Outrigger's libnccl".into();
    }
    std::io::stdout().write_all(table::write(&ours, &theirs).as_bytes())?;
    let write = |path: &Path, text: String| {
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &args.json {
        write(path, serde_json::json!({ "outrigger": ours, "nccl": theirs }).to_string() + "\n")?;
    }
    if let Some(path) = &args.plot {
        write(path, plot::draw(&ours, &theirs)?)?;
    }
    outcome
}
