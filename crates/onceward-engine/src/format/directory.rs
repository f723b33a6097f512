//! The catalog's directory of the archive. It holds all that opening, expiry and quotas need, so
//! that none of them reads a record.

use onceward_core::{Blob, Error, ErrorKind, Record, Result, State, Timestamp, Usage, codec};

use super::frame::{FILE_BYTES_MAX, Location};
use super::hash::KeyHash;

const ENTRY_BYTES: usize = 12;
/// The widths of an entry's fields: hash, frame bytes, frame bytes less usage, tenant, kind.
const FIELD_BITS: [u32; 5] = [KeyHash::BITS, 28, 14, 12, 2];

/// What a write left for its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A record that nobody has to settle: a result, or a key that was turned away, forgotten or erased.
    Finished,
    Abandoned,
    /// Nothing. In the directory, it marks a record that a later write has replaced.
    Removed,
    /// An open claim, which is never in the archive.
    Open,
}

impl Kind {
    pub(crate) fn of(record: Option<&Record>) -> Self {
        match record.map(|record| &record.state) {
            Some(State::Abandoned(_)) => Self::Abandoned,
            Some(State::Open { .. }) => Self::Open,
            Some(_) => Self::Finished,
            None => Self::Removed,
        }
    }

    /// What a finished or abandoned record of this size counts.
    pub(crate) fn usage(self, bytes: u32) -> Usage {
        let abandoned = (self == Self::Abandoned).into();
        Usage { keys: 1, bytes: bytes.into(), open_claims: 0, abandoned }
    }
}

/// Lists a run of frames that lie end to end and expire at about the same time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DirectoryRow {
    /// The first frame's, and the row's key.
    pub(crate) start: Location,
    /// When the last of them expires.
    pub(crate) expires_at: Timestamp,
    /// The prefixes of their tenants.
    pub(crate) tenants: Vec<Blob>,
    pub(crate) entries: Vec<DirectoryEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DirectoryEntry {
    pub(crate) hash: KeyHash,
    pub(crate) location: Location,
    pub(crate) frame_bytes: u32,
    /// What the record counts against a quota of bytes.
    pub(crate) usage_bytes: u32,
    /// A place in the row's `tenants`.
    pub(crate) tenant: u16,
    pub(crate) kind: Kind,
}

impl DirectoryEntry {
    pub(crate) fn usage(&self) -> Usage {
        self.kind.usage(self.usage_bytes)
    }

    pub(crate) fn end(&self) -> u64 {
        u64::from(self.location.offset) + u64::from(self.frame_bytes)
    }
}

impl DirectoryRow {
    /// So many entries nearly fill one of redb's pages.
    pub(crate) const ENTRIES_MAX: usize = 328;

    pub(crate) fn live(&self) -> impl Iterator<Item = &DirectoryEntry> {
        self.entries.iter().filter(|entry| entry.kind != Kind::Removed)
    }

    pub(crate) fn live_bytes(&self) -> u64 {
        self.live().map(|entry| u64::from(entry.frame_bytes)).sum()
    }

    pub(crate) fn tenant(&self, entry: &DirectoryEntry) -> &[u8] {
        &self.tenants[usize::from(entry.tenant)]
    }

    /// What `entries` count against each of the row's tenants.
    pub(crate) fn usage_by_tenant<'a>(
        &self,
        entries: impl Iterator<Item = &'a DirectoryEntry>,
    ) -> impl Iterator<Item = (&Blob, Usage)> {
        let mut usages = vec![Usage::default(); self.tenants.len()];
        entries.for_each(|entry| usages[usize::from(entry.tenant)] += entry.usage());
        self.tenants.iter().zip(usages)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = codec::encode(&(self.expires_at, &self.tenants));
        bytes.reserve(self.entries.len() * ENTRY_BYTES);
        for entry in &self.entries {
            let overhead = entry.frame_bytes - entry.usage_bytes;
            let fields = [
                entry.hash.0,
                entry.frame_bytes.into(),
                overhead.into(),
                entry.tenant.into(),
                entry.kind as u64,
            ];
            let (mut packed, mut shift) = (0, 0);
            for (&field, bits) in fields.iter().zip(&FIELD_BITS) {
                packed |= u128::from(field) << shift;
                shift += bits;
            }
            bytes.extend_from_slice(&packed.to_le_bytes()[..ENTRY_BYTES]);
        }
        bytes
    }

    /// How many live entries an encoded row has. Their kind is in the top bits of their last byte.
    pub(crate) fn count_live(mut bytes: &[u8]) -> Result<u64> {
        codec::decode_next::<(Timestamp, Vec<&[u8]>)>(&mut bytes)?;
        let is_live =
            |entry: &&[u8; ENTRY_BYTES]| entry[ENTRY_BYTES - 1] >> 6 != Kind::Removed as u8;
        Ok(bytes.as_chunks().0.iter().filter(is_live).count() as u64)
    }

    pub(crate) fn decode(key: &[u8], mut bytes: &[u8]) -> Result<Self> {
        let (expires_at, tenants): (_, Vec<Blob>) = codec::decode_next(&mut bytes)?;
        let start = Location::from_key(key)?;
        let (mut location, (packed_entries, rest)) = (start, bytes.as_chunks::<ENTRY_BYTES>());
        let mut entries = Vec::with_capacity(packed_entries.len());
        for packed in packed_entries {
            let mut wide = [0; 16];
            wide[..ENTRY_BYTES].copy_from_slice(packed);
            let mut packed = u128::from_le_bytes(wide);
            let [hash, frame_bytes, overhead, tenant, kind] = FIELD_BITS.map(|bits| {
                let field = packed as u64 & ((1 << bits) - 1);
                packed >>= bits;
                field
            });
            let Some(&kind) = [Kind::Finished, Kind::Abandoned, Kind::Removed].get(kind as usize)
            else {
                break;
            };
            if overhead > frame_bytes
                || tenant as usize >= tenants.len()
                || u64::from(location.offset) >= FILE_BYTES_MAX
            {
                break;
            }
            let (frame_bytes, usage_bytes) = (frame_bytes as u32, (frame_bytes - overhead) as u32);
            entries.push(DirectoryEntry {
                hash: KeyHash(hash),
                location,
                frame_bytes,
                usage_bytes,
                tenant: tenant as u16,
                kind,
            });
            location.offset += frame_bytes;
        }
        if entries.len() < packed_entries.len() || !rest.is_empty() {
            return Err(Error::new(ErrorKind::Damaged, "a directory row does not decode"));
        }
        Ok(Self { start, expires_at, tenants, entries })
    }
}
