//! Work grows no faster than the job. Reads of a disk with a small cache stand for the work.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use onceward::{Error, Store, Tenant, internal};
use onceward_testkit::disk::{Operation, SimDisk};
use onceward_testkit::{claimed, fingerprint};

use super::put_rows;
use crate::support::*;

/// Counts the reads of the catalog during `job`, after `prepare`.
fn reads_of(prepare: impl Fn(&Tenant), job: impl Fn(&Tenant)) -> u64 {
    let (disk, reads) = (SimDisk::new(0), Arc::<AtomicU64>::default());
    let store =
        internal::open_in(&Store::builder(), &disk, |it| it.cache_bytes = 16 << 10).unwrap();
    let (tenant, counted) = (store.tenant("shop").unwrap(), reads.clone());
    prepare(&tenant);
    store.sweep().blocking().unwrap();
    disk.set_hook(move |operation, file| {
        counted.fetch_add((operation == Operation::Read && file == "catalog").into(), Relaxed);
        None
    });
    job(&tenant);
    reads.load(Relaxed)
}

/// The reads for each row of emptying a table of 2,000 rows, and one of 20,000.
fn assert_linear(empty: fn(&Tenant)) {
    let [small, large] = [2000, 20_000].map(|rows| {
        let fill = |tenant: &Tenant| {
            for first in (0..rows).step_by(1000) {
                put_rows(tenant, first, first..first + 1000, &[7; 100]).unwrap();
            }
        };
        let job = |tenant: &Tenant| {
            empty(tenant);
            assert!(tenant.table("rows").range(.., 1).blocking().unwrap().is_empty());
        };
        reads_of(fill, job) as f64 / rows as f64
    });
    // The larger tree is one level deeper.
    assert!(large < 2.0 * small + 0.5, "{small} and {large} reads a row");
}

/// Removes the first row up to `count` times in one call, and says whether any was left.
fn pop(tenant: &Tenant, call: u32, count: u32) -> bool {
    let pop = tenant.claim(format!("pop {call}"), fingerprint()).atomically(|transaction| {
        for _ in 0..count {
            let Some((key, _)) = transaction.range("rows", .., 1)?.pop() else { return Ok("") };
            transaction.remove("rows", key)?;
        }
        Ok::<_, Error>("more")
    });
    matches!(pop.blocking().unwrap(), onceward::Atomic::Committed("more"))
}

#[test]
fn purging_rows_costs_the_same_for_each() {
    assert_linear(|tenant| assert!(tenant.purge().blocking().unwrap().rows > 0));
}

#[test]
fn emptying_a_queue_from_its_front_costs_the_same_for_each_row() {
    assert_linear(|tenant| assert!((0..).any(|call| !pop(tenant, call, 50))));
    assert_linear(|tenant| assert!(!pop(tenant, 0, u32::MAX)));
}

#[test]
fn listing_the_keys_in_doubt_reads_nothing_of_the_finished_ones() {
    let prepare = |tenant: &Tenant| {
        fill(tenant, 0..20_000, b"done");
        drop(claimed(claim(tenant, "in doubt")));
    };
    let list = |tenant: &Tenant| {
        let page = tenant.unfinished(HOUR, None).blocking().unwrap();
        assert!(page.records.len() == 1 && page.next.is_none());
    };
    assert!(reads_of(prepare, list) < 10);
}

#[test]
fn an_export_that_is_slower_than_the_writers_ends_with_each_old_key_once() {
    let store = in_memory(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    fill(&tenant, 0..4500, b"old");
    let (mut old_keys, mut after) = (BTreeSet::new(), None);
    for page_number in 1..10 {
        let page = store.export(after).blocking().unwrap();
        for record in page.records.iter().filter(|record| record.result() == Some(b"old")) {
            assert!(old_keys.insert(record.key().to_vec()));
        }
        let Some(next) = page.next else { return assert_eq!(old_keys.len(), 4499) };
        after = Some(next);
        fill(&tenant, page_number * 10_000..page_number * 10_000 + 3000, b"new");
        // The first time, this has all the other records copied to a new file.
        tenant.forget(4499u64.to_be_bytes()).blocking().unwrap();
        old_keys.remove(4499u64.to_be_bytes().as_slice());
        store.sweep().blocking().unwrap();
    }
    panic!("the export did not end");
}
