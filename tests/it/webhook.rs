//! The example `webhook`, with deliveries that Stripe's own library signs.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{ChildStdout, Command};

use http::{Request, Version};

use crate::http::client::{Client, Reply};
use crate::support::*;

const SECRET: &str = "whsec_test";

fn start(data: &Path, flags: &[&str]) -> (Process, Client, Lines<BufReader<ChildStdout>>) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_webhook"));
    command.args(["--listen", "127.0.0.1:0", "--data"]).arg(data).args(flags);
    let mut process = Process::start(command.env("STRIPE_WEBHOOK_SECRET", SECRET));
    let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
    let address =
        lines.next().unwrap().unwrap().strip_prefix("listening on ").unwrap().parse().unwrap();
    (process, Client { address, version: Version::HTTP_11 }, lines)
}

/// An event and its signature. Each delivery's metadata differs.
fn sign(delivery: u32, secret: &str) -> (String, String) {
    // From the sixth on, they are of a second event for the same payment.
    let event = serde_json::json!({
        "id": if delivery < 6 { "evt_1" } else { "evt_2" },
        "type": "payment_intent.succeeded",
        "pending_webhooks": delivery,
        "data": {"object": {"id": "pi_1", "amount": 1000}},
    });
    let script = "const [payload, secret] = process.argv.slice(1);
        process.stdout.write(require('stripe')('sk_test').webhooks.generateTestHeaderString({payload, secret}))";
    let modules = std::env::var("ONCEWARD_STRIPE_NODE").expect("ONCEWARD_STRIPE_NODE is not set");
    let mut node = Command::new("node");
    let output = node
        .env("NODE_PATH", modules)
        .args(["-e", script, &event.to_string(), secret])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    (event.to_string(), String::from_utf8(output.stdout).unwrap())
}

async fn deliver(client: Client, (event, signature): (String, String)) -> Option<Reply> {
    let request = Request::post("/stripe").header("content-type", "application/json");
    client.try_send(request.header("stripe-signature", signature), event).await.ok()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Node.js, and a node_modules with the stripe package in ONCEWARD_STRIPE_NODE"]
async fn a_stripe_event_takes_effect_once_through_a_500_a_kill_and_concurrent_deliveries() {
    let data = scratch();
    let (service, client, _lines) = start(data.path(), &["--fail"]);
    assert_eq!(deliver(client, sign(0, "whsec_forged")).await.unwrap().status, 400);
    assert_eq!(deliver(client, sign(1, SECRET)).await.unwrap().status, 500);
    drop(service);

    let (service, client, mut lines) = start(data.path(), &["--delay-ms", "60000"]);
    let cut_off = tokio::spawn(deliver(client, sign(2, SECRET)));
    assert_eq!(lines.next().unwrap().unwrap(), r#"handling "evt_1""#);
    drop(service);
    assert!(cut_off.await.unwrap().is_none());

    let (service, client, lines) = start(data.path(), &["--delay-ms", "300"]);
    let [third, fourth, fifth] = [3, 4, 5].map(|delivery| sign(delivery, SECRET));
    let (third, fourth) = tokio::join!(deliver(client, third), deliver(client, fourth));
    let answers = [third, fourth, deliver(client, fifth).await].map(Option::unwrap);
    assert_eq!(answers.each_ref().map(|answer| answer.status), [200; 3]);
    assert_eq!(answers.iter().filter(|answer| answer.is_replay()).count(), 2);
    assert_eq!(deliver(client, sign(6, SECRET)).await.unwrap().status, 200);
    assert_eq!(client.send(Request::get("/balance"), "").await.json(), 1000);
    drop(service);
    assert_eq!(lines.count(), 1, "the handler ran once after the restart");
}
