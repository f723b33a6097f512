//! Transactions on the callers' tables, which may commit together with a write to a key.

use onceward_core::{
    Access, Caller, Ending, Job, RecordId, Reply, Result, Seen, Swapped, TableBackend, TenantName,
    Transaction, ready,
};

use super::Engine;
use crate::base::sync::Mutex;
use crate::base::workers::Worker;
use crate::keyspace::{Blocked, Pending, Thread};
use crate::open::OpenStore;
use crate::tables::OpenTransaction;

/// A tenant's writing transactions run one at a time, under the lock that its hash picks.
pub(super) type Turns = [Mutex<()>; 32];

impl TableBackend for Engine {
    fn transact(
        &self,
        tenant: &TenantName,
        access: Access,
        caller: Caller,
        body: &mut dyn FnMut(&mut dyn Transaction) -> Ending,
    ) -> Reply<Option<Swapped>> {
        let OpenStore { keyspace, upkeep, .. } = &self.state.store;
        let turn = &self.transactions
            [keyspace.hasher.hash(tenant.prefix()).bucket() % self.transactions.len()];
        let pending = self.state.stop_on_fault(|| {
            keyspace.journal.check()?;
            // It is held until readers can see the writes, but not for the sync: transactions share that.
            let _turn = (access == Access::Write).then(|| turn.lock());
            let mut transaction = OpenTransaction::new(&keyspace.tables, tenant);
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
        });
        pending.map_or_else(|error| ready(Err(error)), |pending| self.state.answer(pending, caller))
    }

    fn peek(&self, id: &RecordId) -> Result<Seen> {
        let read = self.state.store.keyspace.read(id, Thread::Workers);
        read.map(|pending| pending.answer).map_err(Blocked::into_error)
    }

    fn offload(&self, tenant: &TenantName, access: Access, job: Job) {
        let hash = self.state.store.keyspace.hasher.hash(tenant.prefix()).bucket();
        let worker = if access == Access::Write {
            Worker::TableWrites(hash)
        } else {
            Worker::TableReads(hash)
        };
        // A job that cannot start is dropped, which its caller sees as an error.
        let _ = self.state.workers.send(worker, job);
    }
}
