//! Tests that crash or reconfigure the servers.

mod resharding;

use std::collections::HashMap;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use http::Version;
use onceward::{ErrorKind, Outcome};
use onceward_testkit::claimed;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use super::*;
use crate::http::client::Client;
use crate::payments::{Payments, charge};
use crate::support::*;

fn control(action: &str, server: Server) {
    let name = match server {
        Server::Postgres => "postgres",
        Server::Redis => "redis",
        Server::Cluster => "node2",
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/servers.sh");
    assert!(Command::new(script).args([action, name]).status().unwrap().success());
}

fn configure(name: &str, value: &str) {
    let mut server = redis::Client::open(Server::Redis.url()).unwrap().get_connection().unwrap();
    redis::cmd("CONFIG").arg("SET").arg(name).arg(value).exec(&mut server).unwrap();
}

#[test]
#[ignore = "needs servers"]
fn a_redis_that_may_evict_is_refused_and_one_that_does_not_sync_is_reported() {
    let builder = || onceward_redis::builder(Server::Redis.url()).prefix(namespace());
    let running = builder().connect().blocking().unwrap();
    configure("maxmemory-policy", "volatile-lru");
    let (refused, unhealthy) = (builder().connect().blocking(), running.health().blocking());
    let allowed = builder().allow_eviction().connect().blocking();
    control("--stop", Server::Redis);
    control("--start", Server::Redis);
    configure("maxmemory-policy", "volatile-lru");
    let tenant = running.tenant("shop").unwrap();
    // The read finds the connection broken, and the claim checks the new one.
    let after_restart = tenant.get("key").blocking().and_then(|_| claim(&tenant, "key"));
    configure("maxmemory-policy", "noeviction");
    assert_eq!(after_restart.unwrap_err().kind(), ErrorKind::Unsupported);
    assert!(refused.unwrap_err().to_string().contains("may evict"));
    assert_eq!((unhealthy.unwrap_err().kind(), allowed.is_ok()), (ErrorKind::Unsupported, true));

    configure("appendfsync", "everysec");
    let stats = running.stats().blocking();
    configure("appendfsync", "always");
    assert!(!stats.unwrap().synced);
}

#[test]
#[ignore = "needs servers"]
fn a_full_redis_refuses_new_keys_while_completions_and_replays_go_on() {
    let store = Server::Redis.open(&namespace(), Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    configure("maxmemory", "1");
    let (refused, completed) = (claim(&tenant, "new"), owner.complete("done").blocking());
    let replayed = claim(&tenant, "key");
    let health = store.health().blocking();
    configure("maxmemory", "0");
    assert_eq!(health.unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!((refused.unwrap_err().kind(), completed.is_ok()), (ErrorKind::StorageFull, true));
    assert!(matches!(replayed, Ok(Outcome::Completed(_))), "{replayed:?}");
}

#[test]
#[ignore = "needs servers"]
fn a_listing_of_redis_fails_across_a_restart_and_skips_nothing() {
    let store = Server::Redis.open(&namespace(), Store::builder());
    fill_gently(&store.tenant("shop").unwrap(), 3000);
    let next = store.export(None).blocking().unwrap().next;
    control("--stop", Server::Redis);
    control("--start", Server::Redis);
    assert_eq!(store.export(next).blocking().unwrap_err().kind(), ErrorKind::Conflict);
}

/// What a batch leaves unsettled goes on alone, so only this would notice if all did.
#[test]
#[ignore = "needs servers"]
fn fresh_claims_completions_and_replays_on_redis_need_no_second_request() {
    for server in [Server::Redis, Server::Cluster] {
        let tenant = server.open(&namespace(), Store::builder()).tenant("shop").unwrap();
        let mut node = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
        redis::cmd("CONFIG").arg("RESETSTAT").exec(&mut node).unwrap();
        fill_gently(&tenant, 100);
        std::thread::sleep(Duration::from_millis(5));
        for key in 0..100u64 {
            assert!(matches!(claim(&tenant, key.to_be_bytes()), Ok(Outcome::Completed(_))));
        }
        let stats: redis::InfoDict =
            redis::cmd("INFO").arg("commandstats").query(&mut node).unwrap();
        let calls = |name: &str| {
            let line: String = stats.get(&format!("cmdstat_{name}")).unwrap();
            line.split(',').next().unwrap().to_owned()
        };
        // The script for owners' writes calls both, and the one for all other swaps only GET.
        assert_eq!(calls("get"), calls("pttl"), "{server:?}");
    }
}

/// Sends each key to several replicas at once, and returns every success that it is told of.
async fn storm(
    clients: [Client; 3],
    sent: Arc<AtomicU64>,
    over: Arc<AtomicBool>,
) -> Vec<(String, Bytes)> {
    let mut acknowledged = Vec::new();
    while !over.load(SeqCst) {
        let key = format!("storm-{}", sent.fetch_add(1, SeqCst) / 6);
        let request = charge(clients[fastrand::usize(..3)], key.clone(), 20);
        match tokio::time::timeout(Duration::from_millis(500), request).await {
            Ok(Some(reply)) if reply.status == 201 => acknowledged.push((key, reply.body)),
            _ => sleep(Duration::from_millis(10)).await,
        }
    }
    acknowledged
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn three_replicas_charge_once_through_a_kill_a_pause_and_a_restart_of_the_server() {
    for server in SERVERS {
        let [killed, paused, survivor] =
            [(); 3].map(|()| Payments::start(server.url(), Version::HTTP_11));
        let logs = [&killed, &paused, &survivor].map(|replica| replica.charges.clone());
        let clients = [&killed, &paused, &survivor].map(|replica| replica.client);
        let (sent, over) =
            (Arc::new(AtomicU64::new(fastrand::u64(..1 << 60))), Arc::<AtomicBool>::default());
        let storms: Vec<_> =
            (0..48).map(|_| tokio::spawn(storm(clients, sent.clone(), over.clone()))).collect();
        let await_charges = |count| {
            let before = logs[2].lock().len();
            eventually(|| logs[2].lock().len() >= before + count);
        };
        let signal = |signal| kill_process(Pid::from_child(&paused.process.0), signal).unwrap();

        await_charges(100);
        let stuck = [namespace(), namespace()];
        killed.start_slow_charge(&stuck[0]);
        paused.start_slow_charge(&stuck[1]);
        kill_process(Pid::from_child(&killed.process.0), Signal::KILL).unwrap();
        signal(Signal::STOP);
        sleep(LEASE + Duration::from_secs(1)).await;
        signal(Signal::CONT);
        for key in stuck {
            charge(survivor.client, key, 60_000)
                .await
                .unwrap()
                .assert_problem(500, "outcome-unknown");
        }
        await_charges(50);
        control("--stop", server);
        sleep(Duration::from_secs(1)).await;
        control("--start", server);
        let probe = server.open(&namespace(), Store::builder()).tenant("probe").unwrap();
        assert!((0..30).all(|key| result_of(&probe, [key]).is_none()), "every node answers");
        await_charges(100);
        over.store(true, SeqCst);

        let mut responses = HashMap::new();
        for (key, body) in
            futures_util::future::try_join_all(storms).await.unwrap().into_iter().flatten()
        {
            assert_eq!(*responses.entry(key).or_insert(body.clone()), body);
        }
        let (mut replayed, mut in_doubt) = (0, 0);
        for (key, body) in &responses {
            // A response is sent even if it cannot be stored, and its key is then in doubt.
            match charge(survivor.client, key.clone(), 20).await.unwrap() {
                retry if retry.is_replay() && retry.body == body => replayed += 1,
                retry if retry.is_problem("outcome-unknown") => in_doubt += 1,
                retry => panic!("{key}: {retry:?}"),
            }
        }
        let mut charged: Vec<_> = logs.iter().flat_map(|log| log.lock().clone()).collect();
        let charges = charged.len();
        charged.sort();
        charged.dedup();
        println!(
            "{server:?}: {charges} charges of {} keys; {replayed} responses replay, {in_doubt} are in doubt",
            charged.len()
        );
        assert_eq!(charged.len(), charges);
        assert!(replayed >= 250 && in_doubt <= 48);
    }
}
