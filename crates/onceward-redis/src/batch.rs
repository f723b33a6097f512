//! Fresh claims and owners' writes for one node, in one pipeline.
//!
//! A fresh claim is a plain `SET NX GET`, which costs the server a fraction of what a script does.

use std::collections::BTreeMap;

use onceward_core::{Expect, RecordId, Seen, Swap, Swapped, Timestamp, Write};
use onceward_remote::{Lane, Tried};
use redis::{Cmd, FromRedisValue, Pipeline, Value};

use crate::connection::{Link, Node, Slot};
use crate::script::{self, Call, strange_reply};
use crate::server::Redis;
use crate::value::{self, Arguments, Head};

/// Which node serves the slots from each on. It is only a guess at what may travel together, and
/// while it is empty each write goes alone.
#[derive(Default)]
pub(crate) struct Lanes(pub(crate) BTreeMap<Slot, Lane>);

fn is_fresh_claim(swap: &Swap) -> bool {
    matches!((swap.expect, &swap.write), (Expect::Vacant, Write::Put(record)) if record.is_open())
}

impl Redis {
    pub(crate) fn lane_of(&self, swap: &Swap) -> Option<Lane> {
        if swap.admits() && !is_fresh_claim(swap) {
            return None;
        }
        // A removal by version could not tell, after a cluster's resend, that it was its own.
        if matches!((swap.expect, &swap.write), (Expect::Version(_), Write::Remove(_))) {
            return None;
        }
        let lanes = &self.lanes.read().0;
        let slot = if lanes.len() > 1 { self.prefix.slot(swap.write.id()) } else { Slot(0) };
        lanes.range(..=slot).next_back().map(|(_, &lane)| lane)
    }

    pub(crate) async fn swap_together(&self, swaps: &[&Swap]) -> Tried<Vec<Option<Swapped>>> {
        let is_cluster = matches!(*self.connector.link().await?, Link::Cluster(_));
        let call = |swap: &&Swap| (self.prefix.name(swap.write.id()), Arguments::of(swap));
        let (claims, others): (Vec<&Swap>, Vec<&Swap>) =
            swaps.iter().partition(|swap| is_fresh_claim(swap));
        let calls: Vec<Call> = claims.iter().chain(&others).map(call).collect();
        let (sets, scripted) = calls.split_at(claims.len());
        // A cluster keeps a script to one slot.
        let runs = scripted.chunks(if is_cluster { 1 } else { usize::MAX });

        let mut pipeline = Pipeline::with_capacity(calls.len() + 1);
        for command in sets.iter().map(set).chain(runs.clone().map(|run| self.finish.by_hash(run)))
        {
            pipeline.add_command(command);
        }
        if !sets.is_empty() {
            pipeline.cmd("TIME");
        }
        let node = Node::OfKey(calls.first().map_or("", |(name, _)| name));
        let mut replies = self.connector.send_all(pipeline, node).await.inspect_err(|_| {
            // Slots may have moved. The next check learns where to.
            if is_cluster {
                *self.lanes.write() = Lanes::default();
            }
        })?;

        let now = if sets.is_empty() { Timestamp::default() } else { time(replies.pop())? };
        let mut replies = replies.into_iter();
        let claimed =
            claims.iter().zip(&mut replies).map(|(swap, old)| claimed(swap.write.id(), old, now));
        let mut claimed = claimed.collect::<Vec<_>>().into_iter();
        let mut answers = runs.zip(replies).flat_map(|(run, reply)| {
            let mut answers = script::answers(reply).unwrap_or_default().into_iter();
            run.iter().map(move |_| answers.next())
        });
        let mut settle = |swap: &Swap| match is_fresh_claim(swap) {
            true => claimed.next()?,
            false => script::swapped(swap.write.id(), answers.next()??).ok(),
        };
        Ok(swaps.iter().map(|swap| settle(swap)).collect())
    }
}

fn set((name, arguments): &Call) -> Cmd {
    let mut set = Cmd::with_capacity(7, name.len() + arguments.value.len() + 64);
    set.arg("SET").arg(name).arg(arguments.unstamped_value());
    set.arg("NX").arg("GET").arg("PX").arg(arguments.expiry_ms);
    set
}

fn time(reply: Option<Value>) -> Tried<Timestamp> {
    let (seconds, micros) = (reply.and_then(|reply| <(u64, u64)>::from_redis_value(reply).ok()))
        .ok_or_else(strange_reply)?;
    Ok(Timestamp::from_micros(seconds * 1_000_000 + micros))
}

/// `now` is from just after the `SET`. That will not do for a lease, which the script must judge.
fn claimed(id: &RecordId, old: Value, now: Timestamp) -> Option<Swapped> {
    let old = match old {
        Value::Nil => return Some(Swapped::Applied(now)),
        Value::BulkString(old) => old,
        _ => return None,
    };
    Head::of(id, &old).ok().filter(|head| !head.is_unfinished() && head.is_live(now))?;
    Some(Swapped::Refused(Seen { record: Some(value::record(id, &old).ok()?.into()), now }))
}
