//! Handing abandoned keys back to the application, with no client's retry.

mod take_over;

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use onceward_core::callback::with_contained_waker;
use onceward_core::{
    Caller, ErrorKind, Expect, Result, Swap, Swapped, TenantName, Version, Write, rules,
};

use crate::base::executor::{block_on, delay};
use crate::base::reentry::refuse_reentry;
use crate::claim::guard::Claim;
use crate::claim::ownership::Ownership;
use crate::codec::record::{Record, Status};
use crate::reconciler::take_over::take_over;
use crate::records::listing::Cursor;
use crate::state::sent::Sent;
use crate::state::store::StoreState;

/// How often it looks whether a claim has ended, or the store has closed, while it waits.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// It rests this many times as long as its listing took, so that a large store is not kept busy.
const REST_PER_LISTING: u32 = 9;

/// Finds abandoned keys that have a [stored request](crate::ClaimOp::store_request), and hands each
/// one out as a claim, so that your code can finish the work.
///
/// Run one on each replica, with the same settings. Only one of them, or a client that retries,
/// gets each key. Dropping a claim leaves its key abandoned, to be handed out again later.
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
    interval: Duration,
    lease: Option<Duration>,
    handed_out: Vec<Weak<Ownership>>,
    /// What is left of the page that was read last, and where the listing goes on.
    due: VecDeque<Record>,
    after: Option<Cursor>,
    /// A key that is being marked as reported. It is kept here, so that a dropped call loses no report.
    reporting: Option<(Sent, Record)>,
    listing_took: Duration,
    /// When the last listing ended, and how long to rest from then.
    rest: Option<(Instant, Duration)>,
}

/// What a [`Reconciler`] has found.
#[derive(Debug)]
pub enum Work {
    /// The key is yours. An earlier attempt may have done some or all of the work.
    Finish(Claim),
    /// The key has used up its attempts. It is reported once, by one replica, and stays abandoned
    /// until it is [resolved](crate::Store::resolve) or finished by a client. A crash just then
    /// can lose the report, so alert on [`Stats::keys_in_doubt`](crate::Stats::keys_in_doubt) too.
    GivenUp(Record),
}

impl Reconciler {
    pub(crate) fn new(store: Arc<StoreState>, tenant: Option<TenantName>) -> Self {
        Self {
            store,
            tenant,
            filter: Box::new(|record| record.request().is_some()),
            attempts_max: 10,
            backoff: (Duration::from_secs(10), Duration::from_secs(3600)),
            concurrency: 8,
            interval: Duration::from_secs(10),
            lease: None,
            handed_out: Vec::new(),
            due: VecDeque::new(),
            after: None,
            reporting: None,
            listing_took: Duration::ZERO,
            rest: None,
        }
    }

    /// Takes the keys that `filter` chooses, and leaves every other alone. By default it takes
    /// those with a stored [request](Record::request), which is how their callers asked for it.
    pub fn only(self, filter: impl Fn(&Record) -> bool + Send + Sync + 'static) -> Self {
        Self { filter: Box::new(filter), ..self }
    }

    /// Gives a key up once this many attempts were abandoned, those of clients included. The default
    /// is 10.
    pub fn max_attempts(self, attempts_max: u32) -> Self {
        Self { attempts_max, ..self }
    }

