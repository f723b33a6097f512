//! A batch holds keys of many slots, some of which may be on their way to another node.

use std::collections::BTreeSet;

use onceward::{Outcome, Store};
use onceward_testkit::claimed;
use redis::{Connection, FromRedisValue, ToRedisArgs};

use super::redis_deployments::Deployment;
use crate::shared::batches::claim_together;
use crate::shared::{Server, namespace};
use crate::support::*;

struct Node {
    id: String,
    port: u16,
    connection: Connection,
}

impl Node {
    fn ask<T: FromRedisValue>(&mut self, command: &str, arguments: impl ToRedisArgs) -> T {
        redis::cmd(command).arg(arguments).query(&mut self.connection).unwrap()
    }

    fn keys(&mut self, namespace: &str) -> Vec<String> {
        self.ask("KEYS", format!("{namespace}:*"))
    }

    fn set_slot(&mut self, slot: u16, state: &str, other: &str) {
        self.ask("CLUSTER", ("SETSLOT", slot, state, other))
    }
}

fn nodes(cluster: Server) -> [Node; 3] {
    let connect = |url: &str| redis::Client::open(url).unwrap().get_connection().unwrap();
    let listing: String =
        redis::cmd("CLUSTER").arg("NODES").query(&mut connect(&cluster.url())).unwrap();
    // Each line starts with "id host:port@bus".
    let mut nodes = listing.lines().filter(|line| line.contains("master")).map(|line| {
        let [id, _, port, ..] = line.split([' ', ':', '@']).collect::<Vec<_>>()[..] else {
            panic!()
        };
        let connection = connect(&format!("redis://127.0.0.1:{port}"));
        Node { id: id.into(), port: port.parse().unwrap(), connection }
    });
    std::array::from_fn(|_| nodes.next().unwrap())
}

#[tokio::test]
#[ignore = "needs servers"]
async fn keys_keep_their_results_while_their_slots_move() {
    move_slots(Server::Cluster).await;
    Deployment::Cluster.settle();
    move_slots(Server::ReplicatedCluster).await;
}

async fn move_slots(cluster: Server) {
    let (name, [mut source, mut target, mut third]) = (namespace(), nodes(cluster));
    let tenant = cluster.open(&name, Store::builder()).tenant("shop").unwrap();
    (0..60).for_each(|key| complete(&tenant, key.to_string(), "paid"));
    let key_in = |stored: &String| stored.rsplit(':').next().unwrap().to_owned();
    let mut stored = source.keys(&name);
    // These are new again, in slots that will move, so the source answers them with ASK.
    let gone = stored.split_off(stored.len() / 2);
    gone.iter().for_each(|key| source.ask("DEL", key));
    let slots: BTreeSet<u16> =
        stored.iter().chain(&gone).map(|key| source.ask("CLUSTER", ("KEYSLOT", key))).collect();
    for &slot in &slots {
        target.set_slot(slot, "IMPORTING", &source.id);
        source.set_slot(slot, "MIGRATING", &target.id);
    }

    for (old, new) in stored.iter().zip(&gone) {
        // Lets the store batch again after the last redirect.
        let tenant = cluster.open(&name, Store::builder()).tenant("shop").unwrap();
        let mut outcomes = claim_together(&tenant, [key_in(old), key_in(new)].into_iter()).await;
        claimed(outcomes.remove(1)).complete("paid").await.unwrap();
        assert!(matches!(outcomes[0], Ok(Outcome::Completed(_))), "{outcomes:?}");
        assert!(!target.keys(&name).contains(old), "{old} was claimed on the wrong node");
    }

    for &slot in &slots {
        let keys: Vec<Vec<u8>> = source.ask("CLUSTER", ("GETKEYSINSLOT", slot, 1_000_000));
        for key in keys {
            let _: () = source.ask("MIGRATE", ("127.0.0.1", target.port, key, 0, 5000));
        }
        let owner = target.id.clone();
        for node in [&mut target, &mut source, &mut third] {
            node.set_slot(slot, "NODE", &owner);
        }
    }
    // This store still goes by the old slots.
    let moved = stored.iter().chain(&gone[..stored.len()]).map(key_in);
    for outcome in claim_together(&tenant, moved).await {
        assert!(
            matches!(&outcome, Ok(Outcome::Completed(it)) if it.bytes() == b"paid"),
            "{outcome:?}"
        );
    }
}
