//! Reads the redb file of format 1, which held the records too, in blocks. Only the migration and
//! a salvage use it.

use onceward_core::{Record, Result, Timestamp, codec};
use redb::{ReadableTable, TableDefinition};
use serde::Deserialize;

use super::{Fault, Snapshot, Table, row};
use crate::format::group::{Position, Ring};
use crate::format::hash::HashSeed;
use crate::format::meta;

const DIRECTORY: TableDefinition<u128, &[u8]> = TableDefinition::new("directory");
const BLOCKS: TableDefinition<u128, &[u8]> = TableDefinition::new("blocks");

#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Meta {
    pub(crate) hash_seed: HashSeed,
    pub(crate) commit: u64,
    pub(crate) ring: Ring,
    pub(crate) cut: Position,
    pub(crate) time: Timestamp,
    _next_block: u64,
    pub(crate) records: u64,
    pub(crate) directory_digest: u64,
    rows_digest: u64,
    pub(crate) stored_bytes: u64,
    _peak_stored_bytes: u64,
}

impl Meta {
    pub(crate) fn digests(&self) -> [u64; 4] {
        Table::ALL.map(|table| if table == Table::Rows { self.rows_digest } else { 0 })
    }

    /// What both formats have, in the form of format 2.
    pub(crate) fn upgraded(self) -> meta::Meta {
        let Self { hash_seed, commit, ring, cut, time, records, .. } = self;
        let (next_file, digests) = (Default::default(), self.digests());
        meta::Meta {
            hash_seed,
            commit,
            ring,
            cut,
            time,
            next_file,
            records,
            digests,
            flags: Default::default(),
            table_bytes: [0; 4],
        }
    }
}

/// The key of a block's first chunk: the expiry of its last record, a serial, and 16 zero bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockKey(u128);

impl BlockKey {
    pub(crate) fn expires_at(self) -> Timestamp {
        Timestamp::from_micros((self.0 >> 64) as u64)
    }
}

/// Reports each block that an intact directory row lists, from one end until redb fails. Returns
/// the digest of those rows.
pub(crate) fn list_blocks(
    snapshot: &Snapshot,
    backward: bool,
    mut found: impl FnMut(BlockKey),
) -> Result<u64> {
    snapshot.read(|| {
        let (table, mut digest) = (snapshot.transaction.open_table(DIRECTORY)?, 0u64);
        let mut rows = table.iter()?;
        while let Some((key, stored)) =
            if backward { rows.next_back() } else { rows.next() }.transpose()?
        {
            if let Ok((_, checksum)) = row::unseal(&key.value().to_be_bytes(), stored.value()) {
                digest = digest.wrapping_add(checksum);
                found(BlockKey(key.value()));
            }
        }
        Ok(digest)
    })
}

/// A block is its own length, then each record behind its length, cut into chunks.
pub(crate) fn read_block(snapshot: &Snapshot, key: BlockKey) -> Result<Vec<Record>> {
    let length =
        |bytes: &[u8]| bytes.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    let incomplete = || Fault::Check("part of a block is missing".into());
    snapshot.read(|| {
        let (table, mut block) = (snapshot.transaction.open_table(BLOCKS)?, Vec::new());
        for chunk in key.0..=key.0 | 0xffff {
            let stored = table.get(chunk)?.ok_or_else(incomplete)?;
            block.extend_from_slice(row::unseal(&chunk.to_be_bytes(), stored.value())?.0);
            if length(&block) == Some(block.len()) {
                break;
            }
        }
        let (mut rest, mut records) = (block.get(4..).unwrap_or_default(), Vec::new());
        while let Some(length) = length(rest) {
            let record;
            (record, rest) = rest[4..].split_at_checked(length).ok_or_else(incomplete)?;
            records.push(codec::decode(record)?);
        }
        Ok(records)
    })
}
