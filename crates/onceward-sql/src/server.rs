//! The calls of [`Server`], on PostgreSQL.

use onceward_core::{
    Cursor, Error, ErrorKind, Expect, Page, RecordId, Scan, Seen, Swap, Swapped, TenantName,
    Timestamp,
};
use onceward_remote::{Condition, Fault, Lane, Prospect, Server, Tallied, Tally, Tried};

use crate::batch;
use crate::client::Postgres;
use crate::driver::{Statement, Value};
use crate::fitness::{Purpose, SYNCS, refuse_if_exposed};
use crate::limiter::{Share, no_row};
use crate::rows::{bounds, id_in, record_in};
use crate::standbys::PRIMARY_IF_REPLICATED;
use crate::statements::{self, Statements, TALLY_ROWS};

/// Enough to fill batches, and few enough to be served in time if each needs its own statement.
const CLAIMS_PER_CONNECTION: usize = 8;

impl Postgres {
    /// Also returns why the server gets no new claims, if so.
    async fn read(&self, id: &RecordId, share: Share) -> Tried<(Seen, Option<Error>)> {
        let load = Statement::new(&self.sql().load, [Value::Bytes(id.as_bytes().into())]);
        let row = self.read_rows(share, load).await?.pop().ok_or_else(no_row)?;
        let seen = Seen { record: record_in(&row, id)?.map(Into::into), now: row.time(0)? };
        Ok((seen, self.unsynced.refusal(row.bool(3)?)))
    }

    /// A statement that needs no table.
    fn select(&self, columns: &str) -> Statement {
        Statement::new(&format!("{} SELECT {columns}", self.tag).into(), [])
    }

    /// Counts the expired rows that the statement deletes.
    async fn sweep(&self, delete: Statement, share: Share) -> Tried<u64> {
        let swept = self.limiter.query(share, delete).await?;
        for row in &swept {
            if row.optional_bytes(0)?.is_some() {
                self.expired_doubts.note(&id_in(row, 0)?);
            }
        }
        Ok(swept.len() as u64)
    }

    /// Reads, in one statement, the records that stood in the way of a batch's claims.
    async fn read_duplicates(
        &self,
        claims: &[&Swap],
        settled: &mut [Option<Swapped>],
    ) -> Tried<()> {
        let mut unsettled =
            Vec::from_iter(claims.iter().zip(settled).filter(|(_, it)| it.is_none()));
        if unsettled.is_empty() {
            return Ok(());
        }
        let ids = unsettled.iter().map(|(claim, _)| claim.write.id().as_bytes().into()).collect();
        let load = Statement::new(&self.sql().load_many, [Value::BytesArray(ids)]);
        for row in self.read_rows(Share::Claims, load).await? {
            let id = id_in(&row, 3)?;
            let seen = Seen { record: record_in(&row, &id)?.map(Into::into), now: row.time(0)? };
            for (_, answer) in unsettled.iter_mut().filter(|(claim, _)| *claim.write.id() == id) {
                **answer = Some(Swapped::Refused(seen.clone()));
            }
        }
        Ok(())
    }

    /// For a swap that wrote nothing. What stood in its way may have expired, or changed since.
    async fn look_and_write(&self, swap: &Swap) -> Tried<Swapped> {
        let (share, is_new_key) = (Share::of(swap), swap.expect == Expect::Vacant);
        loop {
            let (seen, refusal) = self.read(swap.write.id(), share).await?;
            if !swap.expect.is_met(seen.record.as_deref(), seen.now) {
                return Ok(Swapped::Refused(seen));
            }
            refusal.filter(|_| swap.admits()).map_or(Ok(()), Err)?;
            let write = match is_new_key {
                true => statements::of_swap(&self.sql().replace_expired, swap),
                false => self.sql().swap(swap),
            };
            match self.write(write, share).await? {
                Some(now) => return Ok(Swapped::Applied(now)),
                None if is_new_key => {
                    let id = Value::Bytes(swap.write.id().as_bytes().into());
                    self.sweep(Statement::new(&self.sql().sweep_doubt, [id]), share).await?;
                }
                None => return Err(Fault::NotReached("a transaction holds the key's row".into())),
            }
        }
    }
}

impl Server for Postgres {
    const NAME: &'static str = "PostgreSQL";

    /// One for the server to work on while the other travels.
    fn batches_in_flight(&self) -> usize {
        2
    }

