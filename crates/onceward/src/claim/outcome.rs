use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use onceward_core::rules::{Request, Verdict};
use onceward_core::{Error, ErrorKind, Result, Timestamp};

use crate::base::stats::Counted;
use crate::claim::guard::Claim;
use crate::codec::record::{Record, Status};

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
pub struct Stored(Arc<onceward_core::Record>);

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
    fn new(held: &onceward_core::Record, now: Timestamp) -> Self {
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
    first_used_at: SystemTime,
    pub(crate) may_be_format_1: bool,
}

impl Mismatch {
    /// When that request first claimed the key.
    pub fn first_used_at(&self) -> SystemTime {
        self.first_used_at
    }
}

/// What a claim that may decline to take over can hear.
#[derive(Debug)]
pub enum Answer {
    /// The same as any claim.
    Outcome(Outcome),
    /// The owner vanished. Nothing was written.
    InDoubt(Record),
    /// See [`RunError::OtherType`](crate::RunError::OtherType).
    #[allow(missing_docs)]
    OtherType { first: String, this: String },
}

impl Answer {
    /// For a caller that does not become the owner. `plain` is the record, decrypted.
    #[inline]
    pub(super) fn of(
        verdict: Verdict,
        (stored, plain): (Option<Arc<onceward_core::Record>>, Arc<onceward_core::Record>),
        now: Timestamp,
        request: &Request,
    ) -> Result<Self> {
        Ok(Self::Outcome(match verdict {
            Verdict::Erased => {
                let message =
                    format!("the work of {:?} has ended, and its result was erased", plain.id);
                return Err(Error::new(ErrorKind::Erased, message));
            }
            Verdict::InDoubt | Verdict::Available => {
                let inner = stored.unwrap_or_else(|| plain.clone());
                return Ok(Self::InDoubt(Record { inner, plain: Some(plain), read_at: now }));
            }
            Verdict::OtherType => {
                let this = request.extras.as_ref().and_then(|it| it.request_type.clone());
                let first = plain.request_type().unwrap_or_default().into();
                return Ok(Self::OtherType { first, this: this.unwrap_or_default() });
            }
            Verdict::Busy => Outcome::InProgress(Busy::new(&plain, now)),
            Verdict::Mismatch => Outcome::Mismatch(Mismatch {
                first_used_at: plain.created().into(),
                may_be_format_1: plain.version.token.may_be_format_1(),
            }),
            Verdict::Completed => Outcome::Completed(Stored(plain)),
            Verdict::Failed => Outcome::Failed(Stored(plain)),
        }))
    }

    /// The claim, if the caller got the key.
    #[inline]
    pub(super) fn claim(&self) -> Option<&Claim> {
        match self {
            Self::Outcome(Outcome::Claimed(claim) | Outcome::Recovered(claim)) => Some(claim),
            _ => None,
        }
    }

    pub(crate) fn into_claim(self) -> Option<Claim> {
        match self {
            Self::Outcome(Outcome::Claimed(claim) | Outcome::Recovered(claim)) => Some(claim),
            _ => None,
        }
    }

    pub(crate) fn is_replay(&self) -> bool {
        matches!(self, Self::Outcome(Outcome::Completed(_) | Outcome::Failed(_)))
    }

    #[inline]
    pub(super) fn counted(&self) -> Counted {
        match self {
            Self::Outcome(Outcome::Claimed(_)) => Counted::Claimed,
            Self::Outcome(Outcome::Recovered(_)) => Counted::Recovered,
            Self::Outcome(Outcome::Completed(_) | Outcome::Failed(_)) => Counted::Replayed,
            Self::Outcome(Outcome::InProgress(_)) => Counted::InProgress,
            Self::Outcome(Outcome::Mismatch(_)) | Self::OtherType { .. } => Counted::Mismatched,
            Self::InDoubt(record) if record.status() == Status::TurnedAway => Counted::TurnedAway,
            Self::InDoubt(record) if record.awaits_layers_reconciler() => Counted::InProgress,
            Self::InDoubt(_) => Counted::InDoubt,
        }
    }
}

/// For a claim that takes over, and has no type.
#[doc(hidden)]
impl From<Answer> for Outcome {
    #[inline]
    fn from(answer: Answer) -> Self {
        match answer {
            Answer::Outcome(outcome) => outcome,
            _ => unreachable!("a plain claim takes over every key in doubt, and has no type"),
        }
    }
}
