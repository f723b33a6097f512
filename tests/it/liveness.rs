//! What the API does for a shared backend, tried on an embedded one that behaves like a server.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use onceward::{Error, ErrorKind, ManualClock, Outcome, Result, Status, Store, internal};
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, Expect, Page, Record, RecordId, Reply, Scan, Seen,
    Span, Submitted, Swap, TenantName, Uncertain, Usage, Wait, ready,
};
use onceward_engine::fs::MemoryDirectory;
use onceward_engine::{Config, Engine};
use onceward_testkit::{claimed, fingerprint, poll_once};
use parking_lot::Mutex;

use crate::support::*;

const LEASE: Duration = Duration::from_millis(100);

struct Server {
    engine: Engine,
    lease: Duration,
    loses_next_reply: AtomicBool,
    /// It still carries out takeovers and renewals, but never answers them.
    is_stalled: AtomicBool,
    /// Renewals are not among them.
    swaps: AtomicUsize,
    renewed_keys: Mutex<BTreeSet<Vec<u8>>>,
}

impl Server {
    fn swap(&self, swap: &mut Swap, caller: Caller) -> Submitted {
        self.swaps.fetch_add(1, SeqCst);
        let is_takeover = matches!(swap.expect, Expect::Version(_));
        let submitted = <dyn Backend>::swap(&self.engine, swap, caller);
        if is_takeover && self.is_stalled.load(SeqCst) {
            return no_answer().into();
        }
        let lost = || ready(Err(Error::new(ErrorKind::Unavailable, "no reply").uncertain())).into();
        if self.loses_next_reply.swap(false, SeqCst) { lost() } else { submitted }
    }
}

impl Backend for Server {
    fn encrypts(&self) -> bool {
        false
    }

    fn write(&self, swaps: &mut [Swap], caller: Caller, submitted: &mut dyn FnMut(Submitted)) {
        swaps.iter_mut().for_each(|swap| submitted(self.swap(swap, caller)));
    }
    fn renew(&self, renewals: Vec<Swap>) -> Reply<()> {
        self.renewed_keys.lock().extend(renewals.iter().map(|it| it.write.id().key().to_vec()));
        let reply = self.engine.renew(renewals);
        if self.is_stalled.load(SeqCst) { no_answer() } else { reply }
    }
    fn liveness_lease(&self) -> Option<Span> {
        Some(self.lease.into())
    }
    fn poll_durable(&self, wait: &mut Wait, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.engine.poll_durable(wait, context)
    }
    fn hash(&self, id: &RecordId) -> onceward_core::IdHash {
        self.engine.hash(id)
    }
    fn load(&self, id: &RecordId, caller: Caller) -> Reply<Seen> {
        self.engine.load(id, caller)
    }
    fn scan(&self, scan: Scan) -> Reply<Page> {
        self.engine.scan(scan)
    }
    fn changed(&self, held: &Record) -> BoxFuture<()> {
        self.engine.changed(held)
    }
    fn sweep(&self) -> Reply<u64> {
        self.engine.sweep()
    }
    fn usage(&self, tenant: &TenantName) -> Reply<Usage> {
        self.engine.usage(tenant)
    }
    fn usage_by_tenant(&self) -> Reply<Vec<(String, Usage)>> {
        self.engine.usage_by_tenant()
    }
    fn stats(&self) -> Reply<BackendStats> {
        self.engine.stats()
    }
    fn health(&self) -> Reply<()> {
        self.engine.health()
    }
    fn close(&self) -> Reply<()> {
        self.engine.close()
    }
}

fn no_answer<T: Send + 'static>() -> Reply<T> {
    Box::pin(std::future::pending())
}

fn on(clock: &ManualClock) -> Config {
    Config { clock: Arc::new(clock.clone()), ..Config::default() }
}

fn connect(config: Config, lease: Duration) -> (Store, Arc<Server>) {
    let server = Arc::new(Server {
        engine: Engine::open(&MemoryDirectory::default(), config).unwrap(),
        lease,
        loses_next_reply: false.into(),
        is_stalled: false.into(),
        swaps: 0.into(),
        renewed_keys: Mutex::default(),
    });
    (internal::store_on(&Store::builder(), server.clone()).unwrap(), server)
}

