//! What the catalog says about the store as a whole, and about each archive file.

use onceward_core::{Result, Timestamp, codec};
use serde::{Deserialize, Serialize};

use super::frame::FileNumber;
use super::group::{Position, Ring};
use super::hash::HashSeed;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub(crate) hash_seed: HashSeed,
    /// Counts the catalog's commits.
    pub(crate) commit: u64,
    pub(crate) ring: Ring,
    /// The archive and the catalog hold every journal entry before this, and none after.
    pub(crate) cut: Position,
    /// The store's time, which never goes back, even across openings.
    pub(crate) time: Timestamp,
    pub(crate) next_file: FileNumber,
    /// The live records in the archive.
    pub(crate) records: u64,
    /// Each table's sum of row checksums, which reveals a row that is missing or stale.
    pub(crate) digests: [u64; 4],
    pub(crate) flags: Flags,
    /// About the space that each table's rows need. It is not stored: opening adds it up.
    #[serde(skip)]
    pub(crate) table_bytes: [u64; 4],
}

/// They share the byte in which format 2 had only the first.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "u8", into = "u8")]
pub(crate) struct Flags {
    /// Whether this is a backup that has taken no write of its own, so that a newer one may replace it.
    pub(crate) is_backup: bool,
    /// Whether the store refuses clear text.
    pub(crate) encrypts: bool,
    /// Whether the journal or the archive may still hold bytes of erased records.
    pub(crate) is_erasing: bool,
}

impl From<u8> for Flags {
    fn from(bits: u8) -> Self {
        Self { is_backup: bits & 1 != 0, encrypts: bits & 2 != 0, is_erasing: bits & 4 != 0 }
    }
}

impl From<Flags> for u8 {
    fn from(flags: Flags) -> Self {
        u8::from(flags.is_backup) | u8::from(flags.encrypts) << 1 | u8::from(flags.is_erasing) << 2
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(crate) struct FileInfo {
    /// The end of the window of expiry times that the file takes, unless it takes no more records.
    pub(crate) window_end: Option<Timestamp>,
    /// The committed length, in whole sectors. Anything after it is a leftover of a crash.
    pub(crate) length: u64,
    pub(crate) waste: Waste,
}

/// What an archive file holds beside its live and its expired records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Waste {
    /// The padding, and the records that later writes have replaced.
    pub(crate) bytes: u64,
    /// Whether one of those was erased, forgotten or purged.
    pub(crate) has_erased: bool,
    /// Whether one of those was abandoned or copied. Its key may be erased later, in another file.
    pub(crate) has_earlier_states: bool,
}

impl FileInfo {
    /// Also says whether the waste is known, which it was not in format 2.
    pub(crate) fn decode(mut bytes: &[u8]) -> Result<(Self, bool)> {
        let (window_end, length) = codec::decode_next(&mut bytes)?;
        let waste = (!bytes.is_empty()).then(|| codec::decode(bytes)).transpose()?;
        Ok((Self { window_end, length, waste: waste.unwrap_or_default() }, waste.is_some()))
    }
}
