//! Groups: joins and launches that are recorded, and submitted together.

use crate::creation::{self, Creation};
use crate::error::{Error, Result};
use crate::launch::{self, Launch, Pending};
use std::cell::RefCell;

#[derive(Default)]
struct Group {
    depth: usize,
    creations: Vec<Creation>,
    launches: Vec<Pending>,
    error: Option<Error>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// Starts a group on this thread. Groups nest; see [`group`].
pub fn group_start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

/// Ends this thread's innermost group. The outermost end submits what was recorded or, if any
/// call in the group failed, cancels all of it and returns that error.
pub fn group_end() -> Result<()> {
    let ended = GROUP.with_borrow_mut(|group| {
        group.depth = group
            .depth
            .checked_sub(1)
            .ok_or_else(|| Error::Invalid("group_end without a group_start".into()))?;
        Ok((group.depth == 0).then(|| std::mem::take(group)))
    })?;
    let Some(Group { creations, launches, error, .. }) = ended else { return Ok(()) };
    let created = match error {
        None => creation::create_all(creations),
        Some(error) => {
            creations.into_iter().for_each(|creation| creation.cancel(&error));
            Err(error)
        }
    };
    match created {
        Ok(()) => launch::submit(launches),
        Err(error) => {
            launches.into_iter().for_each(|launch| launch.cancel(&error));
            Err(error)
        }
    }
}

fn fail(error: &Error) {
    GROUP.with_borrow_mut(|group| {
        if group.depth > 0 {
            group.error.get_or_insert_with(|| error.clone());
        }
    });
}

/// Runs `record`, and then submits the launches that it made, all for one GPU in one call.
///
/// Ranks that share a GPU and a process should always be launched this way: no other thread's
/// blocking CUDA call can then come between them. An error or a panic cancels the whole group.
pub fn group<T>(record: impl FnOnce() -> Result<T>) -> Result<T> {
    struct CancelOnPanic;
    impl Drop for CancelOnPanic {
        fn drop(&mut self) {
            fail(&Error::Invalid("the group was cancelled by a panic".into()));
            let _cancelled = group_end();
        }
    }
    group_start();
    let guard = CancelOnPanic;
    let result = record().inspect_err(fail);
    std::mem::forget(guard);
    group_end().and(result)
}

/// Submits the call now, or records it if a group is open.
pub(crate) fn enqueue(pending: Result<Pending>) -> Result<Launch> {
    let pending = pending.inspect_err(fail)?;
    let launch = pending.launch();
    if GROUP.with_borrow(|group| group.depth == 0) {
        launch::submit(vec![pending])?;
    } else {
        GROUP.with_borrow_mut(|group| group.launches.push(pending));
    }
    Ok(launch)
}

/// Runs `call`, whose error fails the open group, if there is one.
pub(crate) fn watch<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    call().inspect_err(fail)
}

/// Creates the rank now, or records it if a group is open.
pub(crate) fn create(creation: Creation) -> Result<()> {
    if GROUP.with_borrow(|group| group.depth == 0) {
        return creation::create_all(vec![creation]);
    }
    GROUP.with_borrow_mut(|group| group.creations.push(creation));
    Ok(())
}
