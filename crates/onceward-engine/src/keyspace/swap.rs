//! The hot path: compare-and-set, for one key or for many.
//!
//! Under the lock of its key's shard, a swap is compared and encoded. Under the journal's lock it is
//! checked against the quotas and copied into the open group. Then it becomes its key's newest
//! write. The answer is given once its group has been flushed.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use event_listener::Event;
use onceward_core::{
    EncryptionMark, Expect, Record, Result, Swap, Swapped, Timestamp, Usage, Write, rules,
};

use super::shard::{Found, Shard};
use super::{Blocked, Keyspace, Pending, Thread, needs_room};
use crate::archive::Place;
use crate::base::workers::Worker;
use crate::format::directory::Kind;
use crate::format::entry::{NewEntry, RowWrite};
use crate::format::hash::KeyHash;
use crate::journal::{
    Appended, Appending, Change, ChangeNumber, Cost, Demand, EncodedEntry, Priority, Source,
};
use crate::tables::{RowWrites, cost_of};

/// A batch holds its keys' shards for about this many bytes of records at a time.
const RUN_BYTES_MAX: u64 = 256 << 10;
/// About what a record takes beyond its key and its result.
const RECORD_OVERHEAD_BYTES: u64 = 160;
/// A thread keeps the buffer that it encodes in, unless it has grown beyond this.
const KEPT_BUFFER_BYTES_MAX: usize = 16 << 10;

thread_local! {
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A write whose condition holds, encoded and ready for the journal.
struct Prepared {
    /// Where its entry lies in the buffer.
    bytes: Range<usize>,
    change: Change,
    demand: Demand,
    /// The replaced record's entry in the index.
    place: Option<Place>,
    /// What the tenant holds in the key and the rows, before and after.
    old: Usage,
    new: Usage,
    replaces_expired_doubt: bool,
}

impl Prepared {
    #[inline(always)]
    fn new(
        (hash, found): (KeyHash, &Found),
        (write, is_by_owner): (&Write, bool),
        entry: NewEntry<'_>,
        buffer: &mut Vec<u8>,
    ) -> Self {
        let (start, subject) = (buffer.len(), entry.encode_into(buffer));
        let new = write.record().map(Record::usage).unwrap_or_default();
        let kind = Kind::of(write.record());
        let replaced = found.record.as_deref();
        let erases = replaced.is_some_and(|old| rules::erases(old, write.record(), is_by_owner));
        let change = Change {
            hash,
            replaces: found.source,
            kind,
            erases,
            replaces_unfinished: replaced.is_some_and(|old| old.unfinished().is_some()),
            is_swept: false,
            expires_at: write.record().map_or(Timestamp::NEVER, Record::expires_at),
            usage_bytes: new.bytes as u32,
            bytes: subject.start - start..subject.end - start,
        };
        let old = replaced.map(Record::usage).unwrap_or_default();
        let (bytes, place) = (start..buffer.len(), found.place);
        let cost = Cost {
            rows: place.is_some().into(),
            replaced_bytes: old.bytes,
            erasures: erases.into(),
            ..Cost::of_record(subject.len(), kind == Kind::Open)
        };
        let priority = if erases || kind == Kind::Removed { Priority::High } else { Priority::Low };
        let demand = Demand { ring_bytes: bytes.len() as u64, cost, priority };
        Self { bytes, change, demand, place, old, new, replaces_expired_doubt: false }
    }

    fn entry<'a>(&'a self, buffer: &'a [u8], rows: &'a [RowWrite]) -> EncodedEntry<'a> {
        let bytes = &buffer[self.bytes.clone()];
        EncodedEntry { bytes, change: Some(&self.change), rows, demand: &self.demand }
    }
}

impl Keyspace {
    /// Applies the swap if its condition holds, together with `rows`. The swap is in the store's
    /// time, and the answer in the calendar's.
    pub(crate) fn swap(
        &self,
        swap: &mut Swap,
        rows: Option<&RowWrites>,
        thread: Thread,
    ) -> Result<Pending<Swapped>, Blocked> {
        let hash = self.hash_of(swap);
        let ((mut shard, found), now) =
            (self.find(hash, swap.write.id(), thread)?, self.clock.now());
        if !is_met(swap, &found, now) {
            return Ok(self.refused(found, now));
        }
        let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
        buffer.clear();
        let prepared = self.prepare(swap, (hash, &found), rows, now, &mut buffer)?;
        self.save_clock_step(now)?;
        let rows = rows.map_or(&[][..], |rows| &rows.writes);
        let append = || self.append(&mut self.journal.lock(), swap, &prepared, &buffer, rows);
        let appended = self.tables.publish(rows, append)?;
        let watchers = self.install(&mut shard, &swap.write, &prepared, appended);
        drop(shard);
        if buffer.capacity() <= KEPT_BUFFER_BYTES_MAX {
            let _ = BUFFER.try_with(|kept| kept.set(buffer));
        }
        self.announce(&swap.write, &prepared, watchers?);
        Ok(Pending::written(Swapped::Applied(self.clock.calendar_time(now)), appended))
    }

