//! `forget`, `erase`, `purge` and `sweep`.

use onceward::internal::Request;
use serde_json::json;

use crate::args::Key;
use crate::failure::{Exit, Result};
use crate::line::Status;
use crate::location::Location;
use crate::target::{Access, Target};
use crate::terminal::Terminal;

pub(super) fn forget(key: &Key, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(&key.location, Access::Write)?;
    let found = target.find(&key.tenant, &key.bytes()?)?;
    let (id, status) = (&found.0.id, Status::of(&found).name());
    if !found.0.is_finished() {
        let message = format!("{id:?} is {status}, and may have taken effect: use `resolve`");
        return Err(Exit::Failed.because(message));
    }
    terminal
        .confirm(&format!("The {id:?} is {status}. A retry will run its work again. Forget it?"))?;
    target.call(Request::Forget(found.into()))?;
    finish_erasing(&target)?;
    terminal.show(vec![("forgotten", json!(true))])
}

pub(super) fn erase(key: &Key, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(&key.location, Access::Write)?;
    let found = target.find(&key.tenant, &key.bytes()?)?;
    let (id, status) = (&found.0.id, Status::of(&found).name());
    let what = if found.0.is_finished() { "result" } else { "stored request and steps' values" };
    terminal.confirm(&format!("The {id:?} is {status}. Erase its {what} for good?"))?;
    target.call(Request::Erase { tenant: key.tenant.clone(), key: id.key().into() })?;
    finish_erasing(&target)?;
    terminal.show(vec![("erased", json!(true))])
}

/// A store in a directory that no service has open would keep the bytes until one does.
fn finish_erasing(target: &Target) -> Result<()> {
    match target {
        Target::Opened(store) if onceward::internal::engine(store).is_ok() => {
            target.count("erasing", Request::Sweep).map(drop)
        }
        _ => Ok(()),
    }
}

pub(super) fn purge(location: &Location, tenant: String, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(location, Access::Write)?;
    terminal.confirm(&format!(
        "Retries of removed keys run their work again. Remove all keys and table rows of tenant {tenant:?}?"
    ))?;
    let purged = target.count("purging", Request::Purge { tenant })?;
    finish_erasing(&target)?;
    terminal.show(vec![
        ("purged_records", json!(purged.records)),
        ("purged_rows", json!(purged.rows)),
        ("skipped_records", json!(purged.skipped)),
    ])?;
    match purged.skipped {
        0 if purged.records + purged.rows == 0 => {
            Err(Exit::NotFound.because("the tenant holds nothing"))
        }
        0 => Ok(()),
        left => Err(Exit::Partial.because(format!("{left} keys were in use: purge again later"))),
    }
}

pub(super) fn sweep(location: &Location, terminal: &Terminal) -> Result<()> {
    let swept = Target::reach(location, Access::Write)?.count("sweeping", Request::Sweep)?;
    terminal.show(vec![("swept_records", json!(swept.records))])
}
