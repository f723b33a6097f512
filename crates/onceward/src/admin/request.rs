use std::ffi::OsString;
use std::time::Duration;

use onceward_core::{
    BackendStats, Blob, Caller, Cursor, Quota, Result, Seen, TenantName, Timestamp, Usage,
};
use onceward_engine::Progress;
use onceward_engine::fs::OsDirectory;
use serde::{Deserialize, Serialize};

use crate::op::block_on;
use crate::stats::Counts;
use crate::tables::StoredRow;
use crate::{Imported, Record, Resolution, Stats, Store};

/// A record as it is stored, encrypted or not, and the time at which it was read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot(pub onceward_core::Record, pub Timestamp);

impl From<Record> for Snapshot {
    fn from(record: Record) -> Self {
        Self((*record.inner).clone(), record.read_at)
    }
}

impl From<Snapshot> for Record {
    fn from(Snapshot(record, read_at): Snapshot) -> Self {
        Self::new(record, read_at)
    }
}

/// A [`Resolution`] that can travel.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Settlement {
    Complete(Blob),
    Fail(Blob),
    Forget,
}

/// What a tenant holds, and may hold.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TenantUsage {
    pub name: String,
    pub usage: Usage,
    pub quota: Quota,
}

/// One step of a command. Each stands for the store's call of the same name.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Request {
    Stats,
    Get { tenant: String, key: Blob },
    List { tenant: Option<String>, unfinished_for: Option<Duration>, after: Option<Blob> },
    Resolve(Box<Snapshot>, Settlement),
    Forget(Box<Snapshot>),
    Tenants,
    Purge { tenant: String },
    Sweep,
    Verify,
    HasRows,
    Backup { destination: OsString },
    Import(Vec<Snapshot>),
    ImportRows { tenant: String, rows: Vec<StoredRow> },
}

impl Request {
    /// Whether it can change a key.
    #[cfg(unix)]
    pub(super) fn writes(&self) -> bool {
        matches!(
            self,
            Self::Resolve(..)
                | Self::Forget(_)
                | Self::Purge { .. }
                | Self::Import(_)
                | Self::ImportRows { .. }
        )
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
    Imported { inserted: u64, present: u64, expired: u64, not_decrypted: u64 },
}

impl Response {
    /// The stats, and why the store takes no new claims if it does not.
    pub fn into_stats(self) -> Option<(Stats, Option<String>)> {
        let Self::Stats { counts, backend, fault } = self else { return None };
        Some((Stats::new(counts, *backend), fault))
    }
}

/// Carries out a request, on this thread.
pub fn execute(store: &Store, request: Request, progress: Progress) -> Result<Response> {
    let counted = |records, rows| Response::Counted { records, rows, skipped: 0 };
    let imported = |Imported { inserted, present, expired, not_decrypted }| Response::Imported {
        inserted,
        present,
        expired,
        not_decrypted,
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
                records: record.iter().map(|record| Snapshot((**record).clone(), now)).collect(),
                next: None,
            }
        }
        Request::List { tenant, unfinished_for, after } => {
            let tenant = tenant.as_deref().map(TenantName::new).transpose()?;
            let after = after.map(|after| crate::Cursor(Cursor(after)));
            let page = store.page(tenant, unfinished_for, after).blocking()?;
            let records = page.records.into_iter().map(Snapshot::from).collect();
            Response::Records { records, next: page.next.map(|next| next.0.0) }
        }
        Request::Resolve(record, settlement) => {
            let resolution = match settlement {
                Settlement::Complete(result) => Resolution::Complete(result.to_vec()),
                Settlement::Fail(result) => Resolution::Fail(result.to_vec()),
                Settlement::Forget => Resolution::Forget,
            };
            store.resolve(&(*record).into(), resolution).blocking()?;
            counted(1, 0)
        }
        Request::Forget(record) => {
            counted(block_on(store.0.forget(&record.0, Caller::Blocking))?.into(), 0)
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
            imported(store.tenant(tenant)?.import_rows(rows).blocking()?)
        }
    })
}
