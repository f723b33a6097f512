//! Keeps the store within its connections, as the server counts them.
//!
//! A server goes on with a statement whose client has left, and a commit that waits for a standby
//! ignores `statement_timeout`. So a statement whose try is over stays on its connection, and keeps
//! its place, until it is answered. It is never cancelled: that would make its commit visible
//! before the standby has it. If the connection is dead, no answer comes, so one more connection
//! asks the server whether any such statement still runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_lite::future::or;
use onceward_core::{BoxFuture, Swap};
use onceward_remote::{Fault, Timeout, Tried};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until, timeout};

use crate::driver::{Driver, Row, Rows, Statement};
use crate::session::Session;

const RENEWAL_CONNECTIONS: usize = 2;

/// How much of the pool a statement may draw on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Share {
    /// Three quarters, so that a flood of claims cannot starve completions and renewals.
    Claims,
    Renewals,
    All,
}

impl Share {
    pub(crate) fn of(swap: &Swap) -> Self {
        if swap.admits() { Self::Claims } else { Self::All }
    }
}

pub(crate) struct Limiter {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) size: usize,
    all: Arc<Semaphore>,
    claims: Arc<Semaphore>,
    renewals: Arc<Semaphore>,
    one_try: Duration,
    overdue: AtomicUsize,
    /// Asks whether a statement of this store has been running for a quarter of a try.
    any_running: Arc<str>,
    last_inquiry: Mutex<Option<Inquiry>>,
}

#[derive(Clone, Copy)]
struct Inquiry {
    began: Instant,
    none_running: bool,
}

/// A statement that holds its places. Dropping it before its answer leaves it running.
struct Running<'a> {
    limiter: &'a Arc<Limiter>,
    unanswered: Option<Unanswered>,
}

struct Unanswered {
    rows: BoxFuture<Rows>,
    began: Instant,
    _places: [Option<OwnedSemaphorePermit>; 2],
}

impl Limiter {
    pub(crate) fn new(
        driver: Arc<dyn Driver>,
        size: usize,
        session: &Session,
        timeout: Timeout,
    ) -> Arc<Self> {
        let one_try = timeout.for_one_try();
        let any_running = format!(
            "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE state = 'active'
                 AND starts_with(query, '{}') AND query_start < now() - interval '{} ms')",
            session.tag,
            (one_try / 4).as_millis()
        );
        Arc::new(Self {
            driver,
            size,
            all: Semaphore::new(size).into(),
            claims: Semaphore::new((size * 3 / 4).max(1)).into(),
            renewals: Semaphore::new(RENEWAL_CONNECTIONS).into(),
            one_try,
            overdue: 0.into(),
            any_running: any_running.into(),
            last_inquiry: Mutex::default(),
        })
    }

    pub(crate) async fn query(
        self: &Arc<Self>,
        share: Share,
        statement: Statement,
    ) -> Tried<Vec<Row>> {
        let of_share = match share {
            Share::Claims => self.claims.clone().acquire_owned().await.ok(),
            Share::Renewals => self.renewals.clone().acquire_owned().await.ok(),
            Share::All => None,
        };
        let _places = [of_share, self.all.clone().acquire_owned().await.ok()];
        let (rows, began) = (self.driver.clone().run(statement), Instant::now());
        let mut running = Running { limiter: self, unanswered: None };
        let rows = (&mut running.unanswered.insert(Unanswered { rows, began, _places }).rows).await;
        running.unanswered = None;
        Ok(rows?)
    }

    pub(crate) async fn query_one(self: &Arc<Self>, statement: Statement) -> Tried<Row> {
        self.query(Share::All, statement).await?.pop().ok_or_else(no_row)
    }

    pub(crate) fn has_overdue(&self) -> bool {
        self.overdue.load(SeqCst) > 0
    }

    /// Resolves once the server is known not to be running a statement that `began` then.
    async fn confirm_not_running(&self, began: Instant) {
        // By then it has a connection, and has run for long enough to be seen.
        let visible_at = began + self.one_try + self.one_try / 2;
        sleep_until(visible_at).await;
        loop {
            let mut last = self.last_inquiry.lock().await;
            match *last {
                Some(last) if last.none_running && last.began >= visible_at => return,
                Some(last) => sleep_until(last.began + self.one_try / 4).await,
                None => {}
            }
            let inquiry = last.insert(Inquiry { began: Instant::now(), none_running: false });
            let rows = self.driver.clone().run_apart(Statement::new(&self.any_running, []));
            if let Ok(Ok(rows)) = timeout(self.one_try, rows).await {
                inquiry.none_running =
                    matches!(rows.first().map(|row| row.bool(0)), Some(Ok(false)));
            }
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Some(mut unanswered) = self.unanswered.take() else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        let limiter = self.limiter.clone();
        // One that only waited long for its place says nothing about the connections.
        if unanswered.began.elapsed() > limiter.one_try / 2 {
            limiter.driver.drop_idle();
        }
        limiter.overdue.fetch_add(1, SeqCst);
        runtime.spawn(async move {
            let answered = async { drop((&mut unanswered.rows).await) };
            or(answered, limiter.confirm_not_running(unanswered.began)).await;
            drop(unanswered);
            limiter.overdue.fetch_sub(1, SeqCst);
        });
    }
}

pub(crate) fn no_row() -> Fault {
    Fault::ReplyLost("it sent no row".into())
}