#[test]
fn a_live_claim_is_renewed_but_not_past_its_own_lease() {
    let clock = ManualClock::new();
    let (store, server) = connect(on(&clock), LEASE);
    let (tenant, began) = (store.tenant("shop").unwrap(), clock.now());
    let writes = || store.stats().blocking().unwrap().writes;
    let _hung =
        claimed(tenant.claim("hung", fingerprint()).lease(Duration::from_millis(1)).blocking());
    let owner = claimed(claim(&tenant, "live"));
    for _ in 0..4 {
        clock.advance(LEASE / 2);
        let before = writes();
        eventually(|| writes() >= before + 3);
    }
    let read = |key| tenant.get(key).blocking().unwrap().unwrap();
    assert_eq!(
        [read("live").status(), read("hung").status()],
        [Status::InProgress, Status::Abandoned]
    );
    assert_eq!(*server.renewed_keys.lock(), [b"live".to_vec()].into());
    assert_eq!(read("live").status_since(), began);
    owner.complete("done").blocking().unwrap();
    assert_eq!(read("live").created_at(), began);
}

#[test]
fn a_claim_whose_reply_is_lost_is_taken_back() {
    let (store, server) = connect(on(&ManualClock::new()), LEASE);
    let tenant = store.tenant("shop").unwrap();
    server.loses_next_reply.store(true, SeqCst);
    assert!(claim(&tenant, "key").unwrap_err().may_have_committed());
    complete(&tenant, "key", "done");
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::Completed(_))));
    let stats = store.stats().blocking().unwrap();
    assert_eq!((stats.claim_errors, stats.claimed, stats.replayed), (1, 1, 1));
}

#[test]
fn a_batch_takes_back_a_claim_whose_reply_was_lost_before_it_goes_on() {
    let (store, server) = connect(Config::default(), HOUR);
    server.loses_next_reply.store(true, SeqCst);
    let batch = store.tenant("shop").unwrap().claim_many([("key", fingerprint()); 2]);
    let [lost, repeat] = batch.blocking().unwrap().try_into().unwrap();
    assert!(lost.unwrap_err().may_have_committed());
    drop(claimed(repeat));
}

#[test]
fn a_renewal_that_is_never_answered_does_not_hold_up_the_next() {
    let lease = Duration::from_secs(3);
    let (store, server) = connect(Config::default(), lease);
    server.is_stalled.store(true, SeqCst);
    let owner = claimed(claim(&store.tenant("shop").unwrap(), "key"));
    std::thread::sleep(lease * 3 / 2);
    owner.complete("done").blocking().unwrap();
}

#[test]
fn a_short_request_takes_two_writes() {
    let (store, server) = connect(Config::default(), HOUR);
    complete(&store.tenant("shop").unwrap(), "key", "done");
    assert_eq!(server.swaps.load(SeqCst), 2);
}

#[test]
fn a_large_batch_answers_each_key_and_has_at_most_1024_writes_unanswered() {
    const KEYS: u16 = 1500;
    let (store, server) = connect(Config::default(), HOUR);
    let tenant = store.tenant("shop").unwrap();
    let batch = || tenant.claim_many((0..KEYS).map(|key| (key.to_be_bytes(), fingerprint())));
    for (key, outcome) in (0..KEYS).zip(batch().blocking().unwrap()) {
        assert_eq!(claimed(outcome).as_attempt().key(), key.to_be_bytes());
    }

    server.is_stalled.store(true, SeqCst);
    server.swaps.store(0, SeqCst);
    let mut taking_over = batch().into_future();
    // The first swap of each key is refused, and the second is the takeover that gets no answer.
    eventually(|| poll_once(&mut taking_over).is_pending() && server.swaps.load(SeqCst) > 1024);
    assert_eq!(server.swaps.load(SeqCst), 2 * 1024);
}
