//! Applying the ring's entries, and abandoning the claims of processes that are dead.

use std::collections::HashSet;
use std::ops::{Bound, ControlFlow};

use onceward_core::{Error, ErrorKind, Record, Result, Usage, Write, codec, rules};

use super::OpenStore;
use crate::base::telemetry;
use crate::catalog::{Table, row_bytes};
use crate::format::FORMAT_VERSION;
use crate::format::entry::Entry;
use crate::format::group::Ring;
use crate::format::meta::Meta;
use crate::journal::{Cost, Priority};
use crate::keyspace::{CLOCK_ROW, Keyspace};
use crate::tables;

/// `found` is the format that the store has, and the ring that its last commit names.
pub(super) fn recover(
    store: &OpenStore,
    meta: &Meta,
    found: (u32, Ring),
    entries: Vec<Entry>,
) -> Result<()> {
    let (OpenStore { keyspace, upkeep, catalog, .. }, replayed) = (store, entries.len());
    let writes: Vec<_> =
        entries.into_iter().map(|it| (it.subject.map(Write::from), it.rows)).collect();
    let written_ids: HashSet<_> =
        writes.iter().flat_map(|it| &it.0).map(|it| it.id().as_bytes()).collect();
    catalog.snapshot()?.each(Table::Claims, &meta.digests, |id, claim| {
        if written_ids.contains(id) { upkeep.adopt(codec::decode(claim)?) } else { Ok(()) }
    })?;
    writes.iter().try_for_each(|(write, rows)| keyspace.restore(write.as_ref(), rows))?;
    drop(written_ids);
    drop(writes);
    let claims = keyspace.open_claims(|claim| !has_live_owner(store, claim));
    let abandoned = claims.len();
    claims.into_iter().try_for_each(|claim| abandon(store, &claim))?;

    upgrade(store, meta.commit, found)?;
    upkeep.checkpoint_restored()?;
    let abandoned = abandoned + abandon_saved_claims(store, meta.ring)?;

    let (view, mut rows_bytes) = (upkeep.view()?, 0);
    view.snapshot.each(Table::Rows, &view.meta.digests, |key, value| {
        let used = tables::usage(key, (key != CLOCK_ROW).then_some(value.len()));
        keyspace.journal.lock().usage().replace(tables::tenant_prefix(key), Usage::default(), used);
        rows_bytes += row_bytes(key, value);
        Ok(())
    })?;
    drop(view);
    telemetry::recovered(replayed, abandoned);
    upkeep.finish_recovery(rows_bytes)
}

fn has_live_owner(store: &OpenStore, claim: &Record) -> bool {
    store.guests.contains(&claim.version.token.process())
}

fn abandon(store: &OpenStore, claim: &Record) -> Result<()> {
    let abandoned = rules::lapse(claim, store.keyspace.clock.now()).map(Write::Restore);
    store.keyspace.restore(abandoned.as_ref(), &[])
}

/// Makes the store one of this format, before any record is written. Earlier formats did not count
/// what their writes would cost, so such a store is left as it is unless there is room for them.
fn upgrade(store: &OpenStore, commit: u64, (format, ring): (u32, Ring)) -> Result<()> {
    let Keyspace { journal, reserve, .. } = &*store.keyspace;
    let needed_bytes = journal.reserve_for_further(Cost::default(), Priority::High);
    if format < FORMAT_VERSION && !reserve.grow_to(needed_bytes)? {
        let message = format!(
            "the store at {:?} cannot be migrated from format {format}, and keeps that format. It \
             needs about {} MB of free space",
            store.upkeep.presence.directory.path(),
            (needed_bytes - reserve.bytes()).div_ceil(1_000_000)
        );
        return Err(Error::new(ErrorKind::StorageFull, message));
    }
    super::match_catalog(journal.file(), &store.catalog, commit, ring)
}

/// Moves the catalog's claims of dead processes to the archive, a few at a time, and counts them.
/// Those that the disk has no room for stay in the catalog, with their leases over.
fn abandon_saved_claims(store: &OpenStore, ring: Ring) -> Result<usize> {
    let (OpenStore { keyspace, upkeep, catalog, config, .. }, mut after) = (store, Vec::new());
    let known: HashSet<_> = keyspace.open_claims(|_| true).iter().map(|it| it.id.clone()).collect();
    let mut count = 0;
    loop {
        let (mut claims, mut cost) = (Vec::<Record>::new(), Cost::default());
        let bounds = (Bound::Excluded(after.as_slice()), Bound::Unbounded);
        catalog.snapshot()?.range(Table::Claims, bounds, |_, claim| {
            claims.push(codec::decode(claim)?);
            cost = cost + Cost::of_record(claim.len(), false);
            let is_full = cost.bytes >= ring.capacity / 4;
            Ok(if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let Some(last) = claims.last() else { return Ok(count) };
        after = last.id.as_bytes().into();
        let mut live = claims.extract_if(.., |claim| has_live_owner(store, claim));
        live.try_for_each(|it| if known.contains(&it.id) { Ok(()) } else { upkeep.adopt(it) })?;
        drop(live);
        count += claims.len();
        if claims.is_empty() {
            continue;
        }

        let Keyspace { journal, reserve, clock, .. } = &**keyspace;
        let needed_bytes = journal.reserve_for_only(cost, Priority::Low);
        if reserve.grow_to(needed_bytes.max(reserve.usual_bytes()))? {
            claims.iter().try_for_each(|claim| upkeep.adopt(claim.clone()))?;
            claims.iter().try_for_each(|claim| abandon(store, claim))?;
            upkeep.checkpoint_restored()?;
            continue;
        }
        for claim in &claims {
            let mut ended = rules::with_lease_over(claim, clock.now());
            if config.keeps_doubts {
                rules::keep_doubt(&mut ended);
            }
            upkeep.adopt(ended)?;
        }
    }
}
