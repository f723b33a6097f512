//! Concurrent writes share a request to the server, and each must still get its own answer.

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use onceward::{Claim, ErrorKind, Outcome, Resolution, Result, Tenant};
use onceward_postgres::CompleteIn;
use onceward_testkit::{claimed, fingerprint};

use super::postgres::client;
use super::*;
use crate::support::*;

const KEYS: usize = 48;

fn keys() -> impl Iterator<Item = String> {
    (0..KEYS).map(|key| key.to_string())
}

pub(super) async fn claim_together(
    tenant: &Tenant,
    keys: impl Iterator<Item = String>,
) -> Vec<Result<Outcome>> {
    join_all(keys.map(|key| tenant.claim(key, fingerprint()).into_future())).await
}

async fn complete_together(claims: impl Iterator<Item = Claim>) -> Vec<Result<(), ErrorKind>> {
    let complete = async |(claim, key): (Claim, String)| claim.complete(key).await;
    let completed = join_all(claims.zip(keys()).map(complete)).await;
    completed.into_iter().map(|result| result.map_err(|error| error.kind())).collect()
}

#[tokio::test]
#[ignore = "needs servers"]
async fn winners_duplicates_and_lost_owners_each_get_their_own_answer() {
    for server in SERVERS {
        let store = server.open(&namespace(), Store::builder());
        let tenant = store.tenant("shop").unwrap();
        let twice = keys().flat_map(|key| [key.clone(), key]);
        let mut outcomes = claim_together(&tenant, twice).await;
        outcomes.retain(|outcome| !matches!(outcome, Ok(Outcome::InProgress(_))));
        assert_eq!(outcomes.len(), KEYS, "{server:?}");

        let mut successors = Vec::new();
        for key in keys().step_by(3) {
            let record = tenant.get(&key).await.unwrap().unwrap();
            store.resolve(&record, Resolution::Forget).await.unwrap();
            successors.push(claimed(claim(&tenant, &key)));
        }
        let completed = complete_together(outcomes.into_iter().map(claimed)).await;
        let retried = claim_together(&tenant, keys()).await;
        for (key, answers) in completed.into_iter().zip(retried).enumerate() {
            match answers {
                (Err(ErrorKind::ClaimLost), Ok(Outcome::InProgress(_))) if key % 3 == 0 => {}
                (Ok(()), Ok(Outcome::Completed(stored))) if key % 3 != 0 => {
                    assert_eq!(stored.bytes(), key.to_string().as_bytes());
                }
                answers => panic!("{server:?}, key {key}: {answers:?}"),
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_foreign_key_in_redis_fails_only_its_own_claim() {
    let name = namespace();
    let mut server = redis::Client::open(Server::Redis.url()).unwrap().get_connection().unwrap();
    redis::cmd("LPUSH").arg(format!("{name}:shop:20")).arg("a list").exec(&mut server).unwrap();
    redis::cmd("SET").arg(format!("{name}:shop:30")).arg("a text").exec(&mut server).unwrap();
    let tenant = Server::Redis.open(&name, Store::builder()).tenant("shop").unwrap();
    for (key, outcome) in claim_together(&tenant, keys()).await.into_iter().enumerate() {
        match key {
            20 | 30 => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Damaged),
            _ => drop(claimed(outcome)),
        }
    }
}

/// A batch that PostgreSQL refuses falls back to single statements, so only this would notice.
#[tokio::test]
#[ignore = "needs servers"]
async fn claims_and_completions_share_transactions_in_postgres() {
    let (name, client) = (namespace(), client().await);
    let tenant = Server::Postgres.open(&name, Store::builder()).tenant("shop").unwrap();
    let count = format!("SELECT count(DISTINCT xmin::text) FROM {name}");
    let transactions = async || client.query_one(&count, &[]).await.unwrap().get::<_, i64>(0);

    let outcomes = claim_together(&tenant, keys()).await;
    assert!(transactions().await < KEYS as i64);
    assert_eq!(complete_together(outcomes.into_iter().map(claimed)).await, [Ok(()); KEYS]);
    assert!(transactions().await < KEYS as i64);
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_row_locked_by_a_callers_transaction_holds_up_no_other_claim() {
    let (name, mut client) = (namespace(), client().await);
    let [owner, other] =
        [(); 2].map(|()| Server::Postgres.open(&name, Store::builder()).tenant("shop").unwrap());
    let transaction = client.transaction().await.unwrap();
    claimed(claim(&owner, "20")).complete_in(&transaction, "paid").await.unwrap();

    let mut claims: FuturesUnordered<_> =
        keys().map(|key| other.claim(key, fingerprint()).into_future()).collect();
    let mut new = 0;
    while new < KEYS - 1 {
        match claims.next().await.unwrap().unwrap() {
            Outcome::Claimed(_) => new += 1,
            duplicate => assert!(matches!(duplicate, Outcome::InProgress(_)), "{duplicate:?}"),
        }
    }
    transaction.commit().await.unwrap();
    assert_eq!(result_of(&other, "20").unwrap(), b"paid");
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_batch_that_is_dropped_just_after_its_handler_stores_every_result() {
    for server in [Server::Postgres, Server::Redis] {
        let timeout = Duration::from_secs(20);
        let store = server.connect_with_lease(
            &server.url(),
            &namespace(),
            Store::builder(),
            timeout,
            timeout,
        );
        let store = store.await.unwrap();
        let (tenant, handled) = (store.tenant("shop").unwrap(), tokio::sync::Notify::new());
        let batch = tenant.run_many((0..3000).map(|it| (it.to_string(), it)), async |new| {
            handled.notify_one();
            Vec::from_iter(new.into_iter().map(|(it, _)| Ok(it)))
        });
        tokio::select! { biased; () = handled.notified() => {}, _ = batch.into_future() => {} }
        eventually(|| store.stats().blocking().unwrap().usage.open_claims == 0);
        let stats = store.stats().await.unwrap();
        assert_eq!((stats.usage.keys, stats.keys_in_doubt), (3000, 0), "{server:?}");
    }
}

#[test]
#[ignore = "needs servers"]
fn postgres_counts_each_key_that_expires_in_doubt() {
    let short = Duration::from_millis(200);
    let builder = Store::builder().ttl(short).abandoned_ttl(short).background_sweep(false);
    let store = Server::Postgres.open(&namespace(), builder);
    let tenant = store.tenant("shop").unwrap();
    complete(&tenant, "finished", "");
    for key in ["swept", "replaced"] {
        drop(claimed(claim(&tenant, key)));
    }
    eventually(|| store.stats().blocking().unwrap().usage.keys == 0);
    let _held = claimed(claim(&tenant, "replaced"));
    assert_eq!(store.sweep().blocking().unwrap(), 2);
    assert_eq!(store.stats().blocking().unwrap().doubts_expired, 2);
}
