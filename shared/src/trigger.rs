//! MSCCL++'s 16-byte descriptor.

use crate::action::{Action, FormatError, Place};
use crate::bits::Field;
use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

const SIZE: Field = Field::new(0, 32);
const SOURCE_OFFSET: Field = Field::new(32, 32);
const DESTINATION_OFFSET: Field = Field::new(0, 32);
const SOURCE_WINDOW: Field = Field::new(32, 9);
const DESTINATION_WINDOW: Field = Field::new(41, 9);
const TYPE: Field = Field::new(50, 3);
const SEMAPHORE: Field = Field::new(53, 10);
/// An add has no source, so it borrows a bit of that field.
const CONCURRENT: Field = Field::new(32, 1);

const DATA: u64 = 1;
const SIGNAL: u64 = 2;
const FLUSH: u64 = 4;

/// One slot of the trigger FIFO.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct ProxyTrigger {
    /// The first word.
    pub fst: u64,
    /// The second word. Its top bit belongs to the FIFO, and must be clear.
    pub snd: u64,
}

const_assert_eq!(size_of::<ProxyTrigger>(), 16);
const_assert_eq!(align_of::<ProxyTrigger>(), 16);

/// A trigger's meaning on a port channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TriggerFields {
    /// The semaphore's id, which names the channel and so the peer.
    pub channel: u32,
    /// None, a put, or an add. An add takes neither signal nor flush.
    pub action: Action,
    /// Raise the peer's semaphore after the put.
    pub signal: bool,
    /// The kernel is waiting for this trigger to complete.
    pub flush: bool,
    /// This add was pushed at the same instant as the one before it, so it need not follow it.
    pub concurrent: bool,
}

impl TriggerFields {
    /// `action` on `channel`, and nothing else.
    #[inline(always)]
    pub const fn new(channel: u32, action: Action) -> Self {
        Self { channel, action, signal: false, flush: false, concurrent: false }
    }
}

impl ProxyTrigger {
    /// How many windows a trigger can name.
    #[doc(hidden)]
    pub const WINDOWS: u32 = 512;
    /// How many channels a trigger can name.
    #[doc(hidden)]
    pub const CHANNELS: u32 = 1024;
    /// The bit of `snd` that holds the lap's parity.
    #[doc(hidden)]
    pub const LAP: u64 = 1 << 63;

    /// The value of [`Self::LAP`] at `position` in a FIFO of `slots` slots: set on even laps.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn lap(position: u64, slots: u64) -> u64 {
        if position & slots == 0 { Self::LAP } else { 0 }
    }

    /// Packs `fields`, leaving the lap bit clear.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn encode(fields: TriggerFields) -> Result<Self, FormatError> {
        let after = (fields.signal as u64 * SIGNAL) | (fields.flush as u64 * FLUSH);
        let nowhere = Place::new(0, 0);
        let (fst, snd, to, fits) = match fields.action {
            Action::None if after != 0 && !fields.concurrent => (0, TYPE.put(after), nowhere, true),
            Action::Put { from, to, size } if !fields.concurrent => (
                SIZE.put(size) | SOURCE_OFFSET.put(from.offset),
                SOURCE_WINDOW.put(from.window) | TYPE.put(DATA | after),
                to,
                SIZE.holds(size | from.offset) & SOURCE_WINDOW.holds(from.window),
            ),
            Action::Add { to, operand } if after == 0 => {
                (operand as u64, CONCURRENT.put(fields.concurrent as u64), to, true)
            }
            _ => return Err(FormatError::BadOperation),
        };
        let channel = fields.channel as u64;
        let placed = DESTINATION_OFFSET.holds(to.offset) & DESTINATION_WINDOW.holds(to.window);
        if !(fits & placed & SEMAPHORE.holds(channel)) {
            return Err(FormatError::TooLarge);
        }
        let destination = DESTINATION_OFFSET.put(to.offset) | DESTINATION_WINDOW.put(to.window);
        Ok(Self { fst, snd: snd | destination | SEMAPHORE.put(channel) })
    }

    /// This add, marked as [`TriggerFields::concurrent`] if `concurrent` is true.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn with_concurrent(self, concurrent: bool) -> Self {
        Self { fst: self.fst, snd: self.snd | CONCURRENT.put(concurrent as u64) }
    }

    /// Whether the two differ at most in their offsets and size, or operand.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn resembles(self, other: Self) -> bool {
        (self.snd ^ other.snd) >> 32 == 0
    }

    /// The source offset, destination offset and size, if this is a put.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn measures(self) -> [u64; 3] {
        [SOURCE_OFFSET.get(self.fst), DESTINATION_OFFSET.get(self.snd), SIZE.get(self.fst)]
    }

    /// Unpacks the fields. Every bit pattern has a meaning.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn decode(self) -> TriggerFields {
        let Self { fst, snd } = self;
        let kind = TYPE.get(snd);
        let to = Place::new(DESTINATION_WINDOW.get(snd), DESTINATION_OFFSET.get(snd));
        let action = if kind & DATA != 0 {
            let from = Place::new(SOURCE_WINDOW.get(snd), SOURCE_OFFSET.get(fst));
            Action::Put { from, to, size: SIZE.get(fst) }
        } else if kind == 0 {
            Action::Add { to, operand: fst as i64 }
        } else {
            Action::None
        };
        TriggerFields {
            channel: SEMAPHORE.get(snd) as u32,
            action,
            signal: kind & SIGNAL != 0,
            flush: kind & FLUSH != 0,
            concurrent: kind == 0 && CONCURRENT.get(snd) != 0,
        }
    }
}
