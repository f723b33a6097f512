//! Takes back claims under which no work was done, but which the server may hold all the same.
//!
//! A claim can reach the server after its caller was told that it failed, and a release can fail
//! to reach it. Left alone, either would put a key in doubt although nothing happened.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use onceward_core::{Expect, Record, RecordId, Swap, Token, Write};
use parking_lot::Mutex;

use crate::retry::try_once;
use crate::server::{Prospect, Server, Tried};
use crate::settings::Timeout;

pub(crate) const TAKE_BACK_INTERVAL: Duration = Duration::from_millis(100);
/// Bounds the memory in a long outage. A claim beyond it is left in doubt, which is safe.
const CLAIMS_MAX: usize = 100_000;
const CONCURRENCY: usize = 4;

#[derive(Default)]
pub(crate) struct UnusedClaims(Mutex<HashMap<Token, RecordId>>);

impl UnusedClaims {
    pub(crate) fn add(&self, token: Token, id: &RecordId) {
        let mut claims = self.0.lock();
        if claims.len() < CLAIMS_MAX {
            claims.insert(token, id.clone());
        }
    }

    /// Whether the record is one of these claims. Only a first attempt can leave no doubt behind.
    pub(crate) fn contains(&self, record: &Record) -> bool {
        record.unfinished().is_some_and(|work| work.progress.is_none())
            && record.attempt == 1
            && self.0.lock().contains_key(&record.version.token)
    }

    /// Removes the record from the server, unless it has changed since it was read.
    pub(crate) async fn take_back(&self, server: &impl Server, record: &Record) -> Tried<()> {
        let removal = Swap::new(Expect::Version(record.version), Write::Remove(record.id.clone()));
        server.swap(&removal, Prospect::Open).await.map(drop)
    }

    /// Looks for each claim on the server. It stops at the first fault, and keeps the rest.
    pub(crate) async fn take_back_all(&self, server: &impl Server, timeout: Timeout) -> Tried<()> {
        // A claim that is absent now could otherwise still arrive.
        if server.has_overdue_requests() {
            return Ok(());
        }
        let claims = self.0.lock().clone();
        let settle = |(token, id)| async move {
            let seen = try_once(server, timeout, server.load(&id)).await;
            let record = match seen {
                Ok(seen) => seen.record.filter(|record| record.version.token == token),
                // A damaged record must not hold up the others for ever.
                Err(fault) if fault.is_of_one_record() => None,
                Err(fault) => return Err(fault),
            };
            match record.filter(|record| self.contains(record)) {
                // The next pass confirms that it is gone.
                Some(record) => try_once(server, timeout, self.take_back(server, &record)).await?,
                None => drop(self.0.lock().remove(&token)),
            }
            Ok(())
        };
        stream::iter(claims).map(Ok).try_for_each_concurrent(CONCURRENCY, settle).await
    }
}
