//! The words that change while a communicator runs. Each side writes to cache lines of its own.
//!
//! Nobody takes a reference to these: they exist for their offsets, which [`field!`](crate::field) gives.

use crate::fetch::FetchSlots;
use crate::limit::Limit;
use bytemuck::{Pod, Zeroable};
use static_assertions::const_assert_eq;

/// The address of a field of the structure at an address.
#[doc(hidden)]
#[macro_export]
macro_rules! field {
    ($address:expr, $type:ty, $($path:tt)+) => {
        $address + ::core::mem::offset_of!($type, $($path)+) as u64
    };
}

/// The most commands in one of the mover's batches.
pub const BATCH: usize = 1024;
/// The most commands that a mover reads ahead.
pub const MIRRORED: usize = 4 * BATCH;
/// The most resident mover blocks for one rank.
pub const MAX_MOVER_BLOCKS: usize = 32;

/// Where each lane's count of descriptors issued lies, from the start of the [`RankState`].
pub const ISSUED_OFFSET: u64 = size_of::<RankState>() as u64;
/// Those counts are padded with zeros to a multiple of this many, which one warp reads at once.
pub const COUNTS_AT_ONCE: u32 = 128;

/// A value alone on a cache line of the GPU, which is two of the host's.
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// A trigger FIFO's words in GPU memory.
#[repr(C)]
pub struct FifoState {
    /// Positions claimed.
    pub head: Line<u64>,
    /// A copy of the host's tail. A stale one only understates the room.
    pub replica: Line<u64>,
    /// Held by the one warp that reads the host's tail.
    pub refreshing: Line<u64>,
    /// How many cycles the host has lately taken to answer.
    pub pace: Line<u32>,
}

/// What the host fixes when it creates a rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// The address of the [`Mailbox`].
    pub mailbox: u64,
    /// The address of the mover's ring.
    pub ring: u64,

    /// The bound on waits.
    pub limit: Limit,
    /// How many lanes there are.
    pub lanes: u32,
    /// This rank.
    pub rank: u32,
    /// 1 if a peer is outside this GPU's context, so that the mover fences at system scope.
    pub far: u32,
    /// A batch of more pieces than this asks for the boost.
    pub boost_above: u32,
    /// 1 if commands also come from the network, and not only from this rank's descriptors.
    pub networked: u32,
    /// Zero.
    pub padding: u32,
}

/// A batch's copies, as its helpers search them.
#[repr(C, align(128))]
pub struct CopyTable {
    /// The last of each 32 `ends`.
    pub row_ends: [u32; 32],
    /// The pieces in each command and all before it.
    pub ends: [u32; BATCH],
    /// The commands.
    pub commands: [[u64; 2]; BATCH],
}

/// A rank's words in GPU memory.
#[repr(C)]
pub struct RankState {
    /// Constant.
    pub settings: Line<Settings>,
    /// The first fault, or 0.
    pub fault: Line<u64>,
    /// Claimed by the thread that fills [`Mailbox::interrupted`].
    pub interrupted: u64,
    /// How often a producer found no room.
    pub stalls: u64,
    /// Grid barriers passed in the high half, and the arrivals at the next in the low.
    pub grid_barrier: Line<u64>,
    /// The port channels' FIFO.
    pub fifo: FifoState,
    /// A lock: nonzero while a mover serves the command ring.
    pub lease: u64,
    /// The ring's next command, when no mover holds it.
    pub position: u64,
    /// How many cycles the proxy has lately taken to answer a post, when no mover holds the ring.
    pub pace: u32,
    /// Launches with a resident mover that have ended, replayed ones included.
    pub stops: Line<u64>,
    /// Launches that have ended, replayed ones left out.
    pub launches: u64,
    /// The latest marked call: `launches` at its end in the high half, and its index plus 1 in the low.
    pub mark: u64,
    /// Descriptors whose sources are free, over all lanes.
    pub settled: u32,
    /// The blocks that have ended, of a kernel that reports its launch's end itself.
    pub ended_blocks: u32,
    /// The open batch's pieces in the high half, and the next unclaimed one in the low.
    pub claim: Line<u64>,
    /// The open batch's pieces that have been copied.
    pub finished: Line<u64>,
    /// The last boost that found nothing left to do.
    pub boost_closed: Line<u64>,
    /// How often each mover block has started.
    pub starts: [u64; MAX_MOVER_BLOCKS],
    /// The open batch.
    pub table: CopyTable,
    /// The leader's position when it last ran a full batch. Prefetching starts here.
    pub wanted: Line<u64>,
    /// The mirror holds the commands from `wanted` up to here.
    pub mirrored: Line<u64>,
    /// Commands that have been read ahead.
    pub mirror: [[u64; 2]; MIRRORED],
    /// The results of fetching atomics.
    pub fetches: FetchSlots,
}

/// What one thread was doing when it met a fault.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    /// A fault that names the operation and peer. Written last; 0 until then.
    pub fault: u64,
    /// The block in the high half, the thread in the low.
    pub thread: u64,
    /// The context in the high half; the signal, counter, channel, code or line in the low.
    pub id: u64,
    /// The value waited for, or the limit that was passed.
    pub wanted: u64,
    /// The value seen.
    pub seen: u64,
    /// The bound on its wait, if that timed out.
    pub limit: Limit,
    /// [`RankState::launches`] at the time. Later launches end at once, and hide which one failed.
    pub launches: u64,
}

/// How far [`Mailbox::host_nanos`] may be behind while the host runs.
pub const HOST_CLOCK_LAG_NANOS: u64 = 100_000_000;

/// Where the bits of the ranks that have closed lie, from the start of the [`Mailbox`]. A rank's is
/// set once it will post nothing more, and all that it posted has landed.
pub const CLOSED_RANKS_OFFSET: u64 = size_of::<Mailbox>() as u64;

/// A rank's words in pinned host memory.
#[repr(C)]
pub struct Mailbox {
    /// From the host: the fault that ends all waits, or 0.
    pub first_fault: Line<u64>,
    /// From the host: a clock that stands still while the process is suspended, or 0 if it keeps none.
    pub host_nanos: u64,
    /// From the host: nonzero once any bit at [`CLOSED_RANKS_OFFSET`] is set.
    pub any_closed: u64,
    /// From the host: triggers popped.
    pub tail: Line<u64>,
    /// From the mover: commands done.
    pub done: Line<u64>,
    /// From the mover: nonzero while it holds the ring. With the driver mover: while a replay runs.
    pub serving: Line<u64>,
    /// From the mover: changes when a batch is large enough for the boost.
    pub boost: Line<u64>,
    /// From a launch's end, in one store: the fault so far, and [`RankState::launches`].
    pub outcome: Line<[u64; 2]>,
    /// From a launch's end: [`RankState::stalls`].
    pub stalls: u64,
    /// From the thread that raised the rank's first fault.
    pub raised: Line<Note>,
    /// From the first thread whose wait a fault ended.
    pub interrupted: Line<Note>,
}

const_assert_eq!(size_of::<FifoState>(), 512);
const_assert_eq!(size_of::<Mailbox>(), 1280);
const_assert_eq!(size_of::<RankState>(), 113024);
