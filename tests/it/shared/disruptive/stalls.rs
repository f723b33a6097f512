//! A server that stalls, and a store that holds very many claims.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use futures_util::future::join_all;
use onceward::{ErrorKind, Tenant};
use onceward_postgres::tokio_postgres::Client;
use onceward_testkit::{claimed, fingerprint};
use tokio::time::sleep;

use super::*;
use crate::shared::postgres::client;
use crate::support::*;

/// One that asks about hung statements, and one that the server has not seen close yet.
const EXTRA_CONNECTIONS: i64 = 2;

fn named_url(name: &str) -> String {
    format!("{}&application_name={name}", Server::Postgres.url())
}

/// The most connections of this name that the server has while `time` passes.
async fn peak_connections(watcher: &Client, name: &str, time: Duration) -> i64 {
    let count = "SELECT count(*) FROM pg_stat_activity WHERE application_name = $1";
    let (began, mut peak) = (Instant::now(), 0);
    while began.elapsed() < time {
        peak = peak.max(watcher.query_one(count, &[&name]).await.unwrap().get(0));
        sleep(Duration::from_millis(10)).await;
    }
    peak
}

/// Claims new keys until it is `over`, and returns those whose claim failed.
async fn keep_claiming(tenant: &Tenant, over: &AtomicBool) -> Vec<String> {
    let mut failed = Vec::new();
    while !over.load(SeqCst) {
        let key = namespace();
        match tenant.claim(&key, fingerprint()).await {
            Ok(outcome) => drop(claimed(Ok(outcome)).complete("").await),
            Err(_) => failed.push(key),
        }
    }
    failed
}

/// `stall` and `mend` are SQL, with `TABLE_NAME` for the store's table.
async fn check_stall(stall: &[&str], mend: &[&str]) {
    let time = Duration::from_secs(rounds("ONCEWARD_STALL_SECONDS", 5));
    for server in [Server::Postgres, Server::Sqlx] {
        let (name, watcher, operator) = (namespace(), client().await, client().await);
        let run = async |statements: &[&str]| {
            for sql in statements {
                operator.batch_execute(&sql.replace("TABLE_NAME", &name)).await.unwrap();
            }
        };
        let store = server.open_impatient(&named_url(&name), &name);
        let other = Server::Postgres.open(&name, Store::builder()).tenant("shop").unwrap();
        let (tenant, over) = (store.tenant("shop").unwrap(), AtomicBool::new(false));
        let observe = async {
            run(stall).await;
            let peak = peak_connections(&watcher, &name, time).await;
            let health = store.health().await;
            over.store(true, SeqCst);
            run(mend).await;
            (peak, health)
        };
        let claims = join_all((0..64).map(|_| keep_claiming(&tenant, &over)));
        let ((peak, health), failed) = tokio::join!(observe, claims);
        let failed = failed.concat();
        println!(
            "{server:?}: {peak} connections for a pool of {POOL_SIZE}; {} claims failed",
            failed.len()
        );
        assert!(peak <= i64::from(POOL_SIZE) + EXTRA_CONNECTIONS && failed.len() >= 64);
        assert_eq!(health.unwrap_err().kind(), ErrorKind::Unavailable);

        eventually(|| store.health().blocking().is_ok());
        // The same replica is asked at once, and another once the claims were taken back.
        let (at_once, later) = failed.split_at(failed.len() / 2);
        for key in at_once {
            eventually(|| claim(&tenant, key).map(|it| claimed(Ok(it))).is_ok());
        }
        eventually(|| later.iter().all(|key| other.get(key).blocking().unwrap().is_none()));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn a_locked_table_costs_no_more_connections_and_no_key() {
    check_stall(&["BEGIN; LOCK TABLE TABLE_NAME"], &["COMMIT"]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn a_missing_standby_costs_no_more_connections_and_no_key() {
    let reload = "SELECT pg_reload_conf()";
    let stall = ["ALTER SYSTEM SET synchronous_standby_names = 'absent'", reload];
    check_stall(&stall, &["ALTER SYSTEM RESET synchronous_standby_names", reload]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn fifty_thousand_held_claims_stay_held_and_disturb_nobody() {
    let (lease, timeout) = (Duration::from_secs(10), Duration::from_secs(5));
    for server in [Server::Postgres, Server::Sqlx, Server::Redis] {
        let (name, watcher) = (namespace(), client().await);
        let url = if server == Server::Redis { server.url() } else { named_url(&name) };
        let store = server.connect_with_lease(&url, &name, Store::builder(), timeout, lease);
        let tenant = store.await.unwrap().tenant("shop").unwrap();
        let mut held = Vec::new();
        for batch in 0..200 {
            let start = |key| tenant.claim(format!("{batch} {key}"), fingerprint()).into_future();
            held.extend(join_all((0..250).map(start)).await.into_iter().map(claimed));
        }
        let (time, mut times) = (lease * 3 / 2, Vec::new());
        let work_beside = async {
            let began = Instant::now();
            while began.elapsed() < time {
                let start = Instant::now();
                claimed(tenant.claim(namespace(), fingerprint()).await).complete("").await.unwrap();
                times.push(start.elapsed());
            }
        };
        let (peak, ()) = tokio::join!(peak_connections(&watcher, &name, time), work_beside);
        times.sort();
        let [median, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        println!(
            "{server:?}: {peak} connections; other requests took {median:?}, and {p99:?} at p99"
        );
        assert!(peak <= POOL_SIZE.into());
        while !held.is_empty() {
            let completions = held.drain(..250).map(|claim| claim.complete("").into_future());
            join_all(completions).await.into_iter().for_each(Result::unwrap);
        }
    }
}

#[test]
#[ignore = "needs servers"]
fn the_largest_batch_fits_the_default_lease_and_time_out() {
    let (lease, timeout) = (Duration::from_secs(10), Duration::from_secs(5));
    for server in [Server::Postgres, Server::Sqlx, Server::Redis, Server::Cluster] {
        let store = server.connect_with_lease(
            &server.url(),
            &namespace(),
            Store::builder(),
            timeout,
            lease,
        );
        crate::batches::check_the_largest_batch(&store.blocking().unwrap());
    }
}
