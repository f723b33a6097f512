use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use onceward_core::{Record, Timestamp};

use super::Claim;

/// The answer to [`Tenant::claim`](crate::Tenant::claim). There will never be a seventh.
#[derive(Debug)]
pub enum Outcome {
    /// The key is new and yours. Do the work.
    Claimed(Claim),
    /// The key is yours, but an earlier owner vanished and may have done some or all of the work.
    /// Find out before you do it again.
    Recovered(Claim),
    /// The work succeeded before. Replay its result.
    Completed(Stored),
    /// The work was refused for good before. Replay the refusal.
    Failed(Stored),
    /// Another owner is at work.
    InProgress(Busy),
    /// The key was first used with another fingerprint.
    Mismatch(Mismatch),
}

/// A stored result. `Debug` does not show its bytes.
#[derive(Clone)]
pub struct Stored(pub(crate) Arc<Record>);

impl Stored {
    /// The result, as its owner stored it.
    pub fn bytes(&self) -> &[u8] {
        self.0.result().unwrap_or_default()
    }

    /// When it was stored.
    pub fn stored_at(&self) -> SystemTime {
        self.0.written_at.into()
    }

    /// When the key becomes new again.
    pub fn expires_at(&self) -> SystemTime {
        self.0.expires_at().into()
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes for {:?}>", self.bytes().len(), self.0.id)
    }
}

/// Another owner holds the key.
#[derive(Clone, Debug)]
pub struct Busy {
    retry_after: Duration,
    running_for: Duration,
}

impl Busy {
    pub(crate) fn new(held: &Record, now: Timestamp) -> Self {
        let lease_left = Duration::from(held.held_until().since(now));
        let running_for = now.since(held.claimed().unwrap_or(now)).into();
        Self { retry_after: lease_left.min(Duration::from_secs(1)), running_for }
    }

    /// How long ago the owner claimed the key.
    pub fn running_for(&self) -> Duration {
        self.running_for
    }

    /// When to ask again: in a second, or sooner if the owner's lease ends before that.
    pub fn retry_after(&self) -> Duration {
        self.retry_after
    }
}

/// The key belongs to another request.
#[derive(Clone, Debug)]
pub struct Mismatch {
    pub(crate) first_used_at: SystemTime,
}

impl Mismatch {
    /// When that request first claimed the key.
    pub fn first_used_at(&self) -> SystemTime {
        self.first_used_at
    }
}
