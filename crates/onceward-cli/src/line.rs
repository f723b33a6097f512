//! A record or a table row as a line of an export. docs/format.md spells it out.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use onceward::internal::{Snapshot, StoredRow};
use onceward_core::{
    Blob, Downstream, DownstreamScope, Extras, KeyId, Reconciled, Record, ResultForm, RowValue,
    Span, State, StoredFingerprint, TenantName, Timestamp, Token, TokenMint, Unfinished, Version,
    random_u64, rules,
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
    #[value(aliases = ["in_doubt", "in-doubt"])]
    Abandoned,
    Completed,
    Failed,
    #[value(alias = "turned-away")]
    TurnedAway,
    Forgotten,
    Erased,
}

/// What reads a key's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Form {
    /// The HTTP layer
    Http,
    /// The gRPC layer
    Grpc,
    /// `Tenant::run`
    Typed,
    /// The caller of `Tenant::claim`
    Raw,
}

impl Form {
    /// A key of format 1 does not say.
    pub(crate) fn of(Snapshot(record, ..): &Snapshot) -> Option<Self> {
        let forms = [Self::Http, Self::Grpc, Self::Typed, Self::Raw];
        forms.into_iter().find(|form| Some(form.stored()) == record.result_form())
    }

    fn stored(self) -> ResultForm {
        match self {
            Self::Http => ResultForm::Http,
            Self::Grpc => ResultForm::Grpc,
            Self::Typed => ResultForm::Typed,
            Self::Raw => ResultForm::Raw,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(remote = "Downstream", rename_all = "snake_case")]
enum DownstreamName {
    Random,
    Derived,
    AfterForget,
    DerivedFromId,
}

#[derive(Serialize, Deserialize)]
struct DownstreamMember(#[serde(with = "DownstreamName")] Downstream);

impl Status {
    pub(crate) fn of(Snapshot(record, now, _): &Snapshot) -> Self {
        match record.state {
            State::Open { .. } if record.is_held(*now) => Self::InProgress,
            State::Open { .. } | State::Abandoned(_) => Self::Abandoned,
            State::Completed(_) => Self::Completed,
            State::Failed(_) => Self::Failed,
            State::TurnedAway(_) => Self::TurnedAway,
            State::Forgotten => Self::Forgotten,
            State::Erased => Self::Erased,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Abandoned => "abandoned",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::TurnedAway => "turned_away",
            Self::Forgotten => "forgotten",
            Self::Erased => "erased",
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
    /// Whether the fingerprint may have been made by the rules of format 1. Earlier exports did
    /// not say, so without it that is assumed.
    fingerprint_of_format_1: Option<bool>,
    attempt: Option<std::num::NonZeroU32>,
    /// Without it, every attempt after the first counts as a reconciler's, as it did in format 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    reconciler_attempts: Option<u32>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    given_up: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    form: Option<Form>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_type: Option<String>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    encrypted_details_base64: Option<String>,
    /// These three say what the downstream keys of unfinished work are made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    downstream: Option<DownstreamMember>,
    #[serde(skip_serializing_if = "Option::is_none")]
    downstream_scope: Option<String>,
    /// How long the result of unfinished work is to be kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    ttl_microseconds: Option<std::num::NonZeroU64>,
    created_at: Option<Value>,
    status_since: Option<Value>,
    /// `null` for a key in doubt that is kept until it is settled.
    expires_at: Option<Value>,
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
    pub(crate) fn of(Snapshot(record, now, _): Snapshot) -> Self {
        let snapshot = Snapshot(rules::lapse(&record, now).unwrap_or(record), now, None);
        let (record, extras) = (&snapshot.0, snapshot.0.extras.as_deref());
        let (work, hex) = (record.unfinished(), |it| format!("{:032x}", u128::from_be_bytes(it)));
        let details = extras.and_then(|extras| extras.encrypted_details.as_deref());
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
            reconciler_attempts: work.map(|_| record.reconciled().attempts),
            given_up: record.reconciled().is_given_up,
            result,
            result_base64,
            progress,
            progress_base64,
            fingerprint_of_format_1: Some(record.version.token.may_be_format_1()),
            form: Form::of(&snapshot),
            request_type: record.request_type().map(String::from),
            encrypted_details_base64: details.map(|details| BASE64_STANDARD.encode(details)),
            origin: work.map(|work| hex(work.origin.0)),
            downstream: work.map(|work| DownstreamMember(work.downstream)),
            downstream_scope: extras.and_then(|it| it.downstream_scope).map(|scope| hex(scope.0)),
            ttl_microseconds: work.and_then(|work| work.ttl?.as_micros().try_into().ok()),
            created_at: Some(show_time(record.created())),
            status_since: Some(show_time(record.written_at)),
            expires_at: (!record.is_kept_until_settled()).then(|| show_time(record.expires_at())),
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
        let fingerprint = self.fingerprint.map_or(Ok(StoredFingerprint::Unknown), |text| {
            StoredFingerprint::parse(text.trim())
                .ok_or("the fingerprint must be \"unknown\", or \"sha256:\" or \"parts:\" and 64 hex digits")
        })?;
        let downstream = self.downstream.map_or(Downstream::Random, |member| member.0);
        if matches!(downstream, Downstream::Derived | Downstream::DerivedFromId)
            && fingerprint == StoredFingerprint::Unknown
        {
            return Err("derived downstream keys need a fingerprint".into());
        }
        let ttl = self.ttl_microseconds.map(|it| Span::from_micros(it.get()).min(Span::MAX));
        let state = match (status, result, progress) {
            (Status::Completed, Some(result), None) => State::Completed(result),
            (Status::Failed, Some(result), None) => State::Failed(result),
            (Status::Completed | Status::Failed, ..) => {
                return Err("a finished record needs a result, and has no progress".into());
            }
            (_, Some(_), _) => return Err("an unfinished record has no result".into()),
            (Status::Forgotten, None, _) => State::Forgotten,
            (Status::Erased, None, None) if request.is_none() => State::Erased,
            (Status::Erased, ..) => {
                return Err("an erased record has no progress or request".into());
            }
            (_, None, progress) => {
                let work = Unfinished {
                    downstream,
                    ttl,
                    ..Unfinished::foreign(origin(self.origin)?, progress)
                };
                if status == Status::TurnedAway {
                    State::TurnedAway(work)
                } else {
                    State::Abandoned(work)
                }
            }
        };
        let since = self.status_since.map(|time| read_time("status_since", &time)).transpose()?;
        let since = since.unwrap_or(SystemTime::now().into());
        let expires_at = match (self.expires_at, &state) {
            (None, State::Abandoned(_)) => since + Span::MAX,
            (time, _) => read_time("expires_at", &time.unwrap_or_default())?,
        };
        let written_at = since.min(expires_at);
        // The store replaces the token, and keeps only what its bits say.
        let token = TokenMint::new(1).mint().with_result_form(self.form.map(Form::stored));
        let may_be_format_1 = self.fingerprint_of_format_1.unwrap_or(true);
        let record = Record {
            id: TenantName::new(&self.tenant).map_err(|error| error.to_string())?.id(&key),
            version: Version::first(if may_be_format_1 { token.as_format_1() } else { token }),
            fingerprint,
            attempt: self.attempt.map_or(1, u32::from),
            created_at: self.created_at.map(|time| read_time("created_at", &time)).transpose()?,
            written_at,
            keep: expires_at.since(written_at),
            state,
            extras: None,
        };
        let scope = self.downstream_scope.map(|hex| sixteen_bytes("downstream_scope", &hex));
        let mut extras = Extras {
            request,
            encrypted_with: key_id(self.encrypted_with)?,
            request_type: self.request_type.map(Extras::cut),
            downstream_scope: scope.transpose()?.map(DownstreamScope),
            encrypted_details: join("encrypted_details", None, self.encrypted_details_base64)?,
            ..Extras::default()
        };
        if record.unfinished().is_some() {
            let attempts = self.reconciler_attempts.unwrap_or(record.attempt - 1);
            extras.reconciled = Reconciled { attempts, is_given_up: self.given_up };
        }
        extras.set_label(self.label.unwrap_or_default());
        let has_details = extras.encrypted_details.is_some();
        let are_details_in_order = (fingerprint == StoredFingerprint::Encrypted) == has_details
            && extras.encrypted_details.as_ref().is_none_or(|details| {
                details.len() <= Extras::DETAILS_BYTES_MAX
                    && extras.encrypted_with.is_some()
                    && (&extras.label, &extras.request_type) == (&None, &None)
            });
        if !are_details_in_order {
            return Err(
                "its fingerprint, label and encrypted details are not as an export writes them"
                    .into(),
            );
        }
        Ok(Snapshot(record.with_extras(|it| *it = extras), written_at, None))
    }
}

fn sixteen_bytes(name: &str, hex: &str) -> Result<[u8; 16], String> {
    let number = u128::from_str_radix(hex.trim(), 16);
    number.map(u128::to_be_bytes).map_err(|_| format!("the {name} must be 32 hex digits"))
}

fn origin(hex: Option<String>) -> Result<Token, String> {
    match hex {
        Some(hex) => sixteen_bytes("origin", &hex).map(Token),
        None => Ok(Token(u128::from(random_u64().map_err(|it| it.to_string())?).to_be_bytes())),
    }
}
