//! What only PostgreSQL has.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use onceward::internal::Snapshot;
use onceward::{Claim, ErrorKind, Record};
use onceward_postgres::tokio_postgres::types::FromSqlOwned;
use onceward_postgres::tokio_postgres::{self, Client, NoTls};
use onceward_testkit::conformance::records::essence;
use onceward_testkit::{claimed, fingerprint};
use sqlx::{AssertSqlSafe, Connection, PgConnection};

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

pub(super) fn run(url: &str, sql: &str) {
    APPLICATION.block_on(async { client_of(url).await.batch_execute(sql).await }).unwrap();
}

pub(super) fn ask<T: FromSqlOwned>(url: &str, sql: &str) -> T {
    let row = APPLICATION.block_on(async { client_of(url).await.query_typed_one(sql, &[]).await });
    row.unwrap().get(0)
}

/// A driver, and where it connects.
#[derive(Clone, Debug)]
pub(super) struct Route {
    pub driver: Server,
    pub url: String,
}

/// Both drivers, directly and through PgBouncer.
pub(super) fn routes() -> Vec<Route> {
    let urls = [Server::Postgres, Server::PgBouncer].map(Server::url);
    let with = |driver| urls.clone().map(|url| Route { driver, url });
    [Server::Postgres, Server::Sqlx].map(with).concat()
}

impl Route {
    /// The lease outlasts the test, so no renewal meets a transaction.
    pub fn connect(&self, table: &str) -> onceward::Result<Store> {
        let timeout = Duration::from_secs(20);
        self.driver.connect_with_lease(&self.url, table, Store::builder(), timeout, HOUR).blocking()
    }

    /// Completes the claim in a transaction of this driver, after `sql`.
    pub fn commit(&self, claim: Claim, sql: &str) -> onceward::Result<()> {
        self.commit_after(claim, sql, async || ())
    }

    /// The same, with `meanwhile` between the two.
    pub fn commit_after(
        &self,
        claim: Claim,
        sql: &str,
        meanwhile: impl AsyncFnOnce(),
    ) -> onceward::Result<()> {
        APPLICATION.block_on(async {
            if self.driver == Server::Sqlx {
                let mut connection = PgConnection::connect(&self.url).await.unwrap();
                let mut transaction = connection.begin().await.unwrap();
                sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).await.unwrap();
                meanwhile().await;
                return claim.complete_and_commit(transaction, "receipt").await;
            }
            let mut client = client_of(&self.url).await;
            let transaction = client.transaction().await.unwrap();
            transaction.batch_execute(sql).await.unwrap();
            meanwhile().await;
            claim.complete_and_commit(transaction, "receipt").await
        })
    }
}

/// A new schema in which default privileges open every new table to a new role and to everybody.
/// Both have the name that is returned.
fn schema_with_default_privileges() -> String {
    let name = namespace();
    let set_up = format!(
        "CREATE ROLE {name}; CREATE SCHEMA {name}; GRANT USAGE ON SCHEMA {name} TO PUBLIC;
         ALTER DEFAULT PRIVILEGES IN SCHEMA {name} GRANT ALL ON TABLES TO {name};
         ALTER DEFAULT PRIVILEGES IN SCHEMA {name} GRANT SELECT ON TABLES TO PUBLIC"
    );
    run(&Server::Postgres.url(), &set_up);
    name
}

/// The manual's grants to `role`, for the table `keys` in the schema `name` and the role `name`.
pub(super) fn documented_grants(role: &str, name: &str) -> String {
    let lines = include_str!("../../../docs/postgresql.md").lines();
    let grants = lines.filter(|it| it.starts_with("GRANT ") && it.ends_with(&format!(" {role};")));
    (String::from_iter(grants).replace(&format!("TO {role};"), &format!("TO {name};")))
        .replace("SCHEMA public", &format!("SCHEMA {name}"))
        .replace("onceward_records", &format!("{name}.keys"))
}

#[test]
#[ignore = "needs servers"]
fn a_new_table_is_closed_to_the_roles_of_default_privileges() {
    let (url, name) = (Server::Postgres.url(), schema_with_default_privileges());
    for route in routes() {
        route.connect(&format!("{name}.{}", namespace())).unwrap();
    }
    let by_hand = onceward_postgres::builder(&url).table(format!("{name}.keys"));
    run(&url, &by_hand.schema_sql().unwrap());
    let open = format!(
        "SELECT array_agg(has_table_privilege('{name}', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE'))
         FROM pg_class WHERE relkind = 'r' AND relnamespace = '{name}'::regnamespace"
    );
    assert_eq!(ask::<Vec<bool>>(&url, &open), [false; 10]);
}

