//! The engine's errors.

use std::fmt::Display;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use onceward_core::callback::panic_message;
use onceward_core::error::with_source;
use onceward_core::{Error, ErrorKind, Result};

pub(crate) fn io_error(action: &str, path: &Path, error: io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::StorageFull,
        io::ErrorKind::UnexpectedEof => {
            return damaged(path, "the file is shorter than it should be");
        }
        _ => ErrorKind::Io,
    };
    with_source(Error::new(kind, format!("cannot {action} {path:?}: {error}")), error)
}

pub(crate) fn damaged(path: &Path, what: impl Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("{path:?} is damaged: {what}"))
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

/// The error for a bug in the engine. Whoever gets it stops the store; the host process goes on.
pub(crate) fn broken(invariant: &str) -> Error {
    Error::new(ErrorKind::Io, format!("a bug in onceward broke the rule that {invariant}"))
}

pub(crate) fn ensure(holds: bool, invariant: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(broken(invariant)) }
}

/// Runs `work`. The outer error is its panic.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = format!("one of the store's threads panicked: {}", panic_message(&*panic));
        Error::new(ErrorKind::Io, message)
    })
}
