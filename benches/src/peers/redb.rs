//! redb with a durable transaction for each write.

use redb::{Database, ReadableTable, Table, TableDefinition};
use tempfile::TempDir;

use super::{BlockingRequest, OPEN, Peer, completed};

const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

pub struct Redb {
    database: Database,
    _directory: TempDir,
}

impl Default for Redb {
    fn default() -> Self {
        let directory = crate::scratch();
        Self {
            database: Database::create(directory.path().join("redb")).expect("a database"),
            _directory: directory,
        }
    }
}

impl Redb {
    /// Runs `write` in a transaction, and commits it if `write` says that it wrote.
    pub fn transact(
        &self,
        write: impl FnOnce(&mut Table<'_, &[u8], &[u8]>) -> redb::Result<bool>,
    ) -> bool {
        let transaction = self.database.begin_write().expect("a transaction");
        let wrote = write(&mut transaction.open_table(RECORDS).expect("a table")).expect("a write");
        if wrote {
            transaction.commit().expect("a commit");
        }
        wrote
    }
}

impl Peer for Redb {
    fn for_thread(&self) -> BlockingRequest<'_> {
        Box::new(|key, result| {
            let key = key.as_slice();
            if self.transact(|table| {
                Ok(table.get(key)?.is_none() && table.insert(key, OPEN.as_slice())?.is_none())
            }) {
                self.transact(|table| {
                    Ok(table.insert(key, completed(result).as_slice())?.is_some())
                });
            }
        })
    }
}
