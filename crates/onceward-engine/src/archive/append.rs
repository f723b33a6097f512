//! Appending records to their windows' files: a checkpoint's, or those of a file that is to go.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use onceward_core::{Error, ErrorKind, RecordId, Result, Span, Timestamp, codec};

use super::{Archive, FileSlot, Pinned, windows};
use crate::base::fault::{broken, ensure};
use crate::format::directory::{DirectoryEntry, DirectoryRow, Kind};
use crate::format::frame::{self, FRAME_HEAD_BYTES, FileNumber, Location};
use crate::format::hash::KeyHash;
use crate::format::meta::{FileInfo, Waste};
use crate::fs::{NamedFile, SECTOR_BYTES, in_directory};

/// A write of about this size stays in the processor's cache.
const WRITE_BYTES: usize = 256 << 10;
/// The journal's syncs queue behind the archive's, at the device and for a core. Syncing after this
/// many records, at the end of a write, keeps each wait short.
const SYNC_RECORDS: usize = 64;
/// Bounds the memory of whoever reads all the records of a row.
const ROW_BYTES_MAX: u64 = 4 << 20;

/// A finished or abandoned record on its way into the archive.
pub(crate) struct NewRecord<'a> {
    pub(crate) encoded: &'a [u8],
    pub(crate) hash: KeyHash,
    pub(crate) kind: Kind,
    pub(crate) expires_at: Timestamp,
    pub(crate) usage_bytes: u32,
}

/// A directory row with only its live entries, and their encoded records.
pub(crate) struct RowCopy {
    pub(crate) row: DirectoryRow,
    pub(crate) records: Vec<Vec<u8>>,
}

/// What is on the disk, and counts once the catalog has committed it.
pub(crate) struct Appended {
    /// Their entries are in the order of the records.
    pub(crate) rows: Vec<DirectoryRow>,
    /// The waste of each is only the padding that was added.
    pub(crate) files: BTreeMap<FileNumber, FileInfo>,
}

/// The state of whoever writes the archive.
pub(crate) struct Appender {
    /// The file that takes each window's next records, by the window's end.
    current: BTreeMap<Timestamp, FileNumber>,
    pub(crate) next_file: FileNumber,
    file_bytes_max: u64,
    buffer: Vec<u8>,
}

/// A file that is being appended to. It keeps one handle, which a failed write-back is reported to.
struct Tail {
    file: Pinned,
    handle: Arc<NamedFile>,
    window_end: Timestamp,
    written: u64,
}

impl Appender {
    pub(crate) fn new(next_file: FileNumber, file_bytes_max: u64) -> Self {
        let file_bytes_max = file_bytes_max.min(frame::FILE_BYTES_MAX);
        Self { current: BTreeMap::new(), next_file, file_bytes_max, buffer: Vec::new() }
    }

    /// Goes on in a file of an earlier opening. Call it in the order of their numbers.
    pub(crate) fn resume(&mut self, number: FileNumber, info: FileInfo) {
        self.current.extend(info.window_end.map(|end| (end, number)));
    }

    pub(crate) fn forget(&mut self, number: FileNumber) {
        self.current.retain(|_, current| *current != number);
    }

