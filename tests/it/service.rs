//! The example `service`, killed under load, against a gateway that hangs up and fails.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use http::Version;
use onceward::{Status, Store};
use onceward_testkit::conformance::records::all_pages;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::encryption::key_file;
use crate::http::client::{Client, post};
use crate::support::*;

pub const KEY: [u8; 32] = [7; 32];

#[derive(Default)]
struct World {
    /// The gateway's answer to each idempotency key.
    answers: Mutex<HashMap<String, Value>>,
    /// The card of each hold that the gateway has made, by its number.
    holds: Mutex<Vec<String>>,
    /// The card of each capture.
    charges: Mutex<Vec<String>>,
    addresses: Mutex<Vec<SocketAddr>>,
    /// The gateway works from then on, and clients send nothing new.
    is_calm: AtomicBool,
}

impl World {
    async fn answer(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.read_line(&mut line).await.ok()?;
        let call: Value = serde_json::from_str(&line).ok()?;
        let fault = if self.is_calm.load(SeqCst) { u8::MAX } else { fastrand::u8(..40) };
        sleep(Duration::from_millis(fastrand::u64(..10))).await;
        // The first two faults come before the effect, and the next two after it. One of each hangs up.
        let mut answer = json!({"error": "internal"});
        if fault >= 2 {
            let key = call["key"].as_str().unwrap().to_owned();
            let done =
                self.answers.lock().entry(key).or_insert_with(|| self.carry_out(&call)).clone();
            answer = if fault >= 4 { done } else { answer };
        }
        sleep(Duration::from_millis(fastrand::u64(..10))).await;
        let answer = (fault != 0 && fault != 2).then_some(answer)?;
        stream.write_all(format!("{answer}\n").as_bytes()).await.ok()
    }

    fn carry_out(&self, call: &Value) -> Value {
        let mut holds = self.holds.lock();
        match (call["hold"].as_str(), call["capture"].as_str()) {
            (Some(card), _) if is_declined(card) => json!({"declined": "expired"}),
            (Some(card), _) => {
                assert_eq!(call["account"], "alice");
                holds.push(card.into());
                json!({"id": (holds.len() - 1).to_string()})
            }
            (_, hold) => {
                self.charges.lock().push(holds[hold.unwrap().parse::<usize>().unwrap()].clone());
                json!({"id": format!("ch_{}", hold.unwrap())})
            }
        }
    }

    /// Returns the status of a final answer.
    async fn send(&self, key: &str) -> Option<u16> {
        let client = Client {
            address: fastrand::choice(&*self.addresses.lock()).copied()?,
            version: Version::HTTP_11,
        };
        let request = post("/charges", key).header("content-type", "application/json");
        let reply = client
            .try_send(request, json!({"card": card_of(key), "cents": 10}).to_string())
            .await
            .ok()?;
        assert!([201, 402, 409, 502, 503].contains(&reply.status), "{reply:?}");
        assert!(reply.json()["retryable"] != false, "{reply:?}");
        assert_eq!(reply.json()["card"].is_string(), reply.status == 201 && !reply.is_replay());
        Some(reply.status).filter(|&status| status < 409)
    }

    async fn run_client(self: Arc<Self>, client: u32) -> Vec<(String, u16)> {
        let (retries, mut answered, mut waiting) =
            (client.is_multiple_of(2), Vec::new(), Vec::new());
        for number in 0.. {
            sleep(Duration::from_millis(10)).await;
            let is_calm = self.is_calm.load(SeqCst);
            let key = match waiting.len() {
                0 if is_calm => break,
                count if is_calm || count > 0 && number % 2 == 0 => waiting.remove(0),
                _ => format!("{client}-{number}"),
            };
            match self.send(&key).await {
                Some(status) => answered.push((key, status)),
                None => waiting.extend(retries.then_some(key)),
            }
        }
        answered
    }
}

fn card_of(key: &str) -> String {
    format!("4242-{key}")
}

