use std::sync::Arc;

use futures_util::future::try_join_all;
use onceward_core::{Cursor, Page, RecordId, Scan, Seen, Swap, Swapped, TenantName};
use onceward_remote::{Condition, Lane, Prospect, Server, Tallied, Tally, Tried};
use parking_lot::RwLock;

use crate::batch::Lanes;
use crate::check::Eviction;
use crate::connection::Connector;
use crate::keyspace::{Primaries, Step};
use crate::names::Prefix;
use crate::script::{Script, strange_reply};
use crate::value::Arguments;

pub(crate) struct Redis {
    pub(crate) connector: Connector,
    pub(crate) prefix: Prefix,
    pub(crate) eviction: Eviction,
    pub(crate) lanes: RwLock<Lanes>,
    /// Its write is refused when the server's memory is full. Until it writes, nothing is refused.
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

    pub(crate) async fn swap_alone(&self, swap: &Swap) -> Tried<Swapped> {
        let (script, id) =
            (if swap.admits() { &self.admit } else { &self.finish }, swap.write.id());
        script.run(&self.connector, (id, &self.prefix.name(id)), Arguments::of(swap)).await
    }
}

impl Server for Redis {
    const NAME: &'static str = "Redis";

    fn resends_unasked(&self) -> bool {
        self.connector.may_be_cluster()
    }

    /// The server gives one sync to all that has reached it, so to hold a batch back only delays it.
    /// But a wait for replicas holds up the whole connection, so few should do for many writes.
    fn batches_in_flight(&self) -> usize {
        if self.connector.replicas.is_some() { 2 } else { 1024 }
    }

    async fn load(&self, id: &RecordId) -> Tried<Seen> {
        match self
            .admit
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
        self.swap_alone(swap).await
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

    async fn renew(&self, renewals: &[Swap]) -> Tried<()> {
        self.renew_together(renewals).await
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
            is_unfinished: head.is_unfinished(),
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
