//! A store with known contents, to damage and read again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use onceward::{Error, ErrorKind, Result, Status, Store, internal};
use onceward_engine::{Progress, Salvaged, Task, Threads, hush_redb_panics, salvage};

use crate::dice::Dice;
use crate::disk::SimDisk;
use crate::model::View;
use crate::{SimClock, claimed, fingerprint, poll_once, small_config};

const KEYS: usize = 120;
/// The starts of the names of the files that hold data.
pub const FILE_KINDS: [&str; 3] = ["journal", "catalog", "results-"];

/// How the specimen's last process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// In good order: everything is in the archive.
    Closed,
    /// Killed while idle: the last third of its keys is in the journal only.
    Killed,
}

/// A store in every state, and the answers that it must give.
pub struct Specimen {
    /// Its disk. Fork it before you damage it.
    pub disk: SimDisk,
    /// The disk as it was in an earlier opening.
    pub older: SimDisk,
    clock: Arc<SimClock>,
    answers: Vec<(Option<View>, Option<Vec<u8>>)>,
}

/// What a damaged store did. Anything else is a panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Every answer was right.
    Unharmed,
    /// It refused to open.
    Refused,
    /// Some answers were errors, and the rest were right.
    SomeErrors,
}

/// Drives a call on a store without threads to its end.
pub fn finish<T, E: From<onceward::Error>>(
    store: &Store,
    call: impl IntoFuture<Output = Result<T, E>, IntoFuture: Unpin>,
) -> Result<T, E> {
    let (mut call, engine) = (call.into_future(), internal::engine(store)?);
    for _ in 0..1000 {
        if let std::task::Poll::Ready(result) = poll_once(&mut call) {
            return result;
        }
        // A failed step also fails the call.
        let _ = (engine.run(Task::Deferred), engine.run(Task::Flush));
    }
    panic!("a call hangs");
}

impl Specimen {
    /// Builds one.
    pub fn new(ending: Ending) -> Self {
        let disk = SimDisk::new(0);
        let mut specimen =
            Self { older: disk.fork(), disk, clock: Arc::default(), answers: Vec::new() };
        for third in 0..3 {
            specimen.older = specimen.disk.fork();
            let store = specimen.open(&specimen.disk).expect("a healthy store");
            (third * KEYS / 3..(third + 1) * KEYS / 3)
                .try_for_each(|key| write_key(&store, key))
                .expect("a healthy store");
            if third == 2 && ending == Ending::Killed {
                let engine = internal::engine(&store).expect("embedded");
                engine
                    .run(Task::Flush)
                    .and_then(|()| engine.run(Task::Seal))
                    .expect("a healthy store");
                specimen.disk.kill();
            }
        }
        let store = specimen.open(&specimen.disk.fork()).expect("a healthy store");
        specimen.answers =
            (0..KEYS + 8).map(|key| read_key(&store, key).expect("a healthy store")).collect();
        specimen
    }

    /// Opens a copy of it, without threads.
    pub fn open(&self, disk: &SimDisk) -> Result<Store> {
        internal::open_in(&Store::builder().max_result_bytes(40_000), disk, |config| {
            small_config(config);
            (config.journal_bytes, config.reserve_bytes) = (512 << 10, 0);
            (config.threads, config.clock, config.seed) =
                (Threads::Manual, self.clock.clone(), Some(disk.operations()));
        })
    }

    /// Reads every key of a damaged copy, writes to it, and reads again.
    pub fn examine(&self, disk: &SimDisk) -> Verdict {
        let is_damage = |error: Error| assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
        let Ok(store) = self.open(disk).map_err(is_damage) else { return Verdict::Refused };
        let mut verdict = Verdict::Unharmed;
        for round in 0..2 {
            for (key, expected) in self.answers.iter().enumerate() {
                match read_key(&store, key).map_err(is_damage) {
                    Ok(found) => assert_eq!(found, *expected, "key {key}"),
                    Err(()) => verdict = Verdict::SomeErrors,
                }
            }
            // Damage to redb's allocator would show only once pages are reused.
            let wrote = (0..6).try_for_each(|key| write_key(&store, 1000 + round * 6 + key));
            if wrote
                .and_then(|()| internal::engine(&store)?.run(Task::Sweep))
                .map_err(is_damage)
                .is_err()
            {
                verdict = Verdict::SomeErrors;
            }
        }
        verdict
    }

    /// Salvages a damaged copy. The new store must give no wrong result, and lack nothing unless
    /// the report admits a loss. Returns the report, and how many answers are missing or stale.
    pub fn salvage(&self, disk: &SimDisk) -> (Salvaged, usize) {
        let copy = SimDisk::new(0);
        let report = salvage(
            disk.clone(),
            &copy,
            crate::actions::small_salvage_config(),
            &(Arc::new(|_, _| {}) as Progress),
        );
        let report = report.expect("a salvage reports damage, and does not fail of it");
        let store = self.open(&copy).expect("a salvaged store opens");
        let mut lacking = 0;
        for (key, expected) in self.answers.iter().enumerate() {
            let found = read_key(&store, key).expect("a salvaged store is whole");
            if found != *expected {
                assert!(!report.losses.is_empty(), "key {key} was lost without a word");
                let is_finished = matches!(
                    found.0.as_ref().map(View::status),
                    Some(Status::Completed | Status::Failed)
                );
                assert!(!is_finished || found.0 == expected.0, "key {key} has a wrong result");
                assert!(found.1.is_none() || found.1 == expected.1, "row {key} is wrong");
                lacking += 1;
            }
        }
        (report, lacking)
    }

