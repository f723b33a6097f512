//! Opening a store. There is one path, whether or not it was closed in good order.

mod create;
pub(crate) mod layout;
mod load;
mod migrate;

use std::sync::Arc;

pub(crate) use create::{Purpose, create, new_hash_seed, new_meta};
use crossbeam_channel::Sender;
use layout::{CATALOG, Contents, JOURNAL, RESERVE};
pub(crate) use load::Loader;
use onceward_core::{Record, Result, Timestamp, Usage, Write, codec, rules};

use crate::archive::{Appender, Archive, FileSlot};
use crate::base::clock::StoreClock;
use crate::base::config::{Config, Opening};
use crate::base::fault::damaged;
use crate::base::telemetry;
use crate::catalog::{Catalog, Storage, Table};
use crate::format::directory::DirectoryRow;
use crate::format::entry::Entry;
use crate::format::frame::FileNumber;
use crate::format::group::Ring;
use crate::format::header::{CATALOG_MAGIC, Header};
use crate::format::meta::{FileInfo, Meta};
use crate::fs::{Directory, Lock, NamedFile, Reserve, SECTOR_BYTES, in_directory};
use crate::journal::{Journal, JournalFile, RingImage, UsageTable};
use crate::keyspace::{CLOCK_ROW, Keyspace, ShardLoader, Shards, saved_lead};
use crate::tables::{self, Tables};
use crate::upkeep::{Schedule, Upkeep};

/// The parts of an open store. The keyspace holds the journal, the archive and the tables.
pub(crate) struct OpenStore {
    pub(crate) config: Config,
    pub(crate) keyspace: Arc<Keyspace>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) upkeep: Upkeep,
}

impl OpenStore {
    /// What the files take, without the reserve.
    pub(crate) fn data_bytes(&self) -> Result<u64> {
        let journal_bytes = self.keyspace.journal.file().file.allocated()?;
        Ok(journal_bytes + self.catalog.storage().allocated()? + self.keyspace.archive.disk_bytes())
    }
}

/// The format of the store in `directory`, if its journal's header is readable.
pub fn format_version(directory: &dyn Directory) -> Option<u32> {
    Some(
        JournalFile::read_header(&NamedFile::open_existing(directory, JOURNAL).ok()?).ok()?.version,
    )
}

pub(crate) fn open(
    directory: &dyn Directory,
    config: Config,
    wake_upkeep: Sender<()>,
) -> Result<(OpenStore, Lock)> {
    let lock = lock_or_create(directory, &config)?;
    let (journal, header) = open_journal(directory)?;
    let header = if header.version == 1 {
        migrate::migrate(directory, &config, &journal, &header)?;
        JournalFile::read_header(&journal.file)?
    } else {
        header
    };
    let reserve =
        Arc::new(Reserve::new(NamedFile::open(directory, RESERVE)?, config.reserve_bytes));
    let (catalog, mut meta) = open_catalog(directory, &config, &journal, &header, reserve.clone())?;
    let entries = RingImage::read(&journal.file, meta.ring)?.replay(meta.cut)?;

    let archive = Arc::new(Archive::new(directory.share(), reserve.clone()));
    let (appender, schedule, shards, usage) = load_archive(&catalog, &meta, &archive, &config)?;
    let is_named =
        |number| archive.pin(FileSlot::of(number)).is_some_and(|file| file.number == number);
    layout::remove_leftovers(directory, is_named)?;

    // A new salt makes the ring's old groups invalid, once the first checkpoint has committed it.
    let capacity = meta.ring.capacity.max(config.journal_bytes.next_multiple_of(SECTOR_BYTES));
    journal.zero(meta.ring.capacity..capacity)?;
    meta.ring = Ring { salt: config.random("salt")?, capacity };
    meta.flags.is_backup &= entries.is_empty();
    meta.flags.encrypts = config.encryption_mark.applied_to(meta.flags.encrypts);

    let catalog = Arc::new(catalog);
    let last_time = entries.iter().map(|entry| entry.at).fold(meta.time, Timestamp::max);
    let keyspace = Arc::new(Keyspace {
        hasher: meta.hash_seed.hasher(config.hash_mask),
        shards,
        queued_bytes: 0.into(),
        doubts_expired: 0.into(),
        cap: config.cap,
        encrypts: meta.flags.encrypts,
        clock: StoreClock::new(config.clock.clone(), last_time, saved_lead(&catalog, &entries)?),
        journal: Journal::new(journal, meta.ring, usage, config.durability, wake_upkeep).into(),
        archive,
        tables: Tables::new(catalog.clone(), config.transaction_bytes_max).into(),
        reserve,
    });
    if meta.flags.is_backup {
        let [taken_at, now] =
            [meta.time, keyspace.clock.now()].map(|it| keyspace.clock.calendar_time(it));
        telemetry::backup_opened(taken_at, now);
    }
    let upkeep = Upkeep::new(keyspace.clone(), catalog.clone(), meta, appender, schedule);
    let store = OpenStore { config, keyspace, catalog, upkeep };
    recover(&store, &meta, entries)?;
    // Only now do both copies of a migrated journal's header name this format.
    let Keyspace { journal, reserve, .. } = &*store.keyspace;
    reserve.cover(|| create::shut_out_format_1(directory, journal.file().store))?;
    reserve.refill()?;
    Ok((store, lock))
}

