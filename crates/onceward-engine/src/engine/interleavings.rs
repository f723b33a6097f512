//! The real engine under shuttle, which picks a thread at every lock and atomic.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{io, path::Path};

use onceward_core::rules::{self, Action, Request};
use onceward_core::{
    Backend, Caller, Expect, Fingerprint, ManualClock, Record, Result, Span, Submitted, Swap,
    Swapped, TenantName, Token, Usage, Write,
};
use shuttle::future::block_on;
use shuttle::thread;

use crate::fs::{Directory, File, Lock, MemoryDirectory};
use crate::{Config, Durability, Engine, Task, Threads};

const TTL: Span = Span::from_micros(60_000_000);

/// Remembers which of the journal's bytes were synced, and fails a sync on request.
#[derive(Default)]
struct Watch {
    written: parking_lot::Mutex<Vec<u8>>,
    synced_bytes: AtomicU64,
    fail_next_sync: AtomicBool,
}

impl Watch {
    fn is_synced(&self, needle: &[u8]) -> bool {
        self.written.lock()[..self.synced_bytes.load(SeqCst) as usize]
            .windows(needle.len())
            .any(|window| window == needle)
    }
}

struct Watched<T>(T, Arc<Watch>);

impl Directory for Watched<MemoryDirectory> {
    fn path(&self) -> &Path {
        self.0.path()
    }
    fn share(&self) -> Arc<dyn Directory> {
        self.0.share()
    }
    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }
    fn create(&self) -> io::Result<()> {
        self.0.create()
    }
    fn try_lock(&self) -> io::Result<Lock> {
        self.0.try_lock()
    }
    fn list(&self) -> io::Result<Vec<String>> {
        self.0.list()
    }
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let file = self.0.open(name)?;
        Ok(if name == "journal" { Arc::new(Watched(file, self.1.clone())) } else { file })
    }
    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(from, to)
    }
    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
}

impl File for Watched<Arc<dyn File>> {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }
    fn allocated(&self) -> io::Result<u64> {
        self.0.allocated()
    }
    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.resize(size)
    }
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_at(out, offset)
    }
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.1.written.lock().extend_from_slice(&bytes[..bytes.len().min(1024)]);
        self.0.write_at(bytes, offset)
    }
    fn sync(&self) -> io::Result<()> {
        let written = self.1.written.lock().len() as u64;
        thread::yield_now();
        if self.1.fail_next_sync.swap(false, SeqCst) {
            return Err(io::Error::other("a failed sync"));
        }
        self.1.synced_bytes.store(written, SeqCst);
        Ok(())
    }
}

struct World {
    engine: Engine,
    watch: Arc<Watch>,
    clock: ManualClock,
}

/// Runs the actors beside the writer thread, under many schedules. A hang fails as a deadlock.
fn explore(set_up: fn(&World), actors: &'static [fn(&World)], check: fn(&World)) {
    explore_in(Durability::Synced, set_up, actors, check);
}

fn explore_in(
    durability: Durability,
    set_up: fn(&World),
    actors: &'static [fn(&World)],
    check: fn(&World),
) {
    let scenario = move || {
        let (watch, clock) = (Arc::<Watch>::default(), ManualClock::new());
        let config = Config {
            durability,
            threads: Threads::Manual,
            journal_bytes: 40 << 10,
            shards: 1,
            hash_mask: 0,
            clock: Arc::new(clock.clone()),
            seed: Some(0),
            ..Config::default()
        };
        let engine =
            Engine::open(&Watched(MemoryDirectory::default(), watch.clone()), config).unwrap();
        let world = Arc::new(World { engine, watch, clock });
        let spawn = |actor: fn(&World)| {
            let world = world.clone();
            thread::spawn(move || actor(&world))
        };
        let writers = Vec::from_iter(
            (0..if durability == Durability::Synced { 1 } else { 2 })
                .map(|_| spawn(|world| world.engine.state.store.keyspace.journal.run_writer())),
        );
        set_up(&world);
        actors
            .iter()
            .copied()
            .map(spawn)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|actor| actor.join().unwrap());
        check(&world);
        let _ = world.engine.state.close();
        writers.into_iter().for_each(|writer| writer.join().unwrap());
    };
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    shuttle::Runner::new(
        shuttle::scheduler::RandomScheduler::new_from_seed(1, 300),
        config.clone(),
    )
    .run(scenario);
    shuttle::Runner::new(shuttle::scheduler::PctScheduler::new_from_seed(1, 3, 300), config)
        .run(scenario);
}

