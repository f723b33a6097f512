//! `run` for one request.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::time::Duration;

use onceward_core::{Caller, Error, ErrorKind, Fingerprint, Result, ResultForm};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::executor::block_on;
use crate::claim::attempt::Attempt;
use crate::claim::guard::Claim;
use crate::claim::request::{ClaimOp, takeover};
use crate::run::encoding::EncodedRequest;
use crate::run::failure::Failure;
use crate::run::handled::{Handled, claim_or_answer};
use crate::run::outcome::{Ran, RunError};

/// A [`Tenant::run`](crate::Tenant::run) that has not started.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct RunOp<'a, F> {
    claim: ClaimOp,
    request: Result<EncodedRequest>,
    operation: String,
    fingerprint: Option<Fingerprint>,
    resume: bool,
    stores_request: bool,
    handler: F,
    borrows: PhantomData<&'a ()>,
}

impl<F, Fut, T> RunOp<'_, F>
where
    F: FnOnce(Attempt) -> Fut,
    Fut: Future<Output = Result<T, Failure>>,
    T: Serialize + DeserializeOwned,
{
    /// The claim's fingerprint is replaced when the call starts, once the operation is known.
    pub(crate) fn new(claim: ClaimOp, request: &(impl Serialize + ?Sized), handler: F) -> Self {
        Self {
            claim,
            request: EncodedRequest::new(request),
            operation: String::new(),
            fingerprint: None,
            resume: false,
            stores_request: false,
            handler,
            borrows: PhantomData,
        }
    }

    /// Names the operation in the fingerprint, so that a refund is a mismatch, and not a replay,
    /// of a charge with the same key and request. The name of the request's type then does not
    /// count, and may change. It is also the record's [label](crate::Builder::labels).
    pub fn operation(self, name: impl Into<String>) -> Self {
        Self { operation: name.into(), ..self }
    }

    /// Uses this fingerprint in place of the request's, its type's name and the operation's.
    pub fn fingerprint(self, fingerprint: Fingerprint) -> Self {
        Self { fingerprint: Some(fingerprint), ..self }
    }

    /// Runs the handler for a key in doubt too. Its [`Attempt`] tells it so.
    pub fn resume(self) -> Self {
        Self { resume: true, ..self }
    }

    /// Stores the request with the claim, as JSON. See [`ClaimOp::store_request`].
    pub fn store_request(self) -> Self {
        let claim = match &self.request {
            Ok(request) => self.claim.store_request(&request.json),
            Err(_reported_at_the_start) => self.claim,
        };
        Self { claim, stores_request: true, ..self }
    }

    /// See [`ClaimOp::label`].
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { claim: self.claim.label(label), ..self }
    }

    /// See [`ClaimOp::ttl`].
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { claim: self.claim.ttl(ttl), ..self }
    }

    /// See [`ClaimOp::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        Self { claim: self.claim.lease(lease), ..self }
    }

    /// See [`ClaimOp::wait`].
    pub fn wait(self, wait: Duration) -> Self {
        Self { claim: self.claim.wait(wait), ..self }
    }

    /// Runs the call and the handler on this thread. The handler may block inside its `async`
    /// block; there is no runtime around it.
    pub fn blocking(self) -> Result<Ran<T>, RunError<T>> {
        block_on(self.start(Caller::Blocking))
    }

    async fn start(mut self, caller: Caller) -> Result<Ran<T>, RunError<T>> {
        let claim = match self.fingerprint {
            Some(fingerprint) if self.request.is_ok() || !self.stores_request => {
                self.claim.fingerprint = fingerprint;
                self.claim.typed(&self.operation, None)
            }
            _ => self.request?.identify(self.claim, &self.operation),
        };
        let answer = claim.start(caller, takeover(self.resume)).await?;
        match claim_or_answer(answer) {
            Ok(claim) => claim.run_as(self.handler, caller).await,
            Err(answer) => answer,
        }
    }
}

impl Claim {
    /// Runs a handler of [`Tenant::run`](crate::Tenant::run) under this claim, and stores what it returns as `run` does.
    /// With it, a [`Reconciler`](crate::Reconciler) can finish the work of `run` with the same handler.
    ///
    /// # Errors
    /// Those of `run`. For a key of the HTTP layer, which could not replay JSON, it is
    /// [`InvalidInput`](ErrorKind::InvalidInput): the handler is not called, and the key stays in doubt.
    pub async fn run<T, Fut>(
        self,
        handler: impl FnOnce(Attempt) -> Fut,
    ) -> Result<Ran<T>, RunError<T>>
    where
        Fut: Future<Output = Result<T, Failure>>,
        T: Serialize + DeserializeOwned,
    {
        self.run_as(handler, Caller::Async).await
    }

    async fn run_as<T, Fut>(
        self,
        handler: impl FnOnce(Attempt) -> Fut,
        caller: Caller,
    ) -> Result<Ran<T>, RunError<T>>
    where
        Fut: Future<Output = Result<T, Failure>>,
        T: Serialize + DeserializeOwned,
    {
        if matches!(self.ownership().reader(), Some(ResultForm::Http | ResultForm::Grpc)) {
            let message = format!(
                "{:?} is read by the HTTP layer: leave it to that layer's reconciler, or use `complete`",
                self.ownership().claimed.id
            );
            return Err(Error::new(ErrorKind::InvalidInput, message).into());
        }
        let handled = Handled::of(handler(self.attempt.clone()).await, &self);
        let ended = match handled.action(&self) {
            Some(action) => self.end(action).start(caller).await,
            None => Ok(()),
        };
        handled.into_answer(ended)
    }
}

impl<'a, F, Fut, T> IntoFuture for RunOp<'a, F>
where
    F: FnOnce(Attempt) -> Fut + Send + 'a,
    Fut: Future<Output = Result<T, Failure>> + Send + 'a,
    T: Serialize + DeserializeOwned + Send + 'a,
{
    type Output = Result<Ran<T>, RunError<T>>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start(Caller::Async))
    }
}

impl<F> fmt::Debug for RunOp<'_, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOp").field("operation", &self.operation).finish_non_exhaustive()
    }
}
