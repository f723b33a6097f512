//! One connection: to the server itself, or to a pooler that lends it one for each transaction.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join3;
use onceward_sql::{Failure, Rows, Session, Statement};
use tokio::task::{AbortHandle, spawn};
use tokio_postgres::{Client, Config, Error, NoTls, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::pooler;
use crate::values::{failure, row, typed};

pub(crate) struct Connection {
    client: Client,
    task: AbortHandle,
    is_waiting_for_reply: bool,
    /// `None` behind a pooler, where nothing may outlast a transaction.
    prepared: Option<HashMap<Arc<str>, tokio_postgres::Statement>>,
}

impl Connection {
    pub(crate) async fn open(
        config: &Config,
        tls: Option<MakeRustlsConnect>,
        session: &Session,
    ) -> Result<Self, Failure> {
        let connected = match tls {
            Some(tls) => config.connect(tls).await.map(|(client, task)| (client, spawn(task))),
            None => config.connect(NoTls).await.map(|(client, task)| (client, spawn(task))),
        };
        let (client, task) =
            connected.map(|(client, task)| (client, task.abort_handle())).map_err(failure)?;
        let mut this = Self { client, task, is_waiting_for_reply: true, prepared: None };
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
