use futures_lite::future::or;
use futures_timer::Delay;
use onceward::{Claim, Error, ErrorKind, Result, internal};
use onceward_remote::Remote;
use tokio_postgres::Transaction;

use crate::fault;
use crate::server::Postgres;
use crate::sql::Values;

/// After any error, PostgreSQL turns the transaction's commit into a rollback.
const SPOIL: &str = "SELECT 'onceward: the claim was not completed'::integer";

/// Completes a claim in your own transaction, so that your rows and the result commit together.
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
    /// commit at once: the key's row is locked until then. A rollback leaves the key abandoned.
    ///
    /// # Errors
    /// [`ClaimLost`](ErrorKind::ClaimLost), [`TooLarge`](ErrorKind::TooLarge), and
    /// [`Unsupported`](ErrorKind::Unsupported) for a claim of another backend. Each also fails the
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
}

impl CompleteIn for Claim {
    /// Dropping the claim at the end sends an abandonment. That waits for the row's lock, and then
    /// takes effect only if the transaction rolled back.
    async fn complete_in(
        self,
        transaction: &Transaction<'_>,
        result: impl AsRef<[u8]> + Send,
    ) -> Result<()> {
        let remote =
            (internal::backend(&self) as &dyn std::any::Any).downcast_ref::<Remote<Postgres>>();
        let swap = internal::completion(&self, result.as_ref());
        let written = async {
            let unsupported =
                || Error::new(ErrorKind::Unsupported, "the claim's store is not on PostgreSQL");
            let sql = &remote.ok_or_else(unsupported)?.server().sql;
            let swap = swap?;
            let values = Values::of(&swap);
            let (sql, parameters) = sql.swap(&values);
            match transaction.execute(sql, &parameters).await {
                Ok(0) => Err(internal::lost(&self)),
                Ok(_) => Ok(()),
                Err(error) => {
                    let message =
                        format!("cannot complete in the transaction: {}", fault::describe(&error));
                    Err(Error::new(ErrorKind::Unavailable, message))
                }
            }
        };
        let spoiled_unless_written = async {
            let written = written.await;
            if written.is_err() {
                let _failed_as_meant = transaction.batch_execute(SPOIL).await;
            }
            written
        };
        let timed_out = async {
            let timeout = remote
                .map_or(onceward_remote::Settings::default().timeout, |remote| remote.timeout().0);
            Delay::new(timeout).await;
            // Polled once, it is queued behind the statement that hangs.
            futures_lite::future::poll_once(transaction.batch_execute(SPOIL)).await;
            let message =
                format!("PostgreSQL did not answer in the transaction within {timeout:?}");
            Err(Error::new(ErrorKind::Unavailable, message))
        };
        or(spoiled_unless_written, timed_out).await
    }
}
