//! `export` and `import`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use onceward::internal::{Request, Response, Snapshot};
use serde_json::json;

use crate::args::{Location, Selection};
use crate::failure::{Exit, Failure, Result};
use crate::line::Line;
use crate::target::{Access, Target, wrong_answer};
use crate::terminal::{Progress, Terminal, note, write_json};

/// Above the largest result in base64.
const LINE_BYTES_MAX: u64 = 512 << 20;
const CUT_SHORT: &str = "the export failed here, and is not whole";
const BATCH_RECORDS: usize = 1024;
const BATCH_BYTES: u64 = 8 << 20;
/// So many bad lines and no good one mean that the file is of another kind.
const LEADING_BAD_LINES_MAX: u64 = 100;

fn named(file: Option<PathBuf>) -> Option<PathBuf> {
    file.filter(|path| path != Path::new("-"))
}

pub(super) fn export(
    location: &Location,
    file: Option<PathBuf>,
    selection: Selection,
    terminal: &Terminal,
) -> Result<()> {
    let target = Target::reach(location, Access::Read);
    let Some(path) = named(file) else {
        let written =
            target.and_then(|target| write_lines(&target, selection, io::stdout().lock()));
        // A pipe hides our exit code, and an import must not take a part for the whole.
        return written.map(drop).inspect_err(|_| drop(writeln!(io::stdout(), "{CUT_SHORT}")));
    };
    let target = target?;
    let cannot = |error| Failure::of_file("write", &path, error);
    if path.exists() {
        return Err(Exit::Usage.because(format!("{path:?} already exists")));
    }
    // For its owner alone, and under its name only once it is whole.
    let mut whole =
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).map_err(cannot)?;
    let records = write_lines(&target, selection, whole.as_file_mut())?;
    whole.as_file().sync_all().map_err(cannot)?;
    whole.persist_noclobber(&path).map_err(|error| cannot(error.error))?;
    terminal.show(vec![("exported_records", json!(records))])
}

fn write_lines(target: &Target, selection: Selection, out: impl Write) -> Result<u64> {
    let (mut out, progress) = (BufWriter::with_capacity(1 << 16, out), Progress::new("exporting"));
    for page in target.pages(selection.tenant, None) {
        let mut page = page?;
        page.retain(|record| !selection.finished || record.0.result().is_some());
        progress.0.inc(page.len() as u64);
        page.into_iter().try_for_each(|record| write_json(&mut out, &Line::of(record)))?;
    }
    out.flush()?;
    if matches!(target.call(Request::HasRows)?, Response::HasRows(true)) {
        progress.0.suspend(|| {
            note("The store has table rows, which an export leaves out. A backup has them.")
        });
    }
    Ok(progress.0.position())
}

pub(super) fn import(
    location: &Location,
    file: Option<PathBuf>,
    terminal: &Terminal,
) -> Result<()> {
    let file = named(file);
    let cannot = |error| Failure::of_file("read", file.as_deref().unwrap_or("-".as_ref()), error);
    let input: Box<dyn Read> = match &file {
        Some(path) => Box::new(File::open(path).map_err(cannot)?),
        None => Box::new(io::stdin()),
    };
    let (mut input, mut bytes) = (BufReader::with_capacity(1 << 16, input), Vec::new());
    // First, so that an unreadable file creates no store.
    input.fill_buf().map_err(cannot)?;
    let mut import = Import::new(Target::reach(location, Access::Create)?);
    for number in 1.. {
        bytes.clear();
        let length =
            (&mut input).take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes).map_err(cannot)?;
        if length == 0 {
            break;
        }
        let line = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        if length as u64 == LINE_BYTES_MAX {
            import.reject(
                number,
                &format!("it is over {LINE_BYTES_MAX} bytes; the rest was not read"),
            );
            break;
        } else if line == CUT_SHORT.as_bytes() {
            import.reject(number, CUT_SHORT);
        } else if !line.is_empty() {
            import.add(number, line)?;
        }
        if import.bad_lines >= LEADING_BAD_LINES_MAX && import.progress.0.position() == 0 {
            return Err(Exit::Failed.because("the file is not JSON Lines of records"));
        }
    }
    import.flush()?;
    let Import { inserted, present, expired, bad_lines, progress, .. } = import;
    drop(progress);
    terminal.show(vec![
        ("inserted", json!(inserted)),
        ("already_present", json!(present)),
        ("expired", json!(expired)),
        ("bad_lines", json!(bad_lines)),
    ])?;
    match bad_lines {
        0 => Ok(()),
        _ => Err(Exit::Partial
            .because("mend the bad lines and import the file again: no key is overwritten")),
    }
}

struct Import {
    target: Target,
    progress: Progress,
    /// Records with their line numbers.
    batch: Vec<(u64, Snapshot)>,
    batch_bytes: u64,
    inserted: u64,
    present: u64,
    expired: u64,
    bad_lines: u64,
}

impl Import {
    fn new(target: Target) -> Self {
        let (progress, batch) = (Progress::new("importing"), Vec::new());
        Self {
            target,
            progress,
            batch,
            batch_bytes: 0,
            inserted: 0,
            present: 0,
            expired: 0,
            bad_lines: 0,
        }
    }

    fn reject(&mut self, number: u64, why: &str) {
        self.bad_lines += 1;
        self.progress.0.suspend(|| note(&format!("line {number}: {why}")));
    }

    fn add(&mut self, number: u64, line: &[u8]) -> Result<()> {
        let parsed = serde_json::from_slice::<Line>(line);
        let parsed =
            parsed.map_err(|error| error.to_string().replace(" at line 1 column", " at column"));
        match parsed.and_then(Line::into_record) {
            Ok(record) => {
                self.progress.0.inc(1);
                self.batch_bytes += record.0.usage().bytes;
                self.batch.push((number, record));
            }
            Err(why) => self.reject(number, &why),
        }
        if self.batch.len() < BATCH_RECORDS && self.batch_bytes < BATCH_BYTES {
            Ok(())
        } else {
            self.flush()
        }
    }

    fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        self.batch_bytes = 0;
        self.insert(&batch)
    }

    /// A record over the store's limits fails its whole batch, so halving finds its line.
    fn insert(&mut self, batch: &[(u64, Snapshot)]) -> Result<()> {
        let records = batch.iter().map(|(_, record)| record.clone()).collect();
        match (self.target.call(Request::Import(records)), batch) {
            (Ok(Response::Imported { inserted, present, expired }), _) => {
                self.inserted += inserted;
                self.present += present;
                self.expired += expired;
            }
            (Ok(_), _) => return Err(wrong_answer()),
            (Err(failure), [(number, _)]) if failure.is_usage() => {
                self.reject(*number, failure.message())
            }
            (Err(failure), [_, _, ..]) if failure.is_usage() => {
                batch.chunks(batch.len().div_ceil(2)).try_for_each(|half| self.insert(half))?;
            }
            (Err(failure), _) => return Err(failure),
        }
        Ok(())
    }
}