#[test]
#[ignore = "needs servers"]
fn an_older_table_that_default_privileges_opened_is_refused_until_the_error_is_followed() {
    for route in routes() {
        let name = schema_with_default_privileges();
        let table = format!("{name}.keys");
        let dump = include_str!("../../fixtures/shared-1/postgres.sql");
        let create = dump.replace("onceward_records", "keys");
        run(&route.url, &format!("BEGIN; SET LOCAL search_path = {name}; {create}; COMMIT"));
        let error = route.connect(&table).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        run(&route.url, error.to_string().split('`').nth(1).unwrap());
        let may_read = format!("SELECT has_table_privilege('{name}', '{table}', 'SELECT')");
        assert!(!ask::<bool>(&route.url, &may_read));
        // What is granted on purpose is no fault.
        run(&route.url, &documented_grants("app", &name));
        let tenant = route.connect(&table).unwrap().tenant("shop").unwrap();
        assert_eq!(result_of(&tenant, "completed").unwrap(), b"yes");
    }
}

#[test]
#[ignore = "needs servers"]
fn the_documented_grants_are_enough_for_a_store() {
    let (url, name) = (Server::Postgres.url(), schema_with_default_privileges());
    let table = format!("{name}.keys");
    Server::Postgres.open(&table, Store::builder());
    run(&url, &format!("ALTER ROLE {name} LOGIN; {}", documented_grants("app", &name)));
    for driver in [Server::Postgres, Server::Sqlx] {
        let route = Route { driver, url: url.replace("onceward@", &format!("{name}@")) };
        let store = route.connect(&table).unwrap();
        let tenant = store.tenant(namespace()).unwrap();
        fill_gently(&tenant, 50);
        route.commit(claimed(claim(&tenant, "key")), "").unwrap();
        store.health().blocking().unwrap();
        store.sweep().blocking().unwrap();
    }
}

#[test]
#[ignore = "needs servers"]
fn a_store_keeps_its_table_when_the_search_path_of_its_pool_changes() {
    let (url, name) = (Server::Postgres.url(), namespace());
    let schema = format!(r#""It's ""{name}"" $$.""#);
    run(&url, &format!("CREATE SCHEMA {schema}"));
    APPLICATION.block_on(async {
        let pool = PgPoolOptions::new().max_connections(1).connect(&url).await.unwrap();
        let set_path = async |path: &str| {
            let set = AssertSqlSafe(format!("SET search_path = {path}"));
            sqlx::raw_sql(set).execute(&pool).await.unwrap();
        };
        let connect = || onceward_sqlx::builder(&pool).table(&name).connect();
        set_path(&schema).await;
        let first = connect().await.unwrap();
        // The table is found further along the path, and no second one is made.
        set_path(&format!("public, {schema}")).await;
        let second = connect().await.unwrap();
        set_path("public").await;
        complete(&first.tenant("shop").unwrap(), "key", "receipt");
        assert_eq!(result_of(&second.tenant("shop").unwrap(), "key").unwrap(), b"receipt");
        first.health().await.unwrap();
        set_path("absent").await;
        assert_eq!(connect().await.unwrap_err().kind(), ErrorKind::NotAStore);
    });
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
fn an_export_that_is_slower_than_the_writers_ends_with_each_old_key_once() {
    let store = Server::Postgres.open(&namespace(), Store::builder());
    let tenant = store.tenant("shop").unwrap();
    let mut ascending_keys = (0u64..).map(u64::to_be_bytes);
    let mut write = |count, result| {
        let items = ascending_keys.by_ref().take(count).map(|key| (key, fingerprint()));
        let outcomes = tenant.claim_many(items).blocking().unwrap();
        let results = outcomes.into_iter().map(|outcome| (claimed(outcome), result));
        tenant.complete_many(results).blocking().unwrap().into_iter().for_each(Result::unwrap);
    };
    write(1500, "old");
    // These two sort after the first page. One ends during the export, and one is from a fast clock.
    let mut open = Some(claimed(claim(&tenant, "open")));
    let expires_at = SystemTime::now() + HOUR;
    let mut ahead = Snapshot::from(Record::completed("shop", "ahead", "old", expires_at).unwrap());
    ahead.0.created_at = Some(expires_at.into());
    store.import([ahead.into()]).blocking().unwrap();

    let (mut old_keys, mut after) = (BTreeSet::new(), None);
    for _ in 0..8 {
        let page = store.export(after).blocking().unwrap();
        for record in page.records.iter().filter(|record| record.result() == Some(b"old")) {
            assert!(old_keys.insert(record.key().to_vec()));
        }
        let Some(next) = page.next else { return assert_eq!(old_keys.len(), 1502) };
        after = Some(next);
        write(2 * page.records.len(), "new");
        if let Some(claim) = open.take() {
            claim.complete("old").blocking().unwrap();
        }
    }
    panic!("the export did not end");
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
