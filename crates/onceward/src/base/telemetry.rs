//! What the store reports about claims, in its stats and behind the `metrics` and `tracing`
//! features. No label comes from a caller, and no event shows a result.
#![cfg_attr(not(all(feature = "metrics", feature = "tracing")), allow(unused_variables))]

use onceward_core::{Error, RecordId};

use crate::base::stats::{Counted, Counters, Stats};

#[cfg(any(feature = "metrics", feature = "tracing"))]
use onceward_core::callback::contain;

/// The backend counts these, so the counter follows the stats.
#[cfg(feature = "metrics")]
const DOUBTS_EXPIRED: &str = "onceward_doubts_expired_total";

#[cfg(feature = "metrics")]
const HOST_CHANGES: &str = "onceward_host_changes_total";

/// Reports that the store has a new host, which may be this process.
#[cfg(unix)]
pub(crate) fn host_changed(host: onceward_core::ProcessId, is_this_process: bool) {
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!(HOST_CHANGES).increment(1));
    #[cfg(feature = "tracing")]
    contain(
        || tracing::info!(target: "onceward", host = %host, is_this_process, "the store has a new host"),
    );
}

/// Reports why a guest refuses calls, or why a host has ended a guest's connection.
#[cfg(unix)]
pub(crate) fn connection_failed(cause: &dyn std::fmt::Display) {
    #[cfg(feature = "tracing")]
    contain(
        || tracing::error!(target: "onceward", %cause, "two processes of the store cannot talk"),
    );
}

/// Reports a change that an operator has asked for through the socket, and what came of it.
#[cfg(unix)]
pub(crate) fn operator_changed(change: &str, outcome: &str) {
    #[cfg(feature = "tracing")]
    contain(
        || tracing::warn!(target: "onceward", %change, %outcome, "an operator has changed the store"),
    );
}

impl Counters {
    pub(crate) fn note_claim(&self, outcome: Counted, id: &RecordId, error: Option<&Error>) {
        self.count(outcome);
        #[cfg(feature = "tracing")]
        contain(|| match (outcome, error) {
            (_, Some(error)) => tracing::warn!(target: "onceward", ?id, %error, "a claim failed"),
            (Counted::Recovered | Counted::InDoubt, _) => {
                tracing::warn!(target: "onceward", ?id, ?outcome, "an earlier owner vanished");
            }
            (Counted::Mismatched, _) => {
                tracing::info!(target: "onceward", ?id, "a key was reused for another request");
            }
            _ => tracing::trace!(target: "onceward", ?id, ?outcome, "claim"),
        });
    }

    pub(crate) fn note_result_not_stored(&self, id: &RecordId, error: &Error) {
        self.count(Counted::ResultNotStored);
        #[cfg(feature = "tracing")]
        contain(|| {
            tracing::error!(target: "onceward", ?id, %error, "work was done, but its result was not stored");
        });
    }

    pub(crate) fn note_given_up(&self, id: &RecordId) {
        #[cfg(feature = "tracing")]
        contain(
            || tracing::error!(target: "onceward", ?id, "a key has used up its attempts, and stays in doubt"),
        );
    }

    pub(crate) fn count(&self, event: Counted) {
        self.add(event);
        #[cfg(feature = "metrics")]
        contain(|| counter(event).increment(1));
    }
}

/// A literal label lets the macro build and hash its key once.
#[cfg(feature = "metrics")]
fn counter(event: Counted) -> metrics::Counter {
    use metrics::counter;
    match event {
        Counted::Claimed => counter!("onceward_claims_total", "outcome" => "claimed"),
        Counted::Recovered => counter!("onceward_claims_total", "outcome" => "recovered"),
        Counted::Replayed => counter!("onceward_claims_total", "outcome" => "replayed"),
        Counted::InProgress => counter!("onceward_claims_total", "outcome" => "in_progress"),
        Counted::InDoubt => counter!("onceward_claims_total", "outcome" => "in_doubt"),
        Counted::TurnedAway => counter!("onceward_claims_total", "outcome" => "turned_away"),
        Counted::Mismatched => counter!("onceward_claims_total", "outcome" => "mismatched"),
        Counted::ClaimError => counter!("onceward_claims_total", "outcome" => "error"),
        Counted::ResultNotStored => counter!("onceward_results_not_stored_total"),
        Counted::Unprotected => counter!("onceward_unprotected_total"),
    }
}

/// Makes each counter exist at zero, so that an alert on its increase sees the first event.
pub(crate) fn register_counters() {
    #[cfg(feature = "metrics")]
    for event in Counted::ALL {
        contain(|| counter(event).increment(0));
    }
    #[cfg(feature = "metrics")]
    for name in [DOUBTS_EXPIRED, HOST_CHANGES] {
        contain(|| metrics::counter!(name).increment(0));
    }
}

pub(crate) fn set_gauges(stats: &Stats) {
    // The recorder may have been installed after the store was opened.
    register_counters();
    #[cfg(feature = "metrics")]
    contain(|| metrics::counter!(DOUBTS_EXPIRED).absolute(stats.doubts_expired));
    #[cfg(feature = "metrics")]
    for (name, value) in [
        ("onceward_keys", stats.usage.keys as f64),
        ("onceward_keys_in_doubt", stats.keys_in_doubt as f64),
        ("onceward_keys_given_up", stats.keys_given_up as f64),
        ("onceward_stored_bytes", stats.usage.bytes as f64),
        ("onceward_disk_bytes", stats.disk_bytes as f64),
        ("onceward_open_claims", stats.usage.open_claims as f64),
        (
            "onceward_oldest_open_claim_seconds",
            stats.oldest_open_claim.unwrap_or_default().as_secs_f64(),
        ),
        ("onceward_duplicate_share", stats.duplicate_share()),
        ("onceward_checkpoint_lag_bytes", stats.checkpoint_lag_bytes as f64),
        ("onceward_sweep_lag_seconds", stats.sweep_lag.as_secs_f64()),
        ("onceward_pending_erasures", stats.pending_erasures as f64),
        ("onceward_clock_lag_seconds", stats.clock_lag.as_secs_f64()),
        ("onceward_synced", u8::from(stats.synced).into()),
    ] {
        contain(|| metrics::gauge!(name).set(value));
    }
}
