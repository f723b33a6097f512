use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Usage;

/// A backend's state at one moment.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BackendStats {
    /// What all tenants hold.
    pub usage: Usage,
    /// The age of the oldest open claim.
    pub oldest_open_claim: Option<Duration>,
    /// Whether a write is known to be on a disk before it is answered.
    pub synced: bool,
    /// Keys that were in doubt when they expired, since the opening.
    pub doubts_expired: u64,
    /// Whether another process hosts the store.
    pub is_guest: bool,
    /// How often the store has changed hosts since this process opened it.
    pub host_changes: u64,
    /// Present for the embedded engine.
    pub engine: Option<EngineStats>,
}

/// What only the embedded engine can tell. Totals count from the opening of the store.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EngineStats {
    /// Disk blocks that the store's files take, in bytes.
    pub disk_bytes: u64,
    /// Journal groups written.
    pub groups: u64,
    /// Writes in those groups.
    pub writes: u64,
    /// Journal syncs.
    pub syncs: u64,
    /// Time spent in them.
    pub sync_time: Duration,
    /// Checkpoints committed.
    pub checkpoints: u64,
    /// Journal bytes that wait for a checkpoint.
    pub checkpoint_lag_bytes: u64,
    /// How long the oldest expired records have waited for a sweep.
    pub sweep_lag: Duration,
    /// Erased records whose bytes may still be in the journal or the archive.
    pub pending_erasures: u64,
    /// How far the wall clock has stepped ahead of the store's time.
    pub clock_lag: Duration,
}

impl EngineStats {
    /// Adds a sync of the journal that took this long.
    pub fn count_sync(&mut self, took: Duration) {
        self.syncs += 1;
        self.sync_time += took;
    }
}
