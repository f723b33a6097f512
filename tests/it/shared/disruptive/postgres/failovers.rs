//! Stores with the default settings, under load, while the two servers take turns as the primary.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use onceward::{Outcome, Status, Tenant};
use parking_lot::Mutex;

use super::pair::{Pair, Role, run_pair_script};
use super::*;

const CALLERS_PER_STORE: usize = 3;
/// How many new results each store must have stored before the next server fails.
const RESULTS_BETWEEN_FAILOVERS: u64 = 50;

/// What the stores on one table have told their callers.
#[derive(Default)]
struct History {
    sent: AtomicU64,
    claimed: Mutex<Vec<u64>>,
    /// Each result that was stored or replayed.
    results: Mutex<Vec<(u64, Vec<u8>)>>,
}

struct Replica<'a> {
    route: Route,
    store: Store,
    history: &'a History,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    completions: u64,
    last_completion: Option<Instant>,
    longest_stall: Duration,
}

impl Replica<'_> {
    /// Sends a key that two other callers send too, and one that even the slowest store can win.
    fn send_two(&self, tenant: &Tenant) {
        let number = self.history.sent.fetch_add(1, SeqCst);
        self.send(tenant, number / 3 * 2);
        self.send(tenant, number * 2 + 1);
    }

    fn send(&self, tenant: &Tenant, key: u64) {
        let result = namespace().into_bytes();
        match claim(tenant, key.to_be_bytes()) {
            Ok(Outcome::Claimed(claim)) => {
                self.history.claimed.lock().push(key);
                if claim.complete(&result).blocking().is_ok() {
                    self.history.results.lock().push((key, result));
                    let mut progress = self.progress.lock();
                    let last = progress.last_completion.replace(Instant::now());
                    let stall = last.map(|last| last.elapsed()).unwrap_or_default();
                    progress.longest_stall = progress.longest_stall.max(stall);
                    progress.completions += 1;
                }
            }
            Ok(Outcome::Completed(stored)) => {
                self.history.results.lock().push((key, stored.bytes().into()));
            }
            _ => {}
        }
    }
}

fn await_results(replicas: &[Replica]) {
    let completions = |replica: &Replica| replica.progress.lock().completions;
    for (replica, before) in replicas.iter().zip(Vec::from_iter(replicas.iter().map(completions))) {
        eventually(|| completions(replica) >= before + RESULTS_BETWEEN_FAILOVERS);
    }
}

fn fail_over(pair: &Pair, replicas: &[Replica], failovers: u64) {
    let (mut leader, mut follower) = ("primary", "standby");
    for round in 0..failovers {
        await_results(replicas);
        match round % 2 {
            0 => run_script(&["--stop", leader]),
            _ => run_pair_script(&["--shut-down", leader]),
        }
        run_script(&["--promote", follower]);
        pair.address.redirect(port(follower));
        (leader, follower) = (follower, leader);
        run_pair_script(&["--follow", follower, leader]);
    }
    await_results(replicas);
}

fn assert_nothing_lost(store: &Store, history: &History) {
    let (mut stored, mut after) = (HashMap::new(), None);
    loop {
        let page = store.export(after).blocking().unwrap();
        stored.extend(page.records.into_iter().map(|record| (record.key().to_vec(), record)));
        let Some(next) = page.next else { break };
        after = Some(next);
    }
    let (mut claimed, results) = (history.claimed.lock(), history.results.lock());
    let record = |key: &u64| stored.get(&key.to_be_bytes()[..]);
    for (key, result) in results.iter() {
        assert_eq!(record(key).and_then(|it| it.result()), Some(&result[..]), "key {key}");
    }
    assert!(claimed.iter().all(|key| record(key).is_some()), "a claim was lost");
    claimed.sort();
    assert!(claimed.windows(2).all(|pair| pair[0] != pair[1]), "a key was new twice");
    let unfinished = stored.values().filter(|it| it.status() != Status::Completed).count();
    let (claims, results) = (claimed.len(), results.len());
    println!("{claims} claims and {results} results acknowledged; {unfinished} keys unfinished");
}

#[test]
#[ignore = "needs servers"]
fn planned_and_unplanned_failovers_lose_no_acknowledged_key() {
    let (pair, failovers) = (Pair::start(), rounds("ONCEWARD_FAILOVERS", 2));
    let (histories, mut replicas) = (<[History; 2]>::default(), Vec::new());
    for (role, history) in [Role::Superuser, Role::Plain].into_iter().zip(&histories) {
        for route in pair.routes(role) {
            let store = match route.driver {
                Server::Sqlx => {
                    let _in_runtime = APPLICATION.enter();
                    onceward_sqlx::connect(&sqlx::PgPool::connect_lazy(&route.url).unwrap())
                }
                _ => onceward_postgres::connect(&route.url),
            };
            let (store, progress) = (store.blocking().unwrap(), Mutex::default());
            replicas.push(Replica { route, store, history, progress });
        }
    }
    let over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for replica in replicas.iter().cycle().take(replicas.len() * CALLERS_PER_STORE) {
            scope.spawn(|| {
                let tenant = replica.store.tenant("shop").unwrap();
                while !over.load(SeqCst) {
                    replica.send_two(&tenant);
                }
            });
        }
        let failed_over = scope.spawn(|| fail_over(&pair, &replicas, failovers)).join();
        over.store(true, SeqCst);
        failed_over.unwrap();
    });
    println!("{failovers} failovers");
    for on_one_table in replicas.chunks(replicas.len() / histories.len()) {
        assert_nothing_lost(&on_one_table[0].store, on_one_table[0].history);
        for (Replica { route, progress, .. }, way) in
            on_one_table.iter().zip(["direct", "PgBouncer"].iter().cycle())
        {
            println!("  longest stall {:.2?}: {way}, {route:?}", progress.lock().longest_stall);
        }
    }
}
