//! A full disk refuses what the reserve cannot pay for, and stops nothing.

use std::io::Write;
use std::path::{Path, PathBuf};

use onceward::{ErrorKind, Status, Store, Tenant, internal};
use onceward_engine::format_version;
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, small_config};

use super::{open_claims, put_rows};
use crate::support::*;

fn fill_table(tenant: &Tenant, rows: u64) {
    for first in (0..rows).step_by(400) {
        put_rows(tenant, first, (first..first + 400).map(|row| row * 2), &[7; 100]).unwrap();
    }
}

/// Writes rows all over the table until a call is refused, and returns how many were not.
fn write_until_refused(tenant: &Tenant, rows: u64) -> u64 {
    let mut random = fastrand::Rng::with_seed(0);
    let write = |call: u64| {
        let rows = (0..20).map(|_| random.u64(..2 * rows));
        put_rows(tenant, 1 << 40 | call, rows, &[8; 100]).err().map(|error| (call, error))
    };
    let (written, error) = (0..).find_map(write).unwrap();
    assert_eq!((error.kind(), error.store_stopped()), (ErrorKind::StorageFull, false), "{error}");
    written
}

fn replays(store: &Store, written: u64) -> bool {
    let tenant = store.tenant("shop").unwrap();
    (0..written).all(|call| result_of(&tenant, (1 << 40 | call).to_be_bytes()).is_some())
}

