//! Writes that wait for replicas. Those of one primary share one probe at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use onceward_remote::{Fault, Timeout, Tried};
use parking_lot::Mutex;
use redis::{Pipeline, Value};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{sleep, timeout, timeout_at};

use super::policy::{Answer, Failover};
use super::probe::{CENSUS_LIFE, Level, Memory, Prober, replaced};
use super::roster::Slots;
use super::stream::{Offset, Stream, StreamId};
use crate::connection::{Connector, Slot};

/// Between two probes that fall short.
const PAUSE: Duration = Duration::from_millis(25);
/// How long silent Sentinels may hold up the next renewal.
const RENEWAL_PATIENCE: Duration = Duration::from_millis(250);
/// A primary that nothing was written to for this long is forgotten when a new one is met.
const PRIMARY_LIFE: Duration = Duration::from_secs(60);

pub(crate) struct Waiter {
    pub(crate) prober: Prober,
    /// The one that writes take.
    pub(super) connector: Arc<Connector>,
    timeout: Timeout,
    /// Until a check finds that there are no replicas, there may be.
    has_spares: AtomicBool,
    primaries: Mutex<HashMap<StreamId, Arc<Primary>>>,
    sentinels_asked_at: Mutex<Option<Instant>>,
}

struct Primary {
    id: StreamId,
    /// Whoever holds it is probing.
    memory: Arc<tokio::sync::Mutex<Memory>>,
    report: watch::Sender<Report>,
}

/// What the last probe found.
struct Report {
    began: Instant,
    level: Tried<Level>,
    stall: Option<Stall>,
}

/// The replicas of these slots have not reached this offset in good time.
struct Stall {
    slots: Slots,
    at: Offset,
}

/// When a request must stop waiting, so that it can say why before its try is cut off.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Instant);

impl Waiter {
    pub(crate) fn new(prober: Prober, connector: Arc<Connector>, timeout: Timeout) -> Self {
        Self {
            has_spares: (prober.policy.failover == Failover::KeepsAll).into(),
            prober,
            connector,
            timeout,
            primaries: Mutex::default(),
            sentinels_asked_at: Mutex::default(),
        }
    }

    pub(crate) fn set_has_spares(&self, has_spares: bool) {
        self.has_spares.store(has_spares, Relaxed);
    }

    /// `None` unless a request that starts now has to wait.
    pub(crate) fn deadline(&self, answer: Answer) -> Option<Deadline> {
        let has_replicas = self.prober.policy.least.is_some() || self.has_spares.load(Relaxed);
        (has_replicas && answer == Answer::OnceReplicated)
            .then(|| Deadline(Instant::now() + self.timeout.for_one_try().mul_f32(0.8)))
    }

    /// Ends a pipeline with the command whose reply [`wait`](Self::wait) needs.
    pub(crate) fn mark(pipeline: &mut Pipeline) {
        pipeline.add_command(Stream::request());
    }

    /// Waits until the replicas have all that a pipeline wrote or read. `name` is one of its keys.
    pub(crate) async fn wait(
        self: &Arc<Self>,
        mark: Option<Value>,
        name: &str,
        deadline: Deadline,
    ) -> Tried<()> {
        let Some(Stream { id, end, .. }) = Stream::of_reply(mark) else {
            self.reconnect();
            return Err(replaced());
        };
        self.reach(&self.primary(id), end, name, deadline).await.map_err(Fault::ReplyLost)
    }

    pub(crate) fn is_stalled(&self, slot: Slot) -> bool {
        self.stall_of(slot).is_some()
    }

    /// Holds a claim back while it could not be acknowledged. If it were written all the same, a
    /// long stall would leave its key in doubt.
    pub(crate) async fn outwait_stall(
        self: &Arc<Self>,
        (slot, name): (Slot, &str),
        deadline: Deadline,
    ) -> Tried<()> {
        let Some((primary, at)) = self.stall_of(slot) else { return Ok(()) };
        let reached = self.reach(&primary, at, name, deadline).await;
        // The claim itself gets a new try, with all of its time.
        Err(Fault::NotReached(reached.err().unwrap_or("its replicas were behind".into())))
    }

