//! Fresh claims and owners' writes for one node, in one pipeline.
//!
//! A fresh claim is a plain `SET NX GET`, which costs the server a fraction of what a script does.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use onceward_core::{Expect, RecordId, Seen, Swap, Swapped, Timestamp, Write};
use onceward_remote::{Fault, Lane, Tried};
use redis::{Cmd, FromRedisValue, Pipeline, Value};

use crate::address::Link;
use crate::client::{Lanes, Redis};
use crate::connection::{Node, Slot, strange_reply};
use crate::replicas::{Answer, Waiter};
use crate::value::{self, Head};

fn is_fresh_claim(swap: &Swap) -> bool {
    matches!((swap.expect, &swap.write), (Expect::Vacant, Write::Put(record)) if record.is_open())
}

impl Redis {
    pub(crate) fn lane_of(&self, swap: &Swap) -> Option<Lane> {
        if !is_fresh_claim(swap)
            && !matches!((swap.expect, &swap.write), (Expect::Held(_), Write::Put(_)))
        {
            return None;
        }
        let lanes = &self.lanes.read().0;
        let slot = if lanes.len() > 1 { self.prefix.slot(swap.write.id()) } else { Slot(0) };
        lanes.range(..=slot).next_back().map(|(_, &lane)| lane)
    }

    pub(crate) async fn swap_together(
        &self,
        swaps: &[&Swap],
        answer: Answer,
    ) -> Tried<Vec<Option<Swapped>>> {
        let Some(first) = swaps.first().map(|swap| swap.write.id()) else { return Ok(Vec::new()) };
        let is_cluster = matches!(*self.connector.link().await?, Link::Cluster(_));
        let (claims, held): (Vec<&Swap>, Vec<&Swap>) =
            swaps.iter().partition(|swap| is_fresh_claim(swap));
        // A cluster keeps a script to one slot.
        let runs = held.chunks(if is_cluster { 1 } else { usize::MAX });

        let mut pipeline = Pipeline::with_capacity(2 * swaps.len() + 2);
        // First, because a cluster's driver answers one key's ASK with ASKING and the whole pipeline.
        // That would let the first key be written on a node that it has not moved to.
        pipeline.cmd("TIME");
        for claim in &claims {
            let (name, (value, expiry)) =
                (self.prefix.name(claim.write.id()), value::of(&claim.write));
            let mut set = Cmd::with_capacity(7, name.len() + value.len() + 32);
            set.arg("SET").arg(&name).arg(value).arg("NX").arg("GET").arg(expiry.option());
            let mut expiry = Cmd::with_capacity(2, name.len() + 16);
            expiry.arg("PEXPIRETIME").arg(name);
            pipeline.add_command(expiry).add_command(set);
        }
        for run in runs.clone() {
            pipeline.add_command(self.held_command(run));
        }
        let deadline = self.waiter.deadline(answer);
        if deadline.is_some() {
            Waiter::mark(&mut pipeline);
        }
        let slot = if is_cluster { self.prefix.slot(first) } else { Slot(0) };
        let mut replies = match self.connector.send_all(pipeline, Node::OfSlot(slot)).await {
            Ok(replies) => replies,
            Err(fault) if !is_cluster => return Err(fault),
            Err(fault) => {
                // Slots may have moved. The next check learns where to.
                *self.lanes.write() = Lanes::default();
                // The driver reports only its last try, and each may have written some.
                return Err(Fault::ReplyLost(fault.into_text()));
            }
        };
        if let Some(deadline) = deadline {
            Box::pin(self.waiter.wait(replies.pop(), &self.prefix.name(first), deadline)).await?;
        }

        let (now, replies) = replies.split_first().ok_or_else(strange_reply)?;
        let now = time(now)?;
        let (of_claims, of_runs) =
            replies.split_at_checked(2 * claims.len()).ok_or_else(strange_reply)?;
        let mut of_claims = of_claims.chunks(2);
        let mut written = runs.zip(of_runs).flat_map(|(run, reply)| {
            let digits = self.digits(reply);
            (0..run.len()).map(|index| digits.get(index) == Some(&b'1'))
        });
        let settle = |swap: &&Swap| match is_fresh_claim(swap) {
            true => claimed(swap.write.id(), of_claims.next()?, now),
            false => written.next()?.then_some(Swapped::Applied(now)),
        };
        Ok(swaps.iter().map(settle).collect())
    }

