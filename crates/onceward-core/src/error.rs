//! The one error type. The free functions are for onceward's own crates, and so are not methods.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Cheap to clone, and it never shows a stored result.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    may_have_committed: bool,
    store_stopped: bool,
    source: Option<Arc<Source>>,
}

/// It is never changed, so a panic cannot leave it half-way.
type Source = AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>;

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
    /// The store was called from inside a `complete_with` closure, or was waited for inside a
    /// waker, recorder or subscriber that it had called.
    Reentrant,
    /// A value could not be written as JSON that replays equal, or a stored result no longer decodes.
    Encoding,
    /// Stored data is encrypted with a key that the store was not given. The message has its id.
    Encryption,
    /// The key's work was done or refused for good, and its result was erased. Do not run it again.
    Erased,
}

impl Error {
    /// An error of the given kind, for example to test how your code handles it.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let (message, store_stopped) = (message.to_string().into(), kind == ErrorKind::Closed);
        Self { kind, message, may_have_committed: false, store_stopped, source: None }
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

    /// Whether the store will take no new claim until it is opened again, because it was closed or
    /// stopped after a fault. If not, it refused only this call.
    pub fn store_stopped(&self) -> bool {
        self.store_stopped
    }
}

/// The same error, with its [`source`](std::error::Error::source) set.
pub fn with_source(error: Error, source: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error { source: Some(Arc::new(AssertUnwindSafe(Box::new(source)))), ..error }
}

/// The same error in other words.
pub fn reworded(error: Error, message: impl fmt::Display) -> Error {
    Error { message: message.to_string().into(), ..error }
}

/// The same error, with [`Error::store_stopped`] set.
pub fn stopped(error: Error) -> Error {
    Error { store_stopped: true, ..error }
}

/// The error's text without the note that `Display` may add.
pub fn message(error: &Error) -> &str {
    &error.message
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

impl std::error::Error for Error {
    /// The operating system's or the serializer's error, if there is one. The message includes it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &*source.0 as _)
    }
}
