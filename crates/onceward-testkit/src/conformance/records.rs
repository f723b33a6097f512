//! Tenants, quotas, and the operator's calls.
#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, SystemTime};

use onceward::{
    Cursor, ErrorKind, Fingerprint, Op, Outcome, Page, Policy, Quota, Record, Resolution, Status,
    Store,
};

use super::claims::{assert_completed, claim, one_of_each};
use super::{LONG, Open, SHORT, outlast_short};
use crate::{claimed, fingerprint, recovered};

/// All pages of a listing, by tenant and key.
pub fn all_pages(page: impl Fn(Option<Cursor>) -> Op<Page>) -> BTreeMap<(String, Vec<u8>), Record> {
    let (mut records, mut after) = (BTreeMap::new(), None);
    loop {
        let page = page(after).blocking().unwrap();
        records.extend(
            page.records
                .into_iter()
                .map(|record| ((record.tenant().into(), record.key().into()), record)),
        );
        let Some(next) = page.next else { return records };
        after = Some(next);
    }
}

/// All that a move must keep of a record.
pub fn essence(record: &Record) -> impl PartialEq + std::fmt::Debug + std::hash::Hash + use<> {
    let payloads =
        (record.result().map(Vec::from), record.progress().map(Vec::from), record.downstream_key());
    let times = (record.created_at(), record.status_since(), record.expires_at());
    (
        record.tenant().to_owned(),
        record.key().to_vec(),
        record.status(),
        record.fingerprint(),
        record.attempt(),
        payloads,
        times,
    )
}

pub fn tenants_and_odd_keys_stay_apart(open: Open<'_>) {
    let store = open(Store::builder());
    let pairs: [(&str, &[u8]); 9] = [
        ("a", b"bc"),
        ("ab", b"c"),
        ("a", b"b:c"),
        ("a:b", b"c"),
        ("A", b"bc"),
        ("a*", b"{x}"),
        ("[a]?\\", b"\xff\x00\r\n"),
        ("a\0'; drop table x; --", b"%"),
        ("ünï", b"bc"),
    ];
    for (index, (tenant, key)) in (0u8..).zip(pairs) {
        claimed(claim(&store.tenant(tenant).unwrap(), key)).complete([index]).blocking().unwrap();
    }
    for (index, (name, key)) in (0u8..).zip(pairs) {
        let tenant = store.tenant(name).unwrap();
        assert_completed(&tenant, key, [index]);
        let listed = all_pages(|after| tenant.export(after));
        assert_eq!(
            listed.len(),
            pairs.iter().filter(|(other, _)| *other == name).count(),
            "{name:?}"
        );
        assert!(listed.contains_key(&(name.into(), key.into())));
    }
}

pub fn a_tenant_stops_at_its_quota(open: Open<'_>) {
    let store = open(Store::builder().tenant_quota(Quota::new().keys(5)));
    store.set_policy("large", Policy::new().quota(Quota::new().keys(u64::MAX))).unwrap();
    let [small, large] = ["small", "large"].map(|name| store.tenant(name).unwrap());
    let still_open = one_of_each(&small);
    claimed(claim(&small, "fifth")).complete("").blocking().unwrap();

    let refused = claim(&small, "sixth").unwrap_err();
    assert_eq!(
        (refused.kind(), refused.to_string()),
        (ErrorKind::QuotaExceeded, "tenant \"small\" is at its quota of 5 keys".into())
    );
    assert_completed(&small, "completed", "yes");
    still_open.complete("late").blocking().unwrap();
    recovered(claim(&small, "abandoned")).complete("").blocking().unwrap();
    for key in 0..10 {
        claimed(claim(&large, [key])).complete("").blocking().unwrap();
    }
    assert_eq!(small.usage().blocking().unwrap().keys, 5);
}

pub fn keys_in_doubt_are_counted_until_they_are_settled(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let claim = |key| tenant.claim(key, fingerprint());
    let in_doubt = || {
        let listed = all_pages(|after| store.unfinished(LONG, after)).len() as u64;
        assert_eq!(store.stats().blocking().unwrap().keys_in_doubt, listed);
        listed
    };
    let _held = claimed(claim("held").blocking());
    let _lapsed = claimed(claim("lapsed").lease(SHORT).blocking());
    claimed(claim("done").blocking()).complete("").blocking().unwrap();
    ["retried", "resolved"].into_iter().for_each(|key| drop(claim(key).blocking()));
    outlast_short();
    // A read waits for the write that a dropped claim makes.
    let resolved = tenant.get("resolved").blocking().unwrap().unwrap();
    tenant.get("retried").blocking().unwrap();
    assert_eq!(in_doubt(), 3);
    recovered(claim("retried").blocking()).complete("").blocking().unwrap();
    store.resolve(&resolved, Resolution::Forget).blocking().unwrap();
    assert_eq!(in_doubt(), 1);
}

