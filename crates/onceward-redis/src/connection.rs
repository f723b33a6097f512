//! One multiplexed connection to a server or to each node of a cluster, made anew when it breaks.

use std::sync::Arc;
use std::time::Instant;

use onceward_core::{Error, ErrorKind};
use onceward_remote::{Fault, Tried};
use parking_lot::Mutex;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{Cmd, FromRedisValue, Pipeline, RedisError, RedisResult, RetryMethod, Value};

use crate::address::{Address, Link};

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

pub(crate) struct Connector {
    pub(crate) address: Arc<Address>,
    link: Mutex<Option<Arc<Link>>>,
    connecting: tokio::sync::Mutex<()>,
    /// When the server behind the link was last found fit to hold keys.
    pub(crate) checked_at: Mutex<Option<Instant>>,
}

impl Connector {
    pub(crate) fn new(address: Arc<Address>) -> Self {
        Self {
            address,
            link: Mutex::default(),
            connecting: Default::default(),
            checked_at: Mutex::default(),
        }
    }

    pub(crate) async fn link(&self) -> Tried<Arc<Link>> {
        if let Some(link) = self.link.lock().clone() {
            return Ok(link);
        }
        let _turn = self.connecting.lock().await;
        if let Some(link) = self.link.lock().clone() {
            return Ok(link);
        }
        let link = Box::pin(self.address.connect()).await.map_err(|error| match fault(error) {
            Fault::ReplyLost(text) => Fault::NotReached(text),
            other => other,
        })?;
        *self.checked_at.lock() = None;
        Ok(self.link.lock().insert(link.into()).clone())
    }

    pub(crate) fn may_be_cluster(&self) -> bool {
        !matches!(self.link.lock().as_deref(), Some(Link::Single { .. }))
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
            Link::Single { mut connection, .. } => connection.send_packed_command(&command).await,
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
            Link::Single { mut connection, .. } => {
                connection.send_packed_commands(&commands, 0, count).await
            }
            Link::Cluster(mut cluster) => {
                cluster.route_pipeline(commands, 0, count, node.routing()).await
            }
        };
        self.noting_faults(&link, replies).map_err(fault)
    }

    /// Returns whether `link` was still in use. A cluster mends itself, and is kept.
    pub(crate) fn drop_single(&self, link: &Arc<Link>) -> bool {
        matches!(**link, Link::Single { .. })
            && self.link.lock().take_if(|current| Arc::ptr_eq(current, link)).is_some()
    }

    /// After a failover, the same address may lead to the new primary.
    fn noting_faults<T>(&self, link: &Arc<Link>, reply: RedisResult<T>) -> RedisResult<T> {
        if let Err(error) = &reply
            && (error.is_io_error()
                || error.is_unrecoverable_error()
                || error.code() == Some("READONLY"))
        {
            self.drop_single(link);
        }
        reply
    }
}

pub(crate) fn fault(error: RedisError) -> Fault {
    let refused = |kind| Fault::Refused(Error::new(kind, format!("Redis refused: {error}")));
    match (error.code(), error.retry_method()) {
        (Some("OOM"), _) => refused(ErrorKind::StorageFull),
        (Some("WRONGTYPE"), _) => refused(ErrorKind::Damaged),
        (Some("READONLY" | "BUSY" | "NOREPLICAS" | "MISCONF"), _) => {
            Fault::NotReached(error.to_string())
        }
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

pub(crate) fn strange_reply() -> Fault {
    Fault::ReplyLost("its reply is not as expected".into())
}
