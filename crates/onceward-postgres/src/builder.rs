use std::fmt;
use std::time::Duration;

use onceward::{Error, ErrorKind, Op, Result, Store, internal};
use onceward_remote::Settings;

use crate::connection::Connections;
use crate::schema::Table;
use crate::server::Postgres;
use crate::sql::Statements;

/// Below the 2,704 bytes that an entry of a B-tree index may take.
const ID_BYTES_MAX: usize = 2600;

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
    table: String,
    pool_size: usize,
    create_table: bool,
    root_certificates: Option<Vec<u8>>,
    settings: Settings,
}

impl Builder {
    pub(crate) fn new(url: &str) -> Self {
        Self {
            url: url.into(),
            table: Table::DEFAULT.into(),
            pool_size: 16,
            create_table: true,
            root_certificates: None,
            settings: Settings::default(),
        }
    }

    /// The store's TTLs, quotas and limits. Its settings for a directory have no effect here.
    pub fn store(mut self, store: onceward::Builder) -> Self {
        self.settings.store = store;
        self
    }

    /// The table, as `name` or `schema.name`, in place of `onceward_records`. Each part is up to 48
    /// lower-case letters, digits and underscores.
    pub fn table(self, table: impl Into<String>) -> Self {
        Self { table: table.into(), ..self }
    }

    /// Whether connecting creates a missing table, as it does by default. If not, that is an error of
    /// the kind [`NotAStore`](ErrorKind::NotAStore).
    pub fn create_table(self, create_table: bool) -> Self {
        Self { create_table, ..self }
    }

    /// The most connections that the store opens: 16 by default, 1,024 at most.
    pub fn pool_size(self, pool_size: usize) -> Self {
        Self { pool_size, ..self }
    }

    /// Requires TLS, and trusts these PEM certificates in place of the system's.
    ///
    /// Without them, `sslmode=require` in the URL requires TLS and checks the server against the
    /// system's. The default, `prefer`, encrypts if it can and checks nothing.
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { root_certificates: Some(pem.into()), ..self }
    }

    /// How long after a replica dies or stalls its claims count as abandoned. The default is 10
    /// seconds. Live claims are renewed five times in a lease.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// How long a call may take, with its retries. The default is 5 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// The SQL that sets up the table, for your own migrations. Once it has run, the store needs
    /// no right to create anything.
    pub fn schema_sql(&self) -> Result<String> {
        Ok(Table::new(&self.table)?.schema_sql())
    }

    /// Connects, and creates the table unless it exists. Replicas may do so at the same moment.
    ///
    /// # Errors
    /// [`Unavailable`](ErrorKind::Unavailable) if the server is down or refuses,
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a setting, and
    /// [`NewerFormat`](ErrorKind::NewerFormat) for a table of a later release.
    pub fn connect(self) -> Op<Store> {
        onceward_remote::connect(self.settings.clone(), move |timeout| {
            let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
            if !(1..=1024).contains(&self.pool_size) {
                return invalid(format!(
                    "the pool size is {}; it must be from 1 to 1024",
                    self.pool_size
                ));
            }
            let store = internal::backend_settings(&self.settings.store)?;
            if store.id_bytes_max > ID_BYTES_MAX {
                return invalid(format!(
                    "on PostgreSQL, a tenant and a key may take {ID_BYTES_MAX} bytes together"
                ));
            }
            let (table, roots) = (Table::new(&self.table)?, self.root_certificates.as_deref());
            let connections = Connections::new(&self.url, roots, self.pool_size, timeout)?;
            Ok(Postgres {
                connections,
                sql: Statements::new(&table),
                table,
                create_table: self.create_table && store.create,
            })
        })
    }
}

impl fmt::Debug for Builder {
    /// Without the URL, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("table", &self.table).finish_non_exhaustive()
    }
}
