//! Processes that were opened with other settings.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use onceward::{Durability, ErrorKind, Keyring, Quota, Store};
use onceward_testkit::{claimed, fingerprint};

use super::{guest, is_guest, join};
use crate::support::*;

#[test]
fn an_opener_without_the_option_is_refused_also_between_two_hosts() {
    let directory = scratch();
    let host = join(&directory);
    assert_eq!(
        directory.path().join("admin.sock").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let refused = Store::open(&directory).unwrap_err();
    assert!(
        refused.kind() == ErrorKind::Locked && refused.to_string().contains("multi_process(true)")
    );
    drop(host);

    // The file of a guest that has not taken over yet.
    let between_hosts =
        std::fs::File::create(directory.path().join("process-00000000000000aa")).unwrap();
    between_hosts.lock().unwrap();
    assert_eq!(Store::open(&directory).unwrap_err().kind(), ErrorKind::Locked);
    tool([&"compact", &directory.path(), &"-y"]).assert_failed(5, "held by");
    between_hosts.unlock().unwrap();
    tool([&"compact", &directory.path(), &"-y", &"--json"]).json();
}

#[test]
fn processes_that_start_together_create_or_migrate_the_store_once() {
    for fixture in [None, Some(1), Some(2)] {
        let directory = scratch();
        for (name, bytes) in fixture.map(crate::fixtures::fixture).map(files_in).unwrap_or_default()
        {
            std::fs::write(directory.path().join(name), bytes).unwrap();
        }
        let stores = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(|| join(&directory))).map(|it| it.join().unwrap())
        });
        assert_eq!(stores.iter().filter(|store| is_guest(store)).count(), 3);
    }
}

#[test]
fn a_store_is_not_migrated_under_a_live_process() {
    let directory = scratch();
    let files = files_in(crate::fixtures::fixture(2));
    files
        .iter()
        .for_each(|(name, bytes)| std::fs::write(directory.path().join(name), bytes).unwrap());
    let earlier = std::fs::File::create(directory.path().join("process-00000000000000aa")).unwrap();
    earlier.lock().unwrap();
    let refused = Store::builder().multi_process(true).open(&directory).unwrap_err();
    assert!(refused.to_string().contains("cannot be migrated while"), "{refused}");
    assert_eq!(files_in(&directory)["journal"], files["journal"]);
}

#[test]
fn a_guest_does_not_join_a_host_that_promises_less_and_waits_for_its_lock() {
    let shared = || Store::builder().multi_process(true);
    let cases = [
        (shared().durability(Durability::ClaimsSynced), shared(), "ClaimsSynced"),
        (shared(), shared().max_result_bytes(32 << 20), "max_result_bytes"),
        (Store::builder().admin_socket(true), shared(), "multi_process(true)"),
        (Store::builder(), shared(), "multi_process(true)"),
    ];
    std::thread::scope(|scope| {
        for (host, guest, cause) in cases {
            scope.spawn(move || {
                let directory = scratch();
                let host = host.open(&directory).unwrap();
                let refused = guest.clone().open(&directory).unwrap_err();
                assert!(
                    refused.kind() == ErrorKind::Locked && refused.to_string().contains(cause),
                    "{refused}"
                );
                scope.spawn(|| (std::thread::sleep(Duration::from_millis(200)), drop(host)));
                assert!(!is_guest(&guest.lock_wait(HOUR).open(&directory).unwrap()));
            });
        }
    });
}

#[test]
fn each_write_carries_its_callers_quotas_and_limits() {
    let builder =
        Store::builder().store_quota(Quota::new().keys(30)).max_transaction_bytes(2 << 20);
    let store = guest(builder.tenant_quota(Quota::new().keys(20)));
    let stored = ["first", "second"].map(|name| {
        let keys = (0..40u8).map(|key| ([key], fingerprint()));
        let claims = store.tenant(name).unwrap().claim_many(keys).blocking().unwrap();
        Vec::from_iter(claims.into_iter().filter(Result::is_ok).map(claimed))
    });
    assert_eq!(stored.each_ref().map(Vec::len), [20, 10]);
    for (claim, (bytes, fits)) in
        stored.into_iter().flatten().zip([(3 << 19, true), (5 << 19, false), (9 << 20, false)])
    {
        let committed =
            claim.complete_with(|tx| tx.put("table", "row", vec![0; bytes]).map(|()| ""));
        assert_eq!(
            committed.blocking().err().map(|it| it.kind()),
            (!fits).then_some(ErrorKind::TooLarge)
        );
    }
}

#[test]
fn a_guest_reads_a_large_table_in_parts() {
    let bank = guest(Store::builder()).tenant("bank").unwrap();
    for row in 0..40u8 {
        let put = claimed(claim(&bank, [row]))
            .complete_with(|tx| tx.put("t", [row], vec![0; 1_000_000]).map(|()| ""));
        put.blocking().unwrap();
    }
    assert_eq!(
        bank.table("t").range(.., usize::MAX).blocking().unwrap_err().kind(),
        ErrorKind::TooLarge
    );
    assert_eq!(bank.table("t").range([30].., usize::MAX).blocking().unwrap().len(), 10);
}

#[test]
fn a_guests_keys_stay_with_it_and_make_the_store_one_that_encrypts() {
    let directory = scratch();
    let host = join(&directory);
    let builder = Store::builder().multi_process(true).encryption(Keyring::new([7; 32]));
    let guest = builder.open(&directory).unwrap();
    let put = claimed(claim(&guest.tenant("shop").unwrap(), "key"))
        .complete_with(|tx| tx.put("cards", "alice", "4242 4242").map(|()| "card 4242"));
    put.blocking().unwrap();
    for key in ["key", "new"] {
        assert_eq!(
            claim(&host.tenant("shop").unwrap(), key).unwrap_err().kind(),
            ErrorKind::Encryption
        );
    }
    drop((guest, host));
    assert_eq!(
        Store::open(&directory).unwrap().health().blocking().unwrap_err().kind(),
        ErrorKind::Encryption
    );
    assert!(files_in(&directory).values().all(|file| !file.windows(5).any(|it| it == b" 4242")));
}

#[test]
fn a_guest_that_takes_over_syncs_as_much_as_the_host_before_it() {
    let directory = scratch();
    let host = join(&directory);
    let relaxed = Store::builder().multi_process(true).durability(Durability::Relaxed(HOUR));
    let next = relaxed.open(&directory).unwrap();
    drop(host);
    eventually(|| !is_guest(&next));
    assert!(join(&directory).stats().blocking().unwrap().synced);
}
