use std::collections::BTreeMap;
use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};

use onceward::{Claim, Error, ErrorKind, ManualClock, Result, Store, Tenant, Transaction};
use onceward_testkit::{claimed, fingerprint, recovered};
use proptest::prelude::*;

use crate::model::seeded;
use crate::support::*;

fn put(tx: &mut Transaction<'_>) -> Result<&'static str> {
    tx.put("table", "row", "value").map(|()| "result")
}

#[track_caller]
fn assert_wrote_nothing(tenant: &Tenant) -> Claim {
    assert_eq!(tenant.table("table").range(.., 9).blocking().unwrap(), []);
    recovered(claim(tenant, "key"))
}

#[test]
fn a_closure_can_refuse_for_good() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    let refuse = claimed(claim(&tenant, "key")).complete_with(|tx| {
        tx.mark_failed();
        put(tx)
    });
    refuse.blocking().unwrap();
    assert!(
        matches!(claim(&tenant, "key"), Ok(onceward::Outcome::Failed(stored)) if stored.bytes() == b"result")
    );
    assert_eq!(tenant.table("table").get("row").blocking().unwrap().unwrap(), b"value");
}

#[test]
fn a_closure_that_errs_panics_or_lost_its_claim_writes_nothing() {
    let clock = ManualClock::new();
    let tenant = in_memory(
        Store::builder().clock(clock.clone()).max_result_bytes(9).max_transaction_bytes(999),
    )
    .tenant("shop")
    .unwrap();
    let kind = |result: Result<&str>| result.unwrap_err().kind();

    let owner = claimed(tenant.claim("key", fingerprint()).lease(HOUR).blocking());
    clock.advance(HOUR);
    assert_eq!(kind(owner.complete_with(put).blocking()), ErrorKind::ClaimLost);

    let own_error = assert_wrote_nothing(&tenant)
        .complete_with(|tx| put(tx).and(Err::<&str, _>(Error::new(ErrorKind::Conflict, "mine"))));
    assert_eq!(kind(own_error.blocking()), ErrorKind::Conflict);

    let too_large =
        assert_wrote_nothing(&tenant).complete_with(|tx| put(tx).map(|_| "a long result"));
    assert_eq!(kind(too_large.blocking()), ErrorKind::TooLarge);

    let ignores_an_error = assert_wrote_nothing(&tenant).complete_with(|tx| {
        let result = put(tx);
        let _ = tx.put("table", "large", [0; 1000]);
        result
    });
    assert_eq!(kind(ignores_an_error.blocking()), ErrorKind::TooLarge);

    for awaited in [false, true] {
        let panics = assert_wrote_nothing(&tenant)
            .complete_with(|tx| put(tx).inspect(|_| panic!("on purpose")));
        let run = || {
            if awaited {
                onceward::internal::block_on(panics.into_future())
            } else {
                panics.blocking()
            }
        };
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    }
    assert_eq!(assert_wrote_nothing(&tenant).complete_with(put).blocking().unwrap(), "result");
    assert_eq!(tenant.table("table").get("row").blocking().unwrap().unwrap(), b"value");
}

