//! Hints for the CPU's cache. Under load the logs are far larger than it, and are not read in order.

use prefetch_index::prefetch_index;

const LINE_BYTES: usize = 64;
/// The CPU follows a longer run by itself.
const RUN_BYTES_MAX: usize = 512;

/// Starts to fetch the line that `items` begin in.
pub(crate) fn first_line<T>(items: &[T]) {
    prefetch_index(items, 0);
}

/// Starts to fetch `items`.
pub(crate) fn whole<T>(items: &[T]) {
    run(items, 0, items.len());
}

/// Starts to fetch the memory that `count` more items will take.
pub(crate) fn room_after<T>(items: &[T], count: usize) {
    run(items, items.len(), count);
}

fn run<T>(items: &[T], start: usize, count: usize) {
    let end = start + count.min(RUN_BYTES_MAX / size_of::<T>());
    for index in (start..end).step_by(LINE_BYTES.div_ceil(size_of::<T>())).chain([end]) {
        prefetch_index(items, index);
    }
}
