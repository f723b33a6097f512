//! The backend's one write call: which swaps go together, and which wait for a worker.

use onceward_core::{Caller, Expect, Result, Submitted, Swap, Swapped, ready};

use super::Engine;
use crate::keyspace::{Blocked, Pending, Thread};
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
            Err(Blocked::NeedsRoom(_) | Blocked::NeedsWorker) => {
                return self.write_on_worker(swap.clone());
            }
        };
        pending.map_or_else(|error| ready(Err(error)).into(), |it| decided(it, needs_submit))
    }

    fn write_on_worker(&self, mut swap: Swap) -> Submitted {
        let bytes = swap.write.record().map_or(0, |record| record.usage().bytes);
        let is_owners = matches!(swap.expect, Expect::Held(_));
        let call = (self.state.store.keyspace.hash(swap.write.id()), bytes, is_owners);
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
    store.upkeep.with_room(|| store.keyspace.swap(swap, None, Thread::Workers))
}
