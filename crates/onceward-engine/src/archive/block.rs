//! Records that expire at about the same time, packed together.

use std::borrow::Cow;

use onceward_core::{
    Blob, Error, ErrorKind, Record, RecordId, Result, Span, Stage, Standing, Timestamp, Usage,
    codec,
};
use serde::{Deserialize, Serialize};

use crate::log::id_in;
use crate::shard::KeyHash;

/// With redb's overhead this fills a 16 KiB page. redb rounds larger values up to a power of two.
pub(super) const CHUNK_BYTES: usize = (16 << 10) - 128;
/// A block may grow to this many chunks to fill its last one better.
const CHUNKS_MAX: usize = 4;
const LENGTH_BYTES: usize = 4;

/// Orders blocks by when their last record expires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BlockKey {
    pub(crate) expires_at: Timestamp,
    /// 48 bits, never used twice.
    pub(super) serial: u64,
}

impl BlockKey {
    pub(super) fn row(self, chunk: u16) -> u128 {
        u128::from(self.expires_at.as_micros()) << 64
            | u128::from(self.serial << 16 | u64::from(chunk))
    }

    pub(super) fn of_row(row: u128) -> Self {
        Self { expires_at: Timestamp::from_micros((row >> 64) as u64), serial: row as u64 >> 16 }
    }
}

/// A block's directory row: all that opening the store needs to know about it.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Summary {
    /// Little-endian bytes, which encode shorter and faster than random `u64`s.
    pub(crate) hashes: Vec<[u8; 8]>,
    /// Tenant prefixes, and what each holds here.
    pub(crate) tenants: Vec<(Blob, Usage)>,
    pub(crate) unfinished: u32,
}

impl Summary {
    pub(crate) fn add(&mut self, tenant: &[u8], standing: Standing, hash: KeyHash) {
        self.hashes.push(hash.to_bytes());
        self.unfinished += u32::from(standing.stage != Stage::Finished);
        match self.tenants.iter_mut().rev().find(|(known, _)| **known == *tenant) {
            Some((_, usage)) => *usage += standing.usage(),
            None => self.tenants.push((tenant.into(), standing.usage())),
        }
    }
}

/// A record on its way into a block.
pub(crate) struct Encoded<'a> {
    pub(crate) bytes: Cow<'a, [u8]>,
    pub(crate) hash: KeyHash,
    pub(crate) standing: Standing,
}

impl Encoded<'_> {
    pub(crate) fn new(record: &Record, hash: KeyHash) -> Self {
        Self { bytes: codec::encode(record).into(), hash, standing: record.standing() }
    }
}

/// Its own length, then each record behind its length. Lengths are little-endian `u32`s.
pub(crate) struct Block(pub(crate) Vec<u8>);

impl Block {
    pub(super) fn declared_length(front: &[u8]) -> Option<usize> {
        front.first_chunk().map(|length| u32::from_le_bytes(*length) as usize)
    }

    fn encoded_records(&self) -> impl Iterator<Item = Result<&[u8]>> {
        let mut rest = self.0.get(LENGTH_BYTES..).unwrap_or_default();
        std::iter::from_fn(move || {
            let whole = std::mem::take(&mut rest);
            let split = Self::declared_length(whole)
                .and_then(|n| whole[LENGTH_BYTES..].split_at_checked(n));
            match split {
                Some((record, tail)) => {
                    rest = tail;
                    Some(Ok(record))
                }
                None if whole.is_empty() => None,
                None => Some(Err(Error::new(ErrorKind::Damaged, "a block ends inside a record"))),
            }
        })
    }

    pub(crate) fn records(&self) -> Result<Vec<Record>> {
        self.encoded_records().map(|encoded| codec::decode(encoded?)).collect()
    }

    /// Decodes only the record that is asked for: an encoding starts with the id.
    pub(crate) fn find(&self, id: &RecordId) -> Result<Option<Record>> {
        let prefix = codec::encode(id);
        for encoded in self.encoded_records() {
            let encoded = encoded?;
            if encoded.starts_with(&prefix) {
                return codec::decode(encoded).map(Some);
            }
        }
        Ok(None)
    }
}

/// Builds one block at a time.
#[derive(Default)]
pub(crate) struct Packer {
    bytes: Vec<u8>,
    pub(super) summary: Summary,
    first_expiry: Timestamp,
    pub(super) last_expiry: Timestamp,
}

impl Packer {
    /// An open claim is never swept: a crash may turn it into an abandoned one at any time.
    pub(crate) fn expiry(standing: Standing) -> Timestamp {
        if standing.stage == Stage::Open { Timestamp::NEVER } else { standing.expires_at }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether the next record, in order of expiry, belongs in this block.
    pub(crate) fn accepts(&self, record: &Encoded<'_>, now: Timestamp) -> bool {
        if self.is_empty() {
            return true;
        }
        // A block is swept as one, so this bounds how long an expired record outstays its TTL.
        let spread =
            Span::from_micros((self.first_expiry.since(now).as_micros() / 128).max(1_000_000));
        let chunks = self.bytes.len().div_ceil(CHUNK_BYTES);
        let free = chunks * CHUNK_BYTES - self.bytes.len();
        let fits = LENGTH_BYTES + record.bytes.len() <= free;
        let wasteful = free > CHUNK_BYTES / 8 && chunks < CHUNKS_MAX;
        Self::expiry(record.standing) <= self.first_expiry + spread && (fits || wasteful)
    }

    pub(crate) fn push(&mut self, record: &Encoded<'_>) {
        let expiry = Self::expiry(record.standing);
        if self.is_empty() {
            self.bytes.resize(LENGTH_BYTES, 0);
            (self.first_expiry, self.last_expiry) = (expiry, expiry);
        }
        self.last_expiry = self.last_expiry.max(expiry);
        self.bytes.extend((record.bytes.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(&record.bytes);
        let length = self.bytes.len() as u32;
        self.bytes[..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
        let tenant = RecordId::tenant_prefix_in(id_in(&record.bytes));
        self.summary.add(tenant, record.standing, record.hash);
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.summary.hashes.clear();
        self.summary.tenants.clear();
        self.summary.unfinished = 0;
    }
}
