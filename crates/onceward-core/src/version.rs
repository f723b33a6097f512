use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// Names one writer of one record: a random id of the open store, then a sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token(#[serde(with = "crate::codec::array")] pub [u8; 16]);

impl Token {
    /// The top bit of the sequence number, which format 1 never set.
    const FORMAT_2: (usize, u8) = (8, 0x80);

    /// Whether the record may have been fingerprinted by the rules of format 1.
    pub fn may_be_format_1(self) -> bool {
        self.0[Self::FORMAT_2.0] & Self::FORMAT_2.1 == 0
    }

    /// The same token, for a record whose fingerprint comes from elsewhere.
    pub fn as_format_1(mut self) -> Self {
        self.0[Self::FORMAT_2.0] &= !Self::FORMAT_2.1;
        self
    }
}

/// Names one write. Versions never repeat, also after a release, an expiry or a restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version {
    /// The writer. For an open claim, its owner.
    pub token: Token,
    /// Counts that writer's writes, so that a late one cannot undo a newer one.
    pub step: u64,
}

impl Version {
    /// The step of the write that a store makes for a vanished owner. Owners never reach it.
    const LAST_STEP: u64 = (1 << 53) - 1;

    /// A writer's first write.
    pub fn first(token: Token) -> Self {
        Self { token, step: 0 }
    }

    /// The same writer's next write.
    pub fn next(self) -> Self {
        Self { step: self.step.saturating_add(1), ..self }
    }

    pub(crate) fn last(self) -> Self {
        Self { step: Self::LAST_STEP, ..self }
    }
}

/// Hands out tokens.
pub struct TokenMint {
    open_id: u64,
    sequence: AtomicU64,
}

impl TokenMint {
    /// The mint of one opening of a store. `open_id` must be random.
    pub fn new(open_id: u64) -> Self {
        Self { open_id, sequence: AtomicU64::new(u64::from(Token::FORMAT_2.1) << 56) }
    }

    /// A token that no mint has given before.
    pub fn mint(&self) -> Token {
        let sequence = self.sequence.fetch_add(1, Ordering::Relaxed);
        Token((u128::from(self.open_id) << 64 | u128::from(sequence)).to_be_bytes())
    }
}

/// Randomness from the operating system.
pub fn random_u64() -> Result<u64> {
    getrandom::u64()
        .map_err(|error| Error::new(ErrorKind::Io, format!("no random numbers: {error}")))
}
