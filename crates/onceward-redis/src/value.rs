//! A value on the server, and the arguments of `swap.lua`.
//!
//! A value is a head and a row's body. The head holds `before_expiry`, the version's token and step,
//! `held_for`, `kept_for`, `claimed_at`, `bytes` and a byte for `unfinished`. Numbers are
//! big-endian doubles, because those are Lua's; a missing one is -1.
//!
//! The key's own expiry is the server's stamp: `written_at` is `before_expiry` before it. So a
//! client can make the whole value, and a plain `SET` can write it.

use onceward_core::{
    Error, ErrorKind, Expect, Record, RecordId, Result, Span, Swap, Timestamp, Token, Version,
    Write,
};
use onceward_remote::{Row, read_record};

pub(crate) const HEAD_BYTES: usize = 65;
/// The server frees a key this long after it has expired by `swap.lua`'s finer clock.
const EXPIRY_MARGIN_MS: u64 = 1000;

fn push_number(out: &mut Vec<u8>, number: Option<u64>) {
    out.extend(number.map_or(-1.0, |number| number as f64).to_be_bytes());
}

fn push_version(out: &mut Vec<u8>, version: Version) {
    out.extend(version.token.0);
    push_number(out, Some(version.step));
}

/// When the server frees a key.
#[derive(Clone, Copy)]
pub(crate) enum Expiry {
    InMs(u64),
    /// Since the epoch.
    AtMs(u64),
}

impl Expiry {
    /// As `SET` takes it.
    pub(crate) fn option(self) -> (&'static str, u64) {
        match self {
            Self::InMs(ms) => ("PX", ms),
            Self::AtMs(ms) => ("PXAT", ms),
        }
    }
}

/// A write's value, which is empty for a removal, and its expiry.
pub(crate) fn of(write: &Write) -> (Vec<u8>, Expiry) {
    let Some(row) = Row::of(write) else { return (Vec::new(), Expiry::InMs(0)) };
    let written_at = row.written_at.map(Timestamp::as_micros);
    let ms = (written_at.unwrap_or_default() + row.kept_for.as_micros()) / 1000 + EXPIRY_MARGIN_MS;
    let (before_expiry, expiry) = match written_at {
        Some(written_at) => (ms * 1000 - written_at, Expiry::AtMs(ms)),
        // The server rounds its time down to a millisecond, and nothing may end early.
        None => (ms * 1000 - 999, Expiry::InMs(ms)),
    };
    let mut value = Vec::with_capacity(HEAD_BYTES + row.body.len());
    push_number(&mut value, Some(before_expiry));
    push_version(&mut value, row.version);
    push_number(&mut value, row.held_for.map(Span::as_micros));
    push_number(&mut value, Some(row.kept_for.as_micros()));
    push_number(&mut value, row.claimed_at.map(Timestamp::as_micros));
    push_number(&mut value, Some(row.bytes));
    value.push(row.unfinished.into());
    value.extend(row.body);
    (value, expiry)
}

/// What `swap.lua` takes.
pub(crate) struct Arguments {
    /// A code and the expected version.
    pub(crate) condition: Vec<u8>,
    pub(crate) value: Vec<u8>,
    pub(crate) expiry: Expiry,
}

impl Arguments {
    /// A condition that nothing meets makes the script a read.
    pub(crate) fn read() -> Self {
        Self::new(3, None, (Vec::new(), Expiry::InMs(0)))
    }

    pub(crate) fn of(swap: &Swap) -> Self {
        match swap.expect {
            Expect::Vacant => Self::new(0, None, of(&swap.write)),
            Expect::Version(version) => Self::new(1, Some(version), of(&swap.write)),
            Expect::Held(version) => Self::new(2, Some(version), of(&swap.write)),
        }
    }

    fn new(code: u8, expected: Option<Version>, (value, expiry): (Vec<u8>, Expiry)) -> Self {
        let mut condition = vec![code];
        push_version(&mut condition, expected.unwrap_or(Version::first(Token([0; 16]))));
        Self { condition, value, expiry }
    }
}

fn not_a_record(id: &RecordId) -> Error {
    let message = format!("the value of {id:?} is not a record, or has lost its expiry");
    Error::new(ErrorKind::Damaged, message)
}

pub(crate) struct Head {
    bytes: [u8; HEAD_BYTES],
    expires_ms: u64,
}

impl Head {
    /// `expires_ms` is the answer to `PEXPIRETIME`.
    pub(crate) fn of(id: &RecordId, value: &[u8], expires_ms: i64) -> Result<Self> {
        let parts = value.first_chunk().zip(u64::try_from(expires_ms).ok());
        let head = parts.map(|(&bytes, expires_ms)| Self { bytes, expires_ms });
        head.filter(Self::keeps_its_margin).ok_or_else(|| not_a_record(id))
    }

    /// No checksum covers these two, and either could make a live record pass for expired.
    fn keeps_its_margin(&self) -> bool {
        let margin = || self.number(0)?.checked_sub(self.number(40)?);
        margin().is_some_and(|margin| margin.abs_diff(EXPIRY_MARGIN_MS * 1000) <= 2000)
    }

    fn number(&self, offset: usize) -> Option<u64> {
        let number = f64::from_be_bytes(*self.bytes[offset..].first_chunk()?);
        (number >= 0.0).then_some(number as u64)
    }

    pub(crate) fn written_at(&self) -> Timestamp {
        let expires = self.expires_ms.saturating_mul(1000);
        Timestamp::from_micros(expires.saturating_sub(self.number(0).unwrap_or_default()))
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
        self.bytes[64] != 0
    }
}

pub(crate) fn record(id: &RecordId, value: &[u8], expires_ms: i64) -> Result<Record> {
    let head = Head::of(id, value, expires_ms)?;
    let record = read_record(id, head.written_at(), &value[HEAD_BYTES..])?;
    // Otherwise no swap could ever meet the version that it has read.
    let mut version = Vec::with_capacity(24);
    push_version(&mut version, record.version);
    if head.bytes[8..32] == version { Ok(record) } else { Err(not_a_record(id)) }
}
