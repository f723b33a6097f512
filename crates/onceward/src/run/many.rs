//! `run` for a batch of messages.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::time::Duration;

use onceward_core::{Caller, Fingerprint, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::EncodedRequest;
use super::settlement::{Reported, Settlement, claim_or_answer};
use super::{Failure, Ran, RunError};
use crate::claim::batch::{self, Batch, Repeat};
use crate::claim::{Options, takeover};
use crate::op::block_on;
use crate::tables::refuse_reentry;
use crate::{Attempt, ClaimOp, Tenant};

impl Tenant {
    /// [`run`](Self::run) for a batch of up to 20,000 keys and their messages.
    ///
    /// The handler is called once, with the new messages in order, unless there is none. It returns
    /// a result for each; if their number is wrong, all are in doubt. Then each message of the batch
    /// gets its own report. Acknowledge those that are `Ok` or [`is_done`](RunError::is_done).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> onceward::Result<()> {
    /// let tenant = onceward::Store::in_memory()?.tenant("shop")?;
    /// let batch = [("m1", "book"), ("m2", "pen"), ("m1", "book")];
    /// let ship = async |new: Vec<(&str, onceward::Attempt)>| {
    ///     new.iter().map(|(item, _)| Ok(format!("shipped a {item}"))).collect()
    /// };
    ///
    /// let reports = tenant.run_many(batch, ship).await?;
    /// let replayed: Vec<_> = reports.into_iter().map(|report| report.unwrap().replayed).collect();
    /// assert_eq!(replayed, [false, false, true]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The outer error is for a batch that is too large, and changes nothing.
    pub fn run_many<'a, M, F, Fut, T>(
        &self,
        messages: impl IntoIterator<Item = (impl AsRef<[u8]>, M)>,
        handler: F,
    ) -> RunManyOp<'a, M, F>
    where
        M: Serialize + 'a,
        F: FnOnce(Vec<(M, Attempt)>) -> Fut + 'a,
        Fut: Future<Output = Vec<Result<T, Failure>>> + 'a,
        T: Serialize + DeserializeOwned,
    {
        // The fingerprint is replaced when the call starts, once the operation is known.
        let unnamed = Fingerprint::of([]);
        let items = messages.into_iter().map(|(key, message)| (self.claim(key, unnamed), message));
        RunManyOp {
            tenant: self.clone(),
            items: batch::collect(items),
            operation: String::new(),
            options: Options::default(),
            resume: false,
            stores_requests: false,
            handler,
            borrows: PhantomData,
        }
    }
}

/// A [`Tenant::run_many`] that has not started. Its options apply to each message.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct RunManyOp<'a, M, F> {
    tenant: Tenant,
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
            (&self.tenant.store.0, self.items?.into_iter().unzip());
        let mut format_1 = vec![None; claims.len()];
        let prepare = |((mut claim, message), format_1): ((ClaimOp, &M), &mut Option<_>)| {
            let request = EncodedRequest::new(message)?;
            if self.stores_requests {
                claim = claim.store_request(&request.json);
            }
            let (claim, earlier) = request.identify(claim, &self.operation);
            *format_1 = Some(earlier);
            Ok(claim)
        };
        let claims: Vec<_> =
            claims.into_iter().zip(&messages).zip(&mut format_1).map(prepare).collect();
        let batch = Batch { options: self.options, takeover: takeover(self.resume), caller };
        let (answers, repeats) =
            batch.claim(store, claims.into_iter(), |index| format_1[index]).await;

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
        let mut handled = if new.is_empty() { Vec::new() } else { (self.handler)(new).await };
        if handled.len() != owned.len() {
            let message =
                format!("the handler gave {} results for {} messages", handled.len(), owned.len());
            handled = owned.iter().map(|_| Err(message.clone().into())).collect();
        }

        let (mut endings, mut settlements) = (Vec::new(), Vec::new());
        for ((index, claim), handled) in owned.into_iter().zip(handled) {
            let settlement = Settlement::of(handled, &claim);
            match settlement.action(&claim) {
                Some(action) => {
                    endings.push((claim, Ok(action)));
                    settlements.push((index, settlement));
                }
                None => reports[index] = Some(settlement.into_answer(Ok(()))),
            }
        }
        let ended = batch::end_all(store, endings, caller).await;
        for Repeat { index, first } in repeats {
            // It met the claim of its first, whose result is stored by now.
            if let Some(Err(RunError::InProgress(_))) = reports[index]
                && let Ok(place) = settlements.binary_search_by_key(&first, |(index, _)| *index)
                && let Some(replay) = settlements[place].1.replay().filter(|_| ended[place].is_ok())
            {
                reports[index] = Some(replay);
            }
        }
        for ((index, settlement), ended) in settlements.into_iter().zip(ended) {
            reports[index] = Some(settlement.into_answer(ended));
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
