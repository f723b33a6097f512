//! Completing a claim in the caller's transaction.

use std::pin::pin;

use futures_timer::Delay;
use futures_util::TryFutureExt;
use futures_util::future::select;
use onceward::{Claim, Result, SqlTransaction, internal};
use onceward_core::Swap;
use onceward_sql::transaction::{self, Written};
use tokio_postgres::Transaction;

use crate::savepoint::nesting;
use crate::values::{failure, row, typed};

/// After any error, PostgreSQL turns the transaction's commit into a rollback.
const SPOIL: &str = "SELECT 'onceward: the claim was not completed'::integer";

/// Completes a claim in your own transaction, so that your rows and the result commit together.
///
/// Prefer [`Claim::complete_and_commit`], which leaves no commit to forget. This is for a
/// transaction that you can only borrow, such as a pool's wrapper.
///
/// ```no_run
/// use onceward::{Fingerprint, Outcome};
/// use onceward_postgres::CompleteIn;
///
/// # async fn pay(tenant: onceward::Tenant, client: &mut tokio_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
/// // If all the work is in the transaction, a recovered claim is as good as a new one.
/// if let Outcome::Claimed(claim) | Outcome::Recovered(claim) =
///     tenant.claim("order-1001", Fingerprint::of("pay 10")).await?
/// {
///     let transaction = client.transaction().await?;
///     transaction.execute("INSERT INTO ledger (cents) VALUES (1000)", &[]).await?;
///     claim.complete_in(&transaction, "receipt").await?;
///     transaction.commit().await?;
/// }
/// # Ok(()) }
/// ```
pub trait CompleteIn: sealed::Sealed {
    /// Writes the result in `transaction`, which must be on the store's database. Call it last, and
    /// commit at once: the key's row is locked until then. A rollback leaves the key in doubt.
    ///
    /// The store does not see your commit, so it cannot tell you if its wait for a synchronous
    /// standby was cancelled.
    ///
    /// # Errors
    /// [`ClaimLost`](onceward::ErrorKind::ClaimLost), [`TooLarge`](onceward::ErrorKind::TooLarge),
    /// [`Conflict`](onceward::ErrorKind::Conflict) for a serialisation failure or a deadlock, and
    /// [`Unsupported`](onceward::ErrorKind::Unsupported) for a claim of another backend. Each also fails the
    /// transaction, so that a commit all the same writes nothing.
    fn complete_in(
        self,
        transaction: &Transaction<'_>,
        result: impl AsRef<[u8]> + Send,
    ) -> impl Future<Output = Result<()>> + Send;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for onceward::Claim {}

    pub enum TokioPostgres {}
}

/// It prepares no named statement, which a pooler would lose.
async fn write(transaction: &Transaction<'_>, claim: &Claim, completion: &Swap) -> Result<Written> {
    transaction::write(claim, completion, |statement| async move {
        let rows = transaction.query_typed(&statement.sql, &typed(&statement)).await;
        rows.and_then(|rows| rows.iter().map(row).collect()).map_err(failure)
    })
    .await
}

impl SqlTransaction<sealed::TokioPostgres> for Transaction<'_> {
    async fn write_and_commit(mut self, claim: &Claim, completion: Swap) -> Result<()> {
        let written = write(&self, claim, &completion).await?;
        if written.is_under_savepoint {
            transaction::refuse_savepoint(claim, nesting(&mut self).map_err(failure)).await?;
        }
        transaction::commit(claim, &completion, written, self.commit().map_err(failure)).await
    }
}

impl CompleteIn for Claim {
    /// Dropping the claim at the end sends an abandonment. That is tried until the row's lock is
    /// gone, and then takes effect only if the transaction rolled back.
    async fn complete_in(
        self,
        transaction: &Transaction<'_>,
        result: impl AsRef<[u8]> + Send,
    ) -> Result<()> {
        let mut out_of_time = Delay::new(transaction::timeout(&self));
        let completion = internal::completion(&self, result.as_ref());
        let written = async { write(transaction, &self, &completion?).await }.await;
        if written.is_err() {
            // It is polled first, so it is queued even behind a statement that hangs.
            select(pin!(transaction.batch_execute(SPOIL)), &mut out_of_time).await;
        }
        written.map(drop)
    }
}
