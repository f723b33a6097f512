use std::task::Poll;
use std::time::Duration;

use onceward::{ErrorKind, Store};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, fingerprint, poll_once, recovered};

use crate::support::*;

#[test]
fn the_last_handle_or_claim_unlocks_the_directory() {
    let directory = scratch();
    let owner = claimed(claim(&Store::open(&directory).unwrap().tenant("shop").unwrap(), "key"));
    assert_eq!(Store::open(&directory).unwrap_err().kind(), ErrorKind::Locked);
    owner.complete("done").blocking().unwrap();
    assert_eq!(
        result_of(&Store::open(&directory).unwrap().tenant("shop").unwrap(), "key").unwrap(),
        b"done"
    );
}

#[test]
fn a_close_that_times_out_says_so_and_unlocks() {
    let directory = scratch();
    let store = Store::open(&directory).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let slow = claimed(claim(&tenant, "key"));
    assert_eq!(
        store.close().timeout(Duration::from_millis(20)).blocking().unwrap_err().kind(),
        ErrorKind::TimedOut
    );

    let reopened = Store::open(&directory).unwrap().tenant("shop").unwrap();
    let error = slow.complete("late").blocking().unwrap_err();
    assert_eq!((error.kind(), error.may_have_committed()), (ErrorKind::Closed, false));
    drop(recovered(claim(&reopened, "key")));
    store.close().blocking().unwrap();
}

#[tokio::test]
async fn the_last_handle_may_be_dropped_on_one_of_the_stores_own_threads() {
    let directory = scratch();
    let tenant = Store::open(&directory).unwrap().tenant("shop").unwrap();
    let owner = claimed(tenant.claim("key", fingerprint()).await);
    let (release, released) = std::sync::mpsc::channel::<()>();
    let commit = owner.complete_with(move |_| {
        let _ = released.recv();
        Ok::<_, onceward::Error>("done")
    });
    assert!(tokio::time::timeout(Duration::from_millis(20), commit).await.is_err());
    drop((tenant, release));

    let store = Store::builder().lock_wait(Duration::from_secs(60)).open(&directory).unwrap();
    assert_eq!(result_of(&store.tenant("shop").unwrap(), "key").unwrap(), b"done");
}

#[test]
fn a_closing_store_refuses_every_claim_that_was_not_waiting_already() {
    let store = Store::in_memory().unwrap();
    let tenant = store.tenant("shop").unwrap();
    complete(&tenant, "finished", "done");
    let _owner = claimed(claim(&tenant, "open"));
    assert!(poll_once(&mut store.close().into_future()).is_pending());
    for key in ["new", "open", "finished"] {
        assert_eq!(claim(&tenant, key).unwrap_err().kind(), ErrorKind::Closed, "{key}");
    }
}

#[test]
fn a_close_counts_claims_that_began_and_ended_on_different_threads() {
    let store = Store::in_memory().unwrap();
    let tenant = store.tenant("t").unwrap();
    let on_its_own_thread = |key: u8| {
        std::thread::scope(|scope| scope.spawn(|| claimed(claim(&tenant, [key]))).join().unwrap())
    };
    let mut claims: Vec<_> = (0..40).map(on_its_own_thread).collect();
    claims.drain(3..).for_each(|claim| claim.complete("done").blocking().unwrap());
    let error = store.close().timeout(Duration::from_millis(10)).blocking().unwrap_err();
    assert!(error.to_string().contains("with 3 claims still open"), "{error}");
}

#[tokio::test]
async fn a_store_reopens_at_once_after_a_cancelled_transaction() {
    let directory = scratch();
    for key in 0..10u8 {
        let tenant = Store::open(&directory).unwrap().tenant("shop").unwrap();
        assert!((0..key).all(|earlier| result_of(&tenant, [earlier]).is_some()));
        let commit = claimed(claim(&tenant, [key])).complete_with(|_| {
            std::thread::sleep(Duration::from_millis(20));
            Ok::<_, onceward::Error>("done")
        });
        assert!(poll_once(&mut commit.into_future()).is_pending());
    }
}

#[test]
fn results_that_wait_for_room_in_the_journal_are_stored_by_a_close() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let owners: Vec<_> = (0..200).map(|key| claimed(claim(&tenant, [key]))).collect();
    let stall = crate::disk_faults::stall_syncs(&disk);
    for owner in owners {
        assert!(poll_once(&mut owner.complete([7; 20_000]).into_future()).is_pending());
    }
    drop(stall);
    store.close().blocking().unwrap();
    let tenant = on_simulated_disk(&disk).unwrap().tenant("shop").unwrap();
    assert_eq!((0..200).filter_map(|key| result_of(&tenant, [key])).count(), 200);
}

#[test]
fn new_keys_are_refused_while_too_many_results_wait_for_the_disk() {
    let disk = SimDisk::new(0);
    let store = onceward::internal::open_in(&Store::builder(), &disk, |_| {}).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let owners: Vec<_> = (0..150).map(|key| claimed(claim(&tenant, [key]))).collect();
    let stall = crate::disk_faults::stall_syncs(&disk);
    let mut completions: Vec<_> =
        owners.into_iter().map(|owner| owner.complete(vec![7; 1 << 20]).into_future()).collect();
    assert!(completions.iter_mut().all(|completion| poll_once(completion).is_pending()));
    let refused = poll_once(&mut tenant.claim("new", fingerprint()).into_future());
    drop(stall);
    assert!(matches!(refused, Poll::Ready(Err(error)) if error.kind() == ErrorKind::Unavailable));
    assert!(completions.into_iter().all(|it| onceward::internal::block_on(it).is_ok()));
    drop(claimed(claim(&tenant, "new")));
}
