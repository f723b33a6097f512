use onceward_core::{
    Blob, Cursor, Error, ErrorKind, Expect, Page, Record, RecordId, Scan, Seen, Swap, Swapped,
    TenantName, Timestamp,
};
use onceward_remote::{
    Condition, Fault, Lane, Prospect, Server, Tallied, Tally, Tried, read_record,
};
use tokio_postgres::Row;
use tokio_postgres::types::FromSql;

use crate::batch;
use crate::connection::{Connections, Parameter, Share, no_row};
use crate::fault;
use crate::schema::Table;
use crate::sql::{Statements, TALLY_ROWS, Values};

/// Enough to fill batches, and few enough to be served in time if each needs its own statement.
const CLAIMS_PER_CONNECTION: usize = 8;

pub(crate) struct Postgres {
    pub(crate) connections: Connections,
    pub(crate) table: Table,
    pub(crate) create_table: bool,
    pub(crate) sql: Statements,
}

pub(crate) fn column<'a, T: FromSql<'a>>(row: &'a Row, index: usize) -> Tried<T> {
    row.try_get(index).map_err(|error| {
        let message = format!("the table is not onceward's: {}", fault::describe(&error));
        Error::new(ErrorKind::Damaged, message).into()
    })
}

pub(crate) fn time(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros.cast_unsigned())
}

fn id_in(row: &Row, index: usize) -> Tried<RecordId> {
    Ok(Blob::from(column::<&[u8]>(row, index)?).try_into()?)
}

/// For a row that starts with the time, `written_at` and the record.
fn record_in(row: &Row, id: &RecordId) -> Tried<Option<Record>> {
    let Some(body) = column(row, 2)? else { return Ok(None) };
    Ok(Some(read_record(id, time(column(row, 1)?), body)?))
}

/// The ids that a page lies strictly between.
fn bounds(tenant: Option<&TenantName>, after: Option<&Cursor>) -> (Vec<u8>, Vec<u8>) {
    let prefix = tenant.map_or(&[][..], TenantName::prefix);
    let mut end = prefix.to_vec();
    match end.last_mut() {
        // UTF-8 has no byte 0xff, and no tenant's length starts with one.
        Some(last) => *last += 1,
        None => end.push(0xff),
    }
    (after.map_or(prefix, |cursor| prefix.max(&cursor.0)).to_vec(), end)
}

impl Postgres {
    async fn read(&self, id: &RecordId, share: Share) -> Tried<Seen> {
        let row = self.connections.query_as(share, &self.sql.load, &[&id.as_bytes()]).await?.pop();
        let row = row.ok_or_else(no_row)?;
        Ok(Seen { record: record_in(&row, id)?.map(Into::into), now: time(column(&row, 0)?) })
    }

    /// Runs a statement that returns the server's time if it wrote.
    pub(crate) async fn write_with(
        &self,
        sql: &str,
        parameters: &[Parameter<'_>],
        share: Share,
    ) -> Tried<Option<Timestamp>> {
        let row = self.connections.query_as(share, sql, parameters).await?.pop();
        row.map(|row| column(&row, 0).map(time)).transpose()
    }

    /// For a swap that wrote nothing. What stood in its way may have expired, or changed since.
    async fn look_and_write(&self, swap: &Swap) -> Tried<Swapped> {
        loop {
            let (seen, values) =
                (self.read(swap.write.id(), Share::of(swap)).await?, Values::of(swap));
            if !swap.expect.is_met(seen.record.as_deref(), seen.now) {
                return Ok(Swapped::Refused(seen));
            }
            let (sql, parameters) = self.sql.swap(&values);
            let sql = if swap.expect == Expect::Vacant { &self.sql.replace_expired } else { sql };
            if let Some(now) = self.write_with(sql, &parameters, Share::of(swap)).await? {
                return Ok(Swapped::Applied(now));
            }
        }
    }
}

impl Server for Postgres {
    const NAME: &'static str = "PostgreSQL";
    /// One for the server to work on while the other travels.
    const BATCHES_IN_FLIGHT: usize = 2;

