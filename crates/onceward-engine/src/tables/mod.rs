//! The callers' own tables. Their writes travel in the same journal entry as the result, so the
//! journal stays the only commit point.

mod key;
mod overlay;
mod transaction;

use std::ops::{Bound, ControlFlow};

use onceward_core::{
    Access, Caller, Ending, Job, Reply, Result, Swapped, TableBackend, TenantName, Transaction,
    Usage, ready,
};
pub(crate) use overlay::Overlay;
use transaction::Open;

use crate::archive::Meta;
use crate::engine::{Core, Engine};
use crate::fault::damaged;
use crate::journal::NewEntry;
use crate::swap::{JournalFull, Pending, RowWrites};
use crate::workers::Lane;

impl TableBackend for Engine {
    fn transact(
        &self,
        tenant: &TenantName,
        access: Access,
        caller: Caller,
        body: &mut dyn FnMut(&mut dyn Transaction) -> Ending,
    ) -> Reply<Option<Swapped>> {
        let core = &*self.0;
        if let Err(error) = core.journal.check() {
            return ready(Err(error));
        }
        let turn =
            &core.table_turns[core.shards.hash(tenant.prefix()).pick(core.table_turns.len())];
        // Held until the writes are in the overlay, but not for the sync: closures share that.
        let turn = (access == Access::Write).then(|| turn.lock());
        let mut open = Open::new(core, tenant);
        let ending = body(&mut open);
        let read_ticket = open.read_ticket();
        let pending = open.into_writes().and_then(|rows| match ending {
            Ending::Discard => Ok(Pending::read((None, read_ticket))),
            Ending::Commit => core.commit_rows(tenant, &rows),
            Ending::CommitWith(swap) => Ok(core
                .swap_waiting(core.shards.hash(swap.write.id().as_bytes()), *swap, &rows)?
                .map(Some)),
        });
        drop(turn);
        self.answer(
            pending.map(|pending| Pending { ticket: pending.ticket.max(read_ticket), ..pending }),
            caller,
        )
    }

    fn offload(&self, tenant: &TenantName, access: Access, job: Job) {
        let hash = self.0.shards.hash(tenant.prefix());
        let lane = if access == Access::Write { Lane::Tables(hash) } else { Lane::Key(hash) };
        // A job that cannot start is dropped, which its caller sees as an error.
        let _ = self.0.lanes.send(lane, job);
    }
}

impl Core {
    fn commit_rows(
        &self,
        tenant: &TenantName,
        rows: &RowWrites,
    ) -> Result<Pending<Option<Swapped>>> {
        let entry = NewEntry { at: self.now(), kind: None, subject: &[], rows: &rows.writes };
        loop {
            if let Some(ticket) = self.append(&entry)? {
                self.ledger.lock().replace(tenant.prefix(), rows.old, rows.new);
                return Ok(Pending { answer: None, ticket, wrote: true });
            }
            self.make_room(JournalFull(entry.bytes_bound()))?;
        }
    }

    /// Reads every row once, to count it against its tenant and to prove that none is missing.
    pub(crate) fn load_rows(&self, meta: &Meta) -> Result<()> {
        let mut ledger = self.ledger.lock();
        let digest =
            self.archive.snapshot()?.rows((Bound::Unbounded, Bound::Unbounded), |key, value| {
                let tenant = key::tenant_prefix(key);
                ledger.replace(tenant, Usage::default(), key::usage(key, Some(value.len())));
                Ok(ControlFlow::Continue(()))
            })?;
        if digest != meta.rows_digest {
            return Err(damaged(self.archive.path(), "rows of the callers' tables are missing"));
        }
        Ok(())
    }
}
