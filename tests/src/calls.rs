//! Kernels for what a script cannot say: many callers at once, raw FIFOs, and direct memory.

use crate::transfers::BY_TRIGGER;
use outrigger_device::{
    Block, Caller, Comm, Counter, Fault, Fifo, Gfd, Memory, ProxyTrigger, Rank, Signal, Warp,
    Window, grid, internal, kernel, shared,
};

/// Two ranks pass `len` elements back and forth, each adding 1 to all of them.
#[kernel(max_threads = 1024)]
pub fn ping_pong(
    comm: Comm,
    queue: u32,
    rounds: u32,
    len: usize,
    ball: Window<u32>,
) -> Result<(), Fault> {
    let (port, gin) = (comm.port(comm.next(), 0).by(Block), comm.gin(0).by(Block));
    for turn in 0..2 * rounds {
        if turn % 2 == comm.rank().0 {
            Block.share(len).for_each(|index| ball.set(index, ball.get(index) + 1));
            match queue {
                BY_TRIGGER => port.put_with_signal(ball.at(0), ball.span(0, len))?,
                _ => {
                    gin.put(comm.next(), ball.at(0), ball.span(0, len)).signal(Signal(0)).post()?
                }
            }
        } else if queue == BY_TRIGGER {
            port.wait()?
        } else {
            gin.wait_next(Signal(0), 1)?
        }
    }
    Ok(())
}

/// The grid's threads share `messages`, and note where each went.
#[kernel]
pub fn push_all(
    _: Comm,
    fifo: Fifo,
    messages: Memory<ProxyTrigger>,
    positions: Memory<u64>,
) -> Result<(), Fault> {
    let mut last = None;
    for index in grid::share(messages.len()) {
        let position = fifo.push(messages.get(index))?;
        positions.set(index, position);
        last = Some(position);
    }
    last.map_or(Ok(()), |position| fifo.sync(position))
}

/// Pushes `count` messages, and does not wait for the handler.
#[kernel]
pub fn push_and_go(_: Comm, fifo: Fifo, count: u64) -> Result<(), Fault> {
    (0..count).try_for_each(|fst| fifo.push(ProxyTrigger { fst, snd: 0 }).map(drop))
}

/// Leaves a question in word 0 and pushes. The handler answers in word 2 once word 1 is set.
#[kernel]
pub fn ask_the_host(
    _: Comm,
    fifo: Fifo,
    words: Memory<u64>,
    seen: Memory<u64>,
) -> Result<(), Fault> {
    words.set(0, 42);
    let position = fifo.push(ProxyTrigger::default())?;
    seen.set(0, fifo.poll(position)?.into());
    words.atomic_store(1, 1);
    fifo.sync(position)?;
    seen.set(1, words.get(2));
    seen.set(2, fifo.poll(position)?.into());
    Ok(())
}

/// Each thread of the other ranks adds its rank's operand to rank 0's word `each` times. Rank 0's
/// threads add 1 until they are done, and count that in word 1.
#[kernel]
pub fn pile_on(
    comm: Comm,
    each: u32,
    own_atomics: u32,
    operands: Memory<i64>,
    words: Window<i64>,
) -> Result<(), Fault> {
    let (owner, gin, port) = (Rank(0), comm.gin(0), comm.port(Rank(0), 0));
    gin.by(Block).barrier(comm.world())?;
    let (owning, mut round) = (comm.rank() == owner, 0);
    while round < each || owning && gin.read_signal(Signal(0))? < comm.ranks() as u64 - 1 {
        let operand = if owning { 1 } else { operands.get(comm.rank().index()) };
        if owning && own_atomics != 0 {
            words.atomic_add(0, operand);
        } else if round >= each {
            continue;
        } else if round % 2 == 0 {
            port.atomic_add(words.at(0), operand)?;
        } else {
            gin.atomic_add(owner, words.at(0), operand).post()?;
        }
        round += 1;
    }
    port.by(Block).flush()?;
    if owning {
        words.atomic_add(1, round.into());
    } else {
        gin.by(Block).signal(owner, Signal(0)).post()?;
    }
    gin.by(Block).barrier(comm.world())
}

/// What job `job` of [`diverge`] does: a peer, and one of five calls.
#[inline(always)]
pub fn choice(job: usize, ranks: usize) -> (u32, u32) {
    let mixed = (job as u32 + 1).wrapping_mul(0x9e37_79b9);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 8;
    (mixed / 5 % ranks as u32, mixed % 5)
}

