use std::fmt;
use std::time::Duration;

use onceward::{Op, Store};
use onceward_remote::Settings;

use crate::Replicas;
use crate::address::Address;
use crate::check::Eviction;
use crate::connection::Connector;
use crate::names::Prefix;
use crate::server::Redis;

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
    eviction: Eviction,
    replicas: Option<Replicas>,
    root_certificates: Option<Vec<u8>>,
    settings: Settings,
}

impl Builder {
    pub(crate) fn new(url: &str) -> Self {
        let (prefix, eviction) = ("onceward".into(), Eviction::Refused);
        Self {
            urls: vec![url.into()],
            prefix,
            eviction,
            replicas: None,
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
    pub fn allow_eviction(self) -> Self {
        Self { eviction: Eviction::Allowed, ..self }
    }

    /// For onceward's own tool: accepts such a server, and has its health say so.
    #[doc(hidden)]
    pub fn report_eviction(self) -> Self {
        Self { eviction: Eviction::Reported, ..self }
    }

    /// Acknowledges a write, and replays a result, only once this many of the server's replicas
    /// have it. A failover to one of those then loses nothing that was acknowledged.
    ///
    /// While too few replicas answer, calls fail as unavailable. A primary that has failed is no
    /// replica of the new one, so run one more replica than you wait for.
    pub fn wait_for(self, replicas: Replicas) -> Self {
        Self { replicas: Some(replicas).filter(|replicas| replicas.count() > 0), ..self }
    }

    /// Trusts these PEM certificates in place of the system's. The URL must ask for TLS.
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificates: Some(pem.into()), ..self }
    }

    /// How long after a replica dies or stalls its claims count as abandoned. The default is 10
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

    /// Connects. A server that is not known to sync each write is reported in a `tracing` warning
    /// and in [`Stats::synced`](onceward::Stats::synced).
    ///
    /// # Errors
    /// [`Unavailable`](onceward::ErrorKind::Unavailable) if the server is down or refuses,
    /// [`Unsupported`](onceward::ErrorKind::Unsupported) if it may evict, is too old, or denies
    /// this user a command that the store needs, and
    /// [`InvalidInput`](onceward::ErrorKind::InvalidInput) for a setting.
    pub fn connect(self) -> Op<Store> {
        let store = onceward::internal::backend_settings(&self.settings.store);
        onceward_remote::connect(self.settings, move |timeout| {
            if !store?.create {
                let message =
                    "Redis cannot tell a missing store from an empty one: leave out create(false)";
                return Err(onceward::Error::new(onceward::ErrorKind::Unsupported, message));
            }
            let address = Address::new(&self.urls, self.root_certificates)?;
            let connector = Connector::new(address, self.replicas, timeout);
            Ok(Redis::new(connector, Prefix::new(self.prefix)?, self.eviction))
        })
    }
}

impl fmt::Debug for Builder {
    /// Without the URLs, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
