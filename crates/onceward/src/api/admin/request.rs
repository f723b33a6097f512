use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::{BackendStats, Blob, Caller, Result, Seen, Span, State, TenantName, Timestamp};
use onceward_engine::fs::OsDirectory;
use serde::{Deserialize, Serialize};

use super::needed_keys::{self, NeededKey};
use crate::api::store::Store;
use crate::base::executor::block_on;
use crate::base::stats::{Counts, Stats};
use crate::codec::progress::Progress;
use crate::codec::record::Record;
use crate::records::import::Imported;
use crate::records::import_rows::StoredRow;
use crate::records::listing::Cursor;
use crate::records::resolve::Resolution;

/// So many pages take about a second to read.
const QUICK_PAGES: usize = 200;

/// A record as it is stored, encrypted or not, and the time at which it was read. An encrypted one
/// comes with its [outline](Self::outline), if the store that read it has the key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot(
    pub onceward_core::Record,
    pub Timestamp,
    pub Option<Box<onceward_core::Record>>,
);

impl Snapshot {
    /// The record with its label, its fingerprint and its downstream keys, those of its steps too,
    /// if they are known. An encrypted one has no result, request or values.
    pub fn outline(&self) -> Record {
        let record = Record::new(self.0.clone(), self.1);
        Record { plain: self.2.clone().map(Arc::from).or(record.plain), ..record }
    }

    fn of(record: Record, store: &Store) -> Self {
        let encrypted = record.inner.encrypted_with().map(|_| record.inner.clone());
        let plain = encrypted.and_then(|it| store.0.encryption.decrypt(it).ok());
        let outline = plain.map(|plain| without_values(Arc::unwrap_or_clone(plain)).into());
        Self(Arc::unwrap_or_clone(record.inner), record.read_at, outline)
    }
}

fn without_values(mut record: onceward_core::Record) -> onceward_core::Record {
    match &mut record.state {
        State::Completed(result) | State::Failed(result) => *result = [].as_slice().into(),
        State::Open { work, .. } | State::Abandoned(work) | State::TurnedAway(work) => {
            let history = Progress::decode(work.progress.as_deref()).history.without_text();
            work.progress = Some(Progress::encode(None, &history).as_slice().into());
        }
        State::Forgotten | State::Erased => {}
    }
    record.with_extras(|extras| extras.request = None)
}

impl From<Record> for Snapshot {
    fn from(record: Record) -> Self {
        Self((*record.inner).clone(), record.read_at, None)
    }
}

impl From<Snapshot> for Record {
    fn from(Snapshot(record, read_at, _): Snapshot) -> Self {
        Self::new(record, read_at)
    }
}

/// A [`Resolution`] that can travel.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum WireResolution {
    Complete(Blob),
    Fail(Blob),
    Forget,
    Retry,
}

/// What a tenant holds, and may hold.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TenantUsage {
    pub name: String,
    pub usage: onceward_core::Usage,
    pub quota: onceward_core::Quota,
}

/// One part of a command. Each stands for the store's call of the same name.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Request {
    Stats,
    Get {
        tenant: String,
        key: Blob,
    },
    List {
        tenant: Option<String>,
        unfinished_for: Option<Duration>,
        after: Option<Blob>,
    },
    /// With the least time for which a result is kept.
    Resolve(Box<Snapshot>, WireResolution, Span),
    Forget(Box<Snapshot>),
    Erase {
        tenant: String,
        key: Blob,
    },
    Tenants,
    Purge {
        tenant: String,
    },
    Sweep,
    Verify,
    HasRows,
    /// Without `is_thorough`, it reads only so much, and nothing of a store that does not encrypt.
    NeededKeys {
        is_thorough: bool,
    },
    Backup {
        destination: OsString,
    },
    Import(Vec<Snapshot>),
    ImportRows {
        tenant: String,
        rows: Vec<StoredRow>,
    },
}

impl Request {
    /// What it does, for the log, if it can change a key. It shows no result.
    #[cfg(unix)]
    pub(super) fn change(&self) -> Option<String> {
        Some(match self {
            Self::Resolve(record, resolution, _) => {
                let outcome = match resolution {
                    WireResolution::Complete(_) => "completed",
                    WireResolution::Fail(_) => "failed",
                    WireResolution::Forget => "never having happened",
                    WireResolution::Retry => "still to be done",
                };
                format!("resolve {:?} as {outcome}", record.0.id)
            }
            Self::Forget(record) => format!("forget {:?}", record.0.id),
            Self::Erase { tenant, key } => {
                format!("erase key \"{}\" of tenant {tenant:?}", key.escape_ascii())
            }
            Self::Purge { tenant } => format!("purge tenant {tenant:?}"),
            Self::Import(records) => format!("import {} records", records.len()),
            Self::ImportRows { tenant, rows } => {
                format!("import {} rows of tenant {tenant:?}", rows.len())
            }
            _ => return None,
        })
    }
}

