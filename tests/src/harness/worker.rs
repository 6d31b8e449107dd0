//! Worker processes: this program started again, to run the tests that it is sent by name.

use outrigger::Result;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::prelude::rust_2024::*;
use std::process::{self, Child, Command};
use std::{env, format, panic, vec};

/// Set in a worker, to the rank that it plays.
const RANK: &str = "OUTRIGGER_TEST_RANK";

#[derive(Clone, Copy, Debug)]
pub(super) enum Message {
    /// Holds the name of the test to run.
    Start,
    /// Holds the id of the test's next job.
    Join,
    Barrier,
    Passed,
    /// Holds the error.
    Failed,
}

/// One end of the socket between the test runner and a worker.
pub(super) struct Connection {
    socket: UnixStream,
    /// The rank at the other end.
    peer: usize,
}

impl Connection {
    pub fn send(&self, message: Message, payload: &[u8]) {
        let bytes = [&[message as u8][..], &(payload.len() as u32).to_le_bytes(), payload].concat();
        // If the peer has ended, the next receive says why.
        let _ = (&self.socket).write_all(&bytes);
    }

    fn receive(&self) -> io::Result<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        (&self.socket).read_exact(&mut header)?;
        let [message, len @ ..] = header;
        let mut payload = vec![0; u32::from_le_bytes(len) as usize];
        (&self.socket).read_exact(&mut payload)?;
        Ok((message, payload))
    }

    /// The payload of the next message. Panics if that is not `wanted`.
    #[track_caller]
    pub fn expect(&self, wanted: Message) -> Vec<u8> {
        let problem = match self.receive() {
            Ok((message, payload)) if message == wanted as u8 => return payload,
            Ok((message, error)) if message == Message::Failed as u8 => {
                format!("failed: {}", String::from_utf8_lossy(&error))
            }
            Ok(_) => format!("is out of step, and sent no {wanted:?}"),
            Err(_) => "has ended".into(),
        };
        panic!("the process of rank {} {problem}", self.peer)
    }
}

/// Killed when it is dropped.
pub(super) struct Worker {
    process: Child,
    pub connection: Connection,
}

impl Worker {
    pub fn start(rank: usize) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(RANK, rank.to_string()).stdin(OwnedFd::from(theirs));
        if rank > 0 {
            // Each hardware queue slows a process's start, and one rank needs few.
            command.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
        }
        let connection = Connection { socket: ours, peer: rank };
        Self { process: command.spawn().unwrap(), connection }
    }

    /// Panics unless the worker's test passes.
    pub fn finish_test(&self) {
        // A worker that still waits for the runner then fails, and does not hang.
        self.connection.send(Message::Passed, &[]);
        self.connection.expect(Message::Passed);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The rank that this process plays, if it is a worker.
pub(super) fn rank() -> Option<usize> {
    env::var(RANK).ok().map(|rank| rank.parse().unwrap())
}

/// A worker's connection to the test runner.
pub(super) fn runner() -> Connection {
    Connection { socket: io::stdin().as_fd().try_clone_to_owned().unwrap().into(), peer: 0 }
}

/// A worker's life: it runs tests until one fails, or the runner ends.
pub(super) fn serve(run: impl Fn(&str) -> Result<()>) -> ! {
    let runner = runner();
    while let Ok((_, name)) = runner.receive() {
        let name = String::from_utf8_lossy(&name);
        if let Err(error) = run(&name) {
            runner.send(Message::Failed, error.to_string().as_bytes());
            process::exit(1);
        }
        runner.send(Message::Passed, &[]);
        runner.expect(Message::Passed);
    }
    process::exit(0)
}
