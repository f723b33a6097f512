//! What the engine reports behind the `metrics` and `tracing` features.
#![cfg_attr(not(all(feature = "metrics", feature = "tracing")), allow(unused_variables))]

use std::time::Duration;

use onceward_core::{Error, RecordId, Timestamp};

macro_rules! log {
    ($level:ident, $($event:tt)*) => {
        #[cfg(feature = "tracing")]
        onceward_core::callback::contain(|| tracing::$level!(target: "onceward", $($event)*));
    };
}

macro_rules! observe {
    ($histogram:literal, $value:expr) => {
        #[cfg(feature = "metrics")]
        onceward_core::callback::contain(|| metrics::histogram!($histogram).record($value));
    };
}

pub(crate) fn group_written(writes: u64) {
    observe!("onceward_group_writes", writes as f64);
}

pub(crate) fn synced(took: Duration) {
    observe!("onceward_sync_seconds", took);
}

pub(crate) fn recovered(replayed_writes: usize, abandoned_claims: usize) {
    log!(info, replayed_writes, abandoned_claims, "store opened");
}

pub(crate) fn migrating(records_done: u64, records: u64) {
    log!(info, records_done, records, "migrating the store from format 1");
}

pub(crate) fn migrated() {
    log!(info, "the store was migrated from format 1");
}

pub(crate) fn checkpointed(writes: usize) {
    log!(debug, writes, "checkpoint committed");
}

pub(crate) fn swept(records: u64) {
    log!(debug, records, "expired records freed");
}

pub(crate) fn cleaning_failed(cause: &Error) {
    log!(error, error = %cause, "a file cannot be rewritten, and keeps its dead and erased bytes");
}

/// `id` is absent if the record cannot be read.
pub(crate) fn doubt_expired(id: Option<&RecordId>) {
    log!(error, ?id, "a key expired in doubt: a retry will run its work again");
}

pub(crate) fn backup_opened(taken_at: Timestamp, now: Timestamp) {
    let lacks_seconds = Duration::from(now.since(taken_at)).as_secs();
    let lacks_since_unix_seconds = Duration::from_micros(taken_at.as_micros()).as_secs();
    log!(
        warn,
        lacks_since_unix_seconds,
        lacks_seconds,
        "this store is a backup, and lacks the keys stored since it was taken: their retries run \
         again, with the same downstream keys"
    );
}

pub(crate) fn disk_full() {
    log!(error, "the disk is full: new claims are refused");
}

pub(crate) fn stopped(cause: &Error) {
    log!(error, error = %cause, "store stopped");
}
