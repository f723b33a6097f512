//! Redis servers that are set up badly, full, or short of replicas.

use onceward::{ErrorKind, Outcome};
use onceward_testkit::claimed;
use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::support::*;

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
    let stats = tool([&"stats", &Server::Redis.url(), &"--namespace", &namespace(), &"--json"]);
    let allowed = builder().allow_eviction().connect().blocking();
    control("--stop", Server::Redis);
    control("--start", Server::Redis);
    configure("maxmemory-policy", "volatile-lru");
    let tenant = running.tenant("shop").unwrap();
    // The read finds the connection broken, and the claim checks the new one.
    let after_restart = tenant.get("key").blocking().and_then(|_| claim(&tenant, "key"));
    configure("maxmemory-policy", "noeviction");
    assert_eq!(after_restart.unwrap_err().kind(), ErrorKind::Unsupported);
    assert!(stats.out.contains("may evict"), "{stats:?}");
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

#[test]
#[ignore = "needs servers"]
fn a_redis_that_refuses_writes_is_unavailable_and_unhealthy_until_it_takes_them_again() {
    let url = Server::Redis.url();
    let snapshot = server_file("redis/dump.rdb");
    let set_refusing = |code: &str, is_refusing: bool| match (code, is_refusing) {
        ("NOREPLICAS", _) => {
            configure("min-replicas-to-write", if is_refusing { "1" } else { "0" })
        }
        (_, true) => {
            // A directory in the snapshot's place makes the save fail.
            std::fs::create_dir(&snapshot).unwrap();
            configure("save", "3600 1000000000");
            tell_redis::<()>(&url, "BGSAVE");
            eventually(|| {
                tell_redis::<String>(&url, "INFO persistence").contains("bgsave_status:err")
            });
        }
        (_, false) => configure("save", ""),
    };
    for code in ["NOREPLICAS", "MISCONF"] {
        let name = namespace();
        let store = Server::Redis.open_impatient(&url, &name);
        let tenant = store.tenant("shop").unwrap();
        let patient = Server::Redis.open(&name, Store::builder()).tenant("shop").unwrap();
        complete(&tenant, "old", "paid");
        set_refusing(code, true);
        let (refused, health) = (claim(&tenant, "new"), store.health().blocking());
        let replayed = claim(&tenant, "old");
        let retried = std::thread::spawn(move || claim(&patient, "retried"));
        std::thread::sleep(Duration::from_millis(200));
        set_refusing(code, false);

        for error in [refused.unwrap_err(), health.unwrap_err()] {
            assert_eq!((error.kind(), error.may_have_committed()), (ErrorKind::Unavailable, false));
            assert!(error.to_string().contains(code), "{error}");
        }
        assert!(matches!(replayed, Ok(Outcome::Completed(_))), "{replayed:?}");
        drop(claimed(retried.join().unwrap()));
        store.health().blocking().unwrap();
    }
}

#[test]
#[ignore = "needs servers"]
fn a_result_that_no_replica_has_is_neither_acknowledged_nor_replayed() {
    let (name, url) = (namespace(), Server::Sentinel.url());
    let [owner, other] =
        [(); 2].map(|()| Server::Sentinel.open_impatient(&url, &name).tenant("shop").unwrap());
    let (held, primary) = (claimed(claim(&owner, "key")), redis_primary());
    let signal_replicas = |signal| {
        for replica in MEMBERS.into_iter().filter(|&member| member != primary) {
            let pid = std::fs::read_to_string(server_file(&format!("{replica}/pid"))).unwrap();
            kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal).unwrap();
        }
    };
    signal_replicas(Signal::STOP);
    let completed = held.complete("paid").blocking();
    let (replayed, new) = (claim(&other, "key"), claim(&owner, "new"));
    signal_replicas(Signal::CONT);
    for error in [completed.unwrap_err(), replayed.unwrap_err(), new.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
    eventually(|| matches!(claim(&other, "key"), Ok(Outcome::Completed(_))));
    eventually(|| other.get("new").blocking().is_ok_and(|record| record.is_none()));

    let greedy = onceward_redis::builder(url).prefix(name).wait_for(Replicas::Received(3));
    let health = greedy.connect().blocking().unwrap().health().blocking();
    assert!(health.unwrap_err().to_string().contains("of 3 replicas"));
}
