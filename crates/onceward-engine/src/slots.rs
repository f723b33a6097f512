//! The header of both files: two sectors written in turn, so that a torn write spares the other.

use onceward_core::{Error, ErrorKind, Result, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::fault::damaged;
use crate::fs::{NamedFile, SECTOR_BYTES};

/// The version of the on-disk format that this release writes.
pub const FORMAT_VERSION: u32 = 1;

pub(crate) const SLOTS_BYTES: u64 = 2 * SECTOR_BYTES;
const CHECKED_BYTES: usize = SECTOR_BYTES as usize - 8;

pub(crate) type Magic = [u8; 16];

/// Ties a store's files to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoreId(pub(crate) u64);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Slot<T> {
    pub(crate) store: StoreId,
    /// The higher one counts. Its parity picks the sector.
    pub(crate) sequence: u64,
    pub(crate) body: T,
}

/// Writes the slot, and leaves the sync to the caller.
pub(crate) fn write<T: Serialize>(file: &NamedFile, magic: &Magic, slot: &Slot<T>) -> Result<()> {
    let mut sector = [magic.as_slice(), &FORMAT_VERSION.to_le_bytes()].concat();
    codec::encode_into(slot, &mut sector);
    sector.resize(CHECKED_BYTES, 0);
    sector.extend(xxh3_64(&sector).to_le_bytes());
    file.write_at(&sector, slot.sequence % 2 * SECTOR_BYTES)
}

/// Reads the newest intact slot.
pub(crate) fn read<T: for<'a> Deserialize<'a>>(file: &NamedFile, magic: &Magic) -> Result<Slot<T>> {
    let mut sectors = vec![0; SLOTS_BYTES as usize];
    file.read_at(&mut sectors, 0)?;
    let mut newest: Option<Slot<T>> = None;
    for sector in sectors.chunks(SECTOR_BYTES as usize) {
        let (checked, checksum) = sector.split_at(CHECKED_BYTES);
        let versioned = checked.strip_prefix(magic).and_then(<[u8]>::split_first_chunk);
        let Some((version, mut body)) =
            versioned.filter(|_| xxh3_64(checked).to_le_bytes() == checksum)
        else {
            continue;
        };
        let version = u32::from_le_bytes(*version);
        if version > FORMAT_VERSION {
            let path = file.path();
            let message = format!(
                "{path:?} has format {version}; this release reads up to format {FORMAT_VERSION}"
            );
            return Err(Error::new(ErrorKind::NewerFormat, message));
        }
        let slot: Slot<T> = codec::decode_next(&mut body)?;
        if newest.as_ref().is_none_or(|newest| newest.sequence < slot.sequence) {
            newest = Some(slot);
        }
    }
    newest.ok_or_else(|| damaged(file.path(), "it has no intact onceward header"))
}
