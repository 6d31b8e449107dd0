//! What UCX offers on this host, for `outrigger doctor`.

use super::UcxError;
use super::context::{Context, Reach};
use std::ffi::CStr;
use std::ptr;

/// UCX's version, and each `transport/device` that a job on several hosts could use.
pub(in super::super) fn survey() -> Result<(String, Vec<String>), UcxError> {
    let context = Context::new(Reach::Network, 1)?;
    let (major, minor, release) = context.api.version();

    // UCP has no query for its resources: it only prints them.
    let (mut buffer, mut len) = (ptr::null_mut(), 0);
    // SAFETY: the context is live. Closing the stream leaves a C string in `buffer`, ours to free.
    let printed = unsafe {
        let stream = libc::open_memstream(&raw mut buffer, &raw mut len);
        if stream.is_null() {
            return Err(UcxError::Call { action: "list its devices", status: "no memory".into() });
        }
        (context.api.ucp_context_print_info)(context.handle, stream);
        libc::fclose(stream);
        let printed = CStr::from_ptr(buffer).to_string_lossy().into_owned();
        libc::free(buffer.cast());
        printed
    };
    let resources = printed.lines().filter(|line| line.contains(" resource "));
    let names = resources.filter_map(|line| line.split_whitespace().last().map(String::from));
    Ok((format!("{major}.{minor}.{release}"), names.collect()))
}
