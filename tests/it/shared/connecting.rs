//! URLs, TLS and rights.

use onceward::ErrorKind;

use super::postgres::client;
use super::*;
use crate::support::*;

/// As an application that turns on rustls's feature `ring`. It panics if another is on too.
#[allow(deprecated, reason = "many applications and their libraries still call it")]
fn use_rustls_as_an_application() {
    let _ = rustls::ClientConfig::builder();
}

fn certificate_file() -> String {
    server_file("postgres/server.crt")
}

fn connect_to_postgres(url: &str) -> onceward::Result<Store> {
    let builder = onceward_postgres::builder(url).table(namespace());
    builder.timeout(Duration::from_secs(4)).connect().blocking()
}

#[tokio::test]
#[ignore = "needs servers"]
async fn the_urls_of_libpq_and_of_hosted_providers_connect() {
    use_rustls_as_an_application();
    let (port, roots, directory) = (port("postgres"), certificate_file(), server_file("sockets"));
    let at =
        |host: &str, query: &str| format!("postgresql://onceward@{host}:{port}/postgres?{query}");
    let key = server_file("postgres/server.key");
    let watcher = client().await;
    for (url, is_encrypted) in [
        (at("127.0.0.1", "sslmode=disable&target_session_attrs=primary"), false),
        (
            at("127.0.0.1", "target_session_attrs=read-write&connect_timeout=5&keepalives_count=3"),
            true,
        ),
        (at("127.0.0.1", "sslmode=allow&pgbouncer=true&schema=public&gssencmode=disable"), true),
        (at("127.0.0.1", "sslmode=no-verify&options=-c%20search_path%3Dpublic"), true),
        (at("127.0.0.1", &format!("sslmode=verify-full&sslrootcert={roots}")), true),
        (
            at(
                "127.0.0.1",
                &format!("sslmode=verify-ca&sslrootcert={roots}&sslcert={roots}&sslkey={key}"),
            ),
            true,
        ),
        // The certificate is not for this name.
        (
            at("other.test", &format!("hostaddr=127.0.0.1&sslmode=verify-ca&sslrootcert={roots}")),
            true,
        ),
        (
            at("other.test", &format!("hostaddr=127.0.0.1&sslmode=require&sslrootcert={roots}")),
            true,
        ),
        (
            format!("postgres://onceward@/postgres?host={directory}&port={port}&sslmode=prefer"),
            false,
        ),
        (
            format!(
                "hostaddr=127.0.0.1 port={port} user='onceward' dbname = postgres sslmode=disable"
            ),
            false,
        ),
    ] {
        let (name, separator) = (namespace(), if url.contains("://") { '&' } else { ' ' });
        let store = connect_to_postgres(&format!("{url}{separator}application_name={name}\n"));
        let _store = store.unwrap_or_else(|error| panic!("{url}: {error}"));
        let ask = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = $1";
        assert_eq!(
            watcher.query_one(ask, &[&name]).await.unwrap().get::<_, bool>(0),
            is_encrypted,
            "{url}"
        );
    }
    let own_roots = onceward_postgres::builder(at("127.0.0.1", "")).table(namespace());
    own_roots.root_certificates(std::fs::read(&roots).unwrap()).connect().await.unwrap();

    let unchecked_name = format!("hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={roots}");
    let refusals = [
        (at("other.test", &unchecked_name), "not valid for name"),
        (at("127.0.0.1", "sslmode=require"), "sslmode=no-verify"),
        (at("127.0.0.1", "sslmode=verify-ca&sslrootcert=system"), "certificate"),
        (at("127.0.0.1", "sslmode=verify-ca&sslrootcert=/missing.pem"), "cannot read sslrootcert"),
        (at("127.0.0.1", "target_session_attrs=standby"), "cannot write"),
        (at("127.0.0.1", "gssencmode=require"), "gssencmode"),
        (at("127.0.0.1", "sslmod=require"), "sslmod"),
    ];
    std::thread::scope(|scope| {
        for (url, cause) in &refusals {
            scope.spawn(move || {
                let error = connect_to_postgres(url).unwrap_err();
                assert!(error.to_string().contains(cause), "{url}: {error}");
            });
        }
    });
}

#[test]
#[ignore = "needs servers"]
fn a_host_that_accepts_and_never_answers_is_passed_over() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = listener.local_addr().unwrap();
    for (server, before_hosts) in [(Server::Postgres, "@"), (Server::Sentinel, "://")] {
        let url = server.url().replace(before_hosts, &format!("{before_hosts}{silent},"));
        let store = server.connect(&url, &namespace(), Store::builder(), Duration::from_secs(5));
        fill_gently(&store.blocking().unwrap().tenant("shop").unwrap(), 200);
    }
}

