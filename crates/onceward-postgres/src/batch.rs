//! Fresh claims, and completions, that share a statement and a commit.

use onceward_core::{Expect, Swap, Timestamp, Write};
use onceward_remote::{Lane, Tried};

use crate::connection::{Parameter, Share};
use crate::server::{Postgres, column, time};
use crate::sql::{RowValues, Values};

const CLAIMS: Lane = Lane(0);
const COMPLETIONS: Lane = Lane(1);

/// Other kinds of write go alone: they are rare, and may have to wait for a row that `complete_in`
/// has locked.
pub(crate) fn lane(swap: &Swap) -> Option<Lane> {
    match (&swap.write, swap.expect) {
        (Write::Put(record), Expect::Vacant) if record.is_open() => Some(CLAIMS),
        (Write::Put(record), Expect::Held(_)) if record.result().is_some() => Some(COMPLETIONS),
        _ => None,
    }
}

impl Postgres {
    /// Returns when the row was written, if it was.
    pub(crate) async fn write_alone(&self, swap: &Swap) -> Tried<Option<Timestamp>> {
        let values = Values::of(swap);
        let (sql, parameters) = self.sql.swap(&values);
        self.write_with(sql, &parameters, Share::of(swap)).await
    }

    /// The same for each of the swaps of one lane.
    pub(crate) async fn write_batch(&self, swaps: &[&Swap]) -> Tried<Vec<Option<Timestamp>>> {
        let (sql, share) = match swaps {
            [] => return Ok(Vec::new()),
            [swap] => return Ok(vec![self.write_alone(swap).await?]),
            [first, ..] if lane(first) == Some(CLAIMS) => (&self.sql.claim_many, Share::Claims),
            _ => (&self.sql.complete_many, Share::All),
        };
        let batch: Vec<_> = swaps.iter().map(|swap| Values::of(swap)).collect();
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
        let written = self.connections.query_as(share, sql, &parameters).await?;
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
