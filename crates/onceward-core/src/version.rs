use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::response::StoredResponse;
use crate::{Error, ErrorKind, RecordId, Result};

/// Names one writer of one record: a random id of the open store, then a sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Token(#[serde(with = "crate::codec::array")] pub [u8; 16]);

/// The random id of one opening of a store. Each of its tokens starts with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

impl std::fmt::Display for ProcessId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// What reads a key's result, and so which results an operator may give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResultForm {
    /// The caller of a claim, who takes any bytes.
    Raw = 0x20,
    /// `Tenant::run`, which takes JSON.
    Typed = 0x40,
    /// The HTTP layer, which takes an encoded response.
    Http = 0x60,
    /// The same layer in a gRPC server, whose responses need a status of gRPC.
    Grpc = 0x70,
}

impl ResultForm {
    /// Refuses a result for `id` that this reader could not replay.
    pub fn check(self, id: &RecordId, result: &[u8]) -> Result<()> {
        let response = || StoredResponse::decode(result);
        let (reader, wanted) = match self {
            Self::Typed if serde_json::from_slice::<serde::de::IgnoredAny>(result).is_err() => {
                ("Tenant::run", "JSON")
            }
            Self::Http if !matches!(response(), Some(StoredResponse::Whole { .. })) => {
                ("the HTTP layer", "an encoded response")
            }
            Self::Grpc if !response().is_some_and(|it| it.is_grpc()) => {
                ("the gRPC layer", "an encoded response of gRPC")
            }
            _ => return Ok(()),
        };
        let message = format!("{id:?} is read by {reader}, so its result must be {wanted}");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

impl Token {
    /// The three bits below `FORMAT_2` hold the form. Format 2 had the first two.
    const FORM_MASK: u8 = 0x70;
    /// The top bit of the sequence number, which format 1 never set.
    const FORMAT_2: (usize, u8) = (8, 0x80);

    /// The opening that made it.
    pub fn process(self) -> ProcessId {
        ProcessId((u128::from_be_bytes(self.0) >> 64) as u64)
    }

    /// Whether the record may have been fingerprinted by the rules of format 1.
    pub fn may_be_format_1(self) -> bool {
        self.0[Self::FORMAT_2.0] & Self::FORMAT_2.1 == 0
    }

    /// The same token, for a write that keeps the fingerprint of a record that `earlier` wrote, and
    /// so the rules by which it was made.
    pub fn after(self, earlier: Self) -> Self {
        if earlier.may_be_format_1() { self.as_format_1() } else { self }
    }

    /// The same token, for a record whose fingerprint comes from elsewhere.
    pub fn as_format_1(mut self) -> Self {
        self.0[Self::FORMAT_2.0] &= !Self::FORMAT_2.1;
        self
    }

    /// The same token, for a claim whose result will have this form.
    #[inline]
    pub fn with_result_form(mut self, form: Option<ResultForm>) -> Self {
        self.0[Self::FORMAT_2.0] |= form.map_or(0, |form| form as u8);
        self
    }

    /// The form that [`with_result_form`](Self::with_result_form) gave it.
    #[inline]
    pub fn result_form(self) -> Option<ResultForm> {
        // An import of format 1 made up tokens with no id and a random sequence number.
        if self.may_be_format_1() || self.0[..8] == [0; 8] {
            return None;
        }
        let bits = self.0[Self::FORMAT_2.0] & Self::FORM_MASK;
        [ResultForm::Raw, ResultForm::Typed, ResultForm::Http, ResultForm::Grpc]
            .into_iter()
            .find(|&it| it as u8 == bits)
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
    #[inline]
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
