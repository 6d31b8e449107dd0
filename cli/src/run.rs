//! `outrigger run`: starts the ranks of a job on this host, and sees them all end.
//!
//! The launcher forks a supervisor, which starts the ranks. Each of the two clears up if the other
//! is killed, so nothing that a rank started outlives the job, even after `kill -9`.

use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGTERM, c_int, pid_t};
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, mem, ptr};

/// Signals that ask the job to end, and others that are only passed on.
const ENDING: [c_int; 4] = [libc::SIGINT, SIGTERM, libc::SIGHUP, libc::SIGQUIT];
const OTHERS: [c_int; 2] = [libc::SIGUSR1, libc::SIGUSR2];

/// The time between SIGTERM and SIGKILL.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// Start several ranks of a program on this host
///
/// Each rank joins the job with `Communicator::from_env()`. Signals are passed on, rank 0 gets the
/// standard input, and the exit status is that of the first rank to fail. No process is left.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  outrigger run -n 4 -- outrigger demo
  outrigger run -n 8 -- ./train --steps 100")]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_parser = rank_count)]
    ranks: u32,

    /// How long the other ranks may go on after one fails, or after a signal to stop
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    grace: Duration,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn rank_count(text: &str) -> Result<u32, &'static str> {
    let count = text.trim().parse().ok().filter(|count| (1..=4096).contains(count));
    count.ok_or("give a number from 1 to 4096")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches('s').trim_end().parse().ok();
    let number = number.filter(|number| (0.0..=1e9).contains(number));
    number.map(Duration::from_secs_f64).ok_or("give a number of seconds, such as 3 or 0.5")
}

/// Runs the job, and returns the status of the first rank that failed.
///
/// This forks, so call it before the process has a second thread.
pub fn run(args: &Args) -> io::Result<ExitCode> {
    let signals = Signals::block();
    let launcher = std::process::id() as pid_t;
    adopt_orphans();
    // SAFETY: the process has one thread, so the child may do whatever the parent could.
    let code = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {
            adopt_orphans();
            signal_when_parent_dies(SIGTERM);
            supervise(args, &signals, launcher)
        }
        supervisor => Ok(wait_for(supervisor, &signals)),
    };
    clear_up(&signals);
    code.map(ExitCode::from)
}

fn wait_for(supervisor: pid_t, signals: &Signals) -> u8 {
    loop {
        if let Some((_, status)) = ended_children().find(|(pid, _)| *pid == supervisor) {
            return exit_code(status);
        }
        if let Some(signal) = signals.next(None).filter(|signal| signal.needs_passing_on) {
            kill(supervisor, signal.number);
        }
    }
}

fn supervise(args: &Args, signals: &Signals, launcher: pid_t) -> io::Result<u8> {
    let (address, secret) = (format!("@outrigger-{}", random_hex::<8>()?), random_hex::<32>()?);
    let mut running = HashMap::new();
    for rank in 0..args.ranks {
        match start(args, rank, &address, &secret, signals.before) {
            Ok(pid) => running.insert(pid, rank),
            Err(error) => {
                say(format!("cannot start {:?}: {error}", args.command[0]));
                return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
            }
        };
    }

    let (mut failure, mut deadline, mut stopped_by) = (None, None, SIGTERM);
    while std::os::unix::process::parent_id() as pid_t == launcher {
        for (pid, status) in ended_children() {
            if let Some(rank) = running.remove(&pid).filter(|_| !status.success()) {
                say(format!("rank {rank} failed ({status})"));
                failure.get_or_insert(exit_code(status));
                deadline.get_or_insert(Instant::now() + args.grace);
            }
        }
        if running.is_empty() {
            return Ok(failure.unwrap_or(0));
        } else if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            say(format!("stopping the {} of {} ranks that still run", running.len(), args.ranks));
            break;
        }
        let Some(signal) = signals.next(deadline) else { continue };
        if signal.needs_passing_on {
            running.keys().for_each(|pid| kill(*pid, signal.number));
        }
        if ENDING.contains(&signal.number) {
            stopped_by = signal.number;
            deadline.get_or_insert(Instant::now() + args.grace);
        }
    }
    Ok(failure.unwrap_or(128 + stopped_by as u8))
}

