//! Which of a Redis primary's replicas a write waits for.

use onceward::{ErrorKind, Outcome, Tenant};
use onceward_redis::Replicas;
use onceward_testkit::claimed;

use super::redis_deployments::*;
use super::*;
use crate::support::*;

fn shop(builder: onceward_redis::Builder) -> Tenant {
    builder.connect().blocking().unwrap().tenant("shop").unwrap()
}

/// Completes some keys, and returns those that `primary` holds.
fn keys_on(primary: &str, tenant: &Tenant, prefix: &str) -> Vec<String> {
    (0..60).for_each(|key| complete(tenant, key.to_string(), ""));
    let names: Vec<String> = tell(primary, &format!("KEYS {prefix}:*"));
    names.iter().map(|name| name.rsplit(':').next().unwrap().into()).collect()
}

#[test]
#[ignore = "needs servers"]
fn a_silent_replica_is_awaited_until_it_is_marked_down_and_leases_are_renewed_meanwhile() {
    for deployment in [Deployment::Sentinel, Deployment::Cluster] {
        let ((primary, replicas), prefix) = (deployment.settle(), namespace());
        let builder = deployment.builder().prefix(&prefix).lease(LEASE);
        let [tenant, other] = [builder.clone(), builder].map(shop);
        let keys = keys_on(primary, &tenant, &prefix);
        for key in &keys[..3] {
            tell::<()>(primary, &format!("DEL {prefix}:shop:{key}"));
        }
        let [finished, held] = [0, 1].map(|index| claimed(claim(&tenant, &keys[index])));

        deployment.mark_down_after(HOUR, None);
        let frozen = freeze(replicas[0]);
        // Each takes the whole time-out, which is more than two leases.
        let completed = finished.complete("paid").blocking();
        let (replayed, new) = std::thread::scope(|scope| {
            let replayed = scope.spawn(|| claim(&other, &keys[0]));
            let new = claim(&tenant, &keys[2]);
            (replayed.join().unwrap(), new)
        });
        let was_claim_written: bool = tell(primary, &format!("EXISTS {prefix}:shop:{}", keys[2]));
        deployment.mark_down_after(MARKED_DOWN_AFTER, Some(replicas[0]));
        for error in [completed.unwrap_err(), replayed.unwrap_err(), new.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Unavailable, "{deployment:?}: {error}");
            assert!(error.to_string().contains("not marked down"), "{error}");
        }
        assert!(!was_claim_written);

        eventually(|| matches!(claim(&tenant, &keys[0]), Ok(Outcome::Completed(_))));
        held.complete("paid").blocking().unwrap();
        complete(&tenant, &keys[2], "");
        drop(frozen);
        deployment.mark_down_after(MARKED_DOWN_AFTER, None);
    }
}

