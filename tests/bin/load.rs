//! Claims and completes until it is killed, and prints what was acknowledged.
//!
//! Arguments: the directory, a prefix for keys, and "synced", "claims-synced" or "relaxed".

use std::time::Duration;

use onceward::{Durability, Fingerprint, Outcome, Store};

fn main() -> onceward::Result<()> {
    let [_, directory, prefix, mode] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("three arguments")
    };
    let durability = match mode.as_str() {
        "relaxed" => Durability::Relaxed(Duration::from_secs(60)),
        "claims-synced" => Durability::ClaimsSynced,
        _ => Durability::Synced,
    };
    let tenant = Store::builder().durability(durability).open(directory)?.tenant("load")?;
    std::thread::scope(|scope| {
        for worker in 0..16 {
            let tenant = &tenant;
            scope.spawn(move || {
                let mut held = Vec::new();
                for number in 0..1_000_000 {
                    let key = format!("{prefix}-{worker}-{number}");
                    let outcome = tenant.claim(&key, Fingerprint::of("request")).blocking();
                    let Ok(Outcome::Claimed(claim)) = outcome else {
                        panic!("not new: {outcome:?}")
                    };
                    if number % 10 == 0 {
                        held.push(claim);
                        println!("open {key}");
                    } else {
                        claim.complete(key.repeat(100)).blocking().expect("a healthy store");
                        println!("done {key}");
                    }
                }
            });
        }
    });
    Ok(())
}
