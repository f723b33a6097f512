//! The steps of a completion in a caller's transaction, each within the store's time-out.

use std::any::Any;
use std::time::Duration;

use futures_lite::future::or;
use futures_timer::Delay;
use onceward::{Claim, Error, ErrorKind, Result, internal};
use onceward_core::{Backend, Caller, Swap, Uncertain};
use onceward_remote::{Remote, Settings, Tried};

use crate::client::Postgres;
use crate::driver::{Row, Rows, Statement};
use crate::failure::Failure;
use crate::statements;

const WRITING: &str = "complete in the transaction";

/// A completion that waits for its commit.
#[derive(Debug)]
pub struct Written {
    /// Whether the server has a savepoint open. That may also be one that was rolled back, so only
    /// the driver knows whether its own commit would end the transaction.
    pub is_under_savepoint: bool,
    has_standbys: bool,
}

impl Written {
    fn of(row: &Row) -> Tried<Self> {
        Ok(Self { is_under_savepoint: row.bool(0)?, has_standbys: row.bool(1)? })
    }
}

/// What a driver's transaction stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nesting {
    /// Its commit is the server's.
    Outermost,
    /// Its commit stores nothing yet.
    Savepoint,
}

fn remote(claim: &Claim) -> Result<&Remote<Postgres>> {
    let remote = (internal::backend(claim) as &dyn Any).downcast_ref();
    remote
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the claim's store is not on PostgreSQL"))
}

/// The time-out of the claim's store.
pub fn timeout(claim: &Claim) -> Duration {
    remote(claim).map_or(Settings::default().timeout, |remote| remote.timeout().0)
}

async fn in_time<T>(
    claim: &Claim,
    step: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let timed_out = async {
        let timeout = timeout(claim);
        Delay::new(timeout).await;
        let text = format!("PostgreSQL did not answer within {timeout:?}");
        Err(Failure { code: None, text, sent: true })
    };
    or(step, timed_out).await
}

/// Writes the completion with `query`.
pub async fn write<F: Future<Output = Rows>>(
    claim: &Claim,
    completion: &Swap,
    query: impl FnOnce(Statement) -> F,
) -> Result<Written> {
    let sql = &remote(claim)?.server().sql().complete_durably;
    let rows = in_time(claim, query(statements::of_swap(sql, completion))).await;
    let rows = rows.map_err(|failure| failure.in_transaction(WRITING))?;
    let row = rows.first().ok_or_else(|| internal::lost(claim))?;
    Written::of(row).map_err(|fault| Error::new(ErrorKind::Damaged, fault.into_text()))
}

/// Fails unless `nesting` finds the outermost transaction.
pub async fn refuse_savepoint(
    claim: &Claim,
    nesting: impl Future<Output = Result<Nesting, Failure>>,
) -> Result<()> {
    let message = "the transaction is a savepoint, whose commit would store nothing yet; pass \
                   the outermost transaction";
    match in_time(claim, nesting).await.map_err(|failure| failure.in_transaction(WRITING))? {
        Nesting::Outermost => Ok(()),
        Nesting::Savepoint => Err(Error::new(ErrorKind::InvalidInput, message)),
    }
}

/// Waits for the commit, and until the synchronous standbys have it.
pub async fn commit(
    claim: &Claim,
    completion: &Swap,
    written: Written,
    commit: impl Future<Output = Result<(), Failure>>,
) -> Result<()> {
    in_time(claim, commit).await.map_err(|failure| {
        let error = failure.in_transaction("commit");
        if failure.hides_outcome() { error.uncertain() } else { error }
    })?;
    if written.has_standbys { confirm(claim, completion).await } else { Ok(()) }
}

/// The warning of a cancelled wait goes to the caller's connection, where the store cannot see it.
/// So it reads the record, because a read shows only what the standbys have.
async fn confirm(claim: &Claim, completion: &Swap) -> Result<()> {
    let own = completion.write.record().map(|record| record.version);
    let cause = match remote(claim)?.load(completion.write.id(), Caller::Async).await {
        Ok(seen) if seen.record.as_ref().map(|record| record.version) == own => return Ok(()),
        Ok(_) => "the server no longer has it".into(),
        Err(error) => error.to_string(),
    };
    let message = format!("cannot confirm that the standbys have the commit: {cause}");
    Err(Error::new(ErrorKind::Unavailable, message).uncertain())
}
