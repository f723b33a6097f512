//! The long-term home of records: blocks in redb, ordered by expiry.
//!
//! redb checks nothing on read, so every row carries a checksum, and its panics are caught.

mod block;
mod contained;
mod page;
mod reserve;
mod row;
mod snapshot;
mod storage;
mod update;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

pub(crate) use block::{Block, BlockKey, Encoded, Packer, Summary};
use contained::Contained;
use onceward_core::{Error, Result, Timestamp};
use redb::{Database, ReadableDatabase, TableDefinition};
pub(crate) use reserve::{FreePages, Reserve};
use serde::{Deserialize, Serialize};
pub(crate) use snapshot::Snapshot;
pub(crate) use storage::{Pace, Storage};
pub(crate) use update::Update;

use crate::fault::{closed, damaged};
use crate::journal::{Position, Ring};
use crate::shard::HashSeed;

const META: TableDefinition<u128, &[u8]> = TableDefinition::new("meta");
const DIRECTORY: TableDefinition<u128, &[u8]> = TableDefinition::new("directory");
const BLOCKS: TableDefinition<u128, &[u8]> = TableDefinition::new("blocks");
const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");

/// The archive's one row about itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub(crate) hash_seed: HashSeed,
    /// Counts commits.
    pub(crate) checkpoint: u64,
    pub(crate) ring: Ring,
    /// The archive holds every journal entry before this, and none after.
    pub(crate) cut: Position,
    /// The store's time, which never goes back, even across openings.
    pub(crate) time: Timestamp,
    pub(crate) next_block: u64,
    pub(crate) records: u64,
    /// Sums of row checksums, which reveal a row that is missing or stale.
    pub(crate) directory_digest: u64,
    pub(crate) rows_digest: u64,
    pub(crate) stored_bytes: u64,
    pub(crate) peak_stored_bytes: u64,
}

impl Meta {
    pub(crate) fn empty(hash_seed: HashSeed, ring: Ring, time: Timestamp) -> Self {
        Self {
            hash_seed,
            checkpoint: 0,
            ring,
            cut: Position::default(),
            time,
            next_block: 0,
            records: 0,
            directory_digest: 0,
            rows_digest: 0,
            stored_bytes: 0,
            peak_stored_bytes: 0,
        }
    }
}

/// An error inside the archive.
pub(crate) enum Fault {
    /// One of our own checks failed. redb can go on.
    Check(String),
    Redb(redb::Error),
    Other(Error),
}

macro_rules! from_redb {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for Fault {
            fn from(error: redb::$error) -> Self {
                Self::Redb(error.into())
            }
        }
    )*};
}
from_redb!(StorageError, TableError, TransactionError, CommitError, DatabaseError);

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(crate) struct Archive {
    /// `None` only while it is dropped.
    database: Option<Database>,
    storage: Arc<Storage>,
}

impl Archive {
    pub(crate) fn open(storage: Storage, cache_bytes: usize, check_pages: bool) -> Result<Self> {
        let mut archive = Self { database: None, storage: Arc::new(storage) };
        let database = archive.guard(|| {
            let mut builder = Database::builder();
            builder.set_cache_size(cache_bytes).set_check_integrity_on_open(check_pages);
            Ok(builder.create_with_backend(storage::Backend(archive.storage.clone()))?)
        })?;
        archive.database = Some(database);
        Ok(archive)
    }

    pub(crate) fn path(&self) -> &Path {
        self.storage.path()
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    fn database(&self) -> &Database {
        self.database.as_ref().expect("set from open until drop")
    }

    /// Runs a call into redb. After a fault of redb's own, the archive takes no more calls.
    fn guard<T>(&self, call: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
        self.storage.check()?;
        let error = match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(Fault::Check(what))) => return Err(damaged(self.path(), what)),
            Ok(Err(Fault::Other(error))) => return Err(error),
            Ok(Err(Fault::Redb(error))) => damaged(self.path(), error),
            Err(panic) => damaged(
                self.path(),
                format!("redb panicked: {}", onceward_core::callback::panic_message(&*panic)),
            ),
        };
        // If the cause was a failed I/O call, the storage has latched it, and returns that.
        Err(self.storage.fail(error))
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot<'_>> {
        self.guard(|| Ok(Snapshot::new(self, self.database().begin_read()?)))
    }

    /// The only way to write. `meta` is stored with the changes, as the next checkpoint.
    pub(crate) fn commit<T>(
        &self,
        meta: &mut Meta,
        changes: impl FnOnce(&mut Update<'_>) -> Result<T, Fault>,
    ) -> Result<T> {
        self.guard(|| {
            let mut transaction = Contained::new(self.database().begin_write()?);
            // One commit without this would cost a walk of the whole file after a crash.
            transaction.set_quick_repair(true);
            let mut update = Update::new(&transaction, meta)?;
            let value = page::with_own_rows(|| changes(&mut update))?;
            update.finish()?;
            transaction.into_inner().commit()?;
            Ok(value)
        })
    }

    /// Lets no more I/O through. Every commit is complete in itself, so redb's own closing, which
    /// would write to a file that may be damaged or full, is not needed.
    pub(crate) fn close(&self) {
        self.storage.fail(closed());
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        self.close();
        let _ = catch_unwind(AssertUnwindSafe(|| drop(self.database.take())));
    }
}