pub fn unfinished_work_is_listed_and_resolved(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let owner = one_of_each(&tenant);
    let listed = |open_for| {
        all_pages(|after| store.unfinished(open_for, after)).into_values().collect::<Vec<_>>()
    };
    assert_eq!(listed(LONG).iter().map(Record::key).collect::<Vec<_>>(), [b"abandoned"]);
    let [abandoned, open] = &listed(Duration::ZERO)[..] else { panic!("two are unfinished") };
    assert_eq!((abandoned.status(), open.status()), (Status::Abandoned, Status::InProgress));

    store.resolve(open, Resolution::Complete(b"settled".into())).blocking().unwrap();
    assert_eq!(owner.complete("late").blocking().unwrap_err().kind(), ErrorKind::ClaimLost);
    assert_completed(&tenant, "open", "settled");

    drop(recovered(claim(&tenant, "abandoned")));
    assert_eq!(
        store.resolve(abandoned, Resolution::Forget).blocking().unwrap_err().kind(),
        ErrorKind::Conflict
    );
    let read = |key| tenant.get(key).blocking().unwrap().unwrap();
    store.resolve(&read("abandoned"), Resolution::Forget).blocking().unwrap();
    assert_eq!(claimed(claim(&tenant, "abandoned")).progress(), None);
    assert_eq!(
        store.resolve(&read("completed"), Resolution::Forget).blocking().unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

pub fn the_owner_of_a_forgotten_key_has_lost_it(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let endings: [fn(onceward::Claim) -> onceward::Op<()>; 3] =
        [|owner| owner.release(), |owner| owner.complete("late"), |owner| owner.renew()];
    for end in endings {
        let owner = claimed(claim(&tenant, "key"));
        let record = tenant.get("key").blocking().unwrap().unwrap();
        store.resolve(&record, Resolution::Forget).blocking().unwrap();
        assert_eq!(end(owner).blocking().unwrap_err().kind(), ErrorKind::ClaimLost);
    }
}

pub fn export_and_import_keep_everything(open: Open<'_>) {
    let (source, store, back) =
        (Store::in_memory().unwrap(), open(Store::builder()), open(Store::builder()));
    let tenant = source.tenant("shop").unwrap();
    drop(one_of_each(&tenant));
    for key in 0..2500u16 {
        claimed(claim(&tenant, key.to_be_bytes())).complete(key.to_string()).blocking().unwrap();
    }
    let everything =
        |store: &Store| all_pages(|after| store.export(after)).into_values().collect::<Vec<_>>();
    assert_eq!(store.import(everything(&source)).blocking().unwrap().inserted, 2504);
    let again = store.import(everything(&source)).blocking().unwrap();
    assert_eq!((again.inserted, again.present), (0, 2504));
    back.import(everything(&store)).blocking().unwrap();
    assert!(everything(&back).iter().map(essence).eq(everything(&source).iter().map(essence)));

    let _owner = claimed(claim(&tenant, "held"));
    store.import(tenant.get("held").blocking().unwrap()).blocking().unwrap();
    assert_eq!(recovered(claim(&store.tenant("shop").unwrap(), "held")).attempt(), 2);
}

pub fn an_unknown_fingerprint_matches_any_request(open: Open<'_>) {
    let store = open(Store::builder());
    let record = |key, expires_at| Record::completed("shop", key, "old", expires_at).unwrap();
    let imported = store
        .import([
            record("live", SystemTime::now() + LONG),
            record("stale", SystemTime::now() - LONG),
        ])
        .blocking()
        .unwrap();
    assert_eq!((imported.inserted, imported.expired), (1, 1));
    let tenant = store.tenant("shop").unwrap();
    for request in ["one", "another"] {
        assert!(matches!(
            tenant.claim("live", Fingerprint::of(request)).blocking(),
            Ok(Outcome::Completed(_))
        ));
    }
    drop(claimed(claim(&tenant, "stale")));
}

pub fn purge_removes_one_tenant(open: Open<'_>) {
    let store = open(Store::builder());
    let [gone, kept] = ["gone", "kept"].map(|name| store.tenant(name).unwrap());
    let _owners = [one_of_each(&gone), one_of_each(&kept)];
    let purged = gone.purge().blocking().unwrap();
    assert_eq!((purged.records, purged.skipped), (3, 1));
    assert_eq!(all_pages(|after| gone.export(after)).len(), 1);
    assert_eq!(all_pages(|after| kept.export(after)).len(), 4);
}

pub fn close_lets_open_claims_finish(open: Open<'_>) {
    let store = open(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    store.health().blocking().unwrap();
    thread::scope(|scope| {
        let closing = scope.spawn(|| store.close().blocking());
        while store.health().blocking().is_ok() {
            thread::yield_now();
        }
        assert_eq!(claim(&tenant, "new").unwrap_err().kind(), ErrorKind::Closed);
        assert!(!closing.is_finished());
        owner.complete("done").blocking().unwrap();
        closing.join().unwrap().unwrap();
    });
    assert_eq!(tenant.get("key").blocking().unwrap_err().kind(), ErrorKind::Closed);
}
