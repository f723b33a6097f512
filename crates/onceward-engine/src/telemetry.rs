//! What the engine reports behind the `metrics` and `tracing` features.
#![cfg_attr(not(all(feature = "metrics", feature = "tracing")), allow(unused_variables))]

use std::time::Duration;

use onceward_core::Error;

pub(crate) fn group_written(writes: usize) {
    #[cfg(feature = "metrics")]
    onceward_core::callback::contain(|| {
        metrics::histogram!("onceward_group_writes").record(writes as f64)
    });
}

pub(crate) fn synced(took: Duration) {
    #[cfg(feature = "metrics")]
    onceward_core::callback::contain(|| metrics::histogram!("onceward_sync_seconds").record(took));
}

pub(crate) fn recovered(replayed_writes: usize, abandoned_claims: usize) {
    #[cfg(feature = "tracing")]
    onceward_core::callback::contain(
        || tracing::info!(target: "onceward", replayed_writes, abandoned_claims, "store opened"),
    );
}

pub(crate) fn checkpointed(writes: usize, swept: u64) {
    #[cfg(feature = "tracing")]
    onceward_core::callback::contain(
        || tracing::debug!(target: "onceward", writes, swept, "checkpoint committed"),
    );
}

pub(crate) fn swept_damage(records: usize) {
    #[cfg(feature = "tracing")]
    onceward_core::callback::contain(
        || tracing::error!(target: "onceward", records, "an expired block was damaged: verify the store"),
    );
}

pub(crate) fn disk_full() {
    #[cfg(feature = "tracing")]
    onceward_core::callback::contain(
        || tracing::error!(target: "onceward", "the disk is full: new claims are refused"),
    );
}

pub(crate) fn stopped(cause: &Error) {
    #[cfg(feature = "tracing")]
    onceward_core::callback::contain(
        || tracing::error!(target: "onceward", error = %cause, "store stopped"),
    );
}
