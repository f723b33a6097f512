//! A guest's closure runs in the guest, while the host holds the tenant's turn for it.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward_core::{
    Access, Blob, Caller, Ending, Error, ErrorKind, Expect, Job, KeyBounds, Record, RecordId,
    Reply, Result, Row, Seen, State, Swap, Swapped, TableBackend, TenantName, Transaction,
    Uncertain, codec, ready,
};
use serde::de::DeserializeOwned;

use super::member::{Member, MemberState};
use super::turns::TURN_TIME_MAX;
use super::wire::{Call, CallId, Step, TableAction, TableRead, ToHost};
use crate::base::executor::block_on;

/// Writes travel with the next read or with the commit, unless they reach this size first.
const UNSENT_BYTES_MAX: usize = 64 << 10;

struct RemoteTransaction<'a> {
    state: &'a Arc<MemberState>,
    tenant: &'a TenantName,
    /// `None` if it only makes one read.
    turn: Option<CallId>,
    unsent: RefCell<Vec<(String, Blob, Option<Blob>)>>,
    unsent_bytes: Cell<usize>,
    /// A failed read or write fails the commit, even if the closure carries on.
    failure: OnceCell<Error>,
}

fn turn_is_over() -> Error {
    let message = format!(
        "the store changed hosts while the closure ran, or the closure took over {TURN_TIME_MAX:?}. \
         Nothing was written, so repeat the call"
    );
    Error::new(ErrorKind::Unavailable, message)
}

impl RemoteTransaction<'_> {
    fn send(&self, turn: CallId, then: TableAction) -> Reply<Option<Blob>> {
        self.unsent_bytes.set(0);
        let step = Step { turn, writes: self.unsent.take(), then };
        self.state.link.call(|id| ToHost::Step(id, step)).1
    }

    fn ask<T: DeserializeOwned + 'static>(&self, then: TableAction) -> Result<T> {
        let answer = match (self.turn, then) {
            (Some(turn), then) => block_on(self.send(turn, then))
                .and_then(|value| codec::decode(&value.ok_or_else(turn_is_over)?)),
            (None, TableAction::Read(read)) => {
                block_on(self.state.ask(Call::ReadTable(self.tenant.clone(), read)))
            }
            (None, _) => Err(Error::new(ErrorKind::Unsupported, "this transaction only reads")),
        };
        answer.map_err(|error| self.failure.get_or_init(|| error).clone())
    }

    fn end(self, ending: Ending) -> Reply<Option<Swapped>> {
        let failure = self.failure.get().cloned();
        let Some(turn) = self.turn else { return ready(failure.map_or(Ok(None), Err)) };
        if let Some(failure) = failure {
            self.unsent.take();
            drop(self.send(turn, TableAction::End(Ending::Discard)));
            return ready(Err(failure));
        }
        let (writes, swap) = match &ending {
            Ending::CommitWith(swap) => (true, Some(Swap::clone(swap))),
            other => (matches!(other, Ending::Commit), None),
        };
        let sent_at = Instant::now();
        let (ended, state) = (self.send(turn, TableAction::End(ending)), self.state.clone());
        Box::pin(async move {
            match (ended.await, swap) {
                (Ok(Some(swapped)), _) => codec::decode(&swapped),
                (Ok(None), Some(swap)) => {
                    let seen = state.ask(Call::Load(swap.write.id().clone())).await;
                    fate_of(&swap, seen.map_err(Uncertain::uncertain)?, sent_at.elapsed()).map(Some)
                }
                (Ok(None), None) if writes => Err(lost_commit()),
                (Ok(None), None) => Err(turn_is_over()),
                (Err(error), _) if writes && error.kind() == ErrorKind::Unavailable => {
                    Err(error.uncertain())
                }
                (Err(error), _) => Err(error),
            }
        })
    }
}

/// A commit whose answer was lost cannot be sent again, because other closures may have run since.
/// Its key shows what became of it, unless the record may have come and gone in the `time` since.
fn fate_of(commit: &Swap, seen: Seen, time: Duration) -> Result<Swapped> {
    let (own, found) = (commit.write.record(), seen.record.as_deref());
    let may_have_expired = own.is_none_or(|own| Duration::from(own.keep) <= time);
    match (found, commit.expect) {
        (Some(found), _) if Some(found.version) == own.map(|own| own.version) => {
            Ok(Swapped::Applied(found.written_at))
        }
        (Some(_), expect) if expect.is_met(found, seen.now) => Err(turn_is_over()),
        _ if may_have_expired => Err(lost_commit()),
        (None, Expect::Vacant) => Err(turn_is_over()),
        (None | Some(Record { state: State::Erased | State::Forgotten, .. }), _) => {
            Err(lost_commit())
        }
        (Some(_), _) => Ok(Swapped::Refused(seen)),
    }
}

fn lost_commit() -> Error {
    Error::new(ErrorKind::Unavailable, "the store changed hosts during the commit").uncertain()
}

impl Transaction for RemoteTransaction<'_> {
    fn get(&self, table: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.ask(TableAction::Read(TableRead::Get(table.into(), key.into())))
    }

    fn range(&self, table: &str, bounds: KeyBounds, limit: usize) -> Result<Vec<Row>> {
        self.ask(TableAction::Read(TableRead::Range(table.into(), bounds, limit)))
    }

    fn set(&mut self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.unsent.get_mut().push((table.into(), key.into(), value.map(Blob::from)));
        *self.unsent_bytes.get_mut() += 8 + table.len() + key.len() + value.map_or(0, <[u8]>::len);
        if self.unsent_bytes.get() < UNSENT_BYTES_MAX {
            Ok(())
        } else {
            self.ask(TableAction::Nothing)
        }
    }

    fn clear_some(&mut self) -> Result<u64> {
        self.ask(TableAction::ClearSome)
    }
}

impl TableBackend for Member {
    fn transact(
        &self,
        tenant: &TenantName,
        access: Access,
        caller: Caller,
        body: &mut dyn FnMut(&mut dyn Transaction) -> Ending,
    ) -> Reply<Option<Swapped>> {
        // Until the closure has begun, a change of host only means asking again.
        let turn = loop {
            if let Some(engine) = self.0.engine() {
                return engine.transact(tenant, access, caller, body);
            }
            if access == Access::Read {
                break None;
            }
            let (turn, began) = self.0.link.call(|id| ToHost::Begin(id, tenant.clone()));
            match block_on(began) {
                Ok(Some(_)) => break Some(turn),
                Ok(None) => {}
                Err(error) => return ready(Err(error)),
            }
        };
        let (unsent, unsent_bytes, failure) = Default::default();
        let mut transaction =
            RemoteTransaction { state: &self.0, tenant, turn, unsent, unsent_bytes, failure };
        let ending = body(&mut transaction);
        transaction.end(ending)
    }

    fn peek(&self, id: &RecordId) -> Result<Seen> {
        match self.0.engine() {
            Some(engine) => engine.peek(id),
            None => block_on(self.0.ask(Call::Load(id.clone()))),
        }
    }

    fn offload(&self, tenant: &TenantName, access: Access, job: Job) -> Option<Job> {
        if let Some(engine) = self.0.engine() {
            return engine.offload(tenant, access, job);
        }
        let threads = &self.0.table_threads[usize::from(access == Access::Write)];
        Some(Box::new(threads.send(tenant.clone(), job).ok()?))
    }
}
