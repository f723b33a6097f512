//! Opening a store. There is one path, whether or not it was closed in good order.

use std::ops::ControlFlow;

use crossbeam_channel::Sender;
use hashbrown::HashTable;
use onceward_core::{Record, RecordId, Result, Ticket, Timestamp, Usage, Write, rules};

use crate::archive::{Archive, Meta, Reserve, Storage};
use crate::catalog::Catalog;
use crate::checkpoint::Checkpointer;
use crate::config::{Config, Opening};
use crate::engine::{Core, StoreClock};
use crate::fault::damaged;
use crate::fs::{Directory, NamedFile};
use crate::journal::{Backlog, Entry, Image, Journal, JournalFile, Ring, Subject};
use crate::layout::{self, ARCHIVE, Contents, JOURNAL, RESERVE, in_directory};
use crate::ledger::Ledger;
use crate::log::with_encoding;
use crate::shard::{HashSeed, KeyHash, Shards};
use crate::sweep::Sweep;
use crate::sync::{Mutex, RwLock};
use crate::telemetry;
use crate::workers::Lanes;

pub(crate) fn open(
    directory: &dyn Directory,
    config: Config,
    checkpointer: Sender<()>,
) -> Result<Core> {
    let may_create = config.opening == Opening::CreateIfMissing;
    if may_create {
        in_directory(directory, "create", directory.create())?;
    }
    let lock = layout::lock(directory, config.lock_wait)?;
    match layout::contents(directory)? {
        Contents::Store => {}
        Contents::Nothing if may_create => {
            let hash_seed = HashSeed(config.random("hash key 0")?, config.random("hash key 1")?);
            layout::create(directory, &config, hash_seed, |_, _| Ok(()))?;
        }
        Contents::Nothing => return Err(layout::no_store(directory)),
    }
    let (journal, archive, mut meta) = open_files(directory, &config)?;
    let entries = Image::read(&journal.file, meta.ring)?.replay(meta.cut)?;

    // The header may be one checkpoint behind, and must not fall further.
    journal.write_header(meta.checkpoint, meta.ring)?;
    let capacity = meta.ring.capacity.max(layout::ring_capacity(&config));
    journal.grow(meta.ring.capacity, capacity)?;
    meta.ring = Ring { salt: config.random("salt")?, capacity };

    let last_time = entries.iter().map(|entry| entry.at).fold(meta.time, Timestamp::max);
    let mut core = Core {
        shards: Shards::new(meta.hash_seed, &config, meta.records),
        journal: Journal::new(journal, meta.ring, config.durability, checkpointer).into(),
        archive,
        catalog: RwLock::default(),
        ledger: Mutex::default().into(),
        overlay: RwLock::default(),
        table_turns: Default::default(),
        checkpointer: Mutex::new(Checkpointer { meta, shadows: HashTable::new() }),
        clock: StoreClock::new(config.clock.clone(), last_time),
        lanes: Lanes::new(config.threads),
        directory_lock: Some(lock).into(),
        config,
    };
    let archived_claims = core.load_index(&meta)?;
    core.recover(entries, archived_claims)?;
    Ok(core)
}

/// Opens both files, and checks that they are of one store and one moment.
fn open_files(directory: &dyn Directory, config: &Config) -> Result<(JournalFile, Archive, Meta)> {
    let file = NamedFile::open(directory, JOURNAL)?;
    let header = JournalFile::read_header(&file)?;
    let reserve = Reserve::new(NamedFile::open(directory, RESERVE)?, config.reserve_bytes);
    // A creator that was killed may have left the names in the page cache only.
    in_directory(directory, "sync", directory.sync())?;
    let storage = Storage::open(NamedFile::open(directory, ARCHIVE)?, reserve)?;
    if storage.store != header.store {
        return Err(damaged(
            directory.path(),
            "the journal and the archive are from different stores",
        ));
    }
    let archive =
        Archive::open(storage, config.cache_bytes, config.opening == Opening::ExistingChecked)?;
    let meta = archive.snapshot()?.meta()?;
    if meta.checkpoint < header.sequence {
        return Err(damaged(archive.path(), "it is older than the journal"));
    }
    if meta.checkpoint > header.sequence + 1 {
        return Err(damaged(file.path(), "it is older than the archive"));
    }
    Ok((JournalFile { file, store: header.store }, archive, meta))
}