    async fn prepare(&self) -> Tried<()> {
        self.table.set_up(&self.connections, self.create_table).await
    }

    async fn load(&self, id: &RecordId) -> Tried<Seen> {
        self.read(id, Share::All).await
    }

    async fn swap(&self, swap: &Swap, prospect: Prospect) -> Tried<Swapped> {
        if prospect == Prospect::Open
            && let Some(now) = self.write_alone(swap).await?
        {
            return Ok(Swapped::Applied(now));
        }
        self.look_and_write(swap).await
    }

    fn lane(&self, swap: &Swap) -> Option<Lane> {
        batch::lane(swap)
    }

    async fn swap_many(&self, swaps: &[&Swap]) -> Tried<Vec<Option<Swapped>>> {
        let written = self.write_batch(swaps).await?;
        Ok(written.into_iter().map(|at| at.map(Swapped::Applied)).collect())
    }

    async fn scan(&self, scan: &Scan) -> Tried<Page> {
        let (start, end) = bounds(scan.tenant.as_ref(), scan.after.as_ref());
        let rows =
            self.connections.query(&self.sql.scan, &[&start, &end, &scan.unfinished_only]).await?;
        let mut page = Page { records: Vec::new(), now: Timestamp::default(), next: None };
        for row in &rows {
            page.records.extend(record_in(row, &id_in(row, 3)?)?);
        }
        if let Some(last) = rows.last() {
            page.now = time(column(last, 0)?);
            let read = column::<i64>(last, 4)? as usize;
            if read == Scan::PAGE_RECORDS || rows.len() < read {
                page.next = Some(Cursor(column::<&[u8]>(last, 3)?.into()));
            }
        }
        Ok(page)
    }

    async fn tally(&self, tenant: Option<&TenantName>, after: Option<&Cursor>) -> Tried<Tally> {
        let (start, end) = bounds(tenant, after);
        let rows = self.connections.query(&self.sql.tally, &[&start, &end]).await?;
        let mut tally = Tally { records: Vec::new(), now: Timestamp::default(), next: None };
        for row in &rows {
            tally.now = time(column(row, 0)?);
            let Some(bytes) = column::<Option<i64>>(row, 2)? else { continue };
            let held_since = column::<Option<i64>>(row, 3)?.map(time);
            tally.records.push(Tallied {
                id: id_in(row, 1)?,
                bytes: bytes.cast_unsigned(),
                held_since,
            });
        }
        if let Some(last) = rows.get(TALLY_ROWS - 1) {
            tally.next = Some(Cursor(column::<&[u8]>(last, 1)?.into()));
        }
        Ok(tally)
    }

    async fn sweep_batch(&self) -> Tried<u64> {
        column(&self.connections.query_one(&self.sql.sweep, &[]).await?, 0).map(i64::cast_unsigned)
    }

    async fn check(&self) -> Tried<Condition> {
        let sql = "SELECT pg_is_in_recovery(), current_setting('fsync') = 'on', current_setting('transaction_read_only') = 'on'";
        let row = self.connections.query_one(sql, &[]).await?;
        if column(&row, 0)? {
            // The next try may reach the primary.
            self.connections.drop_idle();
            return Err(Fault::NotReached("it is a standby".into()));
        }
        let read_only = || Error::new(ErrorKind::Unavailable, "PostgreSQL is read-only");
        Ok(Condition {
            synced: column(&row, 1)?,
            refusal: column::<bool>(&row, 2)?.then(read_only),
        })
    }

    fn concurrent_claims(&self) -> Option<usize> {
        Some(self.connections.size_max() * CLAIMS_PER_CONNECTION)
    }

    fn distrust_connection(&self) {
        self.connections.drop_idle();
    }

    fn disconnect(&self) {
        self.connections.close();
    }
}
