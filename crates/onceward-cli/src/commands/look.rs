//! `get` and `list`.

use onceward::Record;
use onceward::internal;
use serde_json::json;

use crate::args::{Key, List};
use crate::describe;
use crate::failure::Result;
use crate::line::Form;
use crate::target::{Access, Target, settings};
use crate::terminal::{Terminal, note};

const TABLE_ROWS: usize = 100;

pub(super) fn get(key: &Key, show_result: bool, terminal: &Terminal) -> Result<()> {
    let found = Target::reach(&key.location, Access::Read)?.find(&key.tenant, &key.bytes()?)?;
    let mut fields = describe::summary(&found, terminal);
    if !terminal.json {
        fields.extend(describe::details(&found));
    }
    let record = match internal::decrypt(&settings(&key.location)?, found.clone()) {
        Err(_) if !show_result => Record::from(found.clone()),
        decrypted => decrypted?,
    };
    // What does not decrypt is as long as it is stored.
    let (result, progress) = match record.is_readable() {
        true => (record.result(), record.progress()),
        false => (found.0.result(), found.0.progress()),
    };
    fields.extend([
        ("result_bytes", json!(result.map(<[u8]>::len))),
        ("progress_bytes", json!(progress.map(<[u8]>::len))),
    ]);
    let with_steps = if record.is_readable() { &record } else { &found.outline() };
    fields.extend(describe::steps(with_steps, show_result, terminal));
    if show_result {
        fields.extend(describe::contents(&record, Form::of(&found), terminal));
    }
    terminal.show(fields)
}

pub(super) fn list(list: List, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(&list.location, Access::Read)?;
    let limit = match list.limit {
        Some(0) => usize::MAX,
        None if terminal.json => usize::MAX,
        limit => limit.unwrap_or(TABLE_ROWS),
    };
    let (mut rows, mut listed) = (Vec::new(), 0);
    for page in list.filter.pages(&target) {
        for found in page? {
            if listed == limit {
                terminal.show_all(rows)?;
                note("There are more. Raise --limit, or pass --limit 0 for all.");
                return Ok(());
            }
            let mut row = describe::summary(&found, terminal);
            if terminal.json && found.0.progress().is_some() {
                row.extend(describe::steps(&found.outline(), false, terminal));
            }
            rows.push(row);
            listed += 1;
        }
        // A table is aligned in memory, so a long listing comes as several.
        if rows.len() > 10 * TABLE_ROWS {
            terminal.show_all(std::mem::take(&mut rows))?;
        }
    }
    if listed == 0 && !terminal.json {
        note("No key matches.");
    }
    terminal.show_all(rows)
}
