//! A guest's turns at the tables. A thread of the host holds each, and does what the closure asks.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use onceward_core::{Access, Blob, Caller, Ending, Reply, TenantName, Transaction, ready};
use onceward_engine::{Engine, Pool, TransactionLimits};
use parking_lot::Mutex;

use super::calls::{encoding, read_rows};
use super::wire::{CallId, Step, TableAction, encoded};

/// The longest that a guest keeps other processes from a tenant's tables.
pub(super) const TURN_TIME_MAX: Duration = Duration::from_secs(5);
/// So many of a guest's tenants can be in a closure at once.
pub(super) const TABLE_THREADS_MAX: usize = 64;

/// It is dropped if the turn is over.
type Answer = oneshot::Sender<Reply<Blob>>;

pub(super) struct Turns {
    /// They are this guest's own, so that one that is frozen takes no thread from another.
    threads: Pool<TenantName>,
    shared: Arc<Shared>,
}

struct Turn {
    steps: mpsc::Sender<(Step, Answer)>,
    /// A step holds a clone until it has been answered.
    unanswered: Arc<()>,
}

struct Shared {
    engine: Arc<Engine>,
    limits: TransactionLimits,
    open: Mutex<HashMap<CallId, Turn>>,
    /// Counts the turns that ran out of time.
    expired: AtomicU64,
}

fn answered(receiver: oneshot::Receiver<Reply<Blob>>) -> Reply<Option<Blob>> {
    Box::pin(async {
        let Ok(reply) = receiver.await else { return Ok(None) };
        reply.await.map(Some)
    })
}

impl Turns {
    pub(super) fn new(engine: Arc<Engine>, limits: TransactionLimits) -> Self {
        let shared = Shared { engine, limits, open: Mutex::default(), expired: 0.into() };
        Self { threads: Pool::new(TABLE_THREADS_MAX), shared: shared.into() }
    }

    /// Resolves once the guest has the turn.
    pub(super) fn begin(&self, turn: CallId, tenant: TenantName) -> Reply<Option<Blob>> {
        let ((sender, steps), (began, has_begun)) = (mpsc::channel(), oneshot::channel());
        let (shared, name) = (self.shared.clone(), tenant.clone());
        let expired = shared.expired.load(SeqCst);
        shared.open.lock().insert(turn, Turn { steps: sender, unanswered: Arc::default() });
        let job = move || {
            // A frozen guest would otherwise hold up the tenant once more for each turn that it awaits.
            if shared.expired.load(SeqCst) == expired {
                shared.hold(&name, began, &steps);
            }
            shared.open.lock().remove(&turn);
        };
        match self.threads.send(tenant, Box::new(job)) {
            Ok(_) => answered(has_begun),
            Err(error) => {
                self.shared.open.lock().remove(&turn);
                ready(Err(error))
            }
        }
    }

    /// A turn takes one step at a time, so the host holds one answer for it at most.
    pub(super) fn step(&self, step: Step) -> Reply<Option<Blob>> {
        let (answer, receiver) = oneshot::channel();
        let open = self.shared.open.lock();
        let Some(turn) = open.get(&step.turn).filter(|it| Arc::strong_count(&it.unanswered) == 1)
        else {
            return ready(Ok(None));
        };
        drop(turn.steps.send((step, answer)));
        let unanswered = turn.unanswered.clone();
        Box::pin(async { (answered(receiver).await, unanswered).0 })
    }

    /// Gives up each turn that has not asked to commit.
    pub(super) fn end_all(&self) {
        self.shared.open.lock().clear();
    }
}

impl Shared {
    fn hold(&self, tenant: &TenantName, began: Answer, steps: &mpsc::Receiver<(Step, Answer)>) {
        // The call that gets the transaction's own reply. That is the first, if the turn cannot begin.
        let mut waiting = Some(began);
        let mut body = |transaction: &mut dyn Transaction| {
            waiting.take().into_iter().for_each(|it| drop(it.send(ready(Ok(encoded(&()))))));
            let deadline = Instant::now() + TURN_TIME_MAX;
            while let Some(left) = deadline.checked_duration_since(Instant::now())
                && let Ok((Step { writes, then, .. }, answer)) = steps.recv_timeout(left)
            {
                let mut writes = writes.iter();
                let written = writes
                    .try_for_each(|(table, key, it)| transaction.set(table, key, it.as_deref()));
                let value = match then {
                    TableAction::Nothing => Ok(encoded(&())),
                    TableAction::Read(read) => read_rows(transaction, &read),
                    TableAction::ClearSome => transaction.clear_some().map(|rows| encoded(&rows)),
                    // A write that has failed fails the commit.
                    TableAction::End(ending) => {
                        waiting = Some(answer);
                        return ending;
                    }
                };
                drop(answer.send(ready(written.and(value))));
            }
            self.expired.fetch_add(1, SeqCst);
            Ending::Discard
        };
        let reply = self.engine.transact_within(
            self.limits,
            tenant,
            Access::Write,
            Caller::Async,
            &mut body,
        );
        waiting.into_iter().zip([encoding(reply)]).for_each(|(answer, it)| drop(answer.send(it)));
    }
}