fn lock_or_create(directory: &dyn Directory, config: &Config) -> Result<Lock> {
    let may_create = config.opening == Opening::CreateIfMissing;
    if may_create {
        in_directory(directory, "create", directory.create())?;
    }
    directory.file_system().check_exclusive(directory.path())?;
    let lock = layout::lock(directory, config.lock_wait)?;
    match layout::contents(directory)? {
        Contents::Store => {}
        Contents::UnfinishedCopy => return Err(layout::unfinished_copy(directory)),
        Contents::Nothing if may_create => {
            let meta = new_meta(config, new_hash_seed(config)?, config.clock.wall())?;
            create(directory, config, Purpose::EmptyStore, meta, |_| Ok(()))?;
        }
        Contents::Nothing => return Err(layout::no_store(directory)),
    }
    Ok(lock)
}

pub(crate) fn open_journal(directory: &dyn Directory) -> Result<(JournalFile, Header<Ring>)> {
    let file = NamedFile::open_existing(directory, JOURNAL)?;
    // The newest header must be on the disk before the other copy is overwritten.
    file.sync()?;
    file.forget_cached_head();
    let header = JournalFile::read_header(&file)?;
    Ok((JournalFile { file, store: header.store }, header))
}

/// Opens the catalog, and brings the journal's header up to date with it.
pub(crate) fn open_catalog(
    directory: &dyn Directory,
    config: &Config,
    journal: &JournalFile,
    header: &Header<Ring>,
    reserve: Arc<Reserve>,
) -> Result<(Catalog, Meta)> {
    // A process that was killed may have left names in the page cache only.
    layout::sync_names(directory)?;
    in_directory(directory, "sync", directory.sync_ancestors())?;
    let catalog = Catalog::open(
        Storage::open(NamedFile::open_existing(directory, CATALOG)?, CATALOG_MAGIC, reserve)?,
        config,
    )?;
    let meta: Meta = catalog.snapshot()?.meta()?;
    check_same_moment(&journal.file, header, &catalog, meta.commit)?;
    // The header may be one commit behind, and must not fall further.
    journal.write_header(meta.commit, meta.ring)?;
    journal.file.sync()?;
    Ok((catalog, meta))
}

/// Checks that the journal and the catalog are of one store and one moment.
fn check_same_moment(
    journal: &NamedFile,
    header: &Header<Ring>,
    catalog: &Catalog,
    commit: u64,
) -> Result<()> {
    if catalog.storage().store != header.store {
        Err(damaged(catalog.path(), "it is from another store than the journal"))
    } else if commit < header.sequence {
        Err(damaged(catalog.path(), "it is older than the journal"))
    } else if commit > header.sequence + 1 {
        Err(damaged(journal.path(), "it is older than the store's other files"))
    } else {
        Ok(())
    }
}

/// Checks the archive's files, and builds all that memory knows of its records from the directory.
fn load_archive(
    catalog: &Catalog,
    meta: &Meta,
    archive: &Archive,
    config: &Config,
) -> Result<(Appender, Schedule, Shards, UsageTable)> {
    let (mut appender, mut schedule) =
        (Appender::new(meta.next_file, config.file_bytes_max), Schedule::default());
    let (mut shards, mut usage) =
        (ShardLoader::new(config.shards, meta.records), UsageTable::default());
    let snapshot = catalog.snapshot()?;
    snapshot.each(Table::Files, &meta.digests, |key, value| {
        let (number, info): (_, FileInfo) = (FileNumber::from_key(key)?, codec::decode(value)?);
        appender.resume(number, info);
        schedule.check_file(number);
        archive.trim(&archive.add(number, info.length))
    })?;
    snapshot.each(Table::Directory, &meta.digests, |key, value| {
        let row = DirectoryRow::decode(key, value)?;
        schedule.add(&row);
        for (tenant, used) in row.usage_by_tenant(row.live().inspect(|entry| shards.add(entry))) {
            usage.replace(tenant, Usage::default(), used);
        }
        Ok(())
    })?;
    Ok((appender, schedule, shards.finish(), usage))
}

/// Applies the journal's entries, abandons every open claim, and checkpoints. This process holds
/// the directory's lock, so the claims' owners are dead.
fn recover(store: &OpenStore, meta: &Meta, entries: Vec<Entry>) -> Result<()> {
    let (keyspace, mut saved_claims, replayed) = (&store.keyspace, Vec::new(), entries.len());
    store.catalog.snapshot()?.each(Table::Claims, &meta.digests, |_, value| {
        let claim: Record = codec::decode(value)?;
        saved_claims.push(claim.id.clone());
        keyspace.restore(Some(&Write::Restore(claim)), &[])
    })?;
    for entry in entries {
        keyspace.restore(entry.subject.map(Write::from).as_ref(), &entry.rows)?;
    }
    let (claims, now) = (keyspace.open_claims(|_| true), keyspace.clock.now());
    for abandoned in claims.iter().filter_map(|claim| rules::lapse(claim, now)) {
        keyspace.restore(Some(&Write::Restore(abandoned)), &[])?;
    }
    store.upkeep.checkpoint_recovered(&saved_claims)?;

    let view = store.upkeep.view()?;
    view.snapshot.each(Table::Rows, &view.meta.digests, |key, value| {
        let used = tables::usage(key, (key != CLOCK_ROW).then_some(value.len()));
        keyspace.journal.lock().usage().replace(tables::tenant_prefix(key), Usage::default(), used);
        Ok(())
    })?;
    telemetry::recovered(replayed, claims.len());
    Ok(())
}
