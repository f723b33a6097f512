use std::path::Path;
use std::process::Command;

use onceward_testkit::claimed;

use super::*;
use crate::encryption::*;
use crate::support::*;

#[test]
#[ignore = "needs servers"]
fn no_server_file_dump_export_or_log_holds_the_secret() {
    for (server, is_encrypted) in SERVERS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let (root, name, secret) = (scratch(), namespace(), Secret::new());
        let path = |name| root.path().join(name);
        let builder = if is_encrypted { with_key(EARLIER) } else { Store::builder() };
        let store = server.open(&name, builder);
        secret.store_in(&store, &path("log"));
        secret.assert_readable_in(&store);
        store.close().blocking().unwrap();
        tool([&"export", &server.url(), &path("export"), &"--namespace", &name, &"--json"]).json();
        let mut places = vec![path("export"), variable("ONCEWARD_SERVERS").into()];
        if server == Server::Postgres {
            let mut dump = Command::new("pg_dump");
            dump.args([&server.url(), "--table", &name, "--file"]).arg(path("dump"));
            assert!(dump.status().unwrap().success());
            places.push(path("dump"));
        }
        for place in places {
            assert_eq!(secret.found_in(&place).is_empty(), is_encrypted, "{server:?}: {place:?}");
        }
        assert_eq!(secret.found_in(path("log")), "");
    }
}

#[test]
#[ignore = "needs servers"]
fn a_replica_without_the_key_refuses_and_moved_ciphertext_is_an_error() {
    for server in SERVERS {
        let (root, name, url) = (scratch(), namespace(), server.url());
        let open = || server.open(&name, with_key(EARLIER));
        let store = open();
        Secret::new().store_in(&store, &root.path().join("log"));
        store.close().blocking().unwrap();
        assert_refuses_all(&server.open(&name, Store::builder()));
        assert_refuses_all(&server.open(&name, with_key(CURRENT)));

        let export = root.path().join("export");
        tool([&"export", &url, &export, &"--namespace", &name, &"--json"]).json();
        let import = |file: &Path| {
            drop(tool([&"import", &url, &file, &"--namespace", &name, &"--json"]).json())
        };
        assert_ciphertext_cannot_move(&export, import, open);
    }
}

#[tokio::test]
#[ignore = "needs servers"]
async fn a_result_in_the_callers_own_transaction_is_encrypted() {
    let (name, secret, mut client) = (namespace(), Secret::new(), postgres::client().await);
    let tenant = Server::Postgres.open(&name, with_key(EARLIER)).tenant("shop").unwrap();
    let transaction = client.transaction().await.unwrap();
    claimed(claim(&tenant, "order")).complete_and_commit(transaction, &secret.0).await.unwrap();
    assert_eq!(result_of(&tenant, "order").unwrap(), secret.0.as_bytes());
    assert_eq!(secret.found_in(variable("ONCEWARD_SERVERS")), "");
}

#[test]
#[ignore = "needs servers"]
fn a_table_or_prefix_that_encrypts_refuses_clear_text_until_that_is_stopped() {
    for server in SERVERS {
        let (name, other) = (namespace(), namespace());
        let import = |file: &Path| tool([&"import", &server.url(), &file, &"--namespace", &name]);
        let open = |builder| {
            let store = server.open(&name, builder);
            // A claim that was just dropped may still be on its way to the server.
            eventually(|| store.stats().blocking().unwrap().usage.open_claims == 0);
            store
        };
        assert_clear_text_is_refused(open, import);
        assert_encrypting_can_be_stopped(|builder| server.open(&other, builder));
    }
}

#[test]
#[ignore = "needs servers"]
fn a_running_replica_without_keys_finds_out_that_the_store_has_begun_to_encrypt() {
    let replicas = SERVERS.map(|server| {
        let name = namespace();
        (server.open(&name, Store::builder()), server.open(&name, with_key(EARLIER)))
    });
    for (keyless, _) in &replicas {
        eventually(|| claim(&keyless.tenant("shop").unwrap(), namespace()).is_err());
    }
}

/// Earlier releases answer a row of body version 3 with `NewerFormat`, and run nothing.
#[tokio::test]
#[ignore = "needs servers"]
async fn only_a_row_that_uses_something_new_has_a_new_body_version() {
    let defaults = Store::builder;
    for (builder, version) in
        [(defaults().labels(false), 1), (defaults(), 3), (with_key(EARLIER), 3)]
    {
        let name = namespace();
        let tenant = Server::Postgres.open(&name, builder).tenant("shop").unwrap();
        tenant.run("order", &1, async |_| Ok(2)).operation("pay").await.unwrap();
        let query = format!("SELECT get_byte(record, 0) FROM {name} WHERE get_byte(id, 1) > 0");
        let row = postgres::client().await.query_one(&query, &[]).await.unwrap();
        assert_eq!(row.get::<_, i32>(0), version);
    }
}

mod conformance {
    use super::*;

    fn open(builder: Builder) -> Store {
        Server::Redis.open(&namespace(), builder.encryption(onceward::Keyring::new(CURRENT)))
    }

    onceward_testkit::conformance_tests!(
        #[ignore = "needs servers"]
        open
    );
}
