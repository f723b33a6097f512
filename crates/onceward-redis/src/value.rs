//! A value on the server, and the argument of `swap.lua`.
//!
//! A value is a head and a row's body. The head holds `written_at`, the version's token and step,
//! `held_for`, `kept_for`, `claimed_at`, `bytes` and a byte for `unfinished`. Numbers are
//! big-endian doubles, because those are Lua's; a missing one is -1.

use onceward_core::{
    Error, ErrorKind, Expect, Record, RecordId, Result, Span, Swap, Timestamp, Token, Version,
};
use onceward_remote::{Row, read_record};

pub(crate) const HEAD_BYTES: usize = 65;

fn push_number(out: &mut Vec<u8>, number: Option<u64>) {
    out.extend(number.map_or(-1.0, |number| number as f64).to_be_bytes());
}

fn push_version(out: &mut Vec<u8>, version: Version) {
    out.extend(version.token.0);
    push_number(out, Some(version.step));
}

/// The condition, `written_at`, `kept_for`, and then the value without its first field.
pub(crate) fn argument(swap: &Swap) -> Vec<u8> {
    let (code, version) = match swap.expect {
        Expect::Vacant => (0, Version::first(Token([0; 16]))),
        Expect::Version(version) => (1, version),
        Expect::Held(version) => (2, version),
    };
    let row = Row::of(&swap.write);
    let mut out = Vec::with_capacity(2 * HEAD_BYTES + row.as_ref().map_or(0, |row| row.body.len()));
    out.push(code);
    push_version(&mut out, version);
    push_number(&mut out, row.as_ref().and_then(|row| row.written_at).map(Timestamp::as_micros));
    push_number(&mut out, row.as_ref().map(|row| row.kept_for.as_micros()));
    if let Some(row) = row {
        push_version(&mut out, row.version);
        push_number(&mut out, row.held_for.map(Span::as_micros));
        push_number(&mut out, Some(row.kept_for.as_micros()));
        push_number(&mut out, row.claimed_at.map(Timestamp::as_micros));
        push_number(&mut out, Some(row.bytes));
        out.push(row.unfinished.into());
        out.extend(row.body);
    }
    out
}

fn not_a_record(id: &RecordId) -> Error {
    Error::new(ErrorKind::Damaged, format!("the value of {id:?} is not a record"))
}

pub(crate) struct Head([u8; HEAD_BYTES]);

impl Head {
    pub(crate) fn of(id: &RecordId, value: &[u8]) -> Result<Self> {
        value.first_chunk().copied().map(Self).ok_or_else(|| not_a_record(id))
    }

    fn number(&self, offset: usize) -> Option<u64> {
        let number = f64::from_be_bytes(*self.0[offset..].first_chunk()?);
        (number >= 0.0).then_some(number as u64)
    }

    fn written_at(&self) -> Timestamp {
        Timestamp::from_micros(self.number(0).unwrap_or_default())
    }

    fn lasts_past(&self, offset: usize, now: Timestamp) -> bool {
        self.number(offset).is_some_and(|span| now < self.written_at() + Span::from_micros(span))
    }

    pub(crate) fn is_live(&self, now: Timestamp) -> bool {
        self.lasts_past(40, now)
    }

    pub(crate) fn held_since(&self, now: Timestamp) -> Option<Timestamp> {
        let claimed_at = self.number(48).map_or(self.written_at(), Timestamp::from_micros);
        self.lasts_past(32, now).then_some(claimed_at)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.number(56).unwrap_or_default()
    }

    pub(crate) fn is_unfinished(&self) -> bool {
        self.0[64] != 0
    }
}

pub(crate) fn record(id: &RecordId, value: &[u8]) -> Result<Record> {
    let head = Head::of(id, value)?;
    let record = read_record(id, head.written_at(), &value[HEAD_BYTES..])?;
    // Otherwise no swap could ever meet the version that it has read.
    let mut version = Vec::with_capacity(24);
    push_version(&mut version, record.version);
    if head.0[8..32] == version { Ok(record) } else { Err(not_a_record(id)) }
}
