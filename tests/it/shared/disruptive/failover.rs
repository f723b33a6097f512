//! Three stores go on through a failover of their server, and lose nothing that was acknowledged.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use onceward::{Outcome, Tenant};
use parking_lot::Mutex;

use super::*;
use crate::support::*;

#[derive(Default)]
struct History {
    sent: AtomicU64,
    over: AtomicBool,
    /// How often each key was handed out as new.
    first_attempts: Mutex<HashMap<u64, u32>>,
    /// Each result that was stored or replayed.
    acknowledged: Mutex<Vec<(u64, Vec<u8>)>>,
}

fn send_duplicates(tenant: &Tenant, history: &History) {
    while !history.over.load(SeqCst) {
        let (key, result) = (history.sent.fetch_add(1, SeqCst) / 3, namespace().into_bytes());
        match claim(tenant, key.to_be_bytes()) {
            Ok(Outcome::Claimed(claim)) => {
                *history.first_attempts.lock().entry(key).or_default() += 1;
                if claim.complete(&result).blocking().is_ok() {
                    history.acknowledged.lock().push((key, result));
                }
            }
            Ok(Outcome::Completed(stored)) => {
                history.acknowledged.lock().push((key, stored.bytes().into()))
            }
            _ => {}
        }
    }
}

fn check_failover(server: Server, url: &str, fail_over: fn()) {
    let (name, history) = (namespace(), History::default());
    let connect = || server.connect(url, &name, Store::builder(), Duration::from_secs(5));
    let tenants = [(); 3].map(|()| connect().blocking().unwrap().tenant("shop").unwrap());
    let await_results = || {
        let before = history.acknowledged.lock().len();
        eventually(|| history.acknowledged.lock().len() >= before + 1000);
    };
    std::thread::scope(|scope| {
        for tenant in tenants.iter().cycle().take(24) {
            scope.spawn(|| send_duplicates(tenant, &history));
        }
        let disturbed = scope.spawn(|| (await_results(), fail_over(), await_results())).join();
        history.over.store(true, SeqCst);
        disturbed.unwrap();
    });
    let acknowledged = history.acknowledged.into_inner();
    println!("{server:?}: {} acknowledged results", acknowledged.len());
    for ((key, result), tenant) in acknowledged.into_iter().zip(tenants.iter().cycle()) {
        assert_eq!(result_of(tenant, key.to_be_bytes()), Some(result));
    }
    assert!(history.first_attempts.into_inner().values().all(|&count| count == 1));
}

#[test]
#[ignore = "needs servers"]
fn a_url_with_both_hosts_follows_the_promoted_standby() {
    run_script(&["--pair"]);
    check_failover(Server::Postgres, &postgres_url(&["standby", "primary"]), fail_postgres_over);
}

#[test]
#[ignore = "needs servers"]
fn a_store_that_waits_for_a_replica_follows_the_sentinels() {
    check_failover(Server::Sentinel, &Server::Sentinel.url(), fail_redis_over);
}
