//! A job whose ranks all live in this process, on one device.

use crate::backend::Device;
use crate::directory::{Access, Directory, Part, Peers};
use crate::error::{Error, Result};
use crate::fault::Verdict;
use crate::member::{Links, Member};
use crate::region::Region;
use crate::seat::Placement;
use crate::settings::{Settings, Transport};
use outrigger_shared::Rank;
use std::sync::Arc;

struct Siblings {
    rank: Rank,
    directories: Arc<[Arc<Directory>]>,
}

impl Peers for Siblings {
    fn announce(&self, serial: u32, region: &Arc<Region>) -> Result<()> {
        let part = Part {
            bytes: region.bytes,
            location: region.location,
            access: Access::Direct(region.clone()),
        };
        self.directories
            .iter()
            .for_each(|directory| directory.announced(self.rank, serial, part.clone()));
        Ok(())
    }

    fn release(&self, serial: u32) {
        self.directories.iter().for_each(|directory| directory.released(self.rank, serial));
    }

    fn leave(&self) {
        self.directories.iter().for_each(|directory| directory.left(self.rank));
    }
}

/// Passes each new rank to `own`, which must close it when it is dropped.
pub(crate) fn create<T>(settings: &Settings, own: impl Fn(Arc<Member>) -> T) -> Result<Vec<T>> {
    if settings.transport == Transport::Ucx {
        return Err(Error::Unavailable("this build has no UCX transport".into()));
    }
    let (device, verdict) = (Device::open(settings)?, Arc::new(Verdict::default()));
    let ranks: Vec<_> = (0..settings.ranks).map(Rank).collect();
    let directories: Arc<[_]> = ranks.iter().map(|_| Directory::new(settings.ranks)).collect();
    let member = |&rank: &Rank| {
        let links = Links {
            verdict: verdict.clone(),
            directory: directories[rank.index()].clone(),
            peers: Box::new(Siblings { rank, directories: directories.clone() }),
            remote: None,
        };
        let placement = Placement { rank, neighbours: ranks.clone(), sharing: settings.ranks };
        Member::new(settings.clone(), placement, device.clone(), links).map(&own)
    };
    ranks.iter().map(member).collect()
}
