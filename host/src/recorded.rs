//! The memory that this thread's open group has given to its calls. They run only at its end, so a
//! read or a write before then would overtake them.

use crate::spans::Spans;
use std::cell::RefCell;
use std::ops::Range;

#[derive(Default)]
struct Recorded {
    is_open: bool,
    /// Sorted only once someone asks, so that a launch pays for no more than a push.
    unsorted: Vec<Range<u64>>,
    sorted: Spans,
}

thread_local! {
    static RECORDED: RefCell<Recorded> = RefCell::default();
}

pub(crate) fn open() {
    RECORDED.with_borrow_mut(|recorded| recorded.is_open = true);
}

pub(crate) fn close() {
    RECORDED.with_borrow_mut(|Recorded { is_open, unsorted, sorted }| {
        (*is_open, *sorted) = Default::default();
        unsorted.clear();
    });
}

pub(crate) fn add(span: Range<u64>) {
    RECORDED.with_borrow_mut(|recorded| recorded.unsorted.extend(recorded.is_open.then_some(span)));
}

pub(crate) fn overlaps(span: &Range<u64>) -> bool {
    let search = |recorded: &RefCell<Recorded>| {
        let Recorded { unsorted, sorted, .. } = &mut *recorded.borrow_mut();
        unsorted.drain(..).for_each(|span| sorted.insert(span));
        sorted.overlaps(span)
    };
    RECORDED.try_with(search).unwrap_or(false)
}
