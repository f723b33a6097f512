//! Completing a claim in the caller's transaction.

use futures_util::TryFutureExt;
use onceward::{Claim, Result, SqlTransaction};
use onceward_core::Swap;
use onceward_sql::transaction;
use sqlx::{Postgres, Transaction};

use crate::values::{failure, query};

/// Names this driver in [`SqlTransaction`].
pub enum Sqlx {}

impl SqlTransaction<Sqlx> for Transaction<'_, Postgres> {
    async fn write_and_commit(mut self, claim: &Claim, completion: Swap) -> Result<()> {
        let connection = &mut *self;
        transaction::write(claim, &completion, |statement| {
            query(statement)
                .execute(connection)
                .map_ok(|done| done.rows_affected())
                .map_err(failure)
        })
        .await?;
        transaction::commit(claim, self.commit().map_err(failure)).await
    }
}
