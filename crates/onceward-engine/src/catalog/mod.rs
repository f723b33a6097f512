//! What is small or changes, in redb: the list of archive files, the directory of their records,
//! the open claims, and the callers' tables.
//!
//! redb checks nothing on read, so every row carries a checksum, and its panics are caught.

mod contained;
mod page;
mod rewrite;
mod row;
mod snapshot;
mod storage;
mod update;
pub(crate) mod v1;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use contained::Contained;
use onceward_core::callback::panic_message;
use onceward_core::{Blob, Error, Result};
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadableDatabase, TableDefinition};
pub(crate) use rewrite::Rewrite;
pub(crate) use snapshot::Snapshot;
pub(crate) use storage::Storage;
pub(crate) use update::Update;

use crate::base::config::{Config, Opening};
use crate::base::fault::{closed, damaged};
use crate::format::meta::Meta;

pub(crate) const CATALOG: &str = "catalog";
/// A catalog that a migration, a compaction or a rewrite is writing.
pub(crate) const NEW_CATALOG: &str = "catalog.new";

pub(crate) const PAGE_BYTES: u64 = 4096;

const META: TableDefinition<u128, &[u8]> = TableDefinition::new("meta");

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Table {
    /// A `FileInfo` for each archive file, by its number.
    Files,
    /// A `DirectoryRow` for each run of archived records, by its first location.
    Directory,
    /// The claims that were open at the last checkpoint, by their ids.
    Claims,
    /// The callers' own rows.
    Rows,
}

impl Table {
    pub(crate) const ALL: [Self; 4] = [Self::Files, Self::Directory, Self::Claims, Self::Rows];

    fn name(self) -> &'static str {
        ["files", "directory", "claims", "rows"][self as usize]
    }

    fn definition(self) -> TableDefinition<'static, &'static [u8], &'static [u8]> {
        TableDefinition::new(self.name())
    }
}

/// About what a row takes in a tree whose pages are full. A large row gets pages of its own.
pub(crate) fn row_bytes(key: &[u8], value: &[u8]) -> u64 {
    match (key.len() + value.len() + 16) as u64 {
        small if small <= PAGE_BYTES / 2 => PAGE_BYTES / (PAGE_BYTES / small),
        large => large.next_power_of_two(),
    }
}

/// An error inside the catalog.
enum Fault {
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

pub(crate) struct Catalog {
    /// A [`Rewrite`] puts another in its place. Snapshots keep theirs.
    file: RwLock<Arc<CatalogFile>>,
    /// While a rewrite runs, the rows that commits have changed since its last step.
    changed: Mutex<Option<BTreeSet<(Table, Blob)>>>,
}

struct CatalogFile {
    /// `None` only while it is dropped.
    database: Option<Database>,
    storage: Arc<Storage>,
}

impl CatalogFile {
    fn database(&self) -> &Database {
        self.database.as_ref().expect("set from open until drop")
    }

    /// Runs a call into redb. After a fault of redb's own, the catalog takes no more calls.
    fn guard<T>(&self, call: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
        self.storage.check()?;
        let error = match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(Fault::Check(what))) => return Err(damaged(self.storage.path(), what)),
            Ok(Err(Fault::Other(error))) => return Err(error),
            Ok(Err(Fault::Redb(error))) => damaged(self.storage.path(), error),
            Err(panic) => {
                damaged(self.storage.path(), format!("redb panicked: {}", panic_message(&*panic)))
            }
        };
        // If the cause was a failed I/O call, the storage has latched it, and returns that.
        Err(self.storage.fail(error))
    }
}

impl Drop for CatalogFile {
    fn drop(&mut self) {
        self.storage.fail(closed());
        let _ = catch_unwind(AssertUnwindSafe(|| drop(self.database.take())));
    }
}

impl Catalog {
    /// Fails after a fault that redb cannot go on from. A file that a rewrite has replaced does not count.
    pub(crate) fn check(&self) -> Result<()> {
        self.file.read().storage.check()
    }

    pub(crate) fn open(storage: Storage, config: &Config) -> Result<Self> {
        let mut file = CatalogFile { database: None, storage: Arc::new(storage) };
        let database = file.guard(|| {
            let mut builder = Database::builder();
            builder
                .set_cache_size(config.cache_bytes)
                .set_check_integrity_on_open(config.opening == Opening::ExistingChecked);
            Ok(builder.create_with_backend(storage::Backend(file.storage.clone()))?)
        })?;
        file.database = Some(database);
        Ok(Self { file: RwLock::new(file.into()), changed: Mutex::default() })
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.storage().path().into()
    }

    pub(crate) fn storage(&self) -> Arc<Storage> {
        self.file.read().storage.clone()
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let file = self.file.read().clone();
        file.guard(|| Ok(Snapshot::new(file.clone(), file.database().begin_read()?)))
    }

    /// The only way to write. `meta` is stored with the changes, as the next commit.
    pub(crate) fn commit<T>(
        &self,
        meta: &mut Meta,
        changes: impl FnOnce(&mut Update<'_>) -> Result<T>,
    ) -> Result<T> {
        let (file, mut changed) = (self.file.read().clone(), self.changed.lock());
        file.guard(|| {
            let mut transaction = Contained::new(file.database().begin_write()?);
            // One commit without this would cost a walk of the whole file after a crash.
            transaction.set_quick_repair(true);
            let mut update = Update::new(&file, &transaction, meta, changed.as_mut())?;
            let value = page::with_own_rows(|| changes(&mut update))?;
            update.finish()?;
            transaction.into_inner().commit()?;
            Ok(value)
        })
    }

    /// Lets no more I/O through. Every commit is complete in itself, so redb's own closing, which
    /// would write to a file that may be damaged or full, is not needed.
    pub(crate) fn close(&self) {
        self.storage().fail(closed());
    }
}

/// Keeps the process quiet about redb's panics on damage, which the engine turns into errors. For
/// programs of our own only: the hook is global.
pub fn hush_redb_panics() {
    static HUSH: std::sync::Once = std::sync::Once::new();
    HUSH.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|location| location.file().contains("/redb-")) {
                report(panic);
            }
        }));
    });
}