    /// The same for as many of `swaps` as fit in one run, under one hold of the journal's lock. It
    /// returns an item for each of those. `None` is for one that must go through [`swap`](Self::swap),
    /// because it needs the archive or more room, must follow another call on its key, or has failed.
    pub(crate) fn swap_run(&self, swaps: &mut [Swap]) -> Vec<Option<Pending<Swapped>>> {
        let mut run_bytes = 0;
        let fits = |swap: &&Swap| {
            let has_room = run_bytes < RUN_BYTES_MAX;
            let bytes = swap.write.record().map_or(0, |record| record.usage().bytes);
            run_bytes += if has_room { RECORD_OVERHEAD_BYTES + bytes } else { 0 };
            has_room
        };
        let count = swaps.iter().take_while(fits).count();
        let hashes: Vec<_> = swaps[..count].iter().map(|swap| self.hash_of(swap)).collect();
        let mut answers: Vec<_> = hashes.iter().map(|_| None).collect();
        let mut buffer = Vec::with_capacity(run_bytes as usize);
        let mut writes = Vec::with_capacity(hashes.len());

        let (mut shards, now) = (self.shards.lock_many(&hashes), self.clock.now());
        if self.journal.check().is_err() || self.save_clock_step(now).is_err() {
            return answers;
        }
        // These reads do not depend on each other, so the processor fetches their memory together.
        hashes.iter().for_each(|&hash| shards.of(hash).touch(hash));
        for (index, (swap, &hash)) in swaps.iter_mut().zip(&hashes).enumerate() {
            let shard = shards.of(hash);
            if shard.queued.worker_of(hash).is_some() {
                continue;
            }
            // Until the run is over, this keeps a second swap of the key out of it.
            shard.queued.0.push((hash, Worker::for_lookups(0)));
            let Ok(Some(found)) = shard.find_in_memory(hash, swap.write.id(), &self.journal) else {
                continue;
            };
            if !is_met(swap, &found, now) {
                answers[index] = Some(self.refused(found, now));
            } else if let Ok(it) = self.prepare(swap, (hash, &found), None, now, &mut buffer) {
                writes.push((index, it, None));
            }
        }
        let mut journal = self.journal.lock();
        for (index, prepared, appended) in &mut writes {
            *appended = self.append(&mut journal, &swaps[*index], prepared, &buffer, &[]).ok();
        }
        drop(journal);
        let mut to_announce = Vec::new();
        for (index, prepared, appended) in &writes {
            let (Some(appended), write) = (*appended, &swaps[*index].write) else { continue };
            // An error has stopped the store. The entry is in the journal, so its ticket still decides.
            let shard = shards.of(prepared.change.hash);
            let watchers = self.install(shard, write, prepared, appended).unwrap_or_default();
            if watchers.is_some() || prepared.replaces_expired_doubt {
                to_announce.push((write, prepared, watchers));
            }
            let applied = Swapped::Applied(self.clock.calendar_time(now));
            answers[*index] = Some(Pending::written(applied, appended));
        }
        drop(shards);
        to_announce
            .into_iter()
            .for_each(|(write, it, watchers)| self.announce(write, it, watchers));
        answers
    }

    /// Writes to a tenant's tables, and to no key.
    pub(crate) fn write_rows(&self, tenant: &[u8], rows: &RowWrites) -> Result<Appended, Blocked> {
        let at = self.clock.now();
        let bytes = &NewEntry { at, write: None, rows: &rows.writes }.encode();
        let adds = rows.new.bytes > rows.old.bytes;
        if adds {
            self.reserve.admit()?;
        }
        let priority = if adds { Priority::Low } else { Priority::High };
        let demand = &Demand { ring_bytes: bytes.len() as u64, cost: rows.cost(), priority };
        self.save_clock_step(at)?;
        self.tables.publish(&rows.writes, || {
            let mut journal = self.journal.lock();
            let entry = EncodedEntry { bytes, change: None, rows: &rows.writes, demand };
            let appended = journal.push(&entry, false)?.ok_or_else(|| needs_room(demand))?;
            journal.usage().replace(tenant, rows.old, rows.new);
            Ok(appended)
        })
    }

    /// Applies a write that recovery found or made. It goes to the next checkpoint, and not to the ring.
    pub(crate) fn restore(&self, write: Option<&Write>, rows: &[RowWrite]) -> Result<()> {
        let cost = cost_of(rows);
        let Some(write) = write else {
            let demand = &Demand { ring_bytes: 0, cost, priority: Priority::Always };
            self.journal.lock().restore(&EncodedEntry { bytes: &[], change: None, rows, demand });
            return Ok(());
        };
        let (hash, mut buffer) = (self.hash(write.id()), Vec::new());
        let (mut shard, found) =
            self.find(hash, write.id(), Thread::Recovery).map_err(Blocked::into_error)?;
        let entry = NewEntry { at: Timestamp::default(), write: Some(write), rows: &[] };
        let mut prepared = Prepared::new((hash, &found), (write, false), entry, &mut buffer);
        prepared.demand.cost = prepared.demand.cost + cost;
        let mut journal = self.journal.lock();
        journal.usage().replace(write.id().tenant_prefix(), prepared.old, prepared.new);
        let appended = journal.restore(&prepared.entry(&buffer, rows));
        drop(journal);
        self.install(&mut shard, write, &prepared, appended).map(drop)
    }

