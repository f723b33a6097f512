//! Finding a key, and compare-and-set on it.
//!
//! The hot path is [`Keyspace::swap`]: lock the key's shard, compare, append to the journal's open
//! group, unlock. The answer is given once that group is synced.

mod clock_row;
mod index;
mod shard;
mod usage;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use clock_row::{CLOCK_ROW, saved_lead};
use crossbeam_utils::CachePadded;
use event_listener::EventListener;
use onceward_core::{
    Caller, EncryptionMark, Error, ErrorKind, Expect, Quota, Record, RecordId, Result, Seen, Swap,
    Swapped, Ticket, Timestamp, Usage, Write,
};
use shard::{Recent, Shard};
pub(crate) use shard::{ShardLoader, Shards};
pub(crate) use usage::UsageTable;

use crate::archive::{Archive, Pinned, Place};
use crate::base::clock::StoreClock;
use crate::base::fault::broken;
use crate::base::sync::{Mutex, MutexGuard};
use crate::base::telemetry;
use crate::format::entry::{NewEntry, RowWrite};
use crate::format::hash::{KeyHash, KeyHasher};
use crate::fs::Reserve;
use crate::journal::{Appended, Journal, Source};
use crate::tables::{RowWrites, Tables};

/// New keys are refused while calls that take this much memory wait for the disk.
const QUEUED_BYTES_MAX: u64 = 64 << 20;

/// Whose thread a call runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thread {
    Callers(Caller),
    /// One that may wait for the disk, and that does not queue behind the key's other calls.
    Workers,
    /// The one that opens the store. It applies writes whose conditions were met already.
    Recovery,
}

/// An answer that must not be given before its ticket is durable.
pub(crate) struct Pending<T> {
    pub(crate) answer: T,
    pub(crate) ticket: Ticket,
    /// The caller's own write, if it made one.
    pub(crate) appended: Option<Appended>,
}

impl<T> Pending<T> {
    pub(crate) fn read(answer: T, ticket: Ticket) -> Self {
        Self { answer, ticket, appended: None }
    }

    pub(crate) fn written(answer: T, appended: Appended) -> Self {
        Self { answer, ticket: appended.ticket, appended: Some(appended) }
    }
}

/// Why a call was not carried out. Nothing has changed.
pub(crate) enum Blocked {
    /// It must wait for the disk, or for an earlier call on its key.
    NeedsWorker,
    /// The ring has no room for this many bytes.
    NeedsRoom(u64),
    Failed(Error),
}

impl From<Error> for Blocked {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A key's newest write, which stays the newest for as long as this holds the shard's lock.
struct Found<'a> {
    shard: MutexGuard<'a, Shard>,
    /// Expired or not.
    record: Option<Arc<Record>>,
    ticket: Ticket,
    source: Source,
    place: Option<Place>,
}

impl Found<'_> {
    fn into_seen(self, now: Timestamp, clock: &StoreClock) -> Seen {
        clock.seen(self.record.filter(|record| now < record.expires_at()), now)
    }
}

pub(crate) struct Keyspace {
    pub(crate) hasher: KeyHasher,
    pub(crate) shards: Shards,
    pub(crate) usage: CachePadded<Mutex<UsageTable>>,
    pub(crate) queued_bytes: AtomicU64,
    pub(crate) doubts_expired: AtomicU64,
    pub(crate) cap: Quota,
    pub(crate) encrypts: bool,
    pub(crate) clock: StoreClock,
    pub(crate) journal: Arc<Journal>,
    pub(crate) archive: Arc<Archive>,
    pub(crate) tables: Arc<Tables>,
    pub(crate) reserve: Arc<Reserve>,
}

impl Keyspace {
    pub(crate) fn hash(&self, id: &RecordId) -> KeyHash {
        self.hasher.hash(id.as_bytes())
    }

    /// Applies the swap if its condition holds, together with `rows`. The swap is in the store's
    /// time, and the answer in the calendar's.
    pub(crate) fn swap(
        &self,
        swap: &mut Swap,
        rows: &RowWrites,
        thread: Thread,
    ) -> Result<Pending<Swapped>, Blocked> {
        let hash = self.hash(swap.write.id());
        let (found, now) = (self.find(hash, swap.write.id(), thread)?, self.clock.now());
        // A restore may also end a claim that stayed open until past its expiry.
        let restores =
            matches!((&swap.write, swap.expect), (Write::Restore(_), Expect::Version(_)));
        let live = found.record.as_deref().filter(|record| restores || now < record.expires_at());
        if !swap.expect.is_met(live, now) {
            let ticket = found.ticket;
            return Ok(Pending::read(Swapped::Refused(found.into_seen(now, &self.clock)), ticket));
        }
        if self.encrypts && swap.starts_clear_text() {
            return Err(EncryptionMark::refusal().into());
        }
        if let Write::Put(record) = &mut swap.write {
            record.written_at = now;
        }
        let (id, (mut old, mut new)) = (swap.write.id(), (rows.old, rows.new));
        old += found.record.as_deref().map(Record::usage).unwrap_or_default();
        new += swap.write.record().map(Record::usage).unwrap_or_default();

        // The quotas are checked and counted under one lock, so that racing claims cannot pass them.
        let mut usage = self.usage.lock();
        if swap.admits() {
            self.check_room()?;
            usage.admit(id, swap.binding(swap.quota), swap.binding(self.cap), old)?;
        }
        let entry = NewEntry { at: now, write: Some(&swap.write), rows: &rows.writes };
        let appended = self.append(&entry, Some((hash, found.source)))?;
        usage.replace(id.tenant_prefix(), old, new);
        drop(usage);
        let replaces_doubt =
            live.is_none() && found.record.as_deref().is_some_and(Record::is_unsettled);
        self.install(found, hash, &swap.write, appended)?;
        if replaces_doubt {
            self.note_doubt_expired(Some(id));
        }
        Ok(Pending::written(Swapped::Applied(self.clock.calendar_time(now)), appended))
    }

