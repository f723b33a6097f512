use std::fmt;
use std::time::Duration;

use onceward::{Error, ErrorKind, Op, Result, Store};
use onceward_sql::{Options, Unsynced};
use sqlx::PgPool;
use tokio::runtime::Handle;

use crate::driver::Sqlx;

/// The settings of a store on a sqlx pool. Give every replica the same.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let pool = sqlx::PgPool::connect_lazy("postgres://localhost/app")?;
/// let builder = onceward_sqlx::builder(&pool).table("billing.idempotency_keys").max_connections(4);
/// assert!(builder.schema_sql()?.contains(r#"CREATE TABLE "billing"."idempotency_keys""#));
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pool: PgPool,
    options: Options,
}

impl Builder {
    pub(crate) fn new(pool: PgPool) -> Self {
        let half = pool.options().get_max_connections() as usize / 2;
        Self { pool, options: Options::new(half.clamp(1, 16)) }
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
    /// the kind [`NotAStore`](ErrorKind::NotAStore).
    pub fn create_table(mut self, create_table: bool) -> Self {
        self.options.create_table = create_table;
        self
    }

    /// The most of the pool's connections that the store uses at once: by default half of them, up
    /// to 16. While statements hang, it opens one outside the pool to ask the server about them.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.options.connections = connections;
        self
    }

    /// Accepts a server that has `fsync` off, as one for tests may. A crash of its machine can lose
    /// keys, and **their work can then run twice with no warning**.
    pub fn allow_unsynced(mut self) -> Self {
        self.options.unsynced = Unsynced::Allowed;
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

    /// Opens the store, and creates the table unless it exists. Replicas may do so at the same
    /// moment. Closing the store leaves the pool open.
    ///
    /// Call it on the pool's tokio runtime, where the store's statements then run. So do not use
    /// `.blocking()` on that runtime's only thread.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if the server is down or refuses,
    /// [`Unsupported`](ErrorKind::Unsupported) if it has `fsync` off or default privileges
    /// have opened the table to other roles,
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a setting or outside a runtime, and
    /// [`NewerFormat`](ErrorKind::NewerFormat) for a table of a later release.
    pub fn connect(self) -> Op<Store> {
        let runtime = Handle::try_current().map_err(|_| {
            Error::new(
                ErrorKind::InvalidInput,
                "call connect on the tokio runtime of the sqlx pool",
            )
        });
        self.options
            .connect(move |session| Ok(Sqlx { pool: self.pool, runtime: runtime?, session }))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("table", &self.options.table).finish_non_exhaustive()
    }
}
