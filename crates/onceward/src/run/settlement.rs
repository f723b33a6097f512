//! From a claim's answer, or a handler's, to what `run` stores and returns.

use onceward_core::rules::Action;
use onceward_core::{Blob, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::{NOT_REPLAYABLE, from_json, to_replayable_json};
use super::failure::{Cause, Kind};
use super::{Failure, Ran, Refusal, RunError};
use crate::claim::Answer;
use crate::{Claim, Outcome};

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
    })
}

fn replayed_value<T: DeserializeOwned>(json: &[u8]) -> Reported<T> {
    Ok(Ran { value: from_json(json)?, replayed: true })
}

fn replayed_refusal<T>(json: Blob) -> Reported<T> {
    Err(RunError::Refused(Refusal { json, replayed: true }))
}

/// What a handler returned, encoded.
pub(super) enum Settlement<T> {
    Value(T, Result<Vec<u8>>),
    Refusal(Result<Blob>),
    NothingHappened(Cause),
    Unknown(Cause),
}

impl<T: Serialize + DeserializeOwned> Settlement<T> {
    pub(super) fn of(handled: Result<T, Failure>) -> Self {
        match handled.map_err(|failure| failure.0) {
            Ok(value) => {
                let json = to_replayable_json(&value);
                Self::Value(value, json)
            }
            Err(Kind::Refused(json)) => Self::Refusal(json.map(|json| json.as_slice().into())),
            Err(Kind::NothingHappened(cause)) => Self::NothingHappened(cause),
            Err(Kind::Unknown(cause)) => Self::Unknown(cause),
        }
    }

    /// How the claim ends. `None` abandons it.
    pub(super) fn action(&self, claim: &Claim) -> Option<Result<Action>> {
        match self {
            // The work is done either way, so the key is finished and not even `resume` runs it again.
            Self::Value(_, json) => Some(
                claim.result_action(json.as_deref().unwrap_or(NOT_REPLAYABLE), Action::Complete),
            ),
            Self::Refusal(Ok(json)) => Some(claim.result_action(json, Action::Fail)),
            Self::NothingHappened(_) => Some(Ok(Action::Release)),
            Self::Refusal(Err(_)) | Self::Unknown(_) => None,
        }
    }

    /// What a retry gets once the claim has ended so, if that finishes the key.
    pub(super) fn replay(&self) -> Option<Reported<T>> {
        match self {
            Self::Value(_, json) => Some(replayed_value(json.as_deref().unwrap_or(NOT_REPLAYABLE))),
            Self::Refusal(Ok(json)) => Some(replayed_refusal(json.clone())),
            _ => None,
        }
    }

    /// `ended` is what came of the action.
    pub(super) fn into_answer(self, ended: Result<()>) -> Reported<T> {
        match self {
            Self::Value(value, json) => match ended.and(json.map(drop)) {
                Ok(()) => Ok(Ran { value, replayed: false }),
                Err(error) => Err(RunError::NotStored { value, error }),
            },
            Self::Refusal(json) => {
                let refusal = Refusal { json: json?, replayed: false };
                Err(match ended {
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
