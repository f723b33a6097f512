use std::sync::{Arc, OnceLock};

use onceward::{Error, ErrorKind, Op, Result, Store, internal};
use onceward_remote::Settings;

use crate::client::Postgres;
use crate::driver::Driver;
use crate::fitness::{Purpose, Unsynced};
use crate::limiter::Limiter;
use crate::schema::Table;
use crate::session::Session;
use crate::standbys::Standbys;

/// Below the 2,704 bytes that an entry of a B-tree index may take.
const ID_BYTES_MAX: usize = 2600;

/// What the builders of both drivers set.
#[derive(Clone, Debug)]
pub struct Options {
    /// The table, as `name` or `schema.name`.
    pub table: String,
    /// The most statements that run at once.
    pub connections: usize,
    /// Whether a missing table is created.
    pub create_table: bool,
    /// What becomes of a server with `fsync` off.
    pub unsynced: Unsynced,
    /// Whether connecting refuses a server or a table that is unfit.
    pub purpose: Purpose,
    /// The store's options, the lease and the time-out.
    pub settings: Settings,
}

impl Options {
    /// The defaults, with this many connections.
    pub fn new(connections: usize) -> Self {
        let (table, settings) = (Table::DEFAULT.into(), Settings::default());
        let (unsynced, purpose) = (Unsynced::Refused, Purpose::Service);
        Self { table, connections, create_table: true, unsynced, purpose, settings }
    }

    /// The SQL that sets up the table.
    pub fn schema_sql(&self) -> Result<String> {
        Ok(Table::new(&self.table)?.schema_sql())
    }

    /// Opens a store on the driver that `make` returns.
    pub fn connect<D: Driver>(
        self,
        make: impl FnOnce(Session) -> Result<D> + Send + 'static,
    ) -> Op<Store> {
        onceward_remote::connect(self.settings.clone(), move |timeout| {
            let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
            let size = self.connections;
            if !(1..=1024).contains(&size) {
                return invalid(format!("the pool size is {size}; it must be from 1 to 1024"));
            }
            let store = internal::backend_settings(&self.settings.store)?;
            if store.id_bytes_max > ID_BYTES_MAX {
                return invalid(format!(
                    "on PostgreSQL, a tenant and a key may take {ID_BYTES_MAX} bytes together"
                ));
            }
            let (table, session) = (Table::new(&self.table)?, Session::new(timeout));
            let driver = Arc::new(make(session.clone())?);
            let limiter = Limiter::new(driver, size, &session, timeout);
            Ok(Postgres {
                standbys: Standbys::new(limiter.clone(), &session.tag, timeout),
                limiter,
                statements: OnceLock::new(),
                tag: session.tag,
                table,
                expired_doubts: Default::default(),
                unsynced: self.unsynced,
                purpose: self.purpose,
                create_table: self.create_table && store.create,
            })
        })
    }
}
