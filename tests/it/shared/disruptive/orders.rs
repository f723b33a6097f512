//! Three replicas of an example get duplicates, and are killed again and again.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Version;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::*;
use crate::http::client::{Client, Reply, anonymous};
use crate::shared::postgres::client_of;
use crate::shared::proxy::Proxy;
use crate::support::*;

const KILLS: usize = 30;

struct Fleet {
    /// A program and its arguments.
    command: Vec<String>,
    path: &'static str,
    account: String,
    replicas: Mutex<Vec<(Process, Client)>>,
    /// What the replicas have printed since they began to listen.
    printed: Arc<Mutex<Vec<String>>>,
    sent: AtomicU64,
    acknowledged: Mutex<HashMap<u64, Bytes>>,
    over: AtomicBool,
}

impl Fleet {
    fn start(command: &[&str], path: &'static str) -> Arc<Self> {
        let fleet = Self {
            command: command.iter().map(|&word| word.into()).collect(),
            path,
            account: namespace(),
            replicas: Mutex::default(),
            printed: Arc::default(),
            sent: 0.into(),
            acknowledged: Mutex::default(),
            over: false.into(),
        };
        *fleet.replicas.lock() = (0..3).map(|_| fleet.start_replica()).collect();
        fleet.into()
    }

    fn start_replica(&self) -> (Process, Client) {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).args(["--listen", "127.0.0.1:0", "--lease-seconds", "2"]);
        let mut process = Process::start(command.stderr(Stdio::null()));
        let mut lines =
            BufReader::new(process.0.stdout.take().unwrap()).lines().map_while(Result::ok);
        let address = lines.next().unwrap().strip_prefix("listening on ").unwrap().parse().unwrap();
        let printed = self.printed.clone();
        std::thread::spawn(move || lines.for_each(|line| printed.lock().push(line)));
        (process, Client { address, version: Version::HTTP_11 })
    }

    async fn send(&self, key: u64) -> Option<Reply> {
        let client = self.replicas.lock()[fastrand::usize(..3)].1;
        let request = (anonymous(self.path, &key.to_string())
            .header("content-type", "application/json"))
        .header("authorization", format!("Bearer sk_{}", self.account));
        let body = format!(r#"{{"item":"{key}","amount":10}}"#);
        timeout(Duration::from_secs(2), client.try_send(request, body)).await.ok()?.ok()
    }

    async fn send_duplicates(self: Arc<Self>) {
        while !self.over.load(SeqCst) {
            let key = self.sent.fetch_add(1, SeqCst) / 3;
            match self.send(key).await {
                Some(Reply { status: 201, body, .. }) => {
                    assert_eq!(*self.acknowledged.lock().entry(key).or_insert(body.clone()), body);
                }
                _ => sleep(Duration::from_millis(5)).await,
            }
        }
    }

    /// Kills replicas under load, and runs `halfway` between two of the kills. Then it retries each
    /// key until it gets a final answer, and returns those answers.
    async fn disturb(self: &Arc<Self>, halfway: impl Fn()) -> Vec<Reply> {
        let senders: Vec<_> =
            (0..24).map(|_| tokio::spawn(self.clone().send_duplicates())).collect();
        for kill in 0..KILLS {
            let before = self.acknowledged.lock().len();
            eventually(|| self.acknowledged.lock().len() >= before + 20);
            let successor = self.start_replica();
            self.replicas.lock()[kill % 3] = successor;
            if kill == KILLS / 2 {
                halfway();
                eventually(|| self.acknowledged.lock().len() >= before + 200);
            }
        }
        self.over.store(true, SeqCst);
        futures_util::future::try_join_all(senders).await.unwrap();
        let settle = async |key| loop {
            match self.send(key).await {
                Some(reply) if ![409, 503].contains(&reply.status) => return reply,
                _ => sleep(Duration::from_millis(100)).await,
            }
        };
        let keys = 0..self.sent.load(SeqCst).div_ceil(3);
        timeout(Duration::from_secs(120), stream::iter(keys).map(settle).buffered(32).collect())
            .await
            .unwrap()
    }
}

/// `final_url` leads to the database once `halfway` has run.
async fn check_orders(url: &str, halfway: impl Fn(), final_url: &str) {
    let fleet = Fleet::start(&[env!("CARGO_BIN_EXE_orders"), "--database", url], "/orders");
    let answers = fleet.disturb(halfway).await;
    let database = client_of(final_url).await;
    let rows = "SELECT item::bigint, id FROM orders WHERE account = $1 ORDER BY 1";
    let rows = database.query(rows, &[&fleet.account]).await.unwrap();
    let rows: Vec<(i64, i64)> = rows.iter().map(|row| (row.get(0), row.get(1))).collect();
    assert!(answers.iter().all(|answer| answer.status == 201));
    let answered: Vec<_> =
        (0..).zip(answers.iter().map(|it| it.json()["id"].as_i64().unwrap())).collect();
    assert_eq!(rows, answered, "one row for each key, and it is the one in the response");

    let acknowledged = fleet.acknowledged.lock().clone();
    for (&key, body) in &acknowledged {
        assert!(answers[key as usize].is_replay() && answers[key as usize].body == body, "{key}");
    }
    let store = onceward_postgres::connect(final_url).await.unwrap();
    let records = onceward_testkit::conformance::records::all_pages(|after| store.export(after));
    let records: Vec<_> =
        records.values().filter(|record| record.tenant() == fleet.account).collect();
    assert!(records.len() == rows.len() && records.iter().all(|record| record.result().is_some()));
    let resumed = records.iter().filter(|record| record.attempt() > 1).count();
    println!(
        "{} keys and rows; {} acknowledged under load; {resumed} resumed",
        rows.len(),
        acknowledged.len()
    );
    assert!(resumed > 0, "no kill hit a handler");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn each_order_is_written_once_through_thirty_kills() {
    check_orders(&Server::Postgres.url(), || (), &Server::Postgres.url()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn each_order_is_written_once_through_thirty_kills_and_a_promotion() {
    run_script(&["--pair"]);
    // sqlx takes one host, so the address moves.
    let proxy = Proxy::to(&postgres_url(&["primary"]));
    let fail_over = || {
        fail_postgres_over();
        proxy.redirect(port("standby"));
    };
    check_orders(&proxy.url, fail_over, &postgres_url(&["standby"])).await;
}

/// Redis cannot commit the work with its key, so a kill leaves that key in doubt.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn no_card_is_charged_twice_through_thirty_kills_and_a_sentinel_failover() {
    let url = Server::Sentinel.url();
    let command = [env!("CARGO_BIN_EXE_payments"), "--data", &url];
    let fleet = Fleet::start(&command, "/v1/charges");
    let answers = fleet.disturb(fail_redis_over).await;
    let (acknowledged, mut not_stored) = (fleet.acknowledged.lock().clone(), 0);
    for (&key, body) in &acknowledged {
        // The layer sends a response even if the store did not acknowledge it.
        match &answers[key as usize] {
            answer if answer.is_problem("outcome-unknown") => not_stored += 1,
            answer => assert!(answer.is_replay() && answer.body == body, "{key}: {answer:?}"),
        }
    }
    let printed = fleet.printed.lock();
    let keys: std::collections::HashSet<_> =
        printed.iter().map(|line| line.rsplit("key=").next()).collect();
    println!(
        "{} charges; {} responses, {not_stored} of them not stored",
        printed.len(),
        acknowledged.len()
    );
    assert_eq!(keys.len(), printed.len());
    assert!(not_stored <= 24, "only a request that met the failover may be in doubt");
}