    pub(crate) async fn renew_together(&self, renewals: &[Swap]) -> Tried<()> {
        let mut by_lane = BTreeMap::<_, Vec<_>>::new();
        for renewal in renewals {
            by_lane.entry(self.lane_of(renewal)).or_default().push(renewal);
        }
        let renew = async |(lane, mut renewals): (Option<Lane>, Vec<&Swap>)| {
            if lane.is_some() {
                let mut settled = self.swap_together(&renewals, Answer::AtOnce).await?.into_iter();
                renewals.retain(|_| settled.next().flatten().is_none());
            }
            let alone =
                join_all(renewals.iter().map(|renewal| self.swap_alone(renewal, Answer::AtOnce)))
                    .await;
            // One that is refused concerns no other.
            let mut faults = alone.into_iter().filter_map(Result::err);
            faults.find(|fault| !matches!(fault, Fault::Refused(_))).map_or(Ok(()), Err)
        };
        join_all(by_lane.into_iter().map(renew)).await.into_iter().collect()
    }

    fn held_command(&self, swaps: &[&Swap]) -> Cmd {
        let mut command = Cmd::with_capacity(3 + 3 * swaps.len(), 640 * swaps.len());
        command.arg("EVALSHA").arg(&self.held.hash).arg(swaps.len());
        for swap in swaps {
            command.arg(self.prefix.name(swap.write.id()));
        }
        for swap in swaps {
            let (value, expiry) = value::of(&swap.write);
            command.arg(value).arg(expiry.option().1);
        }
        command
    }

    /// The reply of `held.lua`. An error means that it wrote nothing.
    fn digits<'a>(&self, reply: &'a Value) -> &'a [u8] {
        match reply {
            Value::BulkString(digits) => return digits,
            // The next check teaches it again.
            Value::ServerError(error) if error.code() == "NOSCRIPT" => {
                *self.connector.checked_at.lock() = None;
            }
            _ => {}
        }
        &[]
    }
}

fn time(reply: &Value) -> Tried<Timestamp> {
    let (seconds, micros) =
        <(u64, u64)>::from_redis_value_ref(reply).map_err(|_| strange_reply())?;
    Ok(Timestamp::from_micros(seconds * 1_000_000 + micros))
}

/// `now` and the expiry are from just before the `SET`. So the expiry is that of the record that it
/// met, or else that record is newer than both and cannot have expired. That will do for a finished
/// record, but only `swap.lua` can judge a lease.
fn claimed(id: &RecordId, replies: &[Value], now: Timestamp) -> Option<Swapped> {
    let (old, expires_ms) = match replies {
        [_, Value::Nil] => return Some(Swapped::Applied(now)),
        [Value::Int(expires_ms), Value::BulkString(old)] => (old, *expires_ms),
        _ => return None,
    };
    let is_settled = |head: &Head| !head.is_unfinished() && head.written_at() <= now;
    Head::of(id, old, expires_ms).ok().filter(|head| is_settled(head) && head.is_live(now))?;
    let record = value::record(id, old, expires_ms).ok()?;
    Some(Swapped::Refused(Seen { record: Some(record.into()), now }))
}

#[cfg(test)]
mod tests {
    use onceward_core::{Blob, Record, Span, State, StoredFingerprint, TenantName, Token, Version};

    use super::*;

    #[test]
    fn an_expiry_that_cannot_be_the_records_own_gives_no_replay() {
        let (id, written_at) =
            (TenantName::new("shop").unwrap().id(b"key"), Timestamp::from_micros(1_000_000_000));
        let (value, expiry) = value::of(&Write::Restore(Record {
            id: id.clone(),
            version: Version::first(Token([1; 16])),
            fingerprint: StoredFingerprint::Unknown,
            attempt: 1,
            created_at: None,
            written_at,
            keep: Span::from_micros(60_000_000),
            state: State::Completed(Blob::from(&b"paid"[..])),
            extras: None,
        }));
        let seen_with_expiry_later_by = |ms: i64| {
            let expires_ms = i64::try_from(expiry.option().1).unwrap() + ms;
            let replies = [Value::Int(expires_ms), Value::BulkString(value.clone())];
            match claimed(&id, &replies, written_at + Span::from_micros(5_000))? {
                Swapped::Refused(seen) => Some(seen.record.unwrap().written_at),
                Swapped::Applied(_) => panic!("the key was taken"),
            }
        };
        assert_eq!(seen_with_expiry_later_by(0), Some(written_at));
        assert_eq!([6, -60_000].map(seen_with_expiry_later_by), [None, None]);
    }
}
