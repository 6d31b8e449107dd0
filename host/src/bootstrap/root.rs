//! The bootstrap root: accepts all ranks, checks that their settings match, and all-gathers their
//! peer info.

use super::codec::VERSION;
use super::error::describe_join_timeout;
use super::secret::{self, Secret};
use super::server::Server;
use super::socket::ListenSocket;
use super::wire::{ControlFrame, Hello};
use crate::os::clock::{MAX_SLEEP, Stopwatch};
use crate::os::limits::limits_behind;
use mio::Token;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// How long the root keeps listening after a failure, to tell late ranks why.
const LINGER: Duration = Duration::from_secs(2);

/// How long the root waits for the next rank to read the result and disconnect: while some of the
/// result is unsent, and once the sockets hold all of it. Only a frozen rank takes that long.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// Stands for "for ever" in sums of times.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The root's thread. Dropping this waits for it to end.
pub(super) struct BootstrapRoot {
    cancelled: Arc<AtomicBool>,
    failure: Arc<OnceLock<String>>,
    thread: Option<JoinHandle<()>>,
}

impl BootstrapRoot {
    /// `advice` ends the message if ranks are missing.
    pub fn open(
        listener: ListenSocket,
        secret: Secret,
        advice: Option<String>,
    ) -> io::Result<Self> {
        let cancelled = Arc::new(AtomicBool::new(false));
        let failure = Arc::default();
        let state = RootThread {
            failure: Arc::clone(&failure),
            server: Server::new(listener, secret)?,
            cancelled: Arc::clone(&cancelled),
            claimed_ranks: BTreeMap::new(),
            joined: BTreeMap::new(),
            stopwatch: Stopwatch::start(),
            deadline: MAX_WAIT,
            join_timeout: MAX_WAIT,
            connected: 0,
            expected: 0,
            advice,
        };
        let thread = thread::Builder::new().name("outrigger-root".into()).spawn(|| state.run())?;
        Ok(Self { cancelled, failure, thread: Some(thread) })
    }

