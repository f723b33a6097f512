//! fjall with an fdatasync for each write. Striped locks make the claim atomic, which is cheaper
//! than its transactions.

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{BlockingRequest, OPEN, Peer, completed};

pub struct Fjall {
    records: Keyspace,
    database: Database,
    locks: Vec<Mutex<()>>,
    _directory: TempDir,
}

impl Default for Fjall {
    fn default() -> Self {
        let directory = crate::scratch();
        let database = Database::builder(&directory).open().expect("a database");
        let records =
            database.keyspace("records", KeyspaceCreateOptions::default).expect("a keyspace");
        Self {
            records,
            database,
            locks: (0..1 << 16).map(|_| Mutex::new(())).collect(),
            _directory: directory,
        }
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
            let lock = self.locks[usize::from(u16::from_le_bytes([key[0], key[1]]))].lock();
            if self.records.get(key).expect("a read").is_none() {
                put(&OPEN);
                drop(lock);
                put(&completed(result));
            }
        })
    }
}
