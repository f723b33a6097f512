//! Taking the expiry off the keys in doubt that an earlier format, or an earlier setting, stored.

use onceward_core::{Expect, Result, Span, Swap, Write, rules};

use super::verify::read_records;
use crate::catalog::Table;
use crate::format::directory::{DirectoryEntry, DirectoryRow, Kind};
use crate::keyspace::Thread;
use crate::open::OpenStore;

/// Runs just after recovery, which leaves every key in doubt in the archive. What a full disk or
/// damage keeps it from, it leaves to the next opening.
pub(crate) fn keep_doubts(store: &OpenStore) -> Result<()> {
    let OpenStore { keyspace, upkeep, .. } = store;
    if keyspace.journal.lock().usage().total.abandoned == 0 {
        return Ok(());
    }
    let (view, now) = (upkeep.view()?, keyspace.clock.now());
    // Keys that are kept already lie in rows that expire in about a century.
    let horizon = now + Span::from_micros(Span::MAX.as_micros() / 2);
    view.snapshot.each(Table::Directory, &view.meta.digests, |key, value| {
        let row = DirectoryRow::decode(key, value)?;
        let expires = |it: &DirectoryEntry| it.kind == Kind::Abandoned && row.expires_at < horizon;
        let _left =
            read_records(store, view.files.get(&row.start.file), &row, expires, |_, record, _| {
                let kept = rules::keep_until_settled(&record, now);
                let Some(kept) = kept.filter(|_| now < record.expires_at()) else { return Ok(()) };
                keyspace.reserve.admit()?;
                let mut swap = Swap::new(Expect::Version(record.version), Write::Restore(kept));
                upkeep.with_room(|| keyspace.swap(&mut swap, None, Thread::Workers)).map(drop)
            });
        Ok(())
    })?;
    keyspace.journal.drain()
}