    /// Makes the root fail now, unless it has already ended.
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Why the job cannot start. A root that is out of descriptors cannot even tell its own rank
    /// that through a connection.
    pub fn failure(&self) -> Option<String> {
        self.failure.get().cloned()
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for BootstrapRoot {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct RootThread {
    server: Server,
    failure: Arc<OnceLock<String>>,
    cancelled: Arc<AtomicBool>,
    /// The rank that each connection has said it is.
    claimed_ranks: BTreeMap<Token, u32>,
    joined: BTreeMap<u32, (Token, Hello)>,
    stopwatch: Stopwatch,
    /// The earliest of the ranks' deadlines, and the timeout that it comes from.
    deadline: Duration,
    join_timeout: Duration,
    /// How many ranks have sent their version, and how many the largest claimed job would have.
    connected: u32,
    expected: u32,
    advice: Option<String>,
}

impl RootThread {
    fn run(mut self) {
        if let Err(reason) = self.gather().and_then(|()| self.publish_result()) {
            let _ = self.failure.set(reason.clone());
            self.server.publish(&ControlFrame::Refused(reason));
            self.linger();
        }
        self.server.stop_accepting();
        // Each rank disconnects when it has read the result.
        let mut last_activity = self.stopwatch.elapsed();
        while !self.server.is_empty() {
            let limit = if self.server.is_flushed() { CLOSE_TIMEOUT } else { SEND_TIMEOUT };
            let deadline = last_activity + limit.min(self.join_timeout);
            match self.server.poll(MAX_SLEEP) {
                Ok(received) if !received.is_empty() => last_activity = self.stopwatch.elapsed(),
                Ok(_) if self.stopwatch.elapsed() > deadline => break,
                Ok(_) if !self.cancelled.load(Ordering::Relaxed) => {}
                _ => break,
            }
        }
    }

    fn gather(&mut self) -> Result<(), String> {
        while self.joined.is_empty() || self.joined.len() < self.expected as usize {
            if self.cancelled.load(Ordering::Relaxed) {
                return Err("the rank that runs the bootstrap root gave up".into());
            } else if self.stopwatch.elapsed() >= self.deadline {
                return Err(self.describe_missing());
            }
            let received = self.server.poll(MAX_SLEEP).map_err(|error| {
                format!(
                    "the bootstrap root cannot take more than {} ranks: {error}{}",
                    self.joined.len(),
                    limits_behind(&error)
                )
            })?;
            // Frames after a failure are handled too, so that their senders are told of it.
            let outcomes =
                received.into_iter().map(|(token, frame)| self.handle(token, frame.ok()));
            outcomes.fold(Ok(()), Result::and)?;
        }
        Ok(())
    }

    fn handle(&mut self, token: Token, frame: Option<ControlFrame>) -> Result<(), String> {
        match (self.claimed_ranks.get(&token).copied(), frame) {
            (None, Some(ControlFrame::Version { rank, version })) => {
                self.claimed_ranks.insert(token, rank);
                self.connected += 1;
                if version == VERSION {
                    self.server.send_first(token, &ControlFrame::Accepted);
                }
                self.server.subscribe(token);
                match version == VERSION {
                    true => Ok(()),
                    false => Err(format!(
                        "Outrigger version is {} on rank {rank}, but {VERSION} at the bootstrap root",
                        clip(&version)
                    )),
                }
            }
            (None, _) => {
                self.server.disconnect(token);
                Ok(())
            }
            (Some(rank), Some(ControlFrame::Hello(hello))) => self.admit(token, rank, hello),
            (Some(rank), _) => {
                Err(format!("rank {rank} gave up or died while the job was starting"))
            }
        }
    }

    fn admit(&mut self, token: Token, rank: u32, hello: Hello) -> Result<(), String> {
        self.expected = self.expected.max(hello.size);
        if let Some((&other, (_, theirs))) = self.joined.first_key_value() {
            agree(
                "world size",
                (rank, &hello.size.to_string()),
                (other, &theirs.size.to_string()),
            )?;
            for (name, _) in hello.settings.iter().chain(&theirs.settings) {
                agree(name, (rank, setting(&hello, name)), (other, setting(theirs, name)))?;
            }
        }
        if rank >= hello.size {
            return Err(format!("there is no rank {rank} in a job of {}", hello.size));
        } else if let Some((earlier, _)) = self.joined.get(&rank) {
            let (first, second) = (self.server.ip_of(*earlier), self.server.ip_of(token));
            return Err(format!("rank {rank} joined twice, from {first} and from {second}"));
        }
        let deadline = self.stopwatch.elapsed().saturating_add(hello.time_left);
        if deadline < self.deadline {
            self.deadline = deadline;
            self.join_timeout = hello.join_timeout;
        }
        self.joined.insert(rank, (token, hello));
        Ok(())
    }

    fn describe_missing(&self) -> String {
        let present = self.joined.keys().copied().collect();
        let missing = name_ranks(&present, self.expected);
        let limit = describe_join_timeout(self.join_timeout);
        let mut reason = format!("{missing} of {} did not join in time ({limit})", self.expected);
        if let denied @ 1.. = self.server.denied() {
            reason += &format!("; connections refused for a wrong secret: {denied}");
        } else if let Some(advice) = &self.advice {
            reason += &format!("; {advice}");
        }
        reason
    }

    fn publish_result(&mut self) -> Result<(), String> {
        let nonce = secret::random().map_err(|error| format!("no random numbers: {error}"))?;
        let (token, hello) = &self.joined[&0];
        let relay = SocketAddr::new(self.server.ip_of(*token), hello.relay_port);
        let timeouts = self.joined.values().map(|(_, hello)| hello.heartbeat_timeout);
        let heartbeat_timeout = timeouts.fold(MAX_WAIT, Duration::min);
        let has_remote_ranks =
            self.joined.values().any(|(token, _)| !self.server.ip_of(*token).is_loopback());
        for (token, rank) in &self.claimed_ranks {
            if self.joined.get(rank).is_none_or(|(admitted, _)| admitted != token) {
                return Err(format!("rank {rank} is one too many in a job of {}", self.expected));
            }
        }
        for (_, hello) in std::mem::take(&mut self.joined).into_values() {
            self.server.publish(&ControlFrame::Peer(hello.peer_info));
        }
        self.server.publish(&ControlFrame::Start {
            nonce,
            heartbeat_timeout,
            relay,
            has_remote_ranks,
        });
        Ok(())
    }

    fn linger(&mut self) {
        let until = self.deadline.min(self.stopwatch.elapsed() + LINGER);
        // A rank of another version does not get to tell the job's size.
        while (self.expected == 0 || self.connected < self.expected)
            && self.stopwatch.elapsed() < until
            && !self.cancelled.load(Ordering::Relaxed)
            && let Ok(received) = self.server.poll(MAX_SLEEP)
        {
            for (token, frame) in received {
                // The first reason stands.
                let _ = self.handle(token, frame.ok());
            }
        }
    }
}

fn setting<'a>(hello: &'a Hello, name: &str) -> &'a str {
    hello.settings.iter().find(|(other, _)| other == name).map_or("unset", |(_, value)| value)
}

fn agree(what: &str, one: (u32, &str), other: (u32, &str)) -> Result<(), String> {
    if one.1 == other.1 {
        return Ok(());
    }
    let (low, high) = (one.min(other), one.max(other));
    let (what, first, second) = (clip(what), clip(low.1), clip(high.1));
    Err(format!("{what} is {first} on rank {}, but {second} on rank {}", low.0, high.0))
}

/// Keeps text from a rank short enough that a reason always fits in a frame.
fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

/// Names the ranks below `size` that are not `present`, as in "ranks 1, 4-7".
fn name_ranks(present: &BTreeSet<u32>, size: u32) -> String {
    const MAX_GAPS: usize = 32;
    let starts = [0].into_iter().chain(present.iter().map(|rank| rank + 1));
    let ends = present.iter().copied().chain([size]);
    let gaps: Vec<_> = starts.zip(ends).filter(|(start, end)| start < end).collect();
    let mut names: Vec<_> = (gaps.iter().take(MAX_GAPS))
        .map(|&(start, end)| match end - start {
            1 => start.to_string(),
            _ => format!("{start}-{}", end - 1),
        })
        .collect();
    if gaps.len() > MAX_GAPS {
        names.push("and more".into());
    }
    let noun = if size as usize - present.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_ranks_are_named_in_ranges() {
        assert_eq!(name_ranks(&[0, 2].into(), 3), "rank 1");
        assert_eq!(name_ranks(&[1, 3].into(), 8), "ranks 0, 2, 4-7");
        let even = (0..1024).step_by(2).collect();
        assert!(name_ranks(&even, 1024).ends_with("61, 63, and more"));
    }
}