/// The lanes of a warp take different branches, to different peers. `to` has a row for each rank.
#[kernel(max_threads = 256)]
pub fn diverge(
    comm: Comm,
    from: Window<i64>,
    to: Window<i64>,
    signals: Memory<u64>,
) -> Result<(), Fault> {
    let gin = comm.gin(grid::block());
    for job in grid::share(from.len()) {
        let (peer, call) = choice(job, comm.ranks());
        let (peer, place) = (Rank(peer), to.at(comm.rank().index() * from.len() + job));
        let port = comm.port(peer, grid::block());
        match call {
            0 => port.put(place, from.span(job, 1))?,
            1 => port.atomic_add(place, from.get(job))?,
            2 => gin.put(peer, place, from.span(job, 1)).signal(Signal(0)).post()?,
            3 => gin.put_value(peer, place, from.get(job)).signal_add(Signal(0), 1000).post()?,
            _ => {}
        }
    }
    for peer in 0..comm.ranks() {
        comm.port(Rank(peer as u32), grid::block()).by(Block).flush()?;
    }
    gin.by(Block).barrier(comm.world())?;
    signals.set(grid::block(), gin.read_signal(Signal(0))?);
    Ok(())
}

/// Each warp fills its own rows and puts them, with a descriptor of its own in shared memory.
#[kernel]
pub fn warps_put_rows(comm: Comm, from: Window<u32>, to: Window<u32>) -> Result<(), Fault> {
    let (warp, warps) = (grid::thread() / 32, grid::threads().div_ceil(32));
    let (gin, row) = (comm.gin(0).by(Warp), from.len() / warps);
    Warp.share(row).map(|at| warp * row + at).for_each(|at| from.set(at, at as u32 + 1));
    gin.put(comm.next(), to.at(warp * row), from.span(warp * row, row))
        .built_in(shared!([Gfd; 32]).slice(warp..warp + 1))
        .signal(Signal(0))
        .post()?;
    gin.wait_signal(Signal(0), warps as u64)
}

/// Every thread signals the next rank `each` times, and never flushes.
#[kernel]
pub fn signal_often(comm: Comm, queue: u32, each: u32) -> Result<(), Fault> {
    for _ in 0..each {
        match queue {
            BY_TRIGGER => comm.port(comm.next(), 0).signal()?,
            _ => comm.gin(0).signal(comm.next(), Signal(0)).post()?,
        }
    }
    Ok(())
}

/// Every thread uses up the previous rank's signals until there are none, and counts them.
#[kernel]
pub fn count_polls(comm: Comm, count: Memory<u64>) -> Result<(), Fault> {
    let mut mine = 0;
    while comm.port(comm.previous(), 0).poll()? {
        mine += 1;
    }
    count.atomic_add(0, mine);
    Ok(())
}

/// One thread puts each element in turn, with a signal and a counter, and lets the proxy run between.
#[kernel]
pub fn trickle(
    comm: Comm,
    aggregate: u32,
    from: Window<u32>,
    to: Window<u32>,
) -> Result<(), Fault> {
    let gin = comm.gin(0);
    for at in 0..from.len() {
        let post = gin.put(comm.next(), to.at(at), from.span(at, 1));
        let post = post.signal(Signal(0)).counter(Counter(0));
        if aggregate != 0 { post.aggregate() } else { post }.post()?;
        comm.check()?;
    }
    gin.flush()?;
    gin.wait_next(Signal(0), from.len() as u64)
}

/// Every thread promises that there is room, whether there is or not.
#[kernel]
pub fn promise_room(
    comm: Comm,
    patience: outrigger_device::Limit,
    window: Window<u64>,
) -> Result<(), Fault> {
    let gin = comm.gin(0).with_limit(patience);
    for at in grid::share(window.len()) {
        let post = gin.put(comm.next(), window.at(at), window.span(0, window.len() - at));
        post.skip_credit_check().post()?;
    }
    gin.by(Block).flush()
}

