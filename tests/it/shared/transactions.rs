//! Completions in the caller's own PostgreSQL transaction.

use std::sync::Arc;

use axum::response::IntoResponse;
use axum::{Extension, Router};
use futures_util::future::join_all;
use onceward::{Claim, ErrorKind, Outcome, Resolution, Status};
use onceward_http::{Completion, IdempotencyLayer};
use onceward_postgres::CompleteIn;
use onceward_testkit::{claimed, fingerprint, recovered};
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool};
use tokio::sync::Mutex;
use tower::ServiceExt;

use super::postgres::{client, client_of, documented_grants, routes, run};
use super::*;
use crate::http::client::post;
use crate::support::*;

/// A table of the application's. The same amount twice is refused, but only by the commit.
async fn new_ledger() -> String {
    let name = namespace();
    let create =
        format!("CREATE TABLE {name} (cents integer UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    client().await.batch_execute(&create).await.unwrap();
    name
}

async fn rows_in(ledger: &str) -> i64 {
    client().await.query_one(&format!("SELECT count(*) FROM {ledger}"), &[]).await.unwrap().get(0)
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_completion_commits_and_rolls_back_with_the_callers_rows() {
    let store = Server::Postgres.open(&namespace(), Store::builder().max_result_bytes(10));
    let (tenant, mut client) = (store.tenant("shop").unwrap(), client().await);
    client.batch_execute("CREATE TEMPORARY TABLE ledger (cents integer)").await.unwrap();
    let mut pay = async |claim: Claim, result: &str, commit: bool| {
        let transaction = client.transaction().await.unwrap();
        transaction.execute("INSERT INTO ledger VALUES (1)", &[]).await.unwrap();
        let completed = claim.complete_in(&transaction, result).await;
        if commit { transaction.commit().await } else { transaction.rollback().await }.unwrap();
        let rows: i64 = client.query_one("SELECT count(*) FROM ledger", &[]).await.unwrap().get(0);
        (completed.map_err(|error| error.kind()), rows)
    };
    let claim = async |key| tenant.claim(key, fingerprint()).await;

    assert_eq!(pay(claimed(claim("key").await), "first", false).await, (Ok(()), 0));
    assert_eq!(
        pay(recovered(claim("key").await), "far too long", true).await,
        (Err(ErrorKind::TooLarge), 0)
    );
    assert_eq!(pay(recovered(claim("key").await), "third", true).await, (Ok(()), 1));
    assert!(
        matches!(claim("key").await, Ok(Outcome::Completed(stored)) if stored.bytes() == b"third")
    );

    let lost = claimed(claim("lost").await);
    store.resolve(&tenant.get("lost").await.unwrap().unwrap(), Resolution::Forget).await.unwrap();
    assert_eq!(pay(lost, "late", true).await, (Err(ErrorKind::ClaimLost), 1));
    let embedded = claimed(
        Store::in_memory().unwrap().tenant("shop").unwrap().claim("key", fingerprint()).await,
    );
    assert_eq!(pay(embedded, "", true).await, (Err(ErrorKind::Unsupported), 1));
}

/// `pay` runs an insert in a transaction, and ends the claim with it.
async fn check_commits(
    server: Server,
    pay: impl AsyncFn(Claim, String, &str) -> onceward::Result<()>,
) {
    let store = server.open(&namespace(), Store::builder().max_result_bytes(10));
    let (tenant, ledger) = (store.tenant("shop").unwrap(), new_ledger().await);
    let pay = async |claim, cents: u32, result| {
        let paid = pay(claim, format!("INSERT INTO {ledger} VALUES ({cents})"), result).await;
        (paid.map_err(|error| (error.kind(), error.may_have_committed())), rows_in(&ledger).await)
    };
    let claim = async |key| tenant.claim(key, fingerprint()).await;

    assert_eq!(pay(claimed(claim("paid").await), 1, "receipt").await, (Ok(()), 1));
    assert!(matches!(claim("paid").await, Ok(Outcome::Completed(it)) if it.bytes() == b"receipt"));
    let refused = |kind| (Err((kind, false)), 1);
    assert_eq!(
        pay(claimed(claim("key").await), 2, "far too long").await,
        refused(ErrorKind::TooLarge)
    );
    assert_eq!(
        pay(recovered(claim("key").await), 1, "twice").await,
        refused(ErrorKind::Unavailable)
    );
    let lost = recovered(claim("key").await);
    store.resolve(&tenant.get("key").await.unwrap().unwrap(), Resolution::Forget).await.unwrap();
    assert_eq!(pay(lost, 3, "late").await, refused(ErrorKind::ClaimLost));
    let embedded = Store::in_memory().unwrap().tenant("shop").unwrap();
    let embedded = claimed(embedded.claim("key", fingerprint()).await);
    assert_eq!(pay(embedded, 4, "").await, refused(ErrorKind::Unsupported));
    assert_eq!(pay(claimed(claim("key").await), 5, "declined").await, (Ok(()), 2));
    assert_eq!(tenant.get("key").await.unwrap().unwrap().status(), Status::Failed);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn one_call_stores_the_result_and_commits_with_either_driver_and_through_pgbouncer() {
    // Each driver's transaction also completes a claim of the other driver's store.
    for (url, server) in
        [(Server::Postgres.url(), Server::Sqlx), (Server::PgBouncer.url(), Server::Postgres)]
    {
        let (client, pool) =
            (Mutex::new(client_of(&url).await), PgPool::connect(&url).await.unwrap());
        check_commits(server, async |claim, insert, result| {
            let mut client = client.lock().await;
            let transaction = client.transaction().await.unwrap();
            transaction.batch_execute(&insert).await.unwrap();
            match result {
                "declined" => claim.fail_and_commit(transaction, result).await,
                _ => claim.complete_and_commit(transaction, result).await,
            }
        })
        .await;
        check_commits(server, async |claim, insert, result| {
            let mut transaction = pool.begin().await.unwrap();
            sqlx::raw_sql(AssertSqlSafe(insert)).execute(&mut *transaction).await.unwrap();
            match result {
                "declined" => claim.fail_and_commit(transaction, result).await,
                _ => claim.complete_and_commit(transaction, result).await,
            }
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn a_handler_commits_its_rows_and_its_response_with_tokio_postgres() {
    let (store, ledger) =
        (Server::Postgres.open(&namespace(), Store::builder()), new_ledger().await);
    let (connection, table) = (Arc::new(Mutex::new(client().await)), ledger.clone());
    let handler = async move |Extension(completion): Extension<Completion>, cents: String| {
        let mut client = connection.lock().await;
        let transaction = client.transaction().await.unwrap();
        transaction.batch_execute(&format!("INSERT INTO {table} VALUES ({cents})")).await.unwrap();
        let committed =
            completion.commit(transaction, format!("paid {cents}").into_response()).await;
        committed.map_err(|_| http::StatusCode::INTERNAL_SERVER_ERROR)
    };
    let layer = IdempotencyLayer::new(store, |_| Some("shop".into())).resume();
    let app = Router::new().fallback(handler).layer(layer);
    let send = async |key| {
        let request = post("/", key).body(axum::body::Body::from("10")).unwrap();
        let response = app.clone().oneshot(request).await.unwrap();
        let is_replay = response.headers().contains_key("idempotent-replayed");
        (response.status().as_u16(), is_replay, rows_in(&ledger).await)
    };
    assert_eq!([send("first").await, send("first").await], [(200, false, 1), (200, true, 1)]);
    // The commit fails, and the handler's 500 is not stored.
    assert_eq!(send("second").await, (500, false, 1));
    client().await.batch_execute(&format!("DELETE FROM {ledger}")).await.unwrap();
    assert_eq!([send("second").await, send("second").await], [(200, false, 1), (200, true, 1)]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn uncommitted_completions_hold_no_connection_of_the_store() {
    let (name, watcher) = (namespace(), client().await);
    let tenant = Server::Postgres.open(&name, Store::builder()).tenant("shop").unwrap();
    let mut clients = join_all((0..64).map(|_| client())).await;
    let mut transactions = Vec::new();
    for (key, client) in clients.iter_mut().enumerate() {
        let transaction = client.transaction().await.unwrap();
        claimed(claim(&tenant, key.to_string())).complete_in(&transaction, "paid").await.unwrap();
        transactions.push(transaction);
    }
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND strpos(query, $1) > 0";
    for key in 0..50 {
        complete(&tenant, format!("other {key}"), "");
        assert_eq!(watcher.query_one(waiting, &[&name]).await.unwrap().get::<_, i64>(0), 0);
    }
    for (key, transaction) in transactions.into_iter().enumerate() {
        if key % 2 == 0 { transaction.commit().await } else { transaction.rollback().await }
            .unwrap();
    }
    for key in 0..64 {
        let status = tenant.get(key.to_string()).await.unwrap().unwrap().status();
        assert_eq!(status, if key % 2 == 0 { Status::Completed } else { Status::Abandoned });
    }
}

#[test]
#[ignore = "needs servers"]
fn a_completion_finds_the_table_under_a_customers_search_path() {
    for route in routes() {
        let name = namespace();
        let tenant = route.connect(&name).unwrap().tenant("shop").unwrap();
        run(&route.url, &format!("CREATE SCHEMA {name}; CREATE TABLE {name}.{name} (LIKE {name})"));
        for path in [&name, "absent"] {
            let set_path = format!("SET LOCAL search_path = {path}");
            route.commit(claimed(claim(&tenant, path)), &set_path).unwrap();
            assert_eq!(result_of(&tenant, path).unwrap(), b"receipt");
        }
    }
}

#[test]
#[ignore = "needs servers"]
fn after_set_role_a_completion_needs_what_the_manual_says() {
    for route in routes() {
        let name = namespace();
        run(&route.url, &format!("CREATE ROLE {name}; CREATE SCHEMA {name}"));
        let tenant = route.connect(&format!("{name}.keys")).unwrap().tenant("shop").unwrap();
        let set_role = format!("SET LOCAL ROLE {name}");
        let error = route.commit(claimed(claim(&tenant, "denied")), &set_role).unwrap_err();
        assert!(error.to_string().contains("SQLSTATE 42501"), "{error}");
        let and_back = format!("{set_role}; SET LOCAL ROLE NONE");
        route.commit(claimed(claim(&tenant, "own role")), &and_back).unwrap();
        run(&route.url, &documented_grants("customer", &name));
        route.commit(claimed(claim(&tenant, "granted")), &set_role).unwrap();
    }
}

#[test]
#[ignore = "needs servers"]
fn a_serialisation_failure_is_a_conflict_with_its_sqlstate() {
    for route in routes() {
        let name = namespace();
        let tenant = route.connect(&name).unwrap().tenant("shop").unwrap();
        let assert_conflict = |key: &str, committed: onceward::Result<()>| {
            let error = committed.unwrap_err();
            assert_eq!((error.kind(), error.may_have_committed()), (ErrorKind::Conflict, false));
            assert!(error.to_string().contains("SQLSTATE 40001"), "{error}");
            route.commit(recovered(claim(&tenant, key)), "").unwrap();
        };
        let serializable = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT 1";
        let touch = format!("UPDATE {name} SET bytes = bytes");
        let as_a_renewal = async || client().await.batch_execute(&touch).await.unwrap();
        let first = claimed(claim(&tenant, "write"));
        assert_conflict("write", route.commit_after(first, serializable, as_a_renewal));

        let fail_at_commit = format!(
            "CREATE TABLE {name}_rows ();
             CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
                 AS 'BEGIN RAISE serialization_failure USING MESSAGE = ''too late''; END';
             CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON {name}_rows
                 INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {name}();
             INSERT INTO {name}_rows DEFAULT VALUES"
        );
        assert_conflict("commit", route.commit(claimed(claim(&tenant, "commit")), &fail_at_commit));
    }
}

/// A macro, because the transactions of the two drivers share no trait.
macro_rules! check_savepoints {
    ($tenant:ident, $connection:ident.$begin:ident(), |$on:ident, $sql:ident| $execute:expr) => {{
        let (ledger, key) = (new_ledger().await, namespace());
        let claim = async || $tenant.claim(&key, fingerprint()).await;
        macro_rules! insert {
            ($transaction:ident, $cents:literal) => {{
                let ($on, $sql) =
                    (&mut $transaction, format!("INSERT INTO {ledger} VALUES ({})", $cents));
                $execute.await.unwrap();
            }};
        }
        drop(claimed(claim().await));
        // The savepoint is rolled back, and the transaction around it goes on.
        let mut outer = $connection.$begin().await.unwrap();
        insert!(outer, 1);
        let mut savepoint = outer.$begin().await.unwrap();
        insert!(savepoint, 2);
        savepoint.$begin().await.unwrap().rollback().await.unwrap();
        let refused = recovered(claim().await).complete_and_commit(savepoint, "").await;
        let error = refused.unwrap_err();
        assert_eq!((error.kind(), error.may_have_committed()), (ErrorKind::InvalidInput, false));
        assert!(error.to_string().contains("savepoint"), "{error}");
        outer.commit().await.unwrap();
        assert_eq!(rows_in(&ledger).await, 1);

        // A savepoint that was rolled back stays on the server, but this is the outermost one.
        let mut outer = $connection.$begin().await.unwrap();
        insert!(outer, 3);
        outer.$begin().await.unwrap().rollback().await.unwrap();
        insert!(outer, 4);
        recovered(claim().await).complete_and_commit(outer, "receipt").await.unwrap();
        assert_eq!(rows_in(&ledger).await, 3);
        assert_eq!(result_of(&$tenant, &key).unwrap(), b"receipt");
    }};
}

#[test]
#[ignore = "needs servers"]
fn a_savepoint_is_refused_and_the_outermost_transaction_is_not() {
    for route in routes() {
        let tenant = route.connect(&namespace()).unwrap().tenant("shop").unwrap();
        APPLICATION.block_on(async {
            if route.driver == Server::Sqlx {
                let mut connection = PgConnection::connect(&route.url).await.unwrap();
                check_savepoints!(tenant, connection.begin(), |on, sql| {
                    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut **on)
                });
            } else {
                let mut client = client_of(&route.url).await;
                check_savepoints!(tenant, client.transaction(), |on, sql| on.batch_execute(&sql));
            }
        });
    }
}
