//! Cleaning: which bytes leave the disk next, and when.
//!
//! | what | when | how |
//! |---|---|---|
//! | erased records | ten seconds after the first, all in one pass | the ring's free part is overwritten, and their files are copied |
//! | replaced records and padding | when they are half of a file | that file is copied |
//! | the catalog's free pages | when they are half of it | it is rewritten |
//!
//! Expired records are none of these. They go with their files.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use onceward_core::{Error, Result, Timestamp};

use super::{EndedClaims, State, Upkeep};
use crate::base::telemetry;
use crate::catalog::Rewrite;
use crate::format::frame::FileNumber;
use crate::format::meta::FileInfo;
use crate::fs::SECTOR_BYTES;
use crate::journal::{Cost, Priority, Zeroing};
use crate::keyspace::Keyspace;

const ERASURE_DELAY: Duration = Duration::from_secs(10);
/// After a failure, the file is left alone for this long.
const RETRY_DELAY: Duration = Duration::from_secs(60);
/// Writes all over a table free its pages as fast as a rewrite drops them. So the next rewrite waits
/// this many times as long as the last one took.
const REST_PER_REWRITE: u32 = 20;
const REST_MIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Cleaning {
    /// When an erasure was first seen that no pass covers.
    erasure_seen: Option<(Instant, Timestamp)>,
    pass: Option<ErasurePass>,
    erases_first: bool,
    /// The file that the last step copied from.
    copying: Option<FileNumber>,
    unreadable: BTreeSet<FileNumber>,
    /// With the time at which it began.
    rewrite: Option<(Rewrite, Instant)>,
    /// How many times the size of its rows the catalog had after its last rewrite.
    catalog_overhead: f64,
    /// Until then no rewrite begins, and no unreadable file is tried again.
    rests_until: Option<Instant>,
}

/// Returns about how many bytes it wrote, or `None` if it has nothing to do.
type Step<'a> = &'a dyn Fn(&mut State) -> Result<Option<u64>>;

struct ErasurePass {
    /// It covers so many of the erasures since the opening.
    erasures: u64,
    zeroing: Option<Zeroing>,
    /// The files that must go.
    files: Vec<FileNumber>,
}

/// What a step does beside erasing.
#[derive(Clone, Copy)]
enum Space {
    Leave,
    /// It frees the catalog's, and that of the files with lower numbers.
    FreeBefore(FileNumber),
}

impl Upkeep {
    fn erasures(&self) -> u64 {
        self.keyspace.journal.erasures() + self.erasures_at_opening
    }

    /// How many erased records may still have bytes in the journal or the archive.
    pub(crate) fn pending_erasures(&self) -> u64 {
        let done = self.erasures_done.load(SeqCst);
        self.erasures() - done
    }

    /// A step copies about this much, so that it never keeps a checkpoint waiting for long.
    pub(super) fn step_bytes(&self) -> u64 {
        self.config.file_bytes_max.div_ceil(128).max(2 * SECTOR_BYTES)
    }

    /// A backup stays as it is, so that a later one can be added to it.
    fn may_clean(&self, state: &State) -> bool {
        self.config.cleans && !state.meta.flags.is_backup
    }

    /// Does one step of what is due. Returns about how many bytes that wrote, or `None` if nothing is.
    pub(crate) fn clean_step(&self) -> Result<Option<u64>> {
        self.take_turn(|state| {
            let (now, cleaning) = (self.keyspace.clock.now(), &mut state.cleaning);
            let covered = cleaning.pass.as_ref().map(|pass| pass.erasures);
            if self.erasures() > covered.unwrap_or(self.erasures_done.load(SeqCst)) {
                cleaning.erasure_seen.get_or_insert((Instant::now(), now));
            }
            let is_due = cleaning.erasure_seen.is_some_and(|(real_time, store_time)| {
                real_time.elapsed().max(now.since(store_time).into()) >= ERASURE_DELAY
            });
            if cleaning.rests_until.take_if(|until| Instant::now() >= *until).is_some() {
                cleaning.unreadable.clear();
            }
            let erase = |state: &mut State| match self.erase_step(state)? {
                // A pass that is held up, as by a backup, must not hold up later erasures.
                None if is_due => self.begin_pass(state).and_then(|()| self.erase_step(state)),
                written => Ok(written),
            };
            let everywhere = Space::FreeBefore(FileNumber(u64::MAX));
            let space = if self.config.background_sweep { everywhere } else { Space::Leave };
            let free_space = |state: &mut State| self.free_space_step(state, space);
            // They take turns, so that steady erasures do not keep dead space on the disk.
            state.cleaning.erases_first ^= true;
            let (first, second): (Step<'_>, Step<'_>) = match state.cleaning.erases_first {
                true => (&erase, &free_space),
                false => (&free_space, &erase),
            };
            first(state)?.map_or_else(|| second(state), |bytes| Ok(Some(bytes)))
        })
    }

