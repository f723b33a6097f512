//! What only PostgreSQL has.

use std::hash::{BuildHasher, RandomState};

use onceward::{ErrorKind, Outcome, Resolution};
use onceward_postgres::CompleteIn;
use onceward_postgres::tokio_postgres::{self, Client, NoTls};
use onceward_testkit::conformance::records::essence;
use onceward_testkit::{claimed, fingerprint, recovered};

use super::*;
use crate::support::*;

pub(super) async fn client() -> Client {
    let (client, connection) =
        tokio_postgres::connect(&Server::Postgres.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_completion_commits_and_rolls_back_with_the_callers_rows() {
    let store = Server::Postgres.open(&namespace(), Store::builder().max_result_bytes(10));
    let (tenant, mut client) = (store.tenant("shop").unwrap(), client().await);
    client.batch_execute("CREATE TEMPORARY TABLE ledger (cents integer)").await.unwrap();
    let mut pay = async |claim: onceward::Claim, result: &str, commit: bool| {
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
fn tls_is_checked_when_it_is_required() {
    let certificate = std::fs::read(variable("ONCEWARD_SERVERS") + "/postgres/server.crt").unwrap();
    let with = |mode| {
        let builder = onceward_postgres::builder(Server::Postgres.url().replace("disable", mode));
        builder.table(namespace()).timeout(Duration::from_secs(3))
    };
    with("prefer").connect().blocking().unwrap();
    with("verify-full").root_certificates(certificate).connect().blocking().unwrap();
    let untrusted = with("require").connect().blocking().unwrap_err();
    assert!(untrusted.to_string().contains("certificate"), "{untrusted}");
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
