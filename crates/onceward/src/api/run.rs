//! The typed calls of a tenant.

use onceward_core::{Fingerprint, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::tenant::Tenant;
use crate::claim::attempt::Attempt;
use crate::claim::batch::collect;
use crate::run::failure::Failure;
use crate::run::many::RunManyOp;
use crate::run::one::RunOp;

impl Tenant {
    /// Runs `handler` at most once for this key and request, stores its value as JSON, and gives
    /// that value to every retry.
    ///
    /// The handler returns `Ok(value)`, or a [`Failure`] that says what became of the work. `?`
    /// means that it is unknown: retries then get [`RunError::InDoubt`](crate::RunError::InDoubt), unless they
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
    /// Equal requests have the same fingerprint, whatever the order of their maps and sets. A field
    /// that is `None` is left out, so a new `Option` field does not break retries across a deploy.
    /// Unless you name the [`operation`](RunOp::operation), the name that serde gives the request's
    /// type counts too: a `Refund` under the key of a `Charge` gets [`RunError::OtherType`](crate::RunError::OtherType).
    ///
    /// A value that is over the limit, or that JSON would not give back equal, such as NaN or
    /// `Some(None)`, reaches the first caller in [`RunError::NotStored`](crate::RunError::NotStored). Retries then get an error,
    /// and never run the handler.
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
        RunOp::new(self.claim(key, Fingerprint::of([])), request, handler)
    }

    /// [`run`](Self::run) for a batch of up to 20,000 keys and their messages.
    ///
    /// The handler is called once, with the new messages in order, unless there is none. It returns
    /// a result for each; if their number is wrong, all are in doubt. Then each message of the batch
    /// gets its own report. Acknowledge those that are `Ok` or [`is_done`](crate::RunError::is_done).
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
        let claim = |(key, message)| (self.claim(key, Fingerprint::of([])), message);
        RunManyOp::new(self.store.clone(), collect(messages.into_iter().map(claim)), handler)
    }
}
