//! What the transport needs of a network. UCX provides it; tests also use one that misbehaves.

use super::pool::Block;
use super::wire::RawHeader;
use outrigger_shared::Rank;

/// A body that is still at its sender.
pub struct Offer {
    /// The carrier's name for it.
    pub ticket: usize,
    pub len: usize,
}

pub enum Body {
    Eager(Vec<u8>),
    /// To be fetched or declined.
    Offered(Offer),
}

impl Body {
    pub fn len(&self) -> usize {
        match self {
            Self::Eager(bytes) => bytes.len(),
            Self::Offered(offer) => offer.len,
        }
    }
}

/// What a message carries beside its header.
pub enum Cargo {
    None,
    /// It travels with the header.
    Eager(Block),
    /// It travels when the receiver fetches it.
    Offered(Block),
}

/// A send or a fetch. The carrier holds its block until it ends.
pub enum Errand {
    Send(Cargo),
    Fetch { sequence: u64, into: Block },
}

pub enum Event {
    /// A message has come, from anyone at all.
    Message(RawHeader, Body),
    Ended(Rank, Errand, Result<(), String>),
    /// The connection to a peer is lost.
    Broken(Rank, String),
}

/// Delivers each message whole and once, in any order. No call waits.
pub trait Carrier: Send {
    /// Connects to `peer`, if this is the first message for it.
    fn send(&mut self, peer: Rank, header: RawHeader, cargo: Cargo);

    /// # Safety
    /// `offer` must have come from this carrier, and `into` must have its length.
    unsafe fn fetch(&mut self, peer: Rank, offer: Offer, sequence: u64, into: Block);

    /// # Safety
    /// `offer` must have come from this carrier.
    unsafe fn decline(&mut self, offer: Offer);

    /// Returns whether anything moved.
    fn progress(&mut self) -> bool;

    fn next_event(&mut self) -> Option<Event>;
}
