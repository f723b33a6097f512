//! What a claim and its owner may write, as pure functions. Every backend runs under these rules.

mod doubt;

use std::sync::Arc;

pub use doubt::{Conclusion, Evidence, Redelivery, Report, conclude};

use crate::{
    Blob, Downstream, Extras, Fingerprint, Reconciled, Record, RecordId, Span, State,
    StoredFingerprint, Timestamp, Token, Unfinished, Version, Write,
};

/// What a caller asks for when it claims a key.
#[derive(Clone, Debug)]
pub struct Request {
    /// The tenant and the key.
    pub id: RecordId,
    /// The request that the key is used for.
    pub fingerprint: Fingerprint,
    /// The fingerprint that the same request had in format 1, whose rules took some different
    /// requests for one. It counts only for a record of that format.
    pub format_1_fingerprint: Option<Fingerprint>,
    /// How long the claim holds without renewal.
    pub lease: Option<Span>,
    /// How long the result is kept, unless an earlier attempt asked for longer.
    pub ttl: Span,
    /// How long the record is kept if the claim is abandoned.
    pub keep_abandoned: Span,
    /// What the downstream keys of a new key are made from.
    pub downstream: Downstream,
    /// Which unfinished keys it takes over.
    pub takeover: Takeover,
    /// What is stored beside the claim. Where it sets nothing, a takeover keeps what it finds.
    pub extras: Option<Arc<Extras>>,
}

/// Which unfinished keys without an owner a claim takes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// None.
    Never,
    /// Those that were turned away, as the next delivery of a webhook does.
    Redelivered,
    /// Those in doubt too, as a webhook does that resumes.
    RedeliveredOrInDoubt,
    /// All that are for the same request.
    Always,
}

/// What a live record means for a caller that wants its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The key belongs to another request.
    Mismatch,
    /// The key belongs to a request with the same fields, whose type has another name.
    OtherType,
    /// Replay the success.
    Completed,
    /// Replay the refusal.
    Failed,
    /// The work has ended, and there is nothing left to replay.
    Erased,
    /// An owner is at work.
    Busy,
    /// An earlier attempt may have had an effect, and this caller does not take over.
    InDoubt,
    /// The caller may replace the record with its claim.
    Available,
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
    /// Report that this attempt most likely did nothing, and keep the record for this long.
    TurnAway(Span),
    /// Leave, with the outcome unknown.
    Abandon,
    /// Stay, under a new lease, and with a new recovery point if one is given.
    Continue(Option<Span>, Option<Blob>),
}

/// Judges a decrypted record that has not expired.
#[inline]
pub fn judge(record: &Record, now: Timestamp, request: &Request) -> Verdict {
    use Takeover::{Always, Never, Redelivered, RedeliveredOrInDoubt};
    let matches = |fingerprint| record.fingerprint.matches(fingerprint);
    let is_same_request = matches(request.fingerprint)
        || record.version.token.may_be_format_1()
            && request.format_1_fingerprint.is_some_and(matches);
    let own_type = request.extras.as_ref().and_then(|extras| extras.request_type.as_deref());
    match (&record.state, request.takeover) {
        (State::Forgotten, _) => Verdict::Available,
        // A delivery that a wrong path turned away must not block the event at the right one.
        (State::TurnedAway(work), Redelivered | RedeliveredOrInDoubt)
            if work.progress.is_none() =>
        {
            Verdict::Available
        }
        _ if !is_same_request => Verdict::Mismatch,
        _ if own_type.zip(record.request_type()).is_some_and(|(own, first)| own != first) => {
            Verdict::OtherType
        }
        (State::Completed(_), _) => Verdict::Completed,
        (State::Failed(_), _) => Verdict::Failed,
        (State::Erased, _) => Verdict::Erased,
        _ if record.is_held(now) => Verdict::Busy,
        (_, Always | RedeliveredOrInDoubt) | (State::TurnedAway(_), Redelivered) => {
            Verdict::Available
        }
        (_, Never | Redelivered) => Verdict::InDoubt,
    }
}

/// The record that makes `owner` the owner of a new key.
#[inline(always)]
pub fn first_claim(request: &Request, owner: Token) -> Record {
    let downstream = match (request.downstream, request.takeover) {
        (Downstream::Derived, Takeover::Redelivered | Takeover::RedeliveredOrInDoubt) => {
            Downstream::DerivedFromId
        }
        (downstream, _) => downstream,
    };
    let ttl = Some(request.ttl);
    let work = Unfinished { origin: owner, progress: None, downstream, ttl, follows_doubt: false };
    Record {
        id: request.id.clone(),
        version: Version::first(owner),
        fingerprint: request.fingerprint.into(),
        attempt: 1,
        created_at: None,
        written_at: Timestamp::default(),
        keep: request.keep_abandoned,
        state: State::Open { work, claimed_at: None, lease: request.lease },
        extras: request.extras.clone(),
    }
}

/// The same, in place of `replaced`.
pub(crate) fn later_claim(request: &Request, owner: Token, replaced: &Record) -> Record {
    let mut record = first_claim(request, owner);
    let State::Open { work, .. } = &mut record.state else { return record };
    let Some(earlier) = replaced.unfinished() else {
        work.downstream = Downstream::AfterForget;
        return record;
    };
    // A retry with a shorter TTL shortens neither the result's life nor the doubt's.
    let ttl = replaced.claim_ttl().max(Some(request.ttl));
    *work = Unfinished { ttl, follows_doubt: replaced.is_unsettled(), ..earlier.clone() };
    record.keep = record.keep.max(replaced.keep);
    record.attempt = replaced.attempt.saturating_add(1);
    record.created_at = Some(replaced.created());
    let old = replaced.extras.as_deref().cloned().unwrap_or_default();
    record.with_extras(|new| {
        new.request = new.request.take().or(old.request);
        new.label = new.label.take().or(old.label);
        new.request_type = new.request_type.take().or(old.request_type);
        (new.downstream_scope, new.reconciled) = (old.downstream_scope, old.reconciled);
    })
}

