//! What an error tells its caller.

use std::error::Error as _;
use std::io;

use onceward::internal::{Client, Request};
use onceward::{ErrorKind, Failure, Store};
use onceward_testkit::disk::{Operation, SimDisk};

use crate::support::*;

#[test]
fn a_fault_of_the_system_is_the_source_of_its_error() {
    let parent = scratch();
    std::fs::write(parent.path().join("file"), "").unwrap();
    let error = Store::open(parent.path().join("file/store")).unwrap_err();
    assert!(error.source().unwrap().is::<io::Error>());
}

#[test]
fn a_handlers_error_and_the_stores_are_the_source_of_a_run_error() {
    let tenant = Store::builder().max_result_bytes(4).in_memory().unwrap().tenant("shop").unwrap();
    let run = |key, handled: Result<String, Failure>| {
        tenant.run(key, &(), async |_| handled).blocking().unwrap_err()
    };
    let cause = || io::Error::other("no gateway");
    assert!(run("unknown", Err(cause().into())).source().unwrap().is::<io::Error>());
    assert!(
        run("nothing", Err(Failure::nothing_happened(cause()))).source().unwrap().is::<io::Error>()
    );
    assert!(run("large", Ok("too large".into())).source().unwrap().is::<onceward::Error>());
    assert!(run("", Ok(String::new())).source().unwrap().is::<onceward::Error>());
}

#[test]
fn the_admin_socket_keeps_the_kind_of_an_error() {
    let directory = scratch();
    let _store = Store::builder().admin_socket(true).open(&directory).unwrap();
    let occupied = scratch();
    std::fs::write(occupied.path().join("notes.txt"), "").unwrap();
    let client = Client::connect(directory.path()).unwrap().unwrap();
    let backup = Request::Backup { destination: occupied.path().into() };
    assert_eq!(client.call(&backup, &|_, _| {}).unwrap_err().kind(), ErrorKind::NotAStore);
}

#[test]
fn a_panic_on_one_of_the_stores_threads_is_reported_with_its_message() {
    let disk = SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    complete(&store.tenant("shop").unwrap(), "key", "done");
    disk.set_hook(|operation, _| match operation {
        Operation::Write => std::panic::resume_unwind(Box::new("a bug in the engine")),
        _ => None,
    });
    for error in [store.sweep().blocking().unwrap_err(), store.health().blocking().unwrap_err()] {
        assert!(error.to_string().contains("a bug in the engine"), "{error}");
    }
}

#[test]
fn a_store_that_has_stopped_is_told_from_one_that_refused_a_call() {
    let (directory, quota) = (scratch(), onceward::Quota::new().keys(0));
    let store = Store::builder().tenant_quota(quota).open(&directory).unwrap();
    let refusal = || claim(&store.tenant("shop").unwrap(), "key").unwrap_err();
    assert!(!refusal().store_stopped());
    store.close().blocking().unwrap();
    assert!(refusal().store_stopped());
}
