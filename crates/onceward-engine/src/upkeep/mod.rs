//! Checkpoints, which move the journal's writes to the archive and the catalog, and expiry, which
//! frees records. They take turns, and an error in either stops the store.

mod checkpoint;
mod schedule;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use checkpoint::{Changes, Saved};
use onceward_core::{Caller, Expect, RecordId, Result, Swap, Timestamp, Write, rules};
pub(crate) use schedule::Schedule;

use crate::archive::{Appender, Pinned, Place};
use crate::base::sync::Mutex;
use crate::base::telemetry;
use crate::catalog::{Catalog, Snapshot, Table, Update};
use crate::format::directory::{DirectoryEntry, Kind};
use crate::format::frame::FileNumber;
use crate::format::meta::Meta;
use crate::journal::{ChangeNumber, GroupNumber, Stage};
use crate::keyspace::{Blocked, Keyspace, Thread};

/// One commit frees about this many records, so that it never keeps a checkpoint waiting for long.
const SWEEP_STEP_RECORDS: usize = 20_000;

pub(crate) struct Upkeep {
    keyspace: Arc<Keyspace>,
    catalog: Arc<Catalog>,
    state: Mutex<State>,
    /// The schedule's first expiry, for readers that must not wait for a checkpoint.
    first_expiry_micros: AtomicU64,
}

struct State {
    meta: Meta,
    appender: Appender,
    schedule: Schedule,
    saved: HashMap<ChangeNumber, Saved>,
    /// Whether the catalog lacks claims that were open at its cut. See [`EndedClaims`].
    lacks_claims: bool,
}

/// What a checkpoint does with a claim that was open at its cut, and whose next write is safely in
/// the ring by the time of the commit. Under load that is nearly every open claim.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EndedClaims {
    /// Recovery finds that next write in the ring, and needs nothing from before it.
    Skip,
    /// For a reader of the catalog alone, such as a backup.
    Save,
}

/// The store as of one commit. Its files are not deleted while this lives.
pub(crate) struct View<'a> {
    pub(crate) snapshot: Snapshot<'a>,
    pub(crate) meta: Meta,
    pub(crate) files: BTreeMap<FileNumber, Pinned>,
}

impl Upkeep {
    pub(crate) fn new(
        keyspace: Arc<Keyspace>,
        catalog: Arc<Catalog>,
        meta: Meta,
        appender: Appender,
        schedule: Schedule,
    ) -> Self {
        let state = Mutex::new(State {
            meta,
            appender,
            schedule,
            saved: HashMap::new(),
            lacks_claims: false,
        });
        Self { keyspace, catalog, state, first_expiry_micros: u64::MAX.into() }
    }