/// The answer to a [`Request`].
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Response {
    Stats { counts: Counts, backend: Box<BackendStats>, fault: Option<String> },
    Records { records: Vec<Snapshot>, next: Option<Blob> },
    Counted { records: u64, rows: u64, skipped: u64 },
    Tenants(Vec<TenantUsage>),
    HasRows(bool),
    NeededKeys { keys: Vec<NeededKey>, is_whole: bool },
    Imported { inserted: u64, replaced: u64, present: u64, expired: u64, not_decrypted: u64 },
}

impl Response {
    /// The stats, and why the store takes no new claims if it does not.
    pub fn into_stats(self) -> Option<(Stats, Option<String>)> {
        let Self::Stats { counts, backend, fault } = self else { return None };
        Some((Stats::new(counts, *backend), fault))
    }
}

/// Carries out a request, on this thread.
pub fn execute(
    store: &Store,
    request: Request,
    progress: onceward_engine::Progress,
) -> Result<Response> {
    let counted = |records, rows| Response::Counted { records, rows, skipped: 0 };
    let imported = |Imported { inserted, replaced, present, expired, not_decrypted }| {
        Response::Imported { inserted, replaced, present, expired, not_decrypted }
    };
    Ok(match request {
        Request::Stats => Response::Stats {
            counts: store.0.counters.read(),
            backend: block_on(store.0.backend.stats())?.into(),
            fault: store.health().blocking().err().map(|error| error.to_string()),
        },
        Request::Get { tenant, key } => {
            let id = store.tenant(tenant)?.id(&key)?;
            let Seen { record, now } = block_on(store.0.backend.load(&id, Caller::Blocking))?;
            Response::Records {
                records: Vec::from_iter(record.map(|it| Snapshot::of(Record::new(it, now), store))),
                next: None,
            }
        }
        Request::List { tenant, unfinished_for, after } => {
            let tenant = tenant.as_deref().map(TenantName::new).transpose()?;
            let after = after.map(|after| Cursor(onceward_core::Cursor(after)));
            let page = store.0.page(tenant, unfinished_for, after).blocking()?;
            let records = page.records.into_iter().map(|it| Snapshot::of(it, store)).collect();
            Response::Records { records, next: page.next.map(|next| next.0.0) }
        }
        Request::Resolve(record, resolution, ttl) => {
            let resolution = match resolution {
                WireResolution::Complete(result) => Resolution::Complete(result.to_vec()),
                WireResolution::Fail(result) => Resolution::Fail(result.to_vec()),
                WireResolution::Forget => Resolution::Forget,
                WireResolution::Retry => Resolution::Retry,
            };
            store.0.resolve(&(*record).into(), resolution, ttl).blocking()?;
            counted(1, 0)
        }
        Request::Forget(record) => {
            counted(block_on(store.0.forget(&record.0, Caller::Blocking))?.into(), 0)
        }
        Request::Erase { tenant, key } => {
            counted(store.tenant(tenant)?.erase(&*key).blocking()?.into(), 0)
        }
        Request::Tenants => {
            let with_quota = |(name, usage): (String, _)| {
                Ok(TenantUsage {
                    quota: store.0.terms(&TenantName::new(&name)?).quota,
                    name,
                    usage,
                })
            };
            let tenants = block_on(store.0.backend.usage_by_tenant())?;
            Response::Tenants(tenants.into_iter().map(with_quota).collect::<Result<_>>()?)
        }
        Request::Purge { tenant } => {
            let purged = store.tenant(tenant)?.purge().blocking()?;
            Response::Counted {
                records: purged.records,
                rows: purged.rows,
                skipped: purged.skipped,
            }
        }
        Request::HasRows => {
            let rows = store.0.engine().map_or(Ok(Vec::new()), |engine| engine.rows(None))?;
            Response::HasRows(!rows.is_empty())
        }
        Request::NeededKeys { is_thorough } => {
            let (keys, is_whole) = match (is_thorough, store.0.backend.encrypts()) {
                (true, _) => needed_keys::count(&store.0, usize::MAX)?,
                (false, true) => needed_keys::count(&store.0, QUICK_PAGES)?,
                (false, false) => (Vec::new(), true),
            };
            Response::NeededKeys { keys, is_whole }
        }
        Request::Sweep => counted(store.sweep().blocking()?, 0),
        Request::Verify => {
            let verified = block_on(store.0.engine()?.verify(progress))?;
            counted(verified.records, verified.rows)
        }
        Request::Backup { destination } => {
            let copied =
                block_on(store.0.engine()?.backup(OsDirectory::new(destination), progress))?;
            counted(copied.records, copied.rows)
        }
        Request::Import(records) => {
            imported(store.import(records.into_iter().map(Record::from)).blocking()?)
        }
        Request::ImportRows { tenant, rows } => {
            imported(store.0.import_rows(&store.tenant(tenant)?.name, rows).blocking()?)
        }
    })
}