    /// Writes records that are sorted by expiry, and syncs their files and the names of new ones.
    pub(crate) fn append(
        &mut self,
        archive: &Archive,
        records: &[NewRecord<'_>],
        now: Timestamp,
    ) -> Result<Appended> {
        let (mut rows, mut tails, first_new) = (Vec::new(), BTreeMap::new(), self.next_file);
        for (window_end, mut run) in
            windows::split(records, now, |it| (it.expires_at, it.encoded.len()))
        {
            while !run.is_empty() {
                let tail = self.tail(archive, (window_end, self.file_bytes_max), &mut tails)?;
                run = self.write(archive, tail, run, now, &mut rows)?;
            }
        }
        self.finish(archive, tails, first_new, rows)
    }

    /// The same for rows of another file. Each stays one row, so that listings keep their place.
    pub(crate) fn append_copies(
        &mut self,
        archive: &Archive,
        copies: &[RowCopy],
        now: Timestamp,
    ) -> Result<Appended> {
        let (mut rows, mut tails, first_new) = (Vec::new(), BTreeMap::new(), self.next_file);
        let last_expiry = copies.iter().map(|copy| copy.row.expires_at).fold(now, Timestamp::max);
        let window_end = windows::window_end(last_expiry, now, 0);
        for RowCopy { row, records } in copies {
            let last_start =
                row.live_bytes() - row.entries.last().map_or(0, |it| it.frame_bytes.into());
            let offset_max = self.file_bytes_max.min(frame::FILE_BYTES_MAX - last_start);
            let tail = self.tail(archive, (window_end, offset_max), &mut tails)?;
            let start = Location { file: tail.file.number, offset: tail.written as u32 };
            let mut row = DirectoryRow { start, ..row.clone() };
            for (entry, record) in row.entries.iter_mut().zip(records) {
                let offset = start.offset + self.buffer.len() as u32;
                entry.location = Location { offset, ..start };
                frame::encode_into(entry.location, record, &mut self.buffer);
            }
            self.write_buffer(archive, tail)?;
            rows.push(row);
        }
        self.finish(archive, tails, first_new, rows)
    }

    fn finish(
        &mut self,
        archive: &Archive,
        tails: BTreeMap<FileNumber, Tail>,
        first_new: FileNumber,
        rows: Vec<DirectoryRow>,
    ) -> Result<Appended> {
        let mut appended = Appended { rows, files: BTreeMap::new() };
        self.buffer.shrink_to(2 * WRITE_BYTES);
        for (number, tail) in tails {
            // A power cut may garble the sector that is being written, so the next append starts a new one.
            let length = tail.written.next_multiple_of(SECTOR_BYTES);
            let padding = &[0; SECTOR_BYTES as usize][..(length - tail.written) as usize];
            archive.reserve.cover(|| tail.handle.write_at(padding, tail.written))?;
            tail.handle.sync()?;
            tail.file.length.store(length, SeqCst);
            let waste = Waste { bytes: padding.len() as u64, ..Waste::default() };
            let window_end = Some(tail.window_end);
            appended.files.insert(number, FileInfo { window_end, length, waste });
        }
        if self.next_file != first_new {
            in_directory(&*archive.directory, "sync", archive.directory.sync())?;
        }
        Ok(appended)
    }

    /// The window's current file, or a new one if it has none that is shorter than `offset_max`.
    fn tail<'t>(
        &mut self,
        archive: &Archive,
        (window_end, offset_max): (Timestamp, u64),
        tails: &'t mut BTreeMap<FileNumber, Tail>,
    ) -> Result<&'t mut Tail> {
        let length = |file: &Pinned| {
            tails.get(&file.number).map_or(file.length.load(SeqCst), |tail| tail.written)
        };
        let current =
            self.current.get(&window_end).and_then(|&number| archive.pin(FileSlot::of(number)));
        let file = match current.filter(|file| length(file) < offset_max) {
            Some(file) => file,
            None => self.create(archive)?,
        };
        self.current.insert(window_end, file.number);
        let (handle, written) = (archive.with_descriptor(|| archive.handle(&file))?, length(&file));
        Ok(tails.entry(file.number).or_insert(Tail { file, handle, window_end, written }))
    }

    fn create(&mut self, archive: &Archive) -> Result<Pinned> {
        let mut candidates = (self.next_file.0..).take(FileSlot::COUNT).map(FileNumber);
        let number = candidates
            .find(|&number| archive.pin(FileSlot::of(number)).is_none())
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::StorageFull,
                    format!("the store has {} archive files", FileSlot::COUNT),
                )
            })?;
        self.next_file = FileNumber(number.0 + 1);
        archive.with_descriptor(|| {
            archive.reserve.cover(|| NamedFile::open(&*archive.directory, &number.name()))
        })?;
        Ok(archive.add(number, 0))
    }

    fn write_buffer(&mut self, archive: &Archive, tail: &mut Tail) -> Result<()> {
        archive.reserve.cover(|| tail.handle.write_at(&self.buffer, tail.written))?;
        tail.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    /// Writes records until the file is full, lists them in `rows`, and returns the rest.
    fn write<'r, 'a>(
        &mut self,
        archive: &Archive,
        tail: &mut Tail,
        records: &'r [NewRecord<'a>],
        now: Timestamp,
        rows: &mut Vec<DirectoryRow>,
    ) -> Result<&'r [NewRecord<'a>]> {
        let (mut rest, mut row_ends_at, mut unsynced_from) = (records, None, records.len());
        while let [record, later @ ..] = rest {
            let offset = tail.written + self.buffer.len() as u64;
            let location = Location { file: tail.file.number, offset: offset as u32 };
            let has_room = |row: &DirectoryRow| {
                Some(record.expires_at) <= row_ends_at
                    && row.entries.len() < DirectoryRow::ENTRIES_MAX
                    && offset - u64::from(row.start.offset) < ROW_BYTES_MAX
            };
            if !rows.last().is_some_and(has_room) {
                // A row expires as one, so this bounds how long an expired record counts against a quota.
                let spread_micros = (record.expires_at.since(now).as_micros() / 128).max(1_000_000);
                row_ends_at = Some(record.expires_at + Span::from_micros(spread_micros));
                let in_time = rest.partition_point(|it| Some(it.expires_at) <= row_ends_at);
                rows.push(DirectoryRow {
                    start: location,
                    expires_at: now,
                    tenants: Vec::new(),
                    entries: Vec::with_capacity(in_time.min(DirectoryRow::ENTRIES_MAX)),
                });
            }
            list(rows.last_mut().ok_or_else(|| broken("a record has a row"))?, record, location)?;
            frame::encode_into(location, record.encoded, &mut self.buffer);
            rest = later;
            let is_full = tail.written + self.buffer.len() as u64 >= self.file_bytes_max;
            if is_full || rest.is_empty() || self.buffer.len() >= WRITE_BYTES {
                self.write_buffer(archive, tail)?;
                if unsynced_from - rest.len() >= SYNC_RECORDS && rest.len() >= SYNC_RECORDS {
                    unsynced_from = rest.len();
                    tail.handle.sync()?;
                }
            }
            if is_full {
                break;
            }
        }
        Ok(rest)
    }
}

fn list(row: &mut DirectoryRow, record: &NewRecord<'_>, location: Location) -> Result<()> {
    ensure(
        matches!(record.kind, Kind::Finished | Kind::Abandoned),
        "open claims stay out of the archive",
    )?;
    let prefix = RecordId::tenant_prefix_in(codec::leading_bytes(record.encoded)?);
    let tenant = row.tenants.iter().rposition(|known| **known == *prefix).unwrap_or_else(|| {
        row.tenants.push(prefix.into());
        row.tenants.len() - 1
    });
    row.expires_at = row.expires_at.max(record.expires_at);
    row.entries.push(DirectoryEntry {
        hash: record.hash,
        location,
        frame_bytes: (FRAME_HEAD_BYTES + record.encoded.len()) as u32,
        usage_bytes: record.usage_bytes,
        tenant: tenant as u16,
        kind: record.kind,
    });
    Ok(())
}
