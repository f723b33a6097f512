//! One value for each thread, more or less, so that callers do not fight over a cache line.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

const STRIPES: usize = 16;

thread_local! {
    static STRIPE: usize = {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        THREADS.fetch_add(1, Relaxed) % STRIPES
    };
}

/// Threads may share a stripe.
pub(crate) struct Striped<T>(Box<[CachePadded<T>; STRIPES]>);

impl<T> Striped<T> {
    pub(crate) fn new(mut make: impl FnMut(u8) -> T) -> Self {
        Self(Box::new(std::array::from_fn(|stripe| make(stripe as u8).into())))
    }

    /// This thread's.
    pub(crate) fn local(&self) -> &T {
        &self.0[STRIPE.with(|stripe| *stripe)]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|stripe| &**stripe)
    }
}

impl<T: Default> Default for Striped<T> {
    fn default() -> Self {
        Self::new(|_| T::default())
    }
}
