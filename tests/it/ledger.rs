//! The `ledger` example through crashes: each acknowledged transfer is applied exactly once.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use onceward::Store;
use onceward_testkit::disk::{Fault, SimDisk};
use onceward_testkit::ledger::{audit, bank};

use crate::support::*;

#[test]
fn through_kill_9() {
    let (directory, mut acknowledged, mut rng) =
        (scratch(), Vec::new(), fastrand::Rng::with_seed(0));
    for _ in 0..rounds("ONCEWARD_KILLS", 12) {
        // Starts a little way back, so that it retries what was in flight.
        let first = acknowledged.iter().max().map_or(0, |last: &u64| last.saturating_sub(40));
        let mut ledger = Command::new(env!("CARGO_BIN_EXE_ledger"));
        ledger
            .args(["--verbose", "--transfers", "1000000", "--first", &first.to_string(), "--data"])
            .arg(directory.path());
        let printed = Process::start(&mut ledger).kill_after_lines(rng.usize(1..1500));
        acknowledged.extend(printed.iter().map(|line| line.parse::<u64>().unwrap()));
        audit(&Store::open(&directory).unwrap().tenant("bank").unwrap(), &acknowledged);
    }
    println!("{} acknowledgements checked", acknowledged.len());
}

#[test]
fn through_power_cuts() {
    const CUTS_PER_DISK: u64 = 25;
    let mut checked = 0;
    for seed in 0..rounds("ONCEWARD_POWER_CUTS", 100) / CUTS_PER_DISK {
        let (disk, mut acknowledged, mut rng) =
            (SimDisk::new(seed), Vec::new(), fastrand::Rng::with_seed(seed));
        for cut in 0..=CUTS_PER_DISK {
            let bank = on_simulated_disk(&disk).unwrap().tenant("bank").unwrap();
            audit(&bank, &acknowledged);
            if cut == CUTS_PER_DISK {
                break;
            }
            disk.plan(rng.u64(..150), Fault::Halt);
            let sent = AtomicU64::new(
                2 * acknowledged.iter().max().map_or(0, |last: &u64| last.saturating_sub(8)),
            );
            let work = || {
                let numbers = std::iter::repeat_with(|| sent.fetch_add(1, SeqCst) / 2);
                numbers
                    .take_while(|&number| bank::transfer(&bank, number).is_ok())
                    .collect::<Vec<_>>()
            };
            std::thread::scope(|scope| {
                for worker in [(); 4].map(|()| scope.spawn(work)) {
                    acknowledged.extend(worker.join().unwrap());
                }
            });
            assert!(disk.is_halted());
            disk.power_cut();
        }
        checked += acknowledged.len();
    }
    println!("{checked} acknowledgements checked");
}
