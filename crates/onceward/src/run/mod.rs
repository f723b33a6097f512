//! The typed, one-call form: fingerprint, claim, run, store, replay.

mod failure;
mod outcome;

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::time::Duration;

pub use failure::Failure;
use failure::Kind;
use onceward_core::json::{self, NullMembers};
use onceward_core::{Caller, Error, ErrorKind, Fingerprint, Result};
pub use outcome::{Ran, Refusal, RunError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::claim::Answer;
use crate::op::block_on;
use crate::{Attempt, Claim, ClaimOp, Outcome, Tenant};

/// Names the frozen encoding of requests. A new encoding would need a new name.
const ENCODING: &str = "onceward.run.1";

impl Tenant {
    /// Runs `handler` at most once for this key and request, stores its value as JSON, and gives
    /// that value to every retry.
    ///
    /// The handler returns `Ok(value)`, or a [`Failure`] that says what became of the work. `?`
    /// means that it is unknown: retries then get [`RunError::InDoubt`], unless they
    /// [`resume`](RunOp::resume).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let tenant = onceward::Store::in_memory()?.tenant("shop")?;
    /// let charge = || tenant.run("order-1", &("alice", 10), |_| async { Ok("ch_1".to_owned()) });
    ///
    /// assert!(!charge().await?.replayed);
    /// let retry = charge().await?;
    /// assert!(retry.replayed && retry.value == "ch_1");
    /// # Ok(()) }
    /// ```
    ///
    /// The request is fingerprinted as JSON with sorted members, exact numbers, and `null` members
    /// left out, so a new `Option` field does not break retries across a deploy. Sequences keep
    /// their order: use a `BTreeSet`, not a `HashSet`.
    ///
    /// # Cancelling
    /// Dropping the future before the handler starts leaves the key as it was. Dropping it later
    /// drops the handler too, and leaves the key in doubt. Once the handler has returned, its value
    /// is stored regardless. To outlive a client that may hang up, as in an HTTP handler, write
    /// `tokio::spawn(async move { tenant.run(…).await })`.
    pub fn run<'a, F, Fut, T>(
        &self,
        key: impl AsRef<[u8]>,
        request: &(impl Serialize + ?Sized),
        handler: F,
    ) -> RunOp<'a, F>
    where
        F: FnOnce(Attempt) -> Fut + 'a,
        Fut: Future<Output = Result<T, Failure>> + 'a,
        T: Serialize + DeserializeOwned,
    {
        let request = to_json("request", request).and_then(|text| {
            let too_deep = || {
                Error::new(
                    ErrorKind::Encoding,
                    format!("the request nests over {} levels", json::DEPTH_MAX),
                )
            };
            json::canonical(&text, NullMembers::Omit).ok_or_else(too_deep)
        });
        // Replaced when the call starts, once the operation is known.
        let claim = self.claim(key, Fingerprint::of([]));
        RunOp {
            claim,
            request,
            operation: String::new(),
            fingerprint: None,
            resume: false,
            handler,
            borrows: PhantomData,
        }
    }
}

/// A [`Tenant::run`] that has not started.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct RunOp<'a, F> {
    claim: ClaimOp,
    request: Result<Vec<u8>>,
    operation: String,
    fingerprint: Option<Fingerprint>,
    resume: bool,
    handler: F,
    borrows: PhantomData<&'a ()>,
}

impl<F, Fut, T> RunOp<'_, F>
where
    F: FnOnce(Attempt) -> Fut,
    Fut: Future<Output = Result<T, Failure>>,
    T: Serialize + DeserializeOwned,
{
    /// Names the operation in the fingerprint, so that a refund is a mismatch, and not a replay,
    /// of a charge with the same key and request.
    pub fn operation(self, name: impl Into<String>) -> Self {
        Self { operation: name.into(), ..self }
    }

    /// Uses this fingerprint in place of the request's and the operation's.
    pub fn fingerprint(self, fingerprint: Fingerprint) -> Self {
        Self { fingerprint: Some(fingerprint), ..self }
    }

    /// Runs the handler after an abandoned attempt too. Its [`Attempt`] tells it so.
    pub fn resume(self) -> Self {
        Self { resume: true, ..self }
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
        self.claim.fingerprint = match self.fingerprint {
            Some(fingerprint) => fingerprint,
            None => Fingerprint::builder()
                .part(ENCODING)
                .part(&self.operation)
                .part(self.request?)
                .finish(),
        };
        let outcome = match self.claim.answer(caller, self.resume).await? {
            Answer::Outcome(outcome) => outcome,
            Answer::InDoubt(record) => return Err(RunError::InDoubt(record)),
        };
        match outcome {
            Outcome::Claimed(claim) | Outcome::Recovered(claim) => {
                let handled = (self.handler)(claim.attempt.clone()).await;
                record(claim, handled, caller).await
            }
            Outcome::Completed(stored) => {
                Ok(Ran { value: from_json(stored.bytes())?, replayed: true })
            }
            Outcome::Failed(stored) => {
                Err(RunError::Refused(Refusal { json: stored.bytes().into(), replayed: true }))
            }
            Outcome::InProgress(busy) => Err(RunError::InProgress(busy)),
            Outcome::Mismatch(mismatch) => Err(RunError::Mismatch(mismatch)),
        }
    }
}

/// Ends the claim as the handler asked. Each path that stores nothing abandons it.
async fn record<T: Serialize>(
    claim: Claim,
    handled: Result<T, Failure>,
    caller: Caller,
) -> Result<Ran<T>, RunError<T>> {
    match handled.map_err(|failure| failure.0) {
        Ok(value) => {
            let json = to_json("handler's value", &value);
            match async move { claim.complete(json?).start(caller).await }.await {
                Ok(()) => Ok(Ran { value, replayed: false }),
                Err(error) => Err(RunError::NotStored { value, error }),
            }
        }
        Err(Kind::Refused(json)) => {
            let refusal = Refusal { json: json?.as_slice().into(), replayed: false };
            match claim.fail(&*refusal.json).start(caller).await {
                Ok(()) => Err(RunError::Refused(refusal)),
                Err(error) => Err(RunError::RefusalNotStored { refusal, error }),
            }
        }
        Err(Kind::NothingHappened(cause)) => {
            claim.release().start(caller).await?;
            Err(RunError::NothingHappened(cause))
        }
        Err(Kind::Unknown(cause)) => Err(RunError::Unknown(cause)),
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

fn to_json(what: &str, value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| {
        Error::new(ErrorKind::Encoding, format!("the {what} is not JSON: {error}"))
    })
}

fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    // serde's own message would quote the stored value.
    serde_json::from_slice(json).map_err(|error| {
        let (wanted, column) = (std::any::type_name::<T>(), error.column());
        Error::new(
            ErrorKind::Encoding,
            format!("the stored result does not decode as {wanted}, at column {column}"),
        )
    })
}
