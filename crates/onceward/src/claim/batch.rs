//! Claims, and their endings, that share a sync or a round trip.

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use onceward_core::rules::{self, Action, Takeover};
use onceward_core::{BoxFuture, Caller, Error, ErrorKind, Fingerprint, Result, Swapped};

use super::contest::Contest;
use super::request::Options;
use super::{Answer, Claim, ClaimOp, Outcome};
use crate::op::block_on;
use crate::store::Shared;
use crate::tables::refuse_reentry;
use crate::{Op, Store, Tenant};

/// A shared backend must renew all of a batch's leases for as long as its handler runs.
const ITEMS_MAX: usize = 20_000;
/// On a shared backend each write has a time-out, so only this many are sent at once.
const SHARED_WINDOW: usize = 1024;

/// Collects a batch, and stops reading one that is too large.
pub(crate) fn collect<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let items: Vec<T> = items.into_iter().take(ITEMS_MAX + 1).collect();
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("a batch may have {ITEMS_MAX} items"));
    if items.len() <= ITEMS_MAX { Ok(items) } else { Err(too_large()) }
}

fn window(store: &Shared) -> usize {
    if store.keep_alive.is_some() { SHARED_WINDOW } else { ITEMS_MAX }
}

impl Tenant {
    /// Claims up to 20,000 keys together, and gives each its own answer, in order.
    ///
    /// An embedded store needs one sync for the new keys. A shared backend needs a request for every
    /// 64. Of two equal keys the first wins, and the second never waits for it.
    ///
    /// ```
    /// use onceward::{Fingerprint, Outcome, Store};
    ///
    /// let tenant = Store::in_memory()?.tenant("shop")?;
    /// let messages = ["m1", "m2", "m1"].map(|id| (id, Fingerprint::of("ship")));
    /// let mut done = Vec::new();
    /// for outcome in tenant.claim_many(messages).blocking()? {
    ///     if let Outcome::Claimed(claim) = outcome? {
    ///         done.push((claim, "shipped"));
    ///     }
    /// }
    /// let stored = tenant.complete_many(done).blocking()?;
    /// assert!(stored.len() == 2 && stored.iter().all(Result::is_ok));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    ///
    /// # Errors
    /// The outer error is for a batch that is too large, and changes nothing. Each item can fail
    /// alone, as a [`ClaimOp`] can.
    pub fn claim_many(
        &self,
        items: impl IntoIterator<Item = (impl AsRef<[u8]>, Fingerprint)>,
    ) -> ClaimManyOp {
        let claims =
            collect(items.into_iter().map(|(key, fingerprint)| self.claim(key, fingerprint)));
        ClaimManyOp { store: self.store.clone(), claims, options: Options::default() }
    }

    /// Stores the successes of up to 20,000 of this tenant's claims together, and gives each its
    /// own answer, in order. See [`claim_many`](Self::claim_many).
    ///
    /// # Errors
    /// The outer error is for a batch that is too large, and abandons all its claims. Each item can
    /// fail alone, as [`Claim::complete`] can. Another tenant's or store's claim fails with
    /// [`InvalidInput`](ErrorKind::InvalidInput), and is abandoned.
    pub fn complete_many(
        &self,
        items: impl IntoIterator<Item = (Claim, impl AsRef<[u8]>)>,
    ) -> Op<Vec<Result<()>>> {
        let endings = collect(items.into_iter().map(|(claim, result)| {
            let id = &claim.ownership().claimed.id;
            let is_own = Arc::ptr_eq(&claim.ownership().store.0, &self.store.0)
                && id.tenant_prefix() == self.name.prefix();
            let action = match is_own {
                true => claim.result_action(result.as_ref(), Action::Complete),
                false => Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{id:?} is another tenant's or store's"),
                )),
            };
            (claim, action)
        }));
        let store = self.store.clone();
        Op::new(|caller| async move { Ok(end_all(&store.0, endings?, caller).await) })
    }
}

/// A [`Tenant::claim_many`] that has not started. Its options apply to each item.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct ClaimManyOp {
    store: Store,
    claims: Result<Vec<ClaimOp>>,
    options: Options,
}

