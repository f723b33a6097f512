//! The two steps of a completion in a caller's transaction, each within the store's time-out.

use std::any::Any;
use std::time::Duration;

use futures_lite::future::or;
use futures_timer::Delay;
use onceward::{Claim, Error, ErrorKind, Result, internal};
use onceward_core::{Swap, Uncertain};
use onceward_remote::{Remote, Settings};

use crate::server::Postgres;
use crate::{Failure, Statement, statements};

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

/// Writes the completion with `execute`, which returns how many rows it changed.
pub async fn write<F: Future<Output = Result<u64, Failure>>>(
    claim: &Claim,
    completion: &Swap,
    execute: impl FnOnce(Statement) -> F,
) -> Result<()> {
    let statement = statements::of_swap(&remote(claim)?.server().sql.complete_durably, completion);
    match in_time(claim, execute(statement)).await {
        Ok(0) => Err(internal::lost(claim)),
        Ok(_) => Ok(()),
        Err(Failure { text, .. }) => {
            let message = format!("cannot complete in the transaction: {text}");
            Err(Error::new(ErrorKind::Unavailable, message))
        }
    }
}

/// Waits for the commit.
pub async fn commit(
    claim: &Claim,
    commit: impl Future<Output = Result<(), Failure>>,
) -> Result<()> {
    in_time(claim, commit).await.map_err(|failure| {
        let error = Error::new(ErrorKind::Unavailable, format!("cannot commit: {}", failure.text));
        if failure.hides_outcome() { error.uncertain() } else { error }
    })
}
