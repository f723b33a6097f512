//! `verify`, `backup` and `salvage`.

use std::path::{Path, PathBuf};

use onceward::internal::Request;
use onceward_engine::fs::OsDirectory;
use serde_json::json;

use crate::failure::{Exit, Failure, Result};
use crate::target::{Access, Target};
use crate::terminal::{Progress, Terminal, note};

pub(super) fn verify(dir: PathBuf, terminal: &Terminal) -> Result<()> {
    let verified =
        Target::reach(&dir.into(), Access::Verify)?.count("verifying", Request::Verify)?;
    terminal.show(vec![
        ("intact_records", json!(verified.records)),
        ("intact_rows", json!(verified.rows)),
    ])
}

pub(super) fn backup(dir: PathBuf, dest: &Path, terminal: &Terminal) -> Result<()> {
    // A service resolves the path, from a working directory of its own.
    let destination =
        std::path::absolute(dest).map_err(|error| Failure::of_file("find", dest, error))?;
    if std::path::absolute(&dir).is_ok_and(|dir| destination.starts_with(dir)) {
        return Err(Exit::Usage.because("a backup cannot lie inside its store"));
    }
    let request = Request::Backup { destination: destination.into() };
    let copied = Target::reach(&dir.into(), Access::Read)?.count("copying", request)?;
    terminal
        .show(vec![("copied_records", json!(copied.records)), ("copied_rows", json!(copied.rows))])
}

pub(super) fn salvage(dir: &Path, dest: &Path, terminal: &Terminal) -> Result<()> {
    let (source, destination) = (OsDirectory::read_only(dir), OsDirectory::new(dest));
    let salvaged = onceward_engine::salvage(
        source,
        &destination,
        Default::default(),
        &Progress::new("salvaging").for_engine(),
    )?;
    let mut fields = vec![
        ("copied_records", json!(salvaged.records)),
        ("copied_rows", json!(salvaged.rows)),
        ("lost_records", json!(salvaged.lost_records)),
    ];
    if terminal.json {
        fields.push(("losses", json!(salvaged.losses)));
    } else {
        salvaged.losses.iter().for_each(|loss| note(&format!("lost: {loss}")));
    }
    terminal.show(fields)?;
    if salvaged.losses.is_empty() {
        return Ok(());
    }
    Err(Exit::Damaged.because("the copy is not whole: a retry of a lost key runs its work again"))
}
