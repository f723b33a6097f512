//! The example `streams`, killed again and again.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::process::Command;

use onceward_testkit::conformance::records::all_pages;
use redis::Commands;

use super::*;
use crate::support::*;

const MESSAGES: u32 = 100_000;

#[test]
#[ignore = "needs servers"]
fn each_order_ships_once_and_each_message_is_acknowledged_through_thirty_kills() {
    let (data, stream, url) = (scratch(), namespace(), Server::Redis.url());
    let (mut broker, mut random) = (
        redis::Client::open(&*url).unwrap().get_connection().unwrap(),
        fastrand::Rng::with_seed(1),
    );
    let (mut messages, mut orders) = (redis::pipe(), 0u32);
    for message in 0..MESSAGES {
        // Every third is a copy, from its own batch or from an earlier one.
        let order =
            if message % 3 == 2 { orders - random.u32(..orders.min(2000)) } else { orders + 1 };
        orders = orders.max(order);
        messages.xadd(&stream, "*", &[("id", order), ("item", order)]).ignore();
    }
    messages.exec(&mut broker).unwrap();

    let mut consumer = Command::new(env!("CARGO_BIN_EXE_streams"));
    consumer.args(["--drain", "--redis", &url, "--stream", &stream, "--data"]).arg(data.path());
    for _ in 0..30 {
        let mut process = Process::start(&mut consumer);
        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        lines.next().expect("messages are left").unwrap();
        let began = std::time::Instant::now();
        lines.next().expect("messages are left").unwrap();
        // The kill falls anywhere in the next batch.
        std::thread::sleep(began.elapsed().mul_f64(random.f64()).min(Duration::from_millis(30)));
        drop(process);
    }
    assert!(consumer.output().unwrap().status.success());

    let shipments: Vec<String> = broker.hvals(format!("{stream}:shipments")).unwrap();
    assert_eq!(
        (shipments.len(), HashSet::<_>::from_iter(&shipments).len()),
        (orders as usize, orders as usize)
    );
    let groups: redis::streams::StreamInfoGroupsReply = broker.xinfo_groups(&stream).unwrap();
    assert_eq!((groups.groups[0].pending, groups.groups[0].lag), (0, Some(0)));
    let store = Store::open(&data).unwrap();
    let records = all_pages(|after| store.export(after));
    assert!(
        records.len() == orders as usize
            && records.values().all(|record| record.result().is_some())
    );
    let resumed = records.values().filter(|record| record.attempt() > 1).count();
    println!("{MESSAGES} messages, {orders} orders, {resumed} resumed");
    assert!(resumed > 0, "no kill hit a batch");
}
