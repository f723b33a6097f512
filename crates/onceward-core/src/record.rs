use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Blob, Downstream, DownstreamScope, KeyId, RecordId, ResultForm, Span, StoredFingerprint,
    Timestamp, Token, Usage, Version,
};

/// Everything stored about one key. `record_codec.rs` has its stored format.
///
/// Deadlines are relative to `written_at`, which the backend stamps with its own clock. So a
/// record can be built without asking a server for the time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The tenant and the key.
    pub id: RecordId,
    /// Names this write.
    pub version: Version,
    /// The request that the key belongs to.
    pub fingerprint: StoredFingerprint,
    /// How many owners the key has had.
    pub attempt: u32,
    /// When the key was first claimed. `None` means `written_at`.
    pub created_at: Option<Timestamp>,
    /// When this version was written.
    pub written_at: Timestamp,
    /// How long the record is kept once nobody holds it.
    pub keep: Span,
    /// Where the work stands.
    pub state: State,
    /// `None` unless one of them is set. See [`with_extras`](Self::with_extras).
    pub extras: Option<Arc<Extras>>,
}

/// What most records do without. The order of fields is the stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extras {
    /// What the caller stored to finish the work with. A finished record has none.
    pub request: Option<Blob>,
    /// What reconcilers have done about the work. A finished record has none.
    pub reconciled: Reconciled,
    /// What the work is, for an operator.
    pub label: Option<String>,
    /// If set, the result, the recovery point and the request are ciphertext.
    pub encrypted_with: Option<KeyId>,
    /// The name of the request's type, if the call named no operation.
    pub request_type: Option<String>,
    /// Part of the derived downstream keys. A finished record has none.
    pub downstream_scope: Option<DownstreamScope>,
    /// The ciphertext of the fingerprint, the label and the two fields above, which are then unset.
    pub encrypted_details: Option<Blob>,
}

/// What reconcilers have done about unfinished work. It is stored as one number, in place of the
/// boolean that format 2 had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "u32", into = "u32")]
pub struct Reconciled {
    /// How often one has taken the key.
    pub attempts: u32,
    /// Whether they have stopped trying.
    pub is_given_up: bool,
}

impl From<u32> for Reconciled {
    fn from(stored: u32) -> Self {
        Self { attempts: stored >> 1, is_given_up: stored & 1 == 1 }
    }
}

impl From<Reconciled> for u32 {
    fn from(Reconciled { attempts, is_given_up }: Reconciled) -> Self {
        attempts.min(Self::MAX >> 1) << 1 | Self::from(is_given_up)
    }
}

impl Extras {
    /// The longest label, and the longest name of a request's type.
    pub const LABEL_BYTES_MAX: usize = 200;
    /// Above the length of `encrypted_details`, and of those details in clear text.
    pub const DETAILS_BYTES_MAX: usize = 2 * Self::LABEL_BYTES_MAX + 96;
    /// Above their encoded length, without the request.
    pub const BYTES_MAX: usize = Self::DETAILS_BYTES_MAX + 64;

    /// Sets the label, cut to its limit. An empty one is none.
    pub fn set_label(&mut self, label: String) {
        self.label = Some(Self::cut(label)).filter(|label| !label.is_empty());
    }

    /// Cuts a label or the name of a type to its limit.
    pub fn cut(mut text: String) -> String {
        while text.len() > Self::LABEL_BYTES_MAX {
            text.pop();
        }
        text
    }
}

/// Where the work for a key stands. The order of variants and fields is the stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// An owner is at work, unless its lease is over.
    Open {
        /// What the next owner would inherit.
        work: Unfinished,
        /// When this owner took the key. `None` means `written_at`.
        claimed_at: Option<Timestamp>,
        /// How long after `written_at` the owner counts as vanished.
        lease: Option<Span>,
    },
    /// The owner vanished, and the work may or may not have happened.
    Abandoned(Unfinished),
    /// The work succeeded with this result.
    Completed(Blob),
    /// The work was refused for good with this result.
    Failed(Blob),
    /// The request was turned away, most likely before any work. A retry is treated as for an
    /// abandoned key, but nobody is alerted, and the record expires with its TTL.
    TurnedAway(Unfinished),
    /// The key is new. The record only says that its next downstream keys must be new too.
    Forgotten,
    /// The work succeeded or was refused for good, and its result was erased.
    Erased,
}

/// What passes from one attempt to the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unfinished {
    /// The first attempt's token.
    pub origin: Token,
    /// The last recovery point.
    pub progress: Option<Blob>,
    /// What the downstream keys are made from.
    pub downstream: Downstream,
    /// How long the result is to be kept, whoever stores it. Earlier formats did not say.
    pub ttl: Option<Span>,
    /// Whether an attempt before the last one is in doubt.
    pub follows_doubt: bool,
}

impl Unfinished {
    /// Work that an earlier format or another system stored, which says no more than this.
    pub fn foreign(origin: Token, progress: Option<Blob>) -> Self {
        Self { origin, progress, downstream: Downstream::Random, ttl: None, follows_doubt: true }
    }
}

