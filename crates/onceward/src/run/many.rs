//! `run` for a batch of messages.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::Action;
use onceward_core::{Caller, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::executor::block_on;
use crate::base::reentry::refuse_reentry;
use crate::claim::attempt::Attempt;
use crate::claim::batch::{Batch, Repeat};
use crate::claim::endings::end_all;
use crate::claim::request::{ClaimOp, Options, takeover};
use crate::run::encoding::EncodedRequest;
use crate::run::failure::Failure;
use crate::run::handled::{Handled, Reported, claim_or_answer};
use crate::run::outcome::{Ran, RunError};
use crate::state::store::StoreState;

/// A [`Tenant::run_many`](crate::Tenant::run_many) that has not started. Its options apply to each message.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct RunManyOp<'a, M, F> {
    store: Arc<StoreState>,
    items: Result<Vec<(ClaimOp, M)>>,
    operation: String,
    options: Options,
    resume: bool,
    stores_requests: bool,
    /// For each message, the place of the first of its group. It is empty if order does not matter.
    groups: Vec<usize>,
    handler: F,
    borrows: PhantomData<&'a ()>,
}

impl<M, F, Fut, T> RunManyOp<'_, M, F>
where
    M: Serialize,
    F: FnOnce(Vec<(M, Attempt)>) -> Fut,
    Fut: Future<Output = Vec<Result<T, Failure>>>,
    T: Serialize + DeserializeOwned,
{
    /// The claims' fingerprints are replaced when the call starts, once the operation is known.
    pub(crate) fn new(
        store: Arc<StoreState>,
        items: Result<Vec<(ClaimOp, M)>>,
        handler: F,
    ) -> Self {
        Self {
            store,
            items,
            operation: String::new(),
            options: Options::default(),
            resume: false,
            stores_requests: false,
            groups: Vec::new(),
            handler,
            borrows: PhantomData,
        }
    }

    /// See [`RunOp::operation`](crate::RunOp::operation).
    pub fn operation(self, name: impl Into<String>) -> Self {
        Self { operation: name.into(), ..self }
    }

    /// See [`RunOp::resume`](crate::RunOp::resume).
    pub fn resume(self) -> Self {
        Self { resume: true, ..self }
    }

    /// Keeps the order within each group, such as a partition or a FIFO queue's group.
    ///
    /// A message that follows one which is not [done](RunError::is_done), and which the handler does
    /// not get either, is reported as [`HeldBack`](RunError::HeldBack). If one of the handler's own
    /// messages fails, it must skip the rest of that group, with [`Failure::nothing_happened`].
    /// It cannot go with [`store_requests`](Self::store_requests), because a reconciler keeps no order.
    ///
    /// ```
    /// use onceward::{Attempt, Failure, RunError};
    ///
    /// let tenant = onceward::Store::in_memory()?.tenant("shop")?;
    /// let batch = [("m1", ("alice", "open")), ("m2", ("alice", "close")), ("m3", ("bob", "open"))];
    /// let cut_off = tenant.run("m1", &batch[0].1, async |_| Err::<(), Failure>("hung up".into()));
    /// assert!(cut_off.blocking().is_err());
    ///
    /// let handler = async |new: Vec<((&str, &str), Attempt)>| new.iter().map(|_| Ok(())).collect();
    /// let reports = tenant.run_many(batch, handler).group_by(|(account, _)| *account).blocking()?;
    /// assert!(matches!(reports[..], [Err(RunError::InDoubt(_)), Err(RunError::HeldBack), Ok(_)]));
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn group_by<G: Hash + Eq>(self, mut group_of: impl FnMut(&M) -> G) -> Self {
        let (messages, mut firsts) = (self.items.iter().flatten().enumerate(), HashMap::new());
        let groups = messages.map(|(place, (_, it))| *firsts.entry(group_of(it)).or_insert(place));
        Self { groups: groups.collect(), ..self }
    }

    /// Stores each message with its claim, as JSON. See [`ClaimOp::store_request`].
    pub fn store_requests(self) -> Self {
        Self { stores_requests: true, ..self }
    }

    /// See [`ClaimOp::ttl`].
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { options: Options { ttl: Some(ttl), ..self.options }, ..self }
    }

    /// See [`ClaimOp::lease`].
    /// A batch that may [`wait`](Self::wait) has a lease that is longer by that time.
    pub fn lease(self, lease: Duration) -> Self {
        Self { options: Options { lease: Some(lease), ..self.options }, ..self }
    }

    /// See [`ClaimManyOp::wait`](crate::ClaimManyOp::wait).
    pub fn wait(self, wait: Duration) -> Self {
        Self { options: Options { wait, ..self.options }, ..self }
    }

    /// Runs the call and the handler on this thread.
    pub fn blocking(self) -> Result<Vec<Result<Ran<T>, RunError<T>>>> {
        block_on(self.start(Caller::Blocking))
    }

    async fn start(self, caller: Caller) -> Result<Vec<Reported<T>>> {
        refuse_reentry(caller)?;
        if self.stores_requests && !self.groups.is_empty() {
            let message = "a reconciler takes stored requests in no order, so `group_by` cannot go with \
                           `store_requests`: let the broker deliver again, and `resume`";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (store, (claims, messages)): (_, (Vec<_>, Vec<_>)) =
            (&self.store, self.items?.into_iter().unzip());
        let identify = |(mut claim, message): (ClaimOp, &M)| {
            let request = EncodedRequest::new(message)?;
            if self.stores_requests {
                claim = claim.store_request(&request.json);
            }
            Ok(request.identify(claim, &self.operation))
        };
        let claims: Vec<_> = claims.into_iter().zip(&messages).map(identify).collect();
        let batch = Batch { options: self.options, takeover: takeover(self.resume), caller };
        let (answers, repeats) = batch.claim(store, claims.into_iter()).await;

        let (mut reports, mut owned, mut new) = (Vec::new(), Vec::new(), Vec::new());
        let first_of: HashMap<_, _> = repeats.iter().map(|it| (it.index, it.first)).collect();
        let (mut stopped_groups, mut held_back) = (HashSet::new(), Vec::new());
        for (answer, message) in answers.into_iter().zip(messages) {
            let (index, group) = (reports.len(), self.groups.get(reports.len()));
            let first = first_of.get(&index).map(|&first: &usize| &reports[first]);
            let report = match answer.map_err(|it| Err(it.into())).and_then(claim_or_answer) {
                Ok(claim) if stopped_groups.contains(&group) => {
                    held_back.push((claim, Ok(Action::Release)));
                    Err(RunError::HeldBack)
                }
                Ok(claim) => {
                    new.push((message, claim.attempt.clone()));
                    owned.push((index, claim));
                    reports.push(None);
                    continue;
                }
                // It has met this batch's own claim on its key.
                Err(Err(RunError::InProgress(_)))
                    if matches!(first, Some(Some(Err(RunError::HeldBack)))) =>
                {
                    Err(RunError::HeldBack)
                }
                Err(report @ Err(RunError::InProgress(_))) if matches!(first, Some(None)) => {
                    reports.push(Some(report));
                    continue;
                }
                Err(report) => report,
            };
            if group.is_some() && report.as_ref().is_err_and(|error| !error.is_done()) {
                stopped_groups.insert(group);
            }
            reports.push(Some(report));
        }
        // Before the handler runs, so that a crash in it leaves none of these in doubt.
        end_all(store, held_back, caller).await;
        let mut results = if new.is_empty() { Vec::new() } else { (self.handler)(new).await };
        if results.len() != owned.len() {
            let message =
                format!("the handler gave {} results for {} messages", results.len(), owned.len());
            results = owned.iter().map(|_| Err(message.clone().into())).collect();
        }

        let (mut endings, mut awaiting) = (Vec::new(), Vec::new());
        for ((index, claim), result) in owned.into_iter().zip(results) {
            let handled = Handled::of(result, &claim);
            match handled.action(&claim) {
                Some(action) => {
                    endings.push((claim, Ok(action)));
                    awaiting.push((index, handled));
                }
                None => reports[index] = Some(handled.into_answer(Ok(()))),
            }
        }
        let ended = end_all(store, endings, caller).await;
        for Repeat { index, first } in repeats {
            // It met the claim of its first, whose result is stored by now.
            if let Some(Err(RunError::InProgress(_))) = reports[index]
                && let Ok(place) = awaiting.binary_search_by_key(&first, |(index, _)| *index)
                && let Some(replay) = awaiting[place].1.replay().filter(|_| ended[place].is_ok())
            {
                reports[index] = Some(replay);
            }
        }
        for ((index, handled), ended) in awaiting.into_iter().zip(ended) {
            reports[index] = Some(handled.into_answer(ended));
        }
        Ok(reports.into_iter().flatten().collect())
    }
}

impl<'a, M, F, Fut, T> IntoFuture for RunManyOp<'a, M, F>
where
    M: Serialize + Send + 'a,
    F: FnOnce(Vec<(M, Attempt)>) -> Fut + Send + 'a,
    Fut: Future<Output = Vec<Result<T, Failure>>> + Send + 'a,
    T: Serialize + DeserializeOwned + Send + 'a,
{
    type Output = Result<Vec<Result<Ran<T>, RunError<T>>>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start(Caller::Async))
    }
}

impl<M, F> fmt::Debug for RunManyOp<'_, M, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunManyOp").field("operation", &self.operation).finish_non_exhaustive()
    }
}
