//! A primary's stream of writes, and how far each replica has followed it.

use std::collections::HashMap;

use redis::{Cmd, FromRedisValue, InfoDict, Value, cmd};

use crate::address::Endpoint;

/// A server starts a new stream when it is promoted or restarted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(String);

/// A place in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Offset(pub(crate) u64);

#[derive(Debug)]
pub(crate) struct Follower {
    pub(crate) endpoint: Endpoint,
    pub(crate) has: Offset,
}

#[derive(Debug)]
pub(crate) struct Stream {
    pub(crate) id: StreamId,
    pub(crate) end: Offset,
    /// The replicas that are connected and have their first copy.
    pub(crate) followers: Vec<Follower>,
}

impl StreamId {
    /// A replica names its primary's.
    pub(crate) fn of(info: &InfoDict) -> Option<Self> {
        info.get("master_replid").map(Self)
    }
}

impl Stream {
    pub(crate) fn request() -> Cmd {
        cmd("INFO").arg("replication").clone()
    }

    pub(crate) fn of_reply(reply: Option<Value>) -> Option<Self> {
        Self::of(&InfoDict::from_redis_value(reply?).ok()?)
    }

    /// `None` unless the server is a primary.
    pub(crate) fn of(info: &InfoDict) -> Option<Self> {
        info.get::<String>("role").filter(|role| role == "master")?;
        let lines = (0..).map_while(|index| info.get::<String>(&format!("slave{index}")));
        Some(Self {
            id: StreamId::of(info)?,
            end: Offset(info.get("master_repl_offset")?),
            followers: lines.filter_map(|line| follower(&line)).collect(),
        })
    }

    pub(crate) fn is_same_as(&self, replica: &InfoDict) -> bool {
        StreamId::of(replica).is_some_and(|id| id == self.id)
    }
}

/// Reads `ip=…,port=…,state=…,offset=…`. One without a port is a tool that only listens.
fn follower(line: &str) -> Option<Follower> {
    let fields: HashMap<_, _> = line.split(',').filter_map(|pair| pair.split_once('=')).collect();
    let port = fields.get("port")?.parse().ok().filter(|&port| port != 0)?;
    let endpoint = Endpoint { host: (*fields.get("ip")?).into(), port };
    let has = Offset(fields.get("offset")?.parse().ok()?);
    (*fields.get("state")? == "online").then_some(Follower { endpoint, has })
}
