//! Orders that are killed at every point, and that a reconciler finishes with no client's retry.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;

use onceward::Store;
use parking_lot::Mutex;

use crate::support::*;

/// Before, at the start of and at the end of each of three steps, and after the last.
const POINTS: u32 = 10;

/// Acts once for each idempotency key.
#[derive(Default)]
struct Gateway {
    receipts: HashMap<String, String>,
    /// The receipts of each order's step.
    effects: BTreeMap<String, Vec<String>>,
    calls: u32,
}

fn start_gateway() -> (String, Arc<Mutex<Gateway>>) {
    let (listener, gateway) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Gateway>>::default());
    let (address, state) = (listener.local_addr().unwrap().to_string(), gateway.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let line = BufReader::new(&client).lines().next().unwrap().unwrap();
            let (key, step) = line.split_once(' ').unwrap();
            let Gateway { receipts, effects, calls } = &mut *state.lock();
            *calls += 1;
            let receipt = receipts.entry(key.into()).or_insert_with(|| {
                effects.entry(step.into()).or_default().push(format!("receipt {calls}"));
                format!("receipt {calls}")
            });
            client.write_all(receipt.as_bytes()).unwrap();
        }
    });
    (address, gateway)
}

pub fn check_orders(location: &str, namespace: &str, open: impl FnOnce() -> Store) {
    let (address, gateway) = start_gateway();
    let run = |flags: &[&str]| {
        let mut checkout = Command::new(env!("CARGO_BIN_EXE_checkout"));
        checkout.args([location, namespace, &address]).args(flags).status().unwrap()
    };
    for point in (0..POINTS).map(|point| point.to_string()) {
        assert_eq!(run(&["--order", &point, "--die-at", &point]).signal(), Some(9));
    }
    // The reconciler is killed too.
    for point in ["2", "7"] {
        assert_eq!(run(&["--die-at", point]).signal(), Some(9));
    }
    assert!(run(&[]).success());

    let (tenant, gateway) = (open().tenant("shop").unwrap(), gateway.lock());
    for order in (0..POINTS).map(|point| point.to_string()) {
        let effects = ["reserve", "charge", "ship"]
            .map(|step| gateway.effects[&format!("{order}/{step}")].clone());
        let retry =
            tenant.run(&order, &order, async |_| Ok(Vec::<String>::new())).blocking().unwrap();
        assert!(effects.iter().all(|receipts| receipts.len() == 1), "order {order}: {effects:?}");
        assert_eq!(retry.value, effects.concat());
    }
    // Only a step that was killed after its call is sent again.
    assert!((3 * POINTS + 3..=3 * POINTS + 5).contains(&gateway.calls), "{}", gateway.calls);
}

#[test]
fn the_reconciler_finishes_each_order_and_the_gateway_acts_once() {
    let data = scratch();
    check_orders(data.path().to_str().unwrap(), "unused", || Store::open(&data).unwrap());
}
