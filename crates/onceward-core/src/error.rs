use std::fmt;
use std::sync::Arc;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Cheap to clone, and it never shows a stored result.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    may_have_committed: bool,
}

/// The causes that a caller can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is empty, zero, out of range or malformed.
    InvalidInput,
    /// A key, name, result or transaction is over its size limit.
    TooLarge,
    /// The tenant or the store is at its quota. Replays and completions go on.
    QuotaExceeded,
    /// The disk is full.
    StorageFull,
    /// The claim no longer owns its key: its lease ended, or an operator resolved it.
    ClaimLost,
    /// The record changed after it was read.
    Conflict,
    /// Another handle or process has the directory open.
    Locked,
    /// The directory holds no store, or holds other files.
    NotAStore,
    /// A newer release wrote the store.
    NewerFormat,
    /// Stored data failed a check.
    Damaged,
    /// The operating system reported a fault.
    Io,
    /// The store is closed or closing.
    Closed,
    /// The store closed while claims were still open.
    TimedOut,
    /// The server of a shared backend did not answer, or refused.
    Unavailable,
    /// This backend does not offer the call.
    Unsupported,
    /// The store was called from inside a `complete_with` closure.
    Reentrant,
    /// A value could not be written as JSON, or a stored result no longer decodes.
    Encoding,
}

impl Error {
    /// An error of the given kind, for example to test how your code handles it.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into(), may_have_committed: false }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the write may have taken effect all the same. If so, claim the key again to find
    /// out; if not, the write did not happen.
    pub fn may_have_committed(&self) -> bool {
        self.may_have_committed
    }
}

/// Marks errors of writes with an unknown fate. A trait, to keep it out of the public API.
pub trait Uncertain {
    /// The same error, with [`Error::may_have_committed`] set.
    fn uncertain(self) -> Self;
}

impl Uncertain for Error {
    fn uncertain(self) -> Self {
        Self { may_have_committed: true, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if self.may_have_committed {
            f.write_str(" (the write may have committed)")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
