//! The cores on the same NUMA node as a GPU.

use libc::cpu_set_t;

fn allowed() -> Option<cpu_set_t> {
    // SAFETY: the set is plain bits, and the call fills one of that size.
    unsafe {
        let mut set = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &raw mut set) == 0).then_some(set)
    }
}

fn allow(set: &cpu_set_t) {
    // SAFETY: the call reads a set of that size. A failure leaves the thread where it was.
    unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), set) };
}

pub(super) struct NearCores(Vec<usize>);

/// Puts the thread back on the cores that it had.
pub(super) struct Moved(cpu_set_t);

impl Drop for Moved {
    fn drop(&mut self) {
        allow(&self.0);
    }
}

impl NearCores {
    /// None, if the kernel does not say.
    pub fn of(pci_bus_id: &str) -> Self {
        let list = std::fs::read_to_string(format!(
            "/sys/bus/pci/devices/{}/local_cpulist",
            pci_bus_id.to_lowercase()
        ));
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
        };
        let list = list.unwrap_or_default();
        Self(
            list.trim()
                .split(',')
                .filter_map(range)
                .flatten()
                .filter(|&core| core < libc::CPU_SETSIZE as usize)
                .collect(),
        )
    }

    /// Narrows the calling thread's cores to these, unless that would leave it fewer than four:
    /// a launcher that has pinned the process knows better.
    pub fn move_here(&self) -> Option<Moved> {
        let before = allowed()?;
        // SAFETY: the sets are plain bits, and every core is below their size.
        unsafe {
            let mut near = std::mem::zeroed();
            self.0
                .iter()
                .filter(|&&core| libc::CPU_ISSET(core, &before))
                .for_each(|&core| libc::CPU_SET(core, &mut near));
            (libc::CPU_COUNT(&near) >= 4).then(|| allow(&near))?;
        }
        Some(Moved(before))
    }
}