fn request(key: &str) -> Request {
    let id = TenantName::new("t").unwrap().id(key.as_bytes());
    Request {
        id,
        fingerprint: Fingerprint::of(""),
        format_1_fingerprint: None,
        lease: None,
        ttl: TTL,
        keep_abandoned: TTL,
        downstream: onceward_core::Downstream::Random,
        takeover: rules::Takeover::Always,
        extras: Default::default(),
    }
}

impl World {
    fn swap(&self, mut swap: Swap, caller: Caller) -> Result<Swapped> {
        block_on(<dyn Backend>::swap(&self.engine, &mut swap, caller).reply(&self.engine))
    }

    /// Returns how many of the keys it got.
    fn claim_together(&self, keys: [&str; 3], owner: u8) -> usize {
        let mut swaps = keys.map(|key| {
            let record = rules::first_claim(&request(key), Token([owner; 16]));
            Swap::new(Expect::Vacant, Write::Put(record))
        });
        let mut submitted = Vec::new();
        self.engine.write(&mut swaps, Caller::Async, &mut |it| submitted.push(it));
        // With one hash for all keys, the later ones go through the path of a single swap.
        let is_applied = |(submitted, key): (Submitted, &str)| {
            let swapped = block_on(submitted.reply(&self.engine)).unwrap();
            assert!(self.watch.is_synced(key.as_bytes()), "an answer came before the sync");
            usize::from(matches!(swapped, Swapped::Applied(_)))
        };
        submitted.into_iter().zip(keys).map(is_applied).sum()
    }

    fn claim(&self, key: &str, owner: u8, caller: Caller) -> Result<Option<Record>> {
        let record = rules::first_claim(&request(key), Token([owner; 16]));
        let swapped = self.swap(Swap::new(Expect::Vacant, Write::Put(record.clone())), caller)?;
        assert!(self.watch.is_synced(key.as_bytes()), "an answer came before the sync");
        Ok(matches!(swapped, Swapped::Applied(_)).then_some(record))
    }

    fn act(&self, key: &str, action: Action) {
        let record = self.read(key).unwrap();
        let version = record.version.next();
        let swap = Swap::new(Expect::Held(version), rules::act(&record, version, action));
        let swap = Swap { may_be_unsynced: true, ..swap };
        assert!(matches!(self.swap(swap, Caller::Blocking), Ok(Swapped::Applied(_))));
    }

    fn complete(&self, key: &str, ttl: Span) {
        self.claim(key, 1, Caller::Blocking).unwrap().unwrap();
        self.act(key, Action::Complete(key.as_bytes().into(), ttl));
    }

    fn read(&self, key: &str) -> Option<Record> {
        block_on(self.engine.load(&request(key).id, Caller::Blocking))
            .unwrap()
            .record
            .map(Arc::unwrap_or_clone)
    }

    fn assert_holds(&self, keys: u64) {
        self.engine.run(Task::Sweep).unwrap();
        let store = &self.engine.state.store;
        let verified = crate::operator::verify(store, &(Arc::new(|_, _| {}) as _)).unwrap();
        let Usage { keys: on_the_books, .. } = store.keyspace.journal.lock().usage().total;
        assert_eq!((verified.records, on_the_books), (keys, keys));
    }
}

#[test]
fn group_commit_answers_everyone_after_their_sync() {
    explore(
        |_| {},
        &[
            |world| drop(world.claim("contested", 1, Caller::Blocking).unwrap()),
            |world| drop(world.claim("contested", 2, Caller::Async).unwrap()),
            |world| drop(world.claim("only mine", 3, Caller::Async).unwrap().unwrap()),
            |world| world.engine.run(Task::Seal).unwrap(),
        ],
        |world| assert_eq!(world.engine.state.store.keyspace.journal.stats().writes, 2),
    );
}

