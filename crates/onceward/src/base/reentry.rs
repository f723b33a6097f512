//! Calls into the store from code that the store is running.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use onceward_core::{Caller, Error, ErrorKind, Result};

thread_local! {
    static IN_CLOSURE: Cell<bool> = const { Cell::new(false) };
}

/// Refuses a call that could wait for itself. A closure holds its tenant's tables, and a callback
/// may be on the thread that would have to answer.
#[inline]
pub(crate) fn refuse_reentry(caller: Caller) -> Result<()> {
    let message = if IN_CLOSURE.get() {
        "the store was called from inside a complete_with closure; use its transaction"
    } else if caller == Caller::Blocking && onceward_core::callback::is_running() {
        "a blocking call was made inside a waker, recorder or subscriber that the store had called"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Reentrant, message))
}

/// Runs a caller's closure over the tables, and catches its panic.
pub(crate) fn in_closure<T>(closure: impl FnOnce() -> T) -> std::thread::Result<T> {
    IN_CLOSURE.set(true);
    let ran = catch_unwind(AssertUnwindSafe(closure));
    IN_CLOSURE.set(false);
    ran
}