impl ClaimManyOp {
    /// See [`ClaimOp::ttl`].
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { options: Options { ttl: Some(ttl), ..self.options }, ..self }
    }

    /// See [`ClaimOp::lease`].
    /// A batch that may [`wait`](Self::wait) has a lease that is longer by that time.
    pub fn lease(self, lease: Duration) -> Self {
        Self { options: Options { lease: Some(lease), ..self.options }, ..self }
    }

    /// See [`ClaimOp::wait`]. The batch holds its other keys meanwhile, so two batches that wait for
    /// each other's keys both wait this long.
    pub fn wait(self, wait: Duration) -> Self {
        Self { options: Options { wait, ..self.options }, ..self }
    }

    /// Stores a request with each item, in order. See [`ClaimOp::store_request`]. It is an error of
    /// the whole batch if the counts differ.
    pub fn store_requests(self, requests: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let claims = self.claims.and_then(|claims| {
            let requests = collect(requests)?;
            if requests.len() != claims.len() {
                let message =
                    format!("{} requests were given for {} keys", requests.len(), claims.len());
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            Ok(claims
                .into_iter()
                .zip(requests)
                .map(|(claim, it)| claim.store_request(it))
                .collect())
        });
        Self { claims, ..self }
    }

    /// Runs the call on this thread. It needs no async runtime.
    pub fn blocking(self) -> Result<Vec<Result<Outcome>>> {
        block_on(self.start(Caller::Blocking))
    }

    async fn start(self, caller: Caller) -> Result<Vec<Result<Outcome>>> {
        refuse_reentry(caller)?;
        let batch = Batch { options: self.options, takeover: Takeover::Always, caller };
        let (answers, _) =
            batch.claim(&self.store.0, self.claims?.into_iter().map(Ok), |_| None).await;
        Ok(answers.into_iter().map(|answer| answer.map(Answer::into_outcome)).collect())
    }
}

impl IntoFuture for ClaimManyOp {
    type Output = Result<Vec<Result<Outcome>>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start(Caller::Async))
    }
}

impl fmt::Debug for ClaimManyOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClaimManyOp").finish_non_exhaustive()
    }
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

type Deciding = (usize, BoxFuture<Result<Answer>>);

impl Batch {
    /// `format_1` gives the fingerprint that the item at a place had in format 1.
    pub(crate) async fn claim(
        self,
        store: &Shared,
        claims: impl Iterator<Item = Result<ClaimOp>>,
        format_1: impl Fn(usize) -> Option<Fingerprint>,
    ) -> (Vec<Result<Answer>>, Vec<Repeat>) {
        // A claim that is won at once must outlast the waiting for others.
        let Options { lease, wait, .. } = self.options;
        let lease = lease.map(|it| if it.is_zero() { it } else { it.saturating_add(wait) });
        let contest = |claim: Result<ClaimOp>| {
            ClaimOp { options: Options { lease, ..self.options }, ..claim? }
                .contest(Caller::Async, self.takeover)
        };
        let mut contests: Vec<_> = claims.map(contest).map(Some).collect();
        let repeats = repeats_in(&contests);
        let repeated: Vec<_> = repeats.iter().map(|repeat| contests[repeat.index].take()).collect();
        let mut undelivered = Undelivered(contests.iter().map(|_| None).collect());
        let answers = &mut undelivered.0;
        let decide = |index, mut contest: Contest, answered| -> Deciding {
            let format_1 = format_1(index);
            (
                index,
                Box::pin(async move {
                    let answer = contest.decide(answered, move || format_1).await;
                    contest.count(answer.as_ref());
                    answer
                }),
            )
        };

        let mut deciding = Vec::new();
        for (chunk, contests) in contests.chunks_mut(window(store)).enumerate() {
            let (mut swaps, mut bidders) =
                (Vec::with_capacity(contests.len()), Vec::with_capacity(contests.len()));
            for (index, slot) in (chunk * window(store)..).zip(contests) {
                let Some(contest) = slot.as_mut() else { continue };
                match contest.as_mut().map_err(|error| error.clone()).and_then(|it| it.bid(None)) {
                    Ok(swap) => {
                        swaps.push(swap);
                        bidders.push((index, slot));
                    }
                    Err(error) => answers[index] = Some(Err(error)),
                }
            }
            for ((index, slot), mut sent) in
                bidders.into_iter().zip(store.send_many(swaps, self.caller))
            {
                let swapped = poll_fn(|context| sent.poll(store, context)).await;
                if let (Some(Ok(contest)), Ok(Swapped::Applied(at))) = (&mut *slot, &swapped) {
                    let answer = Ok(Answer::Outcome(contest.won(*at)));
                    contest.count(answer.as_ref());
                    answers[index] = Some(answer);
                } else if let Some(Ok(contest)) = slot.take() {
                    deciding.push(decide(index, contest, Some(swapped)));
                }
            }
        }
        finish_all(deciding, window(store), answers).await;

        // Only now, so that the first of equal keys wins whatever order a server takes them in.
        let mut deciding = Vec::new();
        for (repeat, contest) in repeats.iter().zip(repeated) {
            let Some(Ok(mut contest)) = contest else { continue };
            // Asking the store could make it take the key over from its own batch.
            if let Some(first) = claim_in(&answers[repeat.first]) {
                let held = Arc::new(first.ownership().claimed.clone());
                let (request, now) = (&contest.request, held.written_at);
                let verdict = rules::judge(&held, now, request, || None);
                let answer = Ok(Answer::of(verdict, (held.clone(), held), now, request));
                contest.count(answer.as_ref());
                answers[repeat.index] = Some(answer);
            } else {
                contest.wait = Duration::ZERO;
                deciding.push(decide(repeat.index, contest, None));
            }
        }
        finish_all(deciding, window(store), answers).await;
        (answers.drain(..).map(|answer| answer.expect("each item was answered")).collect(), repeats)
    }
}

