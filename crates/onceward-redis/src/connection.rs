//! One multiplexed connection to a server or to each node of a cluster, made anew when it breaks.

use std::sync::Arc;
use std::time::Instant;

use onceward_core::{Error, ErrorKind, Result};
use onceward_remote::{Fault, Tried};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, FromRedisValue, InfoDict, Pipeline,
    RedisError, RedisResult, RetryMethod, Value,
};

/// Calls that may wait for the connection's writer before their senders do.
const PIPELINE_CALLS: usize = 4096;

/// A hash slot, which also names the node that serves it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub(crate) struct Slot(pub(crate) u16);

/// Where in a cluster a command goes.
#[derive(Clone, Copy)]
pub(crate) enum Node<'a> {
    OfKey(&'a str),
    OfSlot(Slot),
}

impl Node<'_> {
    fn routing(self) -> SingleNodeRoutingInfo {
        SingleNodeRoutingInfo::SpecificNode(match self {
            Self::OfKey(name) => Route::with_key(name, SlotAddr::Master),
            Self::OfSlot(Slot(slot)) => Route::new(slot, SlotAddr::Master),
        })
    }
}

#[derive(Clone)]
pub(crate) enum Link {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(crate) struct Connector {
    seeds: Vec<Client>,
    link: Mutex<Option<Arc<Link>>>,
    connecting: tokio::sync::Mutex<()>,
    /// When the server behind the link was last found fit to hold keys.
    pub(crate) checked_at: Mutex<Option<Instant>>,
}

impl Connector {
    pub(crate) fn new(urls: &[String]) -> Result<Self> {
        let seeds =
            urls.iter().map(|url| Client::open(url.as_str())).collect::<RedisResult<Vec<_>>>();
        let seeds = seeds.map_err(|error| {
            Error::new(ErrorKind::InvalidInput, format!("the Redis URL is not valid: {error}"))
        })?;
        let uses_tls = |seed: &Client| {
            matches!(seed.get_connection_info().addr(), ConnectionAddr::TcpTls { .. })
        };
        if seeds.iter().any(uses_tls) {
            // The driver panics if the program links two providers and has chosen none.
            let _chosen_before = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        Ok(Self {
            seeds,
            link: Mutex::default(),
            connecting: Default::default(),
            checked_at: Mutex::default(),
        })
    }

    pub(crate) async fn link(&self) -> Tried<Arc<Link>> {
        if let Some(link) = self.link.lock().clone() {
            return Ok(link);
        }
        let _turn = self.connecting.lock().await;
        if let Some(link) = self.link.lock().clone() {
            return Ok(link);
        }
        let link = Box::pin(self.connect()).await.map_err(|error| match fault(error) {
            Fault::ReplyLost(text) => Fault::NotReached(text),
            other => other,
        })?;
        *self.checked_at.lock() = None;
        Ok(self.link.lock().insert(link.into()).clone())
    }

    /// Time-outs and retries are the caller's.
    async fn connect(&self) -> RedisResult<Link> {
        let config = (AsyncConnectionConfig::new().set_response_timeout(None))
            .set_connection_timeout(None)
            .set_pipeline_buffer_size(PIPELINE_CALLS);
        let tries = self
            .seeds
            .iter()
            .map(|seed| Box::pin(seed.get_multiplexed_async_connection_with_config(&config)));
        let mut single = futures_util::future::select_ok(tries).await?.0;
        let info: InfoDict = redis::cmd("INFO").arg("cluster").query_async(&mut single).await?;
        if info.get::<u8>("cluster_enabled") != Some(1) {
            if self.seeds.len() > 1 {
                let why = "seeds are for a cluster, and this server is not in one";
                return Err((redis::ErrorKind::InvalidClientConfig, why).into());
            }
            return Ok(Link::Single(single));
        }
        let seeds = self.seeds.iter().map(|seed| seed.get_connection_info().clone());
        ClusterClient::builder(seeds)
            .retries(3)
            .build()?
            .get_async_connection()
            .await
            .map(Link::Cluster)
    }

    pub(crate) fn disconnect(&self) {
        *self.link.lock() = None;
    }

    pub(crate) async fn send<T: FromRedisValue>(&self, command: Cmd, node: Node<'_>) -> Tried<T> {
        self.try_send(command, node).await?.map_err(fault)
    }

    /// The same, for a caller that looks at the server's error itself.
    pub(crate) async fn try_send<T: FromRedisValue>(
        &self,
        command: Cmd,
        node: Node<'_>,
    ) -> Tried<RedisResult<T>> {
        let link = self.link().await?;
        let reply = match Link::clone(&link) {
            Link::Single(mut single) => single.send_packed_command(&command).await,
            Link::Cluster(mut cluster) => {
                cluster.route_command(command, RoutingInfo::SingleNode(node.routing())).await
            }
        };
        let reply = reply.and_then(Value::extract_error);
        Ok(self.noting_faults(&link, reply).and_then(|value| Ok(T::from_redis_value(value)?)))
    }

    /// Sends commands in one round trip. One that the server refuses has its error for a reply.
    pub(crate) async fn send_all(&self, commands: Pipeline, node: Node<'_>) -> Tried<Vec<Value>> {
        let (link, count) = (self.link().await?, commands.len());
        let replies = match Link::clone(&link) {
            Link::Single(mut single) => single.send_packed_commands(&commands, 0, count).await,
            Link::Cluster(mut cluster) => {
                cluster.route_pipeline(commands, 0, count, node.routing()).await
            }
        };
        self.noting_faults(&link, replies).map_err(fault)
    }

    /// After a failover, the same address may lead to the new primary. A cluster mends itself.
    fn noting_faults<T>(&self, link: &Arc<Link>, reply: RedisResult<T>) -> RedisResult<T> {
        if let (Err(error), Link::Single(_)) = (&reply, &**link)
            && (error.is_io_error()
                || error.is_unrecoverable_error()
                || error.code() == Some("READONLY"))
        {
            self.link.lock().take_if(|current| Arc::ptr_eq(current, link));
        }
        reply
    }
}

pub(crate) fn fault(error: RedisError) -> Fault {
    let refused = |kind| Fault::Refused(Error::new(kind, format!("Redis refused: {error}")));
    match (error.code(), error.retry_method()) {
        (Some("OOM"), _) => refused(ErrorKind::StorageFull),
        (Some("WRONGTYPE"), _) => refused(ErrorKind::Damaged),
        (Some("READONLY" | "BUSY"), _) => Fault::NotReached(error.to_string()),
        (Some("CROSSSLOT"), _) | (Some(_), RetryMethod::NoRetry) => refused(ErrorKind::Unavailable),
        _ if error.kind() == redis::ErrorKind::InvalidClientConfig => {
            refused(ErrorKind::InvalidInput)
        }
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => {
            refused(ErrorKind::Unavailable)
        }
        // The cluster driver reports only the last of its own tries.
        _ => Fault::ReplyLost(error.to_string()),
    }
}
