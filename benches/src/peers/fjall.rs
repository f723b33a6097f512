//! fjall with an fdatasync for each write. Striped locks make the claim atomic, which is cheaper
//! than its transactions.

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};
use tempfile::TempDir;

use super::stripes::Stripes;
use super::{BlockingRequest, OPEN, Peer, completed};

pub struct Fjall {
    records: Keyspace,
    database: Database,
    locks: Stripes,
    _directory: TempDir,
}

impl Default for Fjall {
    fn default() -> Self {
        let directory = crate::scratch();
        let database = Database::builder(&directory).open().expect("a database");
        let records =
            database.keyspace("records", KeyspaceCreateOptions::default).expect("a keyspace");
        Self { records, database, locks: Stripes::default(), _directory: directory }
    }
}

impl Peer for Fjall {
    fn for_thread(&self) -> BlockingRequest<'_> {
        Box::new(|key, result| {
            let put = |value: &[u8]| {
                self.records
                    .insert(key, value)
                    .and_then(|()| self.database.persist(PersistMode::SyncData))
                    .expect("a write")
            };
            let lock = self.locks.lock(key);
            if self.records.get(key).expect("a read").is_none() {
                put(&OPEN);
                drop(lock);
                put(&completed(result));
            }
        })
    }
}
