//! Claims that end while a checkpoint runs, which it leaves out of the catalog.

use std::iter::repeat;
use std::sync::Mutex;

use onceward::{Durability, Status, Store, internal};
use onceward_engine::{Config, Task, Threads};
use onceward_testkit::damage::finish;
use onceward_testkit::disk::{AfterCut, Fault, SimDisk};
use onceward_testkit::{claimed, fingerprint, small_config};

use crate::support::*;

/// A store whose next checkpoint finds "key" open. While it writes the archive, that claim is
/// completed, and the completion is flushed if `flushes` says so.
fn completing_in_a_checkpoint(disk: &SimDisk, durability: Durability, flushes: bool) -> Store {
    let manual = |config: &mut Config| {
        small_config(config);
        config.threads = Threads::Manual;
    };
    let store = internal::open_in(&Store::builder().durability(durability), disk, manual).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let [archived, open] =
        ["archived", "key"].map(|key| claimed(finish(&store, tenant.claim(key, fingerprint()))));
    finish(&store, archived.fail("")).unwrap();
    let to_complete = Mutex::new(Some((open, store.clone())));
    disk.set_hook(move |_, file| {
        let taken = to_complete.lock().unwrap().take_if(|_| file.starts_with("results-"));
        if let Some((open, store)) = taken {
            drop(open.complete("receipt").into_future());
            if flushes {
                let engine = internal::engine(&store).unwrap();
                let _ = engine.run(Task::Flush);
                if durability == Durability::Synced {
                    let _ = engine.run(Task::Seal);
                }
            }
        }
        None
    });
    store
}

fn status_in(store: &Store) -> Option<Status> {
    store.tenant("shop").unwrap().get("key").blocking().unwrap().map(|record| record.status())
}

#[test]
fn a_power_cut_at_any_point_keeps_a_key_that_was_completed_during_a_checkpoint() {
    for (durability, flushes) in
        [(Durability::Synced, true), (Durability::Synced, false), (Durability::ClaimsSynced, true)]
    {
        for operations in 0.. {
            let disk = SimDisk::new(operations);
            let store = completing_in_a_checkpoint(&disk, durability, flushes);
            disk.plan(operations, Fault::Halt);
            let has_ended = internal::engine(&store).unwrap().run(Task::Checkpoint).is_ok();
            disk.cancel_plan();
            disk.power_cut_with(repeat(AfterCut::Dropped));
            disk.set_hook(|_, _| None);
            drop(store);
            let status = status_in(&on_simulated_disk(&disk).unwrap());
            assert!(status.is_some(), "{durability:?}, {flushes}, after {operations} operations");
            if has_ended {
                assert_eq!(
                    status,
                    Some(if flushes { Status::Completed } else { Status::Abandoned })
                );
                break;
            }
        }
    }
}

#[test]
fn a_backup_holds_a_key_that_was_completed_during_its_checkpoint() {
    let (disk, destination) = (SimDisk::new(0), scratch());
    let store = completing_in_a_checkpoint(&disk, Durability::Synced, true);
    assert_eq!(finish(&store, store.backup(&destination)).unwrap(), 2);
    assert_eq!(status_in(&Store::open(&destination).unwrap()), Some(Status::Completed));
}
