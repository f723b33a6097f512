//! `export`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use onceward::internal::{self, Request, Response};
use serde_json::json;

use crate::args::Selection;
use crate::failure::{Exit, Failure, Result};
use crate::json_lines::named;
use crate::line::{CUT_SHORT, Line, RowLine};
use crate::location::Location;
use crate::target::{Access, Target};
use crate::terminal::{Fields, Progress, Terminal, write_json};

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
    let counts = write_lines(&target, selection, whole.as_file_mut())?;
    whole.as_file().sync_all().map_err(cannot)?;
    whole.persist_noclobber(&path).map_err(|error| cannot(error.error))?;
    terminal.show(counts)
}

fn write_lines(target: &Target, selection: Selection, out: impl Write) -> Result<Fields> {
    let leaves_rows = !(selection.tables || selection.without_tables || selection.finished);
    if leaves_rows && matches!(target.call(Request::HasRows)?, Response::HasRows(true)) {
        return Err(Exit::Usage.because(
            "the store has table rows: pass --tables to export them, or --without-tables to leave them",
        ));
    }
    let engine = match target {
        _ if !selection.tables => None,
        Target::Opened(store) => Some(internal::engine(store)?),
        // Rows that are newer or older than the keys would have a retry's effect twice, or never.
        Target::Service(_) => {
            return Err(Exit::Locked.because(
                "rows and keys must be of one moment: stop the service, or export a backup",
            ));
        }
    };
    let (mut out, progress) = (BufWriter::with_capacity(1 << 16, out), Progress::new("exporting"));
    for page in target.pages(selection.tenant.clone(), None) {
        let mut page = page?;
        page.retain(|record| !selection.finished || record.0.is_finished());
        progress.0.inc(page.len() as u64);
        page.into_iter().try_for_each(|found| write_json(&mut out, &Line::of(found)))?;
    }
    let mut counts = vec![("exported_records", json!(progress.0.position()))];
    if let Some(engine) = engine {
        let (mut page, mut rows) = (engine.rows(None)?, 0);
        while !page.is_empty() {
            for row in &page {
                if selection.tenant.as_ref().is_none_or(|tenant| tenant == row.place().0) {
                    write_json(&mut out, &RowLine::of(row))?;
                    rows += 1;
                }
            }
            page = engine.rows(page.last())?;
        }
        counts.push(("exported_rows", json!(rows)));
    }
    out.flush()?;
    Ok(counts)
}
