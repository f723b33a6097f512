//! A record or a table row as a line of an export. docs/format.md spells it out.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use onceward::internal::{Snapshot, StoredRow};
use onceward_core::{
    Blob, KeyId, Record, RowValue, State, StoredFingerprint, TenantName, Timestamp, Token,
    Unfinished, Version, random_u64, rules,
};
use onceward_engine::TableRow;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The last line of an export to a pipe that has failed.
pub(crate) const CUT_SHORT: &str = "the export failed here, and is not whole";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Status {
    #[value(alias = "in-progress")]
    InProgress,
    Abandoned,
    Completed,
    Failed,
}

impl Status {
    pub(crate) fn of(Snapshot(record, now): &Snapshot) -> Self {
        match record.state {
            State::Open { .. } if record.is_held(*now) => Self::InProgress,
            State::Open { .. } | State::Abandoned(_) => Self::Abandoned,
            State::Completed(_) => Self::Completed,
            State::Failed(_) => Self::Failed,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Abandoned => "abandoned",
            Self::Completed => "completed",
            Self::Failed => "failed",
        }
    }
}

/// Bytes that are text stand in the plain field, and others in its `_base64` twin.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub(crate) struct Line {
    tenant: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    status: String,
    fingerprint: Option<String>,
    attempt: Option<std::num::NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    progress: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    progress_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    /// If set, the result, the progress and the request are ciphertext.
    #[serde(skip_serializing_if = "Option::is_none")]
    encrypted_with: Option<String>,
    /// What the downstream key of unfinished work is derived from.
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<String>,
    created_at: Option<Value>,
    status_since: Option<Value>,
    expires_at: Value,
}

/// A row of a caller's table. Only such a line has the field `table`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RowLine {
    tenant: String,
    table: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encrypted_with: Option<String>,
}

/// What a line holds.
pub(crate) enum Item {
    Record(Snapshot),
    Row { tenant: String, row: StoredRow },
}

pub(crate) fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    serde_json::from_slice(line)
        .map_err(|error| error.to_string().replace(" at line 1 column", " at column"))
}

pub(crate) fn read(line: &[u8]) -> Result<Item, String> {
    #[derive(Deserialize)]
    #[serde(expecting = "a JSON object")]
    struct Kind {
        table: Option<IgnoredAny>,
    }
    match parse::<Kind>(line)?.table {
        Some(_) => parse::<RowLine>(line)?.into_row(),
        None => parse::<Line>(line)?.into_record().map(Item::Record),
    }
}

impl RowLine {
    pub(crate) fn of(row: &TableRow) -> Self {
        let ((tenant, table, key), stored) = (row.place(), RowValue::decode(&row.value));
        let ((key, key_base64), (value, value_base64)) =
            (split(Some(key)), split(Some(stored.bytes)));
        let (tenant, table) = (tenant.into(), table.into());
        let encrypted_with = stored.encrypted_with.map(|key| key.to_string());
        Self { tenant, table, key, key_base64, value, value_base64, encrypted_with }
    }

    fn into_row(self) -> Result<Item, String> {
        let key = join("key", self.key, self.key_base64)?.ok_or("it has no key")?;
        let bytes = &join("value", self.value, self.value_base64)?.ok_or("it has no value")?;
        let value = RowValue { encrypted_with: key_id(self.encrypted_with)?, bytes }.encode();
        let row = StoredRow { table: self.table, key, value: (*value).into() };
        Ok(Item::Row { tenant: self.tenant, row })
    }
}

fn key_id(hex: Option<String>) -> Result<Option<KeyId>, &'static str> {
    hex.map(|hex| hex.trim().parse().map_err(|_| "encrypted_with must be 16 hex digits"))
        .transpose()
}

pub(crate) fn text_or_base64(bytes: &[u8]) -> Result<String, String> {
    str::from_utf8(bytes).map(str::to_owned).map_err(|_| BASE64_STANDARD.encode(bytes))
}

fn split(bytes: Option<&[u8]>) -> (Option<String>, Option<String>) {
    let text = bytes.map(text_or_base64);
    text.map_or((None, None), |text| {
        text.map_or_else(|base64| (None, Some(base64)), |text| (Some(text), None))
    })
}

