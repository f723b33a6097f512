//! A record's stored form. Without extras it is that of format 1. With them, its state is replaced
//! by a fifth variant, which holds the extras and then the state.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Blob, Extras, Record, Span, State, Timestamp, Unfinished};

const WITH_EXTRAS: u32 = 4;

/// The first four variants are those of [`State`].
#[derive(Deserialize)]
enum StoredState {
    Open(Unfinished, Option<Timestamp>, Option<Span>),
    Abandoned(Unfinished),
    Completed(Blob),
    Failed(Blob),
    WithExtras(Extras, State),
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { id, version, fingerprint, attempt, created_at, written_at, keep, state, extras } =
            self;
        let head = (id, version, fingerprint, attempt, created_at, written_at, keep);
        match extras {
            None => (head, state).serialize(serializer),
            Some(extras) => (head, WITH_EXTRAS, &**extras, state).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (id, version, fingerprint, attempt, created_at, written_at, keep, stored) =
            Deserialize::deserialize(deserializer)?;
        let (state, extras) = match stored {
            StoredState::Open(work, claimed_at, lease) => {
                (State::Open { work, claimed_at, lease }, None)
            }
            StoredState::Abandoned(work) => (State::Abandoned(work), None),
            StoredState::Completed(result) => (State::Completed(result), None),
            StoredState::Failed(result) => (State::Failed(result), None),
            StoredState::WithExtras(extras, state) => (state, Some(extras.into())),
        };
        Ok(Self { id, version, fingerprint, attempt, created_at, written_at, keep, state, extras })
    }
}
