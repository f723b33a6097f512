//! A primary and its synchronous standby, behind an address that can move and behind a PgBouncer.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use super::*;
use crate::shared::proxy::Proxy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Superuser,
    /// It may not see how far the standbys are.
    Plain,
}

pub struct Pair {
    pub address: Proxy,
    pooler_port: u16,
    _pooler: Process,
}

fn script(arguments: &[&str]) -> Command {
    let mut script =
        Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/postgres-pair.sh"));
    script.args(arguments);
    script
}

pub fn run_pair_script(arguments: &[&str]) {
    assert!(script(arguments).status().unwrap().success());
}

fn url(role: Role, hosts: &str) -> String {
    match role {
        Role::Superuser => format!("postgres://onceward@{hosts}/postgres?sslmode=disable"),
        Role::Plain => format!("postgres://plain@{hosts}/plain?sslmode=disable"),
    }
}

impl Pair {
    pub fn start() -> Self {
        run_script(&["--pair"]);
        let primary = postgres_url(&["primary"]);
        configure(&postgres_url(&["standby"]), "wal_retrieve_retry_interval", "100ms");
        // The script names the standby on the command line, where no reload can change it.
        run(&primary, "ALTER SYSTEM SET synchronous_standby_names = '*'");
        run_pair_script(&["--shut-down", "primary"]);
        run_script(&["--start", "primary"]);
        run(&primary, "CREATE ROLE plain LOGIN");
        run(&primary, "CREATE DATABASE plain OWNER plain");
        let address = Proxy::to(&primary);
        let pooler_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let ports = [pooler_port, address.port].map(|port| port.to_string());
        let _pooler = Process::start(&mut script(&["--pool", &ports[0], &ports[1]]));
        eventually(|| TcpStream::connect(("127.0.0.1", pooler_port)).is_ok());
        Self { address, pooler_port, _pooler }
    }

    /// Without a pooler, tokio-postgres is given both hosts, and sqlx the address that moves.
    pub fn routes(&self, role: Role) -> [Route; 4] {
        let at = |port: u16| url(role, &format!("127.0.0.1:{port}"));
        let both = format!("127.0.0.1:{},127.0.0.1:{}", port("primary"), port("standby"));
        [
            Route { driver: Server::Postgres, url: url(role, &both) },
            Route { driver: Server::Postgres, url: at(self.pooler_port) },
            Route { driver: Server::Sqlx, url: at(self.address.port) },
            Route { driver: Server::Sqlx, url: at(self.pooler_port) },
        ]
    }

    pub fn routes_of_both_roles(&self) -> Vec<Route> {
        [Role::Superuser, Role::Plain].map(|role| self.routes(role)).concat()
    }
}

impl Drop for Pair {
    /// A commit that still waits for the standby would hold its connection for good.
    fn drop(&mut self) {
        for name in ["primary", "standby"] {
            let _may_be_down = script(&["--shut-down", name]).output();
        }
    }
}
