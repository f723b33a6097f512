//! Writes of one kind that share a statement and a commit.

use onceward_core::{Expect, Swap, Timestamp, Write};
use onceward_remote::{Lane, Tried};

use crate::client::Postgres;
use crate::limiter::Share;

const CLAIMS: Lane = Lane(0);
const COMPLETIONS: Lane = Lane(1);
/// Renewals, recovery points and abandonments. Unlike a completion, these may meet a row that their
/// owner has locked in its own transaction.
const UNFINISHED: Lane = Lane(2);

/// Other kinds of write are rare, and go alone.
pub(crate) fn lane(swap: &Swap) -> Option<Lane> {
    match (&swap.write, swap.expect) {
        (Write::Put(record), Expect::Vacant) if record.is_open() => Some(CLAIMS),
        (Write::Put(record), Expect::Held(_)) if record.result().is_some() => Some(COMPLETIONS),
        (Write::Put(_), Expect::Held(_)) => Some(UNFINISHED),
        _ => None,
    }
}

impl Postgres {
    /// Returns when the row of each swap was written, if it was. They must all be of one lane.
    pub(crate) async fn write_batch(
        &self,
        swaps: &[&Swap],
        share: Share,
    ) -> Tried<Vec<Option<Timestamp>>> {
        let sql = match swaps {
            [] => return Ok(Vec::new()),
            [swap] => return Ok(vec![self.write(self.sql().swap(swap), share).await?]),
            [first, ..] => match lane(first) {
                Some(CLAIMS) => &self.sql().claim_many,
                Some(COMPLETIONS) => &self.sql().complete_many,
                _ => &self.sql().update_unlocked_many,
            },
        };
        let mut written_at = vec![None; swaps.len()];
        for row in self.write_rows(share, crate::statements::of_batch(sql, swaps)).await? {
            let token = row.bytes(1)?;
            let wrote_it = |swap: &&Swap| {
                swap.write.record().is_some_and(|record| record.version.token.0 == token)
            };
            if let Some(index) = swaps.iter().position(wrote_it) {
                written_at[index] = Some(row.time(0)?);
            }
        }
        Ok(written_at)
    }
}
