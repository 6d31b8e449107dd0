//! Groups: joins and launches that are recorded, and submitted together.

use crate::creation::{self, Creation};
use crate::error::{Error, Result};
use crate::launch::{self, Launch, Pending};
use crate::member::Member;
use crate::messages::{Batch, Letter};
use std::cell::RefCell;
use std::sync::Arc;

/// The joins and distinct communicators that a group holds.
const MOST_ENTRIES: usize = 1024;

#[derive(Default)]
struct Group {
    depth: usize,
    creations: Vec<Creation>,
    /// Each communicator that has been called, with its sends and receives that are not yet among
    /// the launches.
    members: Vec<(Arc<Member>, Option<Batch>)>,
    launches: Vec<Pending>,
    error: Option<Error>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

impl Group {
    fn make_room(&self) -> Result<()> {
        let entries = self.creations.len() + self.members.len() + 1;
        Error::unless_within(
            "joins and communicators in a group",
            entries as u64,
            MOST_ENTRIES as u64,
        )
    }

    fn batch_of(&mut self, member: &Arc<Member>) -> Result<&mut Option<Batch>> {
        match self.members.iter().rposition(|(known, _)| Arc::ptr_eq(known, member)) {
            Some(index) => Ok(&mut self.members[index].1),
            None => self.make_room().map(|()| &mut self.members.push_mut((member.clone(), None)).1),
        }
    }

    fn record(&mut self, pending: Pending) -> Result<()> {
        let earlier =
            self.batch_of(pending.member())?.take_if(|batch| batch.must_precede(&pending));
        self.launches.extend(earlier.map(Batch::fuse).transpose()?);
        self.launches.push(pending);
        Ok(())
    }

    /// Creates and launches everything, or nothing.
    fn end(self) -> Result<()> {
        let Self { creations, members, mut launches, mut error, .. } = self;
        for batch in members.into_iter().filter_map(|(_, batch)| batch) {
            match &error {
                Some(error) => batch.cancel(error),
                None => error = batch.fuse().map(|fused| launches.push(fused)).err(),
            }
        }
        if let Some(error) = error {
            creations.into_iter().for_each(|creation| creation.cancel(&error));
            launches.iter().for_each(|launch| launch.cancel(&error));
            return Err(error);
        }
        let outcomes: Vec<_> = creations.iter().map(|creation| creation.outcome.clone()).collect();
        creation::create_all(creations)
            .inspect_err(|error| launches.iter().for_each(|launch| launch.cancel(error)))?;
        launch::submit(launches).inspect_err(|error| {
            outcomes.iter().for_each(|outcome| *outcome.lock() = Some(Err(error.clone())))
        })
    }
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
    ended.map_or(Ok(()), Group::end)
}

fn is_open() -> bool {
    GROUP.with_borrow(|group| group.depth > 0)
}

fn fail(error: &Error) {
    GROUP.with_borrow_mut(|group| {
        if group.depth > 0 {
            group.error.get_or_insert_with(|| error.clone());
        }
    });
}

/// Runs `record`. Then makes its joins, in parallel, and submits its launches, all for one GPU in
/// one call. An error or a panic cancels the whole group.
///
/// Ranks that share a GPU and a process should always be launched this way: no other thread's
/// blocking CUDA call can then come between them.
///
/// A group holds 1,024 joins and distinct communicators, with any number of calls on each. At most
/// 32 of the communicators may be on one GPU.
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
    let result = watch(record);
    std::mem::forget(guard);
    group_end().and(result)
}

/// Runs `call`, whose error fails the open group, if there is one.
pub(crate) fn watch<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    call().inspect_err(fail)
}

/// Submits the call now, or records it if a group is open.
pub(crate) fn enqueue(pending: Result<Pending>) -> Result<Launch> {
    watch(|| {
        let pending = pending?;
        let launch = pending.launch();
        match is_open() {
            true => GROUP.with_borrow_mut(|group| group.record(pending)),
            false => launch::submit(vec![pending]),
        }?;
        Ok(launch)
    })
}

/// Adds a send or receive to the open group, or to a group of its own.
pub(crate) fn post(letter: Result<Letter>) -> Result<Launch> {
    group(|| {
        let letter = letter?;
        GROUP.with_borrow_mut(|group| {
            let batch = group.batch_of(&letter.member)?;
            batch.get_or_insert_with(|| Batch::new(&letter.member)).add(letter)
        })
    })
}

/// Creates the rank now, or records it if a group is open.
pub(crate) fn create(creation: Creation) -> Result<()> {
    group(|| {
        GROUP.with_borrow_mut(|group| match group.make_room() {
            Ok(()) => {
                group.creations.push(creation);
                Ok(())
            }
            Err(error) => {
                creation.cancel(&error);
                Err(error)
            }
        })
    })
}
