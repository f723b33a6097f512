//! The backend's one write call: which swaps go together, and which wait for a worker.

use onceward_core::{Caller, ErrorKind, Expect, Record, Result, Submitted, Swap, Swapped, ready};

use super::Engine;
use crate::base::workers::Worker;
use crate::keyspace::{Blocked, CallKind, Pending, QueuedCall, Thread};
use crate::open::OpenStore;

impl Engine {
    #[inline(always)]
    pub(super) fn write_all(
        &self,
        mut swaps: &mut [Swap],
        caller: Caller,
        submitted: &mut dyn FnMut(Submitted),
    ) {
        let (keyspace, mut needs_submit) = (&self.state.store.keyspace, false);
        let caller = self.state.as_caller(caller);
        swaps.iter_mut().for_each(|swap| keyspace.clock.move_from_calendar(&mut swap.write));
        if let [swap] = swaps {
            submitted(self.write_alone(swap, caller, &mut needs_submit));
        } else {
            while !swaps.is_empty() {
                let answers = keyspace.swap_run(swaps);
                let run;
                (run, swaps) = swaps.split_at_mut(answers.len());
                for (swap, answer) in run.iter_mut().zip(answers) {
                    submitted(match answer {
                        Some(pending) => decided(pending, &mut needs_submit),
                        None => self.write_alone(swap, caller, &mut needs_submit),
                    });
                }
            }
        }
        if needs_submit {
            keyspace.journal.submit(caller);
        }
        self.state.flush_for_caller();
    }

    #[inline(always)]
    fn write_alone(&self, swap: &mut Swap, caller: Caller, needs_submit: &mut bool) -> Submitted {
        let store = &self.state.store;
        let pending = match store.keyspace.swap(swap, None, Thread::Callers(caller)) {
            Ok(pending) => Ok(pending),
            Err(Blocked::Failed(error)) => Err(error),
            Err(Blocked::NeedsRoom(_)) if caller == Caller::Blocking => {
                self.state.stop_on_fault(|| swap_waiting(store, swap))
            }
            Err(Blocked::NeedsRoom(_)) => return self.write_on_worker(swap, Worker::for_writes),
            Err(Blocked::NeedsWorker) => return self.write_on_worker(swap, Worker::for_lookups),
        };
        pending.map_or_else(|error| ready(Err(error)).into(), |it| decided(it, needs_submit))
    }

    fn write_on_worker(&self, swap: &Swap, worker: fn(usize) -> Worker) -> Submitted {
        let (record, hash) = (swap.write.record(), self.state.store.keyspace.hash(swap.write.id()));
        let kind = match swap.expect {
            _ if swap.has_waited_for_room => CallKind::Batch,
            Expect::Held(_) if !record.is_some_and(Record::is_open) => CallKind::Ending,
            _ => CallKind::Single,
        };
        let bytes = record.map_or(0, |record| record.usage().bytes);
        let call = QueuedCall::new(hash, worker(hash.bucket()), kind, bytes);
        // A call that the queue has taken is not refused for the queue's length.
        let mut swap = Swap { has_waited_for_room: true, ..swap.clone() };
        self.queue_call(call, move |store| swap_waiting(store, &mut swap)).into()
    }
}

#[inline]
fn decided(pending: Pending<Swapped>, needs_submit: &mut bool) -> Submitted {
    *needs_submit |= pending.appended.is_some_and(|appended| appended.needs_submit);
    Submitted::decided(pending.answer, pending.ticket)
}

/// It may read the archive, and wait for a checkpoint to make room in the ring.
fn swap_waiting(store: &OpenStore, swap: &mut Swap) -> Result<Pending<Swapped>> {
    let swapped = store.upkeep.with_room(|| store.keyspace.swap(swap, None, Thread::Workers));
    // An owner that leaves does not try again, so its key must not stay in progress.
    let leaves = swap.write.record().is_none_or(|it| !it.is_open() && it.result().is_none());
    if let (Err(error), Expect::Held(owner)) = (&swapped, swap.expect)
        && error.kind() == ErrorKind::StorageFull
        && leaves
    {
        store.keyspace.end_lease(swap.write.id(), owner.token);
    }
    swapped
}