/// Pushes or posts any bits to the next rank if `sender` is this rank, then waits for the fault.
#[kernel]
pub fn send_raw(
    comm: Comm,
    sender: Rank,
    queue: u32,
    bits: Memory<Gfd>,
    fault: Memory<u64>,
    _held: Window<u8>,
) {
    let (gin, gfd) = (comm.gin(0), bits.get(0));
    let trigger = ProxyTrigger { fst: gfd.0[0], snd: gfd.0[1] };
    let result = comm.gin(1).barrier(comm.world()).and_then(|()| match queue {
        _ if comm.rank() != sender => Ok(()),
        BY_TRIGGER => internal::push_unchecked(comm.port(comm.next(), 0), trigger),
        _ => internal::post_unchecked(gin, comm.next(), gfd),
    });
    let result = result.and_then(|()| comm.wait_until(|| false));
    fault.set(0, result.map_or_else(Fault::to_bits, |()| 0));
}

#[kernel]
pub fn tell_handle(_: Comm, window: Window<u8>, handle: Memory<u64>) {
    handle.set(0, internal::window_handle(window));
}

/// Stores this rank's number plus 1 straight into every mapped part, and notes the parts' lengths.
#[kernel]
pub fn store_directly(comm: Comm, window: Window<u32>, lengths: Memory<i64>) -> Result<(), Fault> {
    for peer in grid::share(lengths.len()) {
        let part = window.on(Rank(peer as u32));
        lengths.set(peer, part.map_or(-1, |part| part.len() as i64));
        part.inspect(|part| part.set(comm.rank().index(), comm.rank().0 + 1));
    }
    outrigger_device::fence(outrigger_device::Scope::System);
    comm.gin(0).by(Block).barrier(comm.world())
}

/// Lists a stride through the world or through this host: its members, then each rank's place in it.
#[kernel]
pub fn list_team(comm: Comm, same_host: u32, first: usize, stride: usize, list: Memory<i32>) {
    let whole = if same_host != 0 { comm.same_host() } else { comm.world() };
    let team = whole.strided(first, stride, whole.size().saturating_sub(first).div_ceil(stride));
    for index in 0..comm.ranks() {
        list.set(index, if index < team.size() { team.member(index).0 as i32 } else { -1 });
        let place = team.index_of(Rank(index as u32));
        list.set(comm.ranks() + index, place.map_or(-1, |place| place as i32));
    }
}

/// Each block fills two static arrays and its dynamic one, and then reads them all backwards.
#[kernel]
pub fn use_shared_memory(_: Comm, out: Memory<u32>) {
    let arrays = (shared!([u32; 100]), shared!([u32; 100]), shared!([u32]));
    let (salt, len) = (grid::block() as u32 * 1_000_000, 200 + arrays.2.len());
    let find = |at: usize| match at {
        ..100 => (arrays.0, at),
        100..200 => (arrays.1, at - 100),
        _ => (arrays.2, at - 200),
    };
    Block.share(len).for_each(|at| find(at).0.set(find(at).1, salt + at as u32));
    Block.sync();
    for at in Block.share(len) {
        let (array, index) = find(len - 1 - at);
        out.set(grid::block() * len + at, array.get(index));
    }
}

/// Each thread writes a ballot, a sum, two shuffles and two votes.
#[kernel]
pub fn warp_operations(_: Comm, out: Memory<[u64; 6]>) {
    let thread = grid::thread();
    let neighbour = (grid::lane() + 1) % Warp.size();
    let row = [
        Warp.ballot(thread.is_multiple_of(3)).into(),
        Warp.sum(thread as u32).into(),
        Warp.shuffle(thread as u16, neighbour).into(),
        Warp.shuffle((thread as u64) << 40 | 7, 0),
        Warp.any(thread == 40).into(),
        Block.any(thread == 40).into(),
    ];
    out.set(thread, row);
}

/// Gives a put to this rank two signals (0), a signal and an add (1), or two counters.
#[kernel]
pub fn overfill(comm: Comm, how: u32, words: Window<u32>) -> Result<(), Fault> {
    let put = comm.gin(0).put_value(comm.rank(), words.at(0), 1);
    match how {
        0 => put.signal(Signal(0)).signal(Signal(1)),
        1 => put.signal(Signal(0)).signal_add(Signal(1), 2),
        _ => put.counter(Counter(0)).counter(Counter(1)),
    }
    .post()
}

/// Leaves the first element and the length of five kinds of slice of `values`.
#[kernel]
pub fn slice_every_way(_: Comm, values: Memory<u32>, found: Memory<[u32; 2]>) {
    let slices = [
        values.slice(..),
        values.slice(2..),
        values.slice(..3),
        values.slice(1..=2),
        values.slice(3..4),
    ];
    for (index, slice) in slices.into_iter().enumerate() {
        found.set(index, [slice.get(0), slice.len() as u32]);
    }
}
