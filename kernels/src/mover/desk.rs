//! The leading block's shared memory, and the ring that it serves.

use outrigger_device::internal::arch::{self, Scope};
use outrigger_shared::command::{Command, RING_SLOTS};
use outrigger_shared::field;
use outrigger_shared::handle::MOST_SEATS;
use outrigger_shared::state::{CopyTable, RankState};

/// Warps that poll the ring. With two, one read is always on its way to the host.
pub const SCOUTS: u32 = 2;
/// Slots that a scout reads at once. More would make every poll slower.
pub const SCOUTED: u32 = 16;

#[repr(C)]
pub struct DeskLayout {
    /// The copies of a batch that is too small to share with other blocks.
    pub table: CopyTable,
    /// What each scout last read.
    pub inboxes: [[Command; SCOUTED as usize]; SCOUTS as usize],
    /// The cursor at which it found a command.
    pub found: [u64; SCOUTS as usize],
    /// Where the scouts are to look.
    pub cursor: u64,
    /// The clock at the start of the latest poll.
    pub last_poll: u64,
    /// What the conductor wants of the other workers, and for which ring and position.
    pub order: u64,
    pub state: u64,
    pub position: u64,
    pub scratch: [u64; 3],
    /// Each warp's totals for a wide batch.
    pub totals: [u64; 32],
    /// A copy of the launch's seats that can be indexed.
    pub states: [u64; MOST_SEATS],
}

/// The address of a [`DeskLayout`].
#[derive(Clone, Copy)]
pub struct Desk(pub u64);

impl Desk {
    #[inline(always)]
    pub fn scratch(self) -> u64 {
        field!(self.0, DeskLayout, scratch)
    }

    #[inline(always)]
    pub fn cursor(self) -> u64 {
        field!(self.0, DeskLayout, cursor)
    }

    #[inline(always)]
    pub fn found(self, scout: u32) -> u64 {
        field!(self.0, DeskLayout, found) + 8 * u64::from(scout)
    }

    #[inline(always)]
    pub fn seat(self, seat: u32) -> u64 {
        field!(self.0, DeskLayout, states) + 8 * u64::from(seat)
    }

    /// The calling lane's slot in a scout's inbox.
    #[inline(always)]
    pub fn inbox(self, scout: u32) -> u64 {
        field!(self.0, DeskLayout, inboxes) + 16 * u64::from(scout * SCOUTED + arch::lane())
    }
}

/// The threads that are not scouts.
#[inline(always)]
pub fn workers() -> u32 {
    arch::threads() - 32 * SCOUTS
}

#[derive(Clone, Copy)]
pub struct Ring {
    pub state: u64,
    pub mailbox: u64,
    slots: u64,
    far: bool,
}

impl Ring {
    #[inline(always)]
    pub unsafe fn of(state: u64) -> Self {
        // SAFETY: see the mover's doc.
        unsafe {
            Self {
                state,
                mailbox: arch::read_8(field!(state, RankState, settings.0.mailbox)),
                slots: arch::read_8(field!(state, RankState, settings.0.ring)),
                far: arch::read_4(field!(state, RankState, settings.0.far)) != 0,
            }
        }
    }

    /// Pairs with the proxy's release of the slot, and so with the producer's fence before it.
    #[inline(always)]
    pub unsafe fn read(self, position: u64) -> Command {
        // SAFETY: the slot is in the ring.
        Command(unsafe {
            arch::load_pair(self.slots + position % RING_SLOTS * size_of::<Command>() as u64)
        })
    }

    /// The narrowest scope that includes every rank.
    #[inline(always)]
    pub fn scope(self) -> Scope {
        if self.far { Scope::System } else { Scope::Gpu }
    }
}