/// This is how Sentinel begins a planned failover. The old primary goes on taking writes.
#[test]
#[ignore = "needs servers"]
fn a_replica_that_stays_does_not_acknowledge_for_one_that_was_promoted() {
    let (primary, replicas) = Deployment::Sentinel.settle();
    let builder = || Deployment::Sentinel.builder().prefix(namespace());
    let impatient = || builder().timeout(Duration::from_secs(2));
    let tenants = [shop(impatient()), shop(impatient().wait_for(Replicas::Received(1)))];
    let lossy = shop(builder().allow_failover_loss().wait_for(Replicas::Received(1)));
    tenants.iter().for_each(|tenant| complete(tenant, "before", ""));

    // With a wrong login it stays away, even if Sentinel sends it back.
    tell::<()>(replicas[0], "CONFIG SET masterauth wrong masteruser nobody");
    tell::<()>(replicas[0], "REPLICAOF NO ONE");
    let claims = tenants.each_ref().map(|tenant| claim(tenant, "after"));
    let allowed = claim(&lossy, "after");
    tell::<()>(replicas[0], "CONFIG SET masterauth  masteruser ");
    tell::<()>(replicas[0], &format!("REPLICAOF 127.0.0.1 {}", port(primary)));
    for outcome in claims {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    drop(claimed(allowed));
    for tenant in &tenants {
        eventually(|| matches!(claim(tenant, "after"), Ok(Outcome::Claimed(_))));
    }
}

#[test]
#[ignore = "needs servers"]
fn writes_go_on_while_the_sentinels_are_down() {
    Deployment::Sentinel.settle();
    let tenant = shop(Deployment::Sentinel.builder().prefix(namespace()).timeout(10 * LEASE));
    complete(&tenant, "first", "");
    let outcomes = SENTINELS.map(|sentinel| {
        run_script(&["--stop", sentinel]);
        // Longer than the store goes by their last answer.
        std::thread::sleep(Duration::from_millis(1100));
        claim(&tenant, sentinel)
    });
    SENTINELS.iter().for_each(|sentinel| run_script(&["--start", sentinel]));
    outcomes.into_iter().for_each(|outcome| drop(claimed(outcome)));
}

#[test]
#[ignore = "needs servers"]
fn a_server_without_replicas_gets_no_commands_about_them_with_each_write() {
    for server in [Server::Redis, Server::Cluster] {
        let tenant = shop(onceward_redis::builder(server.url()).prefix(namespace()));
        tell_redis::<()>(&server.url(), "CONFIG RESETSTAT");
        (0..300u32).for_each(|key| complete(&tenant, key.to_be_bytes(), ""));
        let stats: redis::InfoDict = tell_redis(&server.url(), "INFO commandstats");
        let calls = |name: &str| {
            let line = stats.get::<String>(&format!("cmdstat_{name}"));
            line.map_or(0, |line| line.split(['=', ',']).nth(1).unwrap().parse().unwrap())
        };
        // The recurring check asks for INFO.
        assert!(calls("set") > 100 && calls("info") < 20 && calls("wait") == 0, "{stats:?}");
    }
}

/// `None` if the server is older than `WAITAOF`, and so is refused.
fn synced_builder() -> Option<onceward_redis::Builder> {
    let builder = onceward_redis::builder(url_of("newer")).prefix(namespace());
    let builder = builder.wait_for(Replicas::Synced(1));
    if tell::<Vec<redis::Value>>("newer", "COMMAND INFO waitaof") != [redis::Value::Nil] {
        return Some(builder);
    }
    assert!(std::env::var_os("NEWER_REDIS_SERVER").is_none(), "it must be 7.2 or later");
    assert_eq!(builder.connect().blocking().unwrap_err().kind(), ErrorKind::Unsupported);
    None
}

#[test]
#[ignore = "needs servers"]
fn waiting_for_the_log_of_a_replica_that_has_none_or_syncs_it_late_is_refused() {
    let Some(builder) = synced_builder() else { return };
    let running = builder.clone().connect().blocking().unwrap();
    let tenant = running.tenant("shop").unwrap();
    complete(&tenant, "key", "synced");
    for (flaw, cause) in
        [("appendonly no", "appendonly is no"), ("appendfsync everysec", "appendfsync is everysec")]
    {
        tell::<()>("newer_replica", &format!("CONFIG SET {flaw}"));
        let (refused, health) = (builder.clone().connect().blocking(), running.health().blocking());
        tell::<()>("newer_replica", "CONFIG SET appendonly yes appendfsync always");
        for error in [refused.unwrap_err(), health.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains(cause), "{error}");
        }
        eventually(|| matches!(claim(&tenant, "key"), Ok(Outcome::Completed(_))));
    }
}

#[test]
#[ignore = "needs servers"]
fn a_replica_that_syncs_each_second_and_hides_it_lets_no_lease_lapse() {
    let Some(builder) = synced_builder() else { return };
    let tenant = shop(builder.lease(2 * LEASE).timeout(Duration::from_secs(60)));
    let held = claimed(claim(&tenant, "held"));
    tell::<()>("newer_replica", "ACL SETUSER default -config|get");
    tell::<()>("newer_replica", "CONFIG SET appendfsync everysec");
    // Each is too large for a batch.
    let result = vec![0; 10_000];
    let start = |key: u8| tenant.claim([key], onceward_testkit::fingerprint()).into_future();
    let finish = |outcome| claimed(outcome).complete(&result).into_future();
    let completed = together(together((0..12).map(start)).into_iter().map(finish));
    let kept = held.complete("paid").blocking();
    tell::<()>("newer_replica", "CONFIG SET appendfsync always");
    tell::<()>("newer_replica", "ACL SETUSER default +@all");
    completed.into_iter().chain([kept]).for_each(Result::unwrap);
}
