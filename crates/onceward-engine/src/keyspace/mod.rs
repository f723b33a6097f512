//! Finding a key, and compare-and-set on it. The writes are in `swap.rs`.

mod clock_row;
mod index;
mod queued;
mod shard;
mod swap;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

pub(crate) use clock_row::{CLOCK_ROW, saved_lead};
use event_listener::EventListener;
use onceward_core::{
    Caller, Error, ErrorKind, Quota, Record, RecordId, Result, Seen, Ticket, Timestamp, Token,
    Usage, rules,
};
pub(crate) use queued::{CallKind, QueuedBytes, QueuedCall};
use shard::{Found, Shard};
pub(crate) use shard::{ShardLoader, Shards};

use crate::archive::{Archive, Pinned, Place};
use crate::base::clock::StoreClock;
use crate::base::fault::broken;
use crate::base::sync::MutexGuard;
use crate::base::telemetry;
use crate::format::directory::Kind;
use crate::format::hash::{KeyHash, KeyHasher};
use crate::fs::Reserve;
use crate::journal::{Appended, Demand, Expired, Journal, Source};
use crate::tables::Tables;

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
    /// The ring or the reserve has no room for it.
    NeedsRoom(Box<Demand>),
    Failed(Error),
}

#[cold]
fn needs_room(demand: &Demand) -> Blocked {
    Blocked::NeedsRoom(Box::new(*demand))
}

impl From<Error> for Blocked {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) struct Keyspace {
    pub(crate) hasher: KeyHasher,
    pub(crate) shards: Shards,
    pub(crate) queued_bytes: QueuedBytes,
    pub(crate) doubts_expired: AtomicU64,
    pub(crate) cap: Quota,
    pub(crate) encrypts: AtomicBool,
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
        if matches!(thread, Thread::Callers(_)) && shard.queued.worker_of(hash).is_some() {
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
            // A frame never changes. So if the index says the same as before, what was read is current.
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

    /// Notes a call that goes to a worker. If its key has one there already, it goes to the same.
    pub(crate) fn enqueue(&self, call: &mut QueuedCall) -> Result<()> {
        let queued = &mut self.shards.lock(call.hash).queued;
        call.worker = queued.worker_of(call.hash).unwrap_or(call.worker);
        self.queued_bytes.add(call).map(|()| queued.0.push((call.hash, call.worker)))
    }

    pub(crate) fn dequeue(&self, call: &QueuedCall) {
        let mut shard = self.shards.lock(call.hash);
        let index = shard.queued.0.iter().position(|&(other, _)| other == call.hash);
        index.inspect(|&index| _ = shard.queued.0.swap_remove(index));
        drop(shard);
        self.queued_bytes.remove(call);
    }

    /// Ends a claim's lease in memory alone, for an owner that is gone. Upkeep writes it as abandoned
    /// when there is room.
    pub(crate) fn end_lease(&self, id: &RecordId, owner: Token) {
        let (hash, now) = (self.hash(id), self.clock.now());
        let is_owners = |claim: &Record| claim.id == *id && claim.version.token == owner;
        let ended = |claim: &Record| is_owners(claim).then(|| rules::with_lease_over(claim, now));
        let watchers = self.shards.lock(hash).change_claim(hash, ended);
        watchers.inspect(|watchers| _ = watchers.notify(usize::MAX));
    }

    /// Frees a record that has expired in the log, and says whether it was still its key's newest.
    pub(crate) fn free_recent(&self, expired: &Expired) -> Result<bool> {
        let &Expired { hash, number, kind, usage_bytes, .. } = expired;
        if !self.shards.lock(hash).hand_over(hash, number, None) || kind == Kind::Removed {
            return Ok(false);
        }
        self.uncount(RecordId::tenant_prefix_in(&expired.id), kind.usage(usage_bytes));
        if kind == Kind::Abandoned {
            self.note_doubt_expired(Some(&expired.id.clone().try_into()?));
        }
        Ok(true)
    }

    /// Listens for the next write to an open claim, unless that has happened already.
    pub(crate) fn watch(&self, claim: &Record) -> Option<EventListener> {
        let hash = self.hash(&claim.id);
        let (mut shard, found) = self.find(hash, &claim.id, Thread::Callers(Caller::Async)).ok()?;
        // `end_lease` keeps the version.
        found.record.filter(|it| it.version == claim.version && it.is_held(self.clock.now()))?;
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