    /// A replaced primary takes writes for some seconds more. A process that only renews would not
    /// notice, and its leases would lapse on the new one.
    pub(crate) async fn follow_sentinels(&self) -> Tried<()> {
        let is_due = |at: &Option<Instant>| at.is_none_or(|at| at.elapsed() >= CENSUS_LIFE);
        if !self.prober.has_sentinels() || !is_due(&self.sentinels_asked_at.lock()) {
            return Ok(());
        }
        *self.sentinels_asked_at.lock() = Some(Instant::now());
        let link = self.connector.link().await?;
        let asked = Box::pin(self.prober.ask_sentinels(&link, RENEWAL_PATIENCE)).await;
        if let Err(moved @ Fault::NotReached(_)) = asked {
            *self.sentinels_asked_at.lock() = None;
            self.reconnect();
            return Err(moved);
        }
        Ok(())
    }

    fn stall_of(&self, slot: Slot) -> Option<(Arc<Primary>, Offset)> {
        self.primaries.lock().values().find_map(|primary| {
            let report = primary.report.borrow();
            let stall = report.stall.as_ref().filter(|stall| stall.slots.contains(slot))?;
            Some((primary.clone(), stall.at))
        })
    }

    fn primary(&self, id: StreamId) -> Arc<Primary> {
        let mut primaries = self.primaries.lock();
        if let Some(primary) = primaries.get(&id) {
            return primary.clone();
        }
        primaries.retain(|_, primary| primary.report.borrow().began.elapsed() < PRIMARY_LIFE);
        let level = Ok(Err("its replicas do not answer".into()));
        let report = watch::Sender::new(Report { began: Instant::now(), level, stall: None });
        let primary = Arc::new(Primary { id: id.clone(), memory: Arc::default(), report });
        primaries.insert(id, primary.clone());
        primary
    }

    /// Only a probe that begins from now on counts, because an earlier one may have gone by a
    /// roster that no longer holds.
    async fn reach(
        self: &Arc<Self>,
        primary: &Arc<Primary>,
        offset: Offset,
        name: &str,
        Deadline(deadline): Deadline,
    ) -> Result<(), String> {
        let (asked, mut reports) = (Instant::now(), primary.report.subscribe());
        let link = self.connector.link().await.map_err(Fault::into_text)?;
        let mut why = "a replica that is not marked down lacks the write".to_owned();
        loop {
            if let Ok(memory) = primary.memory.clone().try_lock_owned() {
                // A task, so that it goes on for the others when this request gives up.
                tokio::spawn(self.clone().probe(primary.clone(), memory, offset, name.into()));
            }
            if !matches!(timeout_at(deadline.into(), reports.changed()).await, Ok(Ok(()))) {
                // The replicas may have left for a new primary, which the same address now leads to.
                if self.connector.drop_single(&link) {
                    self.reconnect();
                }
                return Err(why);
            }
            let report = reports.borrow_and_update();
            match &report.level {
                Ok(Err(shortfall)) => why.clone_from(shortfall),
                _ if report.began < asked => {}
                Ok(Ok(level)) if *level >= offset => return Ok(()),
                Ok(Ok(_)) => {}
                Err(fault) => return Err(fault.clone().into_text()),
            }
        }
    }

    async fn probe(
        self: Arc<Self>,
        primary: Arc<Primary>,
        mut memory: OwnedMutexGuard<Memory>,
        wanted: Offset,
        name: String,
    ) {
        let began = Instant::now();
        let probe = self.prober.probe(&primary.id, &name, &mut memory);
        let level = timeout(self.timeout.for_one_try(), probe).await.unwrap_or_else(|_elapsed| {
            self.prober.connector.disconnect();
            Err(Fault::ReplyLost("it does not answer".into()))
        });
        let is_short = level.as_ref().is_ok_and(|level| level.as_ref().ok() < Some(&wanted));
        // A first probe can fall short only because it did not know how many to wait for.
        let is_stall = std::mem::replace(&mut memory.fell_short, is_short) && is_short;
        let stall =
            memory.slots.clone().filter(|_| is_stall).map(|slots| Stall { slots, at: wanted });
        if is_stall {
            sleep(PAUSE).await;
        } else if level.is_err() {
            self.reconnect();
        }
        // First, so that whoever the report wakes can start the next.
        drop(memory);
        primary.report.send_replace(Report { began, level, stall });
    }

    /// Either connection may lead to a primary that has been replaced. A cluster mends itself.
    pub(super) fn reconnect(&self) {
        for connector in [&*self.connector, &self.prober.connector] {
            if !connector.may_be_cluster() {
                connector.disconnect();
            }
        }
    }
}
