//! Hints for the CPU's cache. Under load the logs are far larger than it, and are not read in order.

use std::ops::Range;

use prefetch_index::prefetch_index;

const LINE_BYTES: usize = 64;
/// The CPU follows a longer run by itself.
const RUN_BYTES_MAX: usize = 512;

/// Starts to fetch the front of `range`, which may lie beyond the end of `items`.
pub(crate) fn prefetch<T>(items: &[T], range: Range<usize>) {
    let end = range.end.min(range.start + RUN_BYTES_MAX / size_of::<T>());
    for index in (range.start..end).step_by(LINE_BYTES.div_ceil(size_of::<T>())).chain([end]) {
        prefetch_index(items, index);
    }
}
