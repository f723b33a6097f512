//! Finding out how far a primary's replicas are.
//!
//! `WAIT` holds up its whole connection, so probes have one of their own. Its count does not say
//! which replicas have answered, so it only serves to wait, and their offsets decide.

use std::sync::Arc;
use std::time::{Duration, Instant};

use onceward_core::{Error, ErrorKind};
use onceward_remote::{Fault, Timeout, Tried};
use redis::{Cmd, FromRedisValue, Pipeline, Value, cmd};

use super::policy::{Failover, Policy, Replicas};
use super::roster::{Census, Roster, Slots};
use super::sentinels::Sentinels;
use super::stream::{Offset, Stream, StreamId};
use crate::address::{Address, Endpoint, Link};
use crate::connection::{Connector, Node, fault, strange_reply};

/// How long a census holds while the same replicas are connected and keep up.
pub(crate) const CENSUS_LIFE: Duration = Duration::from_secs(1);
/// After this a probe looks whether the replica that it waits for has been marked down.
const WAIT_MAX: Duration = Duration::from_millis(250);

pub(crate) struct Prober {
    pub(crate) policy: Policy,
    address: Arc<Address>,
    pub(crate) connector: Connector,
    sentinels: Option<Sentinels>,
    /// Half a try.
    pub(crate) patience: Duration,
}

/// What one probe of a primary leaves for the next.
#[derive(Default)]
pub(crate) struct Memory {
    census: Census,
    taken_at: Option<Instant>,
    /// The replicas that were connected when the census was taken.
    connected: Vec<Endpoint>,
    /// How many to wait for.
    awaited: usize,
    /// What the primary serves, if that is known.
    pub(crate) slots: Option<Slots>,
    pub(crate) fell_short: bool,
}

/// The offset that all awaited replicas have reached, or why none can be named.
pub(crate) type Level = Result<Offset, String>;

pub(crate) fn replaced() -> Fault {
    Fault::ReplyLost("its primary has changed".into())
}

impl Prober {
    pub(crate) fn new(address: Arc<Address>, policy: Policy, timeout: Timeout) -> Self {
        Self {
            policy,
            connector: Connector::new(address.clone()),
            sentinels: Sentinels::at(&address),
            address,
            patience: timeout.for_one_try() / 2,
        }
    }

    /// Probes the primary of this stream, which holds the key of this name.
    pub(crate) async fn probe(
        &self,
        id: &StreamId,
        name: &str,
        memory: &mut Memory,
    ) -> Tried<Level> {
        let least = self.policy.least.map_or(0, Replicas::count);
        let mut commands = Pipeline::new();
        // First, so that the probe follows a key whose slot is moving.
        commands.cmd("EVAL").arg(include_str!("nudge.lua")).arg(1).arg(name);
        commands.add_command(wait(memory.awaited.max(least), self.patience.min(WAIT_MAX)));
        let must_sync = matches!(self.policy.least, Some(Replicas::Synced(_)));
        if must_sync {
            commands.add_command(wait_for_logs(least, self.patience));
        }
        let (replies, stream) = send_to(&self.connector, id, commands, Node::OfKey(name)).await?;
        self.refresh_census(&stream, name, memory).await?;

        let awaited = match memory.census.awaited(&stream) {
            Ok(awaited) => awaited,
            Err(why) => {
                memory.awaited = 0;
                return Ok(Err(why));
            }
        };
        memory.awaited = awaited.len();
        let mut offsets: Vec<_> = stream.followers.iter().map(|follower| follower.has).collect();
        offsets.sort_unstable_by(|a, b| b.cmp(a));
        let Some(furthest) = offsets.get(..least) else {
            return Ok(Err(format!("it has {} of {least} replicas", offsets.len())));
        };
        if must_sync && count_of_synced(&replies) < least {
            return Ok(Err(format!(
                "fewer than {least} replicas have synced the write; they need appendonly yes and \
                 appendfsync always"
            )));
        }
        Ok(Ok(awaited.iter().chain(furthest).copied().min().unwrap_or(Offset(u64::MAX))))
    }