#[test]
fn a_group_that_lingers_is_flushed_once_earlier_callers_have_resumed() {
    fn twice<const OWNER: u8>(world: &World) {
        for (key, caller) in [("first", Caller::Async), ("second", Caller::Blocking)] {
            world.claim(&format!("{key} of {OWNER}"), OWNER, caller).unwrap().unwrap();
        }
    }
    fn duplicate(world: &World) {
        world.claim("shared", 9, Caller::Async).unwrap();
    }
    explore(
        |_| {},
        &[twice::<1>, twice::<2>, duplicate, duplicate, duplicate, duplicate],
        |world| assert_eq!(world.engine.state.store.keyspace.journal.stats().writes, 5),
    );
}

#[test]
fn racing_batches_get_each_key_once() {
    explore(
        |_| {},
        &[
            |world| assert!(world.claim_together(["first key", "second key", "mine"], 1) >= 1),
            |world| assert!(world.claim_together(["second key", "first key", "yours"], 2) >= 1),
            |world| drop(world.claim("first key", 3, Caller::Blocking).unwrap()),
        ],
        |world| assert_eq!(world.engine.state.store.keyspace.journal.stats().writes, 4),
    );
}

#[test]
fn claims_wait_for_their_sync_among_results_that_do_not() {
    explore_in(
        Durability::ClaimsSynced,
        |_| {},
        &[
            |world| ["first key", "second key"].iter().for_each(|key| world.complete(key, TTL)),
            |world| world.complete("third key", TTL),
            |world| drop(world.claim("contested", 2, Caller::Async).unwrap()),
            |world| drop(world.claim("contested", 3, Caller::Async).unwrap()),
            |world| world.engine.run(Task::Seal).unwrap(),
            |world| world.engine.run(Task::Checkpoint).unwrap(),
        ],
        |world| world.assert_holds(4),
    );
}

#[test]
fn a_failed_sync_fails_every_writer() {
    explore(
        |world| world.watch.fail_next_sync.store(true, SeqCst),
        &[
            |world| drop(world.claim("first key", 1, Caller::Blocking).unwrap_err()),
            |world| drop(world.claim("second key", 2, Caller::Async).unwrap_err()),
            |world| drop(world.claim("second key", 3, Caller::Blocking).unwrap_err()),
        ],
        |world| assert!(world.engine.state.store.keyspace.journal.check().is_err()),
    );
}

#[test]
fn a_key_is_never_lost_between_the_journal_and_the_archive() {
    explore(
        |world| {
            world.complete("finished", TTL);
            world.claim("changing", 1, Caller::Blocking).unwrap();
            world.claim("released", 1, Caller::Blocking).unwrap();
        },
        &[
            |world| (0..2).for_each(|_| world.engine.run(Task::Checkpoint).unwrap()),
            |world| world.act("changing", Action::Complete(b"new"[..].into(), TTL)),
            |world| world.act("released", Action::Release),
            |world| {
                ["finished", "changing"].iter().for_each(|key| {
                    assert!(world.claim(key, 2, Caller::Blocking).unwrap().is_none())
                })
            },
        ],
        |world| {
            world.assert_holds(2);
            assert_eq!(world.read("changing").unwrap().result(), Some(&b"new"[..]));
            assert!(world.read("released").is_none());
        },
    );
}

#[test]
fn a_sweep_takes_neither_a_successor_nor_a_colliding_key() {
    explore(
        |world| {
            world.complete("expired", Span::from_micros(1));
            world.complete("expired too", Span::from_micros(1));
            world.complete("long-lived", TTL);
            world.engine.run(Task::Checkpoint).unwrap();
            world.clock.advance(std::time::Duration::from_secs(1));
        },
        &[
            |world| (0..2).for_each(|_| world.engine.run(Task::Sweep).unwrap()),
            |world| world.complete("expired", TTL),
            |world| {
                assert!(world.read("long-lived").is_some() && world.read("expired too").is_none())
            },
        ],
        |world| {
            world.assert_holds(2);
            assert!(world.read("expired").is_some());
        },
    );
}
