//! The state behind a [`Store`](crate::Store), its tenants and its claims.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use onceward_core::{
    Backend, Blob, Clock, DownstreamScope, EncryptionMark, Error, ErrorKind, Extras, ProcessId,
    RecordId, Result, ResultForm, Span, TenantName, Token, TokenMint,
};
use onceward_engine::Engine;
use parking_lot::{Mutex, RwLock};

use crate::base::downstream::DownstreamKeys;
use crate::base::limits::Limits;
use crate::base::policy::{Policy, Terms};
use crate::base::stats::Counters;
use crate::base::telemetry::register_counters;
use crate::codec::encryption::Encryption;
use crate::codec::record::Record;
use crate::state::fork::OpenersBackend;
use crate::state::keep_alive::KeepAlive;
use crate::state::missing_key::MissingKey;
use crate::state::open_claims::OpenClaims;
use crate::state::waiters::Waiters;

pub(crate) struct Settings {
    pub(crate) terms: Terms,
    pub(crate) abandoned_ttl: Span,
    pub(crate) downstream_keys: DownstreamKeys,
    /// Part of the derived downstream keys.
    pub(crate) namespace: String,
    pub(crate) has_labels: bool,
    pub(crate) limits: Limits,
    /// What steps wait on.
    pub(crate) timer: Arc<dyn Clock>,
}

/// Every call writes the padded fields and the count of the `Arc`, and only reads the others. If they
/// shared cache lines, each write would slow down the other cores' reads.
pub(crate) struct StoreState {
    /// It listens until this is dropped. It comes first, so that the socket is gone before the
    /// directory is unlocked.
    pub(crate) admin_socket: Mutex<Option<Box<dyn Send>>>,
    pub(crate) backend: OpenersBackend,
    /// Set if this process holds an embedded store's lock, or once it does.
    engine: Arc<OnceLock<Arc<Engine>>>,
    pub(crate) settings: Settings,
    /// What each claim's extras start as.
    pub(crate) plain_extras: Option<Arc<Extras>>,
    pub(crate) encryption: Encryption,
    overrides: RwLock<HashMap<TenantName, Terms>>,
    /// Until this is set, no claim has to take the lock of `overrides`.
    ever_overridden: AtomicBool,
    tokens: CachePadded<TokenMint>,
    pub(crate) open_claims: CachePadded<OpenClaims>,
    pub(crate) waiters: Waiters,
    pub(crate) keep_alive: Option<KeepAlive>,
    pub(crate) counters: CachePadded<Counters>,
    /// What the last whole listing of each tenant's reconciler found, or of the store's under `None`.
    pub(crate) given_up: Mutex<HashMap<Option<TenantName>, u64>>,
    pub(crate) missing_key: MissingKey,
}

impl StoreState {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        engine: Arc<OnceLock<Arc<Engine>>>,
        process: ProcessId,
        settings: Settings,
        encryption: Encryption,
    ) -> Result<Self> {
        register_counters();
        let scope = DownstreamScope::of(&settings.namespace, "");
        let with_scope = |it| Extras { downstream_scope: Some(it), ..Extras::default() }.into();
        Ok(Self {
            admin_socket: Mutex::default(),
            keep_alive: backend.liveness_lease().map(KeepAlive::start).transpose()?,
            backend: OpenersBackend::new(backend)?,
            engine,
            plain_extras: scope.map(with_scope),
            settings,
            encryption,
            overrides: RwLock::default(),
            ever_overridden: false.into(),
            tokens: TokenMint::new(process.0).into(),
            open_claims: CachePadded::default(),
            waiters: Waiters::default(),
            counters: CachePadded::default(),
            given_up: Mutex::default(),
            missing_key: MissingKey::default(),
        })
    }

    /// Fails in a forked child. Call it before taking a lock that another thread may have held at
    /// the fork, because that thread will never let go.
    #[inline]
    pub(crate) fn refuse_fork(&self) -> Result<()> {
        self.backend.refuse_fork()
    }

    #[inline]
    pub(crate) fn id(&self, tenant: &TenantName, key: &[u8]) -> Result<RecordId> {
        self.settings.limits.check_key(key).map(|()| tenant.id(key))
    }

    pub(crate) fn set_policy(&self, tenant: TenantName, policy: Policy) -> Result<()> {
        let (terms, mut overrides) = (policy.over(self.settings.terms)?, self.overrides.write());
        if policy == Policy::new() {
            overrides.remove(&tenant);
        } else {
            overrides.insert(tenant, terms);
            self.ever_overridden.store(true, Ordering::Release);
        }
        Ok(())
    }

    #[inline]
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

    /// A token for a write that keeps the record's reader, its fingerprint, and the rules that this was made by.
    pub(crate) fn mint_token_after(&self, record: &onceward_core::Record) -> Token {
        self.mint_token().after(record.version.token).with_result_form(record.result_form())
    }

    /// Refuses to store what `is_clear_text`, if the store encrypts and this process does not.
    pub(crate) fn check_clear_text(&self, is_clear_text: bool) -> Result<()> {
        let is_refused = is_clear_text && !self.encryption.is_on() && self.backend.encrypts();
        if is_refused { Err(EncryptionMark::refusal()) } else { Ok(()) }
    }

    pub(crate) fn keys_given_up(&self) -> u64 {
        let counts = self.given_up.lock();
        counts.get(&None).copied().unwrap_or_else(|| counts.values().sum())
    }

    /// A record for a caller, who must be able to read all of it.
    pub(crate) fn decrypted(&self, record: Record) -> Result<Record> {
        Ok(Record { plain: Some(self.encryption.decrypt(record.inner.clone())?), ..record })
    }

    #[inline]
    pub(crate) fn mint_token(&self) -> Token {
        self.tokens.mint()
    }

    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        self.refuse_fork()?;
        let unsupported =
            || Error::new(ErrorKind::Unsupported, "only an embedded store can do this");
        self.engine.get().ok_or_else(unsupported)
    }
}

impl Drop for StoreState {
    fn drop(&mut self) {
        if self.refuse_fork().is_err() {
            std::mem::forget((self.backend.clone(), self.admin_socket.get_mut().take()));
        }
    }
}

impl fmt::Debug for StoreState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
