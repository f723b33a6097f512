//! Cuts a migration and each operator's action off at every I/O operation, with a power cut, a kill,
//! a single fault and a full disk. What is left must open whole.

mod cleaning;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use cleaning::{catalog_rewrite, copying, erasure, recovery};
use onceward::{ErrorKind, ManualClock, Record, Resolution, Result, Store, internal};
use onceward_engine::{Config, FORMAT_VERSION, Progress, Threads, format_version};

use crate::damage::finish;
use crate::disk::{Fault, SimDisk};
use crate::model::View;
use crate::support::OnPanic;
use crate::{claimed, fingerprint, small_config};

/// The time at which the fixtures were written.
const FIXTURE_TIME: Duration = Duration::from_secs(1_798_000_000);
const HOUR: Duration = Duration::from_secs(3600);
/// Is in each result and row of the tenant that is purged.
const SECRET: &[u8] = b"private data";

type Runs = fn() -> u64;

/// Each runs one group of actions, and counts its runs.
pub const ALL: [(&str, Runs); 9] = [
    ("a migration", migration),
    ("a compaction", compaction),
    ("a later backup", later_backup),
    ("a first backup and a salvage", copies),
    ("a purge, an import and a resolve", changes),
    ("an erasure", erasure),
    ("the copying of a mostly dead file", copying),
    ("a rewrite of the catalog", catalog_rewrite),
    ("a recovery of large claims and many rows", recovery),
];

/// Every record and table row of a store.
#[derive(Clone, Debug, Default, PartialEq)]
struct Contents {
    records: BTreeMap<(String, Vec<u8>), View>,
    rows: Vec<(Vec<u8>, Vec<u8>)>,
}

/// Runs stores without threads, at one moment.
struct Bench(ManualClock);

impl Bench {
    fn new() -> Self {
        Self(ManualClock::starting_at(SystemTime::UNIX_EPOCH + FIXTURE_TIME))
    }

    fn configure(&self, config: &mut Config, disk: &SimDisk) {
        small_config(config);
        (config.threads, config.reserve_bytes) = (Threads::Manual, 0);
        (config.clock, config.seed) = (Arc::new(self.0.clone()), Some(disk.operations()));
    }

    fn open(&self, disk: &SimDisk) -> Result<Store> {
        internal::open_in(&Store::builder(), disk, |config| self.configure(config, disk))
    }

    /// Opens a copy of the disk, verifies it and reads all of it.
    fn read(&self, disk: &SimDisk) -> Result<Contents> {
        let disk = disk.fork();
        disk.set_free_bytes(None);
        let (store, mut contents, mut after) = (self.open(&disk)?, Contents::default(), None);
        finish(&store, internal::engine(&store)?.verify(silent()))?;
        loop {
            let page = finish(&store, store.export(after))?;
            let view =
                |record: &Record| ((record.tenant().into(), record.key().into()), View::of(record));
            contents.records.extend(page.records.iter().map(view));
            let Some(next) = page.next else { break };
            after = Some(next);
        }
        for tenant in ["archived", "journaled", "kept", "purged"] {
            contents
                .rows
                .extend(store.tenant(tenant)?.table("accounts").range(.., usize::MAX).blocking()?);
        }
        Ok(contents)
    }

    /// Adds keys in every state to two tenants.
    fn add_keys(&self, store: &Store, keys: std::ops::Range<u32>) -> Result<()> {
        for key in keys {
            let (tenant, text) = [("kept", &b"a result"[..]), ("purged", SECRET)][key as usize % 2];
            let claim = store
                .tenant(tenant)?
                .claim(key.to_string(), fingerprint())
                .ttl(HOUR * (1 + key % 3));
            let (claim, result) = (claimed(finish(store, claim)), text.repeat(100));
            match key % 5 {
                0 => finish(store, claim.save_progress(result))?,
                1 => {
                    _ = finish(
                        store,
                        claim.complete_with(move |tx| {
                            tx.put("accounts", key.to_string(), text).and(Ok(result))
                        }),
                    )?
                }
                _ => finish(store, claim.complete(result))?,
            }
        }
        Ok(())
    }

    fn filled_disk(&self) -> SimDisk {
        let disk = SimDisk::new(0);
        self.open(&disk).and_then(|store| self.add_keys(&store, 0..30)).expect("a healthy disk");
        disk
    }

