use std::fmt;
use std::time::Duration;

use onceward::{Op, Result, Store};
use onceward_sql::{Options, Purpose, Unsynced};

use crate::hosts::Hosts;
use crate::pool::Pool;

/// The settings of a store on PostgreSQL. Give every replica the same.
///
/// ```
/// use std::time::Duration;
///
/// let builder = onceward_postgres::builder("postgres://localhost/app")
///     .store(onceward::Store::builder().ttl(Duration::from_secs(3600)))
///     .table("billing.idempotency_keys")
///     .pool_size(32);
/// assert!(builder.schema_sql()?.contains(r#"CREATE TABLE "billing"."idempotency_keys""#));
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    url: String,
    root_certificates: Option<Vec<u8>>,
    options: Options,
}

impl Builder {
    pub(crate) fn new(url: &str) -> Self {
        Self { url: url.into(), root_certificates: None, options: Options::new(16) }
    }

    /// The store's TTLs, quotas and limits. Its settings for a directory have no effect here.
    pub fn store(mut self, store: onceward::Builder) -> Self {
        self.options.settings.store = store;
        self
    }

    /// The table, as `name` or `schema.name`, in place of `onceward_records`. Each part is up to 48
    /// lower-case letters, digits and underscores.
    pub fn table(mut self, table: impl Into<String>) -> Self {
        self.options.table = table.into();
        self
    }

    /// Whether connecting creates a missing table, as it does by default. If not, that is an error of
    /// the kind [`NotAStore`](onceward::ErrorKind::NotAStore).
    pub fn create_table(mut self, create_table: bool) -> Self {
        self.options.create_table = create_table;
        self
    }

    /// The most connections that the store opens: 16 by default, 1,024 at most. While
    /// statements hang, it opens one more to ask the server about them.
    pub fn pool_size(mut self, pool_size: usize) -> Self {
        self.options.connections = pool_size;
        self
    }

    /// Requires TLS, and trusts these PEM certificates in place of the system's.
    ///
    /// The host's name is checked too, unless the URL has `sslmode=verify-ca`.
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificates: Some(pem.into()), ..self }
    }

    /// Accepts a server that has `fsync` off, as one for tests may. A crash of its machine can lose
    /// keys, and **their work can then run twice with no warning**.
    pub fn allow_unsynced(mut self) -> Self {
        self.options.unsynced = Unsynced::Allowed;
        self
    }

    /// For onceward's own tool: connects although the server has `fsync` off or the table is open
    /// to other roles. With `fsync` off, new claims are still refused, and health says why.
    #[doc(hidden)]
    pub fn for_inspection(mut self) -> Self {
        self.options.purpose = Purpose::Inspection;
        self
    }

    /// How long after a replica dies or stalls its claims are in doubt. The default is 10
    /// seconds. Live claims are renewed two to five times in a lease.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.options.settings.lease = lease;
        self
    }

    /// How long a call may take, with its retries. The default is 5 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.settings.timeout = timeout;
        self
    }

    /// The SQL that sets up the table, for your own migrations. Once it has run, the store needs
    /// no right to create anything.
    pub fn schema_sql(&self) -> Result<String> {
        self.options.schema_sql()
    }

    /// Connects, and creates the table unless it exists. Replicas may do so at the same moment.
    ///
    /// # Errors
    /// [`Unavailable`](onceward::ErrorKind::Unavailable) if the server is down or refuses,
    /// [`Unsupported`](onceward::ErrorKind::Unsupported) if it has `fsync` off or default privileges
    /// have opened the table to other roles,
    /// [`InvalidInput`](onceward::ErrorKind::InvalidInput) for a setting, and
    /// [`NewerFormat`](onceward::ErrorKind::NewerFormat) for a table of a later release.
    pub fn connect(self) -> Op<Store> {
        self.options.connect(move |session| {
            Ok(Pool::new(Hosts::new(&self.url, self.root_certificates)?, session))
        })
    }
}

impl fmt::Debug for Builder {
    /// Without the URL, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("table", &self.options.table).finish_non_exhaustive()
    }
}