    /// Makes a claim in the catalog its key's newest write, without writing it again. Recovery must
    /// do so before it restores anything.
    pub(crate) fn adopt(&self, claim: Record) -> Result<ChangeNumber> {
        let (hash, mut journal) = (self.hash(&claim.id), self.journal.lock());
        journal.usage().replace(claim.id.tenant_prefix(), Usage::default(), claim.usage());
        let appended = journal.adopt()?;
        drop(journal);
        let write = Write::Restore(claim);
        self.shards.lock(hash).install((hash, Source::Nowhere, None), &write, appended)?;
        Ok(appended.number)
    }

    #[inline]
    fn hash_of(&self, swap: &Swap) -> KeyHash {
        let hash =
            swap.hash.map_or_else(|| self.hash(swap.write.id()), |it| self.hasher.shorten(it));
        debug_assert_eq!(hash, self.hash(swap.write.id()), "the swap has another store's hash");
        hash
    }

    fn refused(&self, found: Found, now: Timestamp) -> Pending<Swapped> {
        let Pending { answer, ticket, .. } = self.seen(found, now);
        Pending::read(Swapped::Refused(answer), ticket)
    }

    /// Stamps the record with the time, and encodes the entry at the end of `buffer`.
    #[inline(always)]
    fn prepare(
        &self,
        swap: &mut Swap,
        (hash, found): (KeyHash, &Found),
        rows: Option<&RowWrites>,
        now: Timestamp,
        buffer: &mut Vec<u8>,
    ) -> Result<Prepared> {
        if self.encrypts.load(Relaxed) && swap.starts_clear_text() {
            return Err(EncryptionMark::refusal());
        }
        if swap.admits() {
            self.reserve.admit()?;
            if !swap.has_waited_for_room {
                self.queued_bytes.admit_new_key()?;
            }
        }
        if let Write::Put(record) = &mut swap.write {
            record.written_at = now;
        }
        let (write, row_writes) = (&swap.write, rows.map_or(&[][..], |rows| &rows.writes));
        let entry = NewEntry { at: now, write: Some(write), rows: row_writes };
        let is_by_owner = matches!(swap.expect, Expect::Held(_));
        let mut prepared = Prepared::new((hash, found), (write, is_by_owner), entry, buffer);
        if let Some(rows) = rows {
            prepared.old += rows.old;
            prepared.new += rows.new;
            prepared.demand.cost = prepared.demand.cost + rows.cost();
        }
        // A claim that is only abandoned can end without a write, and leaves the reserve to results.
        if is_by_owner && prepared.change.kind != Kind::Abandoned {
            prepared.demand.priority = Priority::High;
        }
        prepared.replaces_expired_doubt = swap.expect == Expect::Vacant
            && found.record.as_deref().is_some_and(Record::is_unsettled);
        Ok(prepared)
    }

    /// The quotas are checked and counted under one lock, so that racing claims cannot pass them.
    #[inline(always)]
    fn append(
        &self,
        journal: &mut Appending<'_>,
        swap: &Swap,
        prepared: &Prepared,
        buffer: &[u8],
        rows: &[RowWrite],
    ) -> Result<Appended, Blocked> {
        let id = swap.write.id();
        let cap = swap.cap.as_deref().unwrap_or(&self.cap);
        if !(swap.quota.is_unlimited() && cap.is_unlimited()) && swap.admits() {
            let (quota, cap) = (swap.binding(swap.quota), swap.binding(*cap));
            journal.usage().admit(id, quota, cap, prepared.old)?;
        }
        let appended = journal.push(&prepared.entry(buffer, rows), swap.may_be_unsynced)?;
        let appended = appended.ok_or_else(|| needs_room(&prepared.demand))?;
        journal.usage().replace(id.tenant_prefix(), prepared.old, prepared.new);
        Ok(appended)
    }

    #[inline(always)]
    fn install(
        &self,
        shard: &mut Shard,
        write: &Write,
        Prepared { change, place, .. }: &Prepared,
        appended: Appended,
    ) -> Result<Option<Event>> {
        let installed = shard.install((change.hash, change.replaces, *place), write, appended);
        installed.map_err(|error| self.journal.stop(error))
    }

    /// Runs callers' code, so no lock may be held.
    #[inline(always)]
    fn announce(&self, write: &Write, prepared: &Prepared, watchers: Option<Event>) {
        if let Some(watchers) = watchers {
            watchers.notify(usize::MAX);
        }
        if prepared.replaces_expired_doubt {
            self.note_doubt_expired(Some(write.id()));
        }
    }
}

#[inline(always)]
fn is_met(swap: &Swap, found: &Found, now: Timestamp) -> bool {
    // A restore may also end a claim that stayed open until past its expiry.
    let restores = matches!((&swap.write, swap.expect), (Write::Restore(_), Expect::Version(_)));
    let live = found.record.as_deref().filter(|record| restores || now < record.expires_at());
    swap.expect.is_met(live, now)
}