fn is_declined(card: &str) -> bool {
    card.ends_with("13")
}

/// `open` opens the same store as `program` does for `location`.
pub async fn kill_under_load(program: &str, location: &OsStr, open: impl FnOnce() -> Store) {
    let (world, files) = (Arc::<World>::default(), scratch());
    let gateway = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut command = Command::new(program);
    command
        .env("STORE", location)
        .env("KEY_FILE", key_file(files.path(), &[KEY]))
        .stderr(Stdio::null());
    command.env("GATEWAY", gateway.local_addr().unwrap().to_string()).env("LISTEN", "127.0.0.1:0");
    let gateways_world = world.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = gateway.accept().await {
            tokio::spawn(gateways_world.clone().answer(stream));
        }
    });
    let mut start = || {
        let (process, address, _) = tokio::task::block_in_place(|| Process::serve(&mut command));
        world.addresses.lock().push(address);
        process
    };
    let mut replicas = vec![start(), start()];
    let clients =
        Vec::from_iter((0..16).map(|client| tokio::spawn(world.clone().run_client(client))));
    let kills = rounds("ONCEWARD_KILLS", 12);
    for _ in 0..kills {
        sleep(Duration::from_millis(fastrand::u64(50..300))).await;
        let victim = fastrand::usize(..2);
        // No client may reach another test's server on a port that has become free.
        world.addresses.lock().remove(victim);
        drop(replicas.remove(victim));
        replicas.push(start());
    }
    world.is_calm.store(true, SeqCst);

    let (store, began) = (tokio::task::block_in_place(open), Instant::now());
    while !all_pages(|after| store.unfinished(Duration::ZERO, after)).is_empty() {
        assert!(began.elapsed() < Duration::from_secs(300), "some requests are never finished");
        sleep(Duration::from_millis(200)).await;
    }
    let answered = futures_util::future::try_join_all(clients).await.unwrap().concat();
    let metrics = Client { address: world.addresses.lock()[0], version: Version::HTTP_11 };
    let metrics = metrics.send(http::Request::get("/metrics"), "").await.body;
    assert!(String::from_utf8_lossy(&metrics).contains("onceward_keys_in_doubt"));
    replicas.into_iter().for_each(Process::terminate);

    let records = all_pages(|after| store.export(after));
    let (mut cards, mut reconciled) = (HashSet::new(), 0);
    for ((_, key), record) in &records {
        let card = card_of(str::from_utf8(key).unwrap());
        let expected =
            if is_declined(&card) { (Status::Failed, 402) } else { (Status::Completed, 201) };
        let response = onceward_http::decode_response(record.result().unwrap()).unwrap();
        assert_eq!((record.status(), response.status().as_u16()), expected, "{record:?}");
        assert!(!String::from_utf8_lossy(response.body()).contains("4242-"), "{response:?}");
        reconciled += usize::from(record.attempt() > 1);
        cards.extend((expected.1 == 201).then_some(card));
    }
    for effects in [world.holds.lock(), world.charges.lock()] {
        assert!(effects.len() == cards.len() && HashSet::from_iter(effects.clone()) == cards);
    }
    for (key, status) in &answered {
        assert_eq!(cards.contains(&card_of(key)), *status == 201, "{key}");
    }
    assert!(reconciled > 0);
    println!(
        "{kills} kills: {} keys, {reconciled} finished by a reconciler, {} charges",
        records.len(),
        cards.len()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn each_request_is_finished_and_each_card_is_charged_once() {
    let data = scratch();
    let open = || crate::encryption::with_key(KEY).multi_process(true).open(&data).unwrap();
    kill_under_load(env!("CARGO_BIN_EXE_service"), data.path().as_os_str(), open).await;
}

#[test]
fn the_whole_service_takes_at_most_70_lines() {
    let source = include_str!("../../crates/onceward-http/examples/service/main.rs");
    assert!(source.lines().count() <= 70);
}