    fn take_turn<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let (journal, mut state) = (&self.keyspace.journal, self.state.lock());
        journal.check()?;
        work(&mut state).map_err(|error| journal.stop(error))
    }

    /// Checkpoints the journal's written groups, and counts the expired records that this freed.
    pub(crate) fn checkpoint(&self) -> Result<u64> {
        self.take_turn(|state| match self.keyspace.journal.backlog().bytes {
            0 => Ok(0),
            _ => self.run_checkpoint(state, &[], EndedClaims::Skip),
        })
    }

    /// Checkpoints all that was appended before the call.
    pub(crate) fn checkpoint_all(&self) -> Result<u64> {
        self.keyspace.journal.drain().and_then(|()| self.checkpoint())
    }

    /// Checkpoints what recovery has restored, which replaces the catalog's `claims`.
    pub(crate) fn checkpoint_recovered(&self, claims: &[RecordId]) -> Result<()> {
        self.take_turn(|state| {
            self.run_checkpoint(state, claims, EndedClaims::Save)?;
            // A second commit puts every earlier copy of the journal two commits behind, where it
            // cannot pass for one whose header was about to be written.
            self.commit(state, |_| Ok(()))
        })
    }

    /// Each step must be durable before the next begins: the archive's files, the catalog, and the
    /// journal's header. Only then may the ring be overwritten, and the log be let go.
    fn run_checkpoint(
        &self,
        state: &mut State,
        recovered_claims: &[RecordId],
        ended_claims: EndedClaims,
    ) -> Result<u64> {
        let Keyspace { journal, archive, tables, clock, .. } = &*self.keyspace;
        let ((log, end), now) = (journal.freeze(), clock.now());
        let mut changes = Changes::sort_out(&log, &mut state.saved, now)?;
        let appended = state.appender.append(archive, &changes.new_records(), now)?;
        let marked_rows = changes.mark_replaced(&self.catalog.snapshot()?, &state.schedule)?;
        appended.rows.iter().for_each(|row| state.schedule.add(row));
        let emptied_rows = marked_rows.iter().filter(|row| row.live().next().is_none());
        emptied_rows.for_each(|row| state.schedule.remove(row.start));
        let newest_rows: BTreeMap<_, _> =
            log.rows().iter().map(|row| (&row.key, row.value.as_deref())).collect();

        state.lacks_claims =
            ended_claims == EndedClaims::Skip && changes.skip_claims(&journal.replaced_in_frozen());
        state.meta.cut = end.position;
        state.meta.flags.is_backup &= end.group == GroupNumber::default();
        self.commit(state, |update| {
            update.add_appended(&appended)?;
            marked_rows.iter().try_for_each(|row| update.set_directory_row(row))?;
            for id in recovered_claims
                .iter()
                .map(RecordId::as_bytes)
                .chain(changes.replaced_claims.iter().copied())
            {
                update.set(Table::Claims, id, None)?;
            }
            changes.claims().try_for_each(|claim| {
                claim.and_then(|(id, record)| update.set(Table::Claims, id, Some(record)))
            })?;
            newest_rows.into_iter().try_for_each(|(key, value)| update.set(Table::Rows, key, value))
        })?;
        let freed = changes.hand_over(&appended, &self.keyspace, &mut state.saved)?;
        tables.forget_through(end.group.ticket(Stage::Synced));
        telemetry::checkpointed(log.changes().len());
        journal.release(log);
        Ok(freed)
    }

    /// Commits `changes`, and then frees the ring up to the cut and deletes the files without rows.
    fn commit(
        &self,
        state: &mut State,
        changes: impl FnOnce(&mut Update<'_>) -> Result<()>,
    ) -> Result<()> {
        let Keyspace { journal, archive, reserve, clock, .. } = &*self.keyspace;
        let State { meta, appender, schedule, .. } = state;
        let empty_files = schedule.take_empty_files();
        meta.next_file = appender.next_file;
        // A backup keeps the time at which it was taken, so that each opening can say what it lacks.
        if !meta.flags.is_backup {
            meta.time = clock.now();
        }
        self.catalog.commit(meta, |update| {
            changes(update)?;
            empty_files.iter().try_for_each(|file| update.set(Table::Files, &file.to_key(), None))
        })?;
        journal.recycle(meta.commit, meta.cut)?;
        for file in empty_files {
            appender.forget(file);
            archive.retire(file);
        }
        let first_expiry = schedule.first().map_or(Timestamp::NEVER, |(expires_at, _)| expires_at);
        self.first_expiry_micros.store(first_expiry.as_micros(), Relaxed);
        archive.delete_retired().and_then(|()| reserve.refill())
    }

    /// Runs a write on this thread, and checkpoints whenever the ring has no room for it.
    pub(crate) fn with_room<T>(&self, mut write: impl FnMut() -> Result<T, Blocked>) -> Result<T> {
        let journal = &self.keyspace.journal;
        loop {
            let bytes = match write() {
                Err(Blocked::NeedsRoom(bytes)) => bytes,
                done => return done.map_err(Blocked::into_error),
            };
            journal.drain()?;
            self.take_turn(|state| {
                if journal.has_room(bytes) {
                    Ok(0)
                } else {
                    self.run_checkpoint(state, &[], EndedClaims::Skip)
                }
            })?;
        }
    }

    /// When the first archived records can be freed.
    pub(crate) fn first_expiry(&self) -> Timestamp {
        Timestamp::from_micros(self.first_expiry_micros.load(Relaxed))
    }

    /// Frees some of the archived records that have expired, and counts them. Reads never depend
    /// on this: they check expiry themselves.
    pub(crate) fn sweep_step(&self) -> Result<u64> {
        self.take_turn(|state| {
            let (keyspace, snapshot) = (&self.keyspace, self.catalog.snapshot()?);
            let (now, mut rows, mut entries, mut freed) = (keyspace.clock.now(), Vec::new(), 0, 0);
            while let Some((_, start)) = state
                .schedule
                .first()
                .filter(|first| first.0 <= now && entries < SWEEP_STEP_RECORDS)
            {
                let row = snapshot.directory_row(start)?;
                // A newer write of the key has taken any other out of the index and the usage.
                let indexed = (row.live())
                    .filter(|entry| keyspace.shards.lock(entry.hash).unindex(entry))
                    .inspect(|entry| self.note_if_in_doubt(entry));
                for (tenant, usage) in row.usage_by_tenant(indexed) {
                    keyspace.uncount(tenant, usage);
                    freed += usage.keys;
                }
                entries += row.entries.len();
                state.schedule.remove(start);
                rows.push(start.to_key());
            }
            drop(snapshot);
            if !rows.is_empty() {
                self.commit(state, |update| {
                    rows.iter().try_for_each(|key| update.set(Table::Directory, key, None))
                })?;
                telemetry::swept(freed);
            }
            Ok(freed)
        })
    }

    fn note_if_in_doubt(&self, expired: &DirectoryEntry) {
        if expired.kind == Kind::Abandoned {
            let (archive, place) = (&self.keyspace.archive, Place::of(expired));
            let read = |file| archive.read(&file, place, Caller::Blocking).ok().flatten();
            let record = archive.pin(place.slot()).and_then(read);
            self.keyspace.note_doubt_expired(record.as_ref().map(|record| &record.id));
        }
    }

    /// Checkpoints, and frees everything that had expired when it was called.
    pub(crate) fn sweep_all(&self) -> Result<u64> {
        let now = self.keyspace.clock.now();
        self.end_lapsed_claims()?;
        let mut freed = self.checkpoint_all()?;
        while self.first_expiry() <= now {
            freed += self.sweep_step()?;
        }
        Ok(freed)
    }

    /// Rewrites claims whose lease is over as abandoned, so that they can expire.
    pub(crate) fn end_lapsed_claims(&self) -> Result<()> {
        let (keyspace, now) = (&self.keyspace, self.keyspace.clock.now());
        for claim in keyspace.open_claims(|claim| !claim.is_held(now)) {
            let Some(abandoned) = rules::lapse(&claim, now) else { continue };
            let mut swap = Swap::new(Expect::Version(claim.version), Write::Restore(abandoned));
            self.with_room(|| keyspace.swap(&mut swap, None, Thread::Workers))?;
            keyspace.journal.submit(Caller::Async);
        }
        Ok(())
    }

    /// Deletes the files that readers had pinned, and takes back the reserve if the disk has room again.
    pub(crate) fn reclaim_space(&self) -> Result<()> {
        self.take_turn(|_| {
            self.keyspace.archive.delete_retired().and_then(|()| self.keyspace.reserve.refill())
        })
    }

    pub(crate) fn view(&self) -> Result<View<'_>> {
        self.take_turn(|state| {
            if state.lacks_claims {
                self.run_checkpoint(state, &[], EndedClaims::Save)?;
            }
            Ok(View {
                snapshot: self.catalog.snapshot()?,
                meta: state.meta,
                files: self.keyspace.archive.pin_all(),
            })
        })
    }

    /// After the store has stopped, waits for the running checkpoint or sweep.
    pub(crate) fn wait_until_idle(&self) {
        drop(self.state.lock());
    }
}
