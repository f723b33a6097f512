//! RocksDB with a synced write-ahead log, where writers that wait together share one sync. Striped
//! locks make the claim atomic, which is cheaper than its transactions.

use rocksdb::{DB, Options, WriteOptions};
use tempfile::TempDir;

use super::stripes::Stripes;
use super::{BlockingRequest, OPEN, Peer, completed};

const BLOCK_CACHE_MB: u64 = 256;

pub struct RocksDb {
    database: DB,
    locks: Stripes,
    _directory: TempDir,
}

impl Default for RocksDb {
    fn default() -> Self {
        let directory = crate::scratch();
        let mut options = Options::default();
        options.create_if_missing(true);
        // This adds Bloom filters to the memtable and the files, which spare a new key the search.
        options.optimize_for_point_lookup(BLOCK_CACHE_MB);
        let cores = std::thread::available_parallelism().expect("the number of cores");
        options.increase_parallelism(cores.get() as i32);
        // Of the ways to write that were tried, this is the fastest with many callers. Only snapshots,
        // which are not used here, lose a promise by it.
        options.set_unordered_write(true);
        let database = DB::open(&options, &directory).expect("a database");
        Self { database, locks: Stripes::default(), _directory: directory }
    }
}

impl Peer for RocksDb {
    fn for_thread(&self) -> BlockingRequest<'_> {
        let mut synced = WriteOptions::default();
        synced.set_sync(true);
        Box::new(move |key, result| {
            let is_new = || self.database.get_pinned(key).expect("a read").is_none();
            let put = |value: &[u8]| self.database.put_opt(key, value, &synced).expect("a write");
            // A replay takes no lock, so that the callers of a hot key do not queue.
            if !is_new() {
                return;
            }
            let lock = self.locks.lock(key);
            if is_new() {
                put(&OPEN);
                drop(lock);
                put(&completed(result));
            }
        })
    }
}
