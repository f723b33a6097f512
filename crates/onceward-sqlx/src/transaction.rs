//! Completing a claim in the caller's transaction.

use std::future::ready;

use futures_util::TryFutureExt;
use onceward::{Claim, Result, SqlTransaction};
use onceward_core::Swap;
use onceward_sql::transaction::{self, Nesting};
use sqlx::postgres::PgTransactionManager;
use sqlx::{Postgres, Transaction};
use sqlx_core::transaction::TransactionManager;

use crate::values::{failure, query, row};

/// Names this driver in [`SqlTransaction`].
pub enum Sqlx {}

impl SqlTransaction<Sqlx> for Transaction<'_, Postgres> {
    async fn write_and_commit(mut self, claim: &Claim, completion: Swap) -> Result<()> {
        let connection = &mut *self;
        let nesting = match PgTransactionManager::get_transaction_depth(connection) {
            ..=1 => Nesting::Outermost,
            _ => Nesting::Savepoint,
        };
        transaction::refuse_savepoint(claim, ready(Ok(nesting))).await?;
        let written = transaction::write(claim, &completion, |statement| {
            let rows = query(statement).fetch_all(connection);
            rows.and_then(|rows| ready(rows.iter().map(row).collect())).map_err(failure)
        })
        .await?;
        transaction::commit(claim, &completion, written, self.commit().map_err(failure)).await
    }
}
