//! Opening a store. There is one path, whether or not it was closed in good order.

mod create;
pub(crate) mod layout;
mod load;
mod migrate;
pub mod processes;
mod recover;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use create::{Purpose, create, new_hash_seed, new_meta};
use crossbeam_channel::Sender;
use layout::{Contents, JOURNAL, RESERVE};
pub(crate) use load::Loader;
use onceward_core::{Error, ErrorKind, ProcessId, Result, Timestamp, Usage};

use crate::archive::{Appender, Archive};
use crate::base::clock::StoreClock;
use crate::base::config::{Config, Opening, Sharing};
use crate::base::fault::damaged;
use crate::base::identity::Identity;
use crate::base::telemetry;
use crate::catalog::{CATALOG, Catalog, Storage, Table, row_bytes};
use crate::format::FORMAT_VERSION;
use crate::format::directory::DirectoryRow;
use crate::format::frame::FileNumber;
use crate::format::group::Ring;
use crate::format::header::{CATALOG_MAGIC, HEADERS_BYTES, Header};
use crate::format::meta::{FileInfo, Meta};
use crate::fs::{Directory, Lock, NamedFile, Presence, Reserve, SECTOR_BYTES, in_directory};
use crate::journal::{Journal, JournalFile, RingImage, UsageTable};
use crate::keyspace::{Keyspace, ShardLoader, Shards, saved_lead};
use crate::tables::Tables;
use crate::upkeep::{ArchiveState, Files, Schedule, Upkeep};

/// The parts of an open store. The keyspace holds the journal, the archive and the tables.
pub(crate) struct OpenStore {
    pub(crate) config: Config,
    /// A random number that tells this opening from others.
    pub(crate) opening: u64,
    pub(crate) identity: Identity,
    /// The other processes that were alive at the opening. Their claims stayed open.
    pub(crate) guests: BTreeSet<ProcessId>,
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
    let guests = match config.sharing {
        Sharing::Exclusive => BTreeSet::new(),
        Sharing::Shared | Sharing::TakingOver(_) => processes::live(directory)?,
    };
    // They could not open the store again, and would lose their claims.
    if header.version < FORMAT_VERSION && !guests.is_empty() {
        let message = format!(
            "the store at {:?} cannot be migrated while another process has it open",
            directory.path()
        );
        return Err(Error::new(ErrorKind::Locked, message));
    }
    let header = if header.version == 1 {
        migrate::migrate(directory, &config, &journal, &header)?;
        JournalFile::read_header(&journal.file)?
    } else {
        header
    };
    let reserve =
        Arc::new(Reserve::new(NamedFile::open(directory, RESERVE)?, config.reserve_bytes)?);
    let (catalog, mut meta) = open_catalog(directory, &config, &journal, &header, reserve.clone())?;
    let identity =
        Identity { store: header.store.0, hash_key: (meta.hash_seed.0, meta.hash_seed.1) };
    if matches!(config.sharing, Sharing::TakingOver(known) if known != identity) {
        let message = format!("{:?} now holds another store", directory.path());
        return Err(Error::new(ErrorKind::NotAStore, message));
    }
    let entries = RingImage::read(&journal.file, meta.ring)?.replay(meta.cut)?;

    let archive = Arc::new(Archive::new(directory.share(), reserve.clone()));
    let (archive_state, shards, usage) = load_archive(&catalog, &mut meta, &archive, &config)?;
    layout::remove_leftovers(directory, |number| archive.has(number))?;

    // A new salt makes the ring's old groups invalid, once the first checkpoint has committed it.
    let found = (header.version, meta.ring);
    let capacity = grow_ring(&journal, meta.ring.capacity, &config)?;
    meta.ring = Ring { salt: config.random("salt")?, capacity };
    meta.flags.is_backup &= entries.is_empty();
    meta.flags.encrypts = config.encryption_mark.applied_to(meta.flags.encrypts);

    let catalog = Arc::new(catalog);
    let last_time = entries.iter().map(|entry| entry.at).fold(meta.time, Timestamp::max);
    let settings = (config.durability, reserve.clone());
    let journal = Journal::new(journal, meta.ring, usage, settings, wake_upkeep);
    let keyspace = Arc::new(Keyspace {
        hasher: meta.hash_seed.hasher(config.hash_mask),
        shards,
        queued_bytes: Default::default(),
        doubts_expired: 0.into(),
        cap: config.cap,
        encrypts: meta.flags.encrypts.into(),
        clock: StoreClock::new(config.clock.clone(), last_time, saved_lead(&catalog, &entries)?),
        journal: journal.into(),
        archive,
        tables: Tables::new(catalog.clone()).into(),
        reserve,
    });
    if meta.flags.is_backup {
        let [taken_at, now] =
            [meta.time, keyspace.clock.now()].map(|it| keyspace.clock.calendar_time(it));
        telemetry::backup_opened(taken_at, now);
    }
    let parts = (keyspace.clone(), catalog.clone(), Presence::of(directory, &[JOURNAL, CATALOG]));
    let upkeep = Upkeep::new(config.clone(), parts, meta, archive_state)?;
    let opening = config.random("opening")?;
    let store = OpenStore { opening, identity, guests, config, keyspace, catalog, upkeep };
    recover::recover(&store, &meta, found, entries)?;
    // Only now do both copies of a migrated journal's header name this format.
    let Keyspace { journal, reserve, .. } = &*store.keyspace;
    reserve.cover(|| create::shut_out_format_1(directory, journal.file().store))?;
    store.upkeep.reclaim_space().and_then(|()| store.upkeep.shrink())?;
    if reserve.admit().is_err() {
        telemetry::disk_full();
    }
    Ok((store, lock))
}

