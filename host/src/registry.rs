//! A rank's windows, from their creation until every holder has let go.

use crate::backend::Device;
use crate::directory::{Access, CONTROL_SERIAL, Directory, Part, Peers};
use crate::error::{Error, Result};
use crate::region::{Export, Location, Region};
use crate::seat::Seat;
use crate::transport::{Extent, STAGING_SERIAL};
use outrigger_shared::handle::{WINDOW_SLOT_MASK, WindowHandle};
use outrigger_shared::{ProxyTrigger, Rank};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

const USER_SLOTS: usize = ProxyTrigger::WINDOWS as usize;

/// How long the news that a rank has gone may trail the loss of its memory.
const NEWS_DELAY: Duration = Duration::from_secs(5);

struct Slots {
    /// Slots are reused in the order they were freed, so that a stale id stays invalid for long.
    free: std::collections::VecDeque<usize>,
    next_serial: u32,
}

pub(crate) struct Registry {
    seat: Arc<Seat>,
    device: Device,
    directory: Arc<Directory>,
    peers: Box<dyn Peers>,
    slots: Mutex<Slots>,
    /// Every rank's control block, once all are known.
    controls: Mutex<Option<Vec<Arc<Region>>>>,
}

/// One window of one rank. Launches and captured graphs hold it; dropping it makes no CUDA call.
pub(crate) struct Registration {
    pub registry: Arc<Registry>,
    pub handle: WindowHandle,
    serial: u32,
    region: Arc<Region>,
    /// The parts that are mapped here, once all are known.
    mapped: Mutex<Option<Vec<Arc<Region>>>>,
}

impl Registry {
    pub fn new(
        seat: Arc<Seat>,
        device: Device,
        directory: Arc<Directory>,
        peers: Box<dyn Peers>,
    ) -> Result<Arc<Self>> {
        directory.seat.get_or_init(|| Arc::downgrade(&seat));
        seat.proxy.lock().windows.publish(CONTROL_SERIAL, seat.control.clone());
        peers.announce(CONTROL_SERIAL, &seat.control)?;
        let slots =
            Mutex::new(Slots { free: (0..USER_SLOTS).collect(), next_serial: CONTROL_SERIAL + 1 });
        Ok(Arc::new(Self { seat, device, directory, peers, slots, controls: Mutex::default() }))
    }

    /// Makes `region` this rank's part of the job's next window.
    pub fn register(self: &Arc<Self>, region: Arc<Region>) -> Result<Arc<Registration>> {
        let mut slots = self.slots.lock();
        let Some(&slot) = slots.free.front() else {
            return Err(Error::TooMany {
                what: "windows at once on a communicator",
                asked: USER_SLOTS as u64 + 1,
                limit: USER_SLOTS as u64,
            });
        };
        let serial = slots.next_serial;
        Error::unless_within(
            "windows in a communicator's life",
            u64::from(serial) + 1,
            u32::MAX.into(),
        )?;
        let registration = self.announce(slot, serial, region)?;
        slots.free.pop_front();
        slots.next_serial += 1;
        Ok(registration)
    }

    /// Makes `region` this rank's part of the collectives' window, which users' do not pair with.
    pub fn register_staging(self: &Arc<Self>, region: Arc<Region>) -> Result<Arc<Registration>> {
        self.announce(USER_SLOTS, STAGING_SERIAL, region)
    }

    fn announce(
        self: &Arc<Self>,
        slot: usize,
        serial: u32,
        region: Arc<Region>,
    ) -> Result<Arc<Registration>> {
        static HANDLES: AtomicU64 = AtomicU64::new(1);
        self.seat.proxy.lock().windows.publish(serial, region.clone());
        self.peers.announce(serial, &region)?;
        let handle = WindowHandle {
            handle: HANDLES.fetch_add(1, Ordering::Relaxed) * (WINDOW_SLOT_MASK + 1) + slot as u64,
            peers: self.seat.control.address + self.seat.layout.window_table(slot),
            ranks: self.seat.settings.ranks,
            in_host_memory: (region.location == Location::Host).into(),
        };
        Ok(Arc::new(Registration {
            registry: self.clone(),
            handle,
            serial,
            region,
            mapped: Mutex::default(),
        }))
    }

