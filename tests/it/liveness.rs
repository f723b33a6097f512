//! What the API does for a shared backend, tried on an embedded one that behaves like a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use onceward::{Error, ErrorKind, ManualClock, Outcome, Result, Status, Store, internal};
use onceward_core::{
    Backend, BackendStats, BoxFuture, Caller, Page, Record, RecordId, Reply, Scan, Seen, Span,
    Submitted, Swap, TenantName, Uncertain, Usage, Wait, ready,
};
use onceward_engine::fs::MemoryDirectory;
use onceward_engine::{Config, Engine};
use onceward_testkit::{claimed, fingerprint};

use crate::support::*;

const LEASE: Duration = Duration::from_millis(100);

struct Server {
    engine: Engine,
    loses_next_reply: AtomicBool,
}

impl Backend for Server {
    fn swap(&self, swap: Swap, caller: Caller) -> Submitted {
        let submitted = self.engine.swap(swap, caller);
        let lost = || ready(Err(Error::new(ErrorKind::Unavailable, "no reply").uncertain())).into();
        if self.loses_next_reply.swap(false, SeqCst) { lost() } else { submitted }
    }
    fn liveness_lease(&self) -> Option<Span> {
        Some(LEASE.into())
    }
    fn poll_durable(&self, wait: &mut Wait, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.engine.poll_durable(wait, context)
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

fn connect(clock: &ManualClock) -> (Store, Arc<Server>) {
    let config = Config { clock: Arc::new(clock.clone()), ..Config::default() };
    let engine = Engine::open(&MemoryDirectory::default(), config).unwrap();
    let server = Arc::new(Server { engine, loses_next_reply: false.into() });
    (internal::store_on(&Store::builder(), server.clone()).unwrap(), server)
}

#[test]
fn a_live_claim_is_renewed_but_not_past_its_own_lease() {
    let clock = ManualClock::new();
    let (store, _) = connect(&clock);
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
    assert_eq!(read("live").status_since(), began);
    owner.complete("done").blocking().unwrap();
    assert_eq!(read("live").created_at(), began);
}

#[test]
fn a_claim_whose_reply_is_lost_is_taken_back() {
    let (store, server) = connect(&ManualClock::new());
    let tenant = store.tenant("shop").unwrap();
    server.loses_next_reply.store(true, SeqCst);
    assert!(claim(&tenant, "key").unwrap_err().may_have_committed());
    complete(&tenant, "key", "done");
    assert!(matches!(claim(&tenant, "key"), Ok(Outcome::Completed(_))));
    let stats = store.stats().blocking().unwrap();
    assert_eq!((stats.claim_errors, stats.claimed, stats.replayed), (1, 1, 1));
}
