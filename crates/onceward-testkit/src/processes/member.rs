//! One process of the run. It races for keys and makes transfers until its input ends, and prints
//! each answer that it gets.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use onceward::internal::{self, Snapshot};
use onceward::{ErrorKind, Outcome, Status, Store, Tenant};
use onceward_core::ProcessId;

use super::{Event, now};
use crate::conformance::records::all_pages;
use crate::fingerprint;
use crate::ledger::bank;

/// How long each of the racing threads holds a claim at most. The longest outlasts several hosts.
const HOLDS_MS: [u64; 4] = [0, 0, 10, 400];

fn tell(event: Event) {
    println!("{}", serde_json::to_string(&event).expect("plain fields"));
}

/// All processes go by the wall clock, so they ask for the same numbers at about the same time.
fn recent_number(every: Duration) -> u64 {
    (now().as_micros() / every.as_micros()) as u64 - fastrand::u64(..200) * fastrand::u64(..2)
}

fn race(shop: &Tenant, hold_ms: u64, own_id: &OnceLock<ProcessId>) -> onceward::Result<()> {
    let key = recent_number(Duration::from_millis(1));
    let mut call = shop.claim(key.to_string(), fingerprint()).into_future();
    // A caller that gives up at once must leave no claim behind.
    if fastrand::u8(..) < 16 {
        let polled = crate::poll_once(&mut call);
        if polled.is_pending() {
            return Ok(());
        }
        call = Box::pin(async {
            if let std::task::Poll::Ready(it) = polled { it } else { unreachable!() }
        });
    }
    match internal::block_on(call)? {
        Outcome::Claimed(claim) | Outcome::Recovered(claim) => {
            own_id.get_or_init(|| internal::process_of(&claim));
            let attempt = claim.attempt();
            tell(Event::Owns { key, attempt, at: now() });
            std::thread::sleep(Duration::from_millis(fastrand::u64(..=hold_ms)));
            let result = fastrand::u64(..).to_string();
            claim.complete(&result).blocking()?;
            tell(Event::Answered { key, result });
        }
        Outcome::Completed(stored) => {
            tell(Event::Answered { key, result: String::from_utf8_lossy(stored.bytes()).into() });
        }
        Outcome::InProgress(_) => std::thread::sleep(Duration::from_millis(1)),
        other => tell(Event::Fault(format!("key {key} got {other:?}"))),
    }
    Ok(())
}

fn transfer(bank: &Tenant) -> onceward::Result<()> {
    let number = recent_number(Duration::from_millis(5));
    match bank::transfer(bank, number) {
        Ok(was_made) => tell(Event::Transferred { number, was_made }),
        Err(error) if error.to_string().contains("repeat the call") => {
            assert!(error.kind() == ErrorKind::Unavailable && !error.may_have_committed());
            tell(Event::ClosureRefused);
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Runs until its input ends, and then closes the store.
pub fn run(directory: &Path) {
    let store = Store::builder().multi_process(true).open(directory).expect("the store opens");
    let [shop, bank] = ["shop", "bank"].map(|name| store.tenant(name).expect("a short name"));
    let (is_closing, own_id) = (&AtomicBool::new(false), &OnceLock::new());
    let repeat = |work: &dyn Fn() -> onceward::Result<()>| {
        while !is_closing.load(SeqCst) {
            work().unwrap_or_else(|error| tell(Event::Fault(format!("{error:?}"))));
            std::thread::sleep(Duration::from_micros(500));
        }
    };
    tell(Event::Opened);
    std::thread::scope(|scope| {
        for hold_ms in HOLDS_MS {
            let shop = &shop;
            scope.spawn(move || repeat(&|| race(shop, hold_ms, own_id)));
        }
        scope.spawn(|| repeat(&|| transfer(&bank)));
        scope.spawn(|| {
            while !is_closing.load(SeqCst) && internal::engine(&store).is_err() {
                std::thread::sleep(Duration::from_millis(2));
            }
            internal::engine(&store).iter().for_each(|_| tell(Event::Hosts));
        });
        std::io::stdin().lines().for_each(drop);
        is_closing.store(true, SeqCst);
    });
    // This write is answered after all earlier ones, such as those that take a claim back.
    let last = store.tenant("last").and_then(|it| it.claim("key", fingerprint()).blocking());
    if let Outcome::Claimed(claim) | Outcome::Recovered(claim) = last.expect("the store works") {
        claim.complete("").blocking().expect("the store works");
    }
    for record in all_pages(|after| shop.unfinished(Duration::ZERO, after)).into_values() {
        let is_own =
            own_id.get() == Some(&Snapshot::from(record.clone()).0.version.token.process());
        if is_own && record.status() == Status::InProgress {
            tell(Event::Fault(format!("{record:?} is open, and its guard is gone")));
        }
    }
    store.close().blocking().expect("the store closes");
}
