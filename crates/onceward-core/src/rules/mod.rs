//! The state machine, as pure functions. Every backend runs under these rules.

use std::sync::Arc;

use crate::{
    Blob, Expect, Extras, Fingerprint, Record, RecordId, Span, State, Timestamp, Token, Unfinished,
    Version, Write,
};

/// What a caller asks for when it claims a key.
#[derive(Clone, Debug)]
pub struct Request {
    /// The tenant and the key.
    pub id: RecordId,
    /// The request that the key is used for.
    pub fingerprint: Fingerprint,
    /// How long the claim holds without renewal.
    pub lease: Option<Span>,
    /// How long the record is kept if the claim is abandoned.
    pub keep_abandoned: Span,
    /// What is stored beside the claim. Where it sets nothing, a takeover keeps what it finds.
    pub extras: Option<Arc<Extras>>,
}

/// What a live record means for a caller that wants its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The key belongs to another request.
    Mismatch,
    /// Replay the success.
    Completed,
    /// Replay the refusal.
    Failed,
    /// An owner is at work.
    Busy,
    /// The owner vanished; the caller may take over.
    Abandoned,
}

/// What an owner can do with its claim.
#[derive(Clone, Debug)]
pub enum Action {
    /// Store a success for this long.
    Complete(Blob, Span),
    /// Store a final refusal for this long.
    Fail(Blob, Span),
    /// Report that this attempt did nothing.
    Release,
    /// Leave, with the outcome unknown.
    Abandon,
    /// Stay, under a new lease, and with a new recovery point if one is given.
    Continue(Option<Span>, Option<Blob>),
}

/// Judges a record that has not expired. `format_1` gives the fingerprint that the same request
/// had in format 1, which took some different requests for one.
#[inline]
pub fn judge(
    record: &Record,
    now: Timestamp,
    fingerprint: Fingerprint,
    format_1: impl FnOnce() -> Option<Fingerprint>,
) -> Verdict {
    let matches = |fingerprint| record.fingerprint.matches(fingerprint);
    let is_same_request = matches(fingerprint)
        || record.version.token.may_be_format_1() && format_1().is_some_and(matches);
    match record.state {
        _ if !is_same_request => Verdict::Mismatch,
        State::Completed(_) => Verdict::Completed,
        State::Failed(_) => Verdict::Failed,
        State::Open { .. } if record.is_held(now) => Verdict::Busy,
        State::Open { .. } | State::Abandoned(_) => Verdict::Abandoned,
    }
}

/// The record that makes `owner` the owner, of a new key or after `abandoned`, and its condition.
#[inline]
pub fn claim(request: &Request, owner: Token, abandoned: Option<&Record>) -> (Expect, Record) {
    let inherited = abandoned.and_then(Record::unfinished).cloned();
    let work = inherited.unwrap_or(Unfinished { origin: owner, progress: None });
    let mut record = Record {
        id: request.id.clone(),
        version: Version::first(owner),
        fingerprint: request.fingerprint.into(),
        attempt: abandoned.map_or(1, |earlier| earlier.attempt.saturating_add(1)),
        created_at: abandoned.map(Record::created),
        written_at: Timestamp::default(),
        // A retry with a shorter TTL must not shorten the memory of an attempt in doubt.
        keep: abandoned
            .map_or(request.keep_abandoned, |earlier| earlier.keep.max(request.keep_abandoned)),
        state: State::Open { work, claimed_at: None, lease: request.lease },
        extras: request.extras.clone(),
    };
    if let Some(earlier) = abandoned.and_then(|earlier| earlier.extras.as_deref()) {
        record = record.with_extras(|new| {
            new.request = new.request.take().or(earlier.request.clone());
            new.label = new.label.take().or(earlier.label.clone());
        });
    }
    (abandoned.map_or(Expect::Vacant, |earlier| Expect::Version(earlier.version)), record)
}

/// The write that carries out `action` on an unfinished record, as `version`.
#[inline]
pub fn act(record: &Record, version: Version, action: Action) -> Write {
    let mut work = record
        .unfinished()
        .cloned()
        .unwrap_or(Unfinished { origin: version.token, progress: None });
    let (state, keep) = match action {
        Action::Complete(result, ttl) => (State::Completed(result), ttl),
        Action::Fail(result, ttl) => (State::Failed(result), ttl),
        // Only when no attempt can have had an effect is the key forgotten.
        Action::Release if record.attempt == 1 && work.progress.is_none() => {
            return Write::Remove(record.id.clone());
        }
        Action::Release | Action::Abandon => (State::Abandoned(work), record.keep),
        Action::Continue(lease, progress) => {
            work.progress = progress.or(work.progress);
            (State::Open { work, claimed_at: record.claimed(), lease }, record.keep)
        }
    };
    let (id, created_at, extras) =
        (record.id.clone(), Some(record.created()), record.extras.clone());
    let next = Record { id, version, created_at, keep, state, extras, ..*record };
    Write::Put(match next.extras {
        Some(ref extras)
            if next.result().is_some() && (extras.request.is_some() || extras.is_reported) =>
        {
            next.with_extras(|extras| (extras.request, extras.is_reported) = (None, false))
        }
        _ => next,
    })
}

/// An open record whose owner is known at `now` to be gone, as an abandoned one.
pub fn lapse(record: &Record, now: Timestamp) -> Option<Record> {
    let State::Open { work, .. } = &record.state else { return None };
    Some(Record {
        id: record.id.clone(),
        version: record.version.last(),
        created_at: Some(record.created()),
        written_at: record.held_until().min(now),
        state: State::Abandoned(work.clone()),
        extras: record.extras.clone(),
        ..*record
    })
}

#[cfg(test)]
mod tests;
