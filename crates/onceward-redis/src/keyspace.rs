//! Walking the store's keys, node by node.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use onceward_core::{Cursor, Error, ErrorKind, RecordId, Scan, TenantName, Timestamp};
use onceward_remote::{Lane, Tried};
use redis::{InfoDict, RedisResult, Value, cmd};
use serde::{Deserialize, Serialize};

use crate::address::{Endpoint, Link};
use crate::client::{Lanes, Redis};
use crate::connection::{Node, Slot, fault, strange_reply};
use crate::value::{HEAD_BYTES, Head};

/// The reply of `PEXPIRETIME` for a key that does not exist.
const NO_SUCH_KEY: i64 = -2;

/// Where a walk stands.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Position {
    /// A cursor of `SCAN` means nothing on another node, after a restart, or after slots have moved.
    layout: String,
    /// The nodes that are left, the current one last.
    nodes: Vec<Slot>,
    cursor: u64,
    /// Keys that were found, and did not fit in the last page.
    pub(crate) left_over: Vec<RecordId>,
}

impl Position {
    pub(crate) fn into_cursor(self) -> Option<Cursor> {
        let is_end = self.nodes.is_empty() && self.left_over.is_empty();
        (!is_end).then(|| Cursor::encode(&self))
    }
}

/// The heads of some live records, with the server's time and the position after them.
pub(crate) struct HeadPage {
    pub(crate) heads: Vec<(RecordId, Head)>,
    pub(crate) now: Timestamp,
    pub(crate) position: Position,
}

pub(crate) struct Primaries {
    /// One slot of each.
    pub(crate) nodes: Vec<Slot>,
    pub(crate) lanes: Lanes,
    /// A text that changes when slots move or a node fails over.
    layout: String,
}

/// Each node in a reply to `CLUSTER SLOTS`, once.
fn endpoints(ranges: &[Vec<Value>]) -> Vec<Endpoint> {
    let nodes = ranges.iter().flatten().filter_map(|node| match node.as_sequence()? {
        [Value::BulkString(host), Value::Int(port), ..] if !host.is_empty() => {
            Some((str::from_utf8(host).ok()?, u16::try_from(*port).ok()?))
        }
        _ => None,
    });
    let nodes: BTreeSet<_> = nodes.collect();
    nodes.into_iter().map(|(host, port)| Endpoint { host: host.into(), port }).collect()
}

impl Redis {
    pub(crate) async fn primaries(&self) -> Tried<Primaries> {
        if matches!(*self.connector.link().await?, Link::Single { .. }) {
            let lanes = Lanes([(Slot(0), Lane(0))].into());
            return Ok(Primaries { nodes: vec![Slot(0)], lanes, layout: String::new() });
        }
        let ranges: Vec<Vec<Value>> =
            self.connector.send(cmd("CLUSTER").arg("SLOTS").clone(), Node::OfSlot(Slot(0))).await?;
        let mut owners = BTreeMap::new();
        for range in &ranges {
            // Each range is its first slot, its last, and its primary's address, port and id.
            if let [Value::Int(first), _, Value::Array(primary), ..] = &range[..] {
                owners.insert(Slot(*first as u16), format!("{:?}", primary.get(2)));
            }
        }
        self.connector.address.remember(endpoints(&ranges));
        let primaries: BTreeMap<_, _> = owners.iter().map(|(slot, id)| (id, *slot)).collect();
        let lanes = Lanes(owners.iter().map(|(slot, id)| (*slot, Lane(primaries[id].0))).collect());
        Ok(Primaries {
            nodes: primaries.into_values().collect(),
            lanes,
            layout: format!("{owners:?}"),
        })
    }

    /// The primaries, with a text that also changes when a node restarts and so reorders its keys.
    async fn layout(&self) -> Tried<(Vec<Slot>, String)> {
        let Primaries { nodes, mut layout, .. } = self.primaries().await?;
        for &node in &nodes {
            let info: InfoDict =
                self.connector.send(cmd("INFO").arg("server").clone(), Node::OfSlot(node)).await?;
            layout.extend(info.get::<String>("run_id"));
        }
        Ok((nodes, layout))
    }

    pub(crate) async fn scan_heads(
        &self,
        tenant: Option<&TenantName>,
        after: Option<&Cursor>,
    ) -> Tried<HeadPage> {
        let void = || {
            let message =
                "the cursor is another store's, or a server has restarted or changed: start again";
            Error::new(ErrorKind::Conflict, message)
        };
        let mut position = match after {
            Some(cursor) => cursor.decode::<Position>().map_err(|_| void())?,
            None => {
                let (nodes, layout) = self.layout().await?;
                Position { layout, nodes, ..Position::default() }
            }
        };
        let mut ids = std::mem::take(&mut position.left_over);
        // Bounded, so that a page of a server full of other keys still comes in time.
        for _ in 0..16 {
            let Some(&node) = position.nodes.last().filter(|_| ids.len() < Scan::PAGE_RECORDS / 2)
            else {
                break;
            };
            let mut scan = cmd("SCAN");
            scan.arg(position.cursor).arg("MATCH").arg(self.prefix.pattern(tenant));
            scan.arg("COUNT").arg(Scan::PAGE_RECORDS);
            let (cursor, names): (u64, Vec<Vec<u8>>) =
                self.connector.send(scan, Node::OfSlot(node)).await?;
            position.cursor = cursor;
            position.nodes.pop_if(|_| cursor == 0);
            for name in names {
                ids.push(self.prefix.id(&name)?);
            }
        }
        if self.layout().await?.1 != position.layout {
            return Err(void().into());
        }
        let (seconds, micros): (u64, u64) =
            self.connector.send(cmd("TIME"), Node::OfSlot(Slot(0))).await?;
        let now = Timestamp::from_micros(seconds * 1_000_000 + micros);
        let heads = try_join_all(ids.into_iter().map(|id| self.head(id))).await?;
        let heads = heads.into_iter().flatten().filter(|(_, head)| head.is_live(now)).collect();
        Ok(HeadPage { heads, now, position })
    }

    async fn head(&self, id: RecordId) -> Tried<Option<(RecordId, Head)>> {
        let (name, mut read) = (self.prefix.name(&id), redis::pipe());
        read.getrange(&name, 0, HEAD_BYTES as isize - 1).pexpire_time(&name);
        let replies = self.connector.send_all(read, Node::OfKey(&name)).await?;
        let replies: RedisResult<Vec<_>> = replies.into_iter().map(Value::extract_error).collect();
        let [Value::BulkString(bytes), Value::Int(expires_ms)] = &replies.map_err(fault)?[..]
        else {
            return Err(strange_reply());
        };
        if bytes.is_empty() || *expires_ms == NO_SUCH_KEY {
            return Ok(None);
        }
        let head = Head::of(&id, bytes, *expires_ms)?;
        Ok(Some((id, head)))
    }
}
