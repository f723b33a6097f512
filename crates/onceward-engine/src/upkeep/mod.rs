//! Checkpoints, which move the journal's writes to the archive and the catalog, and the work that
//! frees space: expiry and cleaning. They take turns, and an error in a turn stops the store.

mod checkpoint;
mod clean;
mod copy;
mod files;
mod listing;
mod room;
mod schedule;
mod sweep;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use checkpoint::{Changes, Saved};
use clean::Cleaning;
pub(crate) use files::Files;
use onceward_core::{Record, Result, Timestamp};
pub(crate) use schedule::{RowNumber, Schedule};

use crate::archive::{Appender, Pinned};
use crate::base::config::Config;
use crate::base::sync::Mutex;
use crate::base::telemetry;
use crate::catalog::{Catalog, Snapshot, Table, Update};
use crate::format::frame::{FileNumber, Location};
use crate::format::meta::Meta;
use crate::fs::Presence;
use crate::journal::{CatalogSize, ChangeNumber, GroupNumber, Stage};
use crate::keyspace::Keyspace;

pub(crate) struct Upkeep {
    config: Config,
    keyspace: Arc<Keyspace>,
    catalog: Arc<Catalog>,
    pub(crate) presence: Presence,
    state: Mutex<State>,
    /// The schedule's first expiry, for readers that must not wait for a checkpoint.
    first_expiry_micros: AtomicU64,
    /// One stands for all that earlier openings have left, since their number is not stored.
    erasures_at_opening: u64,
    erasures_done: AtomicU64,
}

/// What upkeep knows of the archive.
pub(crate) struct ArchiveState {
    pub(crate) appender: Appender,
    pub(crate) schedule: Schedule,
    pub(crate) files: Files,
}

struct State {
    meta: Meta,
    appender: Appender,
    schedule: Schedule,
    files: Files,
    saved: HashMap<ChangeNumber, Saved>,
    /// Where records were copied to that a write in the log replaces. That write names the old place.
    moved: HashMap<Location, Location>,
    /// Whether the catalog lacks claims that were open at its cut. See [`EndedClaims`].
    lacks_claims: bool,
    cleaning: Cleaning,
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
pub(crate) struct View {
    pub(crate) snapshot: Snapshot,
    pub(crate) meta: Meta,
    pub(crate) files: BTreeMap<FileNumber, Pinned>,
}

impl Upkeep {
    pub(crate) fn new(
        config: Config,
        (keyspace, catalog, presence): (Arc<Keyspace>, Arc<Catalog>, Presence),
        meta: Meta,
        ArchiveState { appender, schedule, files }: ArchiveState,
    ) -> Result<Self> {
        let (saved, moved, cleaning) = Default::default();
        let state =
            State { meta, appender, schedule, files, saved, moved, lacks_claims: false, cleaning };
        let upkeep = Self {
            config,
            keyspace,
            catalog,
            presence,
            state: Mutex::new(state),
            first_expiry_micros: u64::MAX.into(),
            erasures_at_opening: meta.flags.is_erasing.into(),
            erasures_done: 0.into(),
        };
        upkeep.note_catalog_size(&meta).and(Ok(upkeep))
    }

    fn take_turn<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let (journal, mut state) = (&self.keyspace.journal, self.state.lock());
        journal.check()?;
        let done = work(&mut state).map_err(|error| journal.stop(error));
        journal.give_back();
        done
    }

    /// Checkpoints the journal's written groups, and counts the expired records that this freed.
    pub(crate) fn checkpoint(&self) -> Result<u64> {
        self.take_turn(|state| match self.keyspace.journal.backlog().bytes {
            0 => Ok(0),
            _ => self.run_checkpoint(state, EndedClaims::Skip),
        })
    }

    /// Checkpoints all that was appended before the call.
    pub(crate) fn checkpoint_all(&self) -> Result<u64> {
        self.keyspace.journal.drain().and_then(|()| self.checkpoint())
    }

    /// Sets or clears the mark by which the store refuses clear text.
    pub(crate) fn set_encrypts(&self, encrypts: bool) -> Result<()> {
        self.take_turn(|state| {
            state.meta.flags.encrypts = encrypts;
            self.commit(state, |_| Ok(())).map(|()| self.keyspace.encrypts.store(encrypts, Relaxed))
        })
    }

    /// Makes a claim in the catalog known to this opening.
    pub(crate) fn adopt(&self, claim: Record) -> Result<()> {
        let number = self.keyspace.adopt(claim)?;
        self.state.lock().saved.insert(number, Saved::Claim);
        Ok(())
    }

    /// Checkpoints what recovery has restored, which is not in the ring.
    pub(crate) fn checkpoint_restored(&self) -> Result<()> {
        self.take_turn(|state| self.run_checkpoint(state, EndedClaims::Save).map(drop))
    }

