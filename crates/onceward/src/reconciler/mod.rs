//! Handing keys in doubt back to the application, with no client's retry.

mod call;
mod take_over;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use onceward_core::callback::with_contained_waker;
use onceward_core::{Caller, Cursor, ErrorKind, Page, Result, Scan, TenantName, Token};

use crate::base::executor::{block_on, delay};
use crate::base::reentry::refuse_reentry;
use crate::claim::guard::Claim;
use crate::claim::ownership::Ownership;
use crate::codec::record::{Record, Status};
use crate::reconciler::call::CallSlot;
use crate::reconciler::take_over::{give_up, take_over};
use crate::state::store::StoreState;

/// While all its places are taken, it asks this often whether a claim in one has been lost.
const LOST_CLAIMS_INTERVAL: Duration = Duration::from_millis(250);
/// It rests this many times as long as its listing took, so that a large store is not kept busy.
const REST_PER_LISTING: u32 = 9;

/// Finds keys in doubt that have a [stored request](crate::ClaimOp::store_request), and hands each
/// one out as a claim, so that your code can finish the work.
///
/// Run one on each replica, with the same settings. Only one of them, or a client that retries,
/// gets each key. Dropping a claim leaves its key in doubt, to be handed out again later.
///
/// ```
/// use std::time::Duration;
/// use onceward::{Attempt, Failure, Store, Work};
///
/// async fn ship(attempt: Attempt) -> Result<String, Failure> {
///     let item: String = serde_json::from_slice(attempt.request().unwrap_or_default())?;
///     if attempt.number() == 1 { Err("the carrier hung up".into()) } else { Ok(format!("shipped a {item}")) }
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let tenant = Store::in_memory()?.tenant("shop")?;
/// assert!(tenant.run("order-1", "book", ship).store_request().await.is_err());
///
/// let mut reconciler = tenant.reconciler().backoff(Duration::ZERO, Duration::from_secs(60));
/// // A service does this in a loop, and spawns each claim's work.
/// match reconciler.next().await? {
///     Work::Finish(claim) => assert_eq!(claim.run(ship).await?.value, "shipped a book"),
///     Work::GivenUp(record) => panic!("somebody must look at {record:?}"),
/// }
/// # Ok(()) }
/// ```
#[must_use = "it does nothing until `next` is called"]
pub struct Reconciler {
    store: Arc<StoreState>,
    tenant: Option<TenantName>,
    filter: Box<dyn Fn(&Record) -> bool + Send + Sync>,
    attempts_max: u32,
    backoff: (Duration, Duration),
    concurrency: usize,
    /// After this long, a claim no longer counts against the concurrency.
    pub(crate) counted_time_max: Duration,
    interval: Duration,
    lease: Option<Duration>,
    call: Arc<CallSlot<Answer>>,
    handed_out: Vec<Weak<Ownership>>,
    lost_claims_checked_at: Instant,
    /// What is left of the page that was read last. An error stands for a record that cannot be read.
    due: VecDeque<Result<Record>>,
    listing: Listing,
    /// When the last listing ended, and how long to rest from then.
    rest: Option<(Instant, Duration)>,
}

/// How far it has come through the store's unfinished keys.
#[derive(Default)]
struct Listing {
    after: Option<Cursor>,
    took: Duration,
    given_up: u64,
}

/// What came of a call to the store.
enum Answer {
    Page(Result<Page>, Duration),
    Taken(Result<Option<Work>>),
    LostClaims(Vec<Token>),
}

/// What a [`Reconciler`] has found.
#[derive(Debug)]
pub enum Work {
    /// The key is yours. An earlier attempt may have done some or all of the work.
    Finish(Claim),
    /// The key has used up its attempts. It is reported once, by one replica, and stays in doubt
    /// until it is [resolved](crate::Store::resolve) or finished by a client. Until then
    /// [`Store::given_up`](crate::Store::given_up) lists it.
    GivenUp(Record),
}