/// A batch's answers so far. If the batch is dropped, no work was done under its claims.
struct Undelivered(Vec<Option<Result<Answer>>>);

impl Drop for Undelivered {
    fn drop(&mut self) {
        self.0.iter().filter_map(claim_in).for_each(|it| it.ownership().leave(Action::Release));
    }
}

fn claim_in(answer: &Option<Result<Answer>>) -> Option<&Claim> {
    match answer {
        Some(Ok(Answer::Outcome(Outcome::Claimed(claim) | Outcome::Recovered(claim)))) => {
            Some(claim)
        }
        _ => None,
    }
}

fn repeats_in(contests: &[Option<Result<Contest>>]) -> Vec<Repeat> {
    let mut firsts = HashMap::with_capacity(contests.len());
    let mut repeats = Vec::new();
    for (index, contest) in contests.iter().enumerate() {
        let Some(Ok(Contest { request, .. })) = contest else { continue };
        let first = *firsts.entry(request.id.key()).or_insert(index);
        repeats.extend((first != index).then_some(Repeat { index, first }));
    }
    repeats
}

/// Drives `at_once` of them at a time, so that their writes share syncs.
async fn finish_all(
    mut deciding: Vec<Deciding>,
    at_once: usize,
    answers: &mut [Option<Result<Answer>>],
) {
    poll_fn(|context| {
        let mut pending = 0;
        deciding.retain_mut(|(index, answer)| {
            if pending < at_once
                && let Poll::Ready(answer) = answer.as_mut().poll(context)
            {
                answers[*index] = Some(answer);
                return false;
            }
            pending += 1;
            true
        });
        if deciding.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Ends each claim with its action. One whose action is an error is abandoned.
pub(crate) async fn end_all(
    store: &Shared,
    endings: Vec<(Claim, Result<Action>)>,
    caller: Caller,
) -> Vec<Result<()>> {
    let (mut answers, mut unsent) =
        (Vec::with_capacity(endings.len()), Unsent(endings.into_iter()));
    while unsent.0.len() > 0 {
        let mut swaps = Vec::with_capacity(unsent.0.len().min(window(store)));
        let start = |(claim, action): (Claim, Result<Action>)| {
            let has_result = !matches!(action, Ok(Action::Release));
            let error = action.map(|action| swaps.push(claim.ownership().last_swap(action))).err();
            (claim, has_result, error)
        };
        let claims: Vec<_> = unsent.0.by_ref().take(window(store)).map(start).collect();
        let mut sent = store.send_many(swaps, caller);
        for (claim, has_result, error) in claims {
            let swapped = match error {
                Some(error) => Err(error),
                None => {
                    let mut sent = sent.next().expect("one for each swap");
                    poll_fn(|context| sent.poll(store, context)).await
                }
            };
            answers.push(claim.ownership().judge_ending(swapped, has_result));
        }
    }
    answers
}

/// The endings that wait for their window. Their work is done, so they are sent even if the call
/// is dropped. A thread does that window by window, while their claims stay open and are renewed.
struct Unsent(std::vec::IntoIter<(Claim, Result<Action>)>);

impl Drop for Unsent {
    fn drop(&mut self) {
        let endings = Vec::from_iter(&mut self.0);
        let Some(store) = endings.first().map(|(claim, _)| claim.ownership().store.clone()) else {
            return;
        };
        let send = move || drop(block_on(end_all(&store.0, endings, Caller::Async)));
        // Without a thread the claims are dropped, which leaves their keys in doubt.
        drop(std::thread::Builder::new().name("onceward-endings".into()).spawn(send));
    }
}