/// The write that carries out `action` on an unfinished record, as `version`.
#[inline(always)]
pub fn act(record: &Record, version: Version, action: Action) -> Write {
    match action {
        Action::Complete(result, ttl) if record.extras.is_none() => {
            Write::Put(successor(record, version, State::Completed(result), ttl))
        }
        action => act_otherwise(record, version, action),
    }
}

#[inline(always)]
fn successor(record: &Record, version: Version, state: State, keep: Span) -> Record {
    let (id, created_at, extras) =
        (record.id.clone(), Some(record.created()), record.extras.clone());
    Record { id, version, created_at, keep, state, extras, ..*record }
}

fn act_otherwise(record: &Record, version: Version, action: Action) -> Write {
    let mut work =
        record.unfinished().cloned().unwrap_or_else(|| Unfinished::foreign(version.token, None));
    let (state, keep) = match action {
        Action::Complete(result, ttl) => (State::Completed(result), ttl),
        Action::Fail(result, ttl) => (State::Failed(result), ttl),
        // Only when no attempt can have had an effect is the key new again.
        Action::Release if record.attempt == 1 && work.progress.is_none() => {
            return never_happened(record, version);
        }
        // A later attempt that does nothing does not end the doubt of an earlier one, and does not
        // start one either.
        Action::Release if !work.follows_doubt && work.progress.is_none() => {
            (State::TurnedAway(work), record.claim_ttl().unwrap_or(record.keep))
        }
        Action::TurnAway(ttl) if !work.follows_doubt => (State::TurnedAway(work), ttl),
        Action::Release | Action::TurnAway(_) | Action::Abandon => {
            (State::Abandoned(work), record.keep)
        }
        Action::Continue(lease, progress) => {
            work.progress = progress.or(work.progress);
            (State::Open { work, claimed_at: record.claimed(), lease }, record.keep)
        }
    };
    let next = successor(record, version, state, keep);
    let serves_the_work = |extras: &Arc<Extras>| {
        extras.request.is_some()
            || extras.reconciled != Reconciled::default()
            || extras.downstream_scope.is_some()
    };
    Write::Put(if next.result().is_some() && next.extras.as_ref().is_some_and(serves_the_work) {
        next.with_extras(|it| (it.request, it.reconciled, it.downstream_scope) = Default::default())
    } else {
        next
    })
}

/// The write that makes an unfinished key new again, because its work never happened. Derived
/// downstream keys stay as they were, so a gateway still deduplicates if that was an error.
pub fn never_happened(record: &Record, version: Version) -> Write {
    match record.unfinished() {
        Some(Unfinished { downstream: Downstream::AfterForget, .. }) => forget(record, version),
        _ => Write::Remove(record.id.clone()),
    }
}

/// The write that asks for a key's work to be done again. It leaves a mark for one TTL, because
/// the derived downstream keys would be replays at a gateway.
pub fn forget(record: &Record, version: Version) -> Write {
    Write::Put(Record {
        id: record.id.clone(),
        version,
        fingerprint: StoredFingerprint::Unknown,
        attempt: 1,
        created_at: None,
        written_at: Timestamp::default(),
        keep: record.claim_ttl().unwrap_or(record.keep),
        state: State::Forgotten,
        extras: None,
    })
}

/// A key in doubt that would expire, as one that is kept until it is settled. Earlier formats
/// gave every such key an expiry.
pub fn keep_until_settled(record: &Record, now: Timestamp) -> Option<Record> {
    if record.is_held(now) || record.is_kept_until_settled() {
        return None;
    }
    let mut kept = lapse(record, now).unwrap_or_else(|| record.clone());
    keep_doubt(&mut kept);
    kept.is_unsettled().then_some(kept)
}

/// Has an open or abandoned record stay until it is settled.
pub fn keep_doubt(record: &mut Record) {
    let ttl = record.claim_ttl();
    if let State::Open { work, .. } | State::Abandoned(work) = &mut record.state {
        (work.ttl, record.keep) = (ttl, Span::MAX);
    }
}

/// An open record whose owner is known at `now` to be gone, as the same version with its lease over.
pub fn with_lease_over(record: &Record, now: Timestamp) -> Record {
    let mut ended = record.clone();
    if let State::Open { lease, .. } = &mut ended.state {
        *lease = Some(record.held_until().min(now).since(record.written_at));
    }
    ended
}

/// Whether a write takes away bytes of the caller's that must then leave the disk. That is so when
/// a key is erased, forgotten or removed by anybody but its owner.
#[inline(always)]
pub fn erases(old: &Record, new: Option<&Record>, is_by_owner: bool) -> bool {
    // Even an empty result counts, because a request and steps may have come before it.
    let had_contents = || old.result().or(old.progress()).or(old.request()).is_some();
    match new {
        Some(Record {
            state: State::Open { .. } | State::Completed(_) | State::Failed(_), ..
        }) => false,
        None | Some(Record { state: State::Forgotten | State::Erased, .. }) => {
            !is_by_owner && had_contents()
        }
        Some(new) => {
            new.version.token != old.version.token
                && (new.payload(), new.request()) != (old.payload(), old.request())
        }
    }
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
