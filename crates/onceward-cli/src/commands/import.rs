//! `import`.

use onceward::internal::{Request, Response, Snapshot, StoredRow};
use onceward::{Builder, ErrorKind};
use onceward_core::response::StoredResponse;
use onceward_core::{State, StoredFingerprint};
use serde_json::json;

use crate::args::Import;
use crate::failure::{Exit, Result};
use crate::json_lines::JsonLines;
use crate::line::{self, CUT_SHORT, Item};
use crate::location::Location;
use crate::result_form::Reader;
use crate::target::{Access, Target, settings_for_import, wrong_answer};
use crate::terminal::{Progress, Terminal, note};

const BATCH_LINES: usize = 1024;
const BATCH_BYTES: u64 = 8 << 20;
/// So many bad lines and no good one mean that the file is of another kind.
const LEADING_BAD_LINES_MAX: u64 = 100;

pub(super) fn import(import: Import, terminal: &Terminal) -> Result<()> {
    let mut lines = JsonLines::open(import.file)?;
    let builder = settings_for_import(&import.location)?;
    let builder =
        import.max_transaction_bytes.into_iter().fold(builder, Builder::max_transaction_bytes);
    let mut run = Run::new(Destination::new(&import.location, builder)?, &import.reader);
    let read = run.read(&mut lines);
    run.flush().and(read)?;
    if run.bad_lines == 0 {
        run.destination.create()?;
    }
    let Run { records, rows, not_decrypted, bad_lines, progress, foreign_results, .. } = run;
    drop(progress);
    if foreign_results > 0 && !import.reader.is_given() {
        note(&format!(
            "{foreign_results} results were stored as they are. The HTTP layer can replay only those \
             that are imported with --http-status"
        ));
    }
    let mut fields = vec![
        ("inserted", json!(records.inserted)),
        ("already_present", json!(records.present)),
        ("expired", json!(records.expired)),
        ("bad_lines", json!(bad_lines)),
    ];
    fields.extend(
        (records.replaced > 0).then(|| ("replaced_earlier_copies", json!(records.replaced))),
    );
    if rows.inserted + rows.present > 0 {
        fields.extend([
            ("inserted_rows", json!(rows.inserted)),
            ("rows_already_present", json!(rows.present)),
        ]);
    }
    fields.extend((not_decrypted > 0).then(|| ("not_decrypted", json!(not_decrypted))));
    terminal.show(fields)?;
    match bad_lines {
        0 if not_decrypted > 0 && import.location.key_file.is_some() => Err(Exit::Partial.because(format!(
            "{not_decrypted} values did not decrypt, and still need the key that their lines name"
        ))),
        0 => Ok(()),
        _ => Err(Exit::Partial
            .because("mend the bad lines and import the file again: no result is overwritten")),
    }
}

/// An empty store that a failed import left behind would pass for the real one. So until a line is
/// known to be good, a store in memory stands in for a missing one.
struct Destination<'a> {
    target: Target,
    missing: Option<(&'a Location, Builder)>,
}

impl<'a> Destination<'a> {
    fn new(location: &'a Location, builder: Builder) -> Result<Self> {
        match Target::reach_with(location, Access::Add, builder.clone()) {
            Err(failure) if failure.kind() == Some(ErrorKind::NotAStore) => Ok(Self {
                target: Target::in_memory(builder.clone())?,
                missing: Some((location, builder)),
            }),
            reached => Ok(Self { target: reached?, missing: None }),
        }
    }

    /// Says whether the store was missing.
    fn create(&mut self) -> Result<bool> {
        let Some((location, builder)) = self.missing.clone() else { return Ok(false) };
        (self.target, self.missing) =
            (Target::reach_with(location, Access::Create, builder)?, None);
        Ok(true)
    }

    fn call(&mut self, request: impl Fn() -> Request) -> Result<Response> {
        let answer = self.target.call(request())?;
        if self.create()? { self.target.call(request()) } else { Ok(answer) }
    }
}

#[derive(Default)]
struct Counts {
    inserted: u64,
    replaced: u64,
    present: u64,
    expired: u64,
}

