//! What lasts when the host changes.

use std::sync::mpsc;
use std::time::Duration;

use http::Version;
use onceward::{Atomic, Error, ErrorKind, Outcome, Store, internal};
use onceward_testkit::{claimed, fingerprint, recovered};

use super::{is_guest, join};
use crate::payments::Payments;
use crate::support::*;

#[test]
fn a_live_process_keeps_its_claims_through_each_change_and_a_closed_one_does_not() {
    let directory = scratch();
    let (mut host, guest) = (join(&directory), join(&directory));
    let shop = guest.tenant("shop").unwrap();
    let saved = claimed(claim(&shop, "in the catalog"));
    guest.sweep().blocking().unwrap();
    let recent = claimed(claim(&shop, "in the journal"));
    let _hosts_own = claimed(claim(&host.tenant("shop").unwrap(), "left open"));
    for _ in 0..3 {
        let next = join(&directory);
        let _ = host.close().timeout(Duration::ZERO).blocking();
        host = next;
        for key in ["in the catalog", "in the journal"] {
            let outcome = claim(&host.tenant("shop").unwrap(), key);
            assert!(matches!(outcome, Ok(Outcome::InProgress(_))), "{key}: {outcome:?}");
        }
    }
    [saved, recent].into_iter().for_each(|claim| claim.complete("done").blocking().unwrap());
    drop(recovered(shop.claim("left open", fingerprint()).wait(HOUR).blocking()));
    let stats = guest.stats().blocking().unwrap();
    assert!(
        stats.host_changes > 0 && stats.usage.keys == 3 && stats.usage.open_claims == 0,
        "{stats:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_process_loses_its_claims_in_either_role_and_a_waiter_hears_of_it() {
    for is_host_killed in [true, false] {
        let data = scratch();
        let first = (!is_host_killed).then(|| join(&data));
        let service = Payments::start(data.path(), Version::HTTP_11);
        service.start_slow_charge("key");
        let store = join(&data);
        let alice = store.tenant("alice").unwrap();
        let open = alice.get("key").await.unwrap().unwrap();
        let waiting = alice.claim("key", open.fingerprint().unwrap()).wait(HOUR);
        let waiting = tokio::spawn(waiting.into_future());

        let stats = &tool([&"stats", &data.path(), &"--json"]).json()[0];
        let processes = stats["processes"].as_array().unwrap();
        let (host, pid) = (&processes[0], service.process.0.id());
        assert_eq!(
            (processes.len(), &host["role"]),
            (3 - usize::from(is_host_killed), &"host".into())
        );
        assert_eq!(host["pid"] == pid && host["program"] == "payments", is_host_killed, "{stats}");
        drop(service);
        drop(recovered(waiting.await.unwrap()));
        assert_eq!(is_guest(&store), first.is_some());
        drop((alice, store, first));
        assert!(files_in(&data).keys().all(|name| !name.starts_with("process-")));
    }
}

#[test]
fn a_host_that_has_stopped_after_a_fault_hands_over_and_keeps_its_claim_while_it_is_at_work() {
    let directory = scratch();
    let (host, guest) = (join(&directory), join(&directory));
    let (shop, at_work) =
        (guest.tenant("shop").unwrap(), claimed(claim(&host.tenant("shop").unwrap(), "key")));
    internal::engine(&host).unwrap().stop(Error::new(ErrorKind::Io, "the disk has failed"));
    complete(&shop, "other", "");
    assert!(!is_guest(&guest) && matches!(claim(&shop, "key"), Ok(Outcome::InProgress(_))));
    drop(at_work);
    drop(recovered(shop.claim("key", fingerprint()).wait(HOUR).blocking()));
    assert!(host.health().blocking().unwrap_err().store_stopped());
}

#[test]
fn a_closure_that_a_change_interrupts_writes_nothing_and_can_be_repeated() {
    let directory = scratch();
    let (mut host, guest) = (Some(join(&directory)), join(&directory));
    let bank = guest.tenant("bank").unwrap();
    let mut deposit = || {
        let call = bank.claim("key", fingerprint()).atomically(|tx| {
            let balance = tx.get("accounts", "alice")?.unwrap_or_default().len();
            drop(host.take());
            tx.put("accounts", "alice", vec![0; balance + 1]).map(|()| "")
        });
        call.blocking()
    };
    let refused = deposit().unwrap_err();
    assert!(
        refused.kind() == ErrorKind::Unavailable && !refused.may_have_committed(),
        "{refused:?}"
    );
    assert!(matches!(deposit(), Ok(Atomic::Committed(_))));
    assert_eq!(bank.table("accounts").get("alice").blocking().unwrap().unwrap(), [0]);
}

#[test]
fn closures_of_all_processes_take_turns() {
    let directory = scratch();
    let stores = [(); 3].map(|()| join(&directory));
    let (sender, lengths) = mpsc::channel();
    std::thread::scope(|scope| {
        for (thread, store) in (0u8..).zip(stores.iter().chain(&stores)) {
            let (bank, sender) = (store.tenant("bank").unwrap(), sender.clone());
            scope.spawn(move || {
                for key in 0..50 {
                    let commit = claimed(claim(&bank, [thread, key])).complete_with(|tx| {
                        let longer = vec![0; tx.get("table", "row")?.unwrap_or_default().len() + 1];
                        tx.put("table", "row", &longer).map(|()| longer)
                    });
                    sender.send(internal::block_on(commit.into_future()).unwrap().len()).unwrap();
                }
            });
        }
    });
    let mut lengths = Vec::from_iter(lengths.try_iter());
    lengths.sort_unstable();
    assert!(lengths.into_iter().eq(1..=300));
    assert_eq!(stores[2].tenant("bank").unwrap().purge().blocking().unwrap().rows, 1);
}

#[test]
fn a_guest_never_creates_a_store_in_place_of_the_one_that_it_had() {
    let parent = scratch();
    let directory = parent.path().join("long ".repeat(40)).join("path ".repeat(40));
    let (_host, guest) = (join(&directory), join(&directory));
    complete(&guest.tenant("shop").unwrap(), "key", "");
    std::fs::remove_dir_all(&directory).unwrap();
    eventually(|| {
        guest
            .health()
            .blocking()
            .is_err_and(|it| it.kind() == ErrorKind::NotAStore && it.store_stopped())
    });
    assert!(!directory.exists());
}

#[test]
fn a_guest_takes_a_backup() {
    let (directory, backup) = (scratch(), scratch());
    let (_host, guest) = (join(&directory), join(&directory));
    complete(&guest.tenant("shop").unwrap(), "key", "done");
    assert_eq!(guest.backup(&backup).blocking().unwrap(), 1);
    assert_eq!(
        result_of(&Store::open(&backup).unwrap().tenant("shop").unwrap(), "key").unwrap(),
        b"done"
    );
}

#[test]
fn a_guest_closes_although_its_reads_never_pause() {
    let directory = scratch();
    let (_host, guest) = (join(&directory), join(&directory));
    let shop = guest.tenant("shop").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| while shop.get("key").blocking().is_ok() {});
        }
        guest.close().blocking().unwrap();
    });
}