    /// Does all that waits now, without delay or pause.
    pub(super) fn clean_all(&self) -> Result<()> {
        self.take_turn(|state| {
            (state.cleaning.rests_until, state.cleaning.unreadable) = Default::default();
            if self.pending_erasures() > 0 { self.begin_pass(state) } else { Ok(()) }
        })?;
        while self.take_turn(|state| self.erase_step(state))?.is_some() {}
        let space = Space::FreeBefore(self.take_turn(|state| Ok(state.appender.next_file))?);
        while self.take_turn(|state| self.free_space_step(state, space))?.is_some() {}
        Ok(())
    }

    fn begin_pass(&self, state: &mut State) -> Result<()> {
        let Keyspace { journal, archive, .. } = &*self.keyspace;
        // A backup that has taken a write stops being one at its next checkpoint.
        if state.meta.flags.is_backup && journal.erasures() > 0 {
            journal.drain().and_then(|()| self.run_checkpoint(state, EndedClaims::Skip))?;
        }
        if !self.may_clean(state) {
            return Ok(());
        }
        let (erasures, zeroing) = (self.erasures(), Some(journal.begin_zeroing()?));
        if journal.backlog().bytes > 0 {
            self.run_checkpoint(state, EndedClaims::Skip)?;
        }
        let with_erased = state.files.those(|info| info.waste.has_erased);
        let others = state.files.those(|it| it.waste.has_earlier_states && !it.waste.has_erased);
        let files: Vec<_> = with_erased.chain(others).chain(archive.retired()).collect();
        files.iter().for_each(|&file| state.appender.forget(file));
        state.cleaning.erasure_seen = None;
        state.cleaning.pass = Some(ErasurePass { erasures, zeroing, files });
        Ok(())
    }

    fn erase_step(&self, state: &mut State) -> Result<Option<u64>> {
        let Keyspace { journal, archive, .. } = &*self.keyspace;
        let Some(pass) = &mut state.cleaning.pass else { return Ok(None) };
        if let Some(zeroing) = &mut pass.zeroing {
            let bytes = journal.zero_step(zeroing)?;
            pass.zeroing.take_if(|_| bytes == 0);
            return Ok(Some(bytes));
        }
        archive.delete_retired()?;
        pass.files.retain(|&file| archive.has(file));
        if !pass.files.is_empty() {
            let files = pass.files.clone();
            return self.copy_step(state, files);
        }
        self.erasures_done.store(pass.erasures, SeqCst);
        state.cleaning.pass = None;
        self.commit(state, |_| Ok(())).and(Ok(Some(0)))
    }

    fn free_space_step(&self, state: &mut State, space: Space) -> Result<Option<u64>> {
        let (Space::FreeBefore(end), true) = (space, self.may_clean(state)) else {
            return Ok(None);
        };
        // A copy adds less than a sector of padding, so each one lessens the waste.
        let waste_bytes_min = (self.config.file_bytes_max / 512).max(2 * SECTOR_BYTES);
        let is_mostly_dead = |it: &FileInfo| it.waste.bytes >= waste_bytes_min.max(it.length / 2);
        let dead = state.files.those(is_mostly_dead).filter(|&file| file < end);
        let files = state.cleaning.copying.into_iter().chain(dead).collect();
        // A rewrite has more to catch up on the longer it takes, so it goes first.
        match self.rewrite_step(state)? {
            None => self.copy_step(state, files),
            written => Ok(written),
        }
    }

    /// Holds room for a step, if the disk also has it for the `bytes_left` that the work needs
    /// before it frees any. Work that frees space at once may use the share of open claims' results.
    fn has_room(&self, step: Cost, bytes_left: u64) -> Result<bool> {
        let Keyspace { journal, reserve, .. } = &*self.keyspace;
        let priority = if bytes_left == 0 { Priority::High } else { Priority::Low };
        let needed_bytes = journal.reserve_for_further(step, priority) + bytes_left;
        let free_bytes = self.presence.directory.free_bytes();
        let is_short = free_bytes.is_some_and(|free| free + reserve.bytes() < needed_bytes);
        Ok(!is_short && self.set_aside(step, priority)?)
    }

