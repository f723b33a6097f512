//! Checking every checksum and cross-reference of one view of the store.

use onceward_core::{Record, Result, codec};

use super::Progress;
use crate::archive::Pinned;
use crate::base::fault::damaged;
use crate::catalog::Table;
use crate::format::directory::{DirectoryEntry, DirectoryRow, Kind};
use crate::journal::JournalFile;
use crate::keyspace::{Blocked, Thread};
use crate::open::OpenStore;
use crate::upkeep::View;

/// What was found intact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verified {
    /// Records, including expired ones that were not swept yet.
    pub records: u64,
    /// Rows of the callers' tables.
    pub rows: u64,
}

pub(super) enum Item<'a> {
    Record(Record),
    Row(&'a [u8], &'a [u8]),
}

pub(crate) fn verify(store: &OpenStore, progress: &Progress) -> Result<Verified> {
    store.upkeep.checkpoint_all()?;
    JournalFile::read_header(&store.keyspace.journal.file().file)?;
    walk(store, &store.upkeep.view()?, progress, |_| Ok(()))
}

/// Verifies the view, and shows `visit` each record and row.
pub(super) fn walk(
    store: &OpenStore,
    view: &View,
    progress: &Progress,
    mut visit: impl FnMut(Item<'_>) -> Result<()>,
) -> Result<Verified> {
    let (View { snapshot, meta, .. }, mut verified) = (view, Verified::default());
    snapshot.each(Table::Files, &meta.digests, |_, _| Ok(()))?;
    snapshot.each(Table::Directory, &meta.digests, |key, value| {
        let row = DirectoryRow::decode(key, value)?;
        read_records(
            store,
            view.files.get(&row.start.file),
            &row,
            |_| true,
            |entry, record, _| {
                // A lookup reads every record with the same hash, and fails if two are of one key.
                if store.keyspace.has_collision(entry.hash) {
                    store
                        .keyspace
                        .read(&record.id, Thread::Workers)
                        .map_err(Blocked::into_error)?;
                }
                verified.records += 1;
                visit(Item::Record(record))
            },
        )?;
        progress(verified.records, meta.records);
        Ok(())
    })?;
    if verified.records != meta.records {
        return Err(damaged(&store.catalog.path(), "its count of records is wrong"));
    }
    snapshot.each(Table::Claims, &meta.digests, |_, value| {
        verified.records += 1;
        visit(Item::Record(codec::decode(value)?))
    })?;
    snapshot.each(Table::Rows, &meta.digests, |key, value| {
        verified.rows += 1;
        visit(Item::Row(key, value))
    })?;
    Ok(verified)
}

/// Reads the row's live records that are `wanted`, checks each against its entry, and shows
/// `visit` the entry, the record and its frame.
pub(super) fn read_records(
    store: &OpenStore,
    file: Option<&Pinned>,
    row: &DirectoryRow,
    wanted: impl Fn(&DirectoryEntry) -> bool,
    mut visit: impl FnMut(&DirectoryEntry, Record, &[u8]) -> Result<()>,
) -> Result<()> {
    let (archive, entries) =
        (&store.keyspace.archive, row.live().copied().filter(wanted).collect::<Vec<_>>());
    let file = file
        .ok_or_else(|| archive.damaged(row.start, "is in a file that the catalog does not name"))?;
    archive.read_each(file, &entries, &mut |entry, read| {
        let (record, frame) = read?;
        let is_as_listed = store.keyspace.hash(&record.id) == entry.hash
            && record.id.tenant_prefix() == row.tenant(entry)
            && (Kind::of(Some(&record)), record.usage()) == (entry.kind, entry.usage())
            && record.expires_at() <= row.expires_at;
        if !is_as_listed {
            return Err(archive.damaged(entry.location, "differs from its directory entry"));
        }
        visit(entry, record, frame)
    })
}
