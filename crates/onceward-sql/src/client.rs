//! What all calls to one PostgreSQL table share, and how a statement waits for the standbys.

use std::sync::{Arc, OnceLock};

use onceward_core::Timestamp;
use onceward_remote::{ExpiredDoubts, Fault, Tried};

use crate::driver::{CancelledWait, Row, Statement};
use crate::fitness::{Purpose, Unsynced};
use crate::limiter::{Limiter, Share};
use crate::schema::Table;
use crate::standbys::Standbys;
use crate::statements::Statements;

pub(crate) struct Postgres {
    pub(crate) limiter: Arc<Limiter>,
    pub(crate) table: Table,
    pub(crate) create_table: bool,
    pub(crate) expired_doubts: ExpiredDoubts,
    pub(crate) unsynced: Unsynced,
    pub(crate) purpose: Purpose,
    pub(crate) standbys: Standbys,
    pub(crate) tag: String,
    /// Made at connecting, when the table's schema is known.
    pub(crate) statements: OnceLock<Statements>,
}

impl Postgres {
    pub(crate) fn sql(&self) -> &Statements {
        self.statements.get().expect("no store is handed out before it is prepared")
    }

    /// Runs a read, and returns its rows once the synchronous standbys have them.
    pub(crate) async fn read_rows(&self, share: Share, read: Statement) -> Tried<Vec<Row>> {
        let rows = self.limiter.query(share, read).await?;
        self.standbys.confirm(&rows).await?;
        Ok(rows)
    }

    /// Runs a write, and returns its rows once the synchronous standbys have them. The commit itself
    /// waits for them, so they are asked only if the driver hides that this wait was cancelled.
    pub(crate) async fn write_rows(&self, share: Share, write: Statement) -> Tried<Vec<Row>> {
        let rows = self.limiter.query(share, write).await?;
        // No caller relies on a renewal being durable.
        if share != Share::Renewals
            && self.limiter.driver.cancelled_wait() == CancelledWait::Succeeds
        {
            let confirmed = self.standbys.confirm(&rows).await;
            confirmed.map_err(|fault| Fault::ReplyLost(fault.into_text()))?;
        }
        Ok(rows)
    }

    /// Returns when the row was written, if it was.
    pub(crate) async fn write(&self, write: Statement, share: Share) -> Tried<Option<Timestamp>> {
        self.write_rows(share, write).await?.pop().map(|row| row.time(0)).transpose()
    }
}
