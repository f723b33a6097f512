//! Three ways to find a damaged store's archived records.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use onceward_core::{Blob, Record, RecordId, Result, State, codec};
use twox_hash::XxHash3_128;

use super::{Salvaged, Source};
use crate::archive::Archive;
use crate::catalog::{Table, v1};
use crate::format::directory::{DirectoryRow, Kind};
use crate::format::frame::{self, FRAME_HEAD_BYTES, Location};
use crate::fs::NamedFile;
use crate::open::Loader;
use crate::operator::Progress;

pub(super) fn copy(
    source: &mut Source<'_>,
    loader: &mut Loader,
    report: &mut Salvaged,
    progress: &Progress,
) -> Result<()> {
    let mut claims = BTreeMap::new();
    if !source.is_format_1 {
        source.each_intact(Table::Claims, "claims that were open", report, |id, claim| {
            codec::decode(claim).map(|claim: Record| drop(claims.insert(id.to_vec(), claim)))
        })?;
    }
    let claims: Vec<_> = claims.into_values().collect();
    let (total, mut found) = (source.meta.map_or(0, |meta| meta.records) + claims.len() as u64, 0);
    let mut add = |record| {
        found += 1;
        progress(found, total);
        loader.add_record(record)
    };
    if source.is_format_1 {
        from_blocks(source, &mut add)?;
    } else if source.is_catalog_stale
        || source.meta.is_none()
        || source.check(Table::Directory).is_err()
    {
        report.losses.push(
            "the directory of records: some that were removed or replaced may be back".into(),
        );
        from_files(source, &claims, &mut add)?;
    } else {
        from_directory(source, report, &mut add)?;
        claims.into_iter().try_for_each(add)?;
    }
    report.lost_records = total.saturating_sub(found);
    if report.lost_records > 0 {
        report.losses.push(format!("{} of {total} archived records in all", report.lost_records));
    }
    Ok(())
}

type Add<'a> = &'a mut dyn FnMut(Record) -> Result<()>;

fn from_directory(source: &mut Source<'_>, report: &mut Salvaged, add: Add<'_>) -> Result<()> {
    let (archive, mut lost) =
        (Archive::new(source.directory.share(), Default::default()), BTreeMap::<Blob, u64>::new());
    source.read(|snapshot| {
        snapshot.each_intact(Table::Directory, false, |key, value| {
            let row = DirectoryRow::decode(key, value)?;
            let entries: Vec<_> = row.live().copied().collect();
            archive.read_each(&archive.add(row.start.file, 0), &entries, &mut |entry, read| {
                if read.is_err() {
                    *lost.entry(row.tenant(entry).into()).or_default() += 1;
                }
                read.map_or(Ok(()), |(record, _)| add(record))
            })
        })
    })?;
    for (prefix, count) in lost {
        report
            .losses
            .push(format!("{count} records of tenant {:?}", RecordId::try_from(prefix)?.tenant()));
    }
    Ok(())
}

/// Without a whole directory it is not certain which records were replaced, so each key's newest counts.
fn from_files(source: &mut Source<'_>, claims: &[Record], add: Add<'_>) -> Result<()> {
    let mut removed = BTreeSet::new();
    source.each_intact(Table::Directory, "", &mut Salvaged::default(), |key, value| {
        let entries = DirectoryRow::decode(key, value)?.entries.into_iter();
        removed.extend(
            entries.filter(|entry| entry.kind == Kind::Removed).map(|entry| entry.location),
        );
        Ok(())
    })?;
    let each_record = |visit: &mut dyn FnMut(Location, Record) -> Result<()>| {
        claims.iter().try_for_each(|claim| visit(Location::default(), claim.clone()))?;
        each_intact_frame(source, &mut |location, record| {
            if removed.contains(&location) { Ok(()) } else { visit(location, record) }
        })
    };
    let mut newest = HashMap::new();
    let rank = |record: &Record, location| {
        // An erasure keeps the time of the write that it replaces.
        let is_erased = record.state == State::Erased;
        (record.written_at, record.attempt, record.is_finished(), is_erased, location)
    };
    each_record(&mut |location, record| {
        let best = newest
            .entry(XxHash3_128::oneshot(record.id.as_bytes()))
            .or_insert(rank(&record, location));
        *best = rank(&record, location).max(*best);
        Ok(())
    })?;
    each_record(&mut |location, record| {
        let is_newest = newest.get(&XxHash3_128::oneshot(record.id.as_bytes()))
            == Some(&rank(&record, location));
        if is_newest { add(record) } else { Ok(()) }
    })
}

fn each_intact_frame(
    source: &Source<'_>,
    visit: &mut dyn FnMut(Location, Record) -> Result<()>,
) -> Result<()> {
    for &number in &source.files {
        let file = NamedFile::open_existing(source.directory, &number.name())?;
        // The last frame may start just below the limit, and is smaller than the limit itself.
        let bytes = file.read_what_is_left(0, file.size()?.min(2 * frame::FILE_BYTES_MAX));
        let mut location = Location { file: number, offset: 0 };
        while let Some(rest) = bytes.get(location.offset as usize..) {
            let encoded = frame::decode(location, rest);
            if let Some(Ok(record)) = encoded.map(codec::decode) {
                visit(location, record)?;
            }
            location.offset += encoded.map_or(1, |encoded| FRAME_HEAD_BYTES + encoded.len()) as u32;
        }
    }
    Ok(())
}

fn from_blocks(source: &mut Source<'_>, add: Add<'_>) -> Result<()> {
    let mut blocks = BTreeSet::new();
    for backward in [false, true] {
        let _ = source
            .read(|snapshot| v1::list_blocks(snapshot, backward, |block| blocks.extend([block])));
    }
    for block in blocks {
        source
            .read(|snapshot| v1::read_block(snapshot, block))
            .into_iter()
            .flatten()
            .try_for_each(&mut *add)?;
    }
    Ok(())
}
