//! The calls of [`Server`], on Redis.

use std::sync::Arc;

use futures_util::future::join_all;
use onceward_core::{Cursor, Error, Page, RecordId, Scan, Seen, Swap, Swapped, TenantName};
use onceward_remote::{Condition, Fault, Lane, Prospect, Server, Tallied, Tally, Tried};

use crate::client::Redis;
use crate::keyspace::HeadPage;
use crate::replicas::Answer;

impl Redis {
    /// Replays go on from a server that must get no new keys.
    async fn replay_only(&self, swap: &Swap, unfit: Error) -> Tried<Swapped> {
        let seen = self.load(swap.write.id()).await?;
        let is_new_work = swap.expect.is_met(seen.record.as_deref(), seen.now);
        if is_new_work { Err(unfit.into()) } else { Ok(Swapped::Refused(seen)) }
    }
}

impl Server for Redis {
    const NAME: &'static str = "Redis";

    fn resends_unasked(&self) -> bool {
        self.connector.may_be_cluster()
    }

    /// The server gives one sync to all that has reached it, so to hold a batch back only delays it.
    fn batches_in_flight(&self) -> usize {
        1024
    }

    async fn prepare(&self) -> Tried<()> {
        self.check().await?;
        self.refuse_if_unfit()
    }

    async fn load(&self, id: &RecordId) -> Tried<Seen> {
        self.read(id, Answer::OnceReplicated).await
    }

    async fn swap(&self, swap: &Swap, _: Prospect) -> Tried<Swapped> {
        if swap.admits() {
            match self.recheck().await {
                Err(Fault::Refused(unfit)) => return Box::pin(self.replay_only(swap, unfit)).await,
                checked => checked?,
            }
            if let Some(deadline) = self.waiter.deadline(Answer::OnceReplicated) {
                let id = swap.write.id();
                let (slot, name) = (self.prefix.slot(id), self.prefix.name(id));
                Box::pin(self.waiter.outwait_stall((slot, &name), deadline)).await?;
            }
        }
        self.swap_alone(swap, Answer::OnceReplicated).await
    }

    fn lane(&self, swap: &Swap) -> Option<Lane> {
        self.lane_of(swap)
    }

    async fn swap_many(&self, swaps: &[&Swap]) -> Tried<Vec<Option<Swapped>>> {
        if let Some(claim) = swaps.iter().find(|swap| swap.admits()) {
            self.recheck().await?;
            let waits = self.waiter.deadline(Answer::OnceReplicated).is_some();
            if waits && self.waiter.is_stalled(self.prefix.slot(claim.write.id())) {
                // Each goes on alone, so that results are stored while claims are held back.
                return Err(Fault::NotReached("its replicas are behind".into()));
            }
        }
        self.swap_together(swaps, Answer::OnceReplicated).await
    }

    async fn renew(&self, renewals: &[Swap]) -> Tried<()> {
        self.renew_together(renewals).await?;
        self.waiter.follow_sentinels().await
    }

    async fn scan(&self, scan: &Scan) -> Tried<Page> {
        let HeadPage { heads, now, mut position } =
            self.scan_heads(scan.tenant.as_ref(), scan.after.as_ref()).await?;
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
        let (mut records, mut unreadable) = (Vec::new(), Vec::new());
        for read in join_all(wanted.iter().map(|id| self.read(id, Answer::AtOnce))).await {
            match read {
                Ok(seen) => records.extend(seen.record.map(Arc::unwrap_or_clone)),
                Err(fault) => unreadable.push(fault.into_unreadable()?),
            }
        }
        records.retain(|record| scan.selects(record, now));
        Ok(Page { records, now, next: position.into_cursor(), unreadable })
    }

    async fn tally(&self, tenant: Option<&TenantName>, after: Option<&Cursor>) -> Tried<Tally> {
        let HeadPage { heads, now, position } = self.scan_heads(tenant, after).await?;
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
        self.check_all().await
    }

    fn distrust_connection(&self) {
        self.connector.disconnect();
    }

    fn disconnect(&self) {
        self.connector.disconnect();
        self.waiter.prober.disconnect();
    }
}
