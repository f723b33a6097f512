//! A record's stored form. A result without extras is stored as in format 1. Any other state is
//! replaced by a variant that holds the extras and then the state.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Blob, Extras, KeyId, Record, Span, State, Timestamp, Token, Unfinished};

const FORMAT_3_VARIANT: u32 = 5;

/// The first four variants are those of [`Format1State`].
#[derive(Deserialize)]
enum StoredState {
    Open(Format1Work, Option<Timestamp>, Option<Span>),
    Abandoned(Format1Work),
    Completed(Blob),
    Failed(Blob),
    Format2(Format2Extras, Format1State),
    Format3(Option<Extras>, State),
}

#[derive(Deserialize)]
enum Format1State {
    Open(Format1Work, Option<Timestamp>, Option<Span>),
    Abandoned(Format1Work),
    Completed(Blob),
    Failed(Blob),
}

#[derive(Deserialize)]
struct Format1Work(Token, Option<Blob>);

#[derive(Deserialize)]
struct Format2Extras(Option<Blob>, bool, Option<String>, Option<KeyId>);

impl From<Format1State> for State {
    fn from(state: Format1State) -> Self {
        let work = |Format1Work(origin, progress)| Unfinished::foreign(origin, progress);
        match state {
            Format1State::Open(old, claimed_at, lease) => {
                Self::Open { work: work(old), claimed_at, lease }
            }
            Format1State::Abandoned(old) => Self::Abandoned(work(old)),
            Format1State::Completed(result) => Self::Completed(result),
            Format1State::Failed(result) => Self::Failed(result),
        }
    }
}

impl Record {
    /// Whether every release can read its stored form.
    pub fn is_stored_as_format_1(&self) -> bool {
        self.extras.is_none() && self.result().is_some()
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { id, version, fingerprint, attempt, created_at, written_at, keep, state, extras } =
            self;
        let head = (id, version, fingerprint, attempt, created_at, written_at, keep);
        if self.is_stored_as_format_1() {
            (head, state).serialize(serializer)
        } else {
            (head, FORMAT_3_VARIANT, extras.as_deref(), state).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (id, version, fingerprint, attempt, created_at, written_at, keep, stored) =
            Deserialize::deserialize(deserializer)?;
        let (state, extras) = match stored {
            StoredState::Open(work, claimed_at, lease) => {
                (Format1State::Open(work, claimed_at, lease).into(), None)
            }
            StoredState::Abandoned(work) => (Format1State::Abandoned(work).into(), None),
            StoredState::Completed(result) => (State::Completed(result), None),
            StoredState::Failed(result) => (State::Failed(result), None),
            StoredState::Format2(
                Format2Extras(request, is_reported, label, encrypted_with),
                old,
            ) => {
                let extras =
                    Extras { request, is_reported, label, encrypted_with, ..Extras::default() };
                (old.into(), Some(extras.into()))
            }
            StoredState::Format3(extras, state) => (state, extras.map(Into::into)),
        };
        Ok(Self { id, version, fingerprint, attempt, created_at, written_at, keep, state, extras })
    }
}
