//! `resolve`, `purge` and `sweep`.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use onceward::Store;
use onceward::internal::{Request, Settlement};
use onceward_core::Blob;
use serde_json::json;

use super::look::find;
use crate::args::{Location, Resolve};
use crate::failure::{Exit, Failure, Result};
use crate::line::Status;
use crate::target::{Access, Target};
use crate::terminal::Terminal;

/// The most that any store takes.
const RESULT_BYTES_MAX: u64 = 64 << 20;

fn result(resolve: &Resolve) -> Result<Blob> {
    let mut bytes = resolve.result.as_deref().unwrap_or_default().as_bytes().to_vec();
    if let Some(path) = &resolve.result_file {
        (File::open(path).and_then(|file| file.take(RESULT_BYTES_MAX + 1).read_to_end(&mut bytes)))
            .map_err(|error| Failure::of_file("read", path, error))?;
    }
    if resolve.typed {
        serde_json::from_slice::<serde::de::IgnoredAny>(&bytes)
            .map_err(|error| Exit::Usage.because(format!("the result is not JSON: {error}")))?;
    }
    let Some(status) = resolve.http_status else { return Ok((*bytes).into()) };
    let mut response = http::Response::new(bytes);
    *response.status_mut() = status;
    response.headers_mut().extend(resolve.header.iter().cloned());
    Ok((*onceward_http::encode_response(&response)).into())
}

pub(super) fn resolve(resolve: Resolve, terminal: &Terminal) -> Result<()> {
    let (settlement, outcome, effect) = if resolve.forget {
        (Settlement::Forget, "forgotten", "A retry will run the work")
    } else if resolve.complete {
        (Settlement::Complete(result(&resolve)?), "completed", "Retries will replay the success")
    } else {
        (Settlement::Fail(result(&resolve)?), "failed", "Retries will replay the refusal")
    };
    let builder = resolve.ttl.into_iter().fold(Store::builder(), |builder, ttl| builder.ttl(ttl));
    let target = Target::reach_with(&resolve.key.location, Access::Write, builder)?;
    let found = find(&target, &resolve.key)?;
    let state = match Status::of(&found) {
        Status::InProgress => "in progress, and its owner may still do the work",
        Status::Abandoned => "abandoned",
        finished => {
            let message =
                format!("{:?} is {}, and a result is never replaced", found.0.id, finished.name());
            return Err(Exit::Failed.because(message));
        }
    };
    terminal
        .confirm(&format!("The {:?} is {state}. {effect}. Mark it as {outcome}?", found.0.id))?;
    target.call(Request::Resolve(found.into(), settlement))?;
    terminal.show(vec![("resolved", json!(outcome))])
}

pub(super) fn purge(location: &Location, tenant: String, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(location, Access::Write)?;
    terminal.confirm(&format!(
        "Retries of removed keys run their work again. Remove all keys and table rows of tenant {tenant:?}?"
    ))?;
    let purged = target.count("purging", Request::Purge { tenant })?;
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
