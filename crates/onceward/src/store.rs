use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use onceward_core::{
    Backend, Blob, Caller, Clock, DownstreamScope, EncryptionMark, Error, ErrorKind, Extras,
    RecordId, Result, ResultForm, Span, Submitted, Swap, Swapped, TenantName, Token, TokenMint,
    Version, random_u64,
};
use onceward_engine::Engine;
use onceward_engine::fs::OsDirectory;
use parking_lot::{Mutex, RwLock};

use crate::claim::{KeepAlive, Waiters};
use crate::encryption::Encryption;
use crate::fork::OpenersBackend;
use crate::limits::Limits;
use crate::policy::{Policy, Terms};
use crate::shutdown::{CloseOp, OpenClaims};
use crate::stats::{Counters, Stats};
use crate::{Builder, DownstreamKeys, Op, Record, Tenant, admin, telemetry};

/// A store of idempotency records. Clones share it.
///
/// When the last handle and the last claim are dropped, it closes and unlocks its directory. That
/// one drop waits for the disk; use [`close`](Self::close) to keep the wait off an executor.
///
/// Handles belong to the process that opened the store. In a forked child their calls fail with
/// [`Closed`](ErrorKind::Closed), and dropping them does nothing.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Shared>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) terms: Terms,
    pub(crate) abandoned_ttl: Span,
    pub(crate) downstream_keys: DownstreamKeys,
    pub(crate) limits: Limits,
}

pub(crate) struct Shared {
    /// First, so that the socket is gone before the directory is unlocked.
    pub(crate) admin_socket: Mutex<Option<admin::Listener>>,
    pub(crate) backend: OpenersBackend,
    engine: Option<Arc<Engine>>,
    pub(crate) settings: Settings,
    pub(crate) has_labels: bool,
    pub(crate) namespace: String,
    /// What each claim's extras start as.
    pub(crate) plain_extras: Option<Arc<Extras>>,
    pub(crate) timer: Arc<dyn Clock>,
    pub(crate) encryption: Encryption,
    overrides: RwLock<HashMap<TenantName, Terms>>,
    /// Spares most stores the lock.
    ever_overridden: AtomicBool,
    tokens: TokenMint,
    pub(crate) open_claims: OpenClaims,
    pub(crate) waiters: Waiters,
    pub(crate) keep_alive: Option<KeepAlive>,
    pub(crate) counters: Counters,
}

