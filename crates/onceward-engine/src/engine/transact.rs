//! Transactions on the callers' tables, which may commit together with a write to a key.

use onceward_core::{
    Access, Caller, Ending, Job, RecordId, Reply, Result, Seen, Swapped, TableBackend, TenantName,
    Transaction, ready,
};

use super::Engine;
use crate::keyspace::{Blocked, Pending, Thread};
use crate::open::OpenStore;
use crate::tables::{OpenTransaction, TransactionLimits};

impl Engine {
    /// [`TableBackend::transact`], with the limits of another process.
    pub fn transact_within(
        &self,
        limits: TransactionLimits,
        tenant: &TenantName,
        access: Access,
        caller: Caller,
        body: &mut dyn FnMut(&mut dyn Transaction) -> Ending,
    ) -> Reply<Option<Swapped>> {
        let OpenStore { keyspace, upkeep, .. } = &self.state.store;
        let mut run = || {
            let mut transaction = OpenTransaction::new(&keyspace.tables, tenant, limits);
            let ending = body(&mut transaction);
            let (rows, read_ticket) = transaction.finish()?;
            Ok(match ending {
                Ending::Discard => Pending::read(None, read_ticket),
                Ending::Commit => Pending::written(
                    None,
                    upkeep.with_room(|| keyspace.write_rows(tenant.prefix(), &rows))?,
                ),
                Ending::CommitWith(mut swap) => {
                    keyspace.clock.move_from_calendar(&mut swap.write);
                    // Other transactions build on these rows, and no doubt would mark their loss.
                    swap.may_be_unsynced = false;
                    // The rows that it read need no wait of their own. An applied swap is synced after
                    // them, and after a refusal the closure's value is dropped.
                    let Pending { answer, ticket, appended } = upkeep
                        .with_room(|| keyspace.swap(&mut swap, Some(&rows), Thread::Workers))?;
                    Pending { answer: Some(answer), ticket, appended }
                }
            })
        };
        let pending = self.state.stop_on_fault(|| {
            keyspace.journal.check()?;
            if keyspace.tables.needs_checkpoint() {
                upkeep.checkpoint_all()?;
            }
            // The turn lasts until readers can see the writes, but not for the sync: transactions share that.
            if access == Access::Write { keyspace.tables.turns.take(tenant, run) } else { run() }
        });
        pending.map_or_else(|error| ready(Err(error)), |pending| self.state.answer(pending, caller))
    }
}

impl TableBackend for Engine {
    fn transact(
        &self,
        tenant: &TenantName,
        access: Access,
        caller: Caller,
        body: &mut dyn FnMut(&mut dyn Transaction) -> Ending,
    ) -> Reply<Option<Swapped>> {
        let written_bytes = self.state.store.config.transaction_bytes_max;
        let limits = TransactionLimits { written_bytes, range_bytes: usize::MAX };
        self.transact_within(limits, tenant, access, caller, body)
    }

    fn peek(&self, id: &RecordId) -> Result<Seen> {
        let read = self.state.store.keyspace.read(id, Thread::Workers);
        read.map(|pending| pending.answer).map_err(Blocked::into_error)
    }

    fn offload(&self, tenant: &TenantName, access: Access, job: Job) -> Option<Job> {
        self.state.workers.send_to_tables(tenant, access, job)
    }
}
