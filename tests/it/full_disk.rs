use std::io::Write;
use std::path::PathBuf;

use onceward::{Builder, ErrorKind, ManualClock, Store, Tenant, internal};
use onceward_testkit::disk::SimDisk;
use onceward_testkit::{claimed, recovered};

use crate::support::*;

const RESULT: [u8; 3000] = [7; 3000];

/// Completes new keys until one is refused, and returns that one's number.
fn fill_up(tenant: &Tenant, first: u64) -> u64 {
    for key in first.. {
        match claim(tenant, key.to_be_bytes()) {
            Ok(outcome) => claimed(Ok(outcome)).complete(RESULT).blocking().unwrap(),
            Err(error) => {
                assert_eq!(
                    (error.kind(), error.may_have_committed()),
                    (ErrorKind::StorageFull, false),
                    "{error}"
                );
                assert!(error.to_string().contains("is full"), "{error}");
                return key;
            }
        }
    }
    unreachable!()
}

/// The same, past refusals that last only until the next checkpoint or step of a sweep.
fn fill_up_for_good(store: &Store, mut first: u64) -> u64 {
    loop {
        store.sweep().blocking().unwrap();
        match fill_up(&store.tenant("shop").unwrap(), first) {
            refused if refused == first => return refused,
            refused => first = refused,
        }
    }
}

fn survives_a_full_disk(
    open: &dyn Fn(Builder) -> Store,
    leave_free: &dyn Fn(Option<usize>),
    room_bytes: usize,
) {
    let clock = ManualClock::new();
    let open = || open(Store::builder().ttl(HOUR).clock(clock.clone()));
    let store = open();
    let tenant = store.tenant("shop").unwrap();
    let mut admitted: Vec<_> = (0..20).map(|key| claimed(claim(&tenant, [key]))).collect();
    leave_free(Some(room_bytes));
    let stored = fill_up_for_good(&store, 0);

    assert_eq!(store.health().blocking().unwrap_err().kind(), ErrorKind::StorageFull);
    drop(admitted.pop());
    admitted.into_iter().for_each(|owner| owner.complete(RESULT).blocking().unwrap());
    drop((store, tenant));

    let store = open();
    let tenant = store.tenant("shop").unwrap();
    assert!((0..stored).all(|key| result_of(&tenant, key.to_be_bytes()) == Some(RESULT.into())));
    assert!((0..19).all(|key| result_of(&tenant, [key]).is_some()));
    // The close and the opening may have freed a little.
    let stored = fill_up_for_good(&store, stored);
    assert_eq!(claim(&tenant, [19]).unwrap_err().kind(), ErrorKind::StorageFull);

    clock.advance(HOUR);
    eventually(|| store.health().blocking().is_ok());
    let refused = fill_up_for_good(&store, stored);
    assert!(
        refused - stored > stored / 2,
        "only {} of {stored} records fit again",
        refused - stored
    );

    leave_free(None);
    eventually(|| store.health().blocking().is_ok());
    complete(&tenant, refused.to_be_bytes(), RESULT);
    recovered(claim(&tenant, [19])).complete(RESULT).blocking().unwrap();
}

#[test]
fn on_a_simulated_disk() {
    let disk = SimDisk::new(0);
    let open =
        |builder| internal::open_in(&builder, &disk, onceward_testkit::small_config).unwrap();
    survives_a_full_disk(&open, &|bytes| disk.set_free_bytes(bytes), 4 << 20);
}

#[test]
fn space_that_expiry_frees_never_lures_in_claims_that_the_disk_cannot_hold() {
    for room_kib in (5000..12_000).step_by(700) {
        let (disk, clock) = (SimDisk::new(0), ManualClock::new());
        let builder = Store::builder().ttl(2 * HOUR).clock(clock.clone());
        let open = || internal::open_in(&builder, &disk, onceward_testkit::small_config).unwrap();
        let (store, mut stored) = (open(), 0);
        for free_kib in [room_kib, 500, 0] {
            disk.set_free_bytes(Some(free_kib << 10));
            stored = fill_up_for_good(&store, stored);
            clock.advance(HOUR * u32::from(free_kib > 0));
        }
        drop(store);
        let last = result_of(&open().tenant("shop").unwrap(), (stored - 1).to_be_bytes());
        assert_eq!(last, Some(RESULT.into()), "{room_kib} KiB");
    }
}

#[test]
#[ignore = "needs a small file system in ONCEWARD_SMALL_DISK: see scripts/small-disk.sh"]
fn on_a_real_disk() {
    let root = PathBuf::from(
        std::env::var("ONCEWARD_SMALL_DISK").expect("ONCEWARD_SMALL_DISK is not set"),
    );
    let leave_free = |bytes: Option<usize>| {
        let mut ballast = std::fs::File::create(root.join("ballast")).unwrap();
        let Some(bytes) = bytes else { return };
        assert!(
            (0..4096).any(|_| ballast.write_all(&[0; 1 << 16]).is_err()),
            "the disk is over 256 MiB"
        );
        ballast.set_len(ballast.metadata().unwrap().len() - bytes as u64).unwrap();
    };
    survives_a_full_disk(
        &|builder| builder.open(root.join("store")).unwrap(),
        &leave_free,
        40 << 20,
    );
    std::fs::remove_dir_all(root.join("store")).unwrap();
}
