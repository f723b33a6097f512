//! The idle connections. `onceward-sql` limits how many are in use.

use std::sync::Arc;

use onceward_core::BoxFuture;
use onceward_sql::{CancelledWait, Driver, Failure, Rows, Session, Statement};
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::hosts::Hosts;

pub(crate) struct Pool {
    hosts: Hosts,
    session: Session,
    /// `None` once the store is closed.
    idle: Mutex<Option<Vec<Connection>>>,
}

impl Pool {
    pub(crate) fn new(hosts: Hosts, session: Session) -> Self {
        Self { hosts, session, idle: Mutex::new(Some(Vec::new())) }
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| idle.as_mut()?.pop()).find(|connection| !connection.is_closed())
    }
}

impl Driver for Pool {
    fn run(self: Arc<Self>, statement: Statement) -> BoxFuture<Rows> {
        Box::pin(async move {
            let mut connection = match self.take_idle() {
                Some(connection) => connection,
                None => Box::pin(self.hosts.connect(&self.session)).await?,
            };
            let rows = connection.run(&statement, &self.session).await;
            if rows.as_ref().err().is_none_or(Failure::keeps_connection)
                && let Some(idle) = &mut *self.idle.lock()
            {
                idle.push(connection);
            }
            rows
        })
    }

    fn run_apart(self: Arc<Self>, statement: Statement) -> BoxFuture<Rows> {
        Box::pin(async move {
            self.hosts.connect(&self.session).await?.run(&statement, &self.session).await
        })
    }

    fn cancelled_wait(&self) -> CancelledWait {
        CancelledWait::Fails
    }

    fn drop_idle(&self) {
        self.idle.lock().iter_mut().for_each(Vec::clear);
    }

    fn close(&self) {
        *self.idle.lock() = None;
    }
}
