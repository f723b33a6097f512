//! A reconciler beside cancellation and quotas. The conformance suite has its everyday cases.

use std::task::Poll;
use std::time::Duration;

use onceward::{Policy, Quota, Store, Tenant, Work};
use onceward_testkit::{claimed, fingerprint, poll_once};

use crate::support::*;

fn abandon(tenant: &Tenant, key: &str) {
    drop(tenant.claim(key, fingerprint()).store_request("pay").blocking());
}

#[tokio::test]
async fn a_call_that_is_dropped_at_any_await_loses_no_report() {
    for polls in 1..=4 {
        let tenant = embedded(Store::builder()).tenant("shop").unwrap();
        abandon(&tenant, "key");
        let mut reconciler = tenant.reconciler().max_attempts(1);
        let mut call = Box::pin(reconciler.next());
        let early = (0..polls).find_map(|_| {
            std::thread::sleep(Duration::from_millis(50));
            if let Poll::Ready(work) = poll_once(&mut call) { Some(work) } else { None }
        });
        drop(call);
        let later = tokio::time::timeout(Duration::from_secs(60), reconciler.next());
        let found = match early {
            Some(found) => found,
            None => later.await.expect("the report was lost"),
        };
        assert!(matches!(found, Ok(Work::GivenUp(_))));
    }
}

#[test]
fn a_tenant_at_its_quota_keeps_no_other_tenants_key_waiting() {
    let store = in_memory(Store::builder());
    for name in ["full", "other"] {
        abandon(&store.tenant(name).unwrap(), "key");
    }
    store.set_policy("full", Policy::new().quota(Quota::new().open_claims(1))).unwrap();
    let _held = claimed(claim(&store.tenant("full").unwrap(), "held"));
    let mut reconciler = store.reconciler().backoff(Duration::ZERO, HOUR).interval(Duration::ZERO);
    let found: Vec<_> = (0..2).filter_map(|_| reconciler.next_blocking().ok()).collect();
    assert!(matches!(&found[..], [Work::Finish(claim)] if claim.as_attempt().tenant() == "other"));
}

#[tokio::test]
async fn an_attempt_that_outlives_its_claim_does_not_count_against_the_concurrency() {
    let tenant = in_memory(Store::builder()).tenant("shop").unwrap();
    ["first", "second"].into_iter().for_each(|key| abandon(&tenant, key));
    let mut reconciler = tenant.reconciler().backoff(Duration::ZERO, HOUR).concurrency(1);
    let mut attempts = Vec::new();
    for _ in 0..2 {
        let work = tokio::time::timeout(Duration::from_secs(60), reconciler.next()).await;
        let Ok(Ok(Work::Finish(claim))) = work else { panic!("{work:?}") };
        attempts.push(claim.as_attempt().clone());
        claim.complete("done").await.unwrap();
    }
    assert_ne!(attempts[0].key(), attempts[1].key());
}
