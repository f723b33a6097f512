//! What only PostgreSQL has.

use std::hash::{BuildHasher, RandomState};

use onceward::ErrorKind;
use onceward_postgres::tokio_postgres::{self, Client, NoTls};
use onceward_testkit::claimed;
use onceward_testkit::conformance::records::essence;

use super::*;
use crate::support::*;

pub(super) async fn client() -> Client {
    client_of(&Server::Postgres.url()).await
}

pub(super) async fn client_of(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

#[tokio::test]
#[ignore = "needs servers"]
async fn behind_pgbouncer_no_setting_or_statement_is_left_for_other_clients() {
    let url = Server::PgBouncer.url().replace("/postgres?", "/single?");
    let neighbour = client_of(&url).await;
    // Loading PL/pgSQL, as creating the table does, makes its settings appear at their defaults.
    let state = "SELECT name, setting FROM pg_settings
                 WHERE name <> 'application_name' AND source <> 'default'
                 UNION ALL SELECT name, statement FROM pg_prepared_statements";
    let read_state = async || {
        let rows = neighbour.query_typed(state, &[]).await.unwrap();
        rows.iter().map(|row| (row.get(0), row.get(1))).collect::<Vec<(String, String)>>()
    };
    let before = read_state().await;
    for server in [Server::PgBouncer, Server::Sqlx] {
        let store = server.connect(&url, &namespace(), Store::builder(), Duration::from_secs(20));
        let store = store.await.unwrap();
        fill_gently(&store.tenant("shop").unwrap(), 200);
        store.health().await.unwrap();
        assert_eq!(store.stats().await.unwrap().usage.keys, 200);
        // sqlx itself sets this one when it connects.
        let is_new =
            |setting: &(String, String)| !before.contains(setting) && setting.0 != "TimeZone";
        assert_eq!(Vec::from_iter(read_state().await.into_iter().filter(is_new)), [], "{server:?}");
    }
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_direct_connection_prepares_its_statements_and_starts_no_transaction_of_its_own() {
    let (name, client) = (namespace(), client().await);
    let url =
        format!("{}&application_name={name}", Server::Postgres.url().replace("disable", "prefer"));
    let store = onceward_postgres::builder(url).table(&name).pool_size(1).connect().await.unwrap();
    complete(&store.tenant("shop").unwrap(), "key", "");
    let last_query = "SELECT query FROM pg_stat_activity WHERE application_name = $1";
    let last_query: String = client.query_one(last_query, &[&name]).await.unwrap().get(0);
    assert!(last_query.contains("UPDATE"), "{last_query}");
}

#[tokio::test]
#[ignore = "needs servers"]
async fn the_schema_can_be_applied_by_hand_and_a_newer_or_damaged_one_is_refused() {
    let (name, client) = (namespace(), client().await);
    let builder = onceward_postgres::builder(Server::Postgres.url())
        .table(format!("{name}.order"))
        .create_table(false);
    assert_eq!(builder.clone().connect().await.unwrap_err().kind(), ErrorKind::NotAStore);
    client
        .batch_execute(&format!("CREATE SCHEMA {name}; {}", builder.schema_sql().unwrap()))
        .await
        .unwrap();
    let tenant = builder.clone().connect().await.unwrap().tenant("shop").unwrap();
    complete(&tenant, "key", "result");

    let damage = format!(
        "UPDATE {name}.order SET record = set_byte(record, length(record) - 1, 0); UPDATE {name}.order_version SET version = 2"
    );
    client.batch_execute(&damage).await.unwrap();
    assert_eq!(claim(&tenant, "key").unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(builder.connect().await.unwrap_err().kind(), ErrorKind::NewerFormat);
}

#[test]
#[ignore = "needs servers"]
fn replicas_that_sweep_together_free_each_record_once() {
    let (name, short) =
        (namespace(), Store::builder().ttl(Duration::from_millis(1)).background_sweep(false));
    let stores = [(); 3].map(|()| Server::Postgres.open(&name, short.clone()));
    fill_gently(&stores[0].tenant("shop").unwrap(), 3500);
    std::thread::sleep(Duration::from_millis(10));
    let swept = std::thread::scope(|scope| {
        let sweeps =
            stores.each_ref().map(|store| scope.spawn(|| store.sweep().blocking().unwrap()));
        sweeps.map(|sweep| sweep.join().unwrap())
    });
    assert_eq!(swept.iter().sum::<u64>(), 3500);
}

#[test]
#[ignore = "needs servers"]
fn records_move_to_postgres_and_back_unchanged() {
    let count = rounds("ONCEWARD_MOVED_RECORDS", 5000);
    let (source, back) = (embedded(Store::builder()), embedded(Store::builder()));
    let tenant = source.tenant("shop").unwrap();
    fill(&tenant, 0..count - 2, &[7; 256]);
    claimed(claim(&tenant, "failed")).fail("no").blocking().unwrap();
    claimed(claim(&tenant, "abandoned")).save_progress("half").blocking().unwrap();
    let hasher = RandomState::new();
    // Counts the records, and sums their hashes, which no order changes.
    let copy = |from: &Store, to: Option<&Store>| {
        let (mut digest, mut after) = ((0, 0u64), None);
        loop {
            let page = from.export(after).blocking().unwrap();
            for record in &page.records {
                digest = (digest.0 + 1, digest.1.wrapping_add(hasher.hash_one(essence(record))));
            }
            to.map(|to| to.import(page.records).blocking().unwrap());
            let Some(next) = page.next else { return digest };
            after = Some(next);
        }
    };
    let postgres = Server::Postgres.open(&namespace(), Store::builder());
    let original = copy(&source, Some(&postgres));
    assert_eq!(
        (original.0, copy(&postgres, Some(&back)), copy(&back, None)),
        (count, original, original)
    );
}

#[test]
#[ignore = "needs servers"]
fn the_tool_moves_records_through_every_backend() {
    let (directory, name) = (scratch(), namespace());
    let (store, file) = (directory.path().join("store"), directory.path().join("export"));
    fill(&Store::open(&store).unwrap().tenant("shop").unwrap(), 0..1500, b"ok");
    tool([&"export", &store, &file, &"--json"]).json();
    let sorted =
        |text: &str| text.lines().map(String::from).collect::<std::collections::BTreeSet<_>>();
    tool([&"stats", &Server::Postgres.url(), &"--namespace", &name]).assert_failed(3, "is missing");
    for url in SERVERS.map(Server::url) {
        assert_eq!(
            tool([&"import", &url, &file, &"--namespace", &name, &"--json"]).json()[0]["inserted"],
            1500
        );
        let exported = tool([&"export", &url, &"--namespace", &name]).out;
        assert_eq!(sorted(&exported), sorted(&std::fs::read_to_string(&file).unwrap()));
    }
}