#[test]
fn small_writes_to_a_large_table_are_refused_before_the_reserve_runs_out() {
    let disk = SimDisk::new(0);
    let open = |disk: &SimDisk| {
        internal::open_in(&Store::builder(), disk, |config| {
            small_config(config);
            (config.journal_bytes, config.reserve_bytes) = (768 << 10, 1 << 20);
        })
    };
    let store = open(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    fill_table(&tenant, 20_000);
    store.sweep().blocking().unwrap();
    let admitted = claimed(claim(&tenant, "admitted"));
    disk.set_free_bytes(Some(0));
    let written = write_until_refused(&tenant, 20_000);
    admitted.complete("done").blocking().unwrap();
    assert!(written > 0 && replays(&store, written));
    assert!(replays(&open(&disk.fork()).unwrap(), written));

    assert_eq!(tenant.purge().blocking().unwrap().rows / 1000, 20);
    store.sweep().blocking().unwrap();
    complete(&tenant, "after the purge", "the catalog's space is back");
}

#[test]
fn an_admitted_claim_completes_on_a_full_disk_even_if_the_reserve_is_set_to_nothing() {
    let builder = Store::builder().disk_reserve_bytes(0);
    let open = |disk: &SimDisk| {
        internal::open_in(&builder, disk, |config| config.journal_bytes = 128 << 10).unwrap()
    };
    for free_kib in (0..800).step_by(40) {
        let disk = SimDisk::new(0);
        let store = open(&disk);
        let tenant = store.tenant("shop").unwrap();
        let admitted = claimed(claim(&tenant, "admitted"));
        store.sweep().blocking().unwrap();
        disk.set_free_bytes(Some(free_kib << 10));
        let written = write_until_refused(&tenant, 20_000);
        disk.set_free_bytes(Some(0));
        admitted.complete([7; 10_000]).blocking().unwrap();
        store.sweep().blocking().unwrap();
        for store in [open(&disk.fork()), store] {
            assert!(replays(&store, written));
            assert!(result_of(&store.tenant("shop").unwrap(), "admitted").is_some());
        }
    }
}

#[test]
fn one_transaction_that_the_disk_cannot_pay_for_is_refused_and_runs_once_it_can() {
    let disk = SimDisk::new(0);
    // Cleaning in the background would draw on the reserve, and have the small write refused too.
    let builder = Store::builder().background_sweep(false);
    let store = internal::open_in(&builder, &disk, small_config).unwrap();
    let tenant = store.tenant("shop").unwrap();
    fill_table(&tenant, 20_000);
    store.sweep().blocking().unwrap();
    disk.set_free_bytes(Some(0));
    let write = || put_rows(&tenant, u64::MAX, (0..1000).map(|row| row * 40 + 1), b"");
    assert_eq!(write().unwrap_err().kind(), ErrorKind::StorageFull);
    complete(&tenant, "small", "is still taken");
    disk.set_free_bytes(None);
    write().unwrap();
}

#[test]
fn open_claims_that_are_larger_than_the_reserve_keep_no_store_from_opening() {
    for is_killed in [true, false] {
        let disk = SimDisk::new(0);
        let store = on_simulated_disk(&disk).unwrap();
        let claims = open_claims(&store.tenant("shop").unwrap(), 0..200, 10 << 10);
        store.sweep().blocking().unwrap();
        disk.set_free_bytes(Some(0));
        let (disk, store) = if is_killed {
            let disk = disk.fork();
            (disk.clone(), on_simulated_disk(&disk).unwrap())
        } else {
            drop(claims);
            (disk, store)
        };
        eventually(|| store.stats().blocking().unwrap().keys_in_doubt == 200);
        let listed = store.unfinished(HOUR, None).blocking().unwrap().records;
        assert_eq!(listed.len(), 200);
        assert!(listed.iter().all(|it| it.status() == Status::Abandoned && it.request().is_some()));

        disk.set_free_bytes(None);
        eventually(|| store.stats().blocking().unwrap().usage.open_claims == 0);
        assert_eq!(store.stats().blocking().unwrap().keys_in_doubt, 200);
    }
}

#[test]
fn a_migration_that_finds_no_room_leaves_the_old_format() {
    for format in [1, 2] {
        let fixture =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/format-{format}"));
        let disk = SimDisk::new(0);
        let files = files_in(fixture).into_iter().filter(|(name, _)| name != "reserve");
        files.for_each(|(name, bytes)| disk.replace(&name, Some(&bytes)));
        let is_refused = |kib: usize| {
            let disk = disk.fork();
            disk.set_free_bytes(Some(kib << 10));
            let Err(error) = on_simulated_disk(&disk) else { return false };
            assert_eq!(error.kind(), ErrorKind::StorageFull, "{error}");
            assert_eq!(format_version(&disk.fork()), Some(format), "{kib} KiB: {error}");
            true
        };
        assert!((0..4096).step_by(8).take_while(|&kib| is_refused(kib)).count() % 512 > 0);
    }
}

#[test]
#[ignore = "needs a small file system in ONCEWARD_SMALL_DISK: see scripts/small-disk.sh"]
fn on_a_real_disk_with_a_million_rows_and_the_default_reserve() {
    let root = PathBuf::from(std::env::var("ONCEWARD_SMALL_DISK").unwrap());
    let open = || Store::open(root.join("large"));
    let store = open().unwrap();
    let tenant = store.tenant("shop").unwrap();
    for first in (0..1_000_000).step_by(5000) {
        put_rows(&tenant, first, (first..first + 5000).map(|row| row * 2), &[7; 8]).unwrap();
    }
    let claims = open_claims(&tenant, 0..2000, 10 << 10);
    store.sweep().blocking().unwrap();
    let mut ballast = std::fs::File::create(root.join("ballast")).unwrap();
    assert!(
        (0..4096).any(|_| ballast.write_all(&[0; 1 << 16]).is_err()),
        "the disk is over 256 MiB"
    );
    let written = write_until_refused(&tenant, 1_000_000);
    assert!(written > 0 && replays(&store, written));

    // A close that times out leaves the claims open, as a kill does.
    store.close().timeout(std::time::Duration::ZERO).blocking().unwrap_err();
    drop((claims, store, tenant));
    let store = open().unwrap();
    assert!(replays(&store, written) && store.stats().blocking().unwrap().keys_in_doubt == 2000);
    drop(store);
    std::fs::remove_dir_all(root.join("large")).unwrap();
    std::fs::remove_file(root.join("ballast")).unwrap();
}