    /// Every rank's part of a window, and the regions of those that are mapped.
    fn gather(&self, serial: u32) -> Result<(Vec<Extent>, Vec<Arc<Region>>)> {
        let parts = self.directory.wait_for(
            serial,
            self.seat.settings.host_timeout(),
            &self.seat.health,
        )?;
        let (mut extents, mut regions) = (Vec::new(), Vec::new());
        for (rank, Part { bytes, location, access }) in (0..).map(Rank).zip(parts) {
            extents.push(match access {
                Access::Remote => Extent { address: 0, bytes, location, gone: false },
                Access::Direct(region) => Extent::of(regions.push_mut(region)),
                Access::Exported(export) => {
                    match self.map(rank, serial, &export, bytes, location)? {
                        Some(region) => Extent::of(regions.push_mut(Arc::new(region))),
                        None => Extent { gone: true, ..Extent::default() },
                    }
                }
            });
        }
        Ok((extents, regions))
    }

    /// `None` if the rank has closed: that is an error only for a kernel that names its part.
    fn map(
        &self,
        rank: Rank,
        serial: u32,
        export: &Export,
        bytes: u64,
        location: Location,
    ) -> Result<Option<Region>> {
        let has_left = |patience| self.directory.has_left(rank, patience, &self.seat.health);
        // Its memory may still open, if it lies beside some that is mapped already.
        if has_left(Duration::ZERO) {
            return Ok(None);
        }
        match self.device.import(export, bytes, location, self.peers.lease(serial)) {
            Err(_) if has_left(NEWS_DELAY) => Ok(None),
            mapped => mapped.map(Some),
        }
    }

    /// Waits, the first time, until every rank exists, and tells the proxy where their signals are.
    pub fn connect(&self) -> Result<()> {
        let mut controls = self.controls.lock();
        if controls.is_none() {
            let (extents, regions) = self.gather(CONTROL_SERIAL)?;
            self.seat
                .proxy
                .lock()
                .connect(&extents.iter().map(|extent| extent.address).collect::<Vec<_>>());
            *controls = Some(regions);
        }
        Ok(())
    }

    /// The ranks that have closed.
    pub fn departed(&self) -> Vec<Rank> {
        let has_left =
            |rank: &Rank| self.directory.has_left(*rank, Duration::ZERO, &self.seat.health);
        (0..self.seat.settings.ranks).map(Rank).filter(has_left).collect()
    }

    /// Whether a peer still needs this rank's proxy.
    pub fn is_needed(&self) -> bool {
        self.peers.is_needed()
    }

    /// No kernel of this rank may be running.
    pub fn close(&self) {
        self.seat.proxy.lock().close();
        *self.controls.lock() = None;
        self.peers.leave();
        self.directory.clear();
    }
}

impl Registration {
    fn slot(&self) -> usize {
        (self.handle.handle & WINDOW_SLOT_MASK) as usize
    }

    /// Waits, the first time, until every rank has its part, and lets kernels name the window.
    pub fn connect(&self) -> Result<()> {
        let (mut mapped, registry) = (self.mapped.lock(), &self.registry);
        if mapped.is_none() {
            let (parts, regions) = registry.gather(self.serial)?;
            let table: Vec<_> = parts.iter().map(|part| [part.address, part.bytes]).collect();
            // SAFETY: the slot's table has two words for each rank, and no kernel has this window yet.
            unsafe {
                registry.device.write(
                    self.handle.peers,
                    Location::Gpu,
                    bytemuck::cast_slice(&table),
                )
            }?;
            let own = Extent::of(&self.region);
            registry.seat.proxy.lock().windows.fill(
                self.slot(),
                self.handle.handle,
                self.serial,
                own,
                parts,
                regions.clone(),
            );
            *mapped = Some(regions);
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        {
            let mut proxy = self.registry.seat.proxy.lock();
            let position = proxy.position();
            proxy.windows.empty(self.slot(), position);
            proxy.release_windows();
        }
        *self.mapped.get_mut() = None;
        self.registry.peers.release(self.serial);
        if self.slot() < USER_SLOTS {
            self.registry.slots.lock().free.push_back(self.slot());
        }
    }
}
