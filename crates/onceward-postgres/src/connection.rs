//! One connection: to the server itself, or to a pooler that lends it one for each transaction.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use futures_util::future::join3;
use onceward_sql::{Failure, Rows, Session, Statement};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::{AbortHandle, spawn};
use tokio_postgres::{AsyncMessage, Client, Config, Error, NoTls, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::pooler;
use crate::values::{failure, row, typed};

pub(crate) struct Connection {
    client: Client,
    task: AbortHandle,
    is_waiting_for_reply: bool,
    /// Set by the task before it passes on the rest of the reply.
    wait_was_cancelled: Arc<AtomicBool>,
    /// `None` behind a pooler, where nothing may outlast a transaction.
    prepared: Option<HashMap<Arc<str>, tokio_postgres::Statement>>,
}

/// Carries the connection's traffic, and notes the warning of a cancelled wait for a standby.
fn drive<S, T>(
    mut connection: tokio_postgres::Connection<S, T>,
    wait_was_cancelled: Arc<AtomicBool>,
) -> AbortHandle
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let task = spawn(async move {
        while let Some(Ok(message)) = poll_fn(|context| connection.poll_message(context)).await {
            // The warning has no code of its own, and its text is in the server's language.
            if let AsyncMessage::Notice(notice) = message
                && notice.routine() == Some("SyncRepWaitForLSN")
            {
                wait_was_cancelled.store(true, SeqCst);
            }
        }
    });
    task.abort_handle()
}

impl Connection {
    pub(crate) async fn open(
        config: &Config,
        tls: Option<MakeRustlsConnect>,
        session: &Session,
    ) -> Result<Self, Failure> {
        let wait_was_cancelled = Arc::<AtomicBool>::default();
        let flag = wait_was_cancelled.clone();
        let connected = match tls {
            Some(tls) => config.connect(tls).await.map(|(client, it)| (client, drive(it, flag))),
            None => config.connect(NoTls).await.map(|(client, it)| (client, drive(it, flag))),
        };
        let (client, task) = connected.map_err(failure)?;
        let mut this =
            Self { client, task, is_waiting_for_reply: true, wait_was_cancelled, prepared: None };
        let ask = this.client.query_typed_one("SELECT pg_backend_pid(), pg_is_in_recovery()", &[]);
        let answer = ask.await.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
        let (process_id, is_standby): (i32, bool) = answer.map_err(failure)?;
        if !is_standby && pooler::announced_process_id(&this.client).await == Some(process_id) {
            this.client.batch_execute(&session.set_up).await.map_err(failure)?;
            this.prepared = Some(HashMap::new());
        }
        this.is_waiting_for_reply = false;
        if is_standby { Err(Failure::not_sent("it is a standby")) } else { Ok(this) }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub(crate) async fn run(&mut self, statement: &Statement, session: &Session) -> Rows {
        self.is_waiting_for_reply = true;
        let rows = self.query(statement, session).await;
        self.is_waiting_for_reply = false;
        if self.wait_was_cancelled.swap(false, SeqCst) {
            return Err(Failure::cancelled_wait());
        }
        rows.and_then(|rows| rows.iter().map(row).collect()).map_err(failure)
    }

    async fn query(&mut self, statement: &Statement, session: &Session) -> Result<Vec<Row>, Error> {
        let (client, sql, parameters) = (&self.client, &statement.sql, typed(statement));
        let Some(prepared) = &mut self.prepared else {
            // The driver sends each as it is first polled, so the three share a round trip.
            let (begun, rows, committed) = join3(
                client.batch_execute(&session.begin),
                client.query_typed(sql, &parameters),
                client.batch_execute(&session.commit),
            )
            .await;
            return begun.and(rows).and_then(|rows| committed.map(|()| rows));
        };
        let (values, types): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
        if !prepared.contains_key(sql) {
            prepared.insert(sql.clone(), client.prepare_typed(sql, &types).await?);
        }
        client.query(&prepared[sql], &values).await
    }
}

impl Drop for Connection {
    /// The task would otherwise wait for the reply, which a dead connection never brings.
    fn drop(&mut self) {
        if self.is_waiting_for_reply {
            self.task.abort();
        }
    }
}
