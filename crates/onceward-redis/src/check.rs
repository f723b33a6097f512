//! Whether a server is fit to hold keys, and whether it would take one now.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::{Duration, Instant};

use onceward_core::{Error, ErrorKind};
use onceward_remote::{Condition, Fault, Server, Tried};
use redis::{Cmd, FromRedisValue, InfoDict, Value, cmd};

use crate::connection::{Node, Slot, fault};
use crate::server::Redis;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What becomes of a server that may evict keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Eviction {
    Refused,
    /// It is used, and its health says so.
    Reported,
    Allowed,
}

fn unfit(why: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the Redis server {why}"))
}

fn unavailable(why: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("Redis takes no writes: {why}"))
}

impl Redis {
    /// A restart or a failover may lead to a server that evicts. One claim now and then finds out.
    pub(crate) async fn recheck(&self) -> Tried<()> {
        self.connector.link().await?;
        {
            let mut checked_at = self.connector.checked_at.lock();
            if checked_at.is_some_and(|at| at.elapsed() < CHECK_INTERVAL) {
                return Ok(());
            }
            *checked_at = Some(Instant::now());
        }
        match Box::pin(self.check()).await {
            Err(Fault::Refused(unfit)) => {
                *self.connector.checked_at.lock() = None;
                Err(unfit.into())
            }
            // A node that is down need not concern this key.
            _ => Ok(()),
        }
    }

    pub(crate) async fn check_node(&self, node: Slot) -> Tried<Condition> {
        let node = Node::OfSlot(node);
        let info: InfoDict = self.connector.send(cmd("INFO"), node).await?;
        let field = |name| info.get::<String>(name).unwrap_or_default();
        let version = field("redis_version");
        if version.split('.').next().and_then(|major| major.parse().ok()) < Some(7u32) {
            return Err(unfit(format!("is version {version:?}; 7 or later is needed")).into());
        }
        let may_evict = self.check_eviction(&field("maxmemory_policy"))?;
        if field("role") == "slave" {
            self.connector.disconnect();
            return Err(Fault::NotReached("it is a replica".into()));
        }
        let read_only = self.check_rights(node).await?;
        // The server refuses a script that may write whenever it would refuse a write. This also
        // teaches it the script; until it has learnt it, each write goes alone.
        let teach = cmd("EVAL").arg(&self.held.source).arg(0).clone();
        let refuses_writes = self.connector.try_send::<Value>(teach, node).await?.err();
        let refusal = (may_evict.or(read_only).or_else(|| self.shortage(&info)))
            .or(refuses_writes.map(unavailable));
        Ok(Condition { synced: field("aof_enabled") == "1" && self.syncs(node).await?, refusal })
    }

    /// Fails, or returns what health should say.
    fn check_eviction(&self, policy: &str) -> Tried<Option<Error>> {
        let why = format!(
            "may evict keys, whose work would run twice: its maxmemory-policy is {policy:?}; \
             set it to noeviction"
        );
        match self.eviction {
            Eviction::Refused if policy != "noeviction" => {
                Err(unfit(format!("{why}, or call allow_eviction()")).into())
            }
            Eviction::Reported if policy != "noeviction" => Ok(Some(unfit(why))),
            _ => Ok(None),
        }
    }

    /// Fails if a claim could be made but not finished. A user who may only read is let in, and
    /// health says so.
    async fn check_rights(&self, node: Node<'_>) -> Tried<Option<Error>> {
        let mut ask = cmd("EVAL");
        ask.arg(include_str!("rights.lua")).arg(0).arg(self.prefix.example());
        ask.arg(self.connector.replicas.is_some());
        let denied: Vec<String> = self.require(ask, node, "run scripts").await?;
        let denies =
            || unfit(format!("denies this user {} on the store's keys", denied.join(", ")));
        if denied.iter().any(|command| command == "SET") {
            return Ok(Some(denies()));
        } else if !denied.is_empty() {
            return Err(denies().into());
        }
        if let Some(replicas) = self.connector.replicas {
            let wait_for_none = replicas.command(0, Duration::ZERO);
            self.require::<Value>(wait_for_none, node, "wait for replicas in this way").await?;
        }
        Ok(None)
    }

    /// Sends a command that the store cannot do without.
    async fn require<T: FromRedisValue>(&self, command: Cmd, node: Node<'_>, to: &str) -> Tried<T> {
        self.connector.try_send(command, node).await?.map_err(|error| match error.code() {
            Some("NOPERM" | "ERR") => unfit(format!("does not let this user {to}: {error}")).into(),
            _ => fault(error),
        })
    }

    fn shortage(&self, info: &InfoDict) -> Option<Error> {
        let number = |name| info.get::<u64>(name).unwrap_or_default();
        let is = |name, value| info.get::<String>(name).is_some_and(|it| it == value);
        let counted_bytes =
            number("used_memory").saturating_sub(number("mem_not_counted_for_evict"));
        let (replicas, wanted) =
            (number("connected_slaves"), self.connector.replicas.map_or(0, |it| it.count().into()));
        if is("maxmemory_policy", "noeviction") && (1..counted_bytes).contains(&number("maxmemory"))
        {
            Some(Error::new(ErrorKind::StorageFull, "Redis is at its maxmemory"))
        } else if is("aof_last_write_status", "err") {
            Some(unavailable("it cannot write its log"))
        } else {
            (replicas < wanted)
                .then(|| unavailable(format!("it has {replicas} of {wanted} replicas")))
        }
    }

    /// Hosted services often forbid `CONFIG`, and then nothing is known.
    async fn syncs(&self, node: Node<'_>) -> Tried<bool> {
        let mut ask = cmd("CONFIG");
        ask.arg("GET").arg("appendfsync").arg("no-appendfsync-on-rewrite");
        let config: HashMap<String, String> =
            self.connector.try_send(ask, node).await?.unwrap_or_default();
        let is = |name: &str, wanted: &str| config.get(name).is_some_and(|value| value == wanted);
        Ok(is("appendfsync", "always") && is("no-appendfsync-on-rewrite", "no"))
    }
}
