//! Tests that crash, reconfigure or load the servers.

mod failover;
mod leaving_redis;
mod orders;
mod payments;
mod postgres;
mod redis_deployments;
mod redis_replicas;
mod redis_server;
mod resharding;
mod service;
mod stalls;
mod streams;

use super::*;

fn run_script(arguments: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/servers.sh");
    assert!(std::process::Command::new(script).args(arguments).status().unwrap().success());
}

fn control(action: &str, server: Server) {
    let name = match server {
        Server::Postgres => "postgres",
        Server::Redis => "redis",
        Server::Cluster => "node2",
        _ => panic!("{server:?} is no one server"),
    };
    run_script(&[action, name]);
}

const MEMBERS: [&str; 3] = ["member1", "member2", "member3"];

/// Which of the members the Sentinels take for the primary.
fn redis_primary() -> &'static str {
    let sentinel = format!("redis://127.0.0.1:{}", port("sentinel1"));
    let (_, primary): (String, u16) =
        tell_redis(&sentinel, "SENTINEL GET-MASTER-ADDR-BY-NAME keys");
    MEMBERS.into_iter().find(|member| port(member) == primary).unwrap()
}

/// Kills the primary, waits for the Sentinels to name another, and brings the old one back.
fn fail_redis_over() {
    let (old, _) = redis_deployments::Deployment::Sentinel.settle();
    run_script(&["--stop", old]);
    crate::support::eventually(|| redis_primary() != old);
    run_script(&["--start", old]);
    let rejoin = format!("REPLICAOF 127.0.0.1 {}", port(redis_primary()));
    tell_redis::<()>(&format!("redis://127.0.0.1:{}", port(old)), &rejoin);
}

fn fail_postgres_over() {
    run_script(&["--stop", "primary"]);
    run_script(&["--promote", "standby"]);
}

fn postgres_url(hosts: &[&str]) -> String {
    let hosts: Vec<_> = hosts.iter().map(|host| format!("127.0.0.1:{}", port(host))).collect();
    format!("postgres://onceward@{}/postgres?sslmode=disable", hosts.join(","))
}
