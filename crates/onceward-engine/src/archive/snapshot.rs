//! Reading the archive as of one commit.

use std::ops::{Bound, ControlFlow, RangeBounds};

use onceward_core::{Result, codec};
use redb::{ReadTransaction, ReadableTable, ReadableTableMetadata};

use super::block::CHUNK_BYTES;
use super::contained::Contained;
use super::{
    Archive, BLOCKS, Block, BlockKey, DIRECTORY, Fault, META, Meta, ROWS, Summary, page, row,
};

/// While one lives, redb cannot reuse pages that later commits free.
pub(crate) struct Snapshot<'a> {
    archive: &'a Archive,
    transaction: Contained<ReadTransaction>,
}

/// Joins a block's chunks, as `next_chunk` appends them, up to the length that the first declares.
pub(super) fn assemble(
    mut next_chunk: impl FnMut(u16, &mut Vec<u8>) -> Result<bool, Fault>,
) -> Result<Option<Block>, Fault> {
    let mut bytes = Vec::new();
    for chunk in 0..=u16::MAX {
        match next_chunk(chunk, &mut bytes)? {
            false if chunk == 0 => return Ok(None),
            true if Block::declared_length(&bytes) == Some(bytes.len()) => {
                return Ok(Some(Block(bytes)));
            }
            true => {}
            false => break,
        }
    }
    Err(Fault::Check("part of a block is missing".into()))
}

impl<'a> Snapshot<'a> {
    pub(super) fn new(archive: &'a Archive, transaction: ReadTransaction) -> Self {
        Self { archive, transaction: Contained::new(transaction) }
    }

    fn read<T>(&self, read: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
        self.archive.guard(|| page::with_own_rows(read))
    }

    pub(crate) fn meta(&self) -> Result<Meta> {
        // Strictly, because this is the first read, and it brings redb's list of tables into its cache.
        self.archive.guard(|| {
            let table = self.transaction.open_table(META)?;
            let stored =
                table.get(0)?.ok_or_else(|| Fault::Check("its meta row is missing".into()))?;
            Ok(codec::decode(row::unseal(&0u128.to_be_bytes(), stored.value())?.0)?)
        })
    }

    pub(crate) fn block(&self, key: BlockKey) -> Result<Option<Block>> {
        self.read(|| {
            let table = self.transaction.open_table(BLOCKS)?;
            assemble(|chunk, bytes| {
                let Some(stored) = table.get(key.row(chunk))? else { return Ok(false) };
                bytes.extend_from_slice(
                    row::unseal(&key.row(chunk).to_be_bytes(), stored.value())?.0,
                );
                Ok(true)
            })
        })
    }

    /// A block that the directory lists.
    pub(crate) fn listed_block(&self, key: BlockKey) -> Result<Block> {
        let block = self.block(key)?;
        self.read(|| block.ok_or_else(|| Fault::Check("a listed block is missing".into())))
    }

    /// Visits the directory after `after`, and returns the digest of the rows it saw.
    pub(crate) fn directory(
        &self,
        after: Option<BlockKey>,
        mut visit: impl FnMut(BlockKey, Summary) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        self.read(|| {
            let table = self.transaction.open_table(DIRECTORY)?;
            let (mut digest, mut previous) = (0u64, after.map(|key| key.row(0)));
            let start = previous.map_or(Bound::Unbounded, Bound::Excluded);
            // A row whose key has rotted downward would be skipped. It would also lie just before.
            if let Some((key, stored)) = table.lower_bound(start)?.peek_prev()? {
                row::unseal(&key.value().to_be_bytes(), stored.value())?;
            }
            for found in table.range((start, Bound::Unbounded))? {
                let (key, stored) = found?;
                let (summary, checksum) = row::unseal(&key.value().to_be_bytes(), stored.value())?;
                ascending(previous.replace(key.value()), key.value())?;
                digest = digest.wrapping_add(checksum);
                if visit(BlockKey::of_row(key.value()), codec::decode(summary)?)?.is_break() {
                    break;
                }
            }
            Ok(digest)
        })
    }

    /// How many chunks the blocks table holds.
    pub(crate) fn chunk_count(&self) -> Result<u64> {
        self.read(|| Ok(self.transaction.open_table(BLOCKS)?.len()?))
    }

