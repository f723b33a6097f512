use std::time::Duration;

use onceward::{Durability, Store};
use onceward_benches::keys::{Mix, Ttls};
use onceward_benches::load::{Callers, Measured};
use onceward_benches::peers::Peer;
use onceward_benches::peers::ceiling::{Ceiling, Writes};
use onceward_benches::peers::fjall::Fjall;
use onceward_benches::peers::onceward::Onceward;
use onceward_benches::peers::redb::Redb;
use onceward_benches::peers::redis::{AppendFsync, Redis};
#[cfg(feature = "rocksdb")]
use onceward_benches::peers::rocksdb::RocksDb;
use onceward_benches::peers::sqlite::Sqlite;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    Synced,
    ClaimsSynced,
    Relaxed,
    RedisAlways,
    RedisEverySecond,
    RocksDb,
    Sqlite,
    Redb,
    Fjall,
    Ceiling,
    UnsyncedCeiling,
}

impl Contender {
    /// With its durability.
    pub fn name(self) -> &'static str {
        match self {
            Self::Synced => "onceward, synced",
            Self::ClaimsSynced => {
                "onceward, claims synced (weaker: a power cut can leave an answered key in doubt)"
            }
            Self::Relaxed => "onceward, relaxed (can lose a second)",
            Self::RedisAlways => "Redis, appendfsync always",
            Self::RedisEverySecond => "Redis, everysec (can lose a second)",
            Self::RocksDb => "RocksDB, synced log, a thread a caller",
            Self::Sqlite => "SQLite, WAL, synchronous=FULL",
            Self::Redb => "redb, a synced transaction a write",
            Self::Fjall => "fjall, a sync a write",
            Self::Ceiling => "two bare writes and syncs",
            Self::UnsyncedCeiling => "two bare writes, never synced",
        }
    }

    /// The Redis that promises as much.
    pub fn rival(self) -> Option<Self> {
        match self {
            Self::Synced => Some(Self::RedisAlways),
            Self::Relaxed | Self::UnsyncedCeiling => Some(Self::RedisEverySecond),
            _ => None,
        }
    }

    pub fn is_built(self) -> bool {
        self != Self::RocksDb || cfg!(feature = "rocksdb")
    }

    /// RocksDB's calls block, and it can only group the writes of threads that wait together.
    pub fn callers(self, wanted: Callers) -> Callers {
        match (self, wanted) {
            (Self::RocksDb, Callers::Tasks(count)) => Callers::Threads(count),
            _ => wanted,
        }
    }

    pub fn among(self, figures: &[(Self, Measured)]) -> Option<Measured> {
        figures.iter().find(|(contender, _)| *contender == self).map(|(_, measured)| *measured)
    }

    pub fn start(self, ttls: Ttls) -> Box<dyn Peer> {
        let onceward = |durability| {
            let mut peer = Onceward::new(Store::builder().durability(durability));
            peer.ttls = ttls;
            Box::new(peer)
        };
        let redis = |fsync| {
            let mut peer = Redis::start(fsync);
            peer.ttls = ttls;
            Box::new(peer)
        };
        match self {
            Self::Synced => onceward(Durability::Synced),
            Self::ClaimsSynced => onceward(Durability::ClaimsSynced),
            Self::Relaxed => onceward(Durability::Relaxed(Duration::from_secs(1))),
            Self::RedisAlways => redis(AppendFsync::Always),
            Self::RedisEverySecond => redis(AppendFsync::EverySecond),
            #[cfg(feature = "rocksdb")]
            Self::RocksDb => Box::<RocksDb>::default(),
            #[cfg(not(feature = "rocksdb"))]
            Self::RocksDb => unreachable!("a store that is not built is never chosen"),
            Self::Sqlite => Box::<Sqlite>::default(),
            Self::Redb => Box::<Redb>::default(),
            Self::Fjall => Box::<Fjall>::default(),
            Self::Ceiling => Box::new(Ceiling::new(Writes::Synced)),
            Self::UnsyncedCeiling => Box::new(Ceiling::new(Writes::Unsynced)),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub what: &'static str,
    pub callers: Callers,
    pub mix: Mix,
    pub result_bytes: usize,
    pub ttls: Ttls,
    /// Whether the replayed keys have left onceward's memory.
    pub archived: bool,
    pub contenders: &'static [Contender],
}

impl Scenario {
    pub fn name(&self) -> String {
        format!("{}, {}", self.what, self.callers)
    }

    pub fn is_headline(&self) -> bool {
        self.what == FRESH.what
    }
}

const FRESH: Scenario = Scenario {
    what: "fresh keys",
    callers: Callers::Threads(64),
    mix: Mix::Fresh,
    result_bytes: 256,
    ttls: Ttls::Day,
    archived: false,
    contenders: &[Contender::Synced, Contender::RedisAlways],
};

pub const SWEEP_CALLERS: [Callers; 6] = {
    use Callers::{Tasks, Threads};
    [Threads(1), Tasks(4), Tasks(16), Tasks(64), Tasks(256), Tasks(1024)]
};

pub fn sweep() -> Vec<Scenario> {
    use Contender::{ClaimsSynced, RedisAlways, RocksDb, Synced};
    let new = Scenario { contenders: &[Synced, ClaimsSynced, RedisAlways, RocksDb], ..FRESH };
    let hot = Scenario { what: "replays of 8 hot keys", mix: Mix::Replays(8), ..new };
    [new, hot]
        .into_iter()
        .flat_map(|keys| SWEEP_CALLERS.map(|callers| Scenario { callers, ..keys }))
        .collect()
}

pub fn workloads() -> Vec<Scenario> {
    use Callers::{Paced, Tasks, Threads};
    use Contender::{
        Ceiling, Fjall, Redb, RedisAlways, RedisEverySecond, Relaxed, RocksDb, Sqlite, Synced,
        UnsyncedCeiling,
    };
    let everyone = &[
        Synced,
        RedisAlways,
        RocksDb,
        Sqlite,
        Redb,
        Fjall,
        Relaxed,
        RedisEverySecond,
        Ceiling,
        UnsyncedCeiling,
    ];
    vec![
        Scenario { callers: Threads(1), contenders: everyone, ..FRESH },
        Scenario { contenders: &everyone[..8], ..FRESH },
        Scenario { callers: Tasks(64), ..FRESH },
        Scenario {
            callers: Tasks(1024),
            contenders: &[Synced, RedisAlways, Relaxed, RedisEverySecond],
            ..FRESH
        },
        Scenario { what: "expiry running", callers: Tasks(64), ttls: Ttls::Second, ..FRESH },
        Scenario { what: "expiry running", callers: Tasks(1024), ttls: Ttls::Second, ..FRESH },
        Scenario { what: "spread TTLs", callers: Tasks(64), ttls: Ttls::Spread, ..FRESH },
        Scenario { what: "spread TTLs", callers: Tasks(1024), ttls: Ttls::Spread, ..FRESH },
        Scenario { what: "fixed arrival rate", callers: Paced(10_000), ..FRESH },
        Scenario { what: "4 KiB results", result_bytes: 4 << 10, ..FRESH },
        Scenario { what: "64 KiB results", result_bytes: 64 << 10, ..FRESH },
        Scenario { what: "64 KiB results", callers: Tasks(64), result_bytes: 64 << 10, ..FRESH },
        Scenario { what: "retry storm", mix: Mix::RetryStorm, ..FRESH },
        Scenario { what: "one hot key", mix: Mix::Replays(1), ..FRESH },
        Scenario {
            what: "replays of recent keys",
            callers: Threads(2),
            mix: Mix::Replays(1000),
            ..FRESH
        },
        Scenario {
            what: "replays of recent keys",
            callers: Tasks(64),
            mix: Mix::Replays(1000),
            ..FRESH
        },
        Scenario {
            what: "replays from the archive",
            callers: Threads(2),
            mix: Mix::Replays(300_000),
            archived: true,
            ..FRESH
        },
        Scenario {
            what: "replays from the archive",
            callers: Tasks(64),
            mix: Mix::Replays(300_000),
            archived: true,
            ..FRESH
        },
    ]
}
