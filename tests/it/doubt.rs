//! Keys in doubt through time and restores. The conformance suite has the cases for every backend.

use std::cell::Cell;
use std::sync::Arc;

use onceward::{Attempt, Builder, DownstreamKeys, Failure, ManualClock, Store, Tenant};
use onceward_testkit::{claimed, fingerprint, recovered};

use crate::support::*;

/// What `work` logs on this thread.
fn log_of(work: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt().with_writer(Arc::new(file.reopen().unwrap()));
    tracing::subscriber::with_default(logger.finish(), work);
    std::fs::read_to_string(file).unwrap()
}

#[test]
fn a_message_in_doubt_that_is_redelivered_for_a_year_never_runs_again() {
    let (clock, runs) = (ManualClock::new(), Cell::new(0));
    let store = in_memory(Store::builder().clock(clock.clone()));
    let cut_off = async |_| {
        runs.set(runs.get() + 1);
        vec![Err::<(), _>("cut off".into())]
    };
    for _ in 0..365 * 4 {
        let reports = store.tenant("shop").unwrap().run_many([("m1", 10)], cut_off).blocking();
        assert!(reports.unwrap()[0].is_err());
        clock.advance(6 * HOUR);
    }
    store.sweep().blocking().unwrap();
    assert_eq!((runs.get(), store.stats().blocking().unwrap().keys_in_doubt), (1, 1));
}

#[test]
fn each_expiry_in_doubt_is_logged_and_counted_once() {
    let (clock, directory) = (ManualClock::new(), scratch());
    let builder = Store::builder().ttl(HOUR).abandoned_ttl(HOUR).background_sweep(false);
    let store = builder.clock(clock.clone()).open(&directory).unwrap();
    let (tenant, engine) =
        (store.tenant("shop").unwrap(), onceward::internal::engine(&store).unwrap());
    complete(&tenant, "finished", "");
    for key in ["archived", "replaced"] {
        drop(claim(&tenant, key));
    }
    store.sweep().blocking().unwrap();
    drop(claim(&tenant, "journaled"));
    clock.advance(2 * HOUR);
    let log = log_of(|| {
        complete(&tenant, "replaced", "");
        engine.run(onceward_engine::Task::Sweep).unwrap();
    });
    let expiries = Vec::from_iter(log.lines().filter(|line| line.contains("expired in doubt")));
    for key in ["archived", "replaced", "journaled"] {
        assert!(expiries.iter().any(|line| line.contains(key)), "{log}");
    }
    assert_eq!((expiries.len(), store.stats().blocking().unwrap().doubts_expired), (3, 3));
}

#[test]
fn a_key_in_doubt_that_had_an_expiry_loses_it_at_the_next_opening() {
    let (clock, directory) = (ManualClock::new(), scratch());
    let open = |builder: Builder| builder.clock(clock.clone()).open(&directory).unwrap();
    let tenant = open(Store::builder().abandoned_ttl(48 * HOUR)).tenant("shop").unwrap();
    let downstream_key = claimed(claim(&tenant, "key")).downstream_key();
    drop(tenant);
    tool([&"sweep", &directory.path(), &"--json"]).json();
    let expiry = |store: Store| store.export(None).blocking().unwrap().records[0].expires_at();
    assert!(
        expiry(open(Store::builder().abandoned_ttl(48 * HOUR))).is_some(),
        "the tool changed it"
    );

    assert_eq!(expiry(open(Store::builder())), None);
    clock.advance(1000 * HOUR);
    let later = recovered(claim(&open(Store::builder()).tenant("shop").unwrap(), "key"));
    assert_eq!(later.downstream_key(), downstream_key);
}

fn charge(tenant: &Tenant) -> String {
    let send = async |attempt: Attempt| Ok::<_, Failure>(attempt.downstream_key());
    tenant.run("order-1", &10, send).blocking().unwrap().value
}

#[test]
fn a_restored_backup_says_what_it_lacks_and_sends_the_same_downstream_key() {
    let (clock, root) = (ManualClock::new(), scratch());
    let open = |name| Store::builder().clock(clock.clone()).open(root.path().join(name)).unwrap();
    let store = open("live");
    store.backup(root.path().join("backup")).blocking().unwrap();
    let sent = charge(&store.tenant("shop").unwrap());
    for lacks in ["3600", "7200"] {
        clock.advance(HOUR);
        let log = log_of(|| drop(open("backup")));
        assert!(log.contains("is a backup") && log.contains(lacks), "{log}");
    }
    assert_eq!(charge(&open("backup").tenant("shop").unwrap()), sent);
    assert!(!log_of(|| drop(open("backup"))).contains("is a backup"));
}

#[test]
fn the_options_of_downstream_keys_override_the_ttl_and_set_services_apart() {
    let sent = |builder: &Builder| charge(&in_memory(builder.clone()).tenant("shop").unwrap());
    let repeats = |builder: Builder| sent(&builder) == sent(&builder);
    assert!(repeats(Store::builder().ttl(HOUR).downstream_keys(DownstreamKeys::Derived)));
    assert!(!repeats(Store::builder().downstream_keys(DownstreamKeys::Random)));
    let [billing, shipping] =
        ["billing", "shipping"].map(|it| Store::builder().downstream_namespace(it));
    assert!(repeats(billing.clone()) && sent(&billing) != sent(&shipping));
    assert_eq!(sent(&Store::builder()), sent(&crate::encryption::with_key([1; 32])));
}

/// Gateways remember these, so no release may change them.
#[test]
fn derived_downstream_keys_are_frozen() {
    let tenant =
        in_memory(Store::builder().downstream_namespace("billing")).tenant("shop").unwrap();
    let claim = claimed(tenant.claim("order-1", fingerprint()).blocking());
    let step = claim.as_attempt().step("charge", async |key| Ok(key));
    assert_eq!(
        [claim.downstream_key(), onceward::internal::block_on(step).unwrap()],
        ["d62a1866-e997-8dce-8feb-c9aaf8e63876", "5c75103e-1e02-8c95-8998-7a93acb2d7db"]
    );
}