    /// Leaves a key alone for `first` after its first attempt, and for twice as long after each
    /// later one, up to `longest`. The defaults are 10 seconds and an hour.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { backoff: (first, longest), ..self }
    }

    /// The most claims that it has handed out and that have not ended. The default is 8, and 0 counts as 1.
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

    /// Waits for the next key that is due. Dropping the future loses no key.
    ///
    /// # Errors
    /// [`Closed`](crate::ErrorKind::Closed) once the store is closing. After any other error you may
    /// call it again: it first rests for its interval, or goes on to the next key if one did not
    /// decrypt or was refused by a quota.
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
            if let Some(work) = self.finish_reporting().await? {
                return Ok(work);
            }
            self.store.open_claims.check()?;
            self.handed_out.retain(|claim| claim.upgrade().is_some_and(|it| !it.has_ended()));
            let is_resting = self.rest.is_some_and(|(since, rest)| since.elapsed() < rest);
            if self.handed_out.len() >= self.concurrency || is_resting && self.due.is_empty() {
                with_contained_waker(delay(POLL_INTERVAL)).await;
                continue;
            }
            let found = match self.due.pop_front() {
                Some(record) => {
                    // This error concerns one key, so the listing goes on at the next call.
                    let record = self.store.decrypted(record)?;
                    if !(self.filter)(&record) {
                        continue;
                    }
                    self.take(record, caller).await
                }
                None => self.read_page(caller).await.map(|()| None),
            };
            match found {
                Ok(Some(work)) => return Ok(work),
                Ok(None) => {}
                // One tenant's quota must not keep the listing from the others' keys.
                Err(error) if error.kind() == ErrorKind::QuotaExceeded => return Err(error),
                Err(error) => {
                    self.due.clear();
                    self.end_listing();
                    return Err(error);
                }
            }
        }
    }

    async fn read_page(&mut self, caller: Caller) -> Result<()> {
        let began = Instant::now();
        let page = self.store.page(self.tenant.clone(), Some(Duration::MAX), self.after.clone());
        let page = page.start(caller).await?;
        self.listing_took += began.elapsed();
        self.due = page.records.into_iter().filter(|record| self.is_due(record)).collect();
        self.after = page.next;
        if self.after.is_none() {
            self.end_listing();
        }
        Ok(())
    }

    fn end_listing(&mut self) {
        let rest = self.interval.max(std::mem::take(&mut self.listing_took) * REST_PER_LISTING);
        (self.after, self.rest) = (None, Some((Instant::now(), rest)));
    }

    fn is_due(&self, record: &Record) -> bool {
        let (inner, (first, longest)) = (&record.inner, self.backoff);
        let is_time = if inner.attempt >= self.attempts_max {
            !inner.extras.as_ref().is_some_and(|extras| extras.is_reported)
        } else {
            let pause = first.saturating_mul(2u32.saturating_pow(inner.attempt.saturating_sub(1)));
            Duration::from(record.read_at.since(inner.held_until())) >= pause.min(longest)
        };
        record.status() == Status::Abandoned && is_time
    }

    /// Either write is a compare-and-set on the version that was listed, so one replica wins.
    async fn take(&mut self, record: Record, caller: Caller) -> Result<Option<Work>> {
        if record.attempt() < self.attempts_max {
            let plain = record.plain.unwrap_or(record.inner);
            let claim = take_over(&self.store, plain, self.lease, caller).await?;
            self.handed_out.extend(claim.iter().map(|claim| Arc::downgrade(&claim.attempt.0)));
            return Ok(claim.map(Work::Finish));
        }
        let (store, listed) = (&self.store, &*record.inner);
        let abandoned = rules::lapse(listed, record.read_at).unwrap_or_else(|| listed.clone());
        let mut reported = abandoned.with_extras(|extras| extras.is_reported = true);
        reported.version = Version::first(store.mint_token_after(listed));
        let mut mark = Swap::new(Expect::Version(listed.version), Write::Restore(reported.clone()));
        self.reporting =
            Some((store.send(&mut mark, caller), Record::new(reported, record.read_at)));
        Ok(None)
    }

    async fn finish_reporting(&mut self) -> Result<Option<Work>> {
        let (store, Some((sent, _))) = (&self.store, &mut self.reporting) else {
            return Ok(None);
        };
        let swapped = sent.reply(store).await;
        let (Some((_, record)), Swapped::Applied(_)) = (self.reporting.take(), swapped?) else {
            return Ok(None);
        };
        store.counters.note_given_up(&record.inner.id);
        store.decrypted(record).map(Work::GivenUp).map(Some)
    }
}

impl fmt::Debug for Reconciler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconciler").field("tenant", &self.tenant).finish_non_exhaustive()
    }
}