impl Store {
    /// Opens the store in `directory` with the default settings. See [`Builder::open`].
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        Self::builder().open(directory)
    }

    /// A store in memory with the default settings, for tests.
    pub fn in_memory() -> Result<Self> {
        Self::builder().in_memory()
    }

    /// The default settings, to change.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        engine: Option<Arc<Engine>>,
        builder: &Builder,
    ) -> Result<Self> {
        telemetry::register_counters();
        let keep_alive = backend.liveness_lease().map(KeepAlive::start).transpose()?;
        let scope = DownstreamScope::of(&builder.downstream_namespace, "");
        let with_scope = |it| Extras { downstream_scope: Some(it), ..Extras::default() }.into();
        Ok(Self(Arc::new(Shared {
            namespace: builder.downstream_namespace.clone(),
            plain_extras: scope.map(with_scope),
            timer: builder.timer.0.clone(),
            admin_socket: Mutex::default(),
            backend: OpenersBackend::new(backend)?,
            has_labels: builder.labels.unwrap_or(engine.is_some()),
            engine,
            settings: builder.settings()?,
            encryption: Encryption::new(builder)?,
            overrides: RwLock::default(),
            ever_overridden: false.into(),
            tokens: TokenMint::new(random_u64()?),
            open_claims: OpenClaims::default(),
            waiters: Waiters::default(),
            keep_alive,
            counters: Counters::default(),
        })))
    }

    /// A tenant's view of the store. Tenants need no creating, and this does no I/O.
    ///
    /// # Errors
    /// If the name is empty or over the limit, and in a forked child.
    pub fn tenant(&self, name: impl AsRef<str>) -> Result<Tenant> {
        self.0.refuse_fork()?;
        self.0.settings.limits.check_tenant(name.as_ref())?;
        Ok(Tenant { store: self.clone(), name: TenantName::new(name.as_ref())? })
    }

    /// Overrides one tenant's TTL and quota for its later claims. Policies are configuration:
    /// set them again after each opening, and on each replica.
    ///
    /// ```
    /// use onceward::{ErrorKind, Fingerprint, Policy, Quota, Store};
    ///
    /// let store = Store::in_memory()?;
    /// store.set_policy("trial", Policy::new().quota(Quota::new().keys(1)))?;
    /// let trial = store.tenant("trial")?;
    /// trial.claim("first", Fingerprint::of("")).blocking()?;
    /// let refused = trial.claim("second", Fingerprint::of("")).blocking().unwrap_err();
    /// assert_eq!(refused.kind(), ErrorKind::QuotaExceeded);
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn set_policy(&self, tenant: impl AsRef<str>, policy: Policy) -> Result<()> {
        let (name, terms) = (self.tenant(tenant)?.name, policy.over(self.0.settings.terms)?);
        let mut overrides = self.0.overrides.write();
        if policy == Policy::new() {
            overrides.remove(&name);
        } else {
            overrides.insert(name, terms);
            self.0.ever_overridden.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Frees the memory and disk of expired records now, and counts them. Records are freed in
    /// batches, so one may wait for neighbours that expire within 1% of its TTL, or a second.
    pub fn sweep(&self) -> Op<u64> {
        let store = self.clone();
        Op::new(|_| async move { store.0.backend.sweep().await })
    }

    /// What the store holds, and what it has done since it was opened. With the `metrics` feature,
    /// this also sets the gauges. On a shared backend it counts the server's records, in pages.
    pub fn stats(&self) -> Op<Stats> {
        let store = self.clone();
        Op::new(|_| async move {
            let stats = Stats::new(store.0.counters.read(), store.0.backend.stats().await?);
            telemetry::set_gauges(&stats);
            Ok(stats)
        })
    }

    /// Succeeds if the store would take a new claim, and otherwise says why not.
    pub fn health(&self) -> Op<()> {
        let store = self.clone();
        Op::new(|_| async move {
            store.0.open_claims.check()?;
            store.0.backend.health().await?;
            store.0.check_clear_text(true)
        })
    }

    /// Copies an embedded store while claims go on, and counts the records.
    ///
    /// The copy is itself a store. It is of one moment, holds all that was acknowledged before the
    /// call, and is verified as it is written. Claims that were open are abandoned in it.
    ///
    /// `destination` is an empty directory, or an earlier backup of this store that has taken no
    /// write. Then only what is new is copied, and the earlier backup stays whole if this one fails.
    ///
    /// ```
    /// # use onceward::{Fingerprint, Store};
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let (store, destination) = (Store::in_memory()?, scratch.path().join("backup"));
    /// store.tenant("shop")?.claim("order-1", Fingerprint::of("")).blocking()?;
    /// assert_eq!(store.backup(&destination).blocking()?, 1);
    /// assert!(Store::open(&destination)?.tenant("shop")?.get("order-1").blocking()?.is_some());
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn backup(&self, destination: impl AsRef<Path>) -> Op<u64> {
        let (store, destination) = (self.clone(), PathBuf::from(destination.as_ref()));
        Op::new(|_| async move {
            let copied =
                store.0.engine()?.backup(OsDirectory::new(destination), Arc::new(|_, _| {}));
            Ok(copied.await?.records)
        })
    }

    /// Refuses new claims on every handle, lets open ones finish, and closes the store.
    ///
    /// ```
    /// # use onceward::{ErrorKind, Store};
    /// let store = Store::in_memory()?;
    /// store.close().timeout(std::time::Duration::from_secs(10)).blocking()?;
    /// assert_eq!(store.health().blocking().unwrap_err().kind(), ErrorKind::Closed);
    /// # Ok::<(), onceward::Error>(())
    /// ```
    pub fn close(&self) -> CloseOp {
        CloseOp::new(self.clone())
    }
}

impl Shared {
    pub(crate) fn terms(&self, tenant: &TenantName) -> Terms {
        let may_read = self.ever_overridden.load(Ordering::Acquire) && self.refuse_fork().is_ok();
        let overrides = may_read.then(|| self.overrides.read());
        overrides.and_then(|all| all.get(tenant).copied()).unwrap_or(self.settings.terms)
    }

    /// The TTL for the result of unfinished work whose caller is gone.
    pub(crate) fn ttl_after(&self, unfinished: &onceward_core::Record) -> Result<Span> {
        if let Some(own_ttl) = unfinished.unfinished().and_then(|work| work.ttl) {
            return Ok(own_ttl);
        }
        let tenant_ttl = self.terms(&TenantName::new(unfinished.id.tenant())?).ttl;
        Ok(tenant_ttl.max(unfinished.claim_ttl().unwrap_or_default()))
    }

    /// Copies a result, unless it is too large or its reader could not replay it.
    pub(crate) fn result_for(
        &self,
        id: &RecordId,
        reader: Option<ResultForm>,
        result: &[u8],
    ) -> Result<Blob> {
        reader.map_or(Ok(()), |reader| reader.check(id, result))?;
        self.settings.limits.payload("result", result)
    }

    /// A token for a write that keeps the record's fingerprint, and so the rules that it was made by.
    pub(crate) fn mint_token_after(&self, record: &onceward_core::Record) -> Token {
        let token = self.mint_token();
        if record.version.token.may_be_format_1() { token.as_format_1() } else { token }
    }

    /// Refuses to store what `is_clear_text`, if the store encrypts and this process does not.
    pub(crate) fn check_clear_text(&self, is_clear_text: bool) -> Result<()> {
        let is_refused = is_clear_text && !self.encryption.is_on() && self.backend.encrypts();
        if is_refused { Err(EncryptionMark::refusal()) } else { Ok(()) }
    }

    /// A record for a caller, who must be able to read all of it.
    pub(crate) fn decrypted(&self, record: Record) -> Result<Record> {
        Ok(Record { plain: Some(self.encryption.decrypt(record.inner.clone())?), ..record })
    }

    pub(crate) fn mint_token(&self) -> Token {
        self.tokens.mint()
    }

    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        self.refuse_fork()?;
        let unsupported =
            || Error::new(ErrorKind::Unsupported, "only an embedded store can do this");
        self.engine.as_ref().ok_or_else(unsupported)
    }

    /// Submits a swap now, and resolves to its fate.
    pub(crate) fn swap(&self, swap: Swap, caller: Caller) -> impl Future<Output = Result<Swapped>> {
        let mut sent = self.send(swap, caller);
        poll_fn(move |context| sent.poll(self, context))
    }

    pub(crate) fn send(&self, swap: Swap, caller: Caller) -> Sent {
        let version = swap.write.record().map(|record| record.version);
        Sent { version, submitted: self.backend.swap(swap, caller) }
    }

    /// The same for swaps on different keys, which share a sync or a round trip.
    pub(crate) fn send_many(
        &self,
        swaps: Vec<Swap>,
        caller: Caller,
    ) -> impl Iterator<Item = Sent> + use<> {
        let version = |swap: &Swap| swap.write.record().map(|record| record.version);
        let versions: Vec<_> = swaps.iter().map(version).collect();
        let submitted = versions.into_iter().zip(self.backend.swap_many(swaps, caller));
        submitted.map(|(version, submitted)| Sent { version, submitted })
    }
}

/// A swap on its way. Dropping this cancels nothing.
pub(crate) struct Sent {
    version: Option<Version>,
    submitted: Submitted,
}

impl Sent {
    /// A backend that sends a swap again after a lost reply finds the first copy in its way, which
    /// is a success unless its lease has run out meanwhile.
    pub(crate) fn poll(
        &mut self,
        store: &Shared,
        context: &mut Context<'_>,
    ) -> Poll<Result<Swapped>> {
        self.submitted.poll(&*store.backend, context).map_ok(|swapped| {
            if let Swapped::Refused(seen) = &swapped
                && let Some(own) =
                    seen.record.as_ref().filter(|record| Some(record.version) == self.version)
                && (!own.is_open() || own.is_held(seen.now))
            {
                return Swapped::Applied(own.written_at);
            }
            swapped
        })
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
