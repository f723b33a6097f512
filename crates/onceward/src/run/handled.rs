//! From a claim's answer, or a handler's, to what `run` stores and returns.

use onceward_core::rules::{Action, Conclusion, Evidence, Redelivery, Report};
use onceward_core::{Blob, Error, Result, rules};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::claim::guard::Claim;
use crate::claim::outcome::{Answer, Outcome};
use crate::run::encoding::{NOT_REPLAYABLE, from_json, to_replayable_json};
use crate::run::failure::{Cause, Failure, Kind};
use crate::run::outcome::{Ran, Refusal, RunError};

pub(super) type Reported<T> = Result<Ran<T>, RunError<T>>;

/// The claim if the handler is to run, and otherwise what the caller gets.
pub(super) fn claim_or_answer<T: DeserializeOwned>(answer: Answer) -> Result<Claim, Reported<T>> {
    Err(match answer {
        Answer::Outcome(Outcome::Claimed(claim) | Outcome::Recovered(claim)) => return Ok(claim),
        Answer::Outcome(Outcome::Completed(stored)) => replayed_value(stored.bytes()),
        Answer::Outcome(Outcome::Failed(stored)) => replayed_refusal(stored.bytes().into()),
        Answer::Outcome(Outcome::InProgress(busy)) => Err(RunError::InProgress(busy)),
        Answer::Outcome(Outcome::Mismatch(mismatch)) => Err(RunError::Mismatch(mismatch)),
        Answer::InDoubt(record) => Err(RunError::InDoubt(record)),
        Answer::OtherType { first, this } => Err(RunError::OtherType { first, this }),
    })
}

fn replayed_value<T: DeserializeOwned>(json: &[u8]) -> Reported<T> {
    Ok(Ran { value: from_json(json)?, replayed: true })
}

fn replayed_refusal<T>(json: Blob) -> Reported<T> {
    Err(RunError::Refused(Refusal { json, replayed: true }))
}

/// What a handler returned, encoded.
pub(super) enum Handled<T> {
    Value(T, Storable),
    /// With the JSON for the first caller.
    Refusal(Blob, Storable),
    NothingHappened(Cause),
    Unknown(Cause),
}

/// The work is done even if its JSON cannot be stored. A mark then finishes the key, so that not
/// even `resume` runs it again.
pub(super) struct Storable {
    bytes: Blob,
    /// Why the bytes are only that mark.
    error: Option<Error>,
}

impl Storable {
    fn new(claim: &Claim, json: Result<&[u8], &Error>) -> Self {
        let (store, id) = (&claim.ownership().store, &claim.ownership().claimed.id);
        match json.map_err(Error::clone).and_then(|it| store.settings.limits.payload("result", it))
        {
            Ok(bytes) => Self { bytes, error: None },
            Err(error) => {
                store.counters.note_result_not_stored(id, &error);
                Self { bytes: NOT_REPLAYABLE.into(), error: Some(error) }
            }
        }
    }

    fn stored(self, ended: Result<()>) -> Result<()> {
        ended.and(self.error.map_or(Ok(()), Err))
    }
}

/// A step's refusal is a report like a status code: the handler may only have passed it on.
fn ends_the_work(claim: &Claim) -> bool {
    let evidence = Evidence {
        has_waited: true,
        has_open_step: claim.ownership().has_open_step(),
        is_resumable: true,
        redelivery: Redelivery::No,
    };
    rules::conclude(Report::Refused, evidence) == Conclusion::Failed
}

impl<T: Serialize + DeserializeOwned> Handled<T> {
    pub(super) fn of(result: Result<T, Failure>, claim: &Claim) -> Self {
        let failure = match result {
            Ok(value) => {
                let storable = Storable::new(claim, to_replayable_json(&value).as_deref());
                return Self::Value(value, storable);
            }
            Err(failure) => failure,
        };
        match failure.kind {
            Kind::Refused(_) if failure.is_of_a_step && !ends_the_work(claim) => {
                Self::Unknown("a step was refused while the outcome of another is unknown".into())
            }
            Kind::Refused(json) => {
                let storable = Storable::new(claim, json.as_deref());
                Self::Refusal(json.as_deref().unwrap_or(NOT_REPLAYABLE).into(), storable)
            }
            Kind::NothingHappened(cause) => Self::NothingHappened(cause),
            Kind::Unknown(cause) => Self::Unknown(cause),
        }
    }

    /// How the claim ends. `None` abandons it.
    pub(super) fn action(&self, claim: &Claim) -> Option<Action> {
        let ttl = claim.ownership().ttl();
        match self {
            Self::Value(_, storable) => Some(Action::Complete(storable.bytes.clone(), ttl)),
            Self::Refusal(_, storable) => Some(Action::Fail(storable.bytes.clone(), ttl)),
            Self::NothingHappened(_) => Some(Action::Release),
            Self::Unknown(_) => None,
        }
    }

    /// What a retry gets once the claim has ended so, if that finishes the key.
    pub(super) fn replay(&self) -> Option<Reported<T>> {
        match self {
            Self::Value(_, storable) => Some(replayed_value(&storable.bytes)),
            Self::Refusal(_, storable) => Some(replayed_refusal(storable.bytes.clone())),
            _ => None,
        }
    }

    /// `ended` is what came of the action.
    pub(super) fn into_answer(self, ended: Result<()>) -> Reported<T> {
        match self {
            Self::Value(value, storable) => match storable.stored(ended) {
                Ok(()) => Ok(Ran { value, replayed: false }),
                Err(error) => Err(RunError::NotStored { value, error }),
            },
            Self::Refusal(json, storable) => {
                let refusal = Refusal { json, replayed: false };
                Err(match storable.stored(ended) {
                    Ok(()) => RunError::Refused(refusal),
                    Err(error) => RunError::RefusalNotStored { refusal, error },
                })
            }
            Self::NothingHappened(cause) => {
                Err(ended.map_or_else(RunError::Store, |()| RunError::NothingHappened(cause)))
            }
            Self::Unknown(cause) => Err(RunError::Unknown(cause)),
        }
    }
}
