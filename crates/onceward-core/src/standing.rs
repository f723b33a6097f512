use crate::{Record, State, Timestamp, Usage, Version};

/// How far the work for a key has come: a [`State`] without its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// An owner took it, whatever its lease says.
    Open,
    /// The owner vanished.
    Abandoned,
    /// It completed or failed.
    Finished,
}

/// All that a backend needs to compare, count and expire a record that it keeps encoded.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// The record's version.
    pub version: Version,
    /// See [`Record::held_until`].
    pub held_until: Timestamp,
    /// See [`Record::expires_at`].
    pub expires_at: Timestamp,
    /// How far its work has come.
    pub stage: Stage,
    bytes: u64,
}

impl Standing {
    /// Whether an owner holds the key at `now`.
    pub fn is_held(self, now: Timestamp) -> bool {
        self.stage == Stage::Open && now < self.held_until
    }

    /// What the record counts against quotas.
    pub fn usage(self) -> Usage {
        Usage { keys: 1, bytes: self.bytes, open_claims: (self.stage == Stage::Open).into() }
    }
}

impl Record {
    /// The record without its id and its payload.
    #[inline]
    pub fn standing(&self) -> Standing {
        Standing {
            version: self.version,
            held_until: self.held_until(),
            expires_at: self.expires_at(),
            stage: match self.state {
                State::Open { .. } => Stage::Open,
                State::Abandoned(_) => Stage::Abandoned,
                State::Completed(_) | State::Failed(_) => Stage::Finished,
            },
            bytes: self.usage().bytes,
        }
    }
}
