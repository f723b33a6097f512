//! Stores that released versions wrote. They must open for ever, so they are never written again.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use onceward::{
    Fingerprint, ManualClock, Outcome, Record, Result, Status, Store, Tenant, internal,
};
use onceward_engine::fs::{Directory, MemoryDirectory, OsDirectory};
use onceward_engine::{FORMAT_VERSION, Task, Threads};
use onceward_testkit::{claimed, fingerprint, recovered};
use serde::Serialize;
use serde::de::DeserializeOwned;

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
        move || while internal::engine(&flusher).unwrap().run(Task::Flush).is_ok() {},
    );
    for place in ["archived", "journaled"] {
        internal::engine(&store)?.run(Task::Checkpoint)?;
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

#[test]
fn unfinished_keys_of_earlier_formats_keep_their_downstream_keys_and_lose_their_expiry()
-> Result<()> {
    for (version, place, key, downstream_key) in [
        (1, "archived", "abandoned", "e62d76f8-9f4f-8189-84ad-803a889ee19f"),
        (1, "journaled", "open", "c69bec4c-63cc-83d4-b9bf-8a55c5d58b60"),
        (2, "archived", "open", "370c176a-9b86-8a7e-be5b-2549582e48f8"),
        (2, "journaled", "abandoned", "65fb2d2e-a138-8839-8fa2-27666b4345b3"),
    ] {
        let files = MemoryDirectory::over(OsDirectory::read_only(fixture(version)));
        let tenant = open(&files, Threads::Own)?.tenant(place)?;
        assert_eq!(tenant.get(key).blocking()?.unwrap().expires_at(), None);
        assert_eq!(recovered(claim(&tenant, key)).downstream_key(), downstream_key);
    }
    Ok(())
}

/// Resumes the order that format 2 left with its step `charge` done and its step `mail` cut off.
/// Returns the value of the first, and the downstream key of the second.
pub fn resume_order<T: Serialize + DeserializeOwned>(tenant: &Tenant, key: &str) -> (T, String) {
    let order = tenant.run(key, "book", async |attempt| {
        assert_eq!(attempt.progress(), Some(&b"half"[..]));
        let charge = attempt.step("charge", async |_| Err::<T, _>("it ran again".into())).await?;
        Ok((charge, attempt.step("mail", async |key| Ok(key)).await?))
    });
    order.operation("order").resume().blocking().unwrap().value
}

/// `keys` has the downstream keys that the release gave the two steps, in the tenants `plain` and
/// `encrypted`.
pub fn check_records_of_format_2(store: &Store, keys: [[&str; 2]; 2]) {
    #[derive(Serialize)]
    struct Renamed {
        cents: u32,
    }
    for (tenant, [charge, mail]) in ["plain", "encrypted"].into_iter().zip(keys) {
        let tenant = store.tenant(tenant).unwrap();
        assert_eq!(tenant.get("steps").blocking().unwrap().unwrap().label(), Some("order"));
        assert_eq!(resume_order(&tenant, "steps"), (charge.to_owned(), mail.to_owned()));
        let typed = tenant.run("typed", &Renamed { cents: 10 }, async |_| Ok(0));
        assert_eq!(typed.blocking().unwrap().value, 7);
    }
}

/// The export is of the same records as the rows on PostgreSQL.
pub const STEP_KEYS_ON_POSTGRES: [[&str; 2]; 2] = [
    ["99e467d0-2ea5-8847-a7e8-a25e041ad7d2", "6774cc0f-ba39-8442-bba7-75b62ac1e8ab"],
    ["7e961c05-7db8-8aac-b52f-39540c7b5660", "8ab2bd31-2c0b-8942-9871-55a9471e0bd7"],
];

#[test]
fn an_export_of_format_2_is_imported_whole() -> Result<()> {
    let directory = scratch();
    tool([&"import", &directory.path(), &in_fixtures("export-2.jsonl"), &"--json"]).json();
    let store = crate::encryption::with_key([1; 32]).open(&directory)?;
    check_records_of_format_2(&store, STEP_KEYS_ON_POSTGRES);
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

/// All that formats after the first added to a record.
#[test]
#[ignore = "run once for each new format version"]
fn write_the_encrypted_fixture_of_this_format() -> Result<()> {
    let path = in_fixtures(&format!("format-{FORMAT_VERSION}-encrypted"));
    assert!(!path.exists(), "a released fixture is never replaced");
    let tenant = open_encrypted(&OsDirectory::new(path))?.tenant("shop")?;
    let with_row = tenant.claim("completed", fingerprint()).label("a label");
    with_row.atomically(|tx| tx.put("accounts", "alice", "90").map(|()| "yes")).blocking()?;
    claimed(claim(&tenant, "failed")).fail("no").blocking()?;
    internal::turn_away(claimed(claim(&tenant, "turned away"))).blocking()?;
    complete(&tenant, "forgotten", "");
    tenant.forget("forgotten").blocking()?;
    tenant.run("typed", &Charge, async |_| Ok(7)).blocking().unwrap();
    let cut_off = tenant.run("given up", "book", async |attempt| {
        attempt.save_progress("half").await?;
        attempt.step("charge", async |_| Ok(7)).await?;
        attempt.step("mail", async |_| Err::<(), _>("down".into())).await
    });
    assert!(cut_off.operation("order").store_request().blocking().is_err());
    tenant.reconciler().max_attempts(1).next_blocking().map(drop)
}

#[derive(Serialize)]
struct Charge;

#[test]
fn the_encrypted_fixture_of_each_format_opens_whole() -> Result<()> {
    for (version, mail_key) in
        [(2, "386cfe1f-de47-8310-be56-0280d239d860"), (3, "ac4df6af-cfa9-8822-8e2e-70650edd4e64")]
    {
        let files = OsDirectory::read_only(in_fixtures(&format!("format-{version}-encrypted")));
        let store = open_encrypted(&MemoryDirectory::over(files))?;
        let tenant = store.tenant("shop")?;
        let read = |key| tenant.get(key).blocking().unwrap().unwrap();
        let [completed, failed, given_up] = ["completed", "failed", "given up"].map(read);
        assert_eq!((completed.label(), completed.result()), (Some("a label"), Some(&b"yes"[..])));
        assert_eq!((failed.status(), failed.result()), (Status::Failed, Some(&b"no"[..])));
        assert_eq!(tenant.table("accounts").get("alice").blocking()?.unwrap(), b"90");
        assert_eq!(given_up.request(), Some(&b"\"book\""[..]));
        let steps = given_up.steps().into_iter().map(|step| (step.name, step.json));
        assert_eq!(
            Vec::from_iter(steps),
            [("charge".into(), Some("7".into())), ("mail".into(), None)]
        );
        let stored = internal::Snapshot::from(given_up).0;
        assert_eq!(stored.result_form(), Some(onceward_core::ResultForm::Typed));
        assert!(stored.reconciled().is_given_up);
        assert_eq!(resume_order(&tenant, "given up"), (7, mail_key.to_owned()));
        if version >= 3 {
            assert_eq!(read("turned away").status(), Status::TurnedAway);
            let exported = store.export(None).blocking()?.records;
            assert!(exported.iter().any(|record| record.status() == Status::Forgotten));
            let typed = internal::Snapshot::from(read("typed")).0;
            assert!(typed.extras.unwrap().encrypted_details.is_some());
            assert!(tenant.run("typed", &Charge, async |_| Ok(0)).blocking().unwrap().replayed);
        }
    }
    Ok(())
}
