//! The hot path: lock the shard, compare, append to the open group, unlock.

use std::future::poll_fn;

use onceward_core::{
    Expect, Record, Result, Standing, Swap, Swapped, Ticket, Uncertain, Usage, Wait, Write,
};

use crate::engine::Core;
use crate::hot::Hot;
use crate::journal::{NewEntry, RowWrite, SubjectKind};
use crate::log::{Change, with_encoding};
use crate::lookup::Located;
use crate::shard::KeyHash;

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
        mut located: Located<'_>,
        swap: &mut Swap,
        rows: &RowWrites,
    ) -> Result<Result<Pending<Swapped>, JournalFull>> {
        let (stored, now) = (located.standing(swap.write.id()), self.now());
        // A restore may also end a claim that stayed hot until past its expiry.
        let restores =
            matches!((&swap.write, swap.expect), (Write::Restore(_), Expect::Version(_)));
        if !swap.expect.is_met(stored.filter(|stored| restores || now < stored.expires_at), now) {
            return Ok(Ok(Pending::read(located.seen(swap.write.id(), now)).map(Swapped::Refused)));
        }
        if let Write::Put(record) = &mut swap.write {
            record.written_at = now;
        }
        let (mut old, mut new) = (rows.old, rows.new);
        old += stored.map(Standing::usage).unwrap_or_default();
        new += swap.write.record().map(Record::usage).unwrap_or_default();
        let kind = swap.write.record().map_or(SubjectKind::Remove, |_| SubjectKind::Put);
        with_encoding(&swap.write, |subject| {
            let entry = NewEntry { at: now, kind: Some(kind), subject, rows: &rows.writes };
            let Some(ticket) = self.book(swap, &entry, old, new)? else {
                return Ok(Err(JournalFull(entry.bytes_bound())));
            };
            if let Some(Hot { watchers: Some(watchers), .. }) =
                located.install(&swap.write, subject, ticket)
            {
                watchers.notify(usize::MAX);
            }
            Ok(Ok(Pending { answer: Swapped::Applied(now), ticket, wrote: true }))
        })
    }

    /// Checks the quotas, appends and counts, all in one step.
    fn book(
        &self,
        swap: &Swap,
        entry: &NewEntry<'_>,
        old: Usage,
        new: Usage,
    ) -> Result<Option<Ticket>> {
        let (id, mut ledger) = (swap.write.id(), self.ledger.lock());
        if swap.admits() {
            self.check_space()?;
            ledger.admit(id, swap.binding(swap.quota), swap.binding(self.config.cap), old)?;
        }
        Ok(self.append(entry)?.inspect(|_| ledger.replace(id.tenant_prefix(), old, new)))
    }

    /// Swaps on a thread that may read the archive and wait for a checkpoint.
    pub(crate) fn swap_waiting(
        &self,
        hash: KeyHash,
        mut swap: Swap,
        rows: &RowWrites,
    ) -> Result<Pending<Swapped>> {
        loop {
            let located = self.locate(self.shards.lock(hash), hash, swap.write.id())?;
            match self.try_swap(located, &mut swap, rows)? {
                Ok(pending) => return Ok(pending),
                Err(full) => self.make_room(full)?,
            }
        }
    }

    /// Appends, and shows the entry's rows to readers in the same step.
    pub(crate) fn append(&self, entry: &NewEntry<'_>) -> Result<Option<Ticket>> {
        if entry.rows.is_empty() {
            return self.journal.append(entry);
        }
        let mut overlay = self.overlay.write();
        Ok(self.journal.append(entry)?.inspect(|&ticket| overlay.apply(entry.rows, ticket)))
    }

    /// Resolves to the answer once it may be given.
    pub(crate) fn settle<T>(
        &self,
        pending: Result<Pending<T>>,
    ) -> impl Future<Output = Result<T>> + use<T> {
        let journal = self.journal.clone();
        async move {
            let Pending { answer, ticket, wrote } = pending?;
            let mut wait = Wait::from(ticket);
            let durable = poll_fn(|context| journal.poll_durable(&mut wait, context)).await;
            durable.map(|()| answer).map_err(|error| if wrote { error.uncertain() } else { error })
        }
    }
}

impl Located<'_> {
    /// Makes the write the key's newest, unlocks, and returns the hot one before it.
    pub(crate) fn install(mut self, write: &Write, encoded: &[u8], ticket: Ticket) -> Option<Hot> {
        let (hash, standing) = (self.hash, write.record().map(Record::standing));
        let replaces = self.archived.map(|((handle, block), _)| {
            self.shard.unindex(hash, handle);
            block
        });
        self.shard.hot.put(encoded, |extent| Change { hash, ticket, extent, standing, replaces })
    }
}
