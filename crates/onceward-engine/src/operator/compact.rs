//! Rewriting a store that no service has open, so that its files hold only what is live.
//!
//! It all happens inside the store's directory. If it is cut off, the next opening removes the
//! files of the side that lost.

use onceward_core::Result;

use super::Progress;
use super::verify::{Item, walk};
use crate::base::config::{Config, Opening};
use crate::catalog::{CATALOG, NEW_CATALOG};
use crate::format::meta::Meta;
use crate::fs::{Directory, NamedFile};
use crate::open::{self, Loader, layout};

/// What a compaction did. The sizes leave out the disk reserve.
#[derive(Clone, Copy, Debug)]
pub struct Compacted {
    /// The records that the store holds.
    pub records: u64,
    /// The disk space that it took.
    pub bytes_before: u64,
    /// The disk space that it takes.
    pub bytes_after: u64,
}

/// Leaves no byte of a removed or expired record, or of a removed table row, in the directory.
pub fn compact(
    directory: &dyn Directory,
    config: Config,
    progress: &Progress,
) -> Result<Compacted> {
    let config = Config { opening: Opening::Existing, cleans: false, ..config };
    let (store, _lock) = open::open(directory, config, crossbeam_channel::bounded(1).0)?;
    let (journal, bytes_before) = (store.keyspace.journal.file(), store.data_bytes()?);
    store.upkeep.sweep_all().and_then(|_| store.upkeep.checkpoint_all())?;
    let view = store.upkeep.view()?;
    let write_new_files = || {
        let old = view.meta;
        let mut meta = Meta {
            next_file: old.next_file,
            ..open::new_meta(&store.config, old.hash_seed, old.time)?
        };
        (meta.ring.capacity, meta.flags.encrypts) = (old.ring.capacity, old.flags.encrypts);
        let mut loader = Loader::new(directory, NEW_CATALOG, journal.store, meta, &store.config)?;
        walk(&store, &view, progress, |item| match item {
            Item::Record(record) => loader.add_record(record),
            Item::Row(key, value) => loader.add_row(key, value),
        })?;
        let meta = loader.finish(Some(old.commit + 1))?;
        layout::sync_names(directory).and(Ok(meta))
    };
    let meta = write_new_files().inspect_err(|_| {
        let _ = layout::remove_leftovers(directory, |number| view.files.contains_key(&number));
    })?;

    // The ring comes first, because the new catalog does not know that it holds erased records.
    journal.zero(0..meta.ring.capacity)?;
    layout::rename(directory, NEW_CATALOG, CATALOG)?;
    journal.write_header(meta.commit, meta.ring).and_then(|()| journal.file.sync())?;
    layout::remove_leftovers(directory, |number| {
        number >= view.meta.next_file && !view.files.contains_key(&number)
    })?;
    layout::sync_names(directory)?;
    let mut bytes_after = 0;
    for name in layout::names(directory)?
        .iter()
        .filter(|name| layout::is_data(name) && *name != layout::RESERVE)
    {
        bytes_after += NamedFile::open_existing(directory, name)?.allocated()?;
    }
    Ok(Compacted { records: meta.records, bytes_before, bytes_after })
}
