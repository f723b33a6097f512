//! Running the store's statements on connections that the application uses too.

use std::sync::Arc;

use futures_util::FutureExt;
use onceward_core::BoxFuture;
use onceward_sql::{CancelledWait, Driver, Failure, Rows, Session, Statement};
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, Postgres, raw_sql};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::values::{failure, query, row};

pub(crate) struct Sqlx {
    pub(crate) pool: PgPool,
    /// The application's. A connection belongs to the runtime that opened it, and the pool's
    /// connections must outlive the store's own thread.
    pub(crate) runtime: Handle,
    pub(crate) session: Session,
}

/// A connection that is closed when it is dropped, because it may be inside a transaction.
struct Borrowed(Option<PoolConnection<Postgres>>);

impl Drop for Borrowed {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

impl Sqlx {
    /// Dropping the returned future stops `work`.
    fn on_runtime(
        runtime: &Handle,
        work: impl Future<Output = Rows> + Send + 'static,
    ) -> BoxFuture<Rows> {
        let mut task = JoinSet::new();
        task.spawn_on(work, runtime);
        Box::pin(async move {
            let stopped =
                || Failure { code: None, text: "its runtime has stopped".into(), sent: true };
            task.join_next().await.and_then(Result::ok).unwrap_or_else(|| Err(stopped()))
        })
    }

    async fn acquire(&self) -> Result<PoolConnection<Postgres>, Failure> {
        match timeout(self.session.connect_timeout, self.pool.acquire()).await {
            Ok(acquired) => acquired.map_err(|error| failure(error).before_sending()),
            Err(_) => {
                Err(Failure::not_sent("it does not answer, or the pool has no free connection"))
            }
        }
    }

    /// Also returns whether the connection can be used again.
    async fn transact(&self, connection: &mut PgConnection, statement: Statement) -> (Rows, bool) {
        let work = async {
            let begun =
                raw_sql(AssertSqlSafe(self.session.begin.clone())).execute(&mut *connection);
            begun.await.map_err(|error| failure(error).before_sending())?;
            let rows = query(statement).fetch_all(&mut *connection).await.map_err(failure)?;
            let commit = raw_sql(AssertSqlSafe(self.session.commit.clone()));
            commit.execute(&mut *connection).await.map_err(failure)?;
            rows.iter().map(row).collect::<Result<_, _>>().map_err(failure)
        };
        let rows: Rows = work.await;
        let is_clean = match &rows {
            Ok(_) => true,
            Err(failure) => {
                failure.keeps_connection() && raw_sql("ROLLBACK").execute(connection).await.is_ok()
            }
        };
        (rows, is_clean)
    }
}

impl Driver for Sqlx {
    fn run(self: Arc<Self>, statement: Statement) -> BoxFuture<Rows> {
        let runtime = self.runtime.clone();
        let work = async move {
            let mut borrowed = Borrowed(None);
            let connection = borrowed.0.insert(self.acquire().await?);
            let (rows, is_clean) = self.transact(connection, statement).await;
            if is_clean {
                borrowed.0 = None;
            }
            rows
        };
        Self::on_runtime(&runtime, work.boxed())
    }

    /// sqlx logs the server's warnings, and passes none on.
    fn cancelled_wait(&self) -> CancelledWait {
        CancelledWait::Succeeds
    }

    fn run_apart(self: Arc<Self>, statement: Statement) -> BoxFuture<Rows> {
        let runtime = self.runtime.clone();
        let work = async move {
            let options = self.pool.connect_options();
            let mut connection = PgConnection::connect_with(&options).await.map_err(failure)?;
            let (rows, _) = self.transact(&mut connection, statement).await;
            let _closed_anyway = connection.close().await;
            rows
        };
        Self::on_runtime(&runtime, work.boxed())
    }
}
