//! Disk and memory come back without expiry.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use onceward::{ManualClock, Outcome, Store, internal};
use onceward_testkit::disk::{Operation, SimDisk};
use onceward_testkit::{claimed, fingerprint, small_config};

use super::{confined, disk_bytes, open_claims, put_rows};
use crate::support::*;

fn archive_bytes(disk: &SimDisk) -> usize {
    // A fork stands still while files come and go.
    let disk = disk.fork();
    let files = disk.names().into_iter().filter(|name| name.starts_with("results-"));
    files.map(|name| disk.contents(&name).len()).sum()
}

#[test]
fn files_of_keys_that_keep_failing_are_copied_and_deleted_in_the_background() {
    let disk = SimDisk::new(0);
    let store =
        internal::open_in(&Store::builder(), &disk, |it| it.journal_bytes = 1 << 20).unwrap();
    let tenant = store.tenant("shop").unwrap();
    for key in (0..50).flat_map(|_| 0..60u8) {
        drop(tenant.claim([key], fingerprint()).store_request([key; 5000]).blocking().unwrap());
    }
    eventually(|| archive_bytes(&disk) < 1 << 20);
    for key in 0..60u8 {
        let Ok(Outcome::Recovered(claim)) = claim(&tenant, [key]) else { panic!() };
        assert_eq!((claim.attempt(), claim.as_attempt().request()), (51, Some(&[key; 5000][..])));
    }
}

#[test]
fn expiry_copies_nothing() {
    let (disk, clock, writes) = (SimDisk::new(0), ManualClock::new(), Arc::<AtomicU64>::default());
    let store = internal::open_in(&Store::builder().clock(clock.clone()), &disk, |_| {}).unwrap();
    for hundred in 0..40 {
        fill(&store.tenant("shop").unwrap(), hundred * 100..hundred * 100 + 100, &[7; 1000]);
        store.sweep().blocking().unwrap();
        clock.advance(HOUR / 6);
    }
    let counted = writes.clone();
    disk.set_hook(move |operation, file| {
        let is_copy = operation == Operation::Write && file.starts_with("results-");
        counted.fetch_add(is_copy.into(), Relaxed);
        None
    });
    for _ in 0..150 {
        clock.advance(HOUR / 6);
        store.sweep().blocking().unwrap();
    }
    assert_eq!((archive_bytes(&disk), writes.load(Relaxed)), (0, 0));
}

#[test]
fn light_traffic_takes_what_the_sizing_rule_says_beside_listings_and_expiry() {
    let (disk, clock) = (SimDisk::new(0), ManualClock::new());
    let builder = Store::builder().ttl(1000 * HOUR).clock(clock.clone());
    let store = internal::open_in(&builder, &disk, |_| {}).unwrap();
    let tenant = store.tenant("shop").unwrap();
    for key in 0..1000u32 {
        complete(&tenant, format!("{key:036}"), [7; 256]);
        let short = tenant.claim(key.to_be_bytes(), fingerprint()).ttl(Duration::from_secs(5));
        claimed(short.blocking()).complete("short").blocking().unwrap();
        clock.advance(Duration::from_secs(10));
        assert!(store.unfinished(HOUR, None).blocking().unwrap().records.is_empty());
        store.sweep().blocking().unwrap();
        assert_eq!(tenant.usage().blocking().unwrap().keys, u64::from(key) + 1);
    }
    drop((store, tenant));
    assert!(archive_bytes(&disk) < 1000 * 412 + (100 << 10), "{}", archive_bytes(&disk));
}

#[test]
fn the_catalog_shrinks_after_a_burst_of_open_claims_while_rows_are_written() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let (tenant, catalog_bytes) =
        (store.tenant("shop").unwrap(), || disk.contents("catalog").len());
    put_rows(&tenant, 0, 0..400, &[0; 100]).unwrap();
    let claims = open_claims(&tenant, 0..400, 10 << 10);
    assert!(catalog_bytes() > 4 << 20);
    claims.into_iter().for_each(|claim| claim.complete("done").blocking().unwrap());
    let mut call = 0;
    eventually(|| {
        call += 1;
        put_rows(&tenant, call, (0..400).step_by(50), &call.to_be_bytes()).unwrap();
        catalog_bytes() < 2 << 20
    });
    for store in [on_simulated_disk(&disk.fork()).unwrap(), store] {
        let rows = store.tenant("shop").unwrap().table("rows").range(.., 1000).blocking().unwrap();
        assert_eq!((rows.len(), rows[350].1.as_slice()), (400, &call.to_be_bytes()[..]));
    }
}

#[test]
fn a_backup_that_stalls_leaves_the_catalog_as_small_as_it_was() {
    let (disk, destination) = (SimDisk::new(0), SimDisk::new(1));
    let store = internal::open_in(&Store::builder(), &disk, small_config).unwrap();
    let tenant = store.tenant("shop").unwrap();
    put_rows(&tenant, 0, 0..400, &[0; 100]).unwrap();
    store.sweep().blocking().unwrap();
    let (before, (stalls, stalled)) = (disk_bytes(&store), mpsc::sync_channel(0));
    destination.set_hook(move |_, file| {
        let _ = file.starts_with("results-").then(|| (stalls.send(()), stalls.send(())));
        None
    });
    let backup = internal::engine(&store).unwrap().backup(destination.clone(), Arc::new(|_, _| {}));
    stalled.recv().unwrap();
    (1..200).for_each(|call| put_rows(&tenant, call, 0..400, &[call as u8; 100]).unwrap());
    store.sweep().blocking().unwrap();
    drop(stalled);
    assert_eq!(internal::block_on(backup).unwrap().rows, 400);
    store.sweep().blocking().unwrap();
    assert!(disk_bytes(&store) < before + (1 << 20), "{before} and {}", disk_bytes(&store));
    let copy = on_simulated_disk(&destination).unwrap().tenant("shop").unwrap();
    assert_eq!(copy.table("rows").get(7u64.to_be_bytes()).blocking().unwrap().unwrap(), [0; 100]);
}

#[test]
#[cfg(target_os = "linux")]
fn recovering_100_mib_of_open_claims_never_holds_them_all_in_memory() {
    let directory = scratch();
    confined(directory.path(), "leave-claims");
    let [in_doubt, peak_kib] = confined(directory.path(), "recover")[..] else { panic!() };
    assert!(in_doubt == 200 && peak_kib < 80 << 10, "{in_doubt} keys, {peak_kib} KiB");
}
