//! The shared backends beside hand-written SQL and commands. Run it under `scripts/servers.sh`.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Manager, Pool};
use futures_util::future::BoxFuture;
use onceward_benches::interleave;
use onceward_benches::keys::{Key, Mix};
use onceward_benches::load::{Callers, Load, Measured, Until};
use onceward_benches::peers::onceward::Onceward;
use onceward_benches::peers::{AsyncRequest, BlockingRequest, Peer, redis as plain};
use onceward_postgres::tokio_postgres::NoTls;
use redis::Script;
use redis::aio::ConnectionLike;
use redis::cluster::ClusterClient;
use tokio::runtime::Runtime;

/// Many short ones, because the machine drifts by more within seconds than the contenders differ.
const ROUNDS: usize = 15;
const FINGERPRINT: &[u8] = &[1; 32];

/// Hand-written calls, whose connections belong to the callers' runtime.
struct ByHand<F>(F);

impl<F: Fn(&Runtime) -> Arc<dyn AsyncRequest> + Sync> Peer for ByHand<F> {
    fn for_thread(&self) -> BlockingRequest<'_> {
        unreachable!("only tasks are measured")
    }

    fn for_tasks(&self, runtime: &Runtime) -> Option<Arc<dyn AsyncRequest>> {
        Some(self.0(runtime))
    }
}

struct Sql {
    pool: Pool,
    claim: String,
    complete: String,
}

impl Sql {
    async fn new(url: &str) -> Self {
        let manager = Manager::new(url.parse().expect("a URL"), NoTls);
        let (pool, table) =
            (Pool::builder(manager).max_size(16).build().expect("a pool"), fresh_name());
        let schema = format!(
            "CREATE TABLE {table} (tenant text, key bytea, fingerprint bytea, owner bigint, result bytea,
                 expires_at timestamptz, PRIMARY KEY (tenant, key));
             CREATE INDEX ON {table} (expires_at)"
        );
        pool.get().await.expect("a connection").batch_execute(&schema).await.expect("a table");
        let claim = format!(
            "INSERT INTO {table} VALUES ('bench', $1, $2, $3, NULL, now() + '7 days') ON CONFLICT DO NOTHING"
        );
        let complete = format!(
            "UPDATE {table} SET result = $2, owner = NULL, expires_at = now() + '1 day'
             WHERE tenant = 'bench' AND key = $1 AND owner = $3"
        );
        Self { pool, claim, complete }
    }
}

impl AsyncRequest for Sql {
    fn send<'a>(&'a self, key: &'a Key, result: &'a [u8]) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let owner = fastrand::i64(..);
            for (sql, payload) in [(&self.claim, FINGERPRINT), (&self.complete, result)] {
                let client = self.pool.get().await.expect("a connection");
                let statement = client.prepare_cached(sql).await.expect("a statement");
                let written =
                    client.execute(&statement, &[&key.as_slice(), &payload, &owner]).await;
                assert_eq!(written.expect("a write"), 1);
            }
        })
    }
}

/// With a script, the completion checks that the caller still owns the key, as onceward's does.
struct Commands<C>(C, Option<Script>);

const FENCED: &str = "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'EX', 86400) return 1";

impl<C: ConnectionLike + Clone + Send + Sync> AsyncRequest for Commands<C> {
    fn send<'a>(&'a self, key: &'a Key, result: &'a [u8]) -> BoxFuture<'a, ()> {
        let mut connection = self.0.clone();
        let Some(script) = &self.1 else {
            return Box::pin(plain::request(
                connection,
                key,
                result,
                onceward_benches::keys::Ttls::Day,
            ));
        };
        Box::pin(async move {
            let open = [FINGERPRINT, &fastrand::u128(..).to_le_bytes()].concat();
            let mut claim = redis::cmd("SET");
            claim.arg(key.as_slice()).arg(&open).arg("NX").arg("GET").arg("EX").arg(604_800);
            let old = claim.query_async::<Option<Vec<u8>>>(&mut connection).await;
            assert_eq!(old.expect("a claim"), None);
            let mut complete = script.key(key.as_slice());
            complete.arg(&open).arg([FINGERPRINT, result].concat());
            assert!(complete.invoke_async::<bool>(&mut connection).await.expect("a completion"));
        })
    }
}

fn fresh_name() -> String {
    format!("bench_{}", fastrand::u64(..))
}

fn url(name: &str) -> String {
    std::env::var(name).expect("run this under scripts/servers.sh")
}

fn measure(callers: Callers, peer: &dyn Peer) -> Measured {
    let mut load = Load::new(callers, Mix::Fresh, 256, Until::Elapsed(Duration::from_secs(1)));
    load.keys = onceward_benches::keys::Keys::new(Mix::Fresh, fastrand::u64(..1 << 60)).into();
    load.run(peer)
}

fn commands(url: &str, is_cluster: bool, script: Option<&'static str>) -> impl Peer {
    ByHand(move |runtime: &Runtime| -> Arc<dyn AsyncRequest> {
        let script = script.map(Script::new);
        runtime.block_on(async {
            if is_cluster {
                let client = ClusterClient::new([url]).expect("a URL");
                return Arc::new(Commands(
                    client.get_async_connection().await.expect("a cluster"),
                    script,
                )) as _;
            }
            let client = redis::Client::open(url).expect("a URL");
            Arc::new(Commands(plain::multiplexed(&client).await, script)) as _
        })
    })
}

fn main() {
    let filter = std::env::args().nth(1).unwrap_or_default();
    for callers in [Callers::Tasks(1), Callers::Tasks(64)] {
        let on = |store: onceward::Op<_>| {
            measure(callers, &Onceward::on(store.blocking().expect("a store")))
        };
        let name = format!("PostgreSQL, {callers}");
        if name.contains(&filter) {
            let url = url("ONCEWARD_POSTGRES_URL");
            let sql = ByHand(|runtime: &Runtime| Arc::new(runtime.block_on(Sql::new(&url))) as _);
            let ours = || on(onceward_postgres::builder(&url).table(fresh_name()).connect());
            interleave(ROUNDS, &[(&name, &ours), ("by hand", &|| measure(callers, &sql))]);
        }
        for (server, variable) in
            [("Redis", "ONCEWARD_REDIS_URL"), ("Cluster", "ONCEWARD_CLUSTER_URL")]
        {
            let (name, url) = (format!("{server}, {callers}"), url(variable));
            let by_hand = |script| measure(callers, &commands(&url, server == "Cluster", script));
            if name.contains(&filter) {
                interleave(
                    ROUNDS,
                    &[
                        (&name, &|| on(onceward_redis::connect(&url))),
                        ("by hand, no check of the owner", &|| by_hand(None)),
                        ("by hand", &|| by_hand(Some(FENCED))),
                    ],
                );
            }
        }
        // The same servers and replicas, so the ratio is the cost of waiting for them.
        for (server, variable) in [
            ("Sentinel with two replicas", "ONCEWARD_SENTINEL_URL"),
            ("Cluster with replicas", "ONCEWARD_REPLICATED_CLUSTER_URL"),
        ] {
            let name = format!("{server}, {callers}");
            let builder = onceward_redis::builder(url(variable));
            let waiting = || on(builder.clone().connect());
            let not_waiting = || on(builder.clone().allow_failover_loss().connect());
            if name.contains(&filter) {
                interleave(ROUNDS, &[(&name, &waiting), ("allow_failover_loss", &not_waiting)]);
            }
        }
    }
}