pub(crate) fn join(
    name: &str,
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Blob>, String> {
    let bytes = match (text, base64) {
        (Some(_), Some(_)) => return Err(format!("it has both {name} and {name}_base64")),
        (text, None) => text.map(String::into_bytes),
        (None, Some(base64)) => Some(
            BASE64_STANDARD
                .decode(base64)
                .map_err(|error| format!("{name}_base64 is not base64: {error}"))?,
        ),
    };
    Ok(bytes.map(|bytes| Blob::from(&*bytes)))
}

pub(crate) fn show_time(time: impl Into<SystemTime>) -> Value {
    jiff::Timestamp::try_from(time.into()).map_or(Value::Null, |time| time.to_string().into())
}

/// A bare number could be seconds or milliseconds, and a time without an offset could be anywhere.
fn read_time(name: &str, value: &Value) -> Result<Timestamp, String> {
    let time = value.as_str().and_then(|text| text.trim().parse::<jiff::Timestamp>().ok());
    time.map(|time| SystemTime::from(time).into()).ok_or_else(|| {
        format!(
            "{name} is {value}; it must be a time with an offset, such as \"2030-01-31T12:00:00Z\""
        )
    })
}

impl Line {
    /// A claim that is open is written as abandoned: its owner does not move with it.
    pub(crate) fn of(Snapshot(record, now): Snapshot) -> Self {
        let snapshot = Snapshot(rules::lapse(&record, now).unwrap_or(record), now);
        let record = &snapshot.0;
        let (key, key_base64) = split(Some(record.id.key()));
        let (result, result_base64) = split(record.result());
        let (progress, progress_base64) = split(record.progress());
        let (request, request_base64) = split(record.request());
        Self {
            request,
            request_base64,
            label: record.label().map(String::from),
            encrypted_with: record.encrypted_with().map(|key| key.to_string()),
            tenant: record.id.tenant().into(),
            key,
            key_base64,
            status: Status::of(&snapshot).name().into(),
            fingerprint: Some(record.fingerprint.to_string()),
            attempt: record.attempt.try_into().ok(),
            result,
            result_base64,
            progress,
            progress_base64,
            origin: record
                .unfinished()
                .map(|work| format!("{:032x}", u128::from_be_bytes(work.origin.0))),
            created_at: Some(show_time(record.created())),
            status_since: Some(show_time(record.written_at)),
            expires_at: show_time(record.expires_at()),
        }
    }

    fn into_record(self) -> Result<Snapshot, String> {
        let key = join("key", self.key, self.key_base64)?.ok_or("it has no key")?;
        let result = join("result", self.result, self.result_base64)?;
        let progress = join("progress", self.progress, self.progress_base64)?;
        let request = join("request", self.request, self.request_base64)?;
        if result.is_some() && request.is_some() {
            return Err("a finished record has no stored request".into());
        }
        let status = clap::ValueEnum::from_str(self.status.trim(), true).map_err(|_| {
            format!("the status is {:?}; it must be completed, failed or abandoned", self.status)
        })?;
        let state = match (status, result, progress) {
            (Status::Completed, Some(result), None) => State::Completed(result),
            (Status::Failed, Some(result), None) => State::Failed(result),
            (Status::Completed | Status::Failed, ..) => {
                return Err("a finished record needs a result, and has no progress".into());
            }
            (_, Some(_), _) => return Err("an unfinished record has no result".into()),
            (_, None, progress) => {
                State::Abandoned(Unfinished { origin: origin(self.origin)?, progress })
            }
        };
        let fingerprint = self.fingerprint.map_or(Ok(StoredFingerprint::Unknown), |text| {
            StoredFingerprint::parse(text.trim())
                .ok_or("the fingerprint must be \"unknown\", or \"sha256:\" or \"parts:\" and 64 hex digits")
        })?;
        let expires_at = read_time("expires_at", &self.expires_at)?;
        let since = self.status_since.map(|time| read_time("status_since", &time)).transpose()?;
        let written_at = since.unwrap_or(SystemTime::now().into()).min(expires_at);
        let record = Record {
            id: TenantName::new(&self.tenant).map_err(|error| error.to_string())?.id(&key),
            version: Version::first(Token([0; 16])),
            fingerprint,
            attempt: self.attempt.map_or(1, u32::from),
            created_at: self.created_at.map(|time| read_time("created_at", &time)).transpose()?,
            written_at,
            keep: expires_at.since(written_at),
            state,
            extras: None,
        };
        let encrypted_with = key_id(self.encrypted_with)?;
        let record = record.with_extras(|extras| {
            (extras.request, extras.encrypted_with) = (request, encrypted_with);
            extras.set_label(self.label.unwrap_or_default());
        });
        Ok(Snapshot(record, written_at))
    }
}

fn origin(hex: Option<String>) -> Result<Token, String> {
    let number = match hex {
        Some(hex) => {
            u128::from_str_radix(&hex, 16).map_err(|_| "the origin must be 32 hex digits")?
        }
        None => random_u64().map_err(|error| error.to_string())?.into(),
    };
    Ok(Token(number.to_be_bytes()))
}
