//! Copying a store while it serves.
//!
//! A backup keeps each record at the same place of the same file as its source does. So a later
//! backup into it only appends to its files, and then switches over with one commit of its catalog.

use std::ops::{Bound, ControlFlow};
use std::time::Duration;

use onceward_core::{Error, ErrorKind, Result, Timestamp, codec};

use super::verify::read_records;
use super::{Progress, Verified};
use crate::base::config::Config;
use crate::base::fault::damaged;
use crate::catalog::{Catalog, Snapshot, Table};
use crate::format::directory::{DirectoryRow, Kind};
use crate::format::frame::{FileNumber, Location};
use crate::format::meta::{FileInfo, Flags, Meta};
use crate::fs::{Directory, NamedFile, in_directory};
use crate::journal::RingImage;
use crate::open::layout::{self, Contents};
use crate::open::{self, OpenStore, Purpose};
use crate::upkeep::View;

pub(crate) fn backup(
    store: &OpenStore,
    destination: &dyn Directory,
    progress: &Progress,
) -> Result<Verified> {
    in_directory(destination, "create", destination.create())?;
    let _lock = layout::lock(destination, Duration::ZERO)?;
    let config = Config { seed: None, ..store.config.clone() };
    if layout::contents(destination)? == Contents::Store {
        return update(store, destination, &config, progress);
    }
    let (source, mut verified) = (store.upkeep.view()?.meta, Verified::default());
    let mut meta = open::new_meta(&config, source.hash_seed, source.time)?;
    (meta.ring.capacity, meta.flags.is_backup) = (source.ring.capacity, true);
    open::create(destination, &config, Purpose::Copy, meta, |loader| {
        loader.flush()?;
        verified =
            Copy::new(store, destination, progress)?.run(&loader.catalog, &mut loader.meta)?;
        Ok(())
    })?;
    Ok(verified)
}

/// Brings an earlier backup up to date.
fn update(
    store: &OpenStore,
    destination: &dyn Directory,
    config: &Config,
    progress: &Progress,
) -> Result<Verified> {
    let (journal, header) = open::open_journal(destination)?;
    if header.version == 1 {
        return Err(not_its_backup(destination));
    }
    let (catalog, mut meta) =
        open::open_catalog(destination, config, &journal, &header, Default::default())?;
    let copy = Copy::new(store, destination, progress)?;
    let has_own_writes = !meta.flags.is_backup
        || !RingImage::read(&journal.file, meta.ring)?.replay(meta.cut)?.is_empty();
    if has_own_writes || meta.hash_seed != copy.view.meta.hash_seed {
        return Err(not_its_backup(destination));
    }
    open::match_catalog(&journal, &catalog, meta.commit, meta.ring)?;
    let verified = copy.run(&catalog, &mut meta)?;
    journal.write_header(meta.commit, meta.ring)?;
    journal.file.sync()?;
    layout::remove_leftovers(destination, |number| copy.view.files.contains_key(&number))?;
    Ok(verified)
}

fn not_its_backup(destination: &dyn Directory) -> Error {
    let message = format!(
        "{:?} already holds a store that is not an unchanged backup of this one, in this format: choose an empty directory",
        destination.path()
    );
    Error::new(ErrorKind::InvalidInput, message)
}

struct Copy<'a> {
    store: &'a OpenStore,
    view: View,
    now: Timestamp,
    destination: &'a dyn Directory,
    progress: &'a Progress,
}

impl<'a> Copy<'a> {
    fn new(
        store: &'a OpenStore,
        destination: &'a dyn Directory,
        progress: &'a Progress,
    ) -> Result<Self> {
        store.upkeep.checkpoint_all()?;
        Ok(Self {
            store,
            view: store.upkeep.view()?,
            now: store.keyspace.clock.now(),
            destination,
            progress,
        })
    }

