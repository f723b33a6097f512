//! A directory that is removed or renamed under an open store.

use std::fs;
use std::path::Path;

use onceward::{Durability, ErrorKind, Store};
use onceward_testkit::claimed;

use crate::support::*;

/// It asks only for a key, so the store must notice by itself.
fn assert_stops_after(durability: Durability, harm: impl Fn(&Path)) {
    let parent = scratch();
    let directory = parent.path().join("keys");
    let store = Store::builder().durability(durability).open(&directory).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "open"));
    harm(&directory);

    eventually(|| tenant.get("open").blocking().is_err());
    let errors = [
        claim(&tenant, "new").unwrap_err(),
        owner.complete("lost").blocking().unwrap_err(),
        store.health().blocking().unwrap_err(),
    ];
    for error in errors {
        assert_eq!((error.kind(), error.store_stopped()), (ErrorKind::Damaged, true));
        let text = error.to_string();
        assert!(text.contains("removed") && text.contains(directory.to_str().unwrap()), "{text}");
    }
}

#[test]
fn a_store_whose_directory_is_removed_stops() {
    for durability in [Durability::Synced, Durability::Relaxed(HOUR)] {
        assert_stops_after(durability, |directory| fs::remove_dir_all(directory).unwrap());
    }
}

#[test]
fn a_store_whose_journal_or_catalog_is_replaced_by_a_copy_stops() {
    for name in ["journal", "catalog"] {
        assert_stops_after(Durability::Synced, |directory| {
            fs::copy(directory.join(name), directory.join("copy")).unwrap();
            fs::rename(directory.join("copy"), directory.join(name)).unwrap();
        });
    }
}

#[test]
fn health_and_closing_report_a_removal_at_once() {
    let (one, other) = (scratch(), scratch());
    let [checked, closed] = [&one, &other].map(|directory| Store::open(directory).unwrap());
    drop((one, other));
    assert_eq!(checked.health().blocking().unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(closed.close().blocking().unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_renamed_store_stays_healthy_when_another_takes_its_old_name() {
    let parent = scratch();
    let [old, new] = ["old", "new"].map(|name| parent.path().join(name));
    let renamed = Store::open(&old).unwrap();
    fs::rename(&old, &new).unwrap();
    renamed.health().blocking().unwrap();
    let _other = Store::open(&old).unwrap();
    renamed.health().blocking().unwrap();
    renamed.close().blocking().unwrap();
}
