//! SQLite in WAL mode with `synchronous=FULL` and prepared statements. It has one writer at a
//! time, so one connection behind a lock beats many that retry on SQLITE_BUSY.

use parking_lot::Mutex;
use rusqlite::Connection;
use tempfile::TempDir;

use super::{BlockingRequest, OPEN, Peer, completed};

pub struct Sqlite {
    connection: Mutex<Connection>,
    _directory: TempDir,
}

impl Default for Sqlite {
    fn default() -> Self {
        let directory = crate::scratch();
        let connection = Connection::open(directory.path().join("sqlite")).expect("a database");
        let set_up = "PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-65536;
                      CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID";
        connection.execute_batch(set_up).expect("a table");
        Self { connection: Mutex::new(connection), _directory: directory }
    }
}

impl Peer for Sqlite {
    fn for_thread(&self) -> BlockingRequest<'_> {
        Box::new(|key, result| {
            let write = |sql, value: &[u8]| {
                self.connection
                    .lock()
                    .prepare_cached(sql)
                    .and_then(|mut statement| statement.execute((key, value)))
                    .expect("a write")
            };
            if write("INSERT INTO records VALUES (?1, ?2) ON CONFLICT DO NOTHING", &OPEN) == 1 {
                write("UPDATE records SET value = ?2 WHERE key = ?1", &completed(result));
            }
        })
    }
}
