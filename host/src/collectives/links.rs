//! The plan and the launch of a batch of sends and receives.

use super::launch::{self, Bytes, WindowArgument};
use super::scratch::{Scratch, TableKey};
use crate::backend::Code;
use crate::comm::untyped::UntypedBuffer;
use crate::error::Result;
use crate::inner::CommInner;
use crate::launch::pending::Pending;
use crate::settings::Algorithm;
use crate::window::registration::Registration;
use bytemuck::cast_slice;
use outrigger_kernels::bracket::Ending;
use outrigger_kernels::collectives::{Link, Message, Route, exchange};
use outrigger_shared::Rank;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A block copies about this much in the time that a round takes anyway, so less is not worth a lane.
const MIN_SHARE: usize = 16 << 10;
/// An offer that is declined costs a round trip, which is little only beside this many bytes.
const MIN_OFFERED: usize = 64 << 10;

/// A batch's messages, and the windows in which its peers' may be read.
#[derive(Default)]
pub(super) struct Queues {
    /// For each peer, what it receives and what it sends, in order.
    pub messages: BTreeMap<(Rank, bool), Vec<Message>>,
    /// The first two that its own messages lie in.
    windows: SmallVec<[(u32, Arc<Registration>); 2]>,
}

impl Queues {
    /// Notes `buffer`'s window, if it has one. Returns its number, or 0, and the buffer's offset.
    pub fn locate(&mut self, inner: &CommInner, buffer: &UntypedBuffer) -> (u64, u64) {
        let may_offer = buffer.bytes() >= MIN_OFFERED
            && inner.resources.placement.is_all_mapped()
            && !matches!(inner.resources.settings.algorithm, Algorithm::Staged | Algorithm::Proxy);
        let is_auto = inner.resources.settings.algorithm == Algorithm::Auto;
        if may_offer && is_auto && launch::is_addressable(inner, &buffer.allocation) {
            return (Message::BY_ADDRESS, buffer.span.start);
        }
        let found = may_offer.then(|| launch::common_window(inner, &buffer.window)).flatten();
        let Some((number, window)) = found else { return (0, 0) };
        let offset = buffer.span.start - window.allocation.address;
        if self.windows.len() < 2 && self.windows.iter().all(|(known, _)| *known != number) {
            self.windows.push((number, window));
        }
        (number.into(), offset)
    }

    /// The one call that moves all the messages. It must be made to hold their memory.
    pub fn launch(&self, inner: &Arc<CommInner>) -> Result<Pending> {
        let scratch = Scratch::of(inner)?;
        let lanes = scratch.geometry.lanes;
        let table = Bytes::of_table(scratch.table(&inner.device, self.key(), || self.cut(lanes))?);
        let links = self.messages.values().map(|queue| lanes_of(queue, lanes)).sum();
        let is_direct = inner.resources.settings.algorithm != Algorithm::Proxy;
        let posts = !inner.resources.placement.is_all_mapped() || !is_direct;
        let mut route = Route::new(scratch.geometry, links, is_direct, !posts);
        let [first, second] = [0, 1].map(|index| {
            let window = self.windows.get(index);
            route.windows[index] = window.map_or(0, |(number, _)| *number);
            WindowArgument(window.map_or(&scratch.library.reservation, |(_, it)| it).clone())
        });
        // SAFETY: the caller makes the call hold every message's memory.
        let kernel = unsafe { exchange() };
        let first_share = |message: &Message| share_of(message, lanes).min(message.bytes);
        let longest = self.messages.values().flatten().map(first_share).max().unwrap_or(0);
        let grid = launch::copying_grid(inner, Code::of(kernel), links, longest, posts)?;
        let arguments = (Ending::default(), route, &scratch, table, first, second);
        let mut pending =
            Pending::of_kernel(inner, Some(&scratch.library), kernel, grid, arguments)?;
        if !posts {
            pending.allow_ending();
        }
        Ok(pending)
    }

    fn key(&self) -> TableKey {
        let size = |queue: &Vec<Message>| size_of::<[usize; 3]>() + size_of_val(&queue[..]);
        let mut key = Vec::with_capacity(self.messages.values().map(size).sum());
        for (&(peer, sends), queue) in &self.messages {
            key.extend_from_slice(cast_slice(&[peer.index(), sends.into(), queue.len()]));
            key.extend_from_slice(cast_slice(queue));
        }
        TableKey::Messages(key)
    }

    /// The links, and then their shares: a lane has one of every message that is long enough.
    fn cut(&self, lanes: usize) -> Vec<u8> {
        let (mut links, mut shares) = (Vec::new(), Vec::new());
        for (&(peer, sends), queue) in &self.messages {
            for lane in 0..lanes_of(queue, lanes) {
                let first = shares.len() as u32;
                shares.extend(queue.iter().filter_map(|message| {
                    let share = share_of(message, lanes);
                    let start = lane * share;
                    (lane == 0 || start < message.bytes).then(|| Message {
                        address: message.address + start as u64,
                        bytes: share.min(message.bytes - start),
                        offset: message.offset + start as u64,
                        ..*message
                    })
                }));
                let end = shares.len() as u32;
                links.push(Link { peer, lane: lane as u16, sends: sends.into(), first, end });
            }
        }
        [cast_slice(&links), cast_slice(&shares)].concat()
    }
}

fn share_of(message: &Message, lanes: usize) -> usize {
    message.bytes.div_ceil(lanes).next_multiple_of(512).max(MIN_SHARE)
}

/// How many of the `lanes` have a share of any message. The first has one of all.
fn lanes_of(queue: &[Message], lanes: usize) -> usize {
    queue.iter().map(|it| it.bytes.div_ceil(share_of(it, lanes))).fold(1, usize::max)
}
