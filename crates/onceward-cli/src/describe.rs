//! A record as the fields that `get`, `list` and `resolve` show.

use onceward::internal::Snapshot;
use onceward::{Record, StepRecord, StepStatus};
use onceward_http::internal::{StoredResponse, read_kept_request, read_response};
use serde_json::{Value, json};

use crate::line::{Form, Status, show_time, text_or_base64};
use crate::terminal::{Fields, Terminal};

/// Scripts get bytes back exactly, and people get something they can read.
fn bytes_field(
    names: [&'static str; 2],
    bytes: &[u8],
    terminal: &Terminal,
) -> (&'static str, Value) {
    match text_or_base64(bytes) {
        Ok(text) => (names[0], text.into()),
        Err(base64) if terminal.json => (names[1], base64.into()),
        Err(_) => (names[0], bytes.escape_ascii().to_string().into()),
    }
}

/// What fits on a line of a table. JSON has room for the [`details`] too.
pub(crate) fn summary(found: &Snapshot, terminal: &Terminal) -> Fields {
    let record = found.outline();
    let mut fields = vec![
        ("tenant", json!(record.tenant())),
        bytes_field(["key", "key_base64"], record.key(), terminal),
        ("status", json!(Status::of(found).name())),
        ("attempt", json!(record.attempt())),
        ("status_since", show_time(record.status_since())),
        ("expires_at", record.expires_at().map_or(Value::Null, show_time)),
        ("label", json!(record.label())),
    ];
    if terminal.json {
        fields.extend(details(found));
    }
    fields
}

pub(crate) fn details(found: &Snapshot) -> Fields {
    let (record, outline) = (&found.0, found.outline());
    // A gateway got the steps' own keys, and would say that it has never seen this one.
    let (key, has_steps) = (outline.downstream_key(), !outline.steps().is_empty());
    let mut fields = vec![
        ("form", json!(Form::of(found))),
        ("created_at", show_time(record.created())),
        ("fingerprint", json!(outline.fingerprint().map(|it| it.to_string()))),
        ("downstream_key", json!(key.as_ref().filter(|_| !has_steps))),
        ("given_up", json!(outline.is_given_up())),
        ("has_progress", json!(record.progress().is_some())),
        ("has_request", json!(record.request().is_some())),
        ("encrypted_with", json!(record.encrypted_with().map(|key| key.to_string()))),
    ];
    fields.extend(key.filter(|_| has_steps).map(|key| ("key_for_calls_outside_steps", json!(key))));
    if record.unfinished().is_some() && !outline.is_readable() && outline.downstream_key().is_none()
    {
        let hint = "its downstream keys and steps are encrypted: pass --key-file, or ask the running service";
        fields.push(("hidden", json!(hint)));
    }
    fields
}

/// The result, or else the request and the recovery point.
pub(crate) fn contents(record: &Record, form: Option<Form>, terminal: &Terminal) -> Fields {
    let mut fields = record.result().map(|it| result(it, form, terminal)).unwrap_or_default();
    let kept = record.request().and_then(read_kept_request);
    if let Some(request) = &kept {
        fields.push(("http_request", format!("{} {}", request.method(), request.uri()).into()));
        // Their values may be credentials.
        let names = Vec::from_iter(request.headers().keys().map(http::HeaderName::as_str));
        fields.push(("http_request_headers", names.join(", ").into()));
    }
    for (names, bytes) in [
        (["request", "request_base64"], kept.as_ref().map(|it| &**it.body()).or(record.request())),
        (["progress", "progress_base64"], record.progress()),
    ] {
        fields.extend(bytes.map(|bytes| bytes_field(names, bytes, terminal)));
    }
    fields
}

/// A gateway knows a step by the step's own downstream key, and not by the record's.
pub(crate) fn steps(record: &Record, with_values: bool, terminal: &Terminal) -> Fields {
    let for_people = |StepRecord { name, downstream_key, status, json, .. }| {
        let end = match (status, json) {
            (_, Some(json)) if with_values => format!("returned {json}"),
            (StepStatus::Done, _) => "is done".into(),
            (StepStatus::Refused, _) => "was refused".into(),
            (StepStatus::NothingHappened, _) => "did nothing".into(),
            _ => "was cut off".into(),
        };
        ("step", format!("{name} (downstream key {downstream_key}) {end}").into())
    };
    let for_scripts = |StepRecord { name, downstream_key, status, json, .. }| {
        let mut step = json!({"name": name, "downstream_key": downstream_key, "done": status == StepStatus::Done});
        if status == StepStatus::Refused {
            step["refused"] = true.into();
        }
        if let Some(json) = json.filter(|_| with_values) {
            step["value"] = serde_json::from_str(&json).unwrap_or_default();
        }
        step
    };
    match record.steps() {
        steps if steps.is_empty() || !terminal.json => steps.into_iter().map(for_people).collect(),
        steps => vec![("steps", steps.into_iter().map(for_scripts).collect())],
    }
}

fn result(bytes: &[u8], form: Option<Form>, terminal: &Terminal) -> Fields {
    let stored = bytes_field(["result", "result_base64"], bytes, terminal);
    let Some(StoredResponse { status, fields: headers, body }) =
        read_response(bytes).filter(|_| form != Some(Form::Raw))
    else {
        let is_wanted = terminal.json && form != Some(Form::Raw);
        let value = serde_json::from_slice(bytes).ok().filter(|_| is_wanted);
        return [Some(stored), value.map(|value| ("value", value))].into_iter().flatten().collect();
    };
    let headers = headers.into_iter().map(|(name, value)| (name, String::from_utf8_lossy(value)));
    let mut fields = vec![("http_status", json!(status))];
    if terminal.json {
        fields.extend([stored, ("http_headers", json!(headers.collect::<Vec<_>>()))]);
    } else {
        fields.extend(headers.map(|(name, it)| ("http_header", format!("{name}: {it}").into())));
    }
    fields.push(match body {
        Some(body) => bytes_field(["http_body", "http_body_base64"], body, terminal),
        None => ("http_body_too_large_to_keep", true.into()),
    });
    fields
}