    /// Copies from the first of `files` that can be read, and that there is room for.
    fn copy_step(&self, state: &mut State, files: Vec<FileNumber>) -> Result<Option<u64>> {
        state.cleaning.copying = None;
        for file in files {
            let info = state.files.infos.get(&file);
            let Some(info) = info.filter(|_| !state.cleaning.unreadable.contains(&file)) else {
                continue;
            };
            let read = self.plan_copy(state, file).and_then(|step| {
                let bytes_left = info.length.saturating_sub(info.waste.bytes + step.bytes);
                let has_room =
                    self.has_room(step.cost(), if step.is_last { 0 } else { bytes_left.max(1) })?;
                has_room.then(|| Ok((step.bytes, self.read_copies(step)?))).transpose()
            });
            match read {
                Ok(Some((bytes, copies))) => {
                    state.appender.forget(file);
                    state.cleaning.copying = Some(file);
                    return self.write_copies(state, &copies).and(Ok(Some(bytes)));
                }
                Ok(None) => {}
                Err(error) => {
                    state.cleaning.unreadable.insert(file);
                    self.give_up(state, &error)?;
                }
            }
        }
        Ok(None)
    }

    /// Nothing depends on cleaning, so its failure stops the store only if the catalog has failed.
    fn give_up(&self, state: &mut State, cause: &Error) -> Result<()> {
        self.catalog.check()?;
        telemetry::cleaning_failed(cause);
        state.cleaning.rests_until = Some(Instant::now() + RETRY_DELAY);
        Ok(())
    }

    fn rewrite_step(&self, state: &mut State) -> Result<Option<u64>> {
        let (cleaning, table_bytes) =
            (&mut state.cleaning, state.meta.table_bytes.iter().sum::<u64>());
        let needed_bytes = (table_bytes as f64 * cleaning.catalog_overhead.max(1.0)) as u64;
        let is_due = cleaning.rests_until.is_none()
            && self.catalog.storage().allocated()? > 2 * needed_bytes + self.config.journal_bytes;
        let (mut rewrite, began) = match cleaning.rewrite.take() {
            Some(rewrite) => rewrite,
            None if is_due && self.has_room(Cost::default(), needed_bytes)? => {
                let files = (&self.presence, self.keyspace.reserve.clone());
                match Rewrite::begin(&self.catalog, &state.meta, files, &self.config) {
                    Ok(rewrite) => (rewrite, Instant::now()),
                    Err(error) => return self.give_up(state, &error).and(Ok(None)),
                }
            }
            None => return Ok(None),
        };
        let written = rewrite.read(&self.catalog, self.step_bytes()).and_then(|step| {
            let (bytes, cost) = (step.bytes, Cost::of_rows(step.changed_rows, step.bytes));
            let bytes_left = needed_bytes.saturating_sub(rewrite.written_bytes() + bytes).max(1);
            if !self.has_room(cost, if rewrite.is_whole() { 0 } else { bytes_left })? {
                return Err(self.keyspace.reserve.refusal());
            }
            rewrite.write(step, &state.meta).and(Ok(bytes))
        });
        match &written {
            Ok(_) if !rewrite.is_whole() => state.cleaning.rewrite = Some((rewrite, began)),
            Ok(_) => {
                rewrite.finish(&self.catalog, &self.presence)?;
                let file_bytes = self.note_catalog_size(&state.meta)?;
                let base_bytes = self.config.journal_bytes;
                state.cleaning.catalog_overhead =
                    file_bytes as f64 / (table_bytes + base_bytes) as f64;
                state.cleaning.rests_until =
                    Some(Instant::now() + REST_MIN.max(began.elapsed() * REST_PER_REWRITE));
            }
            Err(error) => {
                drop(rewrite);
                Rewrite::cancel(&self.catalog, &self.presence);
                self.give_up(state, error)?;
            }
        }
        self.keyspace.reserve.refill().and(Ok(written.ok()))
    }

    /// Leaves no half-written catalog behind.
    pub(super) fn stop_cleaning(&self, state: &mut State) {
        if state.cleaning.rewrite.take().is_some() {
            Rewrite::cancel(&self.catalog, &self.presence);
        }
    }
}
