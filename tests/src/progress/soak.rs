//! Rounds of every kind of operation between two ranks, with every byte checked.
//!
//! Each block works with the peer's block of the same number, on rows of one cell for each thread.
//! A cell is zero before its operation, so one that is lost, made twice or too wide shows.

use super::stamp;
use outrigger_device::{Block, Comm, Counter, Fault, Memory, Signal, Window, grid, kernel};

pub type Cell = [u64; 2];

/// Words of the tally.
pub const OPERATIONS: usize = 0;
pub const RIGHT_CELLS: usize = 1;
/// Operations posted with a signal and a counter, and what those two have reached.
pub const NOTICES: usize = 2;
pub const SIGNALLED: usize = 3;
pub const COUNTED: usize = 4;
pub const TALLY_WORDS: usize = 5;

const NOTICE: Signal = Signal(0);
const SENT: Counter = Counter(0);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// One put for the whole row.
    Row,
    TriggerPut,
    TriggerAdd,
    Put,
    NoticedPut,
    Value,
    Get,
    Add,
}

/// The operation of this thread's cell in `row`, and how many of the cell's bytes it moves.
#[inline(always)]
fn plan(round: u64, row: usize) -> (Kind, usize) {
    let some = 1 + (round as usize + row + grid::thread()) % size_of::<Cell>();
    match (round as u32 + row as u32 + grid::thread() as u32 / 32) % 10 {
        _ if row == 0 => (Kind::Row, size_of::<Cell>()),
        0..4 => (Kind::TriggerPut, some),
        4 => (Kind::TriggerAdd, 8),
        5 => (Kind::Put, some),
        6 => (Kind::NoticedPut, some),
        7 => (Kind::Value, 8),
        8 => (Kind::Get, some),
        _ => (Kind::Add, 8),
    }
}

#[inline(always)]
fn contents(round: u64, rank: u32, cell: usize) -> Cell {
    [stamp(round, rank, 2 * cell), stamp(round, rank, 2 * cell + 1)]
}

#[inline(always)]
fn low_bytes(word: u64, bytes: usize) -> u64 {
    if bytes >= 8 { word } else { word & ((1 << (8 * bytes)) - 1) }
}

/// Runs the rounds `rounds[0]..rounds[1]`, and adds to the tally.
#[kernel(max_threads = 512)]
pub fn churn(
    comm: Comm,
    rounds: [u64; 2],
    tally: Memory<u64>,
    from: Window<Cell>,
    to: Window<Cell>,
) -> Result<(), Fault> {
    let (peer, lane) = (comm.next(), grid::block() % comm.contexts());
    let (gin, port, meeting) =
        (comm.gin(lane), comm.port(peer, lane), Signal(1 + grid::block() as u32));
    let rows = from.len() / grid::global_threads();
    let cell_in = |row| (grid::block() * rows + row) * grid::threads() + grid::thread();
    let (mut operations, mut right, mut notices) = (0, 0, 0);
    for half in 2 * rounds[0]..2 * rounds[1] {
        let round = half / 2;
        for row in (0..rows).filter(|_| half % 2 == 0) {
            from.set(cell_in(row), contents(round, comm.rank().0, cell_in(row)));
        }
        for row in (0..rows).filter(|_| half % 2 == 1) {
            let (cell, (kind, bytes)) = (cell_in(row), plan(round, row));
            if kind == Kind::Row && grid::thread() != 0 {
                continue;
            }
            let bytes = if kind == Kind::Row { bytes * grid::threads() } else { bytes };
            let (target, word) = (to.at(cell), from.get(cell)[0]);
            let source = from.cast::<u8>().span(cell * size_of::<Cell>(), bytes);
            match kind {
                Kind::Row | Kind::TriggerPut => port.put(target.cast(), source),
                Kind::TriggerAdd => port.atomic_add(target.cast(), word as i64),
                _ => match kind {
                    Kind::Put => gin.put(peer, target.cast(), source),
                    Kind::NoticedPut => {
                        gin.put(peer, target.cast(), source).signal(NOTICE).counter(SENT)
                    }
                    Kind::Value => gin.put_value(peer, target.cast(), word),
                    Kind::Get => gin.get(peer, target.cast(), source),
                    _ => gin.atomic_add(peer, target.cast(), word as i64),
                }
                .post(),
            }?;
            operations += 1;
            notices += u64::from(kind == Kind::NoticedPut);
        }
        // The first meeting of a round says that the cells are ready, the second that all has landed.
        port.by(Block).flush()?;
        gin.by(Block).flush()?;
        gin.by(Block).signal(peer, meeting).post()?;
        gin.by(Block).wait_next(meeting, 1)?;
        operations += u64::from(grid::thread() == 0);
        for row in (0..rows).filter(|_| half % 2 == 1) {
            let (cell, (_, bytes)) = (cell_in(row), plan(round, row));
            let ([low, high], got) = (contents(round, peer.0, cell), to.get(cell));
            let high = low_bytes(high, bytes.saturating_sub(8));
            right += u64::from(got[0] == low_bytes(low, bytes) && got[1] == high);
            to.set(cell, [0; 2]);
        }
    }
    tally.atomic_add(OPERATIONS, operations);
    tally.atomic_add(RIGHT_CELLS, right);
    tally.atomic_add(NOTICES, notices);
    Ok(())
}

/// Adds every context's notices to the tally.
#[kernel]
pub fn count_notices(comm: Comm, tally: Memory<u64>) -> Result<(), Fault> {
    for context in grid::share(comm.contexts()) {
        tally.atomic_add(SIGNALLED, comm.gin(context).read_signal(NOTICE)?);
        tally.atomic_add(COUNTED, comm.gin(context).read_counter(SENT)?);
    }
    Ok(())
}
