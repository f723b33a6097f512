//! The driver for claims that share a sync or a round trip.

use std::ops::Range;
use std::sync::Arc;

use futures_lite::future::yield_now;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use onceward_core::rules::{Action, Takeover};
use onceward_core::{Caller, Error, ErrorKind, IdHash, RecordId, Result, Seen, Swapped};

use crate::base::executor::is_yield_due;
use crate::claim::endings::end_all;
use crate::claim::guard::Claim;
use crate::claim::outcome::Answer;
use crate::claim::pending::{PendingClaim, Todo};
use crate::claim::request::{ClaimOp, Options};
use crate::state::sent::Sent;
use crate::state::store::StoreState;
use crate::state::waiters::Waiter;

/// A shared backend must renew all of a batch's leases for as long as its handler runs.
const ITEMS_MAX: usize = 20_000;

/// Collects a batch, and stops reading one that is too large.
pub(crate) fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let items: Vec<T> = items.into_iter().take(ITEMS_MAX + 1).collect();
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("a batch may have {ITEMS_MAX} items"));
    if items.len() <= ITEMS_MAX { Ok(items) } else { Err(too_large()) }
}

#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) options: Options,
    pub(crate) takeover: Takeover,
    pub(crate) caller: Caller,
}

/// An item whose key an earlier one has too, as places in the batch.
pub(crate) struct Repeat {
    pub(crate) index: usize,
    pub(crate) first: usize,
}

/// A batch's claims. If it is dropped, no work was done under them, so they are released.
struct Items<'a> {
    store: &'a StoreState,
    caller: Caller,
    /// `None` for an item that was refused before it was sent.
    pending: Vec<Option<PendingClaim>>,
    answers: Vec<Option<Result<Answer>>>,
}

/// An item whose key has another owner.
struct Held {
    /// Its place in the order in which the batch takes its keys.
    place: usize,
    record: Arc<onceward_core::Record>,
}

impl Batch {
    pub(crate) async fn claim(
        self,
        store: &Arc<StoreState>,
        claims: impl ExactSizeIterator<Item = Result<ClaimOp>>,
    ) -> (Vec<Result<Answer>>, Vec<Repeat>) {
        let mut items = self.items(store, claims);
        let (mut order, repeats) = items.firsts_and_repeats();
        let mut waiter = Waiter::unless_zero(store, self.options.wait);
        if waiter.is_some() {
            order.sort_unstable_by_key(|&index| items.id(index));
        }
        items.decide(&order, waiter.as_deref_mut()).await;
        // Only now, so that the first of equal keys wins whatever order a server takes them in.
        let later: Vec<_> = repeats.iter().filter_map(|it| items.answer_from_first(it)).collect();
        items.decide(&later, None).await;
        drop(waiter);
        if is_yield_due(self.caller, items.answers.len()) {
            yield_now().await;
        }
        (items.into_answers(), repeats)
    }

    fn items<'a>(
        self,
        store: &'a StoreState,
        claims: impl ExactSizeIterator<Item = Result<ClaimOp>>,
    ) -> Items<'a> {
        // A claim that is made at once must outlast the waiting for others.
        let Options { lease, wait, .. } = self.options;
        let lease = lease.map(|it| if it.is_zero() { it } else { it.saturating_add(wait) });
        let (mut pending, mut answers) =
            (Vec::with_capacity(claims.len()), Vec::with_capacity(claims.len()));
        for claim in claims {
            let options = Options { lease, ..self.options };
            match claim.and_then(|claim| claim.into_pending_with(options, self.takeover)) {
                Ok(claim) => (pending.push(Some(claim)), answers.push(None)),
                Err(error) => (pending.push(None), answers.push(Some(Err(error)))),
            };
        }
        Items { store, caller: self.caller, pending, answers }
    }
}

