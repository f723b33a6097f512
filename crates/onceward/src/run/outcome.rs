use std::fmt;

use onceward_core::{Blob, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;

use crate::claim::outcome::{Busy, Mismatch};
use crate::codec::record::Record;
use crate::run::encoding::from_json;

/// The value of a [`Tenant::run`](crate::Tenant::run). `Debug` does not show it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Ran<T> {
    /// What the handler returned, now or before.
    pub value: T,
    /// Whether it came from the store, without the handler running.
    pub replayed: bool,
}

impl<T> fmt::Debug for Ran<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ran").field("replayed", &self.replayed).finish_non_exhaustive()
    }
}

/// A handler's final refusal. `Debug` does not show its reason.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub(super) json: Blob,
    pub(super) replayed: bool,
}

impl Refusal {
    /// What was given to [`Failure::refuse`](crate::Failure::refuse).
    pub fn reason<R: DeserializeOwned>(&self) -> Result<R> {
        from_json(&self.json)
    }

    /// Whether it came from the store, without the handler running.
    pub fn replayed(&self) -> bool {
        self.replayed
    }
}

/// Why a [`Tenant::run`](crate::Tenant::run) has no stored value to give.
#[non_exhaustive]
pub enum RunError<T> {
    /// The handler refused for good, now or before.
    Refused(Refusal),
    /// The handler reported that it had no effect. The key was released.
    NothingHappened(Box<dyn std::error::Error + Send + Sync>),
    /// The handler failed with an unknown outcome. The key is now in doubt.
    Unknown(Box<dyn std::error::Error + Send + Sync>),
    /// An earlier attempt vanished, so the handler was not called. Resume it, or
    /// [resolve](crate::Store::resolve) this record.
    InDoubt(Record),
    /// Another call is running the handler.
    InProgress(Busy),
    /// An earlier message of its [group](crate::RunManyOp::group_by) is not done, so the handler did
    /// not get this one. Deliver it again after that one.
    HeldBack,
    /// The key was first used for another request or operation.
    Mismatch(Mismatch),
    /// The key was first used for a request with the same fields, whose type has another name. It
    /// is another operation, or the type was renamed. The handler was not called.
    #[non_exhaustive]
    OtherType {
        /// The name that serde gave the first request's type.
        first: String,
        /// The name that it gives this one's.
        this: String,
    },
    /// The handler succeeded, but its value could not be stored. Use it all the same.
    #[non_exhaustive]
    NotStored {
        /// What the handler returned.
        value: T,
        /// Why it was not stored.
        error: Error,
    },
    /// The handler refused, but the refusal could not be stored.
    #[non_exhaustive]
    RefusalNotStored {
        /// What the handler returned.
        refusal: Refusal,
        /// Why it was not stored.
        error: Error,
    },
    /// The store failed or refused, or the stored value no longer decodes or was erased.
    Store(Error),
}

impl<T> RunError<T> {
    /// Whether the work came to its end all the same: it was refused for good, only storing its
    /// outcome failed, or that was erased. A consumer acknowledges such a message.
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::NotStored { .. } | Self::RefusalNotStored { .. })
            || matches!(self, Self::Store(error) if error.kind() == ErrorKind::Erased)
    }
}

impl<T> From<Error> for RunError<T> {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

impl<T> fmt::Display for RunError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(_) => f.write_str("the request was refused"),
            Self::NothingHappened(cause) => write!(f, "nothing happened: {cause}"),
            Self::Unknown(cause) => write!(f, "the outcome is unknown: {cause}"),
            Self::InDoubt(record) => {
                write!(f, "attempt {} was cut short, and its outcome is in doubt", record.attempt())
            }
            Self::InProgress(_) => f.write_str("the request is in progress"),
            Self::HeldBack => f.write_str("an earlier message of its group is not done"),
            Self::Mismatch(_) => f.write_str("the key was first used for another request"),
            Self::OtherType { first, this } => write!(
                f,
                "the key was first used for a request of the type {first:?}, and this one is of \
                 the type {this:?}. Give each operation its own key, and name it with `operation`; \
                 if the type was only renamed, keep its old name with #[serde(rename)]"
            ),
            Self::NotStored { error, .. } => {
                write!(f, "the handler succeeded, but storing its value failed: {error}")
            }
            Self::RefusalNotStored { error, .. } => {
                write!(f, "the handler refused, but storing that failed: {error}")
            }
            Self::Store(error) => error.fmt(f),
        }
    }
}

impl<T> fmt::Debug for RunError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RunError({self})")
    }
}

impl<T> std::error::Error for RunError<T> {
    /// The handler's error or the store's, if there is one. The message includes it.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::NothingHappened(cause) | Self::Unknown(cause) => Some(&**cause),
            Self::NotStored { error, .. }
            | Self::RefusalNotStored { error, .. }
            | Self::Store(error) => Some(error),
            _ => None,
        }
    }
}
