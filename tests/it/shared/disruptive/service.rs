//! The example `service` on PostgreSQL.

use super::*;
use crate::service::{KEY, kill_under_load};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers"]
async fn each_request_is_finished_and_each_card_is_charged_once() {
    // The example uses the default table, so it gets a database of its own.
    let (name, url) = (namespace(), Server::Postgres.url());
    crate::shared::postgres::client()
        .await
        .batch_execute(&format!("CREATE DATABASE {name}"))
        .await
        .unwrap();
    let (server, database) = url.rsplit_once('/').unwrap();
    let url = format!("{server}/{name}{}", database.find('?').map_or("", |at| &database[at..]));
    let settings = crate::encryption::with_key(KEY);
    let open = || onceward_postgres::builder(&url).store(settings).connect().blocking().unwrap();
    kill_under_load(env!("CARGO_BIN_EXE_service_on_postgres"), url.as_ref(), open).await;
}
