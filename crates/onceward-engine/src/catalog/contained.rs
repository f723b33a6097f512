use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A redb handle that is safe to drop while redb's own panic unwinds.
///
/// That panic may have poisoned a lock that the handle's destructor unwraps, and a second panic
/// that leaves a destructor would abort the process.
pub(super) struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    pub(super) fn new(handle: T) -> Self {
        Self(Some(handle))
    }

    pub(super) fn into_inner(mut self) -> T {
        self.0.take().expect("present until dropped")
    }
}

impl<T> Deref for Contained<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("present until dropped")
    }
}

impl<T> DerefMut for Contained<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("present until dropped")
    }
}

impl<T> Drop for Contained<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = catch_unwind(AssertUnwindSafe(|| drop(self.0.take())));
        }
    }
}