impl Items<'_> {
    fn id(&self, index: usize) -> Option<&RecordId> {
        self.pending[index].as_ref().map(|pending| &pending.machine.request.id)
    }

    /// The first item of each key, and the others.
    fn firsts_and_repeats(&self) -> (Vec<usize>, Vec<Repeat>) {
        let mut first_of = HashTable::with_capacity(self.pending.len());
        let (mut firsts, mut repeats) = (Vec::with_capacity(self.pending.len()), Vec::new());
        for (index, pending) in self.pending.iter().enumerate() {
            let Some(PendingClaim { hash: IdHash(hash), .. }) = *pending else { continue };
            let is_same = |&(_, first): &(u64, usize)| self.id(first) == self.id(index);
            match first_of.entry(hash, is_same, |&(hash, _)| hash) {
                Entry::Occupied(first) => repeats.push(Repeat { index, first: first.get().1 }),
                Entry::Vacant(slot) => firsts.push(slot.insert((hash, index)).get().1),
            }
        }
        (firsts, repeats)
    }

    /// Answers the items in `order`.
    ///
    /// While it waits for a key it holds none that comes later, as with locks that are taken in one
    /// order. After a wait it asks for one key, and then for twice as many each time, so that little is claimed in vain.
    async fn decide(&mut self, order: &[usize], mut waiter: Option<&mut Waiter>) {
        let (mut start, mut width) = (0, ITEMS_MAX);
        while start < order.len() {
            let end = order.len().min(start + width);
            let held = self.decide_until_held(order, start..end, waiter.as_deref()).await;
            if let (Some(waiter), Some(answer)) = (&mut waiter, &self.answers[order[start]]) {
                waiter.leave_key(answer.as_ref().is_ok_and(Answer::is_replay));
            }
            (start, width) = (end, ITEMS_MAX.min(2 * width));
            if let (Some(Held { place, record }), Some(waiter)) = (held, &mut waiter) {
                self.release(&order[place..end]).await;
                waiter.wait(&record).await;
                (start, width) = (place, 1);
            }
        }
    }

    /// Answers the items at these places, up to the first that it has to wait for.
    async fn decide_until_held(
        &mut self,
        order: &[usize],
        places: Range<usize>,
        waiter: Option<&Waiter>,
    ) -> Option<Held> {
        let mut unanswered: Vec<_> =
            places.filter(|&it| self.answers[order[it]].is_none()).collect();
        let mut held = None::<Held>;
        while !unanswered.is_empty() {
            self.store.room_for_window().await;
            let has_waited = waiter.is_some_and(|waiter| waiter.has_waited);
            let mut sent = self.send(unanswered.iter().map(|&place| order[place]), has_waited);
            let (may_wait, unsent) =
                (waiter.is_some_and(Waiter::has_time), unanswered.split_off(sent.len()));
            for (place, sent) in std::mem::take(&mut unanswered).into_iter().zip(&mut sent) {
                let reply = sent.reply(self.store).await;
                let Some(pending) = &mut self.pending[order[place]] else { continue };
                let is_before_held = held.as_ref().is_none_or(|held| place < held.place);
                match pending.advance(reply, may_wait) {
                    Todo::Answer(answer) => self.answers[order[place]] = Some(answer),
                    Todo::Swap if is_before_held => unanswered.push(place),
                    Todo::Wait(record) if is_before_held => held = Some(Held { place, record }),
                    // A takeover that had to be given back would count as an attempt.
                    Todo::Swap | Todo::Wait(_) => pending.machine.start_over(),
                }
            }
            for place in unsent {
                match &mut self.pending[order[place]] {
                    Some(pending) if held.as_ref().is_some_and(|held| place > held.place) => {
                        pending.machine.start_over();
                    }
                    _ => unanswered.push(place),
                }
            }
        }
        held
    }

    /// Sends the next swap of as many of these items as fit in a window.
    fn send(&mut self, indexes: impl Iterator<Item = usize>, has_waited: bool) -> Vec<Sent> {
        let mut refused = Vec::new();
        let swaps = indexes.filter_map(|index| {
            let pending = self.pending[index].as_mut()?;
            let Err(refusal) = pending.enter() else { return Some(pending.swap()) };
            refused.push(pending.while_closing(refusal, has_waited, self.caller));
            None
        });
        // The replies must be in the order of the items. They are, because a store that has refused
        // one item for closing refuses all later ones.
        let mut sent = self.store.send_window(swaps, self.caller);
        sent.append(&mut refused);
        sent
    }

    /// Gives back the keys that these items got. They are claimed again later.
    async fn release(&mut self, indexes: &[usize]) {
        let take_claim = |&index: &usize| {
            let answer = self.answers[index].take_if(|it| claim_in(it).is_some());
            let claim = answer?.ok()?.into_claim()?;
            self.pending[index].as_mut()?.machine.start_over();
            Some((claim, Ok(Action::Release)))
        };
        let endings = indexes.iter().filter_map(take_claim).collect();
        // A key whose release fails is abandoned, which its next claim reports.
        end_all(self.store, endings, self.caller).await;
    }

    /// Answers a repeated key from the batch's own claim on it, because asking the store could take
    /// the key over from that claim. Returns the item if the batch has no such claim.
    fn answer_from_first(&mut self, &Repeat { index, first }: &Repeat) -> Option<usize> {
        let Some(claim) = self.answers[first].as_ref().and_then(claim_in) else {
            return Some(index);
        };
        let held = claim.ownership().claimed.clone();
        let seen = Seen { now: held.written_at, record: Some(held.into()) };
        match self.pending[index].as_mut()?.advance(Ok(Swapped::Refused(seen)), false) {
            Todo::Answer(answer) => self.answers[index] = Some(answer),
            Todo::Swap | Todo::Wait(_) => return Some(index),
        }
        None
    }

    fn into_answers(mut self) -> Vec<Result<Answer>> {
        let counted = |(answer, pending): (Option<Result<Answer>>, &Option<PendingClaim>)| {
            let answer = answer.expect("each item was answered");
            pending.iter().for_each(|pending| pending.count(&answer));
            answer
        };
        std::mem::take(&mut self.answers).into_iter().zip(&self.pending).map(counted).collect()
    }
}

impl Drop for Items<'_> {
    fn drop(&mut self) {
        let claims = self.answers.iter().flatten().filter_map(claim_in);
        claims.for_each(|claim| claim.ownership().leave(Action::Release));
    }
}

fn claim_in(answer: &Result<Answer>) -> Option<&Claim> {
    answer.as_ref().ok()?.claim()
}
