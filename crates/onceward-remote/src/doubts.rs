//! Keys in doubt that have an expiry.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use onceward_core::callback::contain;
use onceward_core::{Expect, RecordId, Result, Scan, Swap, Write, rules};

use crate::retry::Tries;
use crate::server::{Prospect, Server};
use crate::settings::Timeout;

/// Counts the keys in doubt that this replica has removed after their expiry.
#[derive(Default)]
pub struct ExpiredDoubts(AtomicU64);

impl ExpiredDoubts {
    /// Logs and counts one.
    pub fn note(&self, id: &RecordId) {
        self.0.fetch_add(1, Relaxed);
        contain(
            || tracing::error!(target: "onceward", ?id, "a key expired in doubt: a retry will run its work again"),
        );
    }

    /// How many there were.
    pub fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Takes the expiry off the keys in doubt that an earlier format, or an earlier setting, stored.
/// It does one page, and returns the scan for the next.
pub(crate) async fn keep_page(
    server: &impl Server,
    timeout: Timeout,
    scan: Scan,
) -> Result<Option<Scan>> {
    let page = Tries::starting_now(timeout).run(server, || server.scan(&scan)).await?;
    for record in &page.records {
        let Some(kept) = rules::keep_until_settled(record, page.now) else { continue };
        let swap = Swap::new(Expect::Version(record.version), Write::Restore(kept));
        Tries::starting_now(timeout).run(server, || server.swap(&swap, Prospect::Open)).await?;
    }
    Ok(page.next.map(|next| Scan { after: Some(next), ..scan }))
}