    /// Copies the new records, and then makes `catalog` equal to the source's in one commit.
    fn run(&self, catalog: &Catalog, meta: &mut Meta) -> Result<Verified> {
        let (source, old, old_meta) = (&self.view, catalog.snapshot()?, *meta);
        let mut records_done = 0;
        source.snapshot.each(Table::Files, &source.meta.digests, |key, value| {
            let length = FileInfo::decode(value)?.0.length;
            self.copy_file(FileNumber::from_key(key)?, length, &old, &mut records_done)
        })?;
        layout::sync_names(self.destination)?;

        let mut verified = Verified::default();
        (meta.time, meta.flags) = (self.now, Flags { is_backup: true, ..source.meta.flags });
        catalog.commit(meta, |update| {
            for table in Table::ALL {
                old.each(table, &old_meta.digests, |key, _| {
                    match source.snapshot.get(table, key)? {
                        Some(_) => Ok(()),
                        None => update.set(table, key, None),
                    }
                })?;
                source.snapshot.each(table, &source.meta.digests, |key, value| {
                    let (known, closed_file);
                    known = old.get(table, key)?;
                    let value = match table {
                        // If the backup is ever opened, it must not append where its source has.
                        Table::Files => {
                            closed_file = codec::encode(&FileInfo {
                                window_end: None,
                                ..FileInfo::decode(value)?.0
                            });
                            &closed_file
                        }
                        Table::Directory
                            if known.is_none()
                                && self.has_expired(&DirectoryRow::decode(key, value)?) =>
                        {
                            return Ok(());
                        }
                        _ => value,
                    };
                    verified.records += u64::from(table == Table::Claims);
                    verified.rows += u64::from(table == Table::Rows);
                    if known.as_deref() == Some(value) {
                        Ok(())
                    } else {
                        update.set(table, key, Some(value))
                    }
                })?;
            }
            Ok(())
        })?;
        Ok(Verified { records: verified.records + meta.records, ..verified })
    }

    /// Appends the live records that the backup's file lacks. Removed ones become zeros.
    fn copy_file(
        &self,
        number: FileNumber,
        length: u64,
        old: &Snapshot,
        records_done: &mut u64,
    ) -> Result<()> {
        let old_info = old.get(Table::Files, &number.to_key())?;
        let old_length =
            old_info.map_or(Ok(0), |info| FileInfo::decode(&info).map(|(info, _)| info.length))?;
        let file = NamedFile::open(self.destination, &number.name())?;
        if file.size()? < old_length {
            return Err(damaged(file.path(), "it was truncated or is missing"));
        }
        if old_length > length {
            return Err(not_its_backup(self.destination));
        }
        if old_length < length {
            file.resize(old_length)?;
        }
        let [first, last] = [0, u32::MAX].map(|offset| Location { file: number, offset }.to_key());
        let bounds = (Bound::Included(first.as_slice()), Bound::Included(last.as_slice()));
        self.view.snapshot.range(Table::Directory, bounds, |key, value| {
            let row = DirectoryRow::decode(key, value)?;
            if u64::from(row.start.offset) >= old_length {
                self.copy_row(&row, &file)?;
            } else {
                let known = old
                    .get(Table::Directory, key)?
                    .map(|known| DirectoryRow::decode(key, &known))
                    .transpose()?;
                if !known.map_or(self.has_expired(&row), |known| is_later_state(&row, &known)) {
                    return Err(not_its_backup(self.destination));
                }
            }
            *records_done += row.live().count() as u64;
            (self.progress)(*records_done, self.view.meta.records);
            Ok(ControlFlow::Continue(()))
        })?;
        if old_length < length { file.resize(length).and_then(|()| file.sync()) } else { Ok(()) }
    }

    /// Such a row is not needed, and the backup may have swept it while somebody had it open.
    fn has_expired(&self, row: &DirectoryRow) -> bool {
        row.expires_at <= self.now
    }

    fn copy_row(&self, row: &DirectoryRow, file: &NamedFile) -> Result<()> {
        let mut bytes = Vec::new();
        read_records(
            self.store,
            self.view.files.get(&row.start.file),
            row,
            |_| true,
            |entry, _, frame| {
                bytes.resize((entry.location.offset - row.start.offset) as usize, 0);
                bytes.extend_from_slice(frame);
                Ok(())
            },
        )?;
        file.write_at(&bytes, row.start.offset.into())
    }
}

/// Whether `row` lists the same records as `earlier`, some of which it may have removed since.
fn is_later_state(row: &DirectoryRow, earlier: &DirectoryRow) -> bool {
    let mut expected = earlier.clone();
    for (entry, now) in expected.entries.iter_mut().zip(&row.entries) {
        if now.kind == Kind::Removed {
            entry.kind = Kind::Removed;
        }
    }
    expected == *row
}
