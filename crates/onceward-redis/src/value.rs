//! A value on the server, and the arguments of `swap.lua`.
//!
//! A value is a head and a row's body. The head holds `written_at`, the version's token and step,
//! `held_for`, `kept_for`, `claimed_at`, `bytes` and a byte for `unfinished`. Numbers are
//! big-endian doubles, because those are Lua's; a missing one is -1.
//!
//! A fresh claim is written without a script, and so without the server's time. In place of
//! `written_at` it has a negative number, which gives that time when added to the key's expiry.

use onceward_core::{
    Error, ErrorKind, Expect, Record, RecordId, Result, Span, Swap, Timestamp, Token, Version,
};
use onceward_remote::{Row, read_record};

pub(crate) const HEAD_BYTES: usize = 65;
/// The server counts from the start of the script, a little before the time that it stamps. The
/// script itself decides when a record has expired.
const EXPIRY_MARGIN_MS: u64 = 1000;

fn push_number(out: &mut Vec<u8>, number: Option<u64>) {
    out.extend(number.map_or(-1.0, |number| number as f64).to_be_bytes());
}

fn push_version(out: &mut Vec<u8>, version: Version) {
    out.extend(version.token.0);
    push_number(out, Some(version.step));
}

/// What `swap.lua` takes.
pub(crate) struct Arguments {
    /// A code, the expected version, and `written_at` unless the server is to stamp it.
    pub(crate) condition: Vec<u8>,
    /// The value without its first field. Empty for a removal.
    pub(crate) value: Vec<u8>,
    /// When the server frees the key: from now, or since the epoch if `written_at` is given.
    pub(crate) expiry_ms: u64,
}

impl Arguments {
    /// A condition that nothing meets makes the script a read.
    pub(crate) fn read() -> Self {
        Self::new(3, None, None)
    }

    pub(crate) fn of(swap: &Swap) -> Self {
        let row = Row::of(&swap.write);
        match swap.expect {
            Expect::Vacant => Self::new(0, None, row),
            Expect::Version(version) => Self::new(1, Some(version), row),
            Expect::Held(version) => Self::new(2, Some(version), row),
        }
    }

    /// The whole value, for a `SET` with `PX`.
    pub(crate) fn unstamped_value(&self) -> Vec<u8> {
        // The server rounds its time down to a millisecond, and no lease may end early.
        let before_expiry = (self.expiry_ms - 1) * 1000;
        [&(-(before_expiry as f64)).to_be_bytes()[..], &self.value].concat()
    }

    fn new(code: u8, expected: Option<Version>, row: Option<Row>) -> Self {
        let written_at = row.as_ref().and_then(|row| row.written_at).map(Timestamp::as_micros);
        let mut condition = Vec::with_capacity(33);
        condition.push(code);
        push_version(&mut condition, expected.unwrap_or(Version::first(Token([0; 16]))));
        push_number(&mut condition, written_at);
        let Some(row) = row else { return Self { condition, value: Vec::new(), expiry_ms: 0 } };
        let mut value = Vec::with_capacity(HEAD_BYTES + row.body.len());
        push_version(&mut value, row.version);
        push_number(&mut value, row.held_for.map(Span::as_micros));
        push_number(&mut value, Some(row.kept_for.as_micros()));
        push_number(&mut value, row.claimed_at.map(Timestamp::as_micros));
        push_number(&mut value, Some(row.bytes));
        value.push(row.unfinished.into());
        value.extend(row.body);
        let expiry_ms = (written_at.unwrap_or_default() + row.kept_for.as_micros()) / 1000;
        Self { condition, value, expiry_ms: expiry_ms + EXPIRY_MARGIN_MS }
    }
}

fn not_a_record(id: &RecordId) -> Error {
    Error::new(ErrorKind::Damaged, format!("the value of {id:?} is not a record"))
}

pub(crate) fn is_unstamped(value: &[u8]) -> bool {
    value.first_chunk().is_some_and(|first| f64::from_be_bytes(*first) < 0.0)
}

pub(crate) struct Head([u8; HEAD_BYTES]);

impl Head {
    pub(crate) fn of(id: &RecordId, value: &[u8]) -> Result<Self> {
        // The script stamps all that it returns, unless someone has taken the key's expiry away.
        value
            .first_chunk()
            .filter(|_| !is_unstamped(value))
            .copied()
            .map(Self)
            .ok_or_else(|| not_a_record(id))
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
