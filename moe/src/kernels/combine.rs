//! The combine kernel.

use super::faults::{OTHER_TOKENS, TOO_FEW_ROWS, TOO_MANY_NETWORK_ROWS};
use super::geometry::Geometry;
use super::link::{Link, region};
use super::relay;
use super::round::{EACH_CHOICE, VALUES, WEIGHTS};
use super::route::{CHOSEN, FIRST_OF_RANK, MOST_TOKENS, OWN_TOKENS, Pairs, ROWS, Route};
use super::rows::{self, COPY_CHUNK, Part, SUM_CHUNK, block_share, grid_share, row};
use super::{NONE, RECEIVE, SEND};
use bytemuck::{Pod, Zeroable};
use core::convert::identity;
use outrigger_device::prelude::*;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub steps: u32,
    pub form: u32,
    /// Those of the output.
    pub tokens: u32,
    /// Those that were given.
    pub rows: u32,
}

/// `weights` has one for each of this rank's choices in the form [`EACH_CHOICE`], and one for each
/// row in the form [`WEIGHTS`]. What a call does not use is empty. The grid runs all at once.
#[kernel(max_threads = 512, instances(combine_mapped = <false>, combine_network = <true>))]
pub fn combine<const NETWORK: bool>(
    comm: Comm,
    geometry: Geometry,
    call: Call,
    window: Window<u8>,
    route: Memory<u32>,
    rows: Memory<u128>,
    weights: Memory<f32>,
    row_values: Memory<f32>,
    output: Memory<u128>,
    choice_values: Memory<f32>,
) -> Result<(), Fault> {
    let link = Link::<NETWORK> { comm, window, geometry };
    let route = Route { words: route, geometry };
    let most_tokens = read_route(comm, call, route);
    let round = link.begin(call.form, call.steps)?;
    if call.steps & SEND != 0 {
        let pairs = Pairs::new(most_tokens, link.ranks());
        return_rows(link, call, route, pairs, rows, weights);
        if call.form & VALUES != 0 {
            return_values(link, route, pairs, row_values);
        }
        if is_relayed(link, call) {
            comm.sync_grid()?;
            link.check()?;
            link.meet_host(round)?;
            relay::forward(link, most_tokens);
        }
        link.end_send(round, call.form, call.tokens)?;
    }
    if call.steps & RECEIVE != 0 {
        link.wait(round, call.form)?;
        sum_returns(link, call, route, weights, output);
        if call.form & VALUES != 0 {
            collect_values(link, route, choice_values);
        }
    }
    Ok(())
}

/// Returns the most tokens of any rank. If the call does not fit the route, it faults the job.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub(super) fn read_route(comm: Comm, call: Call, route: Route) -> u32 {
    let head = route.words.cast::<Vector<u32, 4>>().get(0);
    if grid::thread() == 0 {
        if head[OWN_TOKENS] != call.tokens {
            comm.abort_with(OTHER_TOKENS, [head[OWN_TOKENS].into(), call.tokens.into()]);
        } else if head[ROWS] > call.rows {
            comm.abort_with(TOO_FEW_ROWS, [head[ROWS].into(), call.rows.into()]);
        }
    }
    head[MOST_TOKENS]
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn is_relayed<const NETWORK: bool>(link: Link<NETWORK>, call: Call) -> bool {
    link.has_relays() && call.form & EACH_CHOICE == 0
}

/// Sends back each row, or the sum of each token's rows in the place of the first.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn return_rows<const NETWORK: bool>(
    link: Link<NETWORK>,
    call: Call,
    route: Route,
    pairs: Pairs,
    rows: Memory<u128>,
    weights: Memory<f32>,
) {
    let (geometry, pieces) = (link.geometry, link.geometry.pieces());
    // The warp that posts a row must have written all of it.
    let parts = if NETWORK { 1 } else { Part::count_for(pairs.total, pieces.div_ceil(COPY_CHUNK)) };
    for job in block_share(pairs.turns() * parts) {
        let (turn, part) = Part::of_job(job, parts);
        let Some((pair, home, token)) = pairs.of_turn(turn) else { continue };
        let (is_direct, mut slot) = (link.is_direct(home), NONE);
        let memory = if is_direct { link.part(home) } else { *link.window };
        let (own_row, mut choices) = route.rows_by_lane(pair);
        let is_weighted = call.form & WEIGHTS != 0 && own_row != NONE;
        let own_weight = if is_weighted { weights.get(own_row as usize) } else { 1.0 };
        while choices != 0 {
            let k = choices.trailing_zeros();
            let terms = if call.form & EACH_CHOICE != 0 { 1 << k } else { choices };
            choices &= !terms;
            let mut offset = geometry.return_row(token, k);
            if !is_direct {
                let Some(staged) = claim_staged_row(link) else { break };
                offset = geometry.staging + staged as usize * geometry.row_bytes();
                slot = relay::slot(staged, k);
            }
            let to = region(memory, offset, pieces);
            let term = identity(
                #[inline(always)]
                |k: u32| {
                    let index = Warp.shuffle(own_row, k as usize);
                    (row(rows, index, pieces), Warp.shuffle(own_weight, k as usize))
                },
            );
            if terms.is_power_of_two() {
                rows::scale(to, term(k), part);
            } else {
                rows::sum(to, terms, part, term);
            }
            if !is_direct && !is_relayed(link, call) {
                post_row(link, home, geometry.return_row(token, k), offset);
            }
        }
        if !is_direct && is_relayed(link, call) && grid::lane() == 0 {
            relay::slot_of(link, link.me(), pair).set(0, slot);
        }
    }
}

