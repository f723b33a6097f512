//! From the operator's text to the result that a key's reader expects.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use onceward::internal::Snapshot;
use onceward_core::{Blob, ResultForm};

use crate::args::Resolve;
use crate::failure::{Exit, Failure, Result};

/// The most that any store takes.
const RESULT_BYTES_MAX: u64 = 64 << 20;

/// The result that `--result` or `--result-file` gives.
pub(super) fn of_arguments(resolve: &Resolve) -> Result<Option<Blob>> {
    let mut bytes = Vec::new();
    match (&resolve.result, &resolve.result_file) {
        (Some(text), _) => bytes.extend(text.as_bytes()),
        (_, Some(path)) => {
            let read = |file: File| file.take(RESULT_BYTES_MAX + 1).read_to_end(&mut bytes);
            File::open(path).and_then(read).map_err(|it| Failure::of_file("read", path, it))?;
        }
        (None, None) => return Ok(None),
    }
    encode(resolve, &bytes).map(Some).map_err(|why| Exit::Usage.because(why))
}

pub(super) fn encode(resolve: &Resolve, bytes: &[u8]) -> Result<Blob, String> {
    if resolve.typed {
        serde_json::from_slice::<serde::de::IgnoredAny>(bytes)
            .map_err(|error| format!("the result is not JSON: {error}"))?;
    }
    let Some(status) = resolve.http_status else { return Ok(bytes.into()) };
    let mut response = http::Response::new(bytes);
    *response.status_mut() = status;
    response.headers_mut().extend(resolve.header.iter().cloned());
    Ok((*onceward_http::encode_response(&response)).into())
}

/// Makes the store's check of a result before any key is changed, and names the option that fits.
/// It judges the bytes, so that `--raw` can still give any key a result that was encoded elsewhere.
pub(super) fn check_form(resolve: &Resolve, found: &Snapshot, result: &[u8]) -> Result<()> {
    let (id, form) = (&found.0.id, found.0.result_form());
    let (why, option) = match (form, form.map(|form| form.check(id, result))) {
        (Some(ResultForm::Http), Some(Err(error))) => (error.to_string(), "--http-status"),
        (_, Some(Err(error))) => (error.to_string(), "--typed"),
        (Some(ResultForm::Raw), _) if resolve.http_status.is_some() => {
            (format!("{id:?} is read by Tenant::claim"), "--raw")
        }
        _ => return Ok(()),
    };
    let narrow = if resolve.key.is_some() { "" } else { ", or choose keys by --form" };
    Err(Exit::Usage
        .because(format!("{why}: give its result with {option}{narrow}. Nothing was changed")))
}
