//! `stats`, `get` and `list`.

use std::time::{Duration, SystemTime};

use onceward::Record;
use onceward::internal::{Request, Snapshot};
use serde_json::{Value, json};

use crate::args::{Key, List, Location};
use crate::failure::{Exit, Result};
use crate::line::{Status, show_time, text_or_base64};
use crate::target::{Access, Target, wrong_answer};
use crate::terminal::{Fields, Terminal, note};

const TABLE_ROWS: usize = 100;

pub(super) fn stats(location: &Location, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(location, Access::Read)?;
    let (stats, fault) = target.call(Request::Stats)?.into_stats().ok_or_else(wrong_answer)?;
    let seconds = |duration: Duration| json!(duration.as_millis() as f64 / 1e3);
    let mut fields = vec![
        ("health", json!(fault.as_deref().unwrap_or("ok"))),
        ("keys", json!(stats.usage.keys)),
        ("stored_bytes", json!(stats.usage.bytes)),
        ("disk_bytes", json!(Some(stats.disk_bytes).filter(|&bytes| bytes > 0))),
        ("open_claims", json!(stats.usage.open_claims)),
        ("oldest_open_claim_seconds", stats.oldest_open_claim.map_or(Value::Null, seconds)),
        ("sweep_lag_seconds", seconds(stats.sweep_lag)),
    ];
    if matches!(target, Target::Service(_)) || stats.disk_bytes == 0 {
        fields.push(("synced", json!(stats.synced)));
    }
    // These count from the opening, which for anything but a service was a moment ago.
    if matches!(target, Target::Service(_)) {
        let mean_sync = stats.sync_time.as_micros() / u128::from(stats.syncs.max(1));
        fields.extend([
            ("claimed", json!(stats.claimed)),
            ("replayed", json!(stats.replayed)),
            ("in_progress", json!(stats.in_progress)),
            ("recovered", json!(stats.recovered)),
            ("in_doubt", json!(stats.in_doubt)),
            ("mismatched", json!(stats.mismatched)),
            ("claim_errors", json!(stats.claim_errors)),
            ("results_not_stored", json!(stats.results_not_stored)),
            ("unprotected", json!(stats.unprotected)),
            ("duplicate_share", json!((stats.duplicate_share() * 1e3).round() / 1e3)),
            ("mean_sync_microseconds", json!(mean_sync as u64)),
            ("mean_group_writes", json!(stats.writes / stats.groups.max(1))),
            ("checkpoint_lag_bytes", json!(stats.checkpoint_lag_bytes)),
            ("clock_lag_seconds", seconds(stats.clock_lag)),
        ]);
    }
    terminal.show(fields)
}

pub(super) fn find(target: &Target, key: &Key) -> Result<Snapshot> {
    let (tenant, bytes) = (key.tenant.clone(), key.bytes()?);
    let found = target.records(Request::Get { tenant, key: (*bytes).into() })?.0.pop();
    found.ok_or_else(|| {
        let message = format!("tenant {:?} has no key \"{}\"", key.tenant, bytes.escape_ascii());
        Exit::NotFound.because(message)
    })
}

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

fn summary(status: Status, record: &Record, terminal: &Terminal) -> Fields {
    vec![
        ("tenant", json!(record.tenant())),
        bytes_field(["key", "key_base64"], record.key(), terminal),
        ("status", json!(status.name())),
        ("attempt", json!(record.attempt())),
        ("status_since", show_time(record.status_since())),
        ("expires_at", record.expires_at().map_or(Value::Null, show_time)),
    ]
}

pub(super) fn get(key: &Key, show_result: bool, terminal: &Terminal) -> Result<()> {
    let found = find(&Target::reach(&key.location, Access::Read)?, key)?;
    let (status, record) = (Status::of(&found), Record::from(found));
    let mut fields = summary(status, &record, terminal);
    fields.extend([
        ("created_at", show_time(record.created_at())),
        ("fingerprint", json!(record.fingerprint().map(|fingerprint| fingerprint.to_string()))),
        ("downstream_key", json!(record.downstream_key())),
        ("result_bytes", json!(record.result().map(<[u8]>::len))),
        ("progress_bytes", json!(record.progress().map(<[u8]>::len))),
    ]);
    if show_result {
        fields.extend(
            record.result().map(|bytes| bytes_field(["result", "result_base64"], bytes, terminal)),
        );
        fields.extend(
            record
                .progress()
                .map(|bytes| bytes_field(["progress", "progress_base64"], bytes, terminal)),
        );
    }
    terminal.show(fields)
}

pub(super) fn list(list: List, terminal: &Terminal) -> Result<()> {
    let target = Target::reach(&list.location, Access::Read)?;
    let unfinished =
        list.unfinished || matches!(list.status, Some(Status::InProgress | Status::Abandoned));
    let limit = match list.limit {
        Some(0) => usize::MAX,
        None if terminal.json => usize::MAX,
        limit => limit.unwrap_or(TABLE_ROWS),
    };
    let (mut rows, mut listed) = (Vec::new(), 0);
    for page in target.pages(list.tenant, unfinished.then_some(Duration::ZERO)) {
        for found in page? {
            let (now, status, record) =
                (SystemTime::from(found.1), Status::of(&found), Record::from(found));
            let age = now.duration_since(record.status_since()).unwrap_or_default();
            if list.status.is_some_and(|wanted| wanted != status) || Some(age) < list.older_than {
                continue;
            }
            if listed == limit {
                terminal.show_all(rows)?;
                note("There are more. Raise --limit, or pass --limit 0 for all.");
                return Ok(());
            }
            rows.push(summary(status, &record, terminal));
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
