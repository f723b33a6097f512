//! Whether a server is fit to hold keys, and whether it would take one now.

use std::fmt::Display;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use onceward_core::{Error, ErrorKind};
use onceward_remote::{Condition, Fault, Tried};
use redis::{Cmd, FromRedisValue, InfoDict, Value, cmd};

use crate::client::Redis;
use crate::connection::{Node, Slot, fault};
use crate::keyspace::Primaries;
use crate::log::Log;
use crate::tolerance::Treatment;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What a check found on one primary.
#[derive(Default)]
struct Findings {
    synced: bool,
    has_spares: bool,
    /// Why it must get no new keys.
    unfit: Option<Error>,
    /// What else health should say.
    troubles: Vec<Error>,
}

impl Findings {
    fn add_risk(&mut self, treatment: Treatment, why: impl Display, opt_out: &str) {
        match treatment {
            Treatment::Refused => {
                self.unfit.get_or_insert(unfit(format!("{why}, or call {opt_out}()")));
            }
            Treatment::Reported => self.troubles.push(unfit(why)),
            Treatment::Allowed => {}
        }
    }
}

fn unfit(why: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the Redis server {why}"))
}

fn unavailable(why: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("Redis takes no writes: {why}"))
}

impl Redis {
    /// A restart, a failover or `CONFIG SET` may make a server unfit. One claim now and then finds
    /// out, and the others go by what the last one found.
    pub(crate) async fn recheck(&self) -> Tried<()> {
        self.connector.link().await?;
        let is_due = {
            let mut checked_at = self.connector.checked_at.lock();
            let is_due = checked_at.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL);
            if is_due {
                *checked_at = Some(Instant::now());
            }
            is_due
        };
        // Any other fault is of a node that is down, which need not concern this key.
        if is_due && let Err(Fault::Refused(unfit)) = Box::pin(self.check_all()).await {
            self.set_unfit(Some(unfit));
        }
        self.refuse_if_unfit()
    }

    pub(crate) fn refuse_if_unfit(&self) -> Tried<()> {
        self.unfit.lock().clone().map_or(Ok(()), |unfit| Err(unfit.into()))
    }

    fn set_unfit(&self, unfit: Option<Error>) {
        if unfit.is_some() {
            // The next claim looks whether it has been mended.
            *self.connector.checked_at.lock() = None;
        }
        *self.unfit.lock() = unfit;
    }

    pub(crate) async fn check_all(&self) -> Tried<Condition> {
        let Primaries { nodes, lanes, .. } = self.primaries().await?;
        *self.lanes.write() = lanes;
        let nodes = try_join_all(nodes.into_iter().map(|node| self.check_node(node))).await?;
        self.waiter.set_has_spares(nodes.iter().any(|node| node.has_spares));
        let unfit = nodes.iter().find_map(|node| node.unfit.clone());
        self.set_unfit(unfit.clone());
        let synced = nodes.iter().all(|node| node.synced);
        let refusal = unfit.or_else(|| nodes.into_iter().flat_map(|node| node.troubles).next());
        Ok(Condition { synced, refusal })
    }

    async fn check_node(&self, node: Slot) -> Tried<Findings> {
        let node = Node::OfSlot(node);
        let info: InfoDict = self.connector.send(cmd("INFO"), node).await?;
        let field = |name| info.get::<String>(name).unwrap_or_default();
        let version = field("redis_version");
        if version.split('.').next().and_then(|major| major.parse().ok()) < Some(7u32) {
            return Err(unfit(format!("is version {version:?}; 7 or later is needed")).into());
        }
        if field("role") == "slave" {
            self.connector.disconnect();
            return Err(Fault::NotReached("it is a replica".into()));
        }
        let mut found = Findings::default();
        let policy = field("maxmemory_policy");
        if policy != "noeviction" {
            let why = format!(
                "may evict keys, whose work would run twice: its maxmemory-policy is {policy:?}; \
                 set it to noeviction"
            );
            found.add_risk(self.tolerance.eviction, why, "allow_eviction");
        }
        let log = Log::of(&info, self.connector.try_send(Log::request(), node).await?.ok());
        found.synced = log == Log::Synced;
        if let Some(flaw) = log.flaw() {
            let why = format!("answers before it syncs, so a crash would lose keys: {flaw}");
            found.add_risk(self.tolerance.unsynced, why, "allow_unsynced");
        }
        // At once, because another node that is down may keep the whole check from ending.
        if found.unfit.is_some() {
            self.set_unfit(found.unfit.clone());
        }
        let replicas = self.waiter.check(&info, node, |log| self.may_wait_for(log)).await?;
        found.has_spares = replicas.has_spares;
        found.unfit = found.unfit.or(replicas.flaw.map(unfit));
        found.troubles.extend(self.check_rights(node, found.has_spares).await?);
        found.troubles.extend(shortage(&info).or(replicas.shortfall.map(unavailable)));
        // The server refuses a script that may write whenever it would refuse a write. This also
        // teaches it the script; until it has learnt it, each write goes alone.
        let teach = cmd("EVAL").arg(&self.held.source).arg(0).clone();
        let refuses_writes = self.connector.try_send::<Value>(teach, node).await?.err();
        found.troubles.extend(refuses_writes.map(unavailable));
        Ok(found)
    }

    /// Whether writes may wait for a replica with this log.
    fn may_wait_for(&self, log: Log) -> bool {
        match log {
            Log::Synced | Log::NotWhileRewriting | Log::Unknown => true,
            Log::EverySecond => self.tolerance.unsynced == Treatment::Allowed,
            Log::Never | Log::Off => false,
        }
    }

    /// Fails if a claim could be made but not finished. A user who may only read is let in, and
    /// health says so.
    async fn check_rights(&self, node: Node<'_>, has_spares: bool) -> Tried<Option<Error>> {
        let waits = has_spares || self.waiter.prober.policy.least.is_some();
        let mut ask = cmd("EVAL");
        ask.arg(include_str!("rights.lua")).arg(0).arg(self.prefix.example());
        ask.arg(waits);
        let denied: Vec<String> = self.require(ask, node, "run scripts").await?;
        let denies =
            || unfit(format!("denies this user {} on the store's keys", denied.join(", ")));
        if denied.iter().any(|command| command == "SET") {
            return Ok(Some(denies()));
        } else if !denied.is_empty() {
            return Err(denies().into());
        }
        for wait in self.waiter.prober.idle_waits().into_iter().filter(|_| waits) {
            self.require::<Value>(wait, node, "wait for replicas in this way").await?;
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
}

fn shortage(info: &InfoDict) -> Option<Error> {
    let number = |name| info.get::<u64>(name).unwrap_or_default();
    let is = |name, value| info.get::<String>(name).is_some_and(|it| it == value);
    let counted_bytes = number("used_memory").saturating_sub(number("mem_not_counted_for_evict"));
    if is("maxmemory_policy", "noeviction") && (1..counted_bytes).contains(&number("maxmemory")) {
        return Some(Error::new(ErrorKind::StorageFull, "Redis is at its maxmemory"));
    }
    is("aof_last_write_status", "err").then(|| unavailable("it cannot write its log"))
}
