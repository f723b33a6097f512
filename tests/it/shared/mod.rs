//! The shared backends, on the servers of `scripts/servers.sh`.
//!
//! The tests in `disruptive` crash, reconfigure or load those servers, and must run one at a time.

mod batches;
mod connecting;
mod disruptive;
mod encryption;
mod fixtures;
mod postgres;
mod proxy;
mod replicas;
mod transactions;

use std::sync::LazyLock;
use std::time::Duration;

use onceward::{Builder, Op, Store};
use sqlx::postgres::PgPoolOptions;
use tokio::runtime::Runtime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Server {
    Postgres,
    PgBouncer,
    /// PostgreSQL through sqlx.
    Sqlx,
    Redis,
    Cluster,
    /// With a replica of each primary.
    ReplicatedCluster,
    Sentinel,
}

/// One of each kind of server. The others are other ways to reach these.
const SERVERS: [Server; 3] = [Server::Postgres, Server::Redis, Server::Cluster];
const LEASE: Duration = Duration::from_secs(2);
const POOL_SIZE: u32 = 8;

/// Stands for the runtime of an application that uses sqlx.
static APPLICATION: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: see scripts/servers.sh"))
}

fn server_file(name: &str) -> String {
    format!("{}/{name}", variable("ONCEWARD_SERVERS"))
}

fn port(name: &str) -> u16 {
    std::fs::read_to_string(server_file(&format!("{name}.port"))).unwrap().trim().parse().unwrap()
}

/// A table or a prefix that no other test uses.
fn namespace() -> String {
    format!("test_{}", fastrand::u64(..))
}

/// A few at a time, so that other tests' short leases are renewed in time.
fn fill_gently(tenant: &onceward::Tenant, count: u64) {
    (0..count)
        .step_by(50)
        .for_each(|first| crate::support::fill(tenant, first..count.min(first + 50), b""));
}

/// Sends a command, written as words, to the Redis server at `url`.
fn tell_redis<T: redis::FromRedisValue>(url: &str, words: &str) -> T {
    let mut server = redis::Client::open(url).unwrap().get_connection().unwrap();
    redis::Cmd::new().arg(Vec::from_iter(words.split(' '))).query(&mut server).unwrap()
}

impl Server {
    fn url(self) -> String {
        variable(match self {
            Self::Postgres | Self::Sqlx => "ONCEWARD_POSTGRES_URL",
            Self::PgBouncer => "ONCEWARD_PGBOUNCER_URL",
            Self::Redis => "ONCEWARD_REDIS_URL",
            Self::Cluster => "ONCEWARD_CLUSTER_URL",
            Self::ReplicatedCluster => "ONCEWARD_REPLICATED_CLUSTER_URL",
            Self::Sentinel => "ONCEWARD_SENTINEL_URL",
        })
    }

    fn connect(self, url: &str, namespace: &str, store: Builder, timeout: Duration) -> Op<Store> {
        self.connect_with_lease(url, namespace, store, timeout, LEASE)
    }

    fn connect_with_lease(
        self,
        url: &str,
        namespace: &str,
        store: Builder,
        timeout: Duration,
        lease: Duration,
    ) -> Op<Store> {
        match self {
            Self::Postgres | Self::PgBouncer => {
                let builder = onceward_postgres::builder(url).pool_size(POOL_SIZE as usize);
                builder.table(namespace).store(store).lease(lease).timeout(timeout).connect()
            }
            Self::Sqlx => {
                let _in_runtime = APPLICATION.enter();
                let pool = PgPoolOptions::new().max_connections(POOL_SIZE).connect_lazy(url);
                let builder =
                    onceward_sqlx::builder(&pool.unwrap()).max_connections(POOL_SIZE as usize);
                builder.table(namespace).store(store).lease(lease).timeout(timeout).connect()
            }
            Self::Redis | Self::Cluster | Self::ReplicatedCluster | Self::Sentinel => {
                let builder = onceward_redis::builder(url);
                builder.prefix(namespace).store(store).lease(lease).timeout(timeout).connect()
            }
        }
    }

    fn open(self, namespace: &str, store: Builder) -> Store {
        self.connect(&self.url(), namespace, store, Duration::from_secs(20)).blocking().unwrap()
    }

    /// A store that gives up on a call after a second.
    fn open_impatient(self, url: &str, namespace: &str) -> Store {
        self.connect(url, namespace, Store::builder(), Duration::from_secs(1)).blocking().unwrap()
    }
}

macro_rules! conformance_on {
    ($($module:ident: $server:ident),*) => {$(
        mod $module {
            fn open(builder: onceward::Builder) -> onceward::Store {
                super::Server::$server.open(&super::namespace(), builder)
            }

            onceward_testkit::conformance_tests!(#[ignore = "needs servers"] open);
        }
    )*};
}

conformance_on!(
    postgres_conformance: Postgres,
    pgbouncer_conformance: PgBouncer,
    sqlx_conformance: Sqlx,
    redis_conformance: Redis,
    cluster_conformance: Cluster,
    replicated_cluster_conformance: ReplicatedCluster,
    sentinel_conformance: Sentinel
);
