//! Random sequences of calls, clock moves and reopenings, on real files, against the model.

use std::time::Duration;

use onceward::{Claim, ErrorKind, Fingerprint, ManualClock, Outcome, Store, internal};
use onceward_engine::fs::OsDirectory;
use onceward_testkit::model::{ABANDONED_TTL, Ask, Deed, Heard, Key, OwnerId, View};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::scratch;

const KEYS: usize = 6;

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[derive(Clone, Debug)]
enum Operation {
    Claim { key: usize, other_request: bool, ttl_secs: u64, lease_secs: Option<u64> },
    Act(prop::sample::Index, Deed),
    Advance(u64),
    Sweep,
    Reopen,
}

fn any_operation() -> impl Strategy<Value = Operation> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..20);
    let deed = prop_oneof![
        bytes().prop_map(Deed::Complete),
        bytes().prop_map(Deed::Fail),
        bytes().prop_map(Deed::Progress),
        Just(Deed::Renew),
        Just(Deed::Release),
        Just(Deed::Vanish),
    ];
    let claim = (0..KEYS, prop::bool::weighted(0.1), 1..60u64, prop::option::of(1..20u64));
    prop_oneof![
        8 => claim.prop_map(|(key, other_request, ttl_secs, lease_secs)| Operation::Claim { key, other_request, ttl_secs, lease_secs }),
        8 => (any::<prop::sample::Index>(), deed).prop_map(|(holder, deed)| Operation::Act(holder, deed)),
        3 => prop_oneof![1..30u64, 590..610u64].prop_map(Operation::Advance),
        2 => Just(Operation::Sweep),
        1 => Just(Operation::Reopen),
    ]
}

/// Returns the claim if it is still open.
fn act(claim: Claim, deed: Deed) -> (Option<onceward::Result<()>>, Option<Claim>) {
    match deed {
        Deed::Complete(bytes) => (Some(claim.complete(bytes).blocking()), None),
        Deed::Fail(bytes) => (Some(claim.fail(bytes).blocking()), None),
        Deed::Release => (Some(claim.release().blocking()), None),
        Deed::Progress(bytes) => (Some(claim.save_progress(bytes).blocking()), Some(claim)),
        Deed::Renew => (Some(claim.renew().blocking()), Some(claim)),
        Deed::Vanish => (None, None),
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn the_store_agrees_with_the_model(operations in prop::collection::vec(any_operation(), 1..120), colliding: bool) {
        let (directory, clock) = (scratch(), ManualClock::new());
        let builder = Store::builder().clock(clock.clone()).abandoned_ttl(ABANDONED_TTL);
        let open = || {
            internal::open_in(&builder, &OsDirectory::new(directory.path()), |config| {
                onceward_testkit::small_config(config);
                config.hash_mask = if colliding { 1 } else { u64::MAX };
            })
        };
        let (mut store, mut keys, mut holders) = (open()?, vec![Key::default(); KEYS], Vec::new());
        let tenant = |store: &Store, key: usize| store.tenant(["a", "b"][key % 2]);
        for (serial, operation) in (0..).zip(operations) {
            match operation {
                Operation::Claim { key, other_request, ttl_secs, lease_secs } => {
                    let (ttl, lease) = (Duration::from_secs(ttl_secs), lease_secs.map(Duration::from_secs));
                    let ask = Ask { owner: OwnerId(serial), fingerprint: Fingerprint::of([other_request.into()]), ttl, lease };
                    let call = tenant(&store, key)?.claim([key as u8 / 2], ask.fingerprint).ttl(ttl);
                    let outcome = lease.into_iter().fold(call, |call, lease| call.lease(lease)).blocking()?;
                    prop_assert_eq!(Heard::of(&outcome), keys[key].claim(ask, clock.now()));
                    if let Outcome::Claimed(claim) | Outcome::Recovered(claim) = outcome {
                        holders.push((key, ask.owner, claim));
                    }
                }
                Operation::Act(..) if holders.is_empty() => {}
                Operation::Act(index, deed) => {
                    let (key, owner, claim) = holders.swap_remove(index.index(holders.len()));
                    let expected = keys[key].act(owner, &deed, clock.now()).then_some(()).ok_or(ErrorKind::ClaimLost);
                    let (answer, still_open) = act(claim, deed);
                    prop_assert!(answer.is_none_or(|answer| answer.map_err(|error| error.kind()) == expected));
                    holders.extend(still_open.map(|claim| (key, owner, claim)));
                }
                Operation::Advance(seconds) => clock.advance(Duration::from_secs(seconds)),
                Operation::Sweep => _ = store.sweep().blocking()?,
                Operation::Reopen => {
                    let closed = store.close().timeout(Duration::ZERO).blocking();
                    prop_assert_eq!(closed.is_ok(), holders.is_empty());
                    holders.clear();
                    store = open()?;
                    keys.iter_mut().for_each(|key| key.restart(clock.now()));
                }
            }
            for (key, model) in keys.iter_mut().enumerate() {
                let record = tenant(&store, key)?.get([key as u8 / 2]).blocking()?;
                prop_assert_eq!(record.as_ref().map(View::of), model.view(clock.now()));
            }
        }
    }
}
