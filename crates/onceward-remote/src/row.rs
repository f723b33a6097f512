//! A record as a server holds it: a few numbers that it compares, and bytes that it does not read.

use onceward_core::{
    Error, ErrorKind, Record, RecordId, Result, Span, State, Timestamp, Usage, Version, Write,
    codec,
};
use twox_hash::XxHash3_64;

/// A row names the format of its record, so that an earlier release refuses one that it cannot read.
const FIRST_VERSION: u8 = 1;
const VERSION: u8 = 3;
const HEAD_BYTES: usize = 1 + 8;

/// What a server stores for a write.
#[derive(Debug)]
pub struct Row {
    /// Names the write.
    pub version: Version,
    /// `None` has the server stamp it.
    pub written_at: Option<Timestamp>,
    /// For an open claim, how long after `written_at` its lease ends.
    pub held_for: Option<Span>,
    /// How long after `written_at` it expires.
    pub kept_for: Span,
    /// For an open claim, when its owner took it, unless that is `written_at`.
    pub claimed_at: Option<Timestamp>,
    /// Whether it is open or abandoned.
    pub unfinished: bool,
    /// What it counts against a quota of bytes.
    pub bytes: u64,
    /// The format version, a checksum of the record, and the record without its id.
    pub body: Vec<u8>,
}

impl Row {
    /// `None` for a removal.
    pub fn of(write: &Write) -> Option<Self> {
        let record = write.record()?;
        let (held_for, claimed_at) = match record.state {
            State::Open { lease, claimed_at, .. } => (Some(lease.unwrap_or(Span::MAX)), claimed_at),
            _ => (None, None),
        };
        let bytes = record.usage().bytes;
        let mut body = Vec::with_capacity(bytes as usize + 192);
        body.resize(
            HEAD_BYTES,
            if record.is_stored_as_format_1() { FIRST_VERSION } else { VERSION },
        );
        codec::encode_into(record, &mut body);
        let checksum = XxHash3_64::oneshot(&body[HEAD_BYTES..]);
        body[1..HEAD_BYTES].copy_from_slice(&checksum.to_le_bytes());
        body.drain(HEAD_BYTES..HEAD_BYTES + codec::encode(&record.id).len());
        let kept_for = held_for.unwrap_or_default().as_micros() + record.keep.as_micros();
        Some(Self {
            version: record.version,
            written_at: matches!(write, Write::Restore(_)).then_some(record.written_at),
            held_for,
            kept_for: Span::from_micros(kept_for),
            claimed_at,
            unfinished: record.is_unsettled(),
            bytes,
            body,
        })
    }
}

/// The record in a row's body, which must be `id`'s.
pub fn read_record(id: &RecordId, written_at: Timestamp, body: &[u8]) -> Result<Record> {
    let damaged = || Error::new(ErrorKind::Damaged, format!("the record of {id:?} is damaged"));
    let ([version, checksum @ ..], rest) =
        body.split_first_chunk::<HEAD_BYTES>().ok_or_else(damaged)?;
    let encoded = [&codec::encode(id), rest].concat();
    if XxHash3_64::oneshot(&encoded).to_le_bytes() != *checksum || *version < FIRST_VERSION {
        return Err(damaged());
    }
    if *version > VERSION {
        let message = format!("a newer release wrote {id:?}, in format {version}");
        return Err(Error::new(ErrorKind::NewerFormat, message));
    }
    Ok(Record { written_at, ..codec::decode(&encoded)? })
}

/// A live record in a usage count.
#[derive(Debug)]
pub struct Tallied {
    /// The tenant and the key.
    pub id: RecordId,
    /// What it counts against a quota of bytes.
    pub bytes: u64,
    /// If an owner holds it, when that owner took it.
    pub held_since: Option<Timestamp>,
    /// Whether it is open or abandoned.
    pub is_unfinished: bool,
}

impl Tallied {
    pub(crate) fn usage(&self) -> Usage {
        let is_held = self.held_since.is_some();
        let abandoned = (self.is_unfinished && !is_held).into();
        Usage { keys: 1, bytes: self.bytes, open_claims: is_held.into(), abandoned }
    }
}
