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
    resolve.reader.encode(&bytes).map(Some).map_err(|why| Exit::Usage.because(why))
}

/// Makes the store's check of a result before any key is changed, and names the option that fits.
/// It judges the bytes, so that `--raw` can still give any key a result that was encoded elsewhere.
pub(super) fn check_form(resolve: &Resolve, found: &Snapshot, result: &[u8]) -> Result<()> {
    let (id, form, reader) = (&found.0.id, found.0.result_form(), &resolve.reader);
    let (why, option) = match (form, form.map(|form| form.check(id, result))) {
        (Some(ResultForm::Http), Some(Err(error))) => (error.to_string(), "--http-status"),
        (Some(ResultForm::Grpc), Some(Err(error))) => (error.to_string(), "--grpc-status"),
        (Some(ResultForm::Http), _) if reader.grpc_status.is_some() && !may_be_grpc(found) => {
            (format!("{id:?} is read by the HTTP layer"), "--http-status")
        }
        (_, Some(Err(error))) => (error.to_string(), "--typed"),
        (Some(ResultForm::Raw), _)
            if reader.http_status.is_some() || reader.grpc_status.is_some() =>
        {
            (format!("{id:?} is read by Tenant::claim"), "--raw")
        }
        _ => return Ok(()),
    };
    let narrow = if resolve.key.is_some() { "" } else { ", or choose keys by --form" };
    Err(Exit::Usage
        .because(format!("{why}: give its result with {option}{narrow}. Nothing was changed")))
}

/// Format 2 gave the keys of gRPC the form of HTTP. Their labels read "POST /package.Service/Method".
fn may_be_grpc(found: &Snapshot) -> bool {
    let is_method = |label: &str| {
        label.split_once('/').is_some_and(|(_, path)| {
            path.matches('/').count() == 1
                && path.rsplit('/').next().is_some_and(|it| it.starts_with(char::is_uppercase))
        })
    };
    found.outline().label().is_none_or(is_method)
}
