//! What a rank keeps for its collectives: their window, and the tables that their kernels read.

use super::scheduled::{self, Schedules};
use crate::backend::Device;
use crate::error::Result;
use crate::inner::CommInner;
use crate::inner::library::{Library, LibraryStall, LibraryState};
use crate::memory::allocation::{Allocation, Location};
use outrigger_kernels::collectives::scheduled::Layout;
use outrigger_kernels::collectives::{Collective, Difference, Geometry, Stall};
use parking_lot::Mutex;
use std::any::Any;
use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

const LIBRARY: &str = "outrigger::collectives";
const MAX_TABLES_KEPT: usize = 64;

/// What a table is known by.
#[derive(PartialEq)]
pub(super) enum TableKey {
    Contents(Vec<u8>),
    /// A batch's queues, which are far shorter than the table that is made of them.
    Messages(Vec<u8>),
}

/// The first `bytes` of an allocation.
#[derive(Clone)]
pub(super) struct Table {
    pub allocation: Arc<Allocation>,
    pub bytes: u64,
}

pub(crate) struct State {
    pub geometry: Geometry,
    /// The size of the window.
    pub bytes: usize,
    window: Arc<Allocation>,
    /// Made by the first call that needs them.
    pub schedules: OnceLock<Schedules>,
    /// The most recently used first.
    tables: Mutex<VecDeque<(TableKey, Table)>>,
}

/// The collectives' library on one rank. The job's first collective makes it on every rank, so a
/// send waits for no other rank's program, nor one thread's first rank for its second.
pub(crate) struct Scratch {
    pub library: Arc<Library>,
    state: Arc<State>,
}

impl Scratch {
    pub fn of(inner: &CommInner) -> Result<Self> {
        let geometry = Geometry::new(inner.resources.settings.ranks as usize);
        let is_scheduled = scheduled::is_needed(inner);
        let bytes = if is_scheduled { Layout::new(geometry).bytes() } else { geometry.bytes() };
        let library = inner.library(LIBRARY, bytes as u64)?;
        let state: Arc<dyn Any + Send + Sync> = library
            .state
            .get_or_init(|| {
                inner.resources.faults.explainers.lock().push(|fault, code, values| {
                    Difference::new(fault, code, values).map(|difference| difference.to_string())
                });
                let window = library.reservation.allocation.clone();
                Arc::new(State {
                    geometry,
                    bytes,
                    window,
                    schedules: OnceLock::new(),
                    tables: Mutex::default(),
                })
            })
            .clone();
        Ok(Self {
            library,
            state: state.downcast().expect("only the collectives have this library"),
        })
    }
}

impl Deref for Scratch {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl State {
    /// Memory with what `contents` gives, which does not change while it is held. A call that is
    /// repeated gets the same again, so it neither copies nor changes its graph.
    pub(super) fn table(
        &self,
        device: &Device,
        key: TableKey,
        contents: impl FnOnce() -> Vec<u8>,
    ) -> Result<Table> {
        let mut tables = self.tables.lock();
        let known = tables.iter().position(|(known, _)| *known == key);
        let table = match known.and_then(|index| tables.remove(index)) {
            Some((_, table)) => table,
            None => {
                let contents = contents();
                let oldest = (tables.len() == MAX_TABLES_KEPT).then(|| tables.pop_back()).flatten();
                let (bytes, mut spare) =
                    (contents.len() as u64, oldest.map(|(_, table)| table.allocation));
                let is_free =
                    |it: &mut Arc<Allocation>| it.bytes >= bytes && Arc::get_mut(it).is_some();
                let allocation = match spare.take_if(is_free) {
                    Some(allocation) => allocation,
                    None => Arc::new(device.allocate(bytes.next_power_of_two(), Location::Gpu)?),
                };
                // SAFETY: the allocation is large enough, and no launch holds it.
                unsafe { device.write(allocation.address, Location::Gpu, &contents) }?;
                Table { allocation, bytes }
            }
        };
        tables.push_front((key, table.clone()));
        Ok(table)
    }
}

impl LibraryState for State {
    fn describe_stall(&self, device: &Device) -> Option<LibraryStall> {
        let mut stall = Stall(0);
        // SAFETY: the window starts with that word.
        unsafe {
            device.read(self.window.address, Location::Gpu, bytemuck::bytes_of_mut(&mut stall))
        }
        .ok()?;
        let (call, peer) = stall.parts()?;
        let deadlock_hint = match call {
            Collective::Send | Collective::Receive => {
                "; sends and receives that wait for each other must be in one group, with no other call between them"
            }
            _ => "",
        };
        let description = format!(
            "on the collectives' own context and signals, this rank's {call} was waiting for rank {peer}"
        );
        Some(LibraryStall { description, peer, deadlock_hint })
    }
}
