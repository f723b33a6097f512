//! `run` for a batch of messages.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::{Caller, Result};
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
        for (answer, message) in answers.into_iter().zip(messages) {
            reports.push(match answer.map(claim_or_answer) {
                Ok(Ok(claim)) => {
                    new.push((message, claim.attempt.clone()));
                    owned.push((reports.len(), claim));
                    None
                }
                Ok(Err(report)) => Some(report),
                Err(error) => Some(Err(error.into())),
            });
        }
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
