//! A guest's calls that can be repeated, as an engine answers them.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::or;
use onceward_core::callback::with_contained_waker;
use onceward_core::{
    Access, Backend, Blob, Caller, Ending, Error, ErrorKind, Reply, Result, TableBackend,
    TenantName, Transaction, ready,
};
use onceward_engine::{Engine, TransactionLimits};
use serde::Serialize;

use super::wire::{Call, TableRead, encoded};
use crate::base::executor::delay;

/// A watch ends after this long, so that one whose guest has stopped waiting needs no cancelling.
const WATCH_TIME_MAX: Duration = Duration::from_secs(1);
/// The most that a guest's read of a range takes of the host's memory, unless one row may be larger.
const RANGE_BYTES_MAX: usize = 32 << 20;

pub(super) fn transaction_limits(written_bytes: usize) -> TransactionLimits {
    TransactionLimits { written_bytes, range_bytes: RANGE_BYTES_MAX.max(written_bytes + 4096) }
}

pub(super) fn encoding<T: Serialize + 'static>(reply: Reply<T>) -> Reply<Blob> {
    Box::pin(async { Ok(encoded(&reply.await?)) })
}

/// Submits the call, and resolves to its encoded value.
pub(super) fn answer(engine: &Arc<Engine>, call: Call, limits: TransactionLimits) -> Reply<Blob> {
    match call {
        Call::Load(id) => encoding(engine.load(&id, Caller::Async)),
        Call::Scan(scan) => encoding(engine.scan(scan)),
        Call::Changed(held) => {
            let changed = with_contained_waker(or(engine.changed(&held), delay(WATCH_TIME_MAX)));
            Box::pin(async { Ok(encoded(&changed.await)) })
        }
        Call::Sweep => encoding(engine.sweep()),
        Call::Usage(tenant) => encoding(engine.usage(&tenant)),
        Call::UsageByTenant => encoding(engine.usage_by_tenant()),
        Call::Stats => encoding(engine.stats()),
        Call::Health => {
            let (health, encrypts) = (engine.health(), engine.encrypts());
            Box::pin(async move { health.await.map(|()| encoded(&encrypts)) })
        }
        Call::Backup(destination) => encoding(Backend::backup(&**engine, destination.as_ref())),
        Call::ReadTable(tenant, read) => read_table(engine, &tenant, read, limits),
    }
}

pub(super) fn read_rows(transaction: &dyn Transaction, read: &TableRead) -> Result<Blob> {
    Ok(match read {
        TableRead::Get(table, key) => encoded(&transaction.get(table, key)?),
        TableRead::Range(table, bounds, limit) => {
            encoded(&transaction.range(table, bounds.clone(), *limit)?)
        }
    })
}

fn read_table(
    engine: &Arc<Engine>,
    tenant: &TenantName,
    read: TableRead,
    limits: TransactionLimits,
) -> Reply<Blob> {
    let (sender, receiver) = oneshot::channel();
    let (own_engine, name) = (engine.clone(), tenant.clone());
    let job = move || {
        let mut value = Ok(Blob::from(&[][..]));
        let durable =
            own_engine.transact_within(limits, &name, Access::Read, Caller::Async, &mut |it| {
                value = read_rows(it, &read);
                Ending::Discard
            });
        drop(sender.send((durable, value)));
    };
    drop(engine.offload(tenant, Access::Read, Box::new(job)));
    Box::pin(async {
        let failed = || Error::new(ErrorKind::Io, "the store's table thread failed");
        let (durable, value) = receiver.await.unwrap_or_else(|_| (ready(Ok(None)), Err(failed())));
        durable.await.and(value)
    })
}
