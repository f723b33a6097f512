//! Counts the instructions of a request with callgrind, which repeats where rates swing.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use clap::{Parser, ValueEnum};
use onceward::{Fingerprint, Outcome, Store, Tenant};
use onceward_benches::keys::{Key, key};

const REQUESTS: usize = 131_072;
const TASKS: usize = 1024;
const BATCH_ITEMS: usize = 500;
const RESULT: &[u8] = &[7; 256];

#[derive(Parser)]
#[command(about = "Counts the instructions of a claim and its completion. Needs valgrind")]
struct Args {
    /// Keep callgrind's profiles in this directory
    #[arg(long)]
    profiles: Option<PathBuf>,
    /// Run this workload in this process, as valgrind is told to
    #[arg(long, hide = true)]
    run: Option<Workload>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    /// Makes the keys, and opens and closes the store. The others are counted without that.
    Idle,
    Tasks,
    Batches,
}

fn main() {
    let args = Args::parse();
    if let Some(workload) = args.run {
        return run(workload);
    }
    let scratch = onceward_benches::scratch();
    let profiles = args.profiles.as_deref().unwrap_or(scratch.path());
    let idle = count(Workload::Idle, profiles);
    for workload in [Workload::Tasks, Workload::Batches] {
        let each = (count(workload, profiles) - idle) / REQUESTS as u64;
        println!("| {workload:?} | {each} instructions a request |");
    }
}

/// The instructions of all threads, the checkpoints' too.
fn count(workload: Workload, profiles: &Path) -> u64 {
    let name = format!("{workload:?}").to_lowercase();
    let profile = profiles.join(format!("callgrind.{name}"));
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(std::env::current_exe().expect("the program's path"))
        .args(["--run", &name])
        .status();
    assert!(status.expect("valgrind is installed").success());
    let profile = std::fs::read_to_string(profile).expect("a profile");
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    total.expect("a total")
}

fn run(workload: Workload) {
    let directory = onceward_benches::scratch();
    let store = Store::open(&directory).expect("a store");
    let tenant = store.tenant("bench").expect("a valid name");
    let keys: Arc<[Key]> = (0..REQUESTS as u64).map(key).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    runtime.block_on(async {
        match workload {
            Workload::Idle => {}
            Workload::Tasks => {
                let spawn = |task| tokio::spawn(one_by_one(tenant.clone(), keys.clone(), task));
                for task in Vec::from_iter((0..TASKS).map(spawn)) {
                    task.await.expect("a task");
                }
            }
            Workload::Batches => in_batches(&tenant, &keys).await,
        }
    });
    // Closing checkpoints what is left in the journal.
    store.close().blocking().expect("a clean close");
}

async fn one_by_one(tenant: Tenant, keys: Arc<[Key]>, task: usize) {
    let fingerprint = Fingerprint::of("request");
    for key in keys.iter().skip(task).step_by(TASKS) {
        let Ok(Outcome::Claimed(claim)) = tenant.claim(key, fingerprint).await else {
            panic!("each key is new")
        };
        claim.complete(RESULT).await.expect("a completion");
    }
}

async fn in_batches(tenant: &Tenant, keys: &[Key]) {
    let fingerprint = Fingerprint::of("request");
    for batch in keys.chunks(BATCH_ITEMS) {
        let outcomes = tenant.claim_many(batch.iter().map(|key| (key, fingerprint))).await;
        let results = outcomes.expect("a batch").into_iter().map(|outcome| match outcome {
            Ok(Outcome::Claimed(claim)) => (claim, RESULT),
            _ => panic!("each key is new"),
        });
        let stored = tenant.complete_many(results).await.expect("a batch");
        assert!(stored.iter().all(Result::is_ok));
    }
}
