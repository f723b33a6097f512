//! The shared backends, on the servers of `scripts/servers.sh`.
//!
//! The tests in `disruptive` crash or reconfigure those servers, and must run one at a time.

mod batches;
mod disruptive;
mod postgres;
mod proxy;
mod replicas;

use std::time::Duration;

use onceward::{Builder, Op, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Server {
    Postgres,
    Redis,
    Cluster,
}

const SERVERS: [Server; 3] = [Server::Postgres, Server::Redis, Server::Cluster];
const LEASE: Duration = Duration::from_secs(2);

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: see scripts/servers.sh"))
}

/// A table or a prefix that no other test uses.
fn namespace() -> String {
    format!("test_{}", fastrand::u64(..))
}

/// A few at a time, because renewing thousands of these short leases would swamp the server.
fn fill_gently(tenant: &onceward::Tenant, count: u64) {
    (0..count)
        .step_by(50)
        .for_each(|first| crate::support::fill(tenant, first..count.min(first + 50), b""));
}

impl Server {
    fn url(self) -> String {
        variable(match self {
            Self::Postgres => "ONCEWARD_POSTGRES_URL",
            Self::Redis => "ONCEWARD_REDIS_URL",
            Self::Cluster => "ONCEWARD_CLUSTER_URL",
        })
    }

    fn connect(self, url: &str, namespace: &str, store: Builder, timeout: Duration) -> Op<Store> {
        if self == Self::Postgres {
            let builder = onceward_postgres::builder(url).table(namespace).pool_size(8);
            builder.store(store).lease(LEASE).timeout(timeout).connect()
        } else {
            let builder = onceward_redis::builder(url).prefix(namespace);
            builder.store(store).lease(LEASE).timeout(timeout).connect()
        }
    }

    fn open(self, namespace: &str, store: Builder) -> Store {
        self.connect(&self.url(), namespace, store, Duration::from_secs(20)).blocking().unwrap()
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

conformance_on!(postgres_conformance: Postgres, redis_conformance: Redis, cluster_conformance: Cluster);
