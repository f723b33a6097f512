//! Telling the outermost transaction from a savepoint, which the driver gives the same type.
//!
//! The driver keeps the depth private, but it names the savepoint of a nested transaction after it:
//! only within the outermost transaction is that `sp_1`.

use onceward_sql::transaction::Nesting;
use tokio_postgres::{Error, SimpleQueryMessage, Transaction};

/// Sets a mark between a savepoint `sp_1` of its own and the driver's next one. A rollback to that
/// name goes to the later of two that share it, so the mark stays only if the driver's has it too.
pub(crate) async fn nesting(transaction: &mut Transaction<'_>) -> Result<Nesting, Error> {
    transaction.batch_execute("SAVEPOINT sp_1; SET LOCAL onceward.mark = 'set'").await?;
    let nested = transaction.transaction().await?;
    let read_mark = "ROLLBACK TO sp_1; SELECT current_setting('onceward.mark', true); RELEASE sp_1";
    let is_marked = nested.simple_query(read_mark).await?.iter().any(
        |message| matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("set")),
    );
    // Dropping `nested` rolls back to the first `sp_1`, which undoes nothing but the mark. In a
    // savepoint that may fail, which the rollback after the refusal mends.
    Ok(if is_marked { Nesting::Outermost } else { Nesting::Savepoint })
}
