use std::time::Duration;

use onceward::{ErrorKind, Store};
use onceward_testkit::{claimed, fingerprint, recovered};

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
