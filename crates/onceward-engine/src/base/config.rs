use std::sync::Arc;
use std::time::Duration;

use onceward_core::{Clock, EncryptionMark, Quota, Result, SystemClock, random_u64};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::identity::Identity;

/// When a write is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Durability {
    /// After it is on the disk.
    Synced,
    /// The same, but a result that may be unsynced is answered once the operating system has it.
    ClaimsSynced,
    /// After the operating system has it. The journal is synced at this interval.
    Relaxed(Duration),
}

impl Durability {
    /// Whether it syncs at least as much as `other`.
    pub fn covers(self, other: Self) -> bool {
        match (self, other) {
            (Self::Relaxed(own), Self::Relaxed(other)) => own <= other,
            (Self::Synced, _) | (_, Self::Relaxed(_)) => true,
            _ => self == other,
        }
    }
}

/// Whether other processes may have the store open, as guests of the one that holds its lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// The store is refused while one has.
    Exclusive,
    /// Their claims stay open.
    Shared,
    /// The same for a guest that takes over, which refuses any store but this one.
    TakingOver(Identity),
}

/// Who does the background work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// The engine's own threads.
    Own,
    /// Each call's own, so that it has its answer when it returns. Only files in memory are quick
    /// enough for that. The engine's threads still do what no call waits for.
    Callers,
    /// The caller, through [`Engine::run`](crate::Engine::run), which makes a run repeatable.
    Manual,
}

/// What opening does about a directory without a store, and how closely it looks at one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// Creates a store if there is none.
    CreateIfMissing,
    /// Refuses a directory without a store.
    Existing,
    /// As `Existing`, and has redb check each of its pages.
    ExistingChecked,
}

/// An engine's settings.
#[derive(Clone)]
pub struct Config {
    /// When a write is answered.
    pub durability: Durability,
    /// Who does the background work.
    pub threads: Threads,
    /// What to do about a missing store.
    pub opening: Opening,
    /// Whether other processes may have the store open.
    pub sharing: Sharing,
    /// How long to wait for another holder of the directory.
    pub lock_wait: Duration,
    /// The size of the journal's ring. One write may take half of it. It never shrinks.
    pub journal_bytes: u64,
    /// Disk space set aside so that admitted claims complete on a full disk. It grows while writes
    /// need more.
    pub reserve_bytes: u64,
    /// An archive file takes no more records once it has this size. It is 128 MiB at most.
    pub file_bytes_max: u64,
    /// The size of redb's page cache.
    pub cache_bytes: usize,
    /// The most that one transaction may write to the callers' tables.
    pub transaction_bytes_max: usize,
    /// The cap on the whole store.
    pub cap: Quota,
    /// Whether expired records are swept without being asked.
    pub background_sweep: bool,
    /// Whether upkeep rewrites files, to give space back and to erase.
    pub cleans: bool,
    /// Whether opening takes the expiry off keys in doubt, which earlier formats gave them.
    pub keeps_doubts: bool,
    /// What to do about the mark that makes the store refuse clear text.
    pub encryption_mark: EncryptionMark,
    /// How many shards there are: a power of two, up to 256.
    pub shards: usize,
    /// The hash bits that count. Tests clear most, to force collisions.
    pub hash_mask: u64,
    /// The source of time.
    pub clock: Arc<dyn Clock>,
    /// Replaces the system's randomness, to make a run repeatable.
    pub seed: Option<u64>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            durability: Durability::Synced,
            threads: Threads::Own,
            opening: Opening::CreateIfMissing,
            sharing: Sharing::Exclusive,
            lock_wait: Duration::ZERO,
            journal_bytes: 12 << 20,
            reserve_bytes: 16 << 20,
            file_bytes_max: 128 << 20,
            cache_bytes: 16 << 20,
            transaction_bytes_max: 1 << 20,
            cap: Quota::default(),
            background_sweep: true,
            cleans: true,
            keeps_doubts: false,
            encryption_mark: EncryptionMark::Leave,
            // Enough that one shard's index grows without a pause, few enough to stay in cache.
            shards: 256,
            hash_mask: u64::MAX,
            clock: Arc::new(SystemClock),
            seed: None,
        }
    }
}

impl Config {
    pub(crate) fn random(&self, purpose: &str) -> Result<u64> {
        self.seed.map_or_else(random_u64, |seed| {
            Ok(XxHash3_64::oneshot_with_seed(seed, purpose.as_bytes()))
        })
    }
}
