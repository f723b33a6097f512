use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use onceward::{Op, Store};
use onceward_remote::Settings;

use crate::address::Address;
use crate::client::Redis;
use crate::connection::Connector;
use crate::names::Prefix;
use crate::replicas::{Failover, Policy, Prober, Replicas, Waiter};
use crate::tolerance::{Tolerance, Treatment};

/// The settings of a store on Redis or Valkey. Give every replica the same.
///
/// ```no_run
/// let store = onceward_redis::builder("redis://node-1.internal")
///     .seed("redis://node-2.internal")
///     .prefix("billing")
///     .connect()
///     .blocking()?;
/// assert!(store.stats().blocking()?.synced, "the server may lose keys in a crash");
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    urls: Vec<String>,
    prefix: String,
    tolerance: Tolerance,
    replicas: Policy,
    root_certificates: Option<Vec<u8>>,
    settings: Settings,
}

impl Builder {
    pub(crate) fn new(url: &str) -> Self {
        Self {
            urls: vec![url.into()],
            prefix: "onceward".into(),
            tolerance: Tolerance::of_all(Treatment::Refused),
            replicas: Policy { failover: Failover::KeepsAll, least: None },
            root_certificates: None,
            settings: Settings::default(),
        }
    }

    /// The store's TTLs, quotas and limits. Its settings for a directory have no effect here.
    pub fn store(mut self, store: onceward::Builder) -> Self {
        self.settings.store = store;
        self
    }

    /// Another node of the same cluster, to start from if the first is down.
    pub fn seed(mut self, url: impl Into<String>) -> Self {
        self.urls.push(url.into());
        self
    }

    /// What the store's keys start with, in place of `onceward`: up to 64 letters, digits, dots,
    /// dashes and underscores. Stores with different prefixes are apart.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Accepts a server whose `maxmemory-policy` is not `noeviction`. An evicted key is new again,
    /// and **its work can run twice with no warning**.
    pub fn allow_eviction(mut self) -> Self {
        self.tolerance.eviction = Treatment::Allowed;
        self
    }

    /// Accepts a server that is known to answer before it syncs, as Redis does with its stock
    /// settings. After a crash of that server, **finished keys can be new again**.
    pub fn allow_unsynced(mut self) -> Self {
        self.tolerance.unsynced = Treatment::Allowed;
        self
    }

    /// For onceward's own tool: accepts a server that may evict or does not sync, and has its
    /// health say so.
    #[doc(hidden)]
    pub fn report_eviction(self) -> Self {
        Self { tolerance: Tolerance::of_all(Treatment::Reported), ..self }
    }

    /// Waits only for the replicas that [`wait_for`](Self::wait_for) asks for. Without this, a store
    /// behind Sentinel or in a cluster waits for every replica that is not marked down.
    ///
    /// A replica that is far away, has just failed or is catching up then delays no write, but
    /// **a failover can lose acknowledged keys, and their work can run twice**.
    pub fn allow_failover_loss(mut self) -> Self {
        self.replicas.failover = Failover::MayLose;
        self
    }

    /// Acknowledges a write, and replays a result, only once at least this many of the server's
    /// replicas have it. While fewer answer, calls fail as unavailable.
    ///
    /// Behind Sentinel or in a cluster the store also waits for every replica that is not marked
    /// down, so this only keeps it from going on with too few. With any other kind of failover,
    /// give the number of all replicas that could be promoted.
    pub fn wait_for(mut self, replicas: Replicas) -> Self {
        self.replicas.least = Some(replicas).filter(|replicas| replicas.count() > 0);
        self
    }

    /// Trusts these PEM certificates in place of the system's. The URL must ask for TLS.
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificates: Some(pem.into()), ..self }
    }

    /// How long after a replica dies or stalls its claims are in doubt. The default is 10
    /// seconds. Live claims are renewed two to five times in a lease.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// How long a call may take, with its retries. The default is 5 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Connects. A server that has its log on and forbids `CONFIG` is accepted, but is not known to
    /// sync: a `tracing` warning and [`Stats::synced`](onceward::Stats::synced) say so.
    ///
    /// # Errors
    /// [`Unavailable`](onceward::ErrorKind::Unavailable) if the server is down or refuses,
    /// [`Unsupported`](onceward::ErrorKind::Unsupported) if it may evict, does not sync, is too
    /// old, or denies this user a command that the store needs, and
    /// [`InvalidInput`](onceward::ErrorKind::InvalidInput) for a setting.
    pub fn connect(self) -> Op<Store> {
        let store = onceward::internal::backend_settings(&self.settings.store);
        onceward_remote::connect(self.settings, move |timeout| {
            if !store?.create {
                let message =
                    "Redis cannot tell a missing store from an empty one: leave out create(false)";
                return Err(onceward::Error::new(onceward::ErrorKind::Unsupported, message));
            }
            let address = Arc::new(Address::new(&self.urls, self.root_certificates)?);
            let connector = Arc::new(Connector::new(address.clone()));
            let prober = Prober::new(address, self.replicas, timeout);
            let waiter = Waiter::new(prober, connector.clone(), timeout);
            Ok(Redis::new(connector, waiter, Prefix::new(self.prefix)?, self.tolerance))
        })
    }
}

impl fmt::Debug for Builder {
    /// Without the URLs, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