    /// Reads a row of a caller's table.
    pub(crate) fn row(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.read(|| {
            let table = self.transaction.open_table(ROWS)?;
            if let Some(stored) = table.get(key)? {
                return Ok(Some(row::unseal(key, stored.value())?.0.to_vec()));
            }
            // A row whose key has rotted would look absent. It would also lie beside this gap.
            let mut gap = table.lower_bound(Bound::Included(key))?;
            for (neighbour, side) in [(gap.peek_prev()?, true), (gap.peek_next()?, false)] {
                let Some((neighbour, stored)) = neighbour else { continue };
                row::unseal(neighbour.value(), stored.value())?;
                let (low, high) =
                    if side { (neighbour.value(), key) } else { (key, neighbour.value()) };
                ascending(Some(low), high)?;
            }
            Ok(None)
        })
    }

    /// Visits rows of the callers' tables in order, and returns the digest of those it saw.
    pub(crate) fn rows(
        &self,
        bounds: (Bound<&[u8]>, Bound<&[u8]>),
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        self.read(|| {
            let table = self.transaction.open_table(ROWS)?;
            let (mut digest, mut previous) = (0u64, Vec::new());
            // redb would skip, or stop at, a row whose key has rotted out of the bounds. So the
            // rows just outside them are checked too.
            if let Some((key, stored)) = table.lower_bound(bounds.0)?.peek_prev()? {
                row::unseal(key.value(), stored.value())?;
            }
            for found in table.range((bounds.0, Bound::Unbounded))? {
                let (key, stored) = found?;
                let (value, checksum) = row::unseal(key.value(), stored.value())?;
                ascending(Some(previous.as_slice()), key.value())?;
                if !RangeBounds::<[u8]>::contains(&bounds, key.value()) {
                    break;
                }
                key.value().clone_into(&mut previous);
                digest = digest.wrapping_add(checksum);
                if visit(key.value(), value)?.is_break() {
                    break;
                }
            }
            Ok(digest)
        })
    }

    /// Reports the key of every block that either table names, from one end until redb fails.
    pub(crate) fn reachable_blocks(
        &self,
        listed: bool,
        backward: bool,
        mut found: impl FnMut(BlockKey),
    ) -> Result<()> {
        self.read(|| {
            let table = self.transaction.open_table(if listed { DIRECTORY } else { BLOCKS })?;
            let mut rows = table.iter()?;
            while let Some((key, stored)) =
                if backward { rows.next_back() } else { rows.next() }.transpose()?
            {
                if row::unseal(&key.value().to_be_bytes(), stored.value()).is_ok() {
                    found(BlockKey::of_row(key.value()));
                }
            }
            Ok(())
        })
    }

    /// A block's directory row.
    pub(crate) fn summary(&self, key: BlockKey) -> Result<Option<Summary>> {
        self.read(|| {
            let table = self.transaction.open_table(DIRECTORY)?;
            let Some(stored) = table.get(key.row(0))? else { return Ok(None) };
            Ok(Some(codec::decode(row::unseal(&key.row(0).to_be_bytes(), stored.value())?.0)?))
        })
    }

    /// Reports the callers' rows from one end until redb fails: `None` for each damaged one.
    pub(crate) fn reachable_rows(
        &self,
        backward: bool,
        mut found: impl FnMut(Option<(&[u8], &[u8])>) -> Result<()>,
    ) -> Result<()> {
        self.read(|| {
            let table = self.transaction.open_table(ROWS)?;
            let mut rows = table.iter()?;
            while let Some((key, stored)) =
                if backward { rows.next_back() } else { rows.next() }.transpose()?
            {
                found(
                    row::unseal(key.value(), stored.value())
                        .ok()
                        .map(|(value, _)| (key.value(), value)),
                )?;
            }
            Ok(())
        })
    }
}

impl Block {
    pub(crate) fn chunk_count(&self) -> u64 {
        self.0.len().div_ceil(CHUNK_BYTES) as u64
    }
}

/// Also ends a walk that a damaged page has turned into a loop.
fn ascending<K: Ord>(previous: Option<K>, key: K) -> Result<(), Fault> {
    if previous >= Some(key) { Err(Fault::Check("rows are out of order".into())) } else { Ok(()) }
}
