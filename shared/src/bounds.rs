//! Ranges of elements, as both sides' `slice` takes them.

use core::ops::{Bound, Range, RangeBounds};

/// What `range` means among `len` elements. It may still run backwards, or past the end.
#[inline(always)]
pub fn span_of(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    start..end
}
