use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::{Request, Takeover, Verdict};
use onceward_core::{
    Caller, DownstreamScope, Extras, Fingerprint, Record, RecordId, Result, ResultForm, Span,
    Timestamp,
};

use super::contest::{Claimant, Contest};
use super::{Busy, Mismatch, Outcome, Stored};
use crate::op::block_on;
use crate::policy::Terms;
use crate::tables::refuse_reentry;
use crate::{Store, Tenant};

/// A claim that has not started. Set its options, then `.await` it or call
/// [`blocking`](Self::blocking). Dropping its future at any point leaves the key unclaimed.
///
/// # Errors
/// An empty or oversized key and a zero or overflowing TTL or lease change nothing. A new key is
/// refused at a quota, on a full disk, and once the store is closing.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct ClaimOp {
    pub(super) store: Store,
    pub(super) id: Result<RecordId>,
    pub(crate) fingerprint: Fingerprint,
    pub(super) terms: Terms,
    pub(super) options: Options,
    pub(super) extras: Option<Arc<Extras>>,
    pub(super) form: ResultForm,
}

/// What a batch's claims have in common.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) ttl: Option<Duration>,
    pub(crate) lease: Option<Duration>,
    pub(crate) wait: Duration,
}

/// What a claim that may decline to take over can hear.
#[derive(Debug)]
pub enum Answer {
    /// The same as any claim.
    Outcome(Outcome),
    /// The owner vanished. Nothing was written.
    InDoubt(crate::Record),
    /// See [`RunError::OtherType`](crate::RunError::OtherType).
    #[allow(missing_docs)]
    OtherType { first: String, this: String },
}

/// What a caller takes over that may or may not have asked to resume.
pub(crate) fn takeover(resumes: bool) -> Takeover {
    if resumes { Takeover::Always } else { Takeover::Never }
}

impl Answer {
    /// For a caller that does not become the owner. `plain` is the record, decrypted.
    pub(super) fn of(
        verdict: Verdict,
        (stored, plain): (Arc<Record>, Arc<Record>),
        now: Timestamp,
        request: &Request,
    ) -> Self {
        Self::Outcome(match verdict {
            Verdict::InDoubt | Verdict::Available => {
                return Self::InDoubt(crate::Record {
                    inner: stored,
                    plain: Some(plain),
                    read_at: now,
                });
            }
            Verdict::OtherType => {
                let this = request.extras.as_ref().and_then(|it| it.request_type.clone());
                let first = plain.request_type().unwrap_or_default().into();
                return Self::OtherType { first, this: this.unwrap_or_default() };
            }
            Verdict::Busy => Outcome::InProgress(Busy::new(&plain, now)),
            Verdict::Mismatch => {
                Outcome::Mismatch(Mismatch { first_used_at: plain.created().into() })
            }
            Verdict::Completed => Outcome::Completed(Stored(plain)),
            Verdict::Failed => Outcome::Failed(Stored(plain)),
        })
    }

    /// For a claim that takes over, and has no type.
    pub(super) fn into_outcome(self) -> Outcome {
        match self {
            Self::Outcome(outcome) => outcome,
            other => unreachable!("a plain claim is never answered with {other:?}"),
        }
    }
}

impl ClaimOp {
    pub(crate) fn new(tenant: &Tenant, key: &[u8], fingerprint: Fingerprint) -> Self {
        let (store, terms) = (tenant.store.clone(), tenant.store.0.terms(&tenant.name));
        Self {
            id: tenant.id(key),
            fingerprint,
            terms,
            options: Options::default(),
            extras: store.0.plain_extras.clone(),
            form: ResultForm::Raw,
            store,
        }
    }

    /// For `run` and the layer. `label` is used if the store has labels, and the claim has none.
    pub(crate) fn made_by(self, form: ResultForm, label: impl FnOnce() -> String) -> Self {
        let has_own = self.extras.as_ref().is_some_and(|extras| extras.label.is_some());
        let claim = Self { form, ..self };
        if claim.store.0.has_labels && !has_own { claim.label(label()) } else { claim }
    }

    /// For `run`, whose work is named by an operation or else by its request's type.
    pub(crate) fn typed(mut self, operation: &str, request_type: Option<String>) -> Self {
        let name = request_type.as_deref().unwrap_or(operation);
        if !name.is_empty() {
            let extras = Arc::make_mut(self.extras.get_or_insert_default());
            extras.downstream_scope = DownstreamScope::of(&self.store.0.namespace, name);
            extras.request_type = request_type.map(Extras::cut);
        }
        self.made_by(ResultForm::Typed, || operation.into())
    }