impl Core {
    /// Fills the index and the ledger from the directory. Returns the ids of archived open claims.
    fn load_index(&mut self, meta: &Meta) -> Result<Vec<RecordId>> {
        let (mut catalog, mut ledger, mut claims) =
            (Catalog::default(), Ledger::default(), Vec::new());
        let snapshot = self.archive.snapshot()?;
        let mut index = self.shards.loader();
        let digest = snapshot.directory(None, |key, summary| {
            let handle = catalog.insert(key);
            for hash in summary.hashes.into_iter().map(KeyHash::from_bytes) {
                index.add(hash, handle);
            }
            for (tenant, usage) in summary.tenants {
                ledger.replace(&tenant, Usage::default(), usage);
            }
            if key.expires_at == Timestamp::NEVER {
                claims.extend(
                    snapshot.listed_block(key)?.records()?.into_iter().map(|record| record.id),
                );
            }
            Ok(ControlFlow::Continue(()))
        })?;
        if digest != meta.directory_digest {
            return Err(damaged(self.archive.path(), "its directory is incomplete"));
        }
        *self.catalog.write() = catalog;
        *self.ledger.lock() = ledger;
        Ok(claims)
    }

    /// Archives the journal's entries, which may be in the page cache only, and abandons every
    /// open claim: this process holds the lock, so their owners are dead.
    fn recover(&self, entries: Vec<Entry>, mut claims: Vec<RecordId>) -> Result<()> {
        let (mut backlog, now, replayed) = (Backlog::default(), self.now(), entries.len());
        for entry in entries {
            claims.extend(
                entry.record().filter(|record| record.is_open()).map(|record| record.id.clone()),
            );
            backlog.rows.extend(entry.rows);
            let write = match entry.subject {
                Some(Subject::Put(record)) => Write::Restore(record),
                Some(Subject::Remove(id)) => Write::Remove(id),
                None => continue,
            };
            self.reapply(&write.id().clone(), |_| Some(write))?;
        }
        let mut abandoned = 0;
        for id in claims {
            let lapse = |stored: Option<&Record>| rules::lapse(stored?, now).map(Write::Restore);
            abandoned += usize::from(self.reapply(&id, lapse)?);
        }
        backlog.writes = (replayed + abandoned) as u64;
        let mut checkpointer = self.checkpointer.lock();
        self.archive_backlog(&mut checkpointer, backlog, Sweep::Skip)?;
        // A second commit puts every earlier copy of the journal two checkpoints behind, where it
        // cannot pass for one whose header was about to be written.
        self.archive_backlog(&mut checkpointer, Backlog::default(), Sweep::Skip)?;
        self.load_rows(&checkpointer.meta)?;
        telemetry::recovered(replayed, abandoned);
        Ok(())
    }

    /// Returns whether `write` had anything to write.
    fn reapply(
        &self,
        id: &RecordId,
        write: impl FnOnce(Option<&Record>) -> Option<Write>,
    ) -> Result<bool> {
        let hash = self.shards.hash(id.as_bytes());
        let mut located = self.locate(self.shards.lock(hash), hash, id)?;
        let (stored, _) = located.stored(id);
        let Some(write) = write(stored.as_deref()) else { return Ok(false) };
        let usage = |record: Option<&Record>| record.map(Record::usage).unwrap_or_default();
        let (old, new) = (usage(stored.as_deref()), usage(write.record()));
        self.ledger.lock().replace(id.tenant_prefix(), old, new);
        with_encoding(&write, |encoded| located.install(&write, encoded, Ticket::default()));
        Ok(true)
    }
}
