//! The Redis servers that have replicas, and the ways in which one of them can fail.

use std::collections::HashMap;

use redis::FromRedisValue;
use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::support::eventually;

/// As in `scripts/servers.sh`.
pub const MARKED_DOWN_AFTER: Duration = Duration::from_secs(3);
const SHARDS: [&str; 6] = ["shard1", "shard2", "shard3", "shard4", "shard5", "shard6"];
pub const SENTINELS: [&str; 3] = ["sentinel1", "sentinel2", "sentinel3"];

pub fn url_of(name: &str) -> String {
    format!("redis://127.0.0.1:{}", port(name))
}

pub fn tell<T: FromRedisValue>(name: &str, words: &str) -> T {
    tell_redis(&url_of(name), words)
}

/// A server that neither answers nor closes its connections, until this is dropped.
pub struct Frozen(Pid);

pub fn freeze(name: &str) -> Frozen {
    let pid = std::fs::read_to_string(server_file(&format!("{name}/pid"))).unwrap();
    let pid = Pid::from_raw(pid.trim().parse().unwrap()).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    Frozen(pid)
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

/// Empty if the connection was cut, as Sentinel does when it changes a server's role.
fn replication(name: &str) -> String {
    let server = redis::Client::open(url_of(name)).unwrap().get_connection();
    let info = server.and_then(|mut it| redis::cmd("INFO").arg("replication").query(&mut it));
    info.unwrap_or_default()
}

pub fn is_primary(name: &str) -> bool {
    replication(name).contains("role:master")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deployment {
    Sentinel,
    Cluster,
}

impl Deployment {
    pub fn builder(self) -> onceward_redis::Builder {
        onceward_redis::builder(match self {
            Self::Sentinel => Server::Sentinel.url(),
            Self::Cluster => Server::ReplicatedCluster.url(),
        })
    }

    /// Waits until each replica follows its primary and nothing is marked down. Returns a primary
    /// and its replicas. In the cluster, these are the first node's, which is the stores' only seed.
    pub fn settle(self) -> (&'static str, Vec<&'static str>) {
        let (servers, replicas): (&[_], _) = match self {
            Self::Sentinel => (&MEMBERS, 2),
            Self::Cluster => (&SHARDS, 3),
        };
        let count =
            |text| servers.iter().map(|it| replication(it).matches(text).count()).sum::<usize>();
        eventually(|| {
            [count("state=online"), count("link_status:up"), count("role:slave")] == [replicas; 3]
                && self.is_agreed()
        });
        let stream = |name| redis::InfoDict::new(&replication(name)).get::<String>("master_replid");
        let shard = servers.iter().filter(|name| stream(name) == stream(servers[0]));
        let (primary, replicas): (Vec<_>, _) = shard.partition(|name| is_primary(name));
        (primary[0], replicas)
    }

    fn is_agreed(self) -> bool {
        let knows_all = |sentinel: &&str| {
            let primary: HashMap<String, String> = tell(sentinel, "SENTINEL MASTER keys");
            let follows = |replica: &HashMap<String, String>| {
                replica["flags"] == "slave" && replica["master-port"] == primary["port"]
            };
            primary["flags"] == "master"
                && primary["num-other-sentinels"] == "2"
                && watched_replicas(sentinel).into_iter().filter(follows).count() == 2
        };
        let sees_all = |node: &&str| {
            let nodes: String = tell(node, "CLUSTER NODES");
            !nodes.contains("fail")
                && nodes.matches("slave").count() == 3
                && tell::<String>(node, "CLUSTER INFO").contains("cluster_state:ok")
        };
        match self {
            Self::Sentinel => SENTINELS.iter().all(knows_all),
            Self::Cluster => SHARDS.iter().all(sees_all),
        }
    }

    /// Sets how long a server may be silent before it is marked down. `frozen` is not told.
    pub fn mark_down_after(self, silence: Duration, frozen: Option<&str>) {
        let (servers, command): (&[_], _) = match self {
            Self::Sentinel => (&SENTINELS, "SENTINEL SET keys down-after-milliseconds"),
            Self::Cluster => (&SHARDS, "CONFIG SET cluster-node-timeout"),
        };
        for server in servers.iter().filter(|&&server| Some(server) != frozen) {
            tell::<()>(server, &format!("{command} {}", silence.as_millis()));
        }
    }
}

fn watched_replicas(sentinel: &str) -> Vec<HashMap<String, String>> {
    tell(sentinel, "SENTINEL REPLICAS keys")
}