impl Reconciler {
    pub(crate) fn new(store: Arc<StoreState>, tenant: Option<TenantName>) -> Self {
        Self {
            call: CallSlot::watched_by(&store),
            store,
            tenant,
            filter: Box::new(|record| record.request().is_some() && !record.has_kept_request()),
            attempts_max: 10,
            backoff: (Duration::from_secs(10), Duration::from_secs(3600)),
            concurrency: 8,
            counted_time_max: Duration::MAX,
            interval: Duration::from_secs(10),
            lease: None,
            handed_out: Vec::new(),
            lost_claims_checked_at: Instant::now(),
            due: VecDeque::new(),
            listing: Listing::default(),
            rest: None,
        }
    }

    /// Takes the keys that `filter` chooses, and leaves every other alone. By default it takes
    /// those with a stored [request](Record::request), which is how their callers asked for it.
    /// It leaves those that the HTTP layer has kept for its own reconciler.
    pub fn only(self, filter: impl Fn(&Record) -> bool + Send + Sync + 'static) -> Self {
        Self { filter: Box::new(filter), ..self }
    }

    /// Gives a key up once this many attempts have left it in doubt: the first, and those of
    /// reconcilers. A client's retries do not count. The default is 10.
    pub fn max_attempts(self, attempts_max: u32) -> Self {
        Self { attempts_max, ..self }
    }

