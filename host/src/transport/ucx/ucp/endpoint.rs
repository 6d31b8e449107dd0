//! A worker's connection to one peer: the route that UCX chose for it, and the peer's keys.

use super::UcxError;
use super::config::Resource;
use super::context::printed;
use super::sys::{Api, UcpHandle};
use crate::transport::ucx::region::RemoteKey;
use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Weak};

pub struct Endpoint {
    api: &'static Api,
    /// Or why it has been closed.
    pub handle: Result<UcpHandle, UcxError>,
    /// What carries its messages. Known only if the context has an RDMA card.
    pub route: Option<Resource>,
    /// UCP's rkey for each key that has been used, by the key's address, which the `Weak` reserves.
    rkeys: HashMap<usize, (Weak<RemoteKey>, UcpHandle)>,
}

impl Endpoint {
    /// # Safety
    /// `handle` must be a live endpoint, whose worker outlives the result.
    pub unsafe fn new(api: &'static Api, handle: UcpHandle, may_be_rdma: bool) -> Self {
        // SAFETY: the caller vouches for the handle. UCP 1.13 tells of its lanes in no other way.
        let print = || printed(|stream| unsafe { (api.ucp_ep_print_info)(handle, stream) });
        let route = may_be_rdma.then(print).flatten().and_then(|text| route_in(&text));
        Self { api, handle: Ok(handle), route, rkeys: HashMap::new() }
    }

    /// Whether a card does its puts and gets. Elsewhere UCX would have the target's CPU do them.
    pub fn has_rdma(&self) -> bool {
        self.route.as_ref().is_some_and(Resource::has_rdma)
    }

    /// UCP's form of `key`, which is valid for as long as the key lives.
    ///
    /// # Safety
    /// The key must be one that the peer packed: UCX does not check it.
    pub unsafe fn rkey(&mut self, key: &Arc<RemoteKey>) -> Result<UcpHandle, UcxError> {
        let (api, address) = (self.api, Arc::as_ptr(key).addr());
        if let Some(&(_, rkey)) = self.rkeys.get(&address) {
            return Ok(rkey);
        }
        for (_, (_, rkey)) in self.rkeys.extract_if(|_, (key, _)| key.strong_count() == 0) {
            // SAFETY: an operation holds its key, so none uses this one.
            unsafe { (api.ucp_rkey_destroy)(rkey) };
        }
        let (handle, mut rkey) = (self.handle.clone()?, ptr::null_mut());
        // SAFETY: the endpoint is open, and the caller vouches for the key.
        let status = unsafe { (api.ucp_ep_rkey_unpack)(handle, key.packed.as_ptr(), &mut rkey) };
        api.check("take the key to a window", status)?;
        self.rkeys.insert(address, (Arc::downgrade(key), rkey));
        Ok(rkey)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        for (_, rkey) in self.rkeys.values() {
            // SAFETY: the worker has closed the endpoint, which cancelled its operations.
            unsafe { (self.api.ucp_rkey_destroy)(*rkey) };
        }
    }
}

/// The lane for active messages, in what `ucp_ep_print_info` writes.
pub(super) fn route_in(text: &str) -> Option<Resource> {
    let is_for_messages = |line: &&str| line.split_whitespace().any(|word| word == "am");
    let (_, lane) =
        text.lines().filter(is_for_messages).find_map(|line| line.split_once("lane["))?;
    let (_, name) = lane.split_whitespace().nth(1)?.split_once(':')?;
    let (transport, device) = name.rsplit_once('.')?.0.split_once('/')?;
    Some(Resource { transport: transport.into(), device: device.into(), auxiliary: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_is_the_lane_that_carries_messages() {
        let route = |text| route_in(text).map(|route| (route.to_string(), route.has_rdma()));
        let rdma = "# UCP endpoint\n\
            #   lane[0]: 12:tcp/eth0.0 md[1]  -> md[1]/tcp/sysdev[255] rma_bw#1 am_bw#0\n\
            #   lane[1]:  0:rc_verbs/rxe0:1.0 md[0] -> md[0]/ib/sysdev[255] am wireup{ud_verbs/rxe0:1}";
        assert_eq!(route(rdma), Some(("rc_verbs/rxe0:1".into(), true)));
        let tcp = "#   lane[0]:  2:tcp/eth0.7.0 md[1]  -> md[1]/tcp/sysdev[255] rma_bw#0 am";
        assert_eq!(route(tcp), Some(("tcp/eth0.7".into(), false)));
        assert_eq!(route("# am lane[0]: cm tcp"), None);
    }
}
