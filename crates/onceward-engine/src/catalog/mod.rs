//! What is small or changes, in redb: the list of archive files, the directory of their records,
//! the open claims, and the callers' tables.
//!
//! redb checks nothing on read, so every row carries a checksum, and its panics are caught.

mod contained;
mod page;
mod row;
mod snapshot;
mod storage;
mod update;
pub(crate) mod v1;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use contained::Contained;
use onceward_core::callback::panic_message;
use onceward_core::{Error, Result};
use redb::{Database, ReadableDatabase, TableDefinition};
pub(crate) use snapshot::Snapshot;
pub(crate) use storage::Storage;
pub(crate) use update::Update;

use crate::base::config::{Config, Opening};
use crate::base::fault::{closed, damaged};
use crate::format::meta::Meta;

const META: TableDefinition<u128, &[u8]> = TableDefinition::new("meta");

#[derive(Clone, Copy, PartialEq, Eq)]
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
    /// `None` only while it is dropped.
    database: Option<Database>,
    storage: Arc<Storage>,
}

impl Catalog {
    pub(crate) fn open(storage: Storage, config: &Config) -> Result<Self> {
        let mut catalog = Self { database: None, storage: Arc::new(storage) };
        let database = catalog.guard(|| {
            let mut builder = Database::builder();
            builder
                .set_cache_size(config.cache_bytes)
                .set_check_integrity_on_open(config.opening == Opening::ExistingChecked);
            Ok(builder.create_with_backend(storage::Backend(catalog.storage.clone()))?)
        })?;
        catalog.database = Some(database);
        Ok(catalog)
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

    /// Runs a call into redb. After a fault of redb's own, the catalog takes no more calls.
    fn guard<T>(&self, call: impl FnOnce() -> Result<T, Fault>) -> Result<T> {
        self.storage.check()?;
        let error = match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(Fault::Check(what))) => return Err(damaged(self.path(), what)),
            Ok(Err(Fault::Other(error))) => return Err(error),
            Ok(Err(Fault::Redb(error))) => damaged(self.path(), error),
            Err(panic) => {
                damaged(self.path(), format!("redb panicked: {}", panic_message(&*panic)))
            }
        };
        // If the cause was a failed I/O call, the storage has latched it, and returns that.
        Err(self.storage.fail(error))
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot<'_>> {
        self.guard(|| Ok(Snapshot::new(self, self.database().begin_read()?)))
    }

    /// The only way to write. `meta` is stored with the changes, as the next commit.
    pub(crate) fn commit<T>(
        &self,
        meta: &mut Meta,
        changes: impl FnOnce(&mut Update<'_>) -> Result<T>,
    ) -> Result<T> {
        self.guard(|| {
            let mut transaction = Contained::new(self.database().begin_write()?);
            // One commit without this would cost a walk of the whole file after a crash.
            transaction.set_quick_repair(true);
            let mut update = Update::new(self, &transaction, meta)?;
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

impl Drop for Catalog {
    fn drop(&mut self) {
        self.close();
        let _ = catch_unwind(AssertUnwindSafe(|| drop(self.database.take())));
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