impl Record {
    /// Changes its extras, and drops them if all are unset.
    #[must_use]
    pub fn with_extras(self, change: impl FnOnce(&mut Extras)) -> Self {
        let mut extras = self.extras.map(Arc::unwrap_or_clone).unwrap_or_default();
        change(&mut extras);
        Self { extras: (extras != Extras::default()).then(|| extras.into()), ..self }
    }

    /// What the caller stored to finish the work with.
    #[inline]
    pub fn request(&self) -> Option<&[u8]> {
        self.extras.as_ref()?.request.as_deref()
    }

    /// What reconcilers have done about the work.
    pub fn reconciled(&self) -> Reconciled {
        self.extras.as_ref().map(|extras| extras.reconciled).unwrap_or_default()
    }

    /// What the work is, for an operator.
    pub fn label(&self) -> Option<&str> {
        self.extras.as_ref()?.label.as_deref()
    }

    /// The name of the request's type, if the call named no operation.
    #[inline]
    pub fn request_type(&self) -> Option<&str> {
        self.extras.as_ref()?.request_type.as_deref()
    }

    /// The key that its payloads are encrypted with, if they are.
    #[inline]
    pub fn encrypted_with(&self) -> Option<KeyId> {
        self.extras.as_ref()?.encrypted_with
    }

    /// Whether it could hold something of the caller's that is not encrypted.
    #[inline]
    pub fn is_clear_text(&self) -> bool {
        self.encrypted_with().is_none() && !matches!(self.state, State::Forgotten)
    }

    /// What will read the result. A claim of format 1 did not say.
    #[inline]
    pub fn result_form(&self) -> Option<ResultForm> {
        self.unfinished()
            .and_then(|work| work.origin.result_form())
            .or(self.version.token.result_form())
    }

    /// When the key was first claimed.
    #[inline]
    pub fn created(&self) -> Timestamp {
        self.created_at.unwrap_or(self.written_at)
    }

    /// For an open claim, when its owner took it.
    pub fn claimed(&self) -> Option<Timestamp> {
        let State::Open { claimed_at, .. } = self.state else { return None };
        // Rust 1.95 compiles `unwrap_or(self.written_at)` here to a read out of bounds for the other
        // states, which can crash the process: https://github.com/rust-lang/rust/issues/159035.
        Some(claimed_at.unwrap_or(Timestamp::NEVER).min(self.written_at))
    }

    /// Whether the state is `Open`, whatever its lease says.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    /// When the owner's hold ends or ended.
    #[inline]
    pub fn held_until(&self) -> Timestamp {
        match self.state {
            State::Open { lease: None, .. } => Timestamp::NEVER,
            State::Open { lease: Some(lease), .. } => self.written_at + lease,
            _ => self.written_at,
        }
    }

    /// Whether an owner holds the key at `now`.
    #[inline]
    pub fn is_held(&self, now: Timestamp) -> bool {
        self.is_open() && now < self.held_until()
    }

    /// From when on the key is new again.
    #[inline]
    pub fn expires_at(&self) -> Timestamp {
        self.held_until() + self.keep
    }

    /// What the next attempt inherits, unless the work is finished.
    #[inline]
    pub fn unfinished(&self) -> Option<&Unfinished> {
        match &self.state {
            State::Open { work, .. } | State::Abandoned(work) | State::TurnedAway(work) => {
                Some(work)
            }
            State::Completed(_) | State::Failed(_) | State::Forgotten | State::Erased => None,
        }
    }

    /// Whether the key is open or abandoned, and so waits for an owner or an operator to settle it.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        matches!(self.state, State::Open { .. } | State::Abandoned(_))
    }

    /// Whether time alone never makes the key new.
    pub fn is_kept_until_settled(&self) -> bool {
        self.is_unsettled() && self.keep >= Span::MAX
    }

    /// The TTL for the result of unfinished work. Earlier formats did not store it, but kept the
    /// record for at least that long.
    #[inline]
    pub fn claim_ttl(&self) -> Option<Span> {
        self.unfinished()?.ttl.or(Some(self.keep).filter(|&keep| keep < Span::MAX))
    }

    /// The last recovery point of unfinished work.
    #[inline]
    pub fn progress(&self) -> Option<&[u8]> {
        self.unfinished()?.progress.as_deref()
    }

    /// The result of finished work.
    #[inline]
    pub fn result(&self) -> Option<&[u8]> {
        match &self.state {
            State::Completed(result) | State::Failed(result) => Some(result),
            _ => None,
        }
    }

    /// Whether the work has come to its end, with a result that may have been erased since.
    pub fn is_finished(&self) -> bool {
        self.result().is_some() || self.state == State::Erased
    }

    /// The result or the recovery point.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.result().or(self.progress()).unwrap_or_default()
    }

    /// What the record counts against quotas.
    #[inline(always)]
    pub fn usage(&self) -> Usage {
        let bytes = (self.id.key().len()
            + self.payload().len()
            + self.request().map_or(0, <[u8]>::len)) as u64;
        let abandoned = matches!(self.state, State::Abandoned(_)).into();
        Usage { keys: 1, bytes, open_claims: self.is_open().into(), abandoned }
    }
}
