//! Freeing what has expired. Reads never depend on this: they check expiry themselves.

use std::sync::atomic::Ordering::Relaxed;

use onceward_core::{Caller, ErrorKind, Expect, Result, Swap, Timestamp, Write, rules};

use super::Upkeep;
use crate::archive::Place;
use crate::base::telemetry;
use crate::catalog::Table;
use crate::format::directory::{DirectoryEntry, Kind};
use crate::fs::SECTOR_BYTES;
use crate::journal::{Cost, Priority};
use crate::keyspace::{Keyspace, Thread};

/// One commit frees about this many records, so that it never keeps a checkpoint waiting for long.
const STEP_RECORDS: usize = 20_000;
/// The most directory rows in one commit, by how much room there is. The last needs no more than
/// any commit does.
const STEP_ROWS: [u64; 3] = [512, 64, 4];
/// The checkpoint of a log with fewer bytes of records is much padding. A sweep makes one only while
/// the archive has less waste than this.
const SMALL_BYTES: u64 = 16 * SECTOR_BYTES;

impl Upkeep {
    /// When the first archived records can be freed.
    pub(crate) fn first_expiry(&self) -> Timestamp {
        Timestamp::from_micros(self.first_expiry_micros.load(Relaxed))
    }

    /// Frees the records that have expired before their checkpoint, and counts them.
    pub(crate) fn sweep_log(&self) -> Result<u64> {
        let keyspace = &self.keyspace;
        self.take_turn(|_| {
            let expired = keyspace.journal.sweep(keyspace.clock.now())?;
            expired.iter().map(|expired| keyspace.free_recent(expired).map(u64::from)).sum()
        })
    }

    /// Frees some of the archived records that have expired, and counts them.
    pub(crate) fn sweep_step(&self) -> Result<u64> {
        self.take_turn(|state| {
            let mut rows_max = 0;
            for rows in STEP_ROWS {
                rows_max = rows as usize;
                if self.set_aside(Cost::of_rows(rows, 0), Priority::High)? {
                    break;
                }
            }
            let (keyspace, snapshot) = (&self.keyspace, self.catalog.snapshot()?);
            let (now, mut rows, mut entries, mut freed) = (keyspace.clock.now(), Vec::new(), 0, 0);
            while let Some((_, start)) = state.schedule.first().filter(|first| first.0 <= now)
                && entries < STEP_RECORDS
                && rows.len() < rows_max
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

    /// Frees everything that had expired when it was called, and does all the cleaning that is due.
    pub(crate) fn sweep_all(&self) -> Result<u64> {
        let Keyspace { journal, reserve, clock, .. } = &*self.keyspace;
        let now = clock.now();
        self.end_lapsed_claims()?;
        journal.drain().and_then(|()| journal.sync())?;
        let (mut freed, backlog) = (self.sweep_log()?, journal.backlog());
        let waste_bytes = self.take_turn(|state| Ok(state.files.waste_bytes()))?;
        let is_worth_it = backlog.record_bytes >= SMALL_BYTES || waste_bytes < SMALL_BYTES;
        if is_worth_it || backlog.is_due || reserve.admit().is_err() {
            freed += self.checkpoint()?;
        }
        while self.first_expiry() <= now {
            freed += self.sweep_step()?;
        }
        self.clean_all()?;
        self.reclaim_space().and_then(|()| self.shrink()).and(Ok(freed))
    }

    /// Rewrites claims whose lease is over as abandoned, which moves them to the archive. On a full
    /// disk they stay where they are until they have expired.
    pub(crate) fn end_lapsed_claims(&self) -> Result<()> {
        let (keyspace, now) = (&self.keyspace, self.keyspace.clock.now());
        for claim in keyspace.open_claims(|claim| !claim.is_held(now)) {
            let may_move = keyspace.reserve.admit().is_ok() || claim.expires_at() <= now;
            let Some(abandoned) = may_move.then(|| rules::lapse(&claim, now)).flatten() else {
                continue;
            };
            let mut swap = Swap::new(Expect::Version(claim.version), Write::Restore(abandoned));
            match self.with_room(|| keyspace.swap(&mut swap, None, Thread::Workers)) {
                Err(error) if error.kind() == ErrorKind::StorageFull => break,
                written => written.map(|_| keyspace.journal.submit(Caller::Async))?,
            }
        }
        keyspace.journal.check()
    }
}