/// Returns the ring's capacity. On a full disk it stays as it is until a later opening.
fn grow_ring(journal: &JournalFile, capacity: u64, config: &Config) -> Result<u64> {
    let wanted = capacity.max(config.journal_bytes.next_multiple_of(SECTOR_BYTES));
    match journal.zero(capacity..wanted) {
        Err(error) if error.kind() == ErrorKind::StorageFull && wanted > capacity => {
            journal.file.resize(HEADERS_BYTES + capacity).and(Ok(capacity))
        }
        grown => grown.and(Ok(wanted)),
    }
}

fn lock_or_create(directory: &dyn Directory, config: &Config) -> Result<Lock> {
    let may_create = config.opening == Opening::CreateIfMissing;
    if may_create {
        in_directory(directory, "create", directory.create())?;
    }
    directory.file_system().check_exclusive(directory.path())?;
    let lock = match config.sharing {
        Sharing::Exclusive => layout::lock(directory, config.lock_wait)?,
        _ => layout::try_lock(directory)?.ok_or_else(|| layout::held(directory, None))?,
    };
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

/// Opens the catalog. Call [`match_catalog`] before its first commit.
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
    Ok((catalog, meta))
}

/// Brings the journal's header up to the catalog's last commit, because it may be one behind and
/// must not fall further. From here on both files have this release's format.
pub(crate) fn match_catalog(
    journal: &JournalFile,
    catalog: &Catalog,
    commit: u64,
    ring: Ring,
) -> Result<()> {
    catalog.storage().upgrade();
    journal.write_header(commit, ring).and_then(|()| journal.file.sync())
}

/// Checks that the journal and the catalog are of one store and one moment.
fn check_same_moment(
    journal: &NamedFile,
    header: &Header<Ring>,
    catalog: &Catalog,
    commit: u64,
) -> Result<()> {
    if catalog.storage().store != header.store {
        Err(damaged(&catalog.path(), "it is from another store than the journal"))
    } else if commit < header.sequence {
        Err(damaged(&catalog.path(), "it is older than the journal"))
    } else if commit > header.sequence + 1 {
        Err(damaged(journal.path(), "it is older than the store's other files"))
    } else {
        Ok(())
    }
}

/// Checks the archive's files, and builds all that memory knows of its records from the directory.
/// It also adds up the sizes of the catalog's own tables.
fn load_archive(
    catalog: &Catalog,
    Meta { next_file, records, digests, table_bytes, .. }: &mut Meta,
    archive: &Archive,
    config: &Config,
) -> Result<(ArchiveState, Shards, UsageTable)> {
    let mut appender = Appender::new(*next_file, config.file_bytes_max);
    let (mut schedule, mut files) = (Schedule::default(), Files::default());
    let (mut shards, mut usage) =
        (ShardLoader::new(config.shards, *records), UsageTable::default());
    let (snapshot, mut of_format_2) = (catalog.snapshot()?, BTreeSet::new());
    type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Result<()>;
    let mut each = |table: Table, visit: Visit<'_>| {
        snapshot.each(table, digests, |key, value| {
            table_bytes[table as usize] += row_bytes(key, value);
            visit(key, value)
        })
    };
    each(Table::Claims, &mut |_, _| Ok(()))?;
    each(Table::Files, &mut |key, value| {
        let (number, (mut info, has_waste)) =
            (FileNumber::from_key(key)?, FileInfo::decode(value)?);
        if !has_waste {
            of_format_2.insert(number);
            (info.waste.bytes, info.waste.has_earlier_states) = (info.length, true);
        }
        appender.resume(number, info);
        schedule.check_file(number);
        files.infos.insert(number, info);
        archive.trim(&archive.add(number, info.length))
    })?;
    each(Table::Directory, &mut |key, value| {
        let row = DirectoryRow::decode(key, value)?;
        schedule.add(&row);
        // Format 2 did not count the waste, so there it is all that is not live.
        if let Some(info) = of_format_2.get(&row.start.file).and_then(|it| files.infos.get_mut(it))
        {
            info.waste.bytes = info.waste.bytes.saturating_sub(row.live_bytes());
        }
        for (tenant, used) in row.usage_by_tenant(row.live().inspect(|entry| shards.add(entry))) {
            usage.replace(tenant, Usage::default(), used);
        }
        Ok(())
    })?;
    Ok((ArchiveState { appender, schedule, files }, shards.finish(), usage))
}
