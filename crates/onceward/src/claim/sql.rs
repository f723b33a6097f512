//! Completing a claim in the caller's own SQL transaction.

use onceward_core::rules::Action;
use onceward_core::{Blob, Result, Span, Swap};

use crate::claim::guard::Claim;

/// A database transaction in which a claim can be completed. `onceward-postgres` implements it for
/// tokio-postgres, and `onceward-sqlx` for sqlx. It is not for other crates to implement.
///
/// `Driver` only tells those implementations apart, and is inferred.
pub trait SqlTransaction<Driver>: Send {
    /// Writes `completion` and commits, or else rolls back.
    #[doc(hidden)]
    fn write_and_commit(
        self,
        claim: &Claim,
        completion: Swap,
    ) -> impl Future<Output = Result<()>> + Send;
}

impl Claim {
    /// Stores a success in your own transaction and commits it, so that your rows and the result
    /// are stored together or not at all.
    ///
    /// The transaction must be on the store's PostgreSQL database. If all your effects are in it,
    /// it is safe to treat [`Outcome::Recovered`](crate::Outcome::Recovered) like a new claim. The
    /// crates `onceward-sqlx` and `onceward-postgres` have examples.
    ///
    /// # Errors
    /// - [`ClaimLost`](crate::ErrorKind::ClaimLost) and [`TooLarge`](crate::ErrorKind::TooLarge).
    /// - [`Conflict`](crate::ErrorKind::Conflict) for a serialisation failure or a deadlock, with
    ///   its SQLSTATE in the message. Claim the key again, and repeat the transaction.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for a savepoint, whose commit would store
    ///   nothing yet. Pass the outermost transaction.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the database refuses, or if it or a
    ///   synchronous standby does not answer within the store's time-out.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for a claim of another backend.
    ///
    /// The transaction is then rolled back and the key is in doubt, unless the error
    /// [may have committed](crate::Error::may_have_committed).
    pub async fn complete_and_commit<Driver>(
        self,
        transaction: impl SqlTransaction<Driver>,
        result: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.commit(transaction, result, Action::Complete).await
    }

    /// The same as [`complete_and_commit`](Self::complete_and_commit), for a final refusal.
    pub async fn fail_and_commit<Driver>(
        self,
        transaction: impl SqlTransaction<Driver>,
        result: impl AsRef<[u8]>,
    ) -> Result<()> {
        self.commit(transaction, result, Action::Fail).await
    }

    async fn commit<Driver>(
        self,
        transaction: impl SqlTransaction<Driver>,
        result: impl AsRef<[u8]>,
        action: fn(Blob, Span) -> Action,
    ) -> Result<()> {
        let completion =
            self.ownership().encrypted_last_swap(self.result_action(result.as_ref(), action)?);
        transaction.write_and_commit(&self, completion).await?;
        self.ownership().mark_ended();
        Ok(())
    }
}