fn start(
    args: &Args,
    rank: u32,
    address: &str,
    secret: &str,
    mask: libc::sigset_t,
) -> io::Result<pid_t> {
    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .env("OUTRIGGER_RANK", rank.to_string())
        .env("OUTRIGGER_LOCAL_RANK", rank.to_string())
        .env("OUTRIGGER_WORLD_SIZE", args.ranks.to_string())
        .env("OUTRIGGER_ADDR", address)
        .env("OUTRIGGER_SECRET", secret)
        .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            signal_when_parent_dies(SIGKILL);
            libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
            Ok(())
        });
    }
    Ok(command.spawn()?.id() as pid_t)
}

/// Ends every process that descends from this one, and waits until they are gone.
fn clear_up(signals: &Signals) {
    for pid in descendants() {
        kill(pid, SIGTERM);
        kill(pid, SIGCONT);
    }
    let deadline = Instant::now() + LAST_CHANCE;
    loop {
        ended_children().for_each(drop);
        let left = descendants();
        if left.is_empty() {
            return;
        } else if Instant::now() > deadline + 5 * LAST_CHANCE {
            return say(format!("these processes cannot be killed: {left:?}"));
        } else if Instant::now() > deadline {
            left.into_iter().for_each(|pid| kill(pid, SIGKILL));
        }
        signals.next(Some(Instant::now() + Duration::from_millis(50)));
    }
}

fn descendants() -> Vec<pid_t> {
    let mut children = HashMap::<pid_t, Vec<pid_t>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && let Some(parent) = parent_of(pid)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut found, mut parents) = (Vec::new(), vec![std::process::id() as pid_t]);
    while let Some(parent) = parents.pop() {
        let generation = children.remove(&parent).unwrap_or_default();
        found.extend(&generation);
        parents.extend(generation);
    }
    found
}

fn parent_of(pid: pid_t) -> Option<pid_t> {
    // The line is `pid (name) state parent ...`, and the name may hold any bytes.
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
}

fn ended_children() -> impl Iterator<Item = (pid_t, ExitStatus)> {
    std::iter::from_fn(|| {
        let mut status = 0;
        // SAFETY: `status` is a live integer.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        (pid > 0).then(|| (pid, ExitStatus::from_raw(status)))
    })
}

/// The status as a shell reports it.
fn exit_code(status: ExitStatus) -> u8 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8
}

fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Writes a line in one piece, so that no rank's output splits it. A closed pipe must not stop
/// the clearing up.
fn say(message: String) {
    let _ = io::stderr().write_all(format!("outrigger run: {message}\n").as_bytes());
}

fn kill(pid: pid_t, signal: c_int) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid, signal) };
}

fn adopt_orphans() {
    // SAFETY: this option takes one integer.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) };
}

fn signal_when_parent_dies(signal: c_int) {
    // SAFETY: this option takes one integer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, signal as libc::c_ulong) };
}

/// The signals that this process waits for instead of being interrupted by.
struct Signals {
    blocked: libc::sigset_t,
    /// The mask that the ranks should start with.
    before: libc::sigset_t,
}

struct Signal {
    number: c_int,
    needs_passing_on: bool,
}

impl Signals {
    fn block() -> Self {
        // SAFETY: all zeros is an empty set, and every pointer is to a live set.
        unsafe {
            let mut signals = Self { blocked: mem::zeroed(), before: mem::zeroed() };
            for number in ENDING.into_iter().chain(OTHERS).chain([SIGCHLD]) {
                libc::sigaddset(&mut signals.blocked, number);
            }
            // If whoever started this process ignores SIGCHLD, statuses would be thrown away.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_BLOCK, &signals.blocked, &mut signals.before);
            signals
        }
    }

    fn next(&self, deadline: Option<Instant>) -> Option<Signal> {
        let limit = deadline.map(|deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() }
        });
        // SAFETY: all zeros is a valid `siginfo_t`, and the pointers are live or, for no limit, null.
        let (number, info) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
            (libc::sigtimedwait(&self.blocked, &mut info, limit), info)
        };
        // A terminal sends Ctrl-C and Ctrl-\ to the ranks itself.
        let typed = info.si_code == libc::SI_KERNEL && number != libc::SIGHUP;
        (number > 0).then_some(Signal { number, needs_passing_on: number != SIGCHLD && !typed })
    }
}
