//! Finds the tenant and the key under which a layer claims a request.

use http::request::Parts;
use onceward::{Attempt, Tenant};
use onceward_core::callback::contain;

use crate::exchange::completion::Completion;
use crate::exchange::settings::Settings;
use crate::request::key;
use crate::response::problem::{Problem, ProblemKind};

/// Returns `None` if the request needs no claim of this layer.
pub(super) fn key_from_headers(
    settings: &Settings,
    parts: &Parts,
) -> Result<Option<String>, Problem> {
    let under =
        |name| key::from_headers(&parts.headers, name, settings.key_length_max).map_err(invalid);
    let mut found = under(&settings.header)?;
    if let Some(alias) = &settings.header_alias {
        found = match (found, under(alias)?) {
            // A webhook's signature covers only one of the two headers, so the other could be forged.
            (Some(key), Some(other)) if key != other => {
                return Err(invalid(format!(
                    "The {} and {alias} headers differ.",
                    settings.header
                )));
            }
            (key, other) => key.or(other),
        };
    }
    key_to_claim(settings, parts, found)
}

/// Returns `None` if the request needs no claim of this layer.
pub(super) fn key_from_hook(
    settings: &Settings,
    parts: &Parts,
    body: &[u8],
) -> Result<Option<String>, Problem> {
    let found = settings.key_from.as_ref().map_or(Ok(None), |hook| hook(parts, body));
    let found = found.map_err(|error| Problem::hook_failed(&format!("key_from: {error}")))?;
    let checked = found.map(|key| key::from_hook(key, settings.key_length_max)).transpose();
    key_to_claim(settings, parts, checked.map_err(invalid)?)
}

fn invalid(detail: String) -> Problem {
    Problem::new(ProblemKind::InvalidKey, detail)
}

/// The key as it is stored, or `None` if the request needs no claim of this layer.
fn key_to_claim(
    settings: &Settings,
    parts: &Parts,
    found: Option<String>,
) -> Result<Option<String>, Problem> {
    let key = match (found, &settings.key_prefix) {
        (None, _)
            if !settings.methods.contains(&parts.method) || (settings.key_optional)(parts) =>
        {
            return Ok(None);
        }
        (None, _) => {
            let detail = match settings.key_from {
                None => format!("This request needs the {} header.", settings.header),
                Some(_) => "This request carries no idempotency key or event id.".into(),
            };
            return Err(Problem::new(ProblemKind::MissingKey, detail));
        }
        (Some(key), Some(prefix)) => format!("{prefix}:{key}"),
        (Some(key), None) => key,
    };
    Ok((!is_claimed_outside(settings, parts, &key)?).then_some(key))
}

/// Whether an outer layer holds this very key, and acts as this one would. It fails if the two cannot
/// share the route.
fn is_claimed_outside(settings: &Settings, parts: &Parts, key: &str) -> Result<bool, Problem> {
    let Some(Completion { settings: outer, .. }) = parts.extensions.get() else { return Ok(false) };
    let Some(attempt) = parts.extensions.get::<Attempt>() else {
        return Ok(false);
    };
    if attempt.key() != key.as_bytes() || attempt.tenant() != tenant_of(settings, parts)?.name() {
        // The handler's steps are the inner key's, so a reconciler of the outer one would repeat them.
        return match settings.kept_headers.is_some() || outer.kept_headers.is_some() {
            true => Err(Problem::misconfigured(
                "two IdempotencyLayers take different keys on this route, and one of them keeps \
                 requests; a reconciler can finish only one key, so keep one layer off the route",
            )),
            false => Ok(false),
        };
    }
    check_agreement(settings, outer).and(Ok(true))
}

pub(super) fn check_agreement(settings: &Settings, outer: &Settings) -> Result<(), Problem> {
    settings.agrees_with(outer).then_some(()).ok_or_else(|| {
        Problem::misconfigured(
            "two IdempotencyLayers with different stores, settings or hooks cover this route and \
             take the same key; keep the outer one off the route",
        )
    })
}

pub(super) fn tenant_of(settings: &Settings, parts: &Parts) -> Result<Tenant, Problem> {
    let no_tenant =
        || Problem::new(ProblemKind::NoTenant, "The request does not identify an account.");
    settings.store.tenant((settings.tenant)(parts).ok_or_else(no_tenant)?).map_err(|error| {
        contain(|| tracing::warn!(target: "onceward", %error, "a request's tenant is not valid"));
        no_tenant()
    })
}
