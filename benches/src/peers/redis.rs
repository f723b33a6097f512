//! A redis-server of its own on loopback: `SET NX GET`, then `SET XX`.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{AsyncConnectionConfig, Client, Cmd};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{AsyncRequest, BlockingRequest, OPEN, Peer, completed};
use crate::keys::{Key, Ttls};

#[derive(Clone, Copy, Debug)]
pub enum AppendFsync {
    Always,
    EverySecond,
}

pub struct Redis {
    server: Child,
    pub client: Client,
    pub ttls: Ttls,
    _directory: TempDir,
}

impl Redis {
    /// Starts the program in `REDIS_SERVER`, or `redis-server` from the path.
    pub fn start(fsync: AppendFsync) -> Self {
        let directory = crate::scratch();
        let port = TcpListener::bind("127.0.0.1:0")
            .and_then(|listener| listener.local_addr())
            .expect("a free port")
            .port();
        let fsync = if matches!(fsync, AppendFsync::Always) { "always" } else { "everysec" };
        let server =
            Command::new(std::env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()))
                .args([
                    "--bind",
                    "127.0.0.1",
                    "--port",
                    &port.to_string(),
                    "--save",
                    "",
                    "--appendonly",
                    "yes",
                    "--appendfsync",
                    fsync,
                ])
                // A rewrite would fork in the middle of a short run, and count against Redis.
                .args(["--auto-aof-rewrite-percentage", "0", "--dir"])
                .arg(directory.path())
                .stdout(Stdio::null())
                .spawn()
                .expect("cannot start redis-server: install Redis 7 or later, or set REDIS_SERVER");
        let url = format!("redis://127.0.0.1:{port}");
        let redis = Self {
            server,
            client: Client::open(url.as_str()).expect("a valid URL"),
            ttls: Ttls::Day,
            _directory: directory,
        };
        let answers = |_| {
            std::thread::sleep(Duration::from_millis(20));
            redis
                .client
                .get_connection()
                .and_then(|mut connection| redis::cmd("PING").exec(&mut connection))
                .is_ok()
        };
        assert!((0..500).any(answers), "redis-server did not start");
        redis
    }
}

pub async fn multiplexed(client: &Client) -> MultiplexedConnection {
    let config =
        AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(4096);
    client.get_multiplexed_async_connection_with_config(&config).await.expect("a connection")
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// Claims and completes over any kind of connection.
pub async fn request(
    mut connection: impl ConnectionLike + Send + Sync,
    key: &Key,
    result: &[u8],
    ttls: Ttls,
) {
    let old = claim(key).query_async::<Option<Vec<u8>>>(&mut connection).await;
    if old.expect("a claim").is_none() {
        complete(key, result, ttls).exec_async(&mut connection).await.expect("a completion");
    }
}

pub fn claim(key: &[u8]) -> Cmd {
    let mut command = redis::cmd("SET");
    command.arg(key).arg(OPEN.as_slice()).arg("NX").arg("GET").arg("EX").arg(86_400);
    command
}

pub fn complete(key: &[u8], result: &[u8], ttls: Ttls) -> Cmd {
    let mut command = redis::cmd("SET");
    command.arg(key).arg(completed(result)).arg("XX").arg("EX").arg(ttls.of(key).as_secs());
    command
}

impl Peer for Redis {
    fn for_thread(&self) -> BlockingRequest<'_> {
        let mut connection = self.client.get_connection().expect("a connection");
        Box::new(move |key, result| {
            if claim(key).query::<Option<Vec<u8>>>(&mut connection).expect("a claim").is_none() {
                complete(key, result, self.ttls).exec(&mut connection).expect("a completion");
            }
        })
    }

    fn for_tasks(&self, runtime: &Runtime) -> Option<Arc<dyn AsyncRequest>> {
        Some(Arc::new((runtime.block_on(multiplexed(&self.client)), self.ttls)))
    }
}

impl AsyncRequest for (MultiplexedConnection, Ttls) {
    fn send<'a>(&'a self, key: &'a Key, result: &'a [u8]) -> BoxFuture<'a, ()> {
        Box::pin(request(self.0.clone(), key, result, self.1))
    }
}
