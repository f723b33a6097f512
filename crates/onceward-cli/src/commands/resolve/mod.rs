//! `resolve`, for one key or for many.

mod plan;
mod result;

use onceward::ErrorKind;
use onceward::internal::{self, Request};
use onceward_core::Span;
use plan::Plan;
use serde_json::json;

use crate::args::{Resolve, key_bytes};
use crate::describe;
use crate::failure::{Exit, Result};
use crate::line::Status;
use crate::target::{Access, Target, settings};
use crate::terminal::{Progress, Terminal, note};

pub(super) fn resolve(resolve: Resolve, terminal: &Terminal) -> Result<()> {
    let mut plan = Plan::new(&resolve)?;
    let builder = settings(&resolve.location)?;
    let ttl = resolve.ttl.map(|ttl| Span::checked("TTL", ttl)).transpose()?.unwrap_or_default();
    let access = if resolve.dry_run { Access::Read } else { Access::Write };
    let target = Target::reach_with(&resolve.location, access, builder.clone())?;
    match (resolve.tenant.as_ref().zip(resolve.key.as_ref()), &resolve.from) {
        (Some((tenant, key)), _) => {
            let found = target.find(tenant, &key_bytes(key, resolve.base64)?)?;
            if found.0.is_finished() {
                let (id, status) = (&found.0.id, Status::of(&found).name());
                let message = format!("{id:?} is {status}, and a result is never replaced");
                return Err(Exit::Failed.because(message));
            }
            if Status::of(&found) == Status::InProgress && !resolve.filter.unfinished {
                return Err(Exit::Usage.because(format!(
                    "{:?} is in progress, and its owner may still do the work. Pass --unfinished to \
                     resolve it all the same",
                    found.0.id
                )));
            }
            plan.add(found, None)?;
        }
        (None, Some(file)) => plan.add_listed(&target, file.clone())?,
        (None, None) => plan.add_filtered(&target)?,
    }
    if plan.keys.is_empty() && plan.changed == 0 {
        return Err(Exit::NotFound.because("no unfinished key matches"));
    }
    // A service has its own keys.
    if matches!(target, Target::Opened(_)) && resolve.stores_result() {
        for (found, _) in plan.keys.values() {
            internal::decrypt(&builder, found.clone())?;
        }
    }

    let has_progress = plan.keys.values().any(|(found, _)| found.0.progress().is_some());
    let (outcome, effect) = match (resolve.forget, resolve.fail) {
        _ if resolve.retry => ("due", "A reconciler will run the work"),
        (true, _) if has_progress => {
            ("forgotten", "A retry will run all the work, saved steps too")
        }
        (true, _) => ("forgotten", "A retry will run the work"),
        (_, true) => ("failed", "Retries will replay the refusal"),
        _ => ("completed", "Retries will replay the success"),
    };
    if resolve.dry_run {
        let rows = plan.keys.values().map(|(found, _)| describe::summary(found, terminal));
        terminal.show_all(rows.collect())?;
        note(&format!("{} Nothing was changed. Without --dry-run: {outcome}.", state(&plan)));
        return Ok(());
    }
    if !plan.keys.is_empty() {
        terminal.confirm(&format!("{} {effect}. Mark as {outcome}?", state(&plan)))?;
    }
    let (mut resolved, mut changed, progress) = (0, plan.changed, Progress::new("resolving"));
    let total = plan.keys.len() as u64;
    for (found, settlement) in plan.keys.into_values() {
        match target.call(Request::Resolve(found.into(), settlement, ttl)) {
            Ok(_) => resolved += 1,
            Err(failure) if resolve.key.is_some() => return Err(failure),
            Err(failure) if failure.kind() == Some(ErrorKind::Conflict) => {
                changed += 1;
                progress.0.suspend(|| note(failure.message()));
            }
            Err(failure) => {
                progress.0.suspend(|| note(&format!("{resolved} keys were resolved before this:")));
                return Err(failure);
            }
        }
        progress.set(resolved, total);
    }
    drop(progress);
    let mut fields = vec![("resolved", json!(outcome))];
    if resolve.key.is_none() {
        fields.extend([("resolved_keys", json!(resolved)), ("changed_keys", json!(changed))]);
    }
    terminal.show(fields)?;
    match changed {
        0 => Ok(()),
        _ => Err(Exit::Partial.because(format!("{changed} keys had changed, and were left alone"))),
    }
}

/// Says what the operator is about to settle.
fn state(plan: &Plan<'_>) -> String {
    let is_held = |status: &Status| *status == Status::InProgress;
    let held = plan.keys.values().map(|(found, _)| Status::of(found)).filter(is_held).count();
    match (plan.keys.keys().next().filter(|_| plan.keys.len() == 1), held) {
        (Some(id), 0) => format!("The {id:?} is in doubt."),
        (Some(id), _) => format!("The {id:?} is in progress, and its owner may still do the work."),
        (None, 0) => format!("{} keys are in doubt.", plan.keys.len()),
        (None, _) => format!(
            "Of {} keys, {held} are in progress, and their owners may still do the work.",
            plan.keys.len()
        ),
    }
}
