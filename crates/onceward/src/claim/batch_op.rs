//! The options of a batch of claims.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::Takeover;
use onceward_core::{Caller, Error, ErrorKind, Result};

use crate::base::executor::block_on;
use crate::base::reentry::refuse_reentry;
use crate::claim::batch::{Batch, collect};
use crate::claim::outcome::Outcome;
use crate::claim::request::{ClaimOp, Options};
use crate::state::store::StoreState;

/// A [`Tenant::claim_many`](crate::Tenant::claim_many) that has not started. Its options apply to each item.
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct ClaimManyOp {
    pub(crate) store: Arc<StoreState>,
    pub(crate) claims: Result<Vec<ClaimOp>>,
    pub(crate) options: Options,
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

    /// See [`ClaimOp::wait`]. While it waits for a key, the batch holds only the keys that sort
    /// before that one, so batches never wait for each other in a circle.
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
        let (answers, _) = batch.claim(&self.store, self.claims?.into_iter().map(Ok)).await;
        Ok(answers.into_iter().map(|answer| answer.map(Outcome::from)).collect())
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
