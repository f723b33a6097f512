//! Copying a store's records into another.
#![allow(missing_docs)]

use onceward::{RunError, Status, Store};
use serde_json::json;

use super::Open;
use super::claims::claim;
use super::records::all_pages;
use crate::{claimed, recovered};

fn copy(from: &Store, to: &Store) -> u64 {
    let records = all_pages(|after| from.export(after)).into_values();
    to.import(records).blocking().unwrap().inserted
}

pub fn an_imported_fingerprint_matches_only_what_it_matched_before(open: Open<'_>) {
    let [from, to] = [(); 2].map(|()| open(Store::builder()));
    let pay = |store: &Store, request| {
        store.tenant("shop").unwrap().run("key", &request, async |_| Ok(())).blocking()
    };
    pay(&from, json!({"cents": 10})).unwrap();
    copy(&from, &to);
    for store in [&from, &to] {
        assert!(pay(store, json!({"cents": 10})).unwrap().replayed);
        assert!(matches!(
            pay(store, json!({"cents": 10, "note": null})),
            Err(RunError::Mismatch(_))
        ));
    }
}

pub fn a_second_copy_replaces_the_first_copy_of_unfinished_work(open: Open<'_>) {
    let [from, to] = [(); 2].map(|()| open(Store::builder()));
    let [source, target] = [&from, &to].map(|store| store.tenant("shop").unwrap());
    let keys = ["finished", "went on", "tried here", "another's"];
    let [finished, went_on, tried_here, another] = keys.map(|key| claimed(claim(&source, key)));
    drop(claimed(claim(&target, "another's")));
    assert_eq!(copy(&from, &to), 3);

    drop(recovered(claim(&target, "tried here")));
    for claim in [finished, tried_here, another] {
        claim.complete("done").blocking().unwrap();
    }
    went_on.save_progress("half").blocking().unwrap();
    drop(went_on);
    assert_eq!((copy(&from, &to), copy(&from, &to)), (2, 0));
    let [finished, went_on, tried_here, another] =
        keys.map(|key| target.get(key).blocking().unwrap().unwrap());
    assert_eq!((finished.result(), went_on.progress()), (Some(&b"done"[..]), Some(&b"half"[..])));
    assert_eq!([tried_here.status(), another.status()], [Status::Abandoned; 2]);
}

pub fn a_second_copy_replaces_the_mark_of_a_key_that_was_used_again(open: Open<'_>) {
    let [from, to] = [(); 2].map(|()| open(Store::builder()));
    let [source, target] = [&from, &to].map(|store| store.tenant("shop").unwrap());
    claimed(claim(&source, "key")).complete("first").blocking().unwrap();
    source.forget("key").blocking().unwrap();
    copy(&from, &to);
    claimed(claim(&source, "key")).complete("second").blocking().unwrap();
    assert_eq!(copy(&from, &to), 1);
    assert_eq!(target.get("key").blocking().unwrap().unwrap().result(), Some(&b"second"[..]));
}