#[test]
#[ignore = "needs servers"]
fn redis_is_reached_over_tls_with_own_roots() {
    use_rustls_as_an_application();
    let builder = |url: &str| {
        onceward_redis::builder(url).prefix(namespace()).timeout(Duration::from_secs(2))
    };
    let (url, pem) = (
        format!("rediss://127.0.0.1:{}", port("redis.tls")),
        std::fs::read(certificate_file()).unwrap(),
    );
    let store = builder(&url).root_certificates(pem.clone()).connect().blocking().unwrap();
    complete(&store.tenant("shop").unwrap(), "key", "");
    for (builder, cause) in [
        (builder(&url), "certificate"),
        (builder(&url).root_certificates("no PEM"), "no root certificate"),
        (builder(&Server::Redis.url()).root_certificates(pem), "rediss"),
    ] {
        let error = builder.connect().blocking().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

/// The tool installs no provider, so this also covers the one that onceward falls back on.
#[test]
#[ignore = "needs servers"]
fn the_tool_takes_own_roots_for_both_servers() {
    let name = namespace();
    Server::Postgres.open(&name, Store::builder());
    let redis = format!("rediss://127.0.0.1:{}", port("redis.tls"));
    for url in [Server::Postgres.url().replace("disable", "verify-full"), redis] {
        let stats = tool([
            &"stats",
            &url,
            &"--namespace",
            &name,
            &"--json",
            &"--root-certificates",
            &certificate_file(),
        ]);
        assert_eq!(stats.json()[0]["health"], "ok");
    }
}

/// Connects as the manual's user, less some rights. The user is made on each of `nodes`.
fn connect_as_documented(server: Server, nodes: &[&str], less: &str) -> onceward::Result<Store> {
    let manual = include_str!("../../../docs/redis.md");
    let documented = manual
        .lines()
        .find_map(|line| line.trim().strip_prefix("ACL SETUSER onceward on >PASSWORD "));
    let name = namespace();
    let rights = documented.unwrap().replace("~onceward:", &format!("~{name}:"));
    let set_user = format!("ACL SETUSER {name} on >secret {rights} {less}");
    for node in nodes {
        tell_redis::<()>(&format!("redis://127.0.0.1:{}", port(node)), set_user.trim());
    }
    let url = server.url().replace("://", &format!("://{name}:secret@"));
    server.connect(&url, &name, Store::builder(), Duration::from_secs(20)).blocking()
}

#[test]
#[ignore = "needs servers"]
fn the_documented_acl_is_enough_and_one_that_could_not_finish_a_claim_is_refused() {
    let connect = |less| connect_as_documented(Server::Redis, &["redis"], less);
    let store = connect("").unwrap();
    let tenant = store.tenant("shop").unwrap();
    fill_gently(&tenant, 100);
    onceward_testkit::claimed(claim(&tenant, "key")).release().blocking().unwrap();
    store.health().blocking().unwrap();
    let stats = store.stats().blocking().unwrap();
    assert_eq!((stats.usage.keys, stats.synced), (100, true));

    for (less, cause) in
        [("-@scripting", "run scripts"), ("-evalsha", "EVALSHA"), ("-del -pttl", "DEL, PTTL")]
    {
        let error = connect(less).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause),
            "{error}"
        );
    }
    let reader = connect("-@write").unwrap();
    assert!(reader.tenant("shop").unwrap().get("key").blocking().unwrap().is_none());
    assert!(reader.health().blocking().unwrap_err().to_string().contains("denies this user SET"));
}

#[test]
#[ignore = "needs servers"]
fn the_documented_acl_is_enough_with_replicas_and_one_that_cannot_wait_for_them_is_refused() {
    let shards = ["shard1", "shard2", "shard3", "shard4", "shard5", "shard6"];
    let members = ["member1", "member2", "member3"];
    for (server, nodes) in [(Server::ReplicatedCluster, &shards[..]), (Server::Sentinel, &members)]
    {
        let store = connect_as_documented(server, nodes, "").unwrap();
        fill_gently(&store.tenant("shop").unwrap(), 100);
        store.health().blocking().unwrap();
        let reader = connect_as_documented(server, nodes, "-@write").unwrap();
        assert_eq!(result_of(&reader.tenant("shop").unwrap(), "key"), None);
        let error = connect_as_documented(server, nodes, "-wait").unwrap_err();
        assert!(error.to_string().contains("wait for replicas"), "{error}");
    }
    let error = connect_as_documented(Server::ReplicatedCluster, &shards, "-cluster|nodes");
    assert!(error.unwrap_err().to_string().contains("grant cluster|nodes"));
}

#[test]
#[ignore = "needs servers"]
fn a_redis_with_its_log_on_that_forbids_config_is_used() {
    let store = connect_as_documented(Server::Redis, &["redis"], "-config|get").unwrap();
    complete(&store.tenant("shop").unwrap(), "key", "");
    store.health().blocking().unwrap();
    assert!(!store.stats().blocking().unwrap().synced);
}

#[test]
#[ignore = "needs servers"]
fn a_name_that_the_sentinels_do_not_know_is_refused() {
    let unknown = onceward_redis::connect(Server::Sentinel.url().replace("/keys", "/other"));
    assert!(unknown.blocking().unwrap_err().to_string().contains("knows no primary"));
}
