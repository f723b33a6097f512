//! `stats`.

use std::collections::HashMap;
use std::time::Duration;

use onceward::internal::{NeededKey, ProcessInfo, Request, Response, TenantUsage, live_processes};
use onceward_core::{ProcessId, Timestamp};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::filter::{Filter, status_age};
use crate::line::show_time;
use crate::location::Location;
use crate::target::{Access, Target, wrong_answer};
use crate::terminal::{Fields, Terminal, note};

#[derive(Clone, Copy, Default)]
struct InDoubt {
    keys: u64,
    given_up: u64,
    oldest: Option<Duration>,
}

impl InDoubt {
    fn join(self, other: Self) -> Self {
        Self {
            keys: self.keys + other.keys,
            given_up: self.given_up + other.given_up,
            oldest: self.oldest.max(other.oldest),
        }
    }

    fn fields(self) -> Fields {
        vec![
            ("keys_in_doubt", json!(self.keys)),
            ("keys_given_up", json!(self.given_up)),
            ("oldest_in_doubt_seconds", self.oldest.map_or(Value::Null, seconds)),
        ]
    }
}

fn seconds(duration: Duration) -> Value {
    json!(duration.as_millis() as f64 / 1e3)
}

/// Only the records tell their age. A store that counts none in doubt is not listed.
fn in_doubt_by_tenant(target: &Target, counted: u64) -> Result<HashMap<String, InDoubt>> {
    let (mut tenants, abandoned) = (HashMap::<_, InDoubt>::new(), Filter::abandoned());
    for page in abandoned.pages(target).take(if counted > 0 { usize::MAX } else { 0 }) {
        for found in page? {
            let tenant = tenants.entry(found.0.id.tenant().into()).or_default();
            *tenant = tenant.join(InDoubt {
                keys: 1,
                given_up: found.0.reconciled().is_given_up.into(),
                oldest: Some(status_age(&found)),
            });
        }
    }
    Ok(tenants)
}

pub(super) fn stats(
    location: &Location,
    by_tenant: bool,
    is_thorough: bool,
    terminal: &Terminal,
) -> Result<()> {
    let target = Target::reach(location, Access::Read)?;
    let (stats, fault) = target.call(Request::Stats)?.into_stats().ok_or_else(wrong_answer)?;
    let in_doubt = in_doubt_by_tenant(&target, stats.keys_in_doubt);
    if by_tenant {
        return terminal.show_all(tenants(&target, &in_doubt?)?);
    }
    let in_doubt = match in_doubt {
        Ok(tenants) => tenants.into_values().fold(InDoubt::default(), InDoubt::join),
        // A store that has stopped lists nothing, and its health must be shown all the more.
        Err(_) if fault.is_some() => InDoubt { keys: stats.keys_in_doubt, ..InDoubt::default() },
        Err(failure) => return Err(failure),
    };
    let mut fields = vec![
        ("health", json!(fault.as_deref().unwrap_or("ok"))),
        ("keys", json!(stats.usage.keys)),
    ];
    fields.extend(in_doubt.fields());
    fields.extend([
        ("stored_bytes", json!(stats.usage.bytes)),
        ("disk_bytes", json!(Some(stats.disk_bytes).filter(|&bytes| bytes > 0))),
        ("open_claims", json!(stats.usage.open_claims)),
        ("oldest_open_claim_seconds", stats.oldest_open_claim.map_or(Value::Null, seconds)),
        ("sweep_lag_seconds", seconds(stats.sweep_lag)),
        ("pending_erasures", json!(stats.pending_erasures)),
    ]);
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
            ("turned_away", json!(stats.turned_away)),
            ("doubts_expired", json!(stats.doubts_expired)),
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
    if let Target::Service(client) = &target
        && let Some(host) = client.host()
    {
        fields.push(("host_changes", json!(stats.host_changes)));
        fields.extend(processes(live_processes(&location.store)?, host, terminal));
    }
    match target.call(Request::NeededKeys { is_thorough }) {
        Ok(Response::NeededKeys { keys, is_whole }) => {
            fields.extend(needed_keys(keys, is_whole, terminal))
        }
        Ok(_) => return Err(wrong_answer()),
        Err(failure) if is_thorough => return Err(failure),
        Err(failure) => {
            note(&format!("cannot tell which encryption keys are needed: {}", failure.message()))
        }
    }
    terminal.show(fields)
}

fn needed_keys(keys: Vec<NeededKey>, is_whole: bool, terminal: &Terminal) -> Fields {
    let described = keys.into_iter().map(|NeededKey { id, records, rows, until, is_in_keyring }| {
        let until = (until != Timestamp::NEVER).then(|| show_time(until));
        if terminal.json {
            let id = id.to_string();
            return json!({"id": id, "records": records, "rows": rows, "until": until, "in_keyring": is_in_keyring});
        }
        let until = until.as_ref().and_then(Value::as_str).unwrap_or("they are settled or written again");
        let missing = if is_in_keyring { "" } else { "; NOT IN THE KEYRING" };
        format!("{id}: {records} records and {rows} rows, until {until}{missing}").into()
    });
    let mut fields: Fields = match described.collect::<Vec<_>>() {
        keys if terminal.json && !keys.is_empty() => vec![("encryption_keys_needed", keys.into())],
        keys => keys.into_iter().map(|key| ("encryption_key_needed", key)).collect(),
    };
    if !is_whole {
        fields.push((
            "more_keys_may_be_needed",
            json!("only a part was read: pass --encryption-keys"),
        ));
    }
    fields
}

/// The host comes first. The counts of claims are its own.
fn processes(mut live: Vec<ProcessInfo>, host: ProcessId, terminal: &Terminal) -> Fields {
    live.sort_by_key(|process| (process.id != host, process.pid));
    let described = live.into_iter().map(|ProcessInfo { id, pid, program }| {
        let role = if id == host { "host" } else { "guest" };
        match terminal.json {
            true => json!({"id": id.to_string(), "role": role, "pid": pid, "program": program}),
            false => format!("{role} {id}: {program}, pid {}", json!(pid)).into(),
        }
    });
    match terminal.json {
        true => vec![("processes", described.collect())],
        false => described.map(|process| ("process", process)).collect(),
    }
}

/// Those with the most keys in doubt come first, and then the largest.
fn tenants(target: &Target, in_doubt: &HashMap<String, InDoubt>) -> Result<Vec<Fields>> {
    let Response::Tenants(mut tenants) = target.call(Request::Tenants)? else {
        return Err(wrong_answer());
    };
    let in_doubt = |name: &String| in_doubt.get(name).copied().unwrap_or_default();
    let weight = |tenant: &TenantUsage| (in_doubt(&tenant.name).keys, tenant.usage.bytes);
    tenants.sort_by(|a, b| weight(b).cmp(&weight(a)).then(a.name.cmp(&b.name)));
    let describe = |TenantUsage { name, usage, quota }| {
        let mut fields = vec![
            ("tenant", json!(name)),
            ("keys", json!(usage.keys)),
            ("stored_bytes", json!(usage.bytes)),
            ("open_claims", json!(usage.open_claims)),
        ];
        fields.extend(in_doubt(&name).fields());
        // Quotas are a service's settings, and are not stored.
        if matches!(target, Target::Service(_)) {
            fields.extend([
                ("quota_keys", json!(quota.keys)),
                ("quota_bytes", json!(quota.bytes)),
                ("quota_open_claims", json!(quota.open_claims)),
            ]);
        }
        fields
    };
    Ok(tenants.into_iter().map(describe).collect())
}
