//! Runs a test with each rank in a process of its own.
//!
//! The test's own process is rank 0. For each other rank it starts this program again, on the same
//! test. A job that is too small to include a process gives it no communicator.

use outrigger::{Builder, Communicator, Error, Rank, Result, UniqueId};
use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::prelude::rust_2024::*;
use std::process::{Child, Command, Stdio};
use std::{env, format, io, thread_local, vec};

const RANK: &str = "OUTRIGGER_TEST_RANK";

/// The processes that run this thread's test.
struct Crew {
    test: String,
    rank: usize,
    /// Rank 0 has a line to each other rank, and they have one to it.
    lines: Vec<UnixStream>,
    children: Vec<Child>,
}

thread_local! {
    static CREW: RefCell<Option<Crew>> = const { RefCell::new(None) };
}

impl Drop for Crew {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = (child.kill(), child.wait());
        }
    }
}

/// Whether another process runs the tests, and started this one for a rank.
pub(super) fn is_hired() -> bool {
    env::var_os(RANK).is_some()
}

/// Runs the test called `name`, and fails if it does in any process.
pub(super) fn run(name: &str, test: impl FnOnce() -> Result<()>) -> Result<()> {
    struct Dismiss;
    impl Drop for Dismiss {
        fn drop(&mut self) {
            CREW.take();
        }
    }
    let rank = env::var(RANK).map_or(0, |rank| rank.parse().unwrap());
    let to_first = (rank > 0).then(|| io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    CREW.set(Some(Crew {
        test: name.into(),
        rank,
        lines: to_first.into_iter().collect(),
        children: Vec::new(),
    }));
    let _dismiss = Dismiss;
    test()?;
    let mut crew = CREW.take().unwrap();
    crew.lines.clear();
    for (rank, child) in (1..).zip(&mut crew.children) {
        let mut report = String::new();
        child.stdout.take().unwrap().read_to_string(&mut report).unwrap();
        if !child.wait().unwrap().success() || !report.contains(" 1 passed") {
            return Err(Error::Invalid(format!("the process of rank {rank} failed: {report}")));
        }
    }
    Ok(())
}

/// This process's rank of a new job, if it has one.
pub(super) fn job(builder: &Builder, ranks: usize) -> Result<Vec<Communicator>> {
    CREW.with_borrow_mut(|crew| {
        let crew = crew.as_mut().expect("jobs of several processes start on the test's own thread");
        let mut id = [0; UniqueId::BYTES];
        if crew.rank >= ranks {
            return Ok(Vec::new());
        } else if crew.rank == 0 {
            id = UniqueId::at([127, 0, 0, 1].into())?.to_bytes();
            (crew.children.len() + 1..ranks).for_each(|rank| crew.hire(rank));
            crew.lines[..ranks - 1]
                .iter_mut()
                .for_each(|line| line.write_all(&id).expect("a rank has ended"));
        } else {
            crew.lines[0].read_exact(&mut id).expect("rank 0 has ended");
        }
        let builder = builder.clone().join_timeout(std::time::Duration::from_secs(120));
        Ok(vec![builder.join(&UniqueId::from_bytes(&id)?, Rank(crew.rank as u32), ranks)?.wait()?])
    })
}

/// Waits until every process of the job has come here. In one process, that is at once.
pub fn meet(comms: &[Communicator]) {
    CREW.with_borrow_mut(|crew| {
        let (Some(crew), [comm]) = (crew, comms) else { return };
        let lines = if crew.rank == 0 { &crew.lines[..comm.ranks() - 1] } else { &crew.lines[..] };
        lines
            .iter()
            .filter(|_| crew.rank > 0)
            .for_each(|mut line| line.write_all(&[0]).expect("rank 0 has ended"));
        lines
            .iter()
            .for_each(|mut line| line.read_exact(&mut [0]).expect("another rank has ended"));
        lines
            .iter()
            .filter(|_| crew.rank == 0)
            .for_each(|mut line| line.write_all(&[0]).expect("a rank has ended"));
    });
}

impl Crew {
    fn hire(&mut self, rank: usize) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", &self.test]).env(RANK, rank.to_string());
        self.children
            .push(command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).spawn().unwrap());
        self.lines.push(ours);
    }
}