struct Run<'a> {
    destination: Destination<'a>,
    reader: &'a Reader,
    foreign_results: u64,
    progress: Progress,
    /// Records, or rows of one tenant, with their line numbers.
    batch: Vec<(u64, Item)>,
    batch_bytes: u64,
    records: Counts,
    rows: Counts,
    not_decrypted: u64,
    bad_lines: u64,
}

impl<'a> Run<'a> {
    fn new(destination: Destination<'a>, reader: &'a Reader) -> Self {
        Self {
            destination,
            reader,
            foreign_results: 0,
            progress: Progress::new("importing"),
            batch: Vec::new(),
            batch_bytes: 0,
            records: Counts::default(),
            rows: Counts::default(),
            not_decrypted: 0,
            bad_lines: 0,
        }
    }

    fn read(&mut self, lines: &mut JsonLines) -> Result<()> {
        while let Some((number, line)) = lines.next_line()? {
            match line::read(&line).and_then(|item| self.encode_result(item)) {
                Ok(item) => self.add(number, item, line.len())?,
                Err(_) if line == CUT_SHORT.as_bytes() => self.reject(number, CUT_SHORT),
                Err(why) => self.reject(number, &why),
            }
            if self.bad_lines >= LEADING_BAD_LINES_MAX && self.progress.0.position() == 0 {
                return Err(Exit::Failed.because("the file is not JSON Lines of records"));
            }
        }
        Ok(())
    }

    /// Gives a result from another system the form that its reader expects. One that onceward has
    /// exported has that form already.
    fn encode_result(&mut self, mut item: Item) -> Result<Item, String> {
        if let Item::Record(Snapshot(record, ..)) = &mut item
            && record.fingerprint == StoredFingerprint::Unknown
            && record.encrypted_with().is_none()
            && let State::Completed(result) | State::Failed(result) = &mut record.state
            && StoredResponse::decode(result).is_none()
        {
            *result = self.reader.encode(result)?;
            self.foreign_results += 1;
        }
        Ok(item)
    }

    fn reject(&mut self, number: u64, why: &str) {
        self.bad_lines += 1;
        self.progress.0.suspend(|| note(&format!("line {number}: {why}")));
    }

    fn add(&mut self, number: u64, item: Item, bytes: usize) -> Result<()> {
        let is_full = self.batch.len() >= BATCH_LINES || self.batch_bytes >= BATCH_BYTES;
        if is_full
            || self.batch.last().is_some_and(|(_, last)| row_tenant(last) != row_tenant(&item))
        {
            self.flush()?;
        }
        self.progress.0.inc(1);
        self.batch_bytes += bytes as u64;
        self.batch.push((number, item));
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        self.insert(&batch)
    }

    /// A line over the store's limits fails its whole batch, so halving finds it.
    fn insert(&mut self, batch: &[(u64, Item)]) -> Result<()> {
        let Some((first_number, first)) = batch.first() else { return Ok(()) };
        match self.destination.call(|| request(batch)) {
            Ok(Response::Imported { inserted, replaced, present, expired, not_decrypted }) => {
                let counts =
                    if row_tenant(first).is_some() { &mut self.rows } else { &mut self.records };
                counts.inserted += inserted;
                counts.replaced += replaced;
                counts.present += present;
                counts.expired += expired;
                self.not_decrypted += not_decrypted;
            }
            Ok(_) => return Err(wrong_answer()),
            Err(failure) if !failure.is_usage() => return Err(failure),
            Err(failure) if batch.len() == 1 => self.reject(*first_number, failure.message()),
            Err(_) => {
                batch.chunks(batch.len().div_ceil(2)).try_for_each(|half| self.insert(half))?
            }
        }
        Ok(())
    }
}

fn row_tenant(item: &Item) -> Option<&String> {
    if let Item::Row { tenant, .. } = item { Some(tenant) } else { None }
}

fn request(batch: &[(u64, Item)]) -> Request {
    let (mut records, mut rows): (Vec<Snapshot>, Vec<StoredRow>) = Default::default();
    for (_, item) in batch {
        match item {
            Item::Record(record) => records.push(record.clone()),
            Item::Row { row, .. } => rows.push(row.clone()),
        }
    }
    match batch.first().and_then(|(_, first)| row_tenant(first)) {
        Some(tenant) => Request::ImportRows { tenant: tenant.clone(), rows },
        None => Request::Import(records),
    }
}
