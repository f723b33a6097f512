//! A record's stored form. A result without extras is stored as in format 1. Any other state is
//! replaced by a variant that holds the extras and then the state.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::codec::{self, Fields};
use crate::{
    Blob, Extras, KeyId, Reconciled, Record, Span, State, StoredFingerprint, Timestamp, Token,
    Unfinished,
};

const COMPLETED_VARIANT: u8 = 2;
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

    /// Appends the same bytes as serde. It writes the two records of a usual request itself, a first
    /// claim and a result, which takes a quarter of the instructions.
    pub fn encode_into(&self, out: &mut Vec<u8>) {
        let (buffer, id) = (&mut [0; _], self.id.as_bytes());
        let mut fields = Fields::new(buffer);
        match id.len() {
            short @ 0..=250 => out.push(short as u8),
            long => codec::encode_into(&long, out),
        }
        out.extend_from_slice(id);
        fields.array(self.version.token.0);
        fields.number(self.version.step);
        match self.fingerprint {
            StoredFingerprint::Unknown => fields.raw([0]),
            StoredFingerprint::Bytes(digest) | StoredFingerprint::Parts(digest) => {
                fields.raw([1 + u8::from(matches!(self.fingerprint, StoredFingerprint::Parts(_)))]);
                fields.array(digest);
            }
            StoredFingerprint::Encrypted => fields.raw([3]),
        }
        fields.number(self.attempt.into());
        fields.option(self.created_at.map(Timestamp::as_micros));
        fields.number(self.written_at.as_micros());
        fields.number(self.keep.as_micros());
        match (&self.state, self.extras.as_deref()) {
            (State::Completed(result) | State::Failed(result), None) => {
                fields.raw([COMPLETED_VARIANT + u8::from(matches!(self.state, State::Failed(_)))]);
                fields.number(result.len() as u64);
                fields.append_to(out);
                out.extend_from_slice(result);
            }
            (State::Open { work, claimed_at: None, lease }, None) if work.progress.is_none() => {
                // No extras, the variant `Open`, and then no recovery point after the token.
                fields.raw([FORMAT_3_VARIANT as u8, 0, 0]);
                fields.array(work.origin.0);
                fields.raw([0, work.downstream as u8]);
                fields.option(work.ttl.map(Span::as_micros));
                fields.raw([work.follows_doubt.into(), 0]);
                fields.option(lease.map(Span::as_micros));
                fields.append_to(out);
            }
            (state, extras) => {
                fields.append_to(out);
                codec::encode_into(&(FORMAT_3_VARIANT, extras, state), out);
            }
        }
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
                Format2Extras(request, is_given_up, label, encrypted_with),
                old,
            ) => {
                let reconciled = Reconciled { attempts: 0, is_given_up };
                let extras =
                    Extras { request, reconciled, label, encrypted_with, ..Extras::default() };
                (old.into(), Some(extras.into()))
            }
            StoredState::Format3(extras, state) => (state, extras.map(Into::into)),
        };
        Ok(Self { id, version, fingerprint, attempt, created_at, written_at, keep, state, extras })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Downstream, TenantName, Version};

    #[test]
    fn a_record_encodes_itself_as_serde_does() {
        let numbers = [0, 250, 251, 0xffff, 0x1_0000, 0xffff_ffff, 0x1_0000_0000, u64::MAX];
        let fingerprints = [
            StoredFingerprint::Unknown,
            StoredFingerprint::Bytes([1; 32]),
            StoredFingerprint::Parts([2; 32]),
            StoredFingerprint::Encrypted,
        ];
        for (case, number) in (0..1024).flat_map(|case| numbers.map(|number| (case, number))) {
            let (has, bytes) = (|bit: usize| case >> bit & 1 == 1, vec![7; number as usize % 997]);
            let (time, span) = (Timestamp::from_micros(number), Span::from_micros(number));
            let work = Unfinished {
                origin: Token([3; 16]),
                progress: has(0).then(|| bytes[..].into()),
                downstream: if has(1) { Downstream::DerivedFromId } else { Downstream::Derived },
                ttl: has(2).then_some(span),
                follows_doubt: has(3),
            };
            let (claimed_at, lease) = (has(4).then_some(time), has(5).then_some(span));
            let states = [
                State::Open { work: work.clone(), claimed_at, lease },
                State::Abandoned(work),
                State::Completed(bytes[..].into()),
                State::Failed(bytes[..].into()),
                State::Forgotten,
                State::Erased,
            ];
            for state in states {
                let record = Record {
                    id: TenantName::new("shop").unwrap().id(&bytes),
                    version: Version { token: Token([4; 16]), step: number },
                    fingerprint: fingerprints[case >> 8],
                    attempt: number as u32,
                    created_at: has(6).then_some(time),
                    written_at: time,
                    keep: span,
                    state,
                    extras: has(7)
                        .then(|| Extras { reconciled: 1.into(), ..Extras::default() }.into()),
                };
                let mut encoded = Vec::new();
                record.encode_into(&mut encoded);
                assert_eq!(encoded, codec::encode(&record), "{record:?}");
            }
        }
    }
}