    /// Leaves a key alone for `first` after an attempt, and for twice as long after each one by a
    /// reconciler, up to `longest`. The defaults are 10 seconds and an hour.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { backoff: (first, longest), ..self }
    }

    /// The most claims that it has handed out and that still hold their keys. The default is 8, and 0 counts as 1.
    pub fn concurrency(self, claims: usize) -> Self {
        Self { concurrency: claims.max(1), ..self }
    }

    /// How long it rests after each listing of the store's keys. The default is 10 seconds. It
    /// rests longer if the listing would otherwise take over a tenth of the time.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// The lease of each claim. See [`ClaimOp::lease`](crate::ClaimOp::lease).
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Waits for the next key that is due.
    ///
    /// It is safe to cancel, as `select!` does: the next call goes on where this one stopped, and no
    /// attempt is spent.
    ///
    /// # Errors
    /// [`Closed`](crate::ErrorKind::Closed) once the store is closing. After any other error you may
    /// call it again: it first rests for its interval, or goes on to the next key if one was damaged,
    /// did not decrypt or was refused by a quota.
    pub async fn next(&mut self) -> Result<Work> {
        self.next_as(Caller::Async).await
    }

    /// The same, on this thread.
    pub fn next_blocking(&mut self) -> Result<Work> {
        block_on(self.next_as(Caller::Blocking))
    }

    async fn next_as(&mut self, caller: Caller) -> Result<Work> {
        refuse_reentry(caller)?;
        self.store.refuse_fork()?;
        loop {
            let closing = self.store.open_claims.closing();
            if let Some(answer) = or(self.call.answer(), closing).await
                && let Some(work) = self.take_answer(answer)?
            {
                return Ok(work);
            }
            let woken = self.store.open_claims.reconcilers_may_go_on.listen();
            self.store.open_claims.check()?;
            if let Some(pause) = self.start_call(caller)? {
                with_contained_waker(or(woken, delay(pause))).await;
            }
        }
    }

    /// Returns how long to wait, if there is nothing to do yet.
    fn start_call(&mut self, caller: Caller) -> Result<Option<Duration>> {
        let left = |since: Instant, pause: Duration| pause.checked_sub(since.elapsed());
        self.handed_out.retain(|claim| claim.upgrade().is_some_and(|it| !it.has_ended()));
        if self.handed_out.len() >= self.concurrency {
            let pause = left(self.lost_claims_checked_at, LOST_CLAIMS_INTERVAL);
            return Ok(pause.or_else(|| {
                self.look_for_lost_claims(caller);
                None
            }));
        }
        let store = self.store.clone();
        let Some(record) = self.due.pop_front() else {
            let pause = self.rest.and_then(|(since, rest)| left(since, rest));
            return Ok(pause.or_else(|| {
                let (tenant, after) = (self.tenant.clone(), self.listing.after.clone());
                self.call.start(async move {
                    let began = Instant::now();
                    let page = store.backend.scan(Scan { tenant, unfinished_only: true, after });
                    Answer::Page(page.await, began.elapsed())
                });
                None
            }));
        };
        let (record, lease) = (store.decrypted(record?)?, self.lease);
        if (self.filter)(&record) {
            let is_spent = self.is_spent(&record);
            self.call.start(async move {
                Answer::Taken(match is_spent {
                    true => give_up(&store, record, caller).await.map(|it| it.map(Work::GivenUp)),
                    false => take_over(&store, record, lease, caller)
                        .await
                        .map(|it| it.map(Work::Finish)),
                })
            });
        }
        Ok(None)
    }

    /// A handler that hangs keeps its guard after its lease has ended, or its key was resolved.
    fn look_for_lost_claims(&mut self, caller: Caller) {
        self.lost_claims_checked_at = Instant::now();
        let claims = self.handed_out.iter().filter_map(Weak::upgrade);
        let load = |it: Arc<Ownership>| {
            (it.claimed.version.token, self.store.backend.load(&it.claimed.id, caller))
        };
        let (loads, time_max) = (Vec::from_iter(claims.map(load)), self.counted_time_max);
        self.call.start(async move {
            let mut lost = Vec::new();
            for (token, seen) in loads {
                let Ok(seen) = seen.await else { continue };
                let held =
                    seen.record.filter(|it| it.version.token == token && it.is_held(seen.now));
                let time = held.and_then(|it| it.claimed()).map(|it| seen.now.since(it));
                if time.is_none_or(|time| Duration::from(time) >= time_max) {
                    lost.push(token);
                }
            }
            Answer::LostClaims(lost)
        });
    }

    fn take_answer(&mut self, answer: Answer) -> Result<Option<Work>> {
        use ErrorKind::{Damaged, Encryption, QuotaExceeded};
        match answer {
            Answer::Page(Ok(page), took) => self.take_page(page, took),
            Answer::LostClaims(lost) => self.handed_out.retain(|claim| {
                claim.upgrade().is_some_and(|it| !lost.contains(&it.claimed.version.token))
            }),
            Answer::Taken(Ok(work)) => {
                if let Some(Work::Finish(claim)) = &work {
                    self.handed_out.push(Arc::downgrade(&claim.attempt.0));
                }
                return Ok(work);
            }
            // These concern one key or one tenant, and must not keep the listing from the others.
            Answer::Taken(Err(error))
                if matches!(error.kind(), Damaged | Encryption | QuotaExceeded) =>
            {
                return Err(error);
            }
            Answer::Taken(Err(error)) | Answer::Page(Err(error), _) => {
                self.due.clear();
                self.end_listing();
                return Err(error);
            }
        }
        Ok(None)
    }

    fn take_page(&mut self, page: Page, took: Duration) {
        let records = page.records.into_iter().map(|record| Record::new(record, page.now));
        let (given_up, others): (Vec<_>, Vec<_>) = records.partition(Record::is_given_up);
        let due = others.into_iter().filter(|record| self.is_due(record)).map(Ok);
        self.due = due.chain(page.unreadable.into_iter().map(|it| Err(it.into()))).collect();
        self.listing.took += took;
        self.listing.given_up += given_up.len() as u64;
        self.listing.after = page.next;
        if self.listing.after.is_none() {
            self.store.given_up.lock().insert(self.tenant.clone(), self.listing.given_up);
            self.end_listing();
        }
    }

    fn end_listing(&mut self) {
        let took = std::mem::take(&mut self.listing).took;
        self.rest = Some((Instant::now(), self.interval.max(took * REST_PER_LISTING)));
    }

    fn is_spent(&self, record: &Record) -> bool {
        record.inner.reconciled().attempts.saturating_add(1) >= self.attempts_max
    }

    fn is_due(&self, record: &Record) -> bool {
        let (inner, (first, longest)) = (&record.inner, self.backoff);
        let pause = first.saturating_mul(2u32.saturating_pow(inner.reconciled().attempts));
        let has_rested =
            Duration::from(record.read_at.since(inner.held_until())) >= pause.min(longest);
        record.status() == Status::Abandoned && (has_rested || self.is_spent(record))
    }
}

impl fmt::Debug for Reconciler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconciler").field("tenant", &self.tenant).finish_non_exhaustive()
    }
}
