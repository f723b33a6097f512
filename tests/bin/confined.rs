//! Uses a store where the limits or the memory of a whole process count.
//!
//! Arguments: the directory, and "few-descriptors", "leave-claims" or "recover".

use std::time::Duration;

use onceward::{Fingerprint, ManualClock, Outcome, Store};
use rustix::process::{Resource, Rlimit, setrlimit};

const DAY: Duration = Duration::from_secs(86_400);

fn main() -> onceward::Result<()> {
    let [_, directory, mode] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("two arguments")
    };
    match mode.as_str() {
        "few-descriptors" => replay_from_many_files(directory)?,
        "leave-claims" => {
            let (store, mut claims) = (Store::open(directory)?, Vec::new());
            for key in 0..200u8 {
                let claim = store.tenant("shop")?.claim([key], Fingerprint::of(""));
                claims.push(claim.store_request(vec![key; 512 << 10]).blocking()?);
            }
            std::process::exit(0);
        }
        _ => {
            let in_doubt = Store::open(directory)?;
            let status = std::fs::read_to_string("/proc/self/status").expect("Linux");
            let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            let kib = peak.and_then(|it| it.split_whitespace().next()).expect("a known field");
            println!("{} {kib}", in_doubt.stats().blocking()?.keys_in_doubt);
        }
    }
    Ok(())
}

/// Prints the number of files, and how many keys replay before and after another opening.
fn replay_from_many_files(directory: &str) -> onceward::Result<()> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).expect("lower");
    let clock = ManualClock::new();
    let open = || Store::builder().clock(clock.clone()).open(directory);
    let claim = |store: &Store, key: u32| {
        // Each expires in a window of its own.
        let ttl = Duration::from_secs(10).mul_f64(1.2f64.powi(key as i32)).min(30_000 * DAY);
        store.tenant("shop")?.claim(key.to_be_bytes(), Fingerprint::of("")).ttl(ttl).blocking()
    };
    let replays = |store: &Store| {
        (0..100).filter(|&key| matches!(claim(store, key), Ok(Outcome::Completed(_)))).count()
    };
    let store = open()?;
    for key in 0..100 {
        let Outcome::Claimed(owner) = claim(&store, key)? else { panic!("the key is new") };
        owner.complete([7; 70_000]).blocking()?;
        store.sweep().blocking()?;
    }
    let before = replays(&store);
    drop(store);
    let files = std::fs::read_dir(directory).expect("a directory").count();
    println!("{files} {before} {}", replays(&open()?));
    Ok(())
}
