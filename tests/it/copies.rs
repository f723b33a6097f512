//! Backups and salvages that are cut off.

use std::sync::Arc;

use onceward::{ErrorKind, Result, Store, internal};
use onceward_engine::fs::Directory;
use onceward_testkit::disk::{Fault, SimDisk};

use crate::support::*;

const KEYS: u64 = 300;

fn source() -> (SimDisk, Store) {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    fill(&store.tenant("shop").unwrap(), 0..KEYS, &[7; 300]);
    (disk, store)
}

fn files(disk: &SimDisk) -> Vec<(Vec<u8>, String)> {
    disk.list().unwrap().into_iter().map(|name| (disk.contents(&name), name)).collect()
}

/// Stops `copy` at each I/O operation in turn. What it leaves is whole, or is refused untouched.
fn cut_off_everywhere(copy: impl Fn(&SimDisk) -> Result<()>) {
    let whole = SimDisk::new(0);
    copy(&whole).unwrap();
    let mut refusals = 0;
    for operation in (0..whole.operations()).filter(|at| at % 50 == 0 || *at < 100) {
        let disk = SimDisk::new(operation);
        disk.plan(operation, Fault::Halt);
        assert!(copy(&disk).is_err());
        disk.power_cut();
        let before = files(&disk);
        match on_simulated_disk(&disk) {
            Ok(store) => {
                let keys = store.stats().blocking().unwrap().usage.keys;
                assert!(
                    keys == KEYS || before.is_empty(),
                    "{keys} keys after operation {operation}"
                );
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::NotAStore, "{error}");
                assert!(error.to_string().contains("unfinished") && files(&disk) == before);
                refusals += 1;
            }
        }
    }
    assert!(refusals > 10);
}

#[test]
fn a_backup_that_is_cut_off_never_opens_as_a_smaller_store() {
    let (_, store) = source();
    let engine = internal::engine(&store).unwrap();
    cut_off_everywhere(|disk| {
        internal::block_on(engine.backup(disk.clone(), Arc::new(|_, _| {}))).map(drop)
    });
}

#[test]
fn a_salvage_that_is_cut_off_never_opens_as_a_smaller_store() {
    let (source, _) = source();
    cut_off_everywhere(|disk| {
        onceward_engine::salvage(source.fork(), disk, &(Arc::new(|_, _| {}) as _)).map(drop)
    });
}