    pub(crate) fn read(&self, id: &RecordId, thread: Thread) -> Result<Pending<Seen>, Blocked> {
        let found = self.find(self.hash(id), id, thread)?;
        let ticket = found.ticket;
        Ok(Pending::read(found.into_seen(self.clock.now(), &self.clock), ticket))
    }

    /// Writes to a tenant's tables, and to no key.
    pub(crate) fn write_rows(&self, tenant: &[u8], rows: &RowWrites) -> Result<Appended, Blocked> {
        let appended =
            self.append(&NewEntry { at: self.clock.now(), write: None, rows: &rows.writes }, None)?;
        self.usage.lock().replace(tenant, rows.old, rows.new);
        Ok(appended)
    }

    /// Applies a write that recovery found or made. It goes to the next checkpoint, and not to the ring.
    pub(crate) fn restore(&self, write: Option<&Write>, rows: &[RowWrite]) -> Result<()> {
        let entry = NewEntry { at: Timestamp::default(), write, rows };
        let Some(write) = write else {
            self.journal.restore(&entry, None);
            return Ok(());
        };
        let hash = self.hash(write.id());
        let found = self.find(hash, write.id(), Thread::Recovery).map_err(Blocked::into_error)?;
        let usage = |record: Option<&Record>| record.map(Record::usage).unwrap_or_default();
        self.usage.lock().replace(
            write.id().tenant_prefix(),
            usage(found.record.as_deref()),
            usage(write.record()),
        );
        let appended = self.journal.restore(&entry, Some((hash, found.source)));
        self.install(found, hash, write, appended)
    }

    fn append(
        &self,
        entry: &NewEntry<'_>,
        key: Option<(KeyHash, Source)>,
    ) -> Result<Appended, Blocked> {
        self.save_clock_step(entry.at)?;
        let appended = self.tables.publish(entry.rows, || self.journal.append(entry, key))?;
        appended.ok_or_else(|| Blocked::NeedsRoom(entry.bytes_bound()))
    }

    /// Makes the write its key's newest, and wakes whoever waits for that.
    fn install(
        &self,
        found: Found<'_>,
        hash: KeyHash,
        write: &Write,
        appended: Appended,
    ) -> Result<()> {
        let Found { mut shard, source, place, .. } = found;
        let was_indexed =
            place.is_none_or(|place| shard.index.remove(index::IndexEntry::new(hash, place)));
        let record = write.record().filter(|record| record.is_open()).cloned().map(Arc::new);
        let replaced = if let Source::Journal(number) = source { Some(number) } else { None };
        shard.set_recent(
            replaced,
            Recent { tag: hash.tag(), number: appended.number, ticket: appended.ticket, record },
        );
        let watchers = if shard.watched.is_empty() { None } else { shard.watched.remove(&hash) };
        drop(shard);
        watchers.inspect(|watchers| _ = watchers.notify(usize::MAX));
        if was_indexed {
            Ok(())
        } else {
            Err(self.journal.stop(broken("a record that was found is in the index")))
        }
    }

