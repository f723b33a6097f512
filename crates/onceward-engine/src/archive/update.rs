//! The changes of one commit, with the meta row's totals kept in step.

use onceward_core::{Record, Timestamp, codec};
use redb::{Table, WriteTransaction};

use super::block::CHUNK_BYTES;
use super::contained::Contained;
use super::snapshot::assemble;
use super::{BLOCKS, BlockKey, DIRECTORY, Encoded, Fault, META, Meta, Packer, ROWS, Summary, row};

pub(crate) struct Update<'a> {
    meta: &'a mut Meta,
    meta_table: Contained<Table<'a, u128, &'static [u8]>>,
    directory: Contained<Table<'a, u128, &'static [u8]>>,
    blocks: Contained<Table<'a, u128, &'static [u8]>>,
    rows: Contained<Table<'a, &'static [u8], &'static [u8]>>,
    sealed: Vec<u8>,
}

impl<'a> Update<'a> {
    pub(super) fn new(
        transaction: &'a WriteTransaction,
        meta: &'a mut Meta,
    ) -> Result<Self, Fault> {
        Ok(Self {
            meta,
            meta_table: Contained::new(transaction.open_table(META)?),
            directory: Contained::new(transaction.open_table(DIRECTORY)?),
            blocks: Contained::new(transaction.open_table(BLOCKS)?),
            rows: Contained::new(transaction.open_table(ROWS)?),
            sealed: Vec::new(),
        })
    }

    /// Packs records, given in order of expiry, into new blocks. Returns each block's key and
    /// how many of the records it took.
    pub(crate) fn add_blocks<'r>(
        &mut self,
        records: impl Iterator<Item = Encoded<'r>>,
        now: Timestamp,
    ) -> Result<Vec<(BlockKey, usize)>, Fault> {
        let (mut packer, mut added, mut records) =
            (Packer::default(), Vec::new(), records.peekable());
        while records.peek().is_some() {
            while let Some(record) = records.next_if(|record| packer.accepts(record, now)) {
                packer.push(&record);
            }
            let key = BlockKey { expires_at: packer.last_expiry, serial: self.meta.next_block };
            self.meta.next_block += 1;
            added.push((key, packer.summary.hashes.len()));
            self.put_block(key, &mut packer)?;
        }
        Ok(added)
    }

    /// Stores what the packer holds under a key that was taken, and empties the packer.
    pub(crate) fn put_block(&mut self, key: BlockKey, packer: &mut Packer) -> Result<(), Fault> {
        for (chunk, bytes) in (0..).zip(packer.bytes().chunks(CHUNK_BYTES)) {
            row::seal(&key.row(chunk).to_be_bytes(), bytes, &mut self.sealed);
            self.blocks.insert(key.row(chunk), self.sealed.as_slice())?;
        }
        let checksum =
            row::seal(&key.row(0).to_be_bytes(), &codec::encode(&packer.summary), &mut self.sealed);
        self.directory.insert(key.row(0), self.sealed.as_slice())?;
        self.meta.directory_digest = self.meta.directory_digest.wrapping_add(checksum);
        self.meta.records += packer.summary.hashes.len() as u64;
        self.meta.stored_bytes += packer.bytes().len() as u64;
        packer.clear();
        Ok(())
    }

    /// Deletes a block. Returns its records or, if they are unreadable, its directory row.
    pub(crate) fn take_block(
        &mut self,
        key: BlockKey,
    ) -> Result<Result<Vec<Record>, Summary>, Fault> {
        let listed = self.directory.remove(key.row(0))?;
        let listed = listed.ok_or_else(|| Fault::Check("a directory row is missing".into()))?;
        let (summary, checksum) = row::unseal(&key.row(0).to_be_bytes(), listed.value())?;
        let summary: Summary = codec::decode(summary)?;
        self.meta.directory_digest = self.meta.directory_digest.wrapping_sub(checksum);
        self.meta.records = self.meta.records.saturating_sub(summary.hashes.len() as u64);
        let block = assemble(|chunk, bytes| {
            let Some(stored) = self.blocks.remove(key.row(chunk))? else { return Ok(false) };
            bytes.extend_from_slice(row::unseal(&key.row(chunk).to_be_bytes(), stored.value())?.0);
            Ok(true)
        });
        match block {
            Ok(Some(block)) => {
                self.meta.stored_bytes =
                    self.meta.stored_bytes.saturating_sub(block.0.len() as u64);
                Ok(Ok(block.records()?))
            }
            Ok(None) | Err(Fault::Check(_)) => {
                self.blocks.retain_in(key.row(0)..=key.row(u16::MAX), |_, _| false)?;
                Ok(Err(summary))
            }
            Err(fault) => Err(fault),
        }
    }

    /// Sets or removes a row of a caller's table.
    pub(crate) fn set_row(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Fault> {
        let old = match value {
            Some(value) => {
                let checksum = row::seal(key, value, &mut self.sealed);
                self.meta.rows_digest = self.meta.rows_digest.wrapping_add(checksum);
                self.meta.stored_bytes += (key.len() + value.len()) as u64;
                self.rows.insert(key, self.sealed.as_slice())?
            }
            None => self.rows.remove(key)?,
        };
        if let Some(old) = old {
            let (value, checksum) = row::unseal(key, old.value())?;
            self.meta.rows_digest = self.meta.rows_digest.wrapping_sub(checksum);
            self.meta.stored_bytes =
                self.meta.stored_bytes.saturating_sub((key.len() + value.len()) as u64);
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<(), Fault> {
        self.meta.checkpoint += 1;
        self.meta.peak_stored_bytes = self.meta.peak_stored_bytes.max(self.meta.stored_bytes);
        row::seal(&0u128.to_be_bytes(), &codec::encode(self.meta), &mut self.sealed);
        self.meta_table.insert(0, self.sealed.as_slice())?;
        Ok(())
    }
}