    /// Runs `action` on copies of `disk` with each kind of fault everywhere, and shows `check` each
    /// disk that is left, with whether the action succeeded. Returns the number of runs.
    fn cut_off(
        &self,
        name: &str,
        disk: &SimDisk,
        action: impl Fn(&SimDisk) -> Result<()>,
        check: impl Fn(&SimDisk, bool),
    ) -> u64 {
        let _hint =
            OnPanic(format!("{name} failed. Replay it with: cargo simulate --seed 0 --actions"));
        let whole = disk.fork();
        action(&whole).expect("a healthy disk");
        check(&whole, true);
        let (operations, mut runs) = (whole.operations() - disk.operations(), 0);
        let mut run = |what: String, strike: &dyn Fn(&SimDisk)| {
            let _hint = OnPanic(format!("With {what}:"));
            let disk = disk.fork();
            disk.reseed(runs);
            strike(&disk);
            let succeeded = action(&disk).is_ok();
            disk.cancel_plan();
            disk.kill();
            check(&disk, succeeded);
            disk.power_cut();
            check(&disk, succeeded);
            runs += 1;
            succeeded
        };
        for operation in 0..operations {
            for fault in [Fault::Halt, Fault::Fail] {
                run(format!("{fault:?} at operation {operation}"), &|disk| {
                    disk.plan(operation, fault)
                });
            }
        }
        let mut free_kib = (0..4096).step_by(4);
        assert!(free_kib.any(|kib| run(format!("{kib} KiB free"), &|disk| {
            disk.set_free_bytes(Some(kib << 10))
        })));
        runs
    }

    /// For an action that changes each key and row by itself.
    fn cut_off_call(&self, name: &str, call: impl Fn(&Store) -> Result<()>) -> u64 {
        let (disk, done) = (self.filled_disk(), self.filled_disk());
        let action = |disk: &SimDisk| self.open(disk).and_then(|store| call(&store));
        action(&done).expect("a healthy disk");
        let [before, after] = [&disk, &done].map(|disk| self.read(disk).expect("a healthy disk"));
        assert_ne!(before, after);
        self.cut_off(name, &disk, action, |disk, succeeded| {
            self.open(&disk.fork()).expect("it opens with the space that it has");
            let found = self.read(disk).expect("it opens");
            assert!(!succeeded || found == after);
            for key in before.records.keys().chain(after.records.keys()).chain(found.records.keys())
            {
                assert!(
                    [&before, &after]
                        .iter()
                        .any(|it| it.records.get(key) == found.records.get(key)),
                    "{key:?}"
                );
            }
            assert!(after.rows.iter().all(|row| found.rows.contains(row)));
            assert!(found.rows.iter().all(|row| before.rows.contains(row)));
        })
    }
}

fn silent() -> Progress {
    Arc::new(|_, _| {})
}

fn files(disk: &SimDisk) -> BTreeMap<String, Vec<u8>> {
    disk.names().into_iter().map(|name| (name.clone(), disk.contents(&name))).collect()
}

fn holds_secret(disk: &SimDisk) -> bool {
    files(disk).values().any(|file| memchr::memmem::find(file, SECRET).is_some())
}

/// A disk with the files of `directory`.
pub fn disk_with_files_of(directory: &Path) -> SimDisk {
    let disk = SimDisk::new(0);
    for name in ["journal", "archive"] {
        disk.replace(name, Some(&std::fs::read(directory.join(name)).expect("a fixture")));
    }
    disk
}

/// Migrates the fixture of format 1. Until it has switched over, its files must not have changed.
pub fn migration() -> u64 {
    let bench = Bench::new();
    let disk = disk_with_files_of(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/format-1"),
    );
    let (expected, old_files) = (bench.read(&disk).expect("a healthy disk"), files(&disk));
    assert_eq!((expected.records.len(), expected.rows.len()), (18, 2));
    // A second crash, early in the opening after the switch-over, must not bring format 1's header back.
    let crash_again = |disk: &SimDisk| {
        for operation in 0..24 {
            let disk = disk.fork();
            disk.reseed(disk.operations() + operation);
            disk.plan(operation, Fault::Halt);
            drop(bench.open(&disk));
            disk.power_cut();
            assert!(
                format_version(&disk) == Some(FORMAT_VERSION)
                    || disk.contents("archive") == old_files["archive"]
            );
        }
    };
    bench.cut_off(
        "a migration",
        &disk,
        |disk| bench.open(disk).map(drop),
        |disk, _| {
            assert_eq!(bench.read(disk).expect("it opens"), expected);
            // Format 1 wipes a directory that lacks these names.
            let now = files(disk);
            assert!(now.contains_key("journal") && now.contains_key("archive"));
            if format_version(&disk.fork()) == Some(FORMAT_VERSION) {
                bench
                    .open(&disk.fork())
                    .expect("a migration that has switched over needs no more space");
                crash_again(disk);
            } else {
                assert!(
                    now["archive"] == old_files["archive"]
                        && now["journal"][8192..] == old_files["journal"][8192..]
                );
            }
        },
    )
}

