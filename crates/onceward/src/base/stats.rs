use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use onceward_core::BackendStats;

/// What a tenant or a store counts against its [`Quota`](crate::Quota).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Keys, including expired ones that are not swept yet.
    pub keys: u64,
    /// Bytes of keys, results, recovery points and table rows.
    pub bytes: u64,
    /// Open claims.
    pub open_claims: u64,
}

impl Usage {
    pub(crate) fn new(usage: onceward_core::Usage) -> Self {
        Self { keys: usage.keys, bytes: usage.bytes, open_claims: usage.open_claims }
    }
}

/// A snapshot of a store. Counts run from its opening, in this process. The fields from
/// `disk_bytes` on are zero unless the store is embedded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// What all tenants hold.
    pub usage: Usage,
    /// The age of the oldest open claim.
    pub oldest_open_claim: Option<Duration>,
    /// Keys that are in doubt now: their owner vanished, and nobody has finished or resolved them.
    /// Like [`Usage::keys`], it includes expired ones that are not swept yet.
    pub keys_in_doubt: u64,
    /// Of those, the keys that were [given up](crate::Store::given_up), as of the last listing by a
    /// reconciler of this process.
    pub keys_given_up: u64,
    /// Whether a write is known to be on a disk before it is answered. Not so under a weaker
    /// [`Durability`](crate::Durability), in memory, on tmpfs, or on a server that does
    /// not say that it syncs.
    pub synced: bool,
    /// Claims of a new key.
    pub claimed: u64,
    /// Claims that took over from a vanished owner.
    pub recovered: u64,
    /// Claims answered with a stored result, completed or failed, or told that it was erased.
    pub replayed: u64,
    /// Claims that found an owner at work, or a request that the HTTP layer's reconciler will finish.
    pub in_progress: u64,
    /// Claims that found a vanished owner, and did not take over.
    pub in_doubt: u64,
    /// Claims that found a key that was [turned away](crate::Status::TurnedAway), and did not take over.
    pub turned_away: u64,
    /// Keys that expired in doubt, as [`abandoned_ttl`](crate::Builder::abandoned_ttl) lets them.
    pub doubts_expired: u64,
    /// Claims with the wrong fingerprint, or the wrong type of request.
    pub mismatched: u64,
    /// Claims that ended in an error, refusals by quota included.
    pub claim_errors: u64,
    /// Results that could not be stored after their work was done.
    pub results_not_stored: u64,
    /// Requests that a route chose to run without a claim, because the store was down.
    pub unprotected: u64,
    /// Whether another process hosts this [shared](crate::Builder::multi_process) store. The fields
    /// from `disk_bytes` on are then the host's.
    pub is_guest: bool,
    /// How often the store has changed hosts.
    pub host_changes: u64,
    /// The disk space that the store's files take.
    pub disk_bytes: u64,
    /// Writes to the journal.
    pub writes: u64,
    /// Groups in which they were written. Writes in a group share one sync.
    pub groups: u64,
    /// Syncs of the journal.
    pub syncs: u64,
    /// The time spent in them.
    pub sync_time: Duration,
    /// Commits that moved writes from the journal to the archive, or freed expired records.
    pub checkpoints: u64,
    /// Bytes in the journal that wait for a checkpoint.
    pub checkpoint_lag_bytes: u64,
    /// How long the oldest expired records have waited for a sweep.
    pub sweep_lag: Duration,
    /// Erased, forgotten and purged records whose bytes may still be in the journal or the archive.
    /// All that earlier openings left count as one.
    pub pending_erasures: u64,
    /// How far the wall clock has stepped ahead since the store was opened. No key expires early
    /// because of it, but until the next opening, reads of single keys show times so much earlier.
    pub clock_lag: Duration,
}

impl Stats {
    pub(crate) fn new(counts: Counts, backend: BackendStats) -> Self {
        let engine = backend.engine.unwrap_or_default();
        let count = |event: Counted| counts.0[event as usize];
        Self {
            usage: Usage::new(backend.usage),
            oldest_open_claim: backend.oldest_open_claim,
            keys_in_doubt: backend.usage.abandoned,
            keys_given_up: 0,
            synced: backend.synced,
            claimed: count(Counted::Claimed),
            recovered: count(Counted::Recovered),
            replayed: count(Counted::Replayed),
            in_progress: count(Counted::InProgress),
            in_doubt: count(Counted::InDoubt),
            turned_away: count(Counted::TurnedAway),
            doubts_expired: backend.doubts_expired,
            mismatched: count(Counted::Mismatched),
            claim_errors: count(Counted::ClaimError),
            results_not_stored: count(Counted::ResultNotStored),
            unprotected: count(Counted::Unprotected),
            is_guest: backend.is_guest,
            host_changes: backend.host_changes,
            disk_bytes: engine.disk_bytes,
            writes: engine.writes,
            groups: engine.groups,
            syncs: engine.syncs,
            sync_time: engine.sync_time,
            checkpoints: engine.checkpoints,
            checkpoint_lag_bytes: engine.checkpoint_lag_bytes,
            sweep_lag: engine.sweep_lag,
            pending_erasures: engine.pending_erasures,
            clock_lag: engine.clock_lag,
        }
    }

    /// The share of answered claims whose key was known already, from 0 to 1.
    pub fn duplicate_share(&self) -> f64 {
        let unfinished = self.recovered + self.in_progress + self.in_doubt + self.turned_away;
        let duplicates = unfinished + self.replayed + self.mismatched;
        duplicates as f64 / (duplicates + self.claimed).max(1) as f64
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Counted {
    Claimed,
    Recovered,
    Replayed,
    InProgress,
    InDoubt,
    TurnedAway,
    Mismatched,
    ClaimError,
    ResultNotStored,
    Unprotected,
}

impl Counted {
    pub(crate) const ALL: [Self; 10] = [
        Self::Claimed,
        Self::Recovered,
        Self::Replayed,
        Self::InProgress,
        Self::InDoubt,
        Self::TurnedAway,
        Self::Mismatched,
        Self::ClaimError,
        Self::ResultNotStored,
        Self::Unprotected,
    ];
}

const COUNTERS: usize = Counted::ALL.len();

#[derive(Default)]
pub(crate) struct Counters([AtomicU64; COUNTERS]);

/// The counters at one moment.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Counts([u64; COUNTERS]);

impl Counters {
    pub(crate) fn add(&self, event: Counted) {
        self.0[event as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self) -> Counts {
        Counts(self.0.each_ref().map(|counter| counter.load(Relaxed)))
    }
}
