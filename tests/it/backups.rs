//! Backups into an earlier backup, and backups that are cut off.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use onceward::{ErrorKind, Result, Store, internal};
use onceward_testkit::disk::{Operation, SimDisk};
use onceward_testkit::{claimed, recovered};

use crate::support::*;

fn backup(store: &Store, disk: &SimDisk) -> Result<u64> {
    let copied = internal::engine(store)?.backup(disk.clone(), Arc::new(|_, _| {}));
    internal::block_on(copied).map(|copied| copied.records)
}

#[test]
fn a_later_backup_writes_only_what_is_new() {
    let (store, disk) = (in_memory(Store::builder()), SimDisk::new(0));
    let (tenant, writes) = (store.tenant("shop").unwrap(), Arc::new(AtomicU64::new(0)));
    fill(&tenant, 0..10_000, &[7; 300]);
    assert_eq!(backup(&store, &disk).unwrap(), 10_000);
    let counted = writes.clone();
    disk.set_hook(move |operation, file| {
        counted.fetch_add(
            (operation == Operation::Write && file.starts_with("results")).into(),
            SeqCst,
        );
        None
    });
    assert_eq!((backup(&store, &disk).unwrap(), writes.load(SeqCst)), (10_000, 0));
    fill(&tenant, 10_000..10_100, &[8; 300]);
    assert_eq!(backup(&store, &disk).unwrap(), 10_100);
    assert!((1..=3).contains(&writes.load(SeqCst)), "{writes:?}");
    let restored = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
    assert!((0..10_100u64).all(|key| result_of(&restored, key.to_be_bytes()).is_some()));
}

#[test]
fn a_backup_may_be_opened_between_backups_but_not_written_to() {
    let (store, directory) = (in_memory(Store::builder()), scratch());
    let tenant = store.tenant("shop").unwrap();
    let restored = || Store::open(&directory).unwrap().tenant("shop").unwrap();
    let open = claimed(claim(&tenant, "open"));
    for round in 1..=3u8 {
        complete(&tenant, [round], [round]);
        drop(claimed(claim(&tenant, [round, round])));
        assert_eq!(store.backup(&directory).blocking().unwrap(), 1 + 2 * u64::from(round));
        let restored = restored();
        assert!((1..=round).all(|key| result_of(&restored, [key]) == Some(vec![key])));
    }
    drop(open);
    recovered(claim(&restored(), "open")).complete("only here").blocking().unwrap();
    assert_eq!(store.backup(&directory).blocking().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(result_of(&restored(), "open").unwrap(), b"only here");
}

#[test]
fn the_backup_of_another_store_or_another_history_is_not_replaced() {
    let (original, destination) = (SimDisk::new(0), SimDisk::new(0));
    let add = |disk: &SimDisk, key: &str| {
        let store = on_simulated_disk(disk).unwrap();
        complete(&store.tenant("shop").unwrap(), key, key);
        store
    };
    drop(add(&original, "shared"));
    let diverged = original.fork();
    backup(&add(&original, "one"), &destination).unwrap();
    for other in [diverged, SimDisk::new(0)] {
        assert_eq!(
            backup(&add(&other, "two"), &destination).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert_eq!(
        result_of(&on_simulated_disk(&destination).unwrap().tenant("shop").unwrap(), "one")
            .unwrap(),
        b"one"
    );
}

#[test]
fn a_backup_that_a_close_cuts_off_is_refused_as_unfinished() {
    let (store, disk) = (in_memory(Store::builder()), SimDisk::new(0));
    fill(&store.tenant("shop").unwrap(), 0..2000, &[7; 300]);
    let closing = store.clone();
    disk.set_hook(move |operation, file| {
        if operation == Operation::Write && file.starts_with("results") {
            closing.close().blocking().unwrap();
        }
        None
    });
    assert_eq!(backup(&store, &disk).unwrap_err().kind(), ErrorKind::Closed);
    assert!(on_simulated_disk(&disk).unwrap_err().to_string().contains("unfinished"));
}

#[test]
fn a_copy_that_format_1_left_unfinished_is_refused_untouched() {
    let directory = scratch();
    for name in ["journal.new", "archive"] {
        std::fs::write(directory.path().join(name), "half of the keys").unwrap();
    }
    let before = files_in(&directory);
    assert!(Store::open(&directory).unwrap_err().to_string().contains("unfinished"));
    assert!(files_in(&directory) == before);
}

#[test]
fn a_backup_that_was_opened_under_a_clock_far_ahead_is_made_whole_again() {
    let (store, directory, clock) =
        (in_memory(Store::builder()), scratch(), onceward::ManualClock::new());
    complete(&store.tenant("shop").unwrap(), "key", "done");
    store.backup(&directory).blocking().unwrap();
    clock.advance(1000 * HOUR);
    assert_eq!(
        Store::builder().clock(clock).open(&directory).unwrap().sweep().blocking().unwrap(),
        1
    );
    assert_eq!(store.backup(&directory).blocking().unwrap(), 1);
    assert_eq!(
        result_of(&Store::open(&directory).unwrap().tenant("shop").unwrap(), "key").unwrap(),
        b"done"
    );
}