    /// Says what the work is, for whoever [looks at](crate::Record::label) the key later. A label
    /// is cut to 200 bytes. It is stored whatever
    /// [`Builder::labels`](crate::Builder::labels) says.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        let label = label.into();
        if !label.is_empty() {
            Arc::make_mut(self.extras.get_or_insert_default()).set_label(label);
        }
        self
    }

    /// How long the result is kept after its completion, in place of the tenant's TTL.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { options: Options { ttl: Some(ttl), ..self.options }, ..self }
    }

    /// Ends the claim after this long unless it is [renewed](crate::Claim::renew), for handlers
    /// that may hang. From then on its writes are refused, and the next caller gets
    /// [`Outcome::Recovered`]. Without a lease, a claim lasts as long as its guard.
    pub fn lease(self, lease: Duration) -> Self {
        Self { options: Options { lease: Some(lease), ..self.options }, ..self }
    }

    /// Waits up to this long for another owner to finish or vanish before it answers
    /// [`Outcome::InProgress`]. This is real time, even under a manual clock.
    pub fn wait(self, wait: Duration) -> Self {
        Self { options: Options { wait, ..self.options }, ..self }
    }

    /// Stores these bytes with the claim, until the work is finished. With them, a
    /// [`Reconciler`](crate::Reconciler) can finish the work although no client retries.
    ///
    /// They share the limit on results with the recovery point. A later attempt that stores no
    /// request keeps the earlier one's.
    pub fn store_request(mut self, request: impl AsRef<[u8]>) -> Self {
        match self.store.0.settings.limits.payload("stored request", request.as_ref()) {
            Ok(request) => {
                Arc::make_mut(self.extras.get_or_insert_default()).request = Some(request)
            }
            Err(error) => self.id = Err(error),
        }
        self
    }

    /// Runs the call on this thread. It needs no async runtime.
    pub fn blocking(self) -> Result<Outcome> {
        block_on(self.outcome(Caller::Blocking))
    }

    fn outcome(self, caller: Caller) -> impl Future<Output = Result<Outcome>> {
        self.start(caller, Takeover::Always, || None, Answer::into_outcome)
    }

    pub(crate) fn answer(
        self,
        caller: Caller,
        takeover: Takeover,
        format_1: impl Fn() -> Option<Fingerprint>,
    ) -> impl Future<Output = Result<Answer>> {
        self.start(caller, takeover, format_1, |answer| answer)
    }

    /// Not an `async fn`, nor a nest of them: each would keep its own copy of the arguments, and
    /// with a thousand callers the size of this future shows in the rate.
    fn start<T>(
        self,
        caller: Caller,
        takeover: Takeover,
        format_1: impl Fn() -> Option<Fingerprint>,
        convert: fn(Answer) -> T,
    ) -> impl Future<Output = Result<T>> {
        let mut contest = self.contest(caller, takeover);
        async move {
            let contest = contest.as_mut().map_err(|error| error.clone())?;
            let answer = contest.decide(None, format_1).await;
            contest.count(answer.as_ref());
            answer.map(convert)
        }
    }

    pub(super) fn contest(self, caller: Caller, takeover: Takeover) -> Result<Contest> {
        refuse_reentry(caller)?;
        let ttl = self.options.ttl.map_or(Ok(self.terms.ttl), |ttl| Span::checked("TTL", ttl))?;
        let lease = self.options.lease.map(|lease| Span::checked("lease", lease)).transpose()?;
        let settings = &self.store.0.settings;
        let request = Request {
            id: self.id?,
            fingerprint: self.fingerprint,
            lease,
            ttl,
            keep_abandoned: settings.abandoned_ttl.max(ttl),
            downstream: settings.downstream_keys.for_ttl(ttl),
            takeover,
            extras: self.extras,
        };
        Ok(Contest {
            store: self.store,
            request,
            lease,
            claimant: Claimant::Reader(self.form),
            quota: self.terms.quota,
            wait: self.options.wait,
            caller,
            bid: None,
            waiter: None,
        })
    }
}

/// Makes the caller the owner of an abandoned record, unless that has changed since it was read.
pub(crate) async fn reconcile(
    store: &Store,
    abandoned: Arc<Record>,
    lease: Option<Duration>,
    caller: Caller,
) -> Result<Option<crate::Claim>> {
    let (id, terms) = (
        abandoned.id.clone(),
        store.0.terms(&onceward_core::TenantName::new(abandoned.id.tenant())?),
    );
    let options =
        Options { ttl: Some(store.0.ttl_after(&abandoned)?.into()), lease, wait: Duration::ZERO };
    // The contest replaces this fingerprint with the record's.
    let claim = ClaimOp {
        store: store.clone(),
        id: Ok(id),
        fingerprint: Fingerprint::of([]),
        terms,
        options,
        extras: None,
        form: ResultForm::Raw,
    };
    let mut contest = claim.contest(caller, Takeover::Always)?;
    contest.claimant = Claimant::Reconciler;
    Ok(match contest.take_over(abandoned).await? {
        Some(Outcome::Recovered(claim)) => Some(claim),
        _ => None,
    })
}

impl IntoFuture for ClaimOp {
    type Output = Result<Outcome>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Outcome>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.outcome(Caller::Async))
    }
}
