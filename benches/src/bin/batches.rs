//! Batches beside `join_all`, and the atomic call beside a claim and `complete_with`.
//!
//! Under `scripts/servers.sh` it measures the shared backends too. With `batch` or `join_all` as its
//! argument it measures that alone and once, to interleave with a build of another commit.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use onceward::{Atomic, Claim, Fingerprint, Outcome, Store, Tenant, Transaction};
use onceward_benches::load::Measured;
use onceward_benches::{interleave, scratch};

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_secs(1);
const TASKS: usize = 4;
const BATCH: usize = 500;
const RESULT: [u8; 256] = [7; 256];

fn new_key() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn claimed(outcome: onceward::Result<Outcome>) -> Claim {
    let Ok(Outcome::Claimed(claim)) = outcome else { panic!("{outcome:?}") };
    claim
}

fn rate(requests: usize, began: Instant) -> Measured {
    Measured { per_second: requests as f64 / began.elapsed().as_secs_f64(), ..Measured::default() }
}

async fn as_batch(tenant: &Tenant, keys: &[String], fingerprint: Fingerprint) {
    let outcomes = tenant.claim_many(keys.iter().map(|key| (key, fingerprint))).await;
    let results = outcomes.expect("a batch").into_iter().map(|outcome| (claimed(outcome), &RESULT));
    assert!(tenant.complete_many(results).await.expect("a batch").iter().all(Result::is_ok));
}

async fn joined(tenant: &Tenant, keys: &[String], fingerprint: Fingerprint) {
    let outcomes =
        join_all(keys.iter().map(|key| tenant.claim(key, fingerprint).into_future())).await;
    let completions =
        outcomes.into_iter().map(|outcome| claimed(outcome).complete(RESULT).into_future());
    assert!(join_all(completions).await.iter().all(Result::is_ok));
}

fn batches(store: Store, is_batch: bool) -> Measured {
    let (runtime, began) = (tokio::runtime::Runtime::new().expect("a runtime"), Instant::now());
    let tasks = [(); TASKS].map(|()| {
        let tenant = store.tenant("bench").expect("a valid name");
        runtime.spawn(async move {
            let (mut requests, fingerprint) = (0, Fingerprint::of("request"));
            while began.elapsed() < ROUND {
                let keys = [(); BATCH].map(|()| new_key());
                match is_batch {
                    true => as_batch(&tenant, &keys, fingerprint).await,
                    false => joined(&tenant, &keys, fingerprint).await,
                }
                requests += BATCH;
            }
            requests
        })
    });
    rate(tasks.map(|task| runtime.block_on(task).expect("a task failed")).iter().sum(), began)
}

fn one_caller(store: Store, is_atomic: bool) -> Measured {
    let (tenant, began, mut requests) =
        (store.tenant("bench").expect("a valid name"), Instant::now(), 0);
    let book =
        |tables: &mut Transaction<'_>| tables.put("accounts", "alice", "90").map(|()| RESULT);
    while began.elapsed() < ROUND {
        let claim = tenant.claim(new_key(), Fingerprint::of("request"));
        if is_atomic {
            assert!(matches!(claim.atomically(book).blocking(), Ok(Atomic::Committed(_))));
        } else {
            claimed(claim.blocking()).complete_with(book).blocking().expect("a commit");
        }
        requests += 1;
    }
    rate(requests, began)
}

fn embedded(measure: fn(Store, bool) -> Measured, is_new_call: bool) -> Measured {
    let directory = scratch();
    measure(Store::open(&directory).expect("a store"), is_new_call)
}

fn main() {
    if let Some(only) = std::env::args().nth(1) {
        return println!("{:.0}", embedded(batches, only == "batch").per_second);
    }
    let compare = |names: [&str; 2], measure: &dyn Fn(bool) -> Measured| {
        interleave(ROUNDS, &[(names[0], &|| measure(true)), (names[1], &|| measure(false))]);
    };
    compare(["embedded, batches", "join_all"], &|it| embedded(batches, it));
    compare(["atomically", "claim and complete_with"], &|it| embedded(one_caller, it));
    let name = || format!("bench_{}", fastrand::u64(..));
    if let Ok(url) = std::env::var("ONCEWARD_POSTGRES_URL") {
        let connect = || onceward_postgres::builder(&url).table(name()).connect().blocking();
        compare(["PostgreSQL, batches", "join_all"], &|it| {
            batches(connect().expect("a store"), it)
        });
    }
    if let Ok(url) = std::env::var("ONCEWARD_REDIS_URL") {
        let connect = || onceward_redis::builder(&url).prefix(name()).connect().blocking();
        compare(["Redis, batches", "join_all"], &|it| batches(connect().expect("a store"), it));
    }
}
