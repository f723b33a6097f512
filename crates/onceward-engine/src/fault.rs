//! Errors that name their file.

use std::fmt::Display;
use std::io;
use std::path::Path;

use onceward_core::{Error, ErrorKind};

pub(crate) fn io_error(action: &str, path: &Path, error: io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::StorageFull,
        io::ErrorKind::UnexpectedEof => {
            return damaged(path, "the file is shorter than it should be");
        }
        _ => ErrorKind::Io,
    };
    let message = format!("cannot {action} {path:?}: {error}");
    onceward_core::error::with_source(Error::new(kind, message), error)
}

pub(crate) fn damaged(path: &Path, what: impl Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("{path:?} is damaged: {what}"))
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}

pub(crate) fn worker_panicked() -> Error {
    Error::new(ErrorKind::Io, "one of the store's threads panicked")
}

pub(crate) fn panicked(panic: &(dyn std::any::Any + Send)) -> Error {
    let message = onceward_core::callback::panic_message(panic);
    Error::new(ErrorKind::Io, format!("one of the store's threads panicked: {message}"))
}
