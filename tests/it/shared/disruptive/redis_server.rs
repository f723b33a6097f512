//! Redis servers that are set up badly, full, or short of replicas.

use onceward::{ErrorKind, Outcome};
use onceward_redis::Replicas;
use onceward_testkit::claimed;

use super::redis_deployments::{Deployment, freeze};
use super::*;
use crate::support::*;

fn configure(name: &str, value: &str) {
    let mut server = redis::Client::open(Server::Redis.url()).unwrap().get_connection().unwrap();
    redis::cmd("CONFIG").arg("SET").arg(name).arg(value).exec(&mut server).unwrap();
}

#[test]
#[ignore = "needs servers"]
fn a_redis_that_may_evict_is_refused() {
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
}

#[test]
#[ignore = "needs servers"]
fn a_redis_that_is_known_not_to_sync_is_refused_at_connecting() {
    let url = Server::Redis.url();
    let builder = |url: &str| onceward_redis::builder(url).prefix(namespace());
    tell_redis::<()>(&url, "ACL SETUSER hosted on >secret ~* +@all -config");
    let hosted = url.replace("://", "://hosted:secret@");
    for (url, name, value, sound) in [
        (&url, "appendonly", "no", "yes"),
        (&hosted, "appendonly", "no", "yes"),
        (&url, "appendfsync", "everysec", "always"),
        (&url, "appendfsync", "no", "always"),
        (&url, "no-appendfsync-on-rewrite", "yes", "no"),
    ] {
        configure(name, value);
        let refused = builder(url).connect().blocking();
        let allowed = builder(url).allow_unsynced().connect().blocking().unwrap();
        let (new, health) =
            (claim(&allowed.tenant("shop").unwrap(), "key"), allowed.health().blocking());
        let stats = tool([&"stats", url, &"--namespace", &namespace(), &"--json"]);
        configure(name, sound);
        eventually(|| {
            let info: String = tell_redis(url, "INFO persistence");
            info.contains("aof_rewrite_in_progress:0") && info.contains("aof_rewrite_scheduled:0")
        });

        let (error, cause) = (refused.unwrap_err(), format!("{name} is {value}"));
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(
            [&cause, "allow_unsynced"].iter().all(|it| error.to_string().contains(it)),
            "{error}"
        );
        assert!(stats.out.contains(&cause), "{stats:?}");
        drop((claimed(new), health.unwrap()));
    }
}

#[test]
#[ignore = "needs servers"]
fn a_redis_that_stops_syncing_gets_no_new_claims_while_completions_and_replays_go_on() {
    let store = Server::Redis.open(&namespace(), Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let owner = claimed(claim(&tenant, "key"));
    configure("appendfsync", "everysec");
    // The store checks a new connection at once.
    tell_redis::<()>(&Server::Redis.url(), "CLIENT KILL TYPE normal");
    let noticed = tenant.get("key").blocking().and_then(|_| claim(&tenant, "first"));
    let start = |key: u8| tenant.claim([key], onceward_testkit::fingerprint()).into_future();
    let refused = together((0..50).map(start));
    let (completed, replayed) = (owner.complete("paid").blocking(), claim(&tenant, "key"));
    let (health, stats) = (store.health().blocking(), store.stats().blocking());
    configure("appendfsync", "always");

    for outcome in refused.into_iter().chain([noticed]) {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert!(completed.is_ok() && matches!(replayed, Ok(Outcome::Completed(_))), "{replayed:?}");
    assert!(health.unwrap_err().to_string().contains("appendfsync") && !stats.unwrap().synced);
    complete(&tenant, "first", "");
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
    let (_, replicas) = Deployment::Sentinel.settle();
    let builder = Deployment::Sentinel.builder().prefix(namespace());
    // With this the store does not go on alone once both are marked down.
    let impatient = builder.clone().timeout(Duration::from_secs(1)).wait_for(Replicas::Received(1));
    let [owner, other] =
        [(); 2].map(|()| impatient.clone().connect().blocking().unwrap().tenant("shop").unwrap());
    let held = claimed(claim(&owner, "key"));
    let frozen = Vec::from_iter(replicas.into_iter().map(freeze));
    let completed = held.complete("paid").blocking();
    let (replayed, new) = (claim(&other, "key"), claim(&owner, "new"));
    drop(frozen);
    for error in [completed.unwrap_err(), replayed.unwrap_err(), new.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
    eventually(|| matches!(claim(&other, "key"), Ok(Outcome::Completed(_))));
    eventually(|| other.get("new").blocking().is_ok_and(|record| record.is_none()));

    let greedy = builder.wait_for(Replicas::Received(3));
    assert!(greedy.connect().blocking().unwrap_err().to_string().contains("of 3 replicas"));
}
