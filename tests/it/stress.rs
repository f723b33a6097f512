//! Real threads race on a few keys while checkpoints and sweeps run. Each key's history must be
//! one chain of owners.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use onceward::{Outcome, Store, Tenant, internal};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{fingerprint, small_config};

use crate::support::rounds;

const KEYS_IN_PLAY: u64 = 12;

/// What a caller saw between two ticks of a shared counter.
#[derive(Debug)]
struct Event {
    key: u64,
    began: u64,
    answered: u64,
    what: What,
}

#[derive(Debug, PartialEq)]
enum What {
    Owned {
        attempt: u32,
        inherited: Option<Vec<u8>>,
        saved: Option<Vec<u8>>,
        leaving: u64,
        end: End,
    },
    Replayed(Vec<u8>),
    Busy,
}

#[derive(Debug, PartialEq)]
enum End {
    Completed(Vec<u8>, u64),
    Released,
    Dropped,
}

fn one_call(tenant: &Tenant, key: u64, ticks: &AtomicU64, rng: &mut fastrand::Rng) -> Event {
    let tick = || ticks.fetch_add(1, SeqCst);
    let (began, call) = (
        tick(),
        tenant.claim(key.to_be_bytes(), fingerprint()).wait(Duration::from_millis(rng.u64(..2))),
    );
    let outcome =
        if rng.bool() { call.blocking() } else { internal::block_on(call.into_future()) }.unwrap();
    let answered = tick();
    let what = match outcome {
        Outcome::Claimed(claim) | Outcome::Recovered(claim) => {
            let (attempt, inherited, unique) = (
                claim.attempt(),
                claim.progress().map(Vec::from),
                began.to_be_bytes().repeat(rng.usize(1..200)),
            );
            let saved = (rng.u8(..4) == 0)
                .then(|| claim.save_progress(&unique).blocking().map(|()| unique.clone()).unwrap());
            let leaving = tick();
            let end = match rng.u8(..8) {
                0 => claim
                    .complete(&unique)
                    .blocking()
                    .map(|()| End::Completed(unique, tick()))
                    .unwrap(),
                1..5 => claim.release().blocking().map(|()| End::Released).unwrap(),
                _ => End::Dropped,
            };
            What::Owned { attempt, inherited, saved, leaving, end }
        }
        Outcome::Completed(stored) => What::Replayed(stored.bytes().into()),
        Outcome::InProgress(_) => What::Busy,
        other => panic!("{other:?}"),
    };
    Event { key, began, answered, what }
}

fn check_history(events: &[Event]) {
    let (mut next_attempt, mut progress, mut free_since, mut completed) = (1, None, 0, None);
    for event in events {
        let What::Owned { attempt, inherited, saved, leaving, end } = &event.what else { continue };
        assert!(
            event.answered >= free_since && completed.is_none(),
            "two owners at once, or one after the end: {event:?}"
        );
        assert_eq!((*attempt, inherited.as_ref()), (next_attempt, progress), "{event:?}");
        (progress, free_since) = (saved.as_ref().or(progress), *leaving);
        next_attempt = if *end == End::Released && *attempt == 1 && progress.is_none() {
            1
        } else {
            attempt + 1
        };
        if let End::Completed(result, acknowledged) = end {
            completed = Some((result, *leaving, *acknowledged));
        }
    }
    for event in events {
        match (&event.what, completed) {
            (What::Replayed(seen), Some((result, submitted, _))) => {
                assert!(seen == result && event.answered > submitted, "{event:?}")
            }
            (What::Replayed(_), None) => panic!("a replay of nothing: {event:?}"),
            (_, Some((.., acknowledged))) => {
                assert!(event.began < acknowledged, "the result went missing: {event:?}")
            }
            (_, None) => {}
        }
    }
}

#[test]
fn each_keys_history_is_one_chain_of_owners() {
    for hash_mask in [u64::MAX, 0b1111] {
        let store = internal::open_in(&Store::builder(), &SimDisk::new(0), |config| {
            small_config(config);
            config.hash_mask = hash_mask;
        });
        let (store, ticks, done) = (store.unwrap(), AtomicU64::new(0), AtomicBool::new(false));
        let (tenant, noise) = (store.tenant("shop").unwrap(), store.tenant("noise").unwrap());
        let mut events: Vec<Event> = std::thread::scope(|scope| {
            // Short-lived records, so that sweeps delete blocks under the readers.
            scope.spawn(|| {
                for key in (0u8..=255).cycle().take_while(|_| !done.load(SeqCst)) {
                    if let Outcome::Claimed(claim) = noise
                        .claim([key], fingerprint())
                        .ttl(Duration::from_millis(5))
                        .blocking()
                        .unwrap()
                    {
                        claim.complete("noise").blocking().unwrap();
                    }
                    store.sweep().blocking().unwrap();
                }
            });
            let work = |seed| {
                let (tenant, ticks, mut rng) = (&tenant, &ticks, fastrand::Rng::with_seed(seed));
                let call = move |_| {
                    one_call(
                        tenant,
                        ticks.load(SeqCst) / 100 + rng.u64(..KEYS_IN_PLAY),
                        ticks,
                        &mut rng,
                    )
                };
                scope.spawn(move || {
                    (0..rounds("ONCEWARD_STRESS_CALLS", 600)).map(call).collect::<Vec<_>>()
                })
            };
            let joined: Vec<_> = (0..16)
                .map(work)
                .collect::<Vec<_>>()
                .into_iter()
                .map(|worker| worker.join())
                .collect();
            done.store(true, SeqCst);
            joined.into_iter().flat_map(Result::unwrap).collect()
        });
        events.sort_by_key(|event| (event.key, event.answered));
        events.chunk_by(|a, b| a.key == b.key).for_each(check_history);
        let verified = internal::block_on(
            internal::engine(&store).unwrap().verify(std::sync::Arc::new(|_, _| {})),
        )
        .unwrap();
        assert!(verified.records > 100 && store.stats().blocking().unwrap().checkpoints > 20);
    }
}
