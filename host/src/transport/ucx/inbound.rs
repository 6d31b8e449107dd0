//! Takes one peer's frames in whatever order they come, and applies them in the order they were sent.

use super::apply::Applier;
use super::carrier::{Body, Carrier, Offer};
use super::pool::{Block, Pool};
use super::trouble::Trouble;
use super::wire::{Header, Malformed, Reader, UNACKED_LIMIT};
use outrigger_shared::Rank;
use std::collections::VecDeque;
use std::mem;

/// A peer may hold one part in this many of the memory that no other peer holds, or one frame.
const SHARES: usize = 4;

enum Slot {
    Missing,
    /// It waits for staging memory.
    Arrived(Reader, Body),
    Fetching(Reader),
    Staged(Reader, Block),
}

/// The staging memory that frames are received into.
pub struct Landing {
    pub pool: Pool,
    /// A peer that holds nothing and found no room. It goes next, or small frames could keep a
    /// large one out for ever.
    starved: Option<Rank>,
}

impl Landing {
    pub fn new(pool: Pool) -> Self {
        Self { pool, starved: None }
    }

    fn take(&mut self, peer: Rank, held: usize, len: usize) -> Option<Block> {
        let over_share = held > 0 && held + len > (self.pool.free() + held) / SHARES;
        if over_share || self.starved.is_some_and(|starved| starved != peer) {
            return None;
        }
        let block = self.pool.take(len);
        self.starved = (block.is_none() && held == 0).then_some(peer);
        block
    }
}

#[derive(Default)]
pub struct Inbound {
    /// Frames after those in `applied`, by number.
    slots: VecDeque<Slot>,
    /// Whether the part of the first slot that is applied left anything to the mover.
    needs_mover: bool,
    /// Frames after `landed` that the mover has been given, with the mark that ends each.
    applied: VecDeque<(Block, Option<u64>)>,
    landed: u64,
    /// What the peer has been told of `landed`.
    reported: u64,
    held: usize,
}

impl Inbound {
    pub fn is_idle(&self) -> bool {
        self.slots.is_empty() && self.applied.is_empty() && !self.owes_acknowledgement()
    }

    /// Whether a frame that the peer has begun to send is not in staging memory.
    pub fn waits_for_peer(&self) -> bool {
        self.slots.iter().any(|slot| !matches!(slot, Slot::Staged(..)))
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.reported != self.landed
    }

    /// The acknowledgement for a message that is about to leave.
    pub fn report(&mut self) -> u64 {
        self.reported = self.landed;
        self.landed
    }

    fn first_slot(&self) -> u64 {
        self.landed + self.applied.len() as u64 + 1
    }

    pub fn arrived(&mut self, header: &Header, body: Body) -> Result<(), Malformed> {
        let reader = Reader::new(header, body.len())?;
        if !(self.first_slot()..=self.reported + UNACKED_LIMIT).contains(&header.sequence) {
            return Err(Malformed::Sequence);
        }
        let index = (header.sequence - self.first_slot()) as usize;
        self.slots.resize_with(self.slots.len().max(index + 1), || Slot::Missing);
        let slot @ Slot::Missing = &mut self.slots[index] else { return Err(Malformed::Sequence) };
        *slot = Slot::Arrived(reader, body);
        Ok(())
    }

    /// Finds staging memory for frames that have arrived, and fetches those that are
    /// still at the sender. It goes in order, so that a later frame never holds what an earlier needs.
    pub fn stage(&mut self, peer: Rank, landing: &mut Landing, carrier: &mut impl Carrier) -> bool {
        let held_before = self.held;
        for (sequence, slot) in (self.first_slot()..).zip(&mut self.slots) {
            let block = match slot {
                Slot::Fetching(_) | Slot::Staged(..) => continue,
                Slot::Arrived(_, body) => landing.take(peer, self.held, body.len()),
                Slot::Missing => None,
            };
            let Some(block) = block else { break };
            self.held += block.len();
            *slot = match mem::replace(slot, Slot::Missing) {
                Slot::Arrived(reader, Body::Eager(bytes)) => {
                    // SAFETY: the block is ours, and was taken for this length.
                    unsafe { block.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                    Slot::Staged(reader, block)
                }
                Slot::Arrived(reader, Body::Offered(offer)) => {
                    // SAFETY: a rank has one carrier, and the block was taken for this length.
                    unsafe { carrier.fetch(peer, offer, sequence, block) };
                    Slot::Fetching(reader)
                }
                _ => unreachable!("only a frame that has arrived takes a block"),
            };
        }
        self.held != held_before
    }

    /// Gives up the frames that have not been applied, and returns those that are only offered.
    pub fn abandon(&mut self) -> impl Iterator<Item = Offer> {
        self.slots.drain(..).filter_map(|slot| match slot {
            Slot::Arrived(_, Body::Offered(offer)) => Some(offer),
            _ => None,
        })
    }

    pub fn fetched(&mut self, sequence: u64, block: Block) {
        let index = (sequence - self.first_slot()) as usize;
        let Slot::Fetching(reader) = self.slots[index] else { unreachable!("a fetch ends once") };
        self.slots[index] = Slot::Staged(reader, block);
    }

    /// Applies the frames whose turn it is, frees those that have landed, and says whether it did either.
    pub fn advance(
        &mut self,
        applier: &mut Applier,
        landing: &mut Landing,
    ) -> Result<bool, Trouble> {
        let mut worked = false;
        while let Some(Slot::Staged(reader, block)) = self.slots.front_mut()
            && applier.is_ready()
        {
            worked = true;
            // SAFETY: the block is filled, and nothing writes it until it is given back.
            let frame = unsafe { std::slice::from_raw_parts(block.as_ptr(), block.len()) };
            if applier.frame(reader, frame, &mut self.needs_mover)?
                && let Some(Slot::Staged(_, block)) = self.slots.pop_front()
            {
                let mark = mem::take(&mut self.needs_mover).then(|| applier.local.mark());
                self.applied.push_back((block, mark));
            }
        }
        let landed =
            |(_, mark): &mut (_, Option<u64>)| mark.is_none_or(|at| applier.local.passed(at));
        while let Some((block, _)) = self.applied.pop_front_if(landed) {
            self.held -= block.len();
            self.landed += 1;
            landing.pool.give_back(block);
            worked = true;
        }
        Ok(worked)
    }
}
