//! The path of a swap: wait its turn, pass the quotas, try in a batch, and then alone.
//!
//! Most have nothing to wait for and are settled by their batch, so they cost no task or timer.

use std::sync::Arc;

use onceward_core::{
    Error, ErrorKind, Expect, Record, Reply, Result, Seen, Swap, Swapped, Timestamp, Uncertain,
    Write,
};
use tokio::sync::oneshot;

use crate::batch::Opened;
use crate::call::Call;
use crate::client::Client;
use crate::retry::{Tries, try_once};
use crate::runtime::reply_of;
use crate::server::{Prospect, Server};

/// A larger write would only delay the others in a batch.
const BATCHED_BYTES_MAX: u64 = 8 << 10;

impl<S: Server> Client<S> {
    pub(crate) fn submit(self: &Arc<Self>, swap: Swap) -> Reply<Swapped> {
        let (reply, replied) = oneshot::channel();
        let (turn, tries) = (self.order.write(&swap), Tries::starting_now(self.timeout));
        let mut call = Box::new(Call { swap, turn, tries, place: None, reply });
        if self.admit_at_once(&mut call) {
            self.send(call);
        } else {
            self.runtime.detach(self.clone().admit(call));
        }
        Box::pin(reply_of(replied))
    }

    fn admit_at_once(&self, call: &mut Call) -> bool {
        if !call.turn.is_first() || self.needs_usage_count(&call.swap) {
            return false;
        }
        if let Some(places) = self.claim_places.as_ref().filter(|_| call.swap.admits()) {
            let Ok(place) = places.clone().try_acquire_owned() else { return false };
            call.place = Some(place);
        }
        self.reserve(&call.swap).is_ok()
    }

    async fn admit(self: Arc<Self>, mut call: Box<Call>) {
        call.turn.wait().await;
        if self.needs_usage_count(&call.swap) {
            self.freshen_for_quota().await;
        }
        if let Err(behind) = self.take_place(&mut call).await {
            return call.answer(Err(behind));
        }
        let Err(at_quota) = self.reserve(&call.swap) else { return self.send(call) };
        // Replays go on.
        let Call { swap, tries, .. } = &mut *call;
        let seen = tries.run(&self.server, || self.server.load(swap.write.id())).await;
        let swapped = seen.and_then(|seen| {
            let is_new_work = swap.expect.is_met(seen.record.as_deref(), seen.now);
            if is_new_work { Err(at_quota) } else { Ok(Swapped::Refused(seen)) }
        });
        call.answer(swapped);
    }

    /// Waits for half the time-out at most, so that a claim that goes on has a whole try left.
    async fn take_place(&self, call: &mut Call) -> Result<()> {
        let wanted = call.swap.admits() && call.place.is_none();
        let Some(places) = self.claim_places.clone().filter(|_| wanted) else { return Ok(()) };
        let place = tokio::time::timeout(self.timeout.for_one_try(), places.acquire_owned()).await;
        let behind = |_| {
            let message = format!("{} is down or too far behind to take a claim", S::NAME);
            Error::new(ErrorKind::Unavailable, message)
        };
        call.place = place.map_err(behind)?.ok();
        Ok(())
    }

    fn send(self: &Arc<Self>, call: Box<Call>) {
        let bytes = call.swap.write.record().map_or(0, |record| record.usage().bytes);
        match (bytes <= BATCHED_BYTES_MAX).then(|| self.server.lane(&call.swap)).flatten() {
            None => self.send_alone(call, Prospect::Open),
            Some(lane) => {
                if let Some(opened) = self.batcher.join(lane, call) {
                    self.runtime.detach(self.clone().lead(opened));
                }
            }
        }
    }

    async fn lead(self: Arc<Self>, opened: Opened<Box<Call>>) {
        let (mut calls, place) = opened.close().await;
        // One that is short of time must neither overrun nor cut the others' try short.
        for late in calls.extract_if(.., |call| !call.tries.has_a_whole_try()) {
            self.send_alone(late, Prospect::Open);
        }
        if calls.is_empty() {
            return;
        }
        let swaps: Vec<_> = calls.iter().map(|call| &call.swap).collect();
        // Boxed here, so that the task, which the caller's thread allocates, is small.
        let tried =
            try_once(&self.server, self.timeout, Box::pin(self.server.swap_many(&swaps))).await;
        drop(place);
        match tried {
            Ok(settled) => {
                for (call, swapped) in calls.into_iter().zip(settled) {
                    match swapped {
                        Some(swapped) => self.finish(call, Ok(swapped)),
                        None => self.send_alone(call, Prospect::Doubtful),
                    }
                }
            }
            // One write may be the cause. Each goes on alone, and finds out.
            Err(fault) => {
                for mut call in calls {
                    call.tries.note(&fault);
                    self.send_alone(call, Prospect::Open);
                }
            }
        }
    }

    fn send_alone(self: &Arc<Self>, mut call: Box<Call>, prospect: Prospect) {
        let this = self.clone();
        self.runtime.detach(async move {
            let Call { swap, tries, .. } = &mut *call;
            let swapped = tries.run(&this.server, || this.server.swap(swap, prospect)).await;
            // Any other error is the server's answer to this swap, which found no copy of itself.
            tries.lost_a_reply |= this.server.resends_unasked()
                && prospect == Prospect::Doubtful
                && swapped.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
            this.finish(call, swapped);
        });
    }

    fn finish(self: &Arc<Self>, call: Box<Call>, swapped: Result<Swapped>) {
        let Call { swap, tries, .. } = &*call;
        if matches!(swapped, Ok(Swapped::Applied(_))) {
            return call.answer(swapped);
        }
        self.unreserve(swap);
        let swapped = swapped.map_err(|error| tries.of_write(error));
        match (swap.expect, &swap.write, swapped) {
            // A removal leaves no version to recognise.
            (_, Write::Remove(_), Ok(Swapped::Refused(Seen { record: None, now })))
                if tries.lost_a_reply =>
            {
                call.answer(Ok(Swapped::Applied(now)));
            }
            (Expect::Held(version), Write::Remove(id), Err(error)) => {
                self.unused_claims.add(version.token, id);
                call.answer(Err(error.uncertain()));
            }
            (Expect::Vacant, Write::Put(claim), Err(error)) if error.may_have_committed() => {
                self.unused_claims.add(claim.version.token, &claim.id);
                call.answer(Err(error));
            }
            (Expect::Vacant, Write::Put(claim), Ok(Swapped::Refused(seen))) => {
                let is_own_lapsed_copy =
                    |found: &Record| found.version == claim.version && !found.is_held(seen.now);
                if seen.record.as_deref().is_some_and(is_own_lapsed_copy) {
                    self.unused_claims.add(claim.version.token, &claim.id);
                }
                match seen.record.clone().filter(|found| self.unused_claims.contains(found)) {
                    Some(unused) => self.clear_the_way(call, unused, seen.now),
                    None => call.answer(Ok(Swapped::Refused(seen))),
                }
            }
            (_, _, swapped) => call.answer(swapped),
        }
    }

    /// Takes back the unused claim that a new one met. Its caller then finds no record, and claims
    /// the key again.
    fn clear_the_way(self: &Arc<Self>, mut call: Box<Call>, unused: Arc<Record>, now: Timestamp) {
        let this = self.clone();
        self.runtime.detach(async move {
            let take_back = || this.unused_claims.take_back(&this.server, &unused);
            let taken_back = call.tries.run(&this.server, take_back).await;
            call.answer(taken_back.map(|()| Swapped::Refused(Seen { record: None, now })));
        });
    }
}
