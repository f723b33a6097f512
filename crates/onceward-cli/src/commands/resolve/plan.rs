//! Which keys `resolve` will settle, and with what. All are checked before any is changed.

use std::collections::BTreeMap;
use std::path::PathBuf;

use onceward::internal::{Snapshot, WireResolution};
use onceward_core::{Blob, RecordId};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::result;
use crate::args::Resolve;
use crate::failure::{Exit, Result};
use crate::json_lines::JsonLines;
use crate::line::{self, Status};
use crate::target::Target;
use crate::terminal::note;

const KEYS_MAX: usize = 100_000;
const BYTES_MAX: u64 = 1 << 30;

/// A line of `list --json`, to which the operator may have added a result.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Listed {
    tenant: String,
    key: Option<String>,
    key_base64: Option<String>,
    status: Option<String>,
    attempt: Option<u32>,
    has_progress: Option<bool>,
    created_at: Option<Value>,
    downstream_key: Option<String>,
    /// A string is the result's text. Any other JSON is the result itself.
    #[serde(default, deserialize_with = "null_too")]
    result: Option<Box<RawValue>>,
    result_base64: Option<String>,
}

/// `null` is the result of a handler that returns nothing.
fn null_too<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(json).map(Some)
}

pub(super) struct Plan<'a> {
    resolve: &'a Resolve,
    /// For each key that has no result of its own.
    common_result: Option<Blob>,
    pub(super) keys: BTreeMap<RecordId, (Snapshot, WireResolution)>,
    /// Listed keys that are finished, gone or taken over by now.
    pub(super) changed: u64,
    bytes: u64,
}

impl<'a> Plan<'a> {
    pub(super) fn new(resolve: &'a Resolve) -> Result<Self> {
        let common_result = result::of_arguments(resolve)?;
        if resolve.stores_result() && common_result.is_none() && resolve.from.is_none() {
            return Err(Exit::Usage.because("give the result, with --result or --result-file"));
        }
        if resolve.stores_result() && !resolve.reader.is_given() {
            return Err(Exit::Usage.because(
                "say what reads the results: --http-status, --grpc-status, --typed or --raw",
            ));
        }
        Ok(Self { resolve, common_result, keys: BTreeMap::new(), changed: 0, bytes: 0 })
    }

    pub(super) fn add(&mut self, found: Snapshot, own_result: Option<Blob>) -> Result<()> {
        let id = found.0.id.clone();
        self.bytes += found.0.usage().bytes + own_result.as_ref().map_or(0, |it| it.len() as u64);
        let must_be_unbegun = !self.resolve.even_with_progress;
        let resolution = match own_result.or(self.common_result.clone()) {
            None if self.resolve.forget && found.0.progress().is_some() && must_be_unbegun => {
                return Err(Exit::Usage.because(format!(
                    "{id:?} has saved steps or progress, so some of its work may have happened. \
                     See `get`, and pass --even-with-progress if all of it may run again"
                )));
            }
            None if self.resolve.forget && found.0.request().is_some() && must_be_unbegun => {
                return Err(Exit::Usage.because(format!(
                    "{id:?} has a stored request, which its sender may never send again. Use --retry \
                     to have a reconciler do the work, or pass --even-with-progress to drop it"
                )));
            }
            None if self.resolve.forget => WireResolution::Forget,
            None if self.resolve.retry && Status::of(&found) != Status::Abandoned => {
                return Err(Exit::Usage
                    .because(format!("{id:?} is not in doubt, so no reconciler takes it")));
            }
            None if self.resolve.retry => WireResolution::Retry,
            Some(_) if !self.resolve.stores_result() => {
                let message = format!("{id:?} has a result, so its work happened: use --complete");
                return Err(Exit::Usage.because(message));
            }
            None => {
                let message = format!("{id:?} has no result: add one to its line, or use --result");
                return Err(Exit::Usage.because(message));
            }
            Some(result) => {
                result::check_form(self.resolve, &found, &result)?;
                if self.resolve.fail {
                    WireResolution::Fail(result)
                } else {
                    WireResolution::Complete(result)
                }
            }
        };
        if self.keys.get(&id).is_some_and(|(_, earlier)| *earlier != resolution) {
            return Err(Exit::Usage.because(format!("{id:?} is given two different results")));
        }
        self.keys.insert(id, (found, resolution));
        if self.keys.len() > KEYS_MAX || self.bytes > BYTES_MAX {
            let message = format!("one call settles up to {KEYS_MAX} keys and 1 GiB: choose fewer");
            return Err(Exit::Usage.because(message));
        }
        Ok(())
    }

    /// An owner may still be at work on a key in progress, so those must be asked for.
    pub(super) fn add_filtered(&mut self, target: &Target) -> Result<()> {
        let mut filter = self.resolve.filter.clone();
        match filter.status {
            Some(Status::Completed | Status::Failed | Status::Forgotten | Status::Erased) => {
                return Err(Exit::Usage.because("a finished key's result is never replaced"));
            }
            None if !filter.unfinished => filter.status = Some(Status::Abandoned),
            _ => {}
        }
        filter
            .pages(target)
            .try_for_each(|page| page?.into_iter().try_for_each(|found| self.add(found, None)))
    }

    pub(super) fn add_listed(&mut self, target: &Target, file: PathBuf) -> Result<()> {
        let mut lines = JsonLines::open(Some(file))?;
        while let Some((number, line)) = lines.next_line()? {
            let bad =
                |why| Exit::Usage.because(format!("line {number}: {why}. Nothing was changed"));
            let listed: Listed = line::parse(&line).map_err(bad)?;
            let key = line::join("key", listed.key, listed.key_base64).map_err(bad)?;
            let key = key.ok_or_else(|| bad("it has no key".into()))?;
            let text = |json: Box<RawValue>| {
                serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned())
            };
            let own = line::join("result", listed.result.map(text), listed.result_base64);
            let own = own.map_err(bad)?.map(|bytes| self.resolve.reader.encode(&bytes));
            let own = own.transpose().map_err(bad)?;
            // What the operator found out about one attempt does not hold for a later one.
            let is_as_listed = |found @ Snapshot(record, ..): &Snapshot| {
                record.unfinished().is_some()
                    && listed
                        .status
                        .as_ref()
                        .is_none_or(|it| it.eq_ignore_ascii_case(Status::of(found).name()))
                    && listed.has_progress.is_none_or(|it| it == record.progress().is_some())
                    && listed.attempt.is_none_or(|attempt| attempt == record.attempt)
                    && listed
                        .created_at
                        .as_ref()
                        .is_none_or(|it| *it == line::show_time(record.created()))
                    && (listed.downstream_key.clone().zip(found.outline().downstream_key()))
                        .is_none_or(|(listed, now)| listed == now)
            };
            match target.get(&listed.tenant, &key)?.filter(is_as_listed) {
                Some(found) => self.add(found, own)?,
                None => {
                    self.changed += 1;
                    note(&format!(
                        "line {number}: the key is gone, or has changed since it was listed"
                    ));
                }
            }
        }
        Ok(())
    }
}