    async fn refresh_census(&self, stream: &Stream, name: &str, memory: &mut Memory) -> Tried<()> {
        let connected: Vec<_> = stream.followers.iter().map(|it| it.endpoint.clone()).collect();
        let is_unchanged = connected == memory.connected;
        let life = if memory.fell_short { WAIT_MAX } else { CENSUS_LIFE };
        if is_unchanged && memory.taken_at.is_some_and(|at| at.elapsed() < life) {
            return Ok(());
        }
        let census = self.census(&self.connector, &stream.id, Node::OfKey(name)).await?;
        memory.slots = match &census {
            Census::Taken(roster) => Some(roster.slots.clone()),
            _ => (!self.connector.may_be_cluster()).then(Slots::all),
        };
        // A promotion would have taken a replica away, so the last roster outlives the Sentinels.
        let still_holds = is_unchanged && matches!(memory.census, Census::Taken(_));
        if !(still_holds && matches!(census, Census::Unanswered(_))) {
            memory.census = census;
        }
        (memory.connected, memory.taken_at) = (connected, Some(Instant::now()));
        Ok(())
    }

    /// Asks who the replicas are of the primary that `connector` reaches.
    pub(crate) async fn census(
        &self,
        connector: &Connector,
        id: &StreamId,
        node: Node<'_>,
    ) -> Tried<Census> {
        let link = connector.link().await?;
        if self.policy.failover == Failover::MayLose || !matches!(*link, Link::Cluster(_)) {
            return self.ask_sentinels(&link, self.patience).await;
        }
        let mut commands = Pipeline::new();
        if let Node::OfKey(name) = node {
            // Follows a key whose slot is moving.
            commands.pexpire_time(name);
        }
        commands.cmd("CLUSTER").arg("NODES");
        let (mut replies, _) = send_to(connector, id, commands, node).await?;
        let listing =
            replies.pop().ok_or_else(strange_reply)?.extract_error().map_err(|error| {
                if error.code() != Some("NOPERM") {
                    return fault(error);
                }
                let message =
                    "the Redis cluster hides its replicas from this user: grant cluster|nodes";
                Error::new(ErrorKind::Unsupported, message).into()
            })?;
        let roster = String::from_redis_value(listing).ok().and_then(|it| Roster::of_cluster(&it));
        roster.map(Census::Taken).ok_or_else(strange_reply)
    }

    /// Fails if `link` leads to a primary that they have replaced.
    pub(crate) async fn ask_sentinels(&self, link: &Link, patience: Duration) -> Tried<Census> {
        match (&self.sentinels, link, self.policy.failover) {
            (Some(sentinels), Link::Single { named: Some(ours), .. }, Failover::KeepsAll) => {
                sentinels.census(&self.address, ours, patience).await
            }
            _ => Ok(Census::NotNeeded),
        }
    }

    pub(crate) fn would_take_census(&self, connector: &Connector) -> bool {
        self.policy.failover == Failover::KeepsAll
            && (self.has_sentinels() || connector.may_be_cluster())
    }

    pub(crate) fn has_sentinels(&self) -> bool {
        self.sentinels.is_some()
    }

    /// The commands that a probe waits with, in a form that waits for nothing.
    pub(crate) fn idle_waits(&self) -> Vec<Cmd> {
        let must_sync = matches!(self.policy.least, Some(Replicas::Synced(_)));
        let logs = must_sync.then(|| wait_for_logs(0, Duration::ZERO));
        [wait(0, Duration::ZERO)].into_iter().chain(logs).collect()
    }

    pub(crate) fn disconnect(&self) {
        self.connector.disconnect();
        self.sentinels.iter().for_each(Sentinels::disconnect);
    }
}

/// Sends commands, and fails unless it was the primary of this stream that answered.
async fn send_to(
    connector: &Connector,
    id: &StreamId,
    mut commands: Pipeline,
    node: Node<'_>,
) -> Tried<(Vec<Value>, Stream)> {
    commands.add_command(Stream::request());
    let mut replies = connector.send_all(commands, node).await?;
    let stream = Stream::of_reply(replies.pop()).filter(|stream| stream.id == *id);
    Ok((replies, stream.ok_or_else(replaced)?))
}

/// With 0 the server would wait for ever.
fn milliseconds(timeout: Duration) -> u64 {
    timeout.as_millis().max(1) as u64
}

fn wait(count: usize, timeout: Duration) -> Cmd {
    cmd("WAIT").arg(count).arg(milliseconds(timeout)).clone()
}

fn wait_for_logs(count: usize, timeout: Duration) -> Cmd {
    cmd("WAITAOF").arg(0).arg(count).arg(milliseconds(timeout)).clone()
}

/// `WAITAOF` says nothing of others' writes unless the nudge was written after them.
fn count_of_synced(replies: &[Value]) -> usize {
    match replies {
        [Value::Int(1), _, counts] => {
            <(usize, usize)>::from_redis_value_ref(counts).map_or(0, |(_, replicas)| replicas)
        }
        _ => 0,
    }
}