    async fn prepare(&self) -> Tried<()> {
        if self.purpose == Purpose::Service {
            let syncs = self.limiter.query_one(self.select(SYNCS)).await?.bool(0)?;
            self.unsynced.refusal(syncs).map_or(Ok(()), Err)?;
        }
        let table = self.table.set_up(&self.limiter, self.create_table).await?;
        if self.purpose == Purpose::Service {
            refuse_if_exposed(&table, &self.limiter).await?;
        }
        self.statements.get_or_init(|| Statements::new(&table, &self.tag, self.unsynced));
        Ok(())
    }

    async fn load(&self, id: &RecordId) -> Tried<Seen> {
        Ok(self.read(id, Share::All).await?.0)
    }

    async fn swap(&self, swap: &Swap, prospect: Prospect) -> Tried<Swapped> {
        if prospect == Prospect::Open
            && let Some(now) = self.write(self.sql().swap(swap), Share::of(swap)).await?
        {
            return Ok(Swapped::Applied(now));
        }
        self.look_and_write(swap).await
    }

    fn lane(&self, swap: &Swap) -> Option<Lane> {
        batch::lane(swap)
    }

    async fn swap_many(&self, swaps: &[&Swap]) -> Tried<Vec<Option<Swapped>>> {
        let share = swaps.first().map_or(Share::All, |swap| Share::of(swap));
        let written = self.write_batch(swaps, share).await?;
        let mut settled = Vec::from_iter(written.into_iter().map(|at| at.map(Swapped::Applied)));
        if swaps.len() > 1 && swaps[0].expect == Expect::Vacant {
            // What this leaves unsettled goes on alone, so its fault is of no concern.
            let _ = self.read_duplicates(swaps, &mut settled).await;
        }
        Ok(settled)
    }

    async fn renew(&self, renewals: &[Swap]) -> Tried<()> {
        self.write_batch(&Vec::from_iter(renewals), Share::Renewals).await.map(drop)
    }

    async fn scan(&self, scan: &Scan) -> Tried<Page> {
        self.read_page(scan).await
    }

    async fn tally(&self, tenant: Option<&TenantName>, after: Option<&Cursor>) -> Tried<Tally> {
        let next_page = Statement::new(&self.sql().tally, bounds(tenant, after.map(|it| &*it.0)));
        let rows = self.limiter.query(Share::All, next_page).await?;
        let mut tally = Tally { records: Vec::new(), now: Timestamp::default(), next: None };
        for row in &rows {
            tally.now = row.time(0)?;
            let Some(bytes) = row.optional_number(2)? else { continue };
            let held_since = row.optional_number(3)?.map(Timestamp::from_micros);
            let is_unfinished = row.number(4)? != 0;
            tally.records.push(Tallied { id: id_in(row, 1)?, bytes, held_since, is_unfinished });
        }
        if let Some(last) = rows.get(TALLY_ROWS - 1) {
            tally.next = Some(Cursor(last.bytes(1)?.into()));
        }
        Ok(tally)
    }

    async fn sweep_batch(&self) -> Tried<u64> {
        self.sweep(Statement::new(&self.sql().sweep, []), Share::All).await
    }

    fn doubts_expired(&self) -> u64 {
        self.expired_doubts.count()
    }

    async fn check(&self) -> Tried<Condition> {
        let columns = format!(
            "pg_is_in_recovery(), {SYNCS}, current_setting('transaction_read_only') = 'on'"
        );
        let row = self.limiter.query_one(self.select(&columns)).await?;
        if row.bool(0)? {
            // The next try may reach the primary.
            self.limiter.driver.drop_idle();
            return Err(Fault::NotReached("it is a standby".into()));
        }
        let read_only = || Error::new(ErrorKind::Unavailable, "PostgreSQL is read-only");
        let synced = row.bool(1)?;
        let refusal = self.unsynced.refusal(synced).or(row.bool(2)?.then(read_only));
        Ok(Condition { synced, refusal })
    }

    /// Only a commit shows that the table is not locked, and that a synchronous standby answers.
    async fn try_writing(&self) -> Tried<()> {
        let write = Statement::new(&self.sql().try_writing, []);
        self.limiter.query(Share::Claims, write).await?;
        self.read_rows(Share::Claims, self.select(PRIMARY_IF_REPLICATED)).await.map(drop)
    }

    fn has_overdue_requests(&self) -> bool {
        self.limiter.has_overdue()
    }

    fn concurrent_claims(&self) -> Option<usize> {
        Some(self.limiter.size * CLAIMS_PER_CONNECTION)
    }

    fn disconnect(&self) {
        self.limiter.driver.close();
    }
}
