//! A rank's end of the control plane: the thread that talks to the relay, wherever that is.

use super::address::{Address, EVERYWHERE, Listener, Stream};
use super::line::{CANCEL_CHECK, Call, Line, Miss, Waiter};
use super::relay::Relay;
use super::secret::Secret;
use super::ticker::{Ticker, Vigil};
use super::wire::{Frame, Loss};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::Receiver;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// News of a rank. Every rank gets the same news in the same order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// The rank, which may be this one, broadcast these bytes.
    Message { from: u32, bytes: Vec<u8> },
    /// The rank said goodbye. All that it broadcast has been delivered.
    Left { rank: u32 },
    /// The rank is gone with no goodbye. It is this very rank if the others gave it up.
    Lost { rank: u32, loss: Loss },
    /// The rank that hosts the relay is lost, and with it all further news.
    RelayLost { rank: u32, loss: Loss },
}

pub(super) type Handler = Box<dyn FnMut(Event) + Send>;

pub(super) enum Command {
    Listen(Handler),
    Broadcast(Vec<u8>),
    Leave,
}

/// What a rank needs to reach a relay, or to host one.
pub(super) struct Membership {
    pub rank: u32,
    /// Which ranks are still in the job.
    pub present: Vec<bool>,
    pub key: Secret,
    pub silence: Duration,
    /// Whether the job has ranks on other hosts.
    pub open: bool,
    pub waiter: Waiter,
    pub relay_thread: Option<JoinHandle<()>>,
}

/// A listener at which the other ranks could reach a relay in this process, and its port.
pub(super) fn offer_relay(stream: &Stream, open: bool) -> io::Result<(Listener, u16)> {
    let (near, _) = stream.ends()?;
    Listener::on_any_port(if open && near.is_loopback() { EVERYWHERE } else { near })
}

impl Membership {
    /// Connects to the relay, having started it if this rank has the `listener` for it.
    ///
    /// `told_by` is the address of whoever gave the relay's: loopback means that one's own host.
    pub fn attach(
        &mut self,
        listener: Option<Listener>,
        mut relay: SocketAddr,
        told_by: IpAddr,
    ) -> Result<Line, Miss> {
        if let Some(listener) = listener {
            let ranks = (0..).zip(&self.present).filter(|(_, here)| **here).map(|(rank, _)| rank);
            let thread = Relay::spawn(listener, self.key.clone(), self.rank, ranks, self.silence)?;
            self.relay_thread = Some(thread);
        }
        if relay.ip().is_loopback() && !told_by.is_loopback() {
            relay.set_ip(told_by);
        }
        let deadline = Instant::now() + self.silence;
        let (waiter, secret) = (&mut self.waiter, &self.key);
        let mut call = Call { waiter, secret, deadline, cancelled: &|| false };
        loop {
            match call.dial(&Address::Tcp(relay)) {
                Ok(mut line) => {
                    line.push(&Frame::Attach { rank: self.rank });
                    line.flush();
                    return Ok(line);
                }
                Err(Miss::Broken(_)) => call.pause(CANCEL_CHECK)?,
                Err(miss) => return Err(miss),
            }
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(thread) = self.relay_thread.take() {
            let _ = thread.join();
        }
    }
}

enum Phase {
    Talking,
    /// The relay is moving, perhaps to this listener.
    Paused(Listener),
    /// The goodbye is said; the relay's echo of it is awaited.
    Leaving,
}

pub(super) struct Member {
    // Closed before `membership` waits for a relay that this rank hosts.
    line: Line,
    phase: Phase,
    membership: Membership,
    host: u32,
    host_ip: IpAddr,
    /// What this rank has to say and has not yet handed to a relay.
    held: Vec<Frame>,
    handler: Option<Handler>,
    /// News that came before there was a handler.
    early: Vec<Event>,
}

impl Member {
    pub fn new(membership: Membership, line: Line) -> io::Result<Self> {
        let (_, host_ip) = line.stream.ends()?;
        let (phase, held, early) = (Phase::Talking, Vec::new(), Vec::new());
        let (host, handler) = (0, None);
        Ok(Self { line, phase, membership, host, host_ip, held, handler, early })
    }

