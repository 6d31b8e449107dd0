//! What UCX calls back. Each only queues an event, and runs inside one of the worker's own methods.

use super::sys::{self, Api, Handle, Status, StatusPtr};
use crate::transport::ucx::carrier::{Body, Errand, Event, Offer};
use crate::transport::ucx::wire::{EAGER_LIMIT, RawHeader};
use outrigger_shared::Rank;
use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::{ptr, slice};

/// What the callbacks share with the worker.
pub struct Inbox {
    pub api: &'static Api,
    pub events: RefCell<VecDeque<Event>>,
    /// The peer of each endpoint.
    pub peers: RefCell<HashMap<Handle, Rank>>,
}

/// An errand in flight, which UCX holds, boxed, as its user data.
pub struct Operation {
    pub inbox: Rc<Inbox>,
    pub peer: Rank,
    pub errand: Errand,
    /// UCX may read a send's header until the send ends.
    pub header: RawHeader,
}

/// The status of a call that has ended already, or `None` if it returned a request.
pub fn status_of(result: StatusPtr) -> Option<Status> {
    Status::try_from(result as isize).ok().filter(|status| (sys::ERR_LAST..=0).contains(status))
}

/// UCX runs no callback for a call that ends at once.
///
/// # Safety
/// `started` must be what the call that was given `operation` returned.
pub unsafe fn finish_if_ended(operation: *mut Operation, started: StatusPtr) {
    if let Some(status) = status_of(started) {
        // SAFETY: no callback will take the operation.
        unsafe { on_sent(ptr::null_mut(), status, operation.cast()) };
    }
}

pub unsafe extern "C" fn on_sent(request: Handle, status: Status, operation: Handle) {
    // SAFETY: the worker leaked this box, and an operation ends once.
    let Operation { inbox, peer, errand, .. } =
        *unsafe { Box::from_raw(operation.cast::<Operation>()) };
    let outcome = inbox.api.check("move a message", status).map_err(|error| error.to_string());
    inbox.events.borrow_mut().push_back(Event::Ended(peer, errand, outcome));
    if !request.is_null() {
        // SAFETY: nothing else holds the request.
        unsafe { (inbox.api.ucp_request_free)(request) };
    }
}

pub unsafe extern "C" fn on_fetched(request: Handle, status: Status, _: usize, operation: Handle) {
    // SAFETY: a fetch ends as a send does.
    unsafe { on_sent(request, status, operation) };
}

pub unsafe extern "C" fn on_error(inbox: Handle, endpoint: Handle, status: Status) {
    // SAFETY: the worker passed its inbox, which outlives its endpoints.
    let inbox = unsafe { &*inbox.cast::<Inbox>() };
    let error = inbox.api.check("keep the connection", status).err();
    if let Some((&peer, error)) = inbox.peers.borrow().get(&endpoint).zip(error) {
        inbox.events.borrow_mut().push_back(Event::Broken(peer, error.to_string()));
    }
}

pub unsafe extern "C" fn on_message(
    inbox: Handle,
    header: *const u8,
    header_len: usize,
    data: Handle,
    len: usize,
    params: *const sys::AmRecvParams,
) -> Status {
    if header_len != size_of::<RawHeader>() {
        return sys::OK;
    }
    // SAFETY: the worker passed its inbox, which outlives it. UCX lends the rest for this call.
    let (inbox, header, attributes) = unsafe {
        (&*inbox.cast::<Inbox>(), header.cast::<RawHeader>().read_unaligned(), (*params).recv_attr)
    };
    let (body, status) = match len {
        _ if attributes & sys::AM_RECV_RNDV != 0 => {
            (Body::Offered(Offer { ticket: data.expose_provenance(), len }), sys::IN_PROGRESS)
        }
        0 => (Body::Eager(Vec::new()), sys::OK),
        1..=EAGER_LIMIT => {
            // SAFETY: an eager message's `len` bytes are at `data` during this call.
            (Body::Eager(unsafe { slice::from_raw_parts(data.cast(), len) }.to_vec()), sys::OK)
        }
        _ => return sys::OK,
    };
    inbox.events.borrow_mut().push_back(Event::Message(header, body));
    status
}
