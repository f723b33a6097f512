//! The header of the journal and of the catalog. It has two copies, which are written in turn, so
//! that a torn write spares one of them.

use std::path::Path;

use onceward_core::{Error, ErrorKind, Result, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::FORMAT_VERSION;
use crate::base::fault::damaged;
use crate::fs::SECTOR_BYTES;

pub(crate) const HEADERS_BYTES: u64 = 2 * SECTOR_BYTES;
const CHECKED_BYTES: usize = SECTOR_BYTES as usize - 8;

pub(crate) type Magic = &'static [u8; 16];
pub(crate) const JOURNAL_MAGIC: Magic = b"onceward journal";
pub(crate) const CATALOG_MAGIC: Magic = b"onceward catalog";
pub(crate) const FORMAT_1_MAGIC: Magic = b"onceward archive";

/// Ties a store's journal and catalog to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoreId(pub(crate) u64);

#[derive(Debug)]
pub(crate) struct Header<T> {
    pub(crate) version: u32,
    pub(crate) store: StoreId,
    /// The copy with the higher one counts. Its parity picks the sector.
    pub(crate) sequence: u64,
    pub(crate) body: T,
}

/// One copy of a header, and its offset in the file.
pub(crate) fn encode(
    (magic, version): (Magic, u32),
    store: StoreId,
    sequence: u64,
    body: &impl Serialize,
) -> (Vec<u8>, u64) {
    let mut sector = [magic.as_slice(), &version.to_le_bytes()].concat();
    codec::encode_into(&(store, sequence, body), &mut sector);
    sector.resize(CHECKED_BYTES, 0);
    sector.extend(XxHash3_64::oneshot(&sector).to_le_bytes());
    (sector, sequence % 2 * SECTOR_BYTES)
}

/// The newest intact copy in the first [`HEADERS_BYTES`] of the file at `path`.
pub(crate) fn decode<T: DeserializeOwned>(
    magic: Magic,
    sectors: &[u8],
    path: &Path,
) -> Result<Header<T>> {
    let mut newest: Option<Header<T>> = None;
    for sector in sectors.chunks_exact(SECTOR_BYTES as usize) {
        let (checked, checksum) = sector.split_at(CHECKED_BYTES);
        let versioned = checked.strip_prefix(magic).and_then(<[u8]>::split_first_chunk);
        let Some((version, mut rest)) =
            versioned.filter(|_| XxHash3_64::oneshot(checked).to_le_bytes() == checksum)
        else {
            continue;
        };
        let version = u32::from_le_bytes(*version);
        if version > FORMAT_VERSION {
            let message = format!(
                "{path:?} has format {version}; this release reads up to format {FORMAT_VERSION}"
            );
            return Err(Error::new(ErrorKind::NewerFormat, message));
        }
        let (store, sequence, body) = codec::decode_next(&mut rest)?;
        if newest.as_ref().is_none_or(|newest| newest.sequence < sequence) {
            newest = Some(Header { version, store, sequence, body });
        }
    }
    newest.ok_or_else(|| damaged(path, "it has no intact onceward header"))
}
