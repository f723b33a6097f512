//! Rows that released versions wrote. They must stay readable, so they are never written again.

use base64::prelude::{BASE64_STANDARD, Engine};
use onceward::{Fingerprint, Outcome, Status};
use onceward_testkit::recovered;

use super::postgres::client;
use super::*;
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

#[tokio::test]
#[ignore = "needs servers"]
async fn postgres_rows_of_format_1_are_read_by_both_drivers() {
    for server in [Server::Postgres, Server::Sqlx] {
        let (name, dump) = (namespace(), include_str!("../../fixtures/shared-1/postgres.sql"));
        client().await.batch_execute(&dump.replace("onceward_records", &name)).await.unwrap();
        check_format_1(&server.open(&name, Store::builder()));
    }
}

#[test]
#[ignore = "needs servers"]
fn redis_values_of_format_1_are_read() {
    let name = namespace();
    let mut server = redis::Client::open(Server::Redis.url()).unwrap().get_connection().unwrap();
    // Each line is a key, its expiry, and its value in base64.
    for line in include_str!("../../fixtures/shared-1/redis.txt").lines() {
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
    check_format_1(&Server::Redis.open(&name, Store::builder()));
}
