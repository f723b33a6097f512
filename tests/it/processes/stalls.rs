//! A process that is frozen or slow.

use std::sync::mpsc;

use http::Version;
use onceward::{Atomic, ErrorKind};
use onceward_testkit::{claimed, fingerprint, recovered};
use rustix::process::{Pid, Signal, kill_process};

use super::{is_guest, join};
use crate::payments::Payments;
use crate::support::*;

#[test]
fn a_frozen_host_gives_unavailable_and_leaves_no_claim_without_a_guard() {
    let data = scratch();
    let host = Payments::start(data.path(), Version::HTTP_11);
    let (store, signal) =
        (join(&data), |it| kill_process(Pid::from_child(&host.process.0), it).unwrap());
    let shop = store.tenant("shop").unwrap();
    let [completed, dropped, kept] =
        ["completed", "dropped", "kept"].map(|key| claimed(claim(&shop, key)));
    signal(Signal::STOP);
    let status = format!("/proc/{}/stat", host.process.0.id());
    eventually(|| std::fs::read_to_string(&status).ok().is_none_or(|it| it.contains(") T ")));
    let timed_out =
        (0..).find_map(|key: u32| claim(&shop, key.to_string()).err().map(|it| (key, it)));
    let (key, error) = timed_out.unwrap();
    assert!(error.kind() == ErrorKind::Unavailable && !error.store_stopped(), "{error:?}");
    assert_eq!(store.health().blocking().unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(completed.complete("late").blocking().unwrap_err().may_have_committed());
    drop(dropped);

    signal(Signal::CONT);
    eventually(|| store.health().blocking().is_ok());
    claimed(claim(&shop, key.to_string())).release().blocking().unwrap();
    assert_eq!(result_of(&shop, "completed").unwrap(), b"late");
    drop(recovered(claim(&shop, "dropped")));
    kept.complete("").blocking().unwrap();
    assert!(is_guest(&store));
}

#[test]
fn a_guests_closure_that_hangs_loses_its_turn_and_writes_nothing() {
    let directory = scratch();
    let [host, guest] = [(); 2].map(|()| join(&directory).tenant("bank").unwrap());
    let ((began, has_begun), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
    let slow = std::thread::spawn(move || {
        let call = guest.claim("slow", fingerprint()).atomically(|tx| {
            began.send(()).unwrap();
            let _ = may_go_on.recv();
            tx.put("table", "row", "slow").map(|()| "")
        });
        call.blocking()
    });
    has_begun.recv().unwrap();
    let quick = host
        .claim("quick", fingerprint())
        .atomically(|tx| tx.put("table", "row", "quick").map(|()| ""));
    assert!(matches!(quick.blocking(), Ok(Atomic::Committed(_))));
    drop(go_on);
    assert_eq!(slow.join().unwrap().unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(host.table("table").get("row").blocking().unwrap().unwrap(), b"quick");
    assert!(host.get("slow").blocking().unwrap().is_none());
}
