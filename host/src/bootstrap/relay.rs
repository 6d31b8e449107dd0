//! The relay: a thread in one rank that passes every broadcast to all, and watches for losses.
//!
//! When its host leaves, the relay asks every rank to pause, passes on all that they sent before
//! that, and names a successor. So no broadcast is lost or repeated, and none overtakes another.

use super::address::Listener;
use super::hub::Hub;
use super::secret::Secret;
use super::ticker::{SILENT_TICKS, Ticker, Vigil};
use super::wire::{Frame, Loss};
use mio::Token;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// How long a new relay waits for the next rank, however patient the job is: one that dies on its
/// way here closes no connection that could tell.
const ARRIVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Seat {
    /// `None` until the rank has attached.
    token: Option<Token>,
    quiet_ticks: u32,
    /// Where it offers to host the relay, once it has paused.
    offer: Option<SocketAddr>,
}

pub(super) struct Relay {
    hub: Hub,
    host: u32,
    seats: BTreeMap<u32, Seat>,
    ranks: BTreeMap<Token, u32>,
    ticker: Ticker,
    /// Until every rank has attached.
    arrivals: Option<Vigil>,
    moved: bool,
}

impl Relay {
    /// Starts a relay for `ranks`. It ends once `host` has left and the others have moved on.
    pub fn spawn(
        listener: Listener,
        key: Secret,
        host: u32,
        ranks: impl Iterator<Item = u32>,
        silence: Duration,
    ) -> io::Result<JoinHandle<()>> {
        let relay = Self {
            hub: Hub::new(listener, key)?,
            host,
            seats: ranks.map(|rank| (rank, Seat::default())).collect(),
            ranks: BTreeMap::new(),
            ticker: Ticker::new(silence),
            arrivals: Some(Vigil::new(ARRIVAL)),
            moved: false,
        };
        thread::Builder::new().name("outrigger-relay".into()).spawn(|| {
            if let Err(error) = relay.run() {
                tracing::error!(%error, "the job's relay cannot go on");
            }
        })
    }

    fn run(mut self) -> io::Result<()> {
        while !self.seats.is_empty() {
            let glance = self.arrivals.as_ref().map_or(Duration::MAX, Vigil::until_next);
            for (token, said) in self.hub.turn(self.ticker.until_next().min(glance))? {
                match self.ranks.get(&token) {
                    Some(&rank) => self.hear(rank, token, said),
                    None => self.attach(token, said),
                }
            }
            if self.ticker.tick() {
                self.beat();
            }
            if self.arrivals.as_mut().is_some_and(Vigil::has_run_out) {
                self.lose(Loss::Absent, |seat| seat.token.is_none());
            }
            if self.arrivals.take_if(|_| self.ranks.len() == self.seats.len()).is_some() {
                self.hub.close_door();
            }
            if !self.moved && !self.seats.contains_key(&self.host) {
                self.hand_over();
            }
        }
        Ok(())
    }

    fn attach(&mut self, token: Token, said: Result<Frame, Loss>) {
        if let Ok(Frame::Attach { rank }) = said
            && let Some(seat @ Seat { token: None, .. }) = self.seats.get_mut(&rank)
        {
            *seat = Seat { token: Some(token), ..Seat::default() };
            self.ranks.insert(token, rank);
            self.hub.subscribe(token);
            self.arrivals.iter_mut().for_each(Vigil::heard);
            if rank == self.host {
                self.hub.host = Some(token);
            }
        } else {
            self.hub.dismiss(token);
        }
    }

    fn hear(&mut self, rank: u32, token: Token, said: Result<Frame, Loss>) {
        let Some(seat) = self.seats.get_mut(&rank) else { return };
        seat.quiet_ticks = 0;
        match said {
            Ok(Frame::Beat) => {}
            Ok(Frame::Paused { relay_port }) => {
                seat.offer = Some(SocketAddr::new(self.hub.ip_of(token), relay_port));
            }
            Ok(message @ Frame::Message { from, .. }) if from == rank => self.hub.publish(&message),
            Ok(left @ Frame::Left { rank: who }) if who == rank => self.unseat(rank, &left),
            Ok(_) => self.unseat(rank, &Frame::Lost { rank, loss: Loss::Garbled }),
            Err(loss) => self.unseat(rank, &Frame::Lost { rank, loss }),
        }
    }

    fn beat(&mut self) {
        if !self.moved {
            self.hub.publish(&Frame::Beat);
        }
        self.seats.values_mut().for_each(|seat| seat.quiet_ticks += 1);
        self.lose(Loss::Silent, |seat| seat.quiet_ticks >= SILENT_TICKS);
    }

    fn lose(&mut self, loss: Loss, is_lost: impl Fn(&Seat) -> bool) {
        let lost = self.seats.iter().filter(|(_, seat)| is_lost(seat)).map(|(&rank, _)| rank);
        for rank in lost.collect::<Vec<_>>() {
            self.unseat(rank, &Frame::Lost { rank, loss });
        }
    }

    fn unseat(&mut self, rank: u32, news: &Frame) {
        // After the move, a rank that hangs up has only gone to the new relay.
        if !self.moved {
            self.hub.publish(news);
        }
        if let Some(token) = self.seats.remove(&rank).and_then(|seat| seat.token) {
            self.ranks.remove(&token);
            self.hub.dismiss(token);
        }
        if rank == self.host {
            self.hub.publish(&Frame::Pause);
        }
    }

    /// Names the successor, once every rank has paused.
    fn hand_over(&mut self) {
        let offers = self.seats.iter().map(|(&rank, seat)| Some((rank, seat.offer?)));
        let Some(offers) = offers.collect::<Option<Vec<_>>>() else { return };
        // Drawn by lot, the relay moves about ln(n) times as n ranks leave, in whatever order.
        let lot = RandomState::new();
        if let Some((host, relay)) = offers.into_iter().min_by_key(|(rank, _)| lot.hash_one(rank)) {
            self.hub.publish(&Frame::Moved { host, relay });
            self.moved = true;
        }
    }
}
