//! The hot path: lock the shard, compare, append to the open group, unlock.

use std::sync::Arc;

use onceward_core::{Expect, Record, Result, Swap, Swapped, Uncertain, Usage, Write};

use crate::change::{Change, Entry, RowWrite, Subject};
use crate::engine::Core;
use crate::journal::Ticket;
use crate::lookup::{Located, live};
use crate::shard::{Hot, KeyHash};

/// An answer that must not be given before its ticket is durable.
pub(crate) struct Pending<T> {
    pub(crate) answer: T,
    pub(crate) ticket: Ticket,
    /// Whether the ticket is the caller's own write.
    pub(crate) wrote: bool,
}

impl<T> Pending<T> {
    pub(crate) fn read((answer, ticket): (T, Ticket)) -> Self {
        Self { answer, ticket, wrote: false }
    }

    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Pending<U> {
        Pending { answer: convert(self.answer), ticket: self.ticket, wrote: self.wrote }
    }
}

/// The ring has no room for this many bytes.
pub(crate) struct JournalFull(pub(crate) u64);

/// Writes to a tenant's tables, with the bytes that they replace and add.
#[derive(Default)]
pub(crate) struct RowWrites {
    pub(crate) writes: Vec<RowWrite>,
    pub(crate) old: Usage,
    pub(crate) new: Usage,
}

impl Core {
    /// Applies the swap if its condition holds. It never waits for the disk.
    pub(crate) fn try_swap(
        &self,
        located: Located<'_>,
        swap: &Swap,
        rows: &RowWrites,
    ) -> Result<Result<Pending<Swapped>, JournalFull>> {
        let (id, now) = (swap.write.id(), self.now());
        let (stored, _) = located.stored(id);
        // A restore may also end a claim that stayed hot until past its expiry.
        let restores =
            matches!((&swap.write, swap.expect), (Write::Restore(_), Expect::Version(_)));
        if !swap.expect.is_met(if restores { stored } else { live(stored, now) }, now) {
            return Ok(Ok(Pending::read(located.seen(id, now)).map(Swapped::Refused)));
        }
        let (mut old, mut new) = (rows.old, rows.new);
        old += stored.map(Record::usage).unwrap_or_default();
        new += swap.write.record().map(Record::usage).unwrap_or_default();
        let subject = match &swap.write {
            Write::Put(record) => Subject::Put(Record { written_at: now, ..record.clone() }),
            Write::Restore(record) => Subject::Put(record.clone()),
            Write::Remove(id) => Subject::Remove(id.clone()),
        };
        let change =
            located.change(Entry { at: now, subject: Some(subject), rows: rows.writes.clone() });

        let mut ledger = self.ledger.lock();
        if swap.admits() {
            self.check_space()?;
            ledger.admit(id, swap.binding(swap.quota), swap.binding(self.config.cap), old)?;
        }
        let Some(ticket) = self.append(&change)? else {
            return Ok(Err(JournalFull(change.entry.bytes_bound())));
        };
        ledger.replace(id.tenant_prefix(), old, new);
        drop(ledger);

        if let Some(Hot { watchers: Some(watchers), .. }) = located.install(change, ticket) {
            watchers.notify(usize::MAX);
        }
        Ok(Ok(Pending { answer: Swapped::Applied(now), ticket, wrote: true }))
    }

    /// Swaps on a thread that may read the archive and wait for a checkpoint.
    pub(crate) fn swap_waiting(
        &self,
        hash: KeyHash,
        swap: &Swap,
        rows: &RowWrites,
    ) -> Result<Pending<Swapped>> {
        loop {
            let located = self.locate(self.shards.lock(hash), hash, swap.write.id())?;
            match self.try_swap(located, swap, rows)? {
                Ok(pending) => return Ok(pending),
                Err(full) => self.make_room(full)?,
            }
        }
    }

    /// Appends, and shows the change's rows to readers in the same step.
    pub(crate) fn append(&self, change: &Arc<Change>) -> Result<Option<Ticket>> {
        if change.entry.rows.is_empty() {
            return self.journal.append(change);
        }
        let mut overlay = self.overlay.write();
        Ok(self
            .journal
            .append(change)?
            .inspect(|&ticket| overlay.apply(&change.entry.rows, ticket)))
    }

    /// Resolves to the answer once it may be given.
    pub(crate) fn settle<T>(
        &self,
        pending: Result<Pending<T>>,
    ) -> impl Future<Output = Result<T>> + use<T> {
        let waiting = pending.map(|pending| (self.journal.durable(pending.ticket), pending));
        async move {
            let (durable, pending) = waiting?;
            durable.await.map_err(|error| if pending.wrote { error.uncertain() } else { error })?;
            Ok(pending.answer)
        }
    }
}

impl Located<'_> {
    pub(crate) fn change(&self, entry: Entry) -> Arc<Change> {
        let replaces = self.archived.as_ref().map(|((_, key), _)| *key);
        Arc::new(Change { entry, hash: self.hash, replaces })
    }

    /// Makes the change the key's newest, unlocks, and returns the hot one before it.
    pub(crate) fn install(mut self, change: Arc<Change>, ticket: Ticket) -> Option<Hot> {
        if let Some(((handle, _), _)) = self.archived {
            self.shard.unindex(self.hash, handle);
        }
        self.shard.put_hot(change, ticket)
    }
}
