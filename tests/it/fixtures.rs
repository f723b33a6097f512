//! Stores that released versions wrote. They must open for ever, so they are never written again.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use onceward::{Fingerprint, ManualClock, Outcome, Record, Result, Status, Store, internal};
use onceward_engine::fs::{Directory, MemoryDirectory, OsDirectory};
use onceward_engine::{FORMAT_VERSION, Step, Threads};
use onceward_testkit::{claimed, fingerprint, recovered};

use crate::support::*;

pub fn fixture(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/format-{version}"))
}

fn written_at() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_000_000)
}

pub fn open(directory: &dyn Directory, threads: Threads) -> Result<Store> {
    let builder = Store::builder().clock(ManualClock::starting_at(written_at()));
    internal::open_in(&builder, directory, |config| {
        (config.journal_bytes, config.reserve_bytes, config.threads) = (160 << 10, 0, threads);
    })
}

fn large() -> Vec<u8> {
    (0..20_000u32).map(|index| (index % 251) as u8).collect()
}

fn in_parts() -> Fingerprint {
    Fingerprint::builder().part("a").part("b").finish()
}

/// Each state twice: in the archive, and in the journal of a process that never closed the store.
#[test]
#[ignore = "run once for each new format version"]
fn write_the_fixture_of_this_format() -> Result<()> {
    assert!(!fixture(FORMAT_VERSION).exists(), "a released fixture is never replaced");
    let store = open(&OsDirectory::new(fixture(FORMAT_VERSION)), Threads::Manual)?;
    // Flushes in place of the engine's threads, which would also checkpoint.
    let flusher = store.clone();
    std::thread::spawn(
        move || while internal::engine(&flusher).unwrap().step(Step::Flush).is_ok() {},
    );
    for place in ["archived", "journaled"] {
        internal::engine(&store)?.step(Step::Checkpoint)?;
        let tenant = store.tenant(place)?;
        let new = |key: &str| claimed(claim(&tenant, key));
        new("completed").complete("yes").blocking()?;
        new("failed").fail("no").blocking()?;
        new("large").complete(large()).blocking()?;
        new("released").release().blocking()?;
        new("abandoned").save_progress("half").blocking()?;
        std::mem::forget(new("open"));
        std::mem::forget(claimed(tenant.claim("leased", in_parts()).lease(HOUR).blocking()));
        new("with rows")
            .complete_with(|tx| tx.put("accounts", "alice", "90").map(|()| "moved"))
            .blocking()?;
        tenant.run("typed", &(1, "a"), async |_| Ok(7)).blocking().unwrap();
        let imported = Record::completed(place, "imported", "old", written_at() + 24 * HOUR * 365)?;
        store.import([imported]).blocking()?;
    }
    Ok(())
}

#[test]
fn a_store_of_each_format_opens_whole() -> Result<()> {
    for version in 1..=FORMAT_VERSION {
        let store =
            open(&MemoryDirectory::over(OsDirectory::read_only(fixture(version))), Threads::Own)?;
        assert_eq!(store.stats().blocking()?.usage.keys, 18);
        for place in ["archived", "journaled"] {
            let tenant = store.tenant(place)?;
            let read = |key| tenant.get(key).blocking().unwrap().unwrap();
            let completed = read("completed");
            assert_eq!(
                (completed.created_at(), completed.expires_at()),
                (written_at(), Some(written_at() + 24 * HOUR))
            );
            assert!(
                matches!(claim(&tenant, "completed")?, Outcome::Completed(stored) if stored.bytes() == b"yes")
            );
            assert!(
                matches!(claim(&tenant, "failed")?, Outcome::Failed(stored) if stored.bytes() == b"no")
            );
            assert_eq!(result_of(&tenant, "large"), Some(large()));
            assert!(tenant.get("released").blocking()?.is_none());
            assert_eq!(recovered(claim(&tenant, "abandoned")).progress(), Some(&b"half"[..]));
            assert_eq!(
                (read("open").status(), read("open").fingerprint()),
                (Status::Abandoned, Some(fingerprint()))
            );
            assert_eq!(recovered(tenant.claim("leased", in_parts()).blocking()).attempt(), 2);
            assert_eq!(result_of(&tenant, "with rows").unwrap(), b"moved");
            assert_eq!(tenant.table("accounts").get("alice").blocking()?.unwrap(), b"90");
            assert_eq!(
                tenant.run("typed", &(1, "a"), async |_| Ok(0)).blocking().unwrap().value,
                7
            );
            assert_eq!(
                (read("imported").fingerprint(), read("imported").result()),
                (None, Some(&b"old"[..]))
            );
        }
    }
    Ok(())
}

