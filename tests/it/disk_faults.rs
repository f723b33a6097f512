//! Faults that have hurt users of other engines, with the store's real threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use onceward::{ErrorKind, Outcome, Store, internal};
use onceward_engine::fs::Directory;
use onceward_engine::{Task, Threads};
use onceward_testkit::damage::finish;
use onceward_testkit::disk::{AfterCut, Fault, Operation, SimDisk};
use onceward_testkit::{claimed, fingerprint, poll_once, small_config};

use crate::support::*;

/// Holds each journal sync until it is told its outcome, or until the sender is dropped.
pub fn stall_syncs(disk: &SimDisk) -> (Receiver<()>, Sender<Option<Fault>>) {
    let ((arrive, arrived), (decide, decided)) = (crossbeam_channel::unbounded(), bounded(0));
    disk.set_hook(move |operation, file| {
        let stalls = (operation, file) == (Operation::Sync, "journal") && arrive.send(()).is_ok();
        stalls.then(|| decided.recv().ok().flatten()).flatten()
    });
    (arrived, decide)
}

#[test]
fn nobody_sees_a_result_while_its_sync_stalls() {
    let disk = SimDisk::new(0);
    let tenant = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    let (arrived, decide) = stall_syncs(&disk);
    let (commit, committed) = bounded(1);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write = owner.complete_with(|tx| tx.put("table", "row", "new").map(|()| "result"));
            let mut write = write.into_future();
            assert!(poll_once(&mut write).is_pending());
            commit.send(()).unwrap();
            internal::block_on(write).is_ok()
        });
        committed.recv().unwrap();
        arrived.recv().unwrap();
        eventually(|| tenant.usage().blocking().unwrap().open_claims == 0);
        let racers = [
            writer,
            scope.spawn(|| matches!(claim(&tenant, "key"), Ok(Outcome::Completed(_)))),
            scope.spawn(|| result_of(&tenant, "key").is_some()),
            scope.spawn(|| tenant.table("table").get("row").blocking().unwrap().is_some()),
            scope.spawn(|| tenant.table("table").range(.., 9).blocking().unwrap().len() == 1),
            scope.spawn(|| tenant.export(None).blocking().unwrap().records[0].result().is_some()),
        ];
        thread::sleep(Duration::from_millis(200));
        let early = racers.iter().any(|racer| racer.is_finished());
        drop(decide);
        assert!(!early && racers.into_iter().all(|racer| racer.join().unwrap()));
    });
}

#[test]
fn a_failed_sync_fails_its_whole_group_and_hangs_nobody() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let owners: Vec<_> = (0..16).map(|key| claimed(claim(&tenant, [key]))).collect();
    let _idle = claimed(claim(&tenant, "idle"));
    // These claims start a checkpoint, which may go on storing them after the journal has failed.
    internal::engine(&store).unwrap().run(Task::Checkpoint).unwrap();
    let (_arrived, decide) = stall_syncs(&disk);
    thread::scope(|scope| {
        let waiter =
            scope.spawn(|| tenant.claim("idle", fingerprint()).wait(Duration::MAX).blocking());
        let writers: Vec<_> = owners
            .into_iter()
            .map(|owner| scope.spawn(|| owner.complete("result").blocking()))
            .collect();
        eventually(|| tenant.usage().blocking().unwrap().open_claims == 1);
        decide.send(Some(Fault::Fail)).unwrap();
        drop(decide);
        for writer in writers {
            let error = writer.join().unwrap().unwrap_err();
            assert_eq!((error.kind(), error.may_have_committed()), (ErrorKind::Io, true));
        }
        assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Io);
    });
    let operations = disk.operations();
    let error = claim(&tenant, "new").unwrap_err();
    assert!(
        error.store_stopped()
            && error.to_string().contains("must be reopened")
            && !error.may_have_committed(),
        "{error}"
    );
    assert!(
        store.health().blocking().is_err()
            && store.close().timeout(Duration::ZERO).blocking().is_err()
    );
    assert_eq!(disk.operations(), operations, "it went on writing");
}

