//! The example `payments`, as a process that is killed and operated on.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::Arc;

use http::Version;
use parking_lot::Mutex;

use crate::http::VERSIONS;
use crate::http::client::{Client, Reply, post};
use crate::support::*;

pub struct Payments {
    pub process: Process,
    pub client: Client,
    /// The key of each charge that it has made.
    pub charges: Arc<Mutex<Vec<String>>>,
}

impl Payments {
    pub fn start(data: impl AsRef<OsStr>, version: Version) -> Self {
        Self::start_with(data, version, &[])
    }

    pub fn start_with(
        data: impl AsRef<OsStr>,
        version: Version,
        options: &[&dyn AsRef<OsStr>],
    ) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_payments"));
        command.args(["--listen", "127.0.0.1:0", "--lease-seconds", "2", "--data"]).arg(data);
        command.args(options);
        let (process, address, lines) = Process::serve(command.stderr(std::process::Stdio::null()));
        let charges = Arc::<Mutex<Vec<String>>>::default();
        let log = charges.clone();
        let key_in = |line: String| line.rsplit('"').nth(1).unwrap().to_owned();
        std::thread::spawn(move || lines.for_each(|line| log.lock().push(key_in(line))));
        Self { process, client: Client { address, version }, charges }
    }

    /// Starts a charge that takes a minute, and returns once the card has been charged.
    pub fn start_slow_charge(&self, key: &str) {
        tokio::spawn(charge(self.client, key.into(), 60_000));
        eventually(|| self.charges.lock().iter().any(|charged| charged == key));
    }
}

