//! Errors that name their file.

use std::fmt::Display;
use std::io;
use std::path::Path;

use onceward_core::{Error, ErrorKind};

pub(crate) fn io_error(action: &str, path: &Path, error: &io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::StorageFull,
        io::ErrorKind::UnexpectedEof => {
            return damaged(path, "the file is shorter than it should be");
        }
        _ => ErrorKind::Io,
    };
    Error::new(kind, format!("cannot {action} {path:?}: {error}"))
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
