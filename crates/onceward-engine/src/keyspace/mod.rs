//! Finding a key, and compare-and-set on it. The writes are in `swap.rs`.

mod clock_row;
mod index;
mod shard;
mod swap;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use clock_row::{CLOCK_ROW, saved_lead};
use event_listener::EventListener;
use onceward_core::{
    Caller, Error, ErrorKind, Quota, Record, RecordId, Result, Seen, Ticket, Timestamp, Usage,
};
use shard::{Found, Shard};
pub(crate) use shard::{ShardLoader, Shards};

use crate::archive::{Archive, Pinned, Place};
use crate::base::clock::StoreClock;
use crate::base::fault::broken;
use crate::base::sync::MutexGuard;
use crate::base::telemetry;
use crate::format::hash::{KeyHash, KeyHasher};
use crate::fs::Reserve;
use crate::journal::{Appended, Journal, Source};
use crate::tables::Tables;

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

pub(crate) struct Keyspace {
    pub(crate) hasher: KeyHasher,
    pub(crate) shards: Shards,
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

    pub(crate) fn read(&self, id: &RecordId, thread: Thread) -> Result<Pending<Seen>, Blocked> {
        let (_shard, found) = self.find(self.hash(id), id, thread)?;
        Ok(self.seen(found, self.clock.now()))
    }

    fn seen(&self, found: Found, now: Timestamp) -> Pending<Seen> {
        let live = found.record.filter(|record| now < record.expires_at());
        Pending::read(self.clock.seen(live, now), found.ticket)
    }

    /// Finds the key's newest write, which stays the newest for as long as its shard is locked.
    #[inline(always)]
    fn find(
        &self,
        hash: KeyHash,
        id: &RecordId,
        thread: Thread,
    ) -> Result<(MutexGuard<'_, Shard>, Found), Blocked> {
        self.journal.check()?;
        let mut shard = self.shards.lock(hash);
        match self.find_in_memory(&mut shard, hash, id, thread)? {
            Some(found) => Ok((shard, found)),
            None => self.find_in_archive(shard, hash, id, thread),
        }
    }

    #[inline(always)]
    fn find_in_memory(
        &self,
        shard: &mut Shard,
        hash: KeyHash,
        id: &RecordId,
        thread: Thread,
    ) -> Result<Option<Found>, Blocked> {
        if matches!(thread, Thread::Callers(_)) && shard.queued.contains(&hash) {
            return Err(Blocked::NeedsWorker);
        }
        Ok(shard.find_in_memory(hash, id, &self.journal)?)
    }

    /// It lets go of the shard while it reads.
    fn find_in_archive<'a>(
        &'a self,
        mut shard: MutexGuard<'a, Shard>,
        hash: KeyHash,
        id: &RecordId,
        thread: Thread,
    ) -> Result<(MutexGuard<'a, Shard>, Found), Blocked> {
        let (mut places_read, mut archived) = (Vec::new(), Ok(Found::NOTHING));
        loop {
            // Records never move. So if the index says the same as before, what was read is current.
            if shard.index.places(hash).eq(places_read.iter().copied()) {
                return Ok((shard, archived?));
            }
            places_read = shard.index.places(hash).collect();
            let files: Option<Vec<_>> =
                places_read.iter().map(|place| self.archive.pin(place.slot())).collect();
            drop(shard);
            let files =
                files.ok_or_else(|| self.journal.stop(broken("an indexed record has a file")))?;
            archived =
                self.read_archived(id, files.iter().zip(places_read.iter().copied()), thread);
            shard = self.shards.lock(hash);
            if let Some(found) = self.find_in_memory(&mut shard, hash, id, thread)? {
                return Ok((shard, found));
            }
        }
    }

    fn read_archived<'a>(
        &self,
        id: &RecordId,
        candidates: impl Iterator<Item = (&'a Pinned, Place)>,
        thread: Thread,
    ) -> Result<Found, Blocked> {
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
            if record.id != *id {
                continue;
            }
            let (record, source) = (Some(record.into()), Source::Archive(location));
            if found
                .replace(Found { record, source, place: Some(place), ..Found::NOTHING })
                .is_some()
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
            .map_or(Ok(found.unwrap_or(Found::NOTHING)), |error| Err(error.into()))
    }

    /// Whether another archived record has the same hash as one that does.
    pub(crate) fn has_collision(&self, hash: KeyHash) -> bool {
        self.shards.lock(hash).index.places(hash).count() > 1
    }

    /// Fails unless the disk and the memory can take new work.
    #[inline]
    pub(crate) fn check_room(&self) -> Result<()> {
        self.reserve.admit().and_then(|()| self.check_queue(QUEUED_BYTES_MAX))
    }

    #[inline]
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
        let (mut shard, found) = self.find(hash, &claim.id, Thread::Callers(Caller::Async)).ok()?;
        found.record.filter(|record| record.version == claim.version)?;
        Some(shard.watched.entry(hash).or_default().listen())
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
        self.journal.lock().usage().replace(tenant, freed, Usage::default());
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