fn in_fixtures(name: &str) -> PathBuf {
    fixture(1).with_file_name(name)
}

#[test]
fn a_row_of_format_1_that_looks_like_ciphertext_is_migrated_and_salvaged_as_it_is() -> Result<()> {
    let marked = [&b"\0onceward value\0\x01"[..], &[7; 60]].concat();
    let source = || OsDirectory::read_only(in_fixtures("format-1-marked-rows"));
    let salvaged = MemoryDirectory::default();
    let no_progress: onceward_engine::Progress = std::sync::Arc::new(|_, _| {});
    onceward_engine::salvage(source(), &salvaged, Default::default(), &no_progress)?;
    for directory in [MemoryDirectory::over(source()), salvaged] {
        let table = open(&directory, Threads::Own)?.tenant("bank")?.table("values");
        let expected = ["archived", "journaled"].map(|key| (key.into(), marked.clone()));
        assert_eq!(table.range(.., 9).blocking()?, expected);
    }
    Ok(())
}

fn open_encrypted(directory: &dyn Directory) -> Result<Store> {
    let builder =
        crate::encryption::with_key([1; 32]).clock(ManualClock::starting_at(written_at()));
    internal::open_in(&builder, directory, |config| {
        (config.journal_bytes, config.reserve_bytes) = (160 << 10, 0);
    })
}

/// All that format 2 added to a record.
#[test]
#[ignore = "run once"]
fn write_the_encrypted_fixture() -> Result<()> {
    let path = in_fixtures("format-2-encrypted");
    assert!(!path.exists(), "a released fixture is never replaced");
    let tenant = open_encrypted(&OsDirectory::new(path))?.tenant("shop")?;
    let with_row = tenant.claim("completed", fingerprint()).label("a label");
    with_row.atomically(|tx| tx.put("accounts", "alice", "90").map(|()| "yes")).blocking()?;
    claimed(claim(&tenant, "failed")).fail("no").blocking()?;
    let cut_off = tenant.run("given up", "book", async |attempt| {
        attempt.save_progress("half").await?;
        attempt.step("charge", async |_| Ok(7)).await?;
        attempt.step("mail", async |_| Err::<(), _>("down".into())).await
    });
    assert!(cut_off.operation("order").store_request().blocking().is_err());
    tenant.reconciler().max_attempts(1).next_blocking().map(drop)
}

#[test]
fn the_encrypted_fixture_opens_whole() -> Result<()> {
    let files = OsDirectory::read_only(in_fixtures("format-2-encrypted"));
    let tenant = open_encrypted(&MemoryDirectory::over(files))?.tenant("shop")?;
    let [completed, failed, given_up] =
        ["completed", "failed", "given up"].map(|key| tenant.get(key).blocking().unwrap().unwrap());
    assert_eq!((completed.label(), completed.result()), (Some("a label"), Some(&b"yes"[..])));
    assert_eq!((failed.status(), failed.result()), (Status::Failed, Some(&b"no"[..])));
    assert_eq!(tenant.table("accounts").get("alice").blocking()?.unwrap(), b"90");
    assert_eq!(
        (given_up.request(), given_up.progress()),
        (Some(&b"\"book\""[..]), Some(&b"half"[..]))
    );
    let steps = given_up.steps().into_iter().map(|step| (step.name, step.json));
    assert_eq!(Vec::from_iter(steps), [("charge".into(), Some("7".into())), ("mail".into(), None)]);
    let stored = internal::Snapshot::from(given_up).0;
    assert_eq!(stored.result_form(), Some(onceward_core::ResultForm::Typed));
    assert!(stored.extras.unwrap().is_reported);
    Ok(())
}
