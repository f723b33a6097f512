//! The example `leaving_redis`, moved to onceward under load, rolled back, and moved again.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use http::Version;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::*;
use crate::http::client::{Client, anonymous};
use crate::support::{Process, scratch};

#[derive(Default)]
struct Clients {
    addresses: Mutex<Vec<SocketAddr>>,
    next_key: AtomicU64,
    /// Earlier keys have expired, and are not sent again.
    first_live_key: AtomicU64,
    answers: Mutex<HashMap<u64, Bytes>>,
    /// It is locked for writing to wait for the requests in flight.
    in_flight: tokio::sync::RwLock<()>,
    pending_answers: AtomicU64,
    is_over: AtomicBool,
}

impl Clients {
    /// Sends new keys, the newest ones again while they run, and older ones, each to any replica.
    async fn run(self: Arc<Self>, prefix: String) {
        while !self.is_over.load(SeqCst) {
            let _in_flight = self.in_flight.read().await;
            let (first, newest) = (self.first_live_key.load(SeqCst), self.next_key.load(SeqCst));
            let key = match fastrand::u8(..3) {
                0 => self.next_key.fetch_add(1, SeqCst) + 1,
                1 => newest,
                _ => fastrand::u64(first..=newest),
            };
            let (body, status) = self.send(&format!("{prefix}-{key}")).await;
            assert!(status == 201, "{status}: {body:?}");
            assert_eq!(*self.answers.lock().entry(key).or_insert(body.clone()), body, "key {key}");
        }
    }

    async fn send(&self, key: &str) -> (Bytes, u16) {
        loop {
            let address = *fastrand::choice(&*self.addresses.lock()).unwrap();
            let reply = Client { address, version: Version::HTTP_11 }
                .try_send(anonymous("/charges", key), "")
                .await;
            match reply {
                Ok(reply) if reply.status != 409 || reply.is_replay() => {
                    return (reply.body, reply.status);
                }
                _ => self.pending_answers.fetch_add(1, SeqCst),
            };
            sleep(Duration::from_millis(5)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn no_key_runs_twice_through_a_move_a_rollback_and_another_move() {
    let (clients, data, prefix) = (Arc::<Clients>::default(), scratch(), namespace());
    let (url, mut logs) = (Server::Redis.url(), Vec::new());
    let mut start = |stage| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_leaving_redis"));
        command
            .args(["--stage", stage, "--redis", &url, "--listen", "127.0.0.1:0", "--data"])
            .arg(data.path());
        let (process, address, lines) = Process::serve(&mut command);
        clients.addresses.lock().push(address);
        logs.push(std::thread::spawn(|| Vec::from_iter(lines)));
        process
    };
    let mut replicas = vec![start("old"), start("old")];
    let tasks = Vec::from_iter((0..16).map(|_| tokio::spawn(clients.clone().run(prefix.clone()))));
    let mut deploy = async |stage| {
        for _ in 0..2 {
            replicas.push(start(stage));
            sleep(Duration::from_millis(400)).await;
            clients.addresses.lock().remove(0);
            replicas.remove(0).terminate();
        }
        sleep(Duration::from_millis(400)).await;
    };
    for stage in ["both", "old", "both"] {
        deploy(stage).await;
    }
    // In place of waiting for one TTL, the clients forget the keys that only the old check has seen.
    let paused = clients.in_flight.write().await;
    clients.first_live_key.store(clients.next_key.fetch_add(1, SeqCst) + 1, SeqCst);
    drop(paused);
    sleep(Duration::from_millis(400)).await;
    // Replicas that have left Redis must not run a key that one which still uses it has run.
    deploy("new").await;
    clients.is_over.store(true, SeqCst);
    futures_util::future::try_join_all(tasks).await.unwrap();
    replicas.into_iter().for_each(Process::terminate);

    let by_process = Vec::from_iter(logs.into_iter().map(|log| log.join().unwrap()));
    assert!(by_process.iter().all(|charges| !charges.is_empty()));
    let mut charges = by_process.concat();
    let count = charges.len();
    charges.sort();
    charges.dedup();
    assert_eq!((charges.len(), clients.answers.lock().len()), (count, count));
    let pending = clients.pending_answers.load(SeqCst);
    assert!(pending > 0);
    println!("{count} keys ran once each; {pending} requests were told to come back");
}
