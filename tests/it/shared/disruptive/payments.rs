//! Replicas of the example `payments` on one server.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use http::Version;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use super::*;
use crate::http::client::Client;
use crate::payments::{Payments, charge};
use crate::support::*;

/// Sends each key to several replicas at once, and returns every success that it is told of.
async fn storm(
    clients: [Client; 3],
    sent: Arc<AtomicU64>,
    over: Arc<AtomicBool>,
) -> Vec<(String, Bytes)> {
    let mut acknowledged = Vec::new();
    while !over.load(SeqCst) {
        let key = format!("storm-{}", sent.fetch_add(1, SeqCst) / 6);
        let request = charge(clients[fastrand::usize(..3)], key.clone(), 20);
        match tokio::time::timeout(Duration::from_millis(500), request).await {
            Ok(Some(reply)) if reply.status == 201 => acknowledged.push((key, reply.body)),
            _ => sleep(Duration::from_millis(10)).await,
        }
    }
    acknowledged
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn three_replicas_charge_once_through_a_kill_a_pause_and_a_restart_of_the_server() {
    for server in SERVERS {
        let [killed, paused, survivor] =
            [(); 3].map(|()| Payments::start(server.url(), Version::HTTP_11));
        let logs = [&killed, &paused, &survivor].map(|replica| replica.charges.clone());
        let clients = [&killed, &paused, &survivor].map(|replica| replica.client);
        let (sent, over) =
            (Arc::new(AtomicU64::new(fastrand::u64(..1 << 60))), Arc::<AtomicBool>::default());
        let storms: Vec<_> =
            (0..48).map(|_| tokio::spawn(storm(clients, sent.clone(), over.clone()))).collect();
        let await_charges = |count| {
            let before = logs[2].lock().len();
            eventually(|| logs[2].lock().len() >= before + count);
        };
        let signal = |signal| kill_process(Pid::from_child(&paused.process.0), signal).unwrap();

        await_charges(100);
        let stuck = [namespace(), namespace()];
        killed.start_slow_charge(&stuck[0]);
        paused.start_slow_charge(&stuck[1]);
        kill_process(Pid::from_child(&killed.process.0), Signal::KILL).unwrap();
        signal(Signal::STOP);
        sleep(LEASE + Duration::from_secs(1)).await;
        signal(Signal::CONT);
        for key in stuck {
            charge(survivor.client, key, 60_000)
                .await
                .unwrap()
                .assert_problem(500, "outcome-unknown");
        }
        await_charges(50);
        control("--stop", server);
        sleep(Duration::from_secs(1)).await;
        control("--start", server);
        let probe = server.open(&namespace(), Store::builder()).tenant("probe").unwrap();
        assert!((0..30).all(|key| result_of(&probe, [key]).is_none()), "every node answers");
        await_charges(100);
        over.store(true, SeqCst);

        let mut responses = HashMap::new();
        for (key, body) in
            futures_util::future::try_join_all(storms).await.unwrap().into_iter().flatten()
        {
            assert_eq!(*responses.entry(key).or_insert(body.clone()), body);
        }
        let (mut replayed, mut in_doubt) = (0, 0);
        for (key, body) in &responses {
            // A response is sent even if it cannot be stored, and its key is then in doubt.
            match charge(survivor.client, key.clone(), 20).await.unwrap() {
                retry if retry.is_replay() && retry.body == body => replayed += 1,
                retry if retry.is_problem("outcome-unknown") => in_doubt += 1,
                retry => panic!("{key}: {retry:?}"),
            }
        }
        let mut charged: Vec<_> = logs.iter().flat_map(|log| log.lock().clone()).collect();
        let charges = charged.len();
        charged.sort();
        charged.dedup();
        println!(
            "{server:?}: {charges} charges of {} keys; {replayed} responses replay, {in_doubt} are in doubt",
            charged.len()
        );
        assert_eq!(charged.len(), charges);
        assert!(replayed >= 250 && in_doubt <= 48);
    }
}
