//! The numbered, acknowledged stream of frames to one peer, and its share of the staging memory.

use super::carrier::Cargo;
use super::draft::{self, Draft, Frame};
use super::pool::{Block, Pool};
use super::wire::{EAGER_LIMIT, FRAME_LIMIT, Malformed, UNACKED_LIMIT};
use crate::transport::Local;
use std::collections::VecDeque;

/// A peer on its own may hold one part in this many of the pool.
const SHARES: usize = 4;
/// A peer's share is cut into at least this many frames, so that filling, sending and emptying overlap.
const PIPELINE: usize = 4;
/// With this many frames unacknowledged, a draft stays open until it is full.
const BATCH_AFTER: u64 = 8;

pub struct Link {
    draft: Option<Draft>,
    /// Frames that wait for the mover to pass their mark, or for an acknowledgement to make room.
    sealed: VecDeque<(Frame, Option<u64>)>,
    /// The eager bytes of each frame that is sent and not acknowledged.
    unacked: VecDeque<usize>,
    eager_credit: usize,
    acked: u64,
    /// The staging memory in the draft, and in frames that UCX has not finished sending.
    held: usize,
}

/// A frame to send now.
pub struct Departure {
    pub cargo: Cargo,
    pub payload: u32,
    pub sequence: u64,
}

impl Link {
    pub fn new(eager_credit: usize) -> Self {
        let (sealed, unacked) = Default::default();
        Self { draft: None, sealed, unacked, eager_credit, acked: 0, held: 0 }
    }

    /// The number of the newest frame, counting the draft.
    #[inline]
    pub fn newest(&self) -> u64 {
        self.acked
            + (self.unacked.len() + self.sealed.len()) as u64
            + u64::from(self.draft.is_some())
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    pub fn is_idle(&self) -> bool {
        self.newest() == self.acked && self.held == 0
    }

    /// The draft, if `fits` accepts it, or else a new one, which anything fits. The caller must add
    /// a record. `None` means that this peer has its share of the pool.
    #[inline]
    pub fn draft(
        &mut self,
        pool: &mut Pool,
        local: &mut Local,
        fits: impl FnOnce(&Draft) -> bool,
    ) -> Option<&mut Draft> {
        if !self.draft.as_ref().is_some_and(fits) {
            self.start_draft(pool, local);
        }
        self.draft.as_mut()
    }

    #[inline(never)]
    fn start_draft(&mut self, pool: &mut Pool, local: &mut Local) {
        self.seal(pool, local);
        // It falls with the square of what other peers leave, so stalled ones never take it all.
        let share = (pool.free() + self.held).pow(2) / pool.size() / SHARES;
        let size = (share / PIPELINE).clamp(draft::SMALLEST, FRAME_LIMIT);
        if self.held == 0 || self.held + size <= share {
            self.draft = pool.take_up_to(draft::SMALLEST, size).map(Draft::new);
            self.held += self.draft.as_ref().map_or(0, Draft::capacity);
        }
    }

    /// Seals the draft, unless so much is under way that waiting for more costs nothing.
    pub fn seal_if_due(&mut self, pool: &mut Pool, local: &mut Local) {
        if self.newest() - self.acked <= BATCH_AFTER {
            self.seal(pool, local);
        }
    }

    fn seal(&mut self, pool: &mut Pool, local: &mut Local) {
        let Some(draft) = self.draft.take() else { return };
        let (capacity, mark) = (draft.capacity(), draft.needs_mover.then(|| local.mark()));
        let frame = draft.seal(pool);
        self.held -= capacity - frame.block.len();
        self.sealed.push_back((frame, mark));
    }

    /// The next frame, if it is filled and the peer has room for it.
    pub fn depart(&mut self, local: &Local) -> Option<Departure> {
        if self.unacked.len() as u64 == UNACKED_LIMIT {
            return None;
        }
        let filled = |(_, mark): &mut (_, Option<u64>)| mark.is_none_or(|mark| local.passed(mark));
        let (Frame { block, payload }, _) = self.sealed.pop_front_if(filled)?;
        let (eager, cargo) = match block.len() {
            len if len <= EAGER_LIMIT.min(self.eager_credit) => (len, Cargo::Eager(block)),
            _ => (0, Cargo::Offered(block)),
        };
        self.eager_credit -= eager;
        self.unacked.push_back(eager);
        Some(Departure {
            cargo,
            payload: payload as u32,
            sequence: self.acked + self.unacked.len() as u64,
        })
    }

    /// UCX has finished with a frame's memory.
    pub fn sent(&mut self, block: Block, pool: &mut Pool) {
        self.held -= block.len();
        pool.give_back(block);
    }

    /// The peer says that every frame up to `landed` has landed. It may be old news.
    pub fn acknowledge(&mut self, landed: u64) -> Result<(), Malformed> {
        let news = landed.saturating_sub(self.acked);
        if news > self.unacked.len() as u64 {
            return Err(Malformed::Acknowledgement);
        }
        self.eager_credit += self.unacked.drain(..news as usize).sum::<usize>();
        self.acked += news;
        Ok(())
    }
}