#[test]
fn every_ok_survives_a_write_that_fails_halfway() {
    for (failing_write, file) in
        (0..40).map(|round| (5 + round * 2, ["journal", "catalog", "results-"][round as usize % 3]))
    {
        let (disk, writes) = (SimDisk::new(failing_write), Arc::new(AtomicU64::new(0)));
        let tenant = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
        disk.set_hook(move |operation, name| {
            (operation == Operation::Write
                && name.starts_with(file)
                && writes.fetch_add(1, SeqCst) == failing_write)
                .then_some(Fault::Fail)
        });
        let completes = |key: &[u8; 2]| match claim(&tenant, key) {
            Ok(outcome) => claimed(Ok(outcome)).complete(key.repeat(500)).blocking().is_ok(),
            Err(_) => false,
        };
        let acknowledged: Vec<_> = thread::scope(|scope| {
            let work = |worker| {
                scope.spawn(move || {
                    (0..200).map(|key| [worker, key]).filter(completes).collect::<Vec<_>>()
                })
            };
            (0..4)
                .map(work)
                .collect::<Vec<_>>()
                .into_iter()
                .flat_map(|worker| worker.join().unwrap())
                .collect()
        });
        assert_eq!(disk.faults(), 1);
        disk.power_cut();
        drop(tenant);
        let tenant = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
        assert!(acknowledged.iter().all(|key| result_of(&tenant, key) == Some(key.repeat(500))));
    }
}

#[test]
fn any_subset_of_the_last_groups_sectors_may_reach_the_disk() {
    let open = |disk: &SimDisk| {
        let store = internal::open_in(&Store::builder(), disk, |config| {
            small_config(config);
            config.threads = Threads::Manual;
        });
        let store = store.unwrap();
        (store.tenant("shop").unwrap(), store)
    };
    // Each opening reuses the same sectors, and a dropped one must not look like a kept one.
    let result = |key: &str| vec![key.as_bytes()[0]; 14_000];
    let write = |disk: &SimDisk, key: &str, halt_at_sync: bool| {
        let (tenant, store) = open(disk);
        let owner = claimed(finish(&store, tenant.claim(key, fingerprint())));
        let mut completion = owner.complete(result(key)).into_future();
        assert!(poll_once(&mut completion).is_pending());
        if halt_at_sync {
            // redb trims its file after a commit, and leaves that unsynced. The reserve is never synced.
            for name in ["catalog", "reserve"] {
                disk.open(name).and_then(|file| file.sync()).unwrap();
            }
            assert_eq!(disk.unsynced_sectors(), 0);
            disk.plan(1, Fault::Halt);
        }
        assert_eq!(internal::engine(&store).unwrap().run(Task::Flush).is_err(), halt_at_sync);
        disk.kill();
    };
    let disk = SimDisk::new(0);
    write(&disk, "before", false);
    write(&disk, "torn", true);
    assert_eq!(disk.unsynced_sectors(), 4);

    for combination in 0..3usize.pow(4) {
        let outcomes = [0, 1, 2, 3].map(|sector| {
            [AfterCut::Kept, AfterCut::Dropped, AfterCut::Garbled]
                [combination / 3usize.pow(sector) % 3]
        });
        let disk = disk.fork();
        disk.power_cut_with(outcomes.into_iter());
        let first_reading = result_of(&open(&disk.fork()).0, "torn");
        // Garbling may hit only the padding behind the group, which is in its last sector.
        let is_whole = outcomes[..3] == [AfterCut::Kept; 3]
            && (outcomes[3] == AfterCut::Kept
                || outcomes[3] == AfterCut::Garbled && first_reading.is_some());
        assert_eq!(first_reading, is_whole.then(|| result("torn")), "{outcomes:?}");
        write(&disk, "after", false);
        disk.power_cut();

        let (tenant, _store) = open(&disk);
        assert!(["before", "after"].iter().all(|key| result_of(&tenant, key) == Some(result(key))));
        assert_eq!(result_of(&tenant, "torn"), first_reading);
        assert!(tenant.get("torn").blocking().unwrap().is_some());
    }
}
