//! What the catalog says about the store as a whole, and about each archive file.

use onceward_core::Timestamp;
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
}

/// They share the byte in which format 2 had only the first.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "u8", into = "u8")]
pub(crate) struct Flags {
    /// Whether this is a backup that has taken no write of its own, so that a newer one may replace it.
    pub(crate) is_backup: bool,
    /// Whether the store refuses clear text.
    pub(crate) encrypts: bool,
}

impl From<u8> for Flags {
    fn from(bits: u8) -> Self {
        Self { is_backup: bits & 1 != 0, encrypts: bits & 2 != 0 }
    }
}

impl From<Flags> for u8 {
    fn from(flags: Flags) -> Self {
        u8::from(flags.is_backup) | u8::from(flags.encrypts) << 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileInfo {
    /// The end of the window of expiry times that the file takes, unless it takes no more records.
    pub(crate) window_end: Option<Timestamp>,
    /// The committed length, in whole sectors. Anything after it is a leftover of a crash.
    pub(crate) length: u64,
}
