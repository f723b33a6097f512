//! Fresh claims, and completions, that share a statement and a commit.

use onceward_core::{Expect, Swap, Timestamp, Write};
use onceward_remote::{Batcher, Fault, Tried};

use crate::connection::{Parameter, Share};
use crate::server::{Postgres, column, time};
use crate::sql::{RowValues, Values};

/// Each reply is when the row was written, if it was.
#[derive(Default)]
pub(crate) struct Batches {
    claims: Batcher<Values, Option<Timestamp>>,
    completions: Batcher<Values, Option<Timestamp>>,
}

impl Postgres {
    /// The first try at a swap. Other kinds of write go alone: they are rare, and may have to wait
    /// for a row that `complete_in` has locked.
    pub(crate) async fn write(&self, swap: &Swap) -> Tried<Option<Timestamp>> {
        let (values, share) = (Values::of(swap), Share::of(swap));
        let (batcher, sql) = match (&swap.write, swap.expect) {
            (Write::Put(record), Expect::Vacant) if record.is_open() => {
                (&self.batches.claims, &self.sql.claim_many)
            }
            (Write::Put(record), Expect::Held(_)) if record.result().is_some() => {
                (&self.batches.completions, &self.sql.complete_many)
            }
            _ => return Box::pin(self.write_alone(&values, share)).await,
        };
        if !batcher.takes(values.row.as_ref().map_or(0, |row| row.body.len())) {
            return Box::pin(self.write_alone(&values, share)).await;
        }
        batcher.submit(values, |batch| self.write_batch(sql, batch, share)).await
    }

    async fn write_alone(&self, values: &Values, share: Share) -> Tried<Option<Timestamp>> {
        let (sql, parameters) = self.sql.swap(values);
        self.write_with(sql, &parameters, share).await
    }

    async fn write_batch(
        &self,
        sql: &str,
        batch: Vec<Values>,
        share: Share,
    ) -> Tried<Vec<Option<Timestamp>>> {
        if let [values] = &batch[..] {
            return Ok(vec![self.write_alone(values, share).await?]);
        }
        let ids: Vec<_> = batch.iter().map(|values| &values.id).collect();
        let rows: Vec<_> = batch.iter().filter_map(|values| values.row.as_ref()).collect();
        fn each<'a, T>(rows: &[&'a RowValues], field: impl Fn(&'a RowValues) -> T) -> Vec<T> {
            rows.iter().copied().map(field).collect()
        }
        let tokens = each(&rows, |row| &row.version.token[..]);
        let parameters: [Parameter<'_>; 7] = [
            &ids,
            &tokens,
            &each(&rows, |row| row.version.step),
            &each(&rows, |row| row.held_for),
            &each(&rows, |row| row.kept_for),
            &each(&rows, |row| row.bytes),
            &each(&rows, |row| &row.body),
        ];
        let written = match self.connections.query_as(share, sql, &parameters).await {
            // One row may be the cause. Each goes on alone, and finds out.
            Err(Fault::Refused(_)) => Vec::new(),
            written => written?,
        };
        let mut replies = vec![None; batch.len()];
        for row in &written {
            let token: &[u8] = column(row, 1)?;
            if let Some(index) = tokens.iter().position(|&sent| sent == token) {
                replies[index] = Some(time(column(row, 0)?));
            }
        }
        Ok(replies)
    }
}