pub async fn charge(client: Client, key: String, delay_ms: u16) -> Option<Reply> {
    let request = post("/v1/charges", &key).header("content-type", "application/json");
    client.try_send(request, format!(r#"{{"amount":10,"delay_ms":{delay_ms}}}"#)).await.ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn after_kill_9_a_response_replays_and_a_stuck_key_is_resolved_without_a_restart() {
    for version in VERSIONS {
        let data = scratch();
        let service = Payments::start(data.path(), version);
        let first = charge(service.client, "done".into(), 0).await.unwrap();
        first.assert_fresh(201);
        service.start_slow_charge("stuck");
        drop(service);

        let service = Payments::start(data.path(), version);
        charge(service.client, "done".into(), 0).await.unwrap().assert_replays(&first);
        let retry = async || charge(service.client, "stuck".into(), 60_000).await.unwrap();
        retry().await.assert_problem(500, "outcome-unknown");

        let listed = tool([&"list", &data.path(), &"--unfinished", &"--json"]).json();
        assert_eq!(
            (listed.len(), &listed[0]["key"], &listed[0]["status"]),
            (1, &"stuck".into(), &"abandoned".into())
        );
        tool([
            &"resolve",
            &data.path(),
            &"alice",
            &"stuck",
            &"--complete",
            &"--http-status",
            &"201",
            &"--header",
            &"Content-Type: application/json",
            &"--result",
            &r#"{"id":"ch_1"}"#,
            &"--yes",
            &"--json",
        ])
        .json();
        let resolved = retry().await;
        assert!(resolved.is_replay() && resolved.headers["content-type"] == "application/json");
        assert_eq!((resolved.status, &resolved.json()["id"]), (201, &"ch_1".into()));
        assert!(service.charges.lock().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_count_outcomes_and_name_no_tenant_or_key() {
    let data = scratch();
    let service = Payments::start(data.path(), Version::HTTP_11);
    for delay_ms in [0, 0, 0, 1] {
        charge(service.client, "secret".into(), delay_ms).await.unwrap();
    }
    let metrics = service.client.send(http::Request::get("/metrics"), "").await.body;
    let metrics = String::from_utf8_lossy(&metrics);
    for line in [
        r#"onceward_claims_total{outcome="claimed"} 1"#,
        r#"onceward_claims_total{outcome="replayed"} 2"#,
        r#"onceward_claims_total{outcome="mismatched"} 1"#,
        "onceward_duplicate_share 0.75",
        "onceward_keys 1",
        "onceward_keys_in_doubt 0",
        r#"onceward_claims_total{outcome="in_doubt"} 0"#,
        "onceward_results_not_stored_total 0",
        "onceward_sync_seconds_count",
        "onceward_group_writes_count",
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
    let words =
        include_str!("../../docs/alerts.yml").split(|c: char| c != '_' && !c.is_alphanumeric());
    for name in words.filter(|word| word.starts_with("onceward_")) {
        assert!(metrics.contains(name), "an alert reads {name}, which does not exist");
    }
    assert!(!metrics.contains("alice") && !metrics.contains("secret"));
}

#[test]
#[ignore = "needs a Python with the stripe package in ONCEWARD_STRIPE_PYTHON"]
fn the_stripe_client_is_charged_once_when_its_first_response_is_lost() {
    let python =
        std::env::var("ONCEWARD_STRIPE_PYTHON").expect("ONCEWARD_STRIPE_PYTHON is not set");
    let data = scratch();
    let service = Payments::start(data.path(), Version::HTTP_11);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/stripe_client.py");
    let output = Command::new(python)
        .arg(script)
        .arg(service.client.address.port().to_string())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(printed, "requests=2 amount=1000 replayed=true charged=1000\n", "{output:?}");
    assert_eq!(service.charges.lock().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Node.js, and a node_modules with the stripe package in ONCEWARD_STRIPE_NODE"]
async fn the_stripe_node_client_is_charged_once_and_raises_each_refusal() {
    let modules = std::env::var("ONCEWARD_STRIPE_NODE").expect("ONCEWARD_STRIPE_NODE is not set");
    let data = scratch();
    let start_slow_charge = |key| {
        let service = Payments::start(data.path(), Version::HTTP_11);
        let form =
            post("/v1/charges", key).header("content-type", "application/x-www-form-urlencoded");
        tokio::spawn(service.client.try_send(form, "amount=10&delay_ms=60000"));
        eventually(|| service.charges.lock().len() == 1);
        service
    };
    drop(start_slow_charge("stuck"));
    let service = start_slow_charge("busy");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/stripe_client.mjs");
    let port = service.client.address.port().to_string();
    let output = Command::new("node").args([script, &modules, &port]).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout).lines().collect::<Vec<_>>(),
        [
            "requests=2 replayed=true",
            "raised 409 idempotency_error in-progress",
            "raised 422 idempotency_error key-reused",
            "raised 500 api_error outcome-unknown"
        ],
        "{output:?}"
    );
    assert_eq!(*service.charges.lock(), ["busy", "order"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_service_logs_each_change_that_an_operator_makes_and_no_result() {
    let (data, logs) = (scratch(), scratch());
    let (log, mut command) =
        (logs.path().join("log"), Command::new(env!("CARGO_BIN_EXE_payments")));
    drop(claim(&onceward::Store::open(&data).unwrap().tenant("alice").unwrap(), "stuck\n"));
    command.args(["--listen", "127.0.0.1:0", "--data"]).arg(data.path());
    let (service, ..) = Process::serve(command.stderr(std::fs::File::create(&log).unwrap()));
    let (store, key) = (&data.path(), &"stuck\n");
    tool([
        &"resolve",
        store,
        &"alice",
        key,
        &"--complete",
        &"--raw",
        &"--result",
        &"card 4242",
        &"-y",
        &"--json",
    ])
    .json();
    tool([&"get", store, &"alice", key, &"--json"]).json();
    tool([&"erase", store, &"alice", key, &"-y", &"--json"]).json();
    tool([&"forget", store, &"alice", key, &"-y", &"--json"]).json();
    tool([&"purge", store, &"alice", &"-y", &"--json"]).json();
    service.terminate();
    let log = std::fs::read_to_string(log).unwrap();
    let changes =
        Vec::from_iter(log.lines().filter(|line| line.contains("an operator has changed")));
    assert_eq!(changes.len(), 4, "{log}");
    for (line, action) in
        changes.into_iter().zip(["resolve key \"stuck\\n\"", "erase", "forget", "purge"])
    {
        assert!(
            line.contains(action) && line.contains("\"alice\"") && !line.contains("4242"),
            "{line}"
        );
    }
}
