//! The tasks that run in the background for as long as a store is open.

use std::sync::Weak;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use onceward_core::callback::contain;
use onceward_core::{EncryptionMark, Result, Scan};

use crate::client::Client;
use crate::doubts;
use crate::server::Server;
use crate::unused_claims::TAKE_BACK_INTERVAL;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const MARK_INTERVAL: Duration = Duration::from_secs(10);
const KEEP_DOUBTS_DELAY: Duration = Duration::from_secs(10);
/// This is well below the week for which earlier releases keep a key in doubt.
const KEEP_DOUBTS_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// After each page of that listing, the task rests this many times as long as the page took.
const KEEP_DOUBTS_REST_PER_PAGE: u32 = 9;

pub(crate) async fn sweep_regularly<S: Server>(client: Weak<Client<S>>) -> Result<()> {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(client) = client.upgrade().filter(|client| !client.closed.load(SeqCst)) else {
            return Ok(());
        };
        if let Err(error) = client.sweep().await {
            contain(|| tracing::warn!(target: "onceward", %error, "a sweep failed"));
        }
    }
}

/// Another replica may start or stop encrypting at any time.
pub(crate) async fn read_mark_regularly<S: Server>(client: Weak<Client<S>>) {
    loop {
        tokio::time::sleep(MARK_INTERVAL).await;
        let Some(client) = client.upgrade().filter(|client| !client.closed.load(SeqCst)) else {
            return;
        };
        let _tried_again = client.apply_mark(EncryptionMark::Leave).await;
    }
}

/// Removes the expiry from keys in doubt. It repeats, because replicas of an earlier release may
/// still write such keys while they are being replaced.
pub(crate) async fn keep_doubts_regularly<S: Server>(client: Weak<Client<S>>) {
    let (mut next, mut pause) = (None, KEEP_DOUBTS_DELAY);
    loop {
        tokio::time::sleep(pause).await;
        let Some(client) = client.upgrade().filter(|client| !client.closed.load(SeqCst)) else {
            return;
        };
        let scan = next.take().unwrap_or(Scan { unfinished_only: true, ..Scan::default() });
        let began = Instant::now();
        pause = match doubts::keep_page(&client.server, client.timeout, scan).await {
            Ok(None) => KEEP_DOUBTS_INTERVAL,
            Ok(more) => {
                next = more;
                began.elapsed() * KEEP_DOUBTS_REST_PER_PAGE
            }
            Err(error) => {
                contain(
                    || tracing::warn!(target: "onceward", %error, "cannot look for keys in doubt that would expire"),
                );
                KEEP_DOUBTS_INTERVAL / 24
            }
        };
    }
}

pub(crate) async fn take_back_regularly<S: Server>(client: Weak<Client<S>>) {
    loop {
        tokio::time::sleep(TAKE_BACK_INTERVAL).await;
        let Some(client) = client.upgrade().filter(|client| !client.closed.load(SeqCst)) else {
            return;
        };
        let _tried_again = client.unused_claims.take_back_all(&client.server, client.timeout).await;
    }
}