/// A first backup and a salvage are whole, or are refused untouched.
pub fn copies() -> u64 {
    let bench = Bench::new();
    let source = bench.filled_disk();
    let (expected, store) =
        (bench.read(&source).expect("whole"), bench.open(&source.fork()).expect("whole"));
    let check = |disk: &SimDisk, succeeded: bool| {
        let (copy, before) = (disk.fork(), files(disk));
        copy.set_free_bytes(None);
        match bench.open(&copy).map(drop) {
            Ok(()) => assert!(
                before.is_empty() && !succeeded || bench.read(disk).expect("whole") == expected
            ),
            Err(error) => {
                assert!(
                    !succeeded
                        && error.kind() == ErrorKind::NotAStore
                        && error.to_string().contains("unfinished"),
                    "{error}"
                );
                assert!(files(&copy) == before);
            }
        }
    };
    let backup = |disk: &SimDisk| {
        finish(&store, internal::engine(&store)?.backup(disk.clone(), silent())).map(drop)
    };
    let salvage = |disk: &SimDisk| {
        onceward_engine::salvage(source.fork(), disk, small_salvage_config(), &silent()).map(drop)
    };
    let check_and_repeat = |disk: &SimDisk, succeeded| {
        check(disk, succeeded);
        let again = disk.fork();
        again.set_free_bytes(None);
        backup(&again).expect("a backup can be taken again");
        check(&again, true);
    };
    bench.cut_off("a backup", &SimDisk::new(0), backup, check_and_repeat)
        + bench.cut_off("a salvage", &SimDisk::new(0), salvage, check)
}

/// The settings of a salvage's copy.
pub fn small_salvage_config() -> Config {
    let mut config = Config::default();
    small_config(&mut config);
    config
}

/// A backup into an earlier one leaves the earlier one or the new one.
pub fn later_backup() -> u64 {
    let (bench, earlier) = (Bench::new(), SimDisk::new(0));
    let source = bench.filled_disk();
    let store = bench.open(&source).expect("whole");
    let backup = |disk: &SimDisk| {
        finish(&store, internal::engine(&store)?.backup(disk.clone(), silent())).map(drop)
    };
    backup(&earlier).expect("a healthy disk");
    bench.0.advance(HOUR);
    finish(&store, store.tenant("purged").expect("valid").purge()).expect("a healthy disk");
    bench
        .add_keys(&store, 30..50)
        .and_then(|()| finish(&store, store.sweep()))
        .expect("a healthy disk");
    let [before, after] = [&earlier, &source].map(|disk| bench.read(disk).expect("whole"));
    bench.cut_off("a later backup", &earlier, backup, |disk, succeeded| {
        let found = bench.read(disk).expect("it opens");
        assert!(found == after || found == before && !succeeded);
    })
}

/// A compaction changes no answer, and one that ends leaves no purged byte.
pub fn compaction() -> u64 {
    let bench = Bench::new();
    let disk = bench.filled_disk();
    bench
        .open(&disk)
        .and_then(|store| finish(&store, store.tenant("purged")?.purge()))
        .expect("a healthy disk");
    let expected = bench.read(&disk).expect("whole");
    assert!(holds_secret(&disk));
    let compact = |disk: &SimDisk| {
        let mut config = Config::default();
        bench.configure(&mut config, disk);
        onceward_engine::compact(disk, config, &silent()).map(drop)
    };
    bench.cut_off("a compaction", &disk, compact, |disk, succeeded| {
        assert_eq!(bench.read(disk).expect("it opens"), expected);
        let disk = disk.fork();
        disk.set_free_bytes(None);
        assert!((succeeded || compact(&disk).is_ok()) && !holds_secret(&disk));
    })
}

/// Purging, importing and resolving. The random simulation sweeps.
pub fn changes() -> u64 {
    let bench = Bench::new();
    let imported =
        |key: u8| Record::completed("kept", [key], [key; 2000], bench.0.now() + 1000 * HOUR);
    let records = (0..8).map(imported).collect::<Result<Vec<_>>>().expect("valid records");
    bench.cut_off_call("a purge", |store| finish(store, store.tenant("purged")?.purge()).map(drop))
        + bench.cut_off_call("an import", |store| {
            finish(store, store.import(records.clone())).map(drop)
        })
        + bench.cut_off_call("a resolve", |store| {
            let stuck = finish(store, store.tenant("kept")?.get("0"))?.expect("abandoned");
            finish(store, store.resolve(&stuck, Resolution::Complete(b"settled".into())))
        })
}
