use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use onceward_core::{Fingerprint, State, Timestamp};

/// A key's record as it was when read. `Debug` shows neither its result nor its progress.
#[derive(Clone)]
pub struct Record {
    pub(crate) inner: Arc<onceward_core::Record>,
    pub(crate) read_at: Timestamp,
}

/// Where the work for a key stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// An owner is at work.
    InProgress,
    /// The owner vanished, and the work may or may not have happened.
    Abandoned,
    /// The work succeeded.
    Completed,
    /// The work was refused for good.
    Failed,
}

impl Record {
    pub(crate) fn new(inner: impl Into<Arc<onceward_core::Record>>, read_at: Timestamp) -> Self {
        Self { inner: inner.into(), read_at }
    }

    /// The tenant's name.
    pub fn tenant(&self) -> &str {
        self.inner.id.tenant()
    }

    /// The key.
    pub fn key(&self) -> &[u8] {
        self.inner.id.key()
    }

    /// Where the work stands.
    pub fn status(&self) -> Status {
        match self.inner.state {
            State::Open { .. } if self.inner.is_held(self.read_at) => Status::InProgress,
            State::Open { .. } | State::Abandoned(_) => Status::Abandoned,
            State::Completed(_) => Status::Completed,
            State::Failed(_) => Status::Failed,
        }
    }

    /// The request's fingerprint. An imported record may have none, and then matches any request.
    pub fn fingerprint(&self) -> Option<Fingerprint> {
        self.inner.fingerprint.known()
    }

    /// How many owners the key has had.
    pub fn attempt(&self) -> u32 {
        self.inner.attempt
    }

    /// The last recovery point of unfinished work.
    pub fn progress(&self) -> Option<&[u8]> {
        self.inner.progress()
    }

    /// The result of completed or failed work.
    pub fn result(&self) -> Option<&[u8]> {
        self.inner.result()
    }

    /// For unfinished work, its [downstream key](crate::Attempt::downstream_key), with which to
    /// ask a gateway what happened.
    pub fn downstream_key(&self) -> Option<String> {
        self.inner.downstream_key()
    }

    /// When the key was first claimed.
    pub fn created_at(&self) -> SystemTime {
        self.inner.created().into()
    }

    /// When it reached its present status.
    pub fn status_since(&self) -> SystemTime {
        let claimed = self.inner.claimed().filter(|_| self.status() == Status::InProgress);
        claimed.unwrap_or(self.inner.held_until()).into()
    }

    /// When the key becomes new again. A key in progress does not expire.
    pub fn expires_at(&self) -> Option<SystemTime> {
        (self.status() != Status::InProgress).then(|| self.inner.expires_at().into())
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Record({:?}, {:?}, attempt {})", self.inner.id, self.status(), self.attempt())
    }
}
