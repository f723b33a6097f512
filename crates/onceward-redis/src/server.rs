use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use onceward_core::{
    Cursor, Error, ErrorKind, Page, RecordId, Scan, Seen, Swap, Swapped, TenantName,
};
use onceward_remote::{Condition, Fault, Lane, Prospect, Server, Tallied, Tally, Tried};
use parking_lot::RwLock;
use redis::{InfoDict, Value, cmd};

use crate::batch::Lanes;
use crate::connection::{Connector, Node, Slot};
use crate::keyspace::{Primaries, Step};
use crate::names::Prefix;
use crate::script::{Script, strange_reply};
use crate::value::Arguments;

const CHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Eviction {
    Refused,
    Allowed,
}

pub(crate) struct Redis {
    pub(crate) connector: Connector,
    pub(crate) prefix: Prefix,
    eviction: Eviction,
    pub(crate) lanes: RwLock<Lanes>,
    /// Its write is refused when the server's memory is full.
    admit: Script,
    /// The same script, which lets admitted work finish all the same.
    finish: Script,
    pub(crate) held: Script,
}

impl Redis {
    pub(crate) fn new(connector: Connector, prefix: Prefix, eviction: Eviction) -> Self {
        let (admit, finish) = (Script::swap(""), Script::swap("#!lua flags=allow-oom"));
        let held = Script::new(include_str!("held.lua").into());
        Self { connector, prefix, eviction, lanes: RwLock::default(), admit, finish, held }
    }

    /// A restart or a failover may lead to a server that evicts. One claim now and then finds out.
    async fn recheck(&self) -> Tried<()> {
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

    async fn check_node(&self, node: Slot) -> Tried<Condition> {
        let unfit = |why: String| {
            Err(Error::new(ErrorKind::Unsupported, format!("the Redis server {why}")).into())
        };
        let info: InfoDict = self.connector.send(cmd("INFO"), Node::OfSlot(node)).await?;
        let field = |name| info.get::<String>(name).unwrap_or_default();
        let (version, policy) = (field("redis_version"), field("maxmemory_policy"));
        if version.split('.').next().and_then(|major| major.parse().ok()) < Some(7u32) {
            return unfit(format!("is version {version:?}; 7 or later is needed"));
        }
        if self.eviction == Eviction::Refused && policy != "noeviction" {
            return unfit(format!(
                "may evict keys, whose work would run twice: its maxmemory-policy is {policy:?}; \
                 set it to noeviction, or call allow_eviction()"
            ));
        }
        if field("role") == "slave" {
            self.connector.disconnect();
            return Err(Fault::NotReached("it is a replica".into()));
        }
        // If the node will not learn it, each write goes alone.
        let mut teach = cmd("EVAL");
        teach.arg(&self.held.source).arg(0);
        let _ = self.connector.try_send::<Value>(teach, Node::OfSlot(node)).await?;
        // Hosted services often forbid CONFIG, and then nothing is known.
        let mut config = cmd("CONFIG");
        config.arg("GET").arg("appendfsync").arg("no-appendfsync-on-rewrite");
        let config =
            self.connector.try_send::<HashMap<String, String>>(config, Node::OfSlot(node)).await?;
        let config = config.unwrap_or_default();
        let is = |name: &str, wanted: &str| config.get(name).is_some_and(|value| value == wanted);
        let synced = field("aof_enabled") == "1"
            && is("appendfsync", "always")
            && is("no-appendfsync-on-rewrite", "no");
        let bytes = |name| info.get::<u64>(name).unwrap_or_default();
        let counted_bytes = bytes("used_memory").saturating_sub(bytes("mem_not_counted_for_evict"));
        let refusal = if policy == "noeviction" && (1..counted_bytes).contains(&bytes("maxmemory"))
        {
            Some(Error::new(ErrorKind::StorageFull, "Redis is at its maxmemory"))
        } else {
            (field("aof_last_write_status") == "err")
                .then(|| Error::new(ErrorKind::Unavailable, "Redis cannot write its log"))
        };
        Ok(Condition { synced, refusal })
    }
}

impl Server for Redis {
    const NAME: &'static str = "Redis";
    /// The server gives one sync to all that has reached it, so to hold a batch back only delays it.
    const BATCHES_IN_FLIGHT: usize = 1024;
    const RESENDS_UNASKED: bool = true;

    async fn load(&self, id: &RecordId) -> Tried<Seen> {
        match self
            .finish
            .run(&self.connector, (id, &self.prefix.name(id)), Arguments::read())
            .await?
        {
            Swapped::Refused(seen) => Ok(seen),
            Swapped::Applied(_) => Err(strange_reply()),
        }
    }

    async fn swap(&self, swap: &Swap, _: Prospect) -> Tried<Swapped> {
        if swap.admits() {
            self.recheck().await?;
        }
        let (script, id) =
            (if swap.admits() { &self.admit } else { &self.finish }, swap.write.id());
        script.run(&self.connector, (id, &self.prefix.name(id)), Arguments::of(swap)).await
    }

    fn lane(&self, swap: &Swap) -> Option<Lane> {
        self.lane_of(swap)
    }

    async fn swap_many(&self, swaps: &[&Swap]) -> Tried<Vec<Option<Swapped>>> {
        if swaps.iter().any(|swap| swap.admits()) {
            self.recheck().await?;
        }
        self.swap_together(swaps).await
    }

    async fn scan(&self, scan: &Scan) -> Tried<Page> {
        let Step { heads, now, mut position } =
            self.step(scan.tenant.as_ref(), scan.after.as_ref()).await?;
        let (mut wanted, mut bytes) = (Vec::new(), 0);
        for (id, head) in
            heads.into_iter().filter(|(_, head)| head.is_unfinished() || !scan.unfinished_only)
        {
            if bytes < Scan::PAGE_BYTES {
                bytes += head.bytes();
                wanted.push(id);
            } else {
                position.left_over.push(id);
            }
        }
        let records = try_join_all(wanted.iter().map(|id| self.load(id))).await?;
        let records = (records.into_iter().filter_map(|seen| seen.record))
            .filter(|record| scan.selects(record, now))
            .map(Arc::unwrap_or_clone)
            .collect();
        Ok(Page { records, now, next: position.into_cursor() })
    }

    async fn tally(&self, tenant: Option<&TenantName>, after: Option<&Cursor>) -> Tried<Tally> {
        let Step { heads, now, position } = self.step(tenant, after).await?;
        let records = (heads.into_iter()).map(|(id, head)| Tallied {
            id,
            bytes: head.bytes(),
            held_since: head.held_since(now),
        });
        Ok(Tally { records: records.collect(), now, next: position.into_cursor() })
    }

    /// The server frees expired keys by itself.
    async fn sweep_batch(&self) -> Tried<u64> {
        Ok(0)
    }

    async fn check(&self) -> Tried<Condition> {
        let Primaries { nodes, lanes, .. } = self.primaries().await?;
        *self.lanes.write() = lanes;
        let nodes = try_join_all(nodes.into_iter().map(|node| self.check_node(node))).await?;
        let synced = nodes.iter().all(|node| node.synced);
        Ok(Condition { synced, refusal: nodes.into_iter().find_map(|node| node.refusal) })
    }

    fn distrust_connection(&self) {
        self.connector.disconnect();
    }

    fn disconnect(&self) {
        self.connector.disconnect();
    }
}
