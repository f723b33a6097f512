//! What the conformance suite leaves out, because only the embedded engine has it.

use std::sync::Arc;
use std::time::Duration;

use onceward::{ErrorKind, ManualClock, Outcome, Store, internal};
use onceward_engine::{Task, Threads};
use onceward_testkit::damage::finish;
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, fingerprint, poll_once, recovered, small_config};

use crate::support::*;

#[test]
fn sixty_four_threads_and_a_thousand_tasks_get_one_owner() {
    let tenant = embedded(Store::builder()).tenant("shop").unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let gate = Arc::new(tokio::sync::RwLock::new(()));
    let closed = gate.blocking_write();
    let race_as_task = |_| {
        let (gate, call) = (gate.clone(), tenant.claim("key", fingerprint()));
        runtime.spawn(async move {
            drop(gate.read().await);
            call.await
        })
    };
    let tasks: Vec<_> = (0..1000).map(race_as_task).collect();
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let race = || {
            drop(gate.blocking_read());
            claim(&tenant, "key")
        };
        let threads: Vec<_> = (0..64).map(|_| scope.spawn(race)).collect();
        drop(closed);
        let tasks = tasks.into_iter().map(|task| runtime.block_on(task).unwrap());
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .chain(tasks)
            .map(Result::unwrap)
            .collect()
    });
    let count =
        |wanted: fn(&Outcome) -> bool| outcomes.iter().filter(|outcome| wanted(outcome)).count();
    assert_eq!(count(|outcome| matches!(outcome, Outcome::Claimed(_))), 1);
    assert_eq!(count(|outcome| matches!(outcome, Outcome::InProgress(_))), 1063);
}

#[test]
fn a_released_key_stays_absent_through_checkpoints_and_reopening() {
    let directory = scratch();
    let store = Store::open(&directory).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let archived_while_open = claimed(claim(&tenant, "archived"));
    store.sweep().blocking().unwrap();
    archived_while_open.release().blocking().unwrap();
    claimed(claim(&tenant, "hot")).release().blocking().unwrap();
    store.sweep().blocking().unwrap();
    drop((store, tenant));

    let store = Store::open(&directory).unwrap();
    assert_eq!(store.stats().blocking().unwrap().usage.keys, 0);
    for key in ["archived", "hot"] {
        drop(claimed(claim(&store.tenant("shop").unwrap(), key)));
    }
}

#[test]
fn a_claim_future_dropped_at_each_await_point_never_sticks() {
    let tasks = [Task::Deferred, Task::Flush, Task::Deferred, Task::Flush];
    for progress in 0..=2 * tasks.len() {
        let manual = |config: &mut onceward_engine::Config| {
            small_config(config);
            config.threads = Threads::Manual;
        };
        let store = internal::open_in(&Store::builder(), &SimDisk::new(0), manual).unwrap();
        let (tenant, engine) = (store.tenant("shop").unwrap(), internal::engine(&store).unwrap());
        // Archived and abandoned, so that a claim must read the disk and then swap twice.
        drop(finish(&store, tenant.claim("key", fingerprint())));
        [Task::Flush, Task::Checkpoint].into_iter().for_each(|task| engine.run(task).unwrap());

        let mut future = tenant.claim("key", fingerprint()).into_future();
        for point in 0..progress {
            match point % 2 {
                0 if poll_once(&mut future).is_ready() => break,
                0 => {}
                _ => engine.run(tasks[point / 2]).unwrap(),
            }
        }
        drop(future);
        drop(recovered(finish(&store, tenant.claim("key", fingerprint()))));
    }
}

#[test]
fn a_waiter_does_not_poll_and_wakes_when_a_manual_clock_ends_the_lease() {
    let clock = ManualClock::new();
    let store = in_memory(Store::builder().clock(clock.clone()));
    let tenant = store.tenant("shop").unwrap();
    let _hung = claimed(tenant.claim("key", fingerprint()).lease(HOUR).blocking());

    let mut waiter = tenant.claim("key", fingerprint()).wait(HOUR).into_future();
    let wakes = Wakes::of_pending(&mut waiter);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(wakes.count(), 0);

    clock.advance(HOUR);
    assert_eq!(wakes.count(), 1);
    drop(recovered(internal::block_on(waiter)));
}

#[test]
fn debug_never_shows_results_or_progress_and_escapes_keys() {
    let tenant = Store::in_memory().unwrap().tenant("shop\n").unwrap();
    let owner = claimed(claim(&tenant, "\x1b[31m"));
    owner.save_progress("secret").blocking().unwrap();
    drop(owner);
    let owner = recovered(claim(&tenant, "\x1b[31m"));
    let mut shown = vec![format!("{owner:?}")];
    owner.complete("secret").blocking().unwrap();
    let atomic =
        |key| tenant.claim(key, fingerprint()).atomically(|_| Ok::<_, onceward::Error>("secret"));
    shown.extend([
        format!("{:?}", claim(&tenant, "\x1b[31m")),
        format!("{:?}", tenant.get("\x1b[31m").blocking()),
        format!("{:?}", atomic("\x1b[31m")),
        format!("{:?}", atomic("\x1b[31m").blocking()),
    ]);
    for shown in shown {
        assert!(shown.contains("[31m") && !shown.contains(char::is_control), "{shown}");
        assert!(!shown.contains("secret") && !shown.contains("115, 101"), "{shown}");
    }
    assert_eq!(format!("{:?}", atomic("new").blocking()), "Ok(Committed)");
}

#[test]
fn bad_settings_are_refused_before_anything_is_created() {
    let parent = scratch();
    let builders = [
        Store::builder().ttl(Duration::ZERO),
        Store::builder().abandoned_ttl(Duration::MAX),
        Store::builder().max_key_bytes(0),
        Store::builder().max_result_bytes(usize::MAX),
        Store::builder().durability(onceward::Durability::Relaxed(Duration::ZERO)),
    ];
    for builder in builders {
        assert_eq!(
            builder.open(parent.path().join("store")).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert!(files_in(&parent).is_empty());
}

#[test]
fn raising_the_result_limit_grows_the_journal_and_lowering_it_loses_nothing() {
    let (directory, large) = (scratch(), vec![7; 9 << 20]);
    drop(Store::open(&directory).unwrap());
    let tenant = Store::builder()
        .max_result_bytes(9 << 20)
        .open(&directory)
        .unwrap()
        .tenant("shop")
        .unwrap();
    (0..6).for_each(|key| complete(&tenant, [key], &large));
    drop(tenant);
    let tenant = Store::open(&directory).unwrap().tenant("shop").unwrap();
    assert!((0..6).all(|key| result_of(&tenant, [key]).as_ref() == Some(&large)));
}

#[test]
fn futures_that_are_never_polled_again_hold_up_nobody() {
    let store = embedded(Store::builder());
    let tenant = store.tenant("t").unwrap();
    for round in 0..5 {
        let mut stalled: Vec<_> = (0..100)
            .map(|key| tenant.claim(format!("{round} {key}"), fingerprint()).into_future())
            .collect();
        stalled.iter_mut().for_each(|future| drop(onceward_testkit::poll_once(future)));
        complete(&tenant, format!("after {round}"), "done");
        assert_eq!(result_of(&tenant, format!("after {round}")).unwrap(), b"done");
    }
}