    pub fn registry(&self) -> &mio::Registry {
        self.membership.waiter.poll.registry()
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        match self.converse(commands) {
            // A relay hangs up on hearing a goodbye, whether or not its echo fitted.
            Err(_) if matches!(self.phase, Phase::Leaving) => {}
            Err(loss) => self.tell(Event::RelayLost { rank: self.host, loss }),
            Ok(()) => {}
        }
        // The owner may not have asked for the news yet.
        while self.handler.is_none()
            && !matches!(self.phase, Phase::Leaving)
            && self.held.last() != Some(&Frame::Left { rank: self.membership.rank })
            && let Ok(command) = commands.recv()
        {
            self.obey(command);
        }
    }

    fn converse(&mut self, commands: &Receiver<Command>) -> Result<(), Loss> {
        let silence = self.membership.silence;
        let (mut beats, mut relay) = (Ticker::new(silence), Vigil::new(silence));
        loop {
            while let Some(frame) = self.line.next()? {
                relay.heard();
                if !self.hear(frame)? {
                    return Ok(());
                }
            }
            commands.try_iter().for_each(|command| self.obey(command));
            if relay.has_run_out() {
                return Err(Loss::Silent);
            } else if beats.tick() && !matches!(self.phase, Phase::Leaving) {
                self.line.push(&Frame::Beat);
            }
            self.speak();
            self.membership.waiter.wait(beats.until_next().min(relay.until_next()));
        }
    }

    fn obey(&mut self, command: Command) {
        let rank = self.membership.rank;
        match command {
            Command::Listen(mut handler) => {
                std::mem::take(&mut self.early).into_iter().for_each(&mut handler);
                self.handler = Some(handler);
            }
            Command::Broadcast(bytes) => self.held.push(Frame::Message { from: rank, bytes }),
            Command::Leave => self.held.push(Frame::Left { rank }),
        }
    }

    fn speak(&mut self) {
        if matches!(self.phase, Phase::Talking) {
            for frame in self.held.drain(..) {
                self.line.push(&frame);
                if matches!(frame, Frame::Left { .. }) {
                    self.phase = Phase::Leaving;
                    break;
                }
            }
        }
        self.line.flush();
    }

    /// Returns whether this rank is still in the job.
    fn hear(&mut self, frame: Frame) -> Result<bool, Loss> {
        let own = self.membership.rank;
        match frame {
            Frame::Beat => {}
            Frame::Message { from, bytes } => {
                self.presence(from)?;
                self.tell(Event::Message { from, bytes });
            }
            Frame::Left { rank } if rank == own => return Ok(false),
            Frame::Left { rank } => {
                *self.presence(rank)? = false;
                self.tell(Event::Left { rank });
            }
            Frame::Lost { rank, loss } => {
                *self.presence(rank)? = false;
                self.tell(Event::Lost { rank, loss });
                return Ok(rank != own);
            }
            Frame::Pause if matches!(self.phase, Phase::Talking) => {
                let (listener, relay_port) = offer_relay(&self.line.stream, self.membership.open)
                    .map_err(|_| Loss::Closed)?;
                self.line.push(&Frame::Paused { relay_port });
                self.phase = Phase::Paused(listener);
            }
            Frame::Pause => {}
            Frame::Moved { host, relay } => self.follow(host, relay)?,
            _ => return Err(Loss::Garbled),
        }
        Ok(true)
    }

    fn follow(&mut self, host: u32, relay: SocketAddr) -> Result<(), Loss> {
        self.presence(host)?;
        let Phase::Paused(listener) = std::mem::replace(&mut self.phase, Phase::Talking) else {
            return Err(Loss::Garbled);
        };
        self.host = host;
        let listener = (host == self.membership.rank).then_some(listener);
        self.line = self.membership.attach(listener, relay, self.host_ip).map_err(|miss| {
            if matches!(miss, Miss::TimedOut) { Loss::Silent } else { Loss::Closed }
        })?;
        self.host_ip = self.line.stream.ends().map_err(|_| Loss::Closed)?.1;
        Ok(())
    }

    fn presence(&mut self, rank: u32) -> Result<&mut bool, Loss> {
        self.membership.present.get_mut(rank as usize).ok_or(Loss::Garbled)
    }

    fn tell(&mut self, event: Event) {
        match &mut self.handler {
            Some(handler) => handler(event),
            None => self.early.push(event),
        }
    }
}