#[test]
fn calling_the_store_from_a_closure_is_an_error() {
    let tenant = Store::in_memory().unwrap().tenant("shop").unwrap();
    let (outer, inner) = (claimed(claim(&tenant, "outer")), claimed(claim(&tenant, "inner")));
    let closure = |tx: &mut Transaction<'_>| {
        let errors = [
            claim(&tenant, "other").unwrap_err(),
            tenant.table("table").get("row").blocking().unwrap_err(),
            inner.complete_with(put).blocking().unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::Reentrant));
        put(tx)
    };
    outer.complete_with(closure).blocking().unwrap();
    drop(recovered(claim(&tenant, "inner")));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_closures_are_serial() {
    let store = embedded(Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let increment = |key: u16| {
        let claim = tenant.claim(key.to_be_bytes(), fingerprint());
        tokio::spawn(async {
            let commit = claimed(claim.await).complete_with(|tx| {
                let length = tx.get("table", "row")?.unwrap_or_default().len() + 1;
                tx.put("table", "row", vec![0; length]).map(|()| length.to_string())
            });
            commit.await.unwrap().parse::<usize>().unwrap()
        })
    };
    let mut seen = Vec::new();
    for task in (0..500).map(increment).collect::<Vec<_>>() {
        seen.push(task.await.unwrap());
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(1..=500));
    assert_eq!(store.stats().await.unwrap().writes, 1000);
}

#[test]
fn closures_that_run_during_a_sync_share_the_next() {
    let disk = onceward_testkit::disk::SimDisk::new(0);
    let store = on_simulated_disk(&disk).unwrap();
    let tenant = store.tenant("shop").unwrap();
    let owners: Vec<_> = (0..50).map(|key| claimed(claim(&tenant, [key]))).collect();
    store.sweep().blocking().unwrap();
    let (stall, before) =
        (crate::disk_faults::stall_syncs(&disk), store.stats().blocking().unwrap());
    let commit =
        |owner: onceward::Claim| owner.complete_with(|tx| tx.put("t", "row", "").map(|()| ""));
    std::thread::scope(|scope| {
        scope.spawn(|| together(owners.into_iter().map(|owner| commit(owner).into_future())));
        eventually(|| tenant.usage().blocking().unwrap().open_claims == 0);
        drop(stall);
    });
    // The stalled group and the one behind it, and an empty one before and after if the store idled.
    let after = store.stats().blocking().unwrap();
    assert!(after.writes - before.writes == 50 && after.groups - before.groups <= 4, "{after:?}");
}

#[test]
fn tables_of_tenants_are_apart_count_as_usage_and_are_purged() {
    let directory = scratch();
    let store = Store::open(&directory).unwrap();
    for (name, table) in [("a", "bc"), ("ab", "c"), ("a", "b")] {
        let fill = |tx: &mut Transaction<'_>| {
            (0..200).try_for_each(|row| tx.put(table, [row], name)).map(|()| "")
        };
        claimed(claim(&store.tenant(name).unwrap(), table)).complete_with(fill).blocking().unwrap();
    }
    let before = store.tenant("a").unwrap().usage().blocking().unwrap();
    drop(store);

    let store = Store::open(&directory).unwrap();
    let [a, ab] = ["a", "ab"].map(|name| store.tenant(name).unwrap());
    assert_eq!((a.usage().blocking().unwrap(), before.bytes), (before, 3 + 200 * (5 + 4)));
    assert_eq!(a.table("c").range(.., 999).blocking().unwrap(), []);
    assert_eq!(a.table("").get("row").blocking().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(a.purge().blocking().unwrap().rows, 400);
    assert_eq!(a.usage().blocking().unwrap(), onceward::Usage::default());
    assert_eq!(ab.table("c").range(.., 999).blocking().unwrap().len(), 200);
}

fn any_key() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop::sample::select(&[0, 1, 255][..]), 0..3)
}

fn any_bound() -> impl Strategy<Value = Bound<Vec<u8>>> {
    prop_oneof![
        any_key().prop_map(Bound::Included),
        any_key().prop_map(Bound::Excluded),
        Just(Bound::Unbounded)
    ]
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn ranges_merge_own_writes_recent_commits_and_the_archive(
        commits in prop::collection::vec(
            (prop::collection::vec((any_key(), any::<Option<u8>>()), 0..6), (any_bound(), any_bound()), 0..8usize, any::<bool>()),
            1..20,
        )
    ) {
        let (store, mut model) = (Store::in_memory()?, BTreeMap::new());
        let tenant = store.tenant("shop")?;
        for (key, (writes, bounds, limit, checkpoint)) in (0u8..).zip(commits) {
            model.extend(writes.iter().cloned());
            let live = model.iter().filter_map(|(key, value)| Some((key.clone(), vec![(*value)?])));
            let expected: Vec<_> = live.filter(|(key, _)| std::ops::RangeBounds::contains(&bounds, key)).take(limit).collect();
            let commit = claimed(claim(&tenant, [key])).complete_with(|tx| {
                tx.put("tablf", "", "a neighbour")?;
                for (key, value) in &writes {
                    match value {
                        Some(value) => tx.put("table", key, [*value])?,
                        None => tx.remove("table", key)?,
                    }
                }
                assert_eq!(tx.range("table", bounds.clone(), limit)?, expected);
                Ok::<_, Error>("")
            });
            commit.blocking()?;
            if checkpoint {
                store.sweep().blocking()?;
            }
            prop_assert_eq!(tenant.table("table").range(bounds, limit).blocking()?, expected);
        }
    }
}