    /// A copy with several kinds of damage at once.
    pub fn mangled(&self, dice: &mut Dice, kinds: &[&str]) -> SimDisk {
        let (disk, kind) = (self.disk.fork(), dice.pick(kinds));
        let name = &pick_file(&disk, kind, dice);
        let mut bytes = disk.contents(name);
        let used = used_offsets(&bytes);
        for _ in 0..1 + dice.below(3) {
            let (at, from) = (used[dice.below(used.len())], used[dice.below(used.len())]);
            let length = (1 + dice.below(16)).min(bytes.len() - at.max(from));
            match dice.below(4) {
                0 => bytes[at] ^= 1 << dice.below(8),
                1 => bytes[at..][..length].fill_with(|| dice.below(256) as u8),
                2 => bytes.copy_within(from..from + length, at),
                _ => bytes[at / 512 * 512..][..512].fill(dice.pick(&[0, 0xff])),
            }
        }
        match dice.below(16) {
            15 => disk.replace(name, None),
            14 if self.older.names().contains(name) => {
                disk.replace(name, Some(&self.older.contents(name)))
            }
            13 => disk.replace(name, Some(&bytes[..dice.below(bytes.len())])),
            _ => disk.replace(name, Some(&bytes)),
        }
        disk
    }
}

fn pick_file(disk: &SimDisk, kind: &str, dice: &mut Dice) -> String {
    let mut names = disk.names();
    names.retain(|name| name.starts_with(kind));
    names.swap_remove(dice.below(names.len()))
}

/// Offsets in stretches that are not all zero. A flip elsewhere is too easy to survive.
fn used_offsets(bytes: &[u8]) -> Vec<usize> {
    let stretches = bytes
        .chunks_exact(32)
        .enumerate()
        .filter(|(_, stretch)| stretch.iter().any(|&byte| byte != 0));
    stretches.flat_map(|(index, _)| index * 32..(index + 1) * 32).collect()
}

fn write_key(store: &Store, key: usize) -> Result<()> {
    let tenant = store.tenant(["a", "b"][key % 2])?;
    let ttl = Duration::from_secs(3600 * (1 + key as u64 % 7));
    let claim = claimed(Ok(finish(store, tenant.claim(key.to_string(), fingerprint()).ttl(ttl))?));
    let result = format!("result {key};").repeat(if key % 40 == 5 { 1700 } else { 2 });
    match key % 5 {
        0 => finish(store, claim.complete(result)),
        1 => finish(store, claim.fail(result)),
        2 => finish(store, claim.save_progress(result)),
        3 => finish(store, claim.release()),
        _ => finish(
            store,
            claim
                .complete_with(move |tx| tx.put("rows", key.to_string(), &result).map(|()| result)),
        )
        .map(drop),
    }
}

fn read_key(store: &Store, key: usize) -> Result<(Option<View>, Option<Vec<u8>>)> {
    let tenant = store.tenant(["a", "b"][key % 2])?;
    let record = finish(store, tenant.get(key.to_string()))?;
    Ok((record.as_ref().map(View::of), tenant.table("rows").get(key.to_string()).blocking()?))
}

/// Flips one bit at a time in stores that no process has open, and counts the verdicts.
pub fn flip_bits(seed: u64, flips: u64) -> BTreeMap<Verdict, u64> {
    hush_redb_panics();
    let specimens = [Ending::Closed, Ending::Killed].map(Specimen::new);
    let used = specimens.each_ref().map(|Specimen { disk, .. }| {
        let offsets = |name: String| (name.clone(), used_offsets(&disk.contents(&name)));
        disk.names().into_iter().map(offsets).collect::<BTreeMap<_, _>>()
    });
    let mut verdicts = BTreeMap::new();
    for seed in seed..seed + flips {
        let mut dice = Dice::seeded(seed);
        let (which, kind) = (dice.below(2), FILE_KINDS[dice.pick(&[0, 1, 1, 2, 2])]);
        let disk = specimens[which].disk.fork();
        let file = pick_file(&disk, kind, &mut dice);
        let offsets = &used[which][&file];
        let offset = offsets[dice.below(offsets.len())];
        // Half go to the front of a page, where redb keeps its counts, offsets and pointers.
        let offset = if dice.one_in(2) { offset / 4096 * 4096 + dice.below(128) } else { offset };
        disk.flip(&file, offset, 1 << dice.below(8));
        let examined = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            specimens[which].examine(&disk)
        }));
        let verdict = examined
            .unwrap_or_else(|_| panic!("replay with: cargo simulate --seed {seed} --bit-flips 1"));
        *verdicts.entry(verdict).or_default() += 1;
    }
    verdicts
}
