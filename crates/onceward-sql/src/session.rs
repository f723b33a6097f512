//! The settings that the store's statements need, whatever the database's defaults.

use std::sync::Arc;
use std::time::Duration;

use onceward_remote::Timeout;

/// Has a commit wait until the server and its synchronous standbys have synced it. The setting is
/// made even if it has that value already, because a reload changes only what was never set.
pub(crate) fn durable_commit(is_local: bool) -> String {
    format!(
        "set_config('synchronous_commit', CASE current_setting('synchronous_commit') \
         WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, {is_local})"
    )
}

/// SQL that applies the store's settings: once for a connection that is its own, or around each
/// statement on one that others use too.
#[derive(Clone, Debug)]
pub struct Session {
    /// For a connection of the store's own.
    pub set_up: Arc<str>,
    /// Starts a transaction whose settings end with it.
    pub begin: Arc<str>,
    /// Ends that transaction.
    pub commit: Arc<str>,
    /// How long getting a connection may take.
    pub connect_timeout: Duration,
    /// The comment that starts each statement of this store, and no other's.
    pub(crate) tag: String,
}

impl Session {
    pub(crate) fn new(timeout: Timeout) -> Self {
        let (tag, try_ms) = (
            format!("/* onceward {:016x} */", fastrand::u64(..)),
            timeout.for_one_try().as_millis(),
        );
        // The server gives up on a statement when the store does. A plan that was made while the
        // table was small must still use the index once it is large. Only a warning tells of a
        // cancelled wait for a standby.
        let set = |verb| {
            format!(
                "{verb} statement_timeout = {try_ms}; {verb} enable_seqscan = off; {verb} jit = off; \
                 {verb} client_min_messages = warning"
            )
        };
        // A swap must see the newest row.
        let set_up = format!(
            "SET default_transaction_isolation = 'read committed'; {}; SELECT {}",
            set("SET"),
            durable_commit(false)
        );
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; {}; \
             SET LOCAL idle_in_transaction_session_timeout = {try_ms}; SELECT {}",
            set("SET LOCAL"),
            durable_commit(true)
        );
        Self {
            set_up: set_up.into(),
            begin: begin.into(),
            commit: format!("{tag} COMMIT").into(),
            connect_timeout: timeout.for_one_try(),
            tag,
        }
    }
}
