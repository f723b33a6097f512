//! The pool.

use deadpool_postgres::{ClientWrapper, Hook, HookError, Manager, Object, Pool};
use onceward::{Error, ErrorKind, Result};
use onceward_core::Swap;
use onceward_remote::{Fault, Timeout, Tried};
use tokio::sync::Semaphore;
use tokio_postgres::Row;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::ToSql;

use crate::fault;
use crate::tls::{self, Trust};

pub(crate) type Parameter<'a> = &'a (dyn ToSql + Sync);

pub(crate) struct Connections {
    pool: Pool,
    for_claims: Semaphore,
}

/// How much of the pool a statement may draw on.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    /// Three quarters, so that a flood of claims cannot starve completions and renewals.
    Claims,
    All,
}

impl Share {
    pub(crate) fn of(swap: &Swap) -> Self {
        if swap.admits() { Self::Claims } else { Self::All }
    }
}

/// A connection that is thrown away, unless its work came to a clean end.
pub(crate) struct Borrowed(Option<Object>);

impl Connections {
    pub(crate) fn new(
        url: &str,
        roots: Option<&[u8]>,
        size: usize,
        timeout: Timeout,
    ) -> Result<Self> {
        let invalid = |error: &dyn std::error::Error| {
            let message = format!("the PostgreSQL URL is not valid: {}", fault::describe(error));
            Error::new(ErrorKind::InvalidInput, message)
        };
        // The driver knows neither name, and its `require` is as strict as both.
        let url = ["verify-full", "verify-ca"].iter().fold(url.to_owned(), |url, mode| {
            url.replace(&format!("sslmode={mode}"), "sslmode=require")
        });
        let mut config: tokio_postgres::Config = url.parse().map_err(|error| invalid(&error))?;
        let trust = match roots {
            Some(pem) => {
                config.ssl_mode(SslMode::Require);
                Trust::Pem(pem)
            }
            None if config.get_ssl_mode() == SslMode::Require => Trust::System,
            None => Trust::Anyone,
        };
        // Whatever the database's defaults, a commit must be durable and a swap must see the
        // newest row. The server gives up on a statement when we do. A plan that was cached while
        // the table was small must still use the index once it is large.
        let session = format!(
            "SET statement_timeout = {};
             SET default_transaction_isolation = 'read committed';
             SET enable_seqscan = off;
             SET jit = off;
             SELECT set_config('synchronous_commit', 'on', false)
             WHERE current_setting('synchronous_commit') = 'off'",
            timeout.for_one_try().as_millis()
        );
        let set_up = Hook::async_fn(move |client, _| {
            let session = session.clone();
            Box::pin(
                async move { client.batch_execute(&session).await.map_err(HookError::Backend) },
            )
        });
        let manager = Manager::new(config, tls::connector(trust)?);
        let pool = Pool::builder(manager).max_size(size).post_create(set_up).build();
        let for_claims = Semaphore::new((size * 3 / 4).max(1));
        pool.map(|pool| Self { pool, for_claims }).map_err(|error| invalid(&error))
    }

    pub(crate) async fn borrow(&self) -> Tried<Borrowed> {
        Ok(Borrowed(Some(Box::pin(self.pool.get()).await.map_err(fault::of_connecting)?)))
    }

    pub(crate) async fn query(&self, sql: &str, parameters: &[Parameter<'_>]) -> Tried<Vec<Row>> {
        self.query_as(Share::All, sql, parameters).await
    }

    pub(crate) async fn query_as(
        &self,
        share: Share,
        sql: &str,
        parameters: &[Parameter<'_>],
    ) -> Tried<Vec<Row>> {
        let _place = match share {
            Share::Claims => self.for_claims.acquire().await.ok(),
            Share::All => None,
        };
        let mut borrowed = self.borrow().await?;
        let client = borrowed.client();
        let statement = client.prepare_cached(sql).await.map_err(fault::of_query)?;
        let rows = client.query(&statement, parameters).await.map_err(fault::of_query)?;
        borrowed.give_back();
        Ok(rows)
    }

    pub(crate) async fn query_one(&self, sql: &str, parameters: &[Parameter<'_>]) -> Tried<Row> {
        self.query(sql, parameters).await?.pop().ok_or_else(no_row)
    }

    pub(crate) fn size_max(&self) -> usize {
        self.pool.status().max_size
    }

    pub(crate) fn drop_idle(&self) {
        self.pool.retain(|_, _| false);
    }

    pub(crate) fn close(&self) {
        self.pool.close();
    }
}

pub(crate) fn no_row() -> Fault {
    Fault::ReplyLost("it sent no row".into())
}

impl Borrowed {
    pub(crate) fn client(&mut self) -> &mut ClientWrapper {
        self.0.as_mut().expect("held until it is given back")
    }

    pub(crate) fn give_back(mut self) {
        self.0 = None;
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
