//! An incident, settled with the commands of the runbook as they are written there.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use futures_util::future::join_all;
use http::Version;
use serde_json::{Value, json};

use crate::encryption::{CURRENT, key_file};
use crate::http::client::{Client, Reply, anonymous};
use crate::payments::Payments;
use crate::support::*;

const REQUESTS: usize = 500;
const TENANTS: [&str; 3] = ["alice", "bob", "carol"];

/// Each tenth request is still on its way to the card network when the service dies.
fn reaches_the_network(number: usize) -> bool {
    !number.is_multiple_of(10)
}

async fn charge(client: Client, number: usize) -> Option<Reply> {
    let request = anonymous("/v1/charges", &format!("order-{number}"));
    let request = request.header("authorization", format!("Bearer sk_{}", TENANTS[number % 3]));
    let slow_part = if reaches_the_network(number) { "delay_ms" } else { "connect_ms" };
    let request = request.header("content-type", "application/json");
    client.try_send(request, json!({"amount": 10, slow_part: 60_000}).to_string()).await.ok()
}

/// Runs the numbered block of commands under the runbook's heading, and returns what they print.
fn follow_runbook(block: usize, directory: &Path) -> String {
    let (_, section) =
        include_str!("../../docs/operations.md").split_once("### Keys in doubt").unwrap();
    let (commands, _) = section.split("```sh\n").nth(block).unwrap().split_once("```").unwrap();
    let define = format!("onceward() {{ '{}' --yes \"$@\"; }}\n", env!("CARGO_BIN_EXE_tool"));
    let mut shell = Command::new("bash");
    shell.arg("-ec").arg(define + commands).env("STORE", "store").current_dir(directory);
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn five_hundred_requests_that_a_kill_left_in_doubt_are_found_and_settled() {
    let root = scratch();
    let (store, keys) = (root.path().join("store"), key_file(root.path(), &[CURRENT]));
    let start = || Payments::start_with(&store, Version::HTTP_11, &[&"--key-file", &keys]);
    let stat = |name: &str| tool([&"stats", &store, &"--json"]).json()[0][name].clone();
    let killed = start();
    let requests = (0..REQUESTS).map(|number| tokio::spawn(charge(killed.client, number)));
    let requests: Vec<_> = requests.collect();
    eventually(|| stat("open_claims") == REQUESTS && killed.charges.lock().len() == 450);
    let at_the_network = killed.charges.lock().clone();
    drop(killed);
    assert!(join_all(requests).await.into_iter().all(|reply| reply.unwrap().is_none()));

    let service = start();
    charge(service.client, 1).await.unwrap().assert_problem(500, "outcome-unknown");
    assert_eq!(stat("keys_in_doubt"), REQUESTS);
    let by_tenant = follow_runbook(1, root.path());
    for (tenant, count) in TENANTS.into_iter().zip([167, 167, 166]) {
        let line = by_tenant.lines().find(|line| line.starts_with(tenant)).unwrap();
        assert_eq!(line.split_whitespace().nth(4), Some(&*count.to_string()), "{by_tenant}");
    }

    // The engineer asks the card network about each key, and sorts the lines into two files.
    let (mut files, mut bodies) = (BTreeMap::<_, String>::new(), BTreeMap::new());
    for line in std::fs::read_to_string(root.path().join("in-doubt.jsonl")).unwrap().lines() {
        let mut listed: Value = serde_json::from_str(line).unwrap();
        assert_eq!(
            (&listed["label"], &listed["form"]),
            (&json!("POST /v1/charges"), &json!("http"))
        );
        let key = listed["key"].as_str().unwrap().to_owned();
        let was_charged = at_the_network.contains(&key);
        if was_charged {
            listed["result"] =
                json!({"id": format!("ch_{}", listed["downstream_key"].as_str().unwrap())});
            bodies.insert(key, listed["result"].clone());
        }
        let file = if was_charged { "charged.jsonl" } else { "not-charged.jsonl" };
        *files.entry(file).or_default() += &format!("{listed}\n");
    }
    files.iter().for_each(|(name, lines)| std::fs::write(root.path().join(name), lines).unwrap());
    follow_runbook(2, root.path());

    assert_eq!(stat("keys_in_doubt"), 0);
    for number in (0..REQUESTS).filter(|&number| reaches_the_network(number)) {
        let reply = charge(service.client, number).await.unwrap();
        assert!(reply.is_replay() && reply.status == 201, "{reply:?}");
        assert_eq!(reply.json(), bodies[&format!("order-{number}")]);
    }
    // The others run again, and so hold their keys.
    let others = (0..REQUESTS).filter(|&number| !reaches_the_network(number));
    others.for_each(|number| drop(tokio::spawn(charge(service.client, number))));
    eventually(|| stat("claimed") == 50);
    assert!(service.charges.lock().is_empty());
}
