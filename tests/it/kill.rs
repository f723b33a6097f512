use std::process::Command;

use onceward::{Status, Store};
use onceward_testkit::recovered;

use crate::support::*;

fn acknowledged_writes_survive(mode: &str) {
    let (directory, mut acknowledged) = (scratch(), Vec::new());
    for round in 0..rounds("ONCEWARD_KILLS", 6) {
        let mut load = Command::new(env!("CARGO_BIN_EXE_load"));
        load.arg(directory.path()).arg(round.to_string()).arg(mode);
        // Early rounds die before the first checkpoint, and later ones after the journal wrapped.
        let printed = Process::start(&mut load).kill_after_lines(50 * 3usize.pow(round as u32 % 6));
        let tenant = Store::open(&directory).unwrap().tenant("load").unwrap();
        for line in printed.iter().chain(acknowledged.iter().step_by(50)) {
            match line.split_once(' ').unwrap() {
                ("done", key) => {
                    assert_eq!(result_of(&tenant, key), Some(key.repeat(100).into_bytes()), "{key}")
                }
                (_, key) => assert_eq!(
                    tenant.get(key).blocking().unwrap().unwrap().status(),
                    Status::Abandoned,
                    "{key}"
                ),
            }
        }
        for key in printed.iter().filter_map(|line| line.strip_prefix("open ")).take(200) {
            assert_eq!(recovered(claim(&tenant, key)).attempt(), 2);
        }
        acknowledged.extend(printed);
    }
    println!("{} acknowledged writes checked", acknowledged.len());
}

#[test]
fn synced_writes_survive_kill_9() {
    acknowledged_writes_survive("synced");
}

#[test]
fn relaxed_writes_survive_kill_9() {
    acknowledged_writes_survive("relaxed");
}

#[test]
fn successes_that_were_not_synced_survive_kill_9() {
    acknowledged_writes_survive("claims-synced");
}
