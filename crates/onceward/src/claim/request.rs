//! A claim before it is sent: its key and its options.

use std::sync::Arc;
use std::time::Duration;

use onceward_core::rules::{Request, Takeover};
use onceward_core::{
    ClaimMachine, DownstreamScope, Extras, Fingerprint, RecordId, Result, ResultForm, Span,
    TenantName,
};

use crate::base::policy::Terms;
use crate::claim::pending::PendingClaim;
use crate::state::store::StoreState;

/// A claim that has not started. Set its options, then `.await` it or call
/// [`blocking`](Self::blocking). Dropping its future at any point leaves the key unclaimed.
///
/// # Errors
/// An empty or oversized key and a zero or overflowing TTL or lease change nothing. A new key is
/// refused at a quota, on a full disk, and once the store is closing.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is awaited or `.blocking()` is called"]
pub struct ClaimOp {
    pub(super) store: Arc<StoreState>,
    pub(crate) id: Result<RecordId>,
    pub(crate) fingerprint: Fingerprint,
    pub(crate) format_1_fingerprint: Option<Fingerprint>,
    terms: Terms,
    pub(crate) options: Options,
    extras: Option<Arc<Extras>>,
    form: ResultForm,
}

/// What a batch's claims have in common.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) ttl: Option<Duration>,
    pub(crate) lease: Option<Duration>,
    pub(crate) wait: Duration,
}

/// What a caller takes over that may or may not have asked to resume.
pub(crate) fn takeover(resumes: bool) -> Takeover {
    if resumes { Takeover::Always } else { Takeover::Never }
}

impl ClaimOp {
    #[inline(always)]
    pub(crate) fn new(
        store: &Arc<StoreState>,
        tenant: &TenantName,
        key: &[u8],
        fingerprint: Fingerprint,
    ) -> Self {
        Self {
            store: store.clone(),
            id: store.id(tenant, key),
            fingerprint,
            format_1_fingerprint: None,
            terms: store.terms(tenant),
            options: Options::default(),
            extras: store.plain_extras.clone(),
            form: ResultForm::Raw,
        }
    }

    /// For `run` and the layer. `label` is used if the store has labels, and the claim has none.
    pub(crate) fn made_by(self, form: ResultForm, label: impl FnOnce() -> String) -> Self {
        let has_own = self.extras.as_ref().is_some_and(|extras| extras.label.is_some());
        let claim = Self { form, ..self };
        if claim.store.settings.has_labels && !has_own { claim.label(label()) } else { claim }
    }

    /// For `run`, whose work is named by an operation or else by its request's type.
    pub(crate) fn typed(mut self, operation: &str, request_type: Option<String>) -> Self {
        let name = request_type.as_deref().unwrap_or(operation);
        if !name.is_empty() {
            let extras = Arc::make_mut(self.extras.get_or_insert_default());
            extras.downstream_scope = DownstreamScope::of(&self.store.settings.namespace, name);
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
    /// [`Outcome::Recovered`](crate::Outcome::Recovered). Without a lease, a claim lasts as long as its guard.
    pub fn lease(self, lease: Duration) -> Self {
        Self { options: Options { lease: Some(lease), ..self.options }, ..self }
    }

    /// Waits up to this long for another owner to finish or vanish before it answers
    /// [`Outcome::InProgress`](crate::Outcome::InProgress). This is real time, even under a manual clock.
    pub fn wait(self, wait: Duration) -> Self {
        Self { options: Options { wait, ..self.options }, ..self }
    }

    /// Stores these bytes with the claim, until the work is finished. With them, a
    /// [`Reconciler`](crate::Reconciler) can finish the work although no client retries.
    ///
    /// They share the limit on results with the recovery point. A later attempt that stores no
    /// request keeps the earlier one's.
    pub fn store_request(mut self, request: impl AsRef<[u8]>) -> Self {
        match self.store.settings.limits.payload("stored request", request.as_ref()) {
            Ok(request) => {
                Arc::make_mut(self.extras.get_or_insert_default()).request = Some(request)
            }
            Err(error) => self.id = Err(error),
        }
        self
    }

    /// Checks the options, and makes the claim ready to be sent.
    #[inline(always)]
    pub(crate) fn into_pending(self, takeover: Takeover) -> Result<PendingClaim> {
        let options = self.options;
        self.into_pending_with(options, takeover)
    }

    /// The same, with the options of a batch or a reconciler in place of its own.
    #[inline(always)]
    pub(crate) fn into_pending_with(
        self,
        options: Options,
        takeover: Takeover,
    ) -> Result<PendingClaim> {
        let ttl = options.ttl.map_or(Ok(self.terms.ttl), |ttl| Span::checked("TTL", ttl))?;
        let lease = options.lease.map(|lease| Span::checked("lease", lease)).transpose()?;
        let (id, settings) = (self.id?, &self.store.settings);
        let hash = self.store.backend.hash(&id);
        let request = Request {
            id,
            fingerprint: self.fingerprint,
            format_1_fingerprint: self.format_1_fingerprint,
            lease,
            ttl,
            keep_abandoned: settings.abandoned_ttl.max(ttl),
            downstream: settings.downstream_keys.for_ttl(ttl),
            takeover,
            extras: self.extras,
        };
        Ok(PendingClaim::new(
            self.store,
            ClaimMachine::new(request, self.form),
            self.terms.quota,
            hash,
        ))
    }
}