    /// Finds the key, and lets go of its shard while it reads the archive.
    fn find(&self, hash: KeyHash, id: &RecordId, thread: Thread) -> Result<Found<'_>, Blocked> {
        self.journal.check()?;
        let (mut places_read, mut archived) = (Vec::new(), Ok(None));
        loop {
            let mut shard = self.shards.lock(hash);
            if matches!(thread, Thread::Callers(_)) && shard.queued.contains(&hash) {
                return Err(Blocked::NeedsWorker);
            }
            if let Some(Recent { number, ticket, record, .. }) =
                shard.find_recent(hash, id, &self.journal)?
            {
                return Ok(Found {
                    shard,
                    record,
                    ticket,
                    source: Source::Journal(number),
                    place: None,
                });
            }
            // Records never move. So if the index says the same as before, what was read is current.
            // For a new key it says nothing, and nothing is read.
            if shard.index.places(hash).eq(places_read.iter().copied()) {
                let (record, source, place) = match archived? {
                    Some((record, source, place)) => (Some(record), source, Some(place)),
                    None => (None, Source::Nowhere, None),
                };
                return Ok(Found { shard, record, ticket: Ticket::default(), source, place });
            }
            places_read = shard.index.places(hash).collect();
            let files: Option<Vec<_>> =
                places_read.iter().map(|place| self.archive.pin(place.slot())).collect();
            drop(shard);
            let files =
                files.ok_or_else(|| self.journal.stop(broken("an indexed record has a file")))?;
            archived =
                self.read_archived(id, files.iter().zip(places_read.iter().copied()), thread);
        }
    }

    fn read_archived<'a>(
        &self,
        id: &RecordId,
        candidates: impl Iterator<Item = (&'a Pinned, Place)>,
        thread: Thread,
    ) -> Result<Option<(Arc<Record>, Source, Place)>, Blocked> {
        let caller = if let Thread::Callers(caller) = thread { caller } else { Caller::Blocking };
        let (mut found, mut damage) = (None, None);
        for (file, place) in candidates {
            let location = place.location(file.number);
            let record = match self.archive.read(file, place, caller) {
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    damage = Some(error);
                    continue;
                }
                record => record?,
            };
            let record = record.ok_or(Blocked::NeedsWorker)?;
            if record.id == *id
                && found.replace((record.into(), Source::Archive(location), place)).is_some()
            {
                return Err(self
                    .archive
                    .damaged(location, "is of a key that is stored twice")
                    .into());
            }
        }
        // A damaged record may be this key's, unless the key has another. Recovery is replacing it
        // either way, so it stays in the index until it expires.
        damage
            .filter(|_| found.is_none() && thread != Thread::Recovery)
            .map_or(Ok(found), |error| Err(error.into()))
    }

    /// Whether another archived record has the same hash as one that does.
    pub(crate) fn has_collision(&self, hash: KeyHash) -> bool {
        self.shards.lock(hash).index.places(hash).count() > 1
    }

    /// Fails unless the disk and the memory can take new work.
    pub(crate) fn check_room(&self) -> Result<()> {
        self.reserve.admit().and_then(|()| self.check_queue(QUEUED_BYTES_MAX))
    }

    fn check_queue(&self, limit_bytes: u64) -> Result<()> {
        if self.queued_bytes.load(Relaxed) <= limit_bytes {
            return Ok(());
        }
        let message = format!("over {} MiB of calls are waiting for the disk", limit_bytes >> 20);
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Notes a call that goes to a worker. Only an owner's write is never refused.
    pub(crate) fn enqueue(&self, hash: KeyHash, bytes: u64, is_owners: bool) -> Result<()> {
        if !is_owners {
            self.check_queue(2 * QUEUED_BYTES_MAX)?;
        }
        self.queued_bytes.fetch_add(bytes, Relaxed);
        self.shards.lock(hash).queued.push(hash);
        Ok(())
    }

    pub(crate) fn dequeue(&self, hash: KeyHash, bytes: u64) {
        self.queued_bytes.fetch_sub(bytes, Relaxed);
        let queued = &mut self.shards.lock(hash).queued;
        queued
            .iter()
            .position(|&other| other == hash)
            .inspect(|&index| _ = queued.swap_remove(index));
    }

    /// Listens for the next write to an open claim, unless that has happened already.
    pub(crate) fn watch(&self, claim: &Record) -> Option<EventListener> {
        let hash = self.hash(&claim.id);
        let mut found = self.find(hash, &claim.id, Thread::Callers(Caller::Async)).ok()?;
        found.record.filter(|record| record.version == claim.version)?;
        Some(found.shard.watched.entry(hash).or_default().listen())
    }

    /// The open claims for which `wanted` holds.
    pub(crate) fn open_claims(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Arc<Record>> {
        let of_shard = |shard: MutexGuard<'_, Shard>| {
            shard.open_claims().filter(|claim| wanted(claim)).cloned().collect::<Vec<_>>()
        };
        self.shards.each().flat_map(of_shard).collect()
    }

    /// Reports a key in doubt that was freed or replaced after its expiry.
    pub(crate) fn note_doubt_expired(&self, id: Option<&RecordId>) {
        self.doubts_expired.fetch_add(1, Relaxed);
        telemetry::doubt_expired(id);
    }

    /// Takes freed records off their tenant's usage.
    pub(crate) fn uncount(&self, tenant: &[u8], freed: Usage) {
        self.usage.lock().replace(tenant, freed, Usage::default());
    }
}

impl Blocked {
    /// For a call on a worker's thread that writes nothing to the ring, and so can only fail.
    pub(crate) fn into_error(self) -> Error {
        if let Self::Failed(error) = self {
            error
        } else {
            broken("a worker's call is not blocked")
        }
    }
}