/// For a warp.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn claim_staged_row<const NETWORK: bool>(link: Link<NETWORK>) -> Option<u32> {
    let room = u64::from(link.geometry.staged_rows);
    let staged = Warp.shuffle(if grid::lane() == 0 { link.claim_staged_row() } else { 0 }, 0);
    if staged >= room {
        link.comm.abort_with(TOO_MANY_NETWORK_ROWS, [room, 0]);
    }
    (staged < room).then_some(staged as u32)
}

/// Puts a row that the calling warp has written.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub(super) fn post_row<const NETWORK: bool>(
    link: Link<NETWORK>,
    home: u32,
    to: usize,
    from: usize,
) {
    Warp.sync();
    if grid::lane() == 0 {
        link.put(home, to, from, link.geometry.row_bytes());
    }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn return_values<const NETWORK: bool>(
    link: Link<NETWORK>,
    route: Route,
    pairs: Pairs,
    values: Memory<f32>,
) {
    let top_k = link.geometry.top_k.max(1);
    for index in Block.share((pairs.turns() * top_k) as usize) {
        let (turn, k) = (index as u32 / top_k, index as u32 % top_k);
        let Some((pair, home, token)) = pairs.of_turn(turn) else { continue };
        let row = route.rows(pair).get(k as usize);
        if row == NONE {
            continue;
        }
        let offset = link.geometry.returned_values + 4 * (token * top_k + k) as usize;
        let value = values.get(row as usize);
        if link.is_direct(home) {
            region(link.part(home), offset, 1).set(0, value);
        } else {
            let to = link.window.at(offset).cast();
            // As with `Link::put`, a failure ends the kernel later.
            let _ = link.comm.gin(0).put_value(Rank(home), to, value).aggregate().post();
        }
    }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn sum_returns<const NETWORK: bool>(
    link: Link<NETWORK>,
    call: Call,
    route: Route,
    weights: Memory<f32>,
    output: Memory<u128>,
) {
    let (geometry, pieces) = (link.geometry, link.geometry.pieces());
    let returns = region(*link.window, geometry.returns, geometry.choices() * pieces);
    let is_each_choice = call.form & EACH_CHOICE != 0;
    let parts = Part::count_for(call.tokens, pieces.div_ceil(SUM_CHUNK));
    for job in grid_share(call.tokens * parts) {
        // The last returns to be written are the likeliest to be in the cache.
        let (token, part) = Part::of_job(call.tokens * parts - 1 - job, parts);
        let terms = route.masks(token).get(if is_each_choice { CHOSEN } else { FIRST_OF_RANK });
        let first = token * geometry.top_k;
        let is_weighted = is_each_choice && (grid::lane() as u32) < geometry.top_k;
        let own_weight = if is_weighted { weights.get(first as usize + grid::lane()) } else { 1.0 };
        rows::sum(
            row(output, token, pieces),
            terms,
            part,
            #[inline(always)]
            |k| (row(returns, first + k, pieces), Warp.shuffle(own_weight, k as usize)),
        );
    }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn collect_values<const NETWORK: bool>(link: Link<NETWORK>, route: Route, values: Memory<f32>) {
    let top_k = link.geometry.top_k.max(1);
    let returned = region(*link.window, link.geometry.returned_values, values.len());
    for index in grid::share(values.len()) {
        let (token, k) = (index as u32 / top_k, index as u32 % top_k);
        let is_chosen = route.masks(token).get(CHOSEN) >> k & 1 != 0;
        values.set(index, if is_chosen { returned.get(index) } else { 0.0 });
    }
}
