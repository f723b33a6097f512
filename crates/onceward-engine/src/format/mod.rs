//! The stored bytes, with no I/O. docs/format.md spells them out.

pub(crate) mod directory;
pub(crate) mod entry;
pub(crate) mod frame;
pub(crate) mod group;
pub(crate) mod hash;
pub(crate) mod header;
pub(crate) mod meta;

use onceward_core::{Record, Result, codec};

/// The version of the on-disk format that this release writes.
pub const FORMAT_VERSION: u32 = 3;

/// Feeds bytes to each decoder that normally sits behind a checksum, for fuzzing.
pub fn decode_untrusted(bytes: &[u8]) -> Result<()> {
    let start = frame::Location::default();
    let _ =
        (entry::decode_all(bytes), codec::decode::<meta::Meta>(bytes), frame::decode(start, bytes));
    let _ = meta::FileInfo::decode(bytes);
    if let Ok(row) = directory::DirectoryRow::decode(&start.to_key(), bytes) {
        row.live().for_each(|entry| _ = (row.tenant(entry), entry.usage()));
        assert_eq!(directory::DirectoryRow::decode(&start.to_key(), &row.encode())?, row);
    }
    let record: Record = codec::decode(bytes)?;
    let _ = (record.expires_at(), record.usage(), format!("{record:?}"));
    Ok(())
}