    /// Ends the recovery, which has added up the size of the callers' rows. A second commit puts
    /// every earlier copy of the journal two commits behind, where it cannot pass for one whose
    /// header was about to be written.
    pub(crate) fn finish_recovery(&self, rows_bytes: u64) -> Result<()> {
        self.take_turn(|state| {
            state.meta.table_bytes[Table::Rows as usize] = rows_bytes;
            self.commit(state, |_| Ok(()))
        })
    }

    /// Each step must be durable before the next begins: the archive's files, the catalog, and the
    /// journal's header. Only then may the ring be overwritten, and the log be let go.
    fn run_checkpoint(&self, state: &mut State, ended_claims: EndedClaims) -> Result<u64> {
        let Keyspace { journal, archive, tables, clock, .. } = &*self.keyspace;
        let ((log, end), now) = (journal.freeze(), clock.now());
        let mut changes = Changes::sort_out(&log, &mut state.saved, now)?;
        let appended = state.appender.append(archive, &changes.new_records(), now)?;
        let marked_rows = changes.mark_replaced(&self.catalog.snapshot()?, state)?;
        state.files.add_appended(&appended);
        appended.rows.iter().for_each(|row| state.schedule.add(row));
        let newest_rows: BTreeMap<_, _> =
            log.rows().iter().map(|row| (&row.key, row.value.as_deref())).collect();

        state.lacks_claims =
            ended_claims == EndedClaims::Skip && changes.skip_claims(&journal.replaced_in_frozen());
        state.meta.cut = end.position;
        state.meta.flags.is_backup &= end.group == GroupNumber::default();
        self.commit(state, |update| {
            let mut rows = appended.rows.iter().chain(&marked_rows);
            rows.try_for_each(|row| update.set_directory_row(row))?;
            changes
                .replaced_claims
                .iter()
                .try_for_each(|id| update.set(Table::Claims, id, None))?;
            changes.claims().try_for_each(|claim| {
                claim.and_then(|(id, record)| update.set(Table::Claims, id, Some(record)))
            })?;
            newest_rows.into_iter().try_for_each(|(key, value)| update.set(Table::Rows, key, value))
        })?;
        let freed = changes.hand_over(&appended, &self.keyspace, &mut state.saved)?;
        tables.forget_through(end.group.ticket(Stage::Synced));
        telemetry::checkpointed(log.changes().len());
        journal.release(log, end);
        Ok(freed)
    }

    /// Commits `changes`, and then frees the ring up to the cut and deletes the files without rows.
    fn commit(
        &self,
        state: &mut State,
        changes: impl FnOnce(&mut Update<'_>) -> Result<()>,
    ) -> Result<()> {
        let Keyspace { journal, archive, reserve, clock, .. } = &*self.keyspace;
        let State { meta, appender, schedule, files, .. } = state;
        let empty_files = schedule.take_empty_files();
        empty_files.iter().for_each(|&file| files.remove(file));
        meta.next_file = appender.next_file;
        meta.flags.is_erasing = self.pending_erasures() > 0;
        // A backup keeps the time at which it was taken, so that each opening can say what it lacks.
        if !meta.flags.is_backup {
            meta.time = clock.now();
        }
        self.catalog.commit(meta, |update| {
            changes(update)?;
            files.save(update)
        })?;
        journal.recycle(meta.commit, meta.cut)?;
        self.note_catalog_size(meta)?;
        for file in empty_files {
            appender.forget(file);
            archive.retire(file);
        }
        let first_expiry = schedule.first().map_or(Timestamp::NEVER, |(expires_at, _)| expires_at);
        self.first_expiry_micros.store(first_expiry.as_micros(), Relaxed);
        archive.delete_retired().and_then(|()| reserve.refill())
    }

    /// Tells the journal how many pages a commit could change, and returns the file's size.
    fn note_catalog_size(&self, meta: &Meta) -> Result<u64> {
        let file_bytes = self.catalog.storage().allocated()?;
        let claims_bytes = meta.table_bytes[Table::Claims as usize];
        self.keyspace.journal.set_catalog_size(CatalogSize { file_bytes, claims_bytes });
        Ok(file_bytes)
    }

    pub(crate) fn view(&self) -> Result<View> {
        self.take_turn(|state| {
            if state.lacks_claims {
                self.run_checkpoint(state, EndedClaims::Save)?;
            }
            Ok(View {
                snapshot: self.catalog.snapshot()?,
                meta: state.meta,
                files: self.keyspace.archive.pin_all(),
            })
        })
    }

    /// After the store has stopped, waits for the running turn.
    pub(crate) fn wait_until_idle(&self) {
        self.stop_cleaning(&mut self.state.lock());
    }
}
