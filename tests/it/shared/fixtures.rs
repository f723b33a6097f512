//! Rows that released versions wrote. They must stay readable, so they are never written again.

use base64::prelude::{BASE64_STANDARD, Engine};
use onceward::{Fingerprint, Outcome, Status};
use onceward_testkit::recovered;

use super::postgres::client;
use super::*;
use crate::encryption::with_key;
use crate::fixtures::{STEP_KEYS_ON_POSTGRES, check_records_of_format_2, format_3};
use crate::support::*;

fn check_format_1(store: &Store) {
    let tenant = store.tenant("shop").unwrap();
    let claim = |key| tenant.claim(key, Fingerprint::of("pay 10")).blocking();
    assert_eq!(store.stats().blocking().unwrap().usage.keys, 6);
    assert!(
        matches!(claim("completed"), Ok(Outcome::Completed(stored)) if stored.bytes() == b"yes")
    );
    assert!(matches!(claim("failed"), Ok(Outcome::Failed(stored)) if stored.bytes() == b"no"));
    assert_eq!(recovered(claim("abandoned")).progress(), Some(&b"half"[..]));
    assert_eq!(tenant.get("open").blocking().unwrap().unwrap().status(), Status::Abandoned);
    recovered(claim("open")).complete("second").blocking().unwrap();
    assert_eq!(tenant.run("typed", &(1, "a"), async |_| Ok(0)).blocking().unwrap().value, 7);
    assert_eq!(result_of(&tenant, "imported").unwrap(), b"old");
}

fn load_into_postgres(dump: &str) -> String {
    let name = namespace();
    let load =
        async { client().await.batch_execute(&dump.replace("onceward_records", &name)).await };
    APPLICATION.block_on(load).unwrap();
    name
}

/// Each line is a key, its expiry, and its value in base64.
fn load_into_redis(lines: &str) -> String {
    let name = namespace();
    let mut server = redis::Client::open(Server::Redis.url()).unwrap().get_connection().unwrap();
    for line in lines.lines() {
        let [key, expires_ms, value] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}")
        };
        let (key, value) = (key.replace("onceward", &name), BASE64_STANDARD.decode(value).unwrap());
        redis::cmd("SET")
            .arg(key)
            .arg(value)
            .arg("PXAT")
            .arg(expires_ms)
            .exec(&mut server)
            .unwrap();
    }
    name
}

const POSTGRES_2: &str = include_str!("../../fixtures/shared-2/postgres.sql");
const REDIS_2: &str = include_str!("../../fixtures/shared-2/redis.txt");

#[test]
#[ignore = "needs servers"]
fn postgres_rows_of_each_format_are_read_by_both_drivers() {
    for server in [Server::Postgres, Server::Sqlx] {
        let name = load_into_postgres(include_str!("../../fixtures/shared-1/postgres.sql"));
        check_format_1(&server.open(&name, Store::builder()));
        let store = server.open(&load_into_postgres(POSTGRES_2), with_key([1; 32]));
        check_records_of_format_2(&store, STEP_KEYS_ON_POSTGRES);
        let name = load_into_postgres(include_str!("../../fixtures/shared-3/postgres.sql"));
        format_3::check(&server.open(&name, with_key([1; 32])));
    }
}

#[test]
#[ignore = "needs servers"]
fn redis_values_of_each_format_are_read() {
    let name = load_into_redis(include_str!("../../fixtures/shared-1/redis.txt"));
    check_format_1(&Server::Redis.open(&name, Store::builder()));
    let step_keys = [
        ["c1f8f1bd-0a22-8153-890f-742389e30e13", "8c069ebd-1797-85e6-a5a2-5da7793a4f22"],
        ["e8df28c4-5622-8380-bed6-d89d4e34c35c", "b6d47398-a3bd-8909-8249-443d4b583782"],
    ];
    let store = Server::Redis.open(&load_into_redis(REDIS_2), with_key([1; 32]));
    check_records_of_format_2(&store, step_keys);
    let name = load_into_redis(include_str!("../../fixtures/shared-3/redis.txt"));
    format_3::check(&Server::Redis.open(&name, with_key([1; 32])));
}

#[test]
#[ignore = "needs servers"]
fn keys_in_doubt_of_format_2_lose_their_expiry() {
    let names = [
        (Server::Postgres, load_into_postgres(POSTGRES_2)),
        (Server::Redis, load_into_redis(REDIS_2)),
    ];
    for store in names.map(|(server, name)| server.open(&name, with_key([1; 32]))) {
        for tenant in ["plain", "encrypted"].map(|name| store.tenant(name).unwrap()) {
            let read = || tenant.get("steps").blocking().unwrap().unwrap();
            eventually(|| read().expires_at().is_none());
            assert_eq!(read().steps().len(), 2);
        }
    }
}
