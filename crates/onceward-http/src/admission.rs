//! The first half of a request's way, for every adapter: find its key, and claim it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http::request::Parts;
use onceward::internal::{self, Answer};
use onceward::{Attempt, ClaimOp, Error, ErrorKind, Fingerprint, Outcome, Tenant};
use onceward_core::callback::{contain, panic_message};

use crate::body::{Body, Tail};
use crate::fields::Fields;
use crate::fingerprint::{self, Format1};
use crate::run::{Protection, Run};
use crate::settings::{GrpcMethods, Protocol, Settings};
use crate::stored::NoReplay;
use crate::{Completion, IdempotencyLayer, Problem, ProblemKind, canonical, key, refusal, stored};

/// A request that concerns the layer, with what its head says about its key.
pub struct Screened {
    settings: Arc<Settings>,
    /// `None` if a hook is to find it once the body is read.
    key: Option<Result<String, Problem>>,
}

/// What becomes of a request.
pub enum Admission {
    /// A replay or a refusal. The handler does not run.
    Answer(Response<Body>),
    /// The handler runs, on this body.
    Run(Run, Bytes),
}

enum Admitted {
    Replay(Response<Body>),
    Run(Protection, Bytes),
}

/// Returns `None` if the request passes through untouched.
pub fn screen(layer: &IdempotencyLayer, parts: &Parts) -> Option<Screened> {
    let settings = &layer.0;
    if let Protocol::Grpc(methods) = &settings.protocol
        && !methods.protected.iter().any(|method| method == parts.uri.path())
    {
        let refusal = refuse_unlisted_call(settings, methods, parts)?;
        return Some(Screened { settings: settings.clone(), key: Some(Err(refusal)) });
    }
    let mut covered = settings.methods.iter().chain(&settings.methods_with_optional_key);
    if !covered.any(|method| method == parts.method) {
        return None;
    }
    let from_header = || key_to_claim(settings, parts, key_in_headers(settings, parts)?);
    let key = match settings.key_from {
        Some(_) => None,
        None => Some(
            catch_unwind(AssertUnwindSafe(from_header))
                .unwrap_or_else(hook_panicked)
                .transpose()?,
        ),
    };
    Some(Screened { settings: settings.clone(), key })
}

/// A client that sends a key counts on it, and a typo in the list must not leave it unprotected.
fn refuse_unlisted_call(
    settings: &Settings,
    methods: &GrpcMethods,
    parts: &Parts,
) -> Option<Problem> {
    let (path, is_claimed_outside) =
        (parts.uri.path(), parts.extensions.get::<Attempt>().is_some());
    let has_key = parts.headers.contains_key(&settings.header);
    (has_key && !is_claimed_outside && !methods.lets_pass(path)).then(|| {
        Problem::misconfigured(&format!(
            "a call of {path:?} has a key, but `grpc` does not list that method; list it, or let \
             it pass with `GrpcLayer::pass`"
        ))
    })
}

fn key_in_headers(settings: &Settings, parts: &Parts) -> Result<Option<String>, Problem> {
    let under = |name| key::from_headers(&parts.headers, name, settings.key_length_max);
    let key = under(&settings.header)?;
    let Some(alias) = &settings.header_alias else { return Ok(key) };
    match (key, under(alias)?) {
        // A signature covers only one of them.
        (Some(key), Some(other)) if key != other => {
            let detail = format!("The {} and {alias} headers differ.", settings.header);
            Err(Problem::new(ProblemKind::InvalidKey, detail))
        }
        (key, other) => Ok(key.or(other)),
    }
}

fn hook_panicked<T>(panic: Box<dyn std::any::Any + Send>) -> Result<T, Problem> {
    Err(Problem::hook_failed(panic_message(&*panic)))
}

impl Screened {
    /// Reads the body and claims the key. For a claim, it adds the handler's extensions to `parts`.
    pub async fn admit(self, parts: &mut Parts, body: Body) -> Admission {
        let Self { settings, key } = self;
        let admitted = AssertUnwindSafe(admit(&settings, key, parts, body)).catch_unwind().await;
        match admitted.unwrap_or_else(hook_panicked) {
            Ok(Admitted::Run(protection, body)) => {
                Admission::Run(Run::new(settings, protection, parts, &body), body)
            }
            Ok(Admitted::Replay(response)) => Admission::Answer(response),
            Err(problem) => Admission::Answer(refusal::refuse(&settings, &problem)),
        }
    }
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

/// Whether an outer layer holds this very key, and acts as this one would.
fn is_claimed_outside(settings: &Settings, parts: &Parts, key: &str) -> Result<bool, Problem> {
    let Some(Completion { settings: outer, .. }) = parts.extensions.get() else { return Ok(false) };
    let Some(id) = parts.extensions.get::<Attempt>() else {
        return Ok(false);
    };
    if id.key() != key.as_bytes() || id.tenant() != tenant_of(settings, parts)?.name() {
        return Ok(false);
    }
    settings.agrees_with(outer).then_some(true).ok_or_else(|| {
        Problem::misconfigured(
            "two IdempotencyLayers with different stores, settings or hooks cover this route and \
             take the same key; keep the outer one off the route",
        )
    })
}

fn tenant_of(settings: &Settings, parts: &Parts) -> Result<Tenant, Problem> {
    let no_tenant =
        || Problem::new(ProblemKind::NoTenant, "The request does not identify an account.");
    settings.store.tenant((settings.tenant)(parts).ok_or_else(no_tenant)?).map_err(|error| {
        contain(|| tracing::warn!(target: "onceward", %error, "a request's tenant is not valid"));
        no_tenant()
    })
}

fn check_set_up(settings: &Settings, parts: &Parts) -> Result<(), Problem> {
    if settings.fingerprint.is_some() {
        Ok(())
    } else if matches!(settings.fields, Fields::Invalid) {
        Err(Problem::misconfigured(
            "each field of a fingerprint must start with \"/\", as in \"/meta/sent_at\"",
        ))
    } else if canonical::is_path_hidden(parts) {
        Err(Problem::misconfigured(
            "a nested axum router hides the start of the path; turn on the feature of \
             onceward-http for that version of axum, or put the layer outside the nesting",
        ))
    } else {
        Ok(())
    }
}

async fn read(body: Body, limit: usize) -> Result<Bytes, Problem> {
    match body.buffer(limit).await {
        Body { tail: Tail::Unread(_), .. } => Err(Problem::new(
            ProblemKind::BodyTooLarge,
            format!("The request body is over {limit} bytes."),
        )),
        Body { tail: Tail::Broken(_), .. } => {
            let detail = "The request body did not arrive whole. Nothing was done.";
            Err(Problem::temporary(ProblemKind::BodyUnreadable, detail))
        }
        Body { data, .. } => Ok(data),
    }
}

fn key_from_hook(
    settings: &Settings,
    parts: &Parts,
    body: &[u8],
) -> Result<Option<String>, Problem> {
    let found = settings.key_from.as_ref().map_or(Ok(None), |hook| hook(parts, body));
    let found = found.map_err(|error| Problem::hook_failed(&format!("key_from: {error}")))?;
    key_to_claim(
        settings,
        parts,
        found.map(|key| key::from_hook(key, settings.key_length_max)).transpose()?,
    )
}

/// The fingerprint without its headers, which format 1 could not count.
fn base_fingerprint(settings: &Settings, parts: &Parts, body: &[u8]) -> Fingerprint {
    match &settings.fingerprint {
        Some(hook) => hook(parts, body),
        None => fingerprint::with_fields(parts, body, &settings.fields),
    }
}

fn claim(
    settings: &Settings,
    tenant: Tenant,
    key: String,
    parts: &Parts,
    body: &[u8],
) -> Result<ClaimOp, Problem> {
    let base = base_fingerprint(settings, parts, body);
    let fingerprint = fingerprint::with_headers(base, parts, &settings.fingerprint_headers);
    let claim = tenant.claim(key, fingerprint).wait(settings.wait);
    let request = settings.store_request.as_ref().map(|hook| hook(parts, body));
    if request.as_ref().is_some_and(|it| it.len() > internal::max_result_bytes(&settings.store)) {
        return Err(Problem::new(
            ProblemKind::BodyTooLarge,
            "The request is too large to be stored.",
        ));
    }
    let claim = request.into_iter().fold(claim, ClaimOp::store_request);
    let claim = settings.ttl.into_iter().fold(claim, ClaimOp::ttl);
    Ok(settings.lease.into_iter().fold(claim, ClaimOp::lease))
}

async fn admit(
    settings: &Settings,
    key: Option<Result<String, Problem>>,
    parts: &Parts,
    body: Body,
) -> Result<Admitted, Problem> {
    // A request that is refused for its head need not be read.
    let known = key.map(|key| Ok((key?, tenant_of(settings, parts)?))).transpose()?;
    check_set_up(settings, parts)?;
    let body = read(body, settings.request_bytes_max).await?;
    let (key, tenant) = match known {
        Some(known) => known,
        None => match key_from_hook(settings, parts, &body)? {
            Some(key) => (key, tenant_of(settings, parts)?),
            None => return Ok(Admitted::Run(Protection::NotNeeded, body)),
        },
    };
    let format_1 = || {
        let mut parts = parts.clone();
        parts.extensions.insert(Format1);
        Some(base_fingerprint(settings, &parts, &body))
    };
    let claim = claim(settings, tenant, key, parts, &body)?;
    let label = || {
        [parts.method.as_str(), " ", canonical::original_uri(parts).unwrap_or(&parts.uri).path()]
            .concat()
    };
    let outcome = match internal::claim(claim, settings.takeover(), label, format_1).await {
        Ok(Answer::Outcome(outcome)) => outcome,
        Ok(Answer::InDoubt(_) | Answer::OtherType { .. }) => {
            return Err(Problem::outcome_unknown(false));
        }
        Err(error) => {
            return without_the_store(settings, parts, error).map(|it| Admitted::Run(it, body));
        }
    };
    match outcome {
        // Only the claim tells a new key from a replay, which must go on.
        Outcome::Claimed(claim) | Outcome::Recovered(claim)
            if settings.background.bytes() > settings.background_bytes_max =>
        {
            claim.release().await.map_err(Problem::of_store)?;
            Err(Problem::temporary(
                ProblemKind::Overloaded,
                "Nothing was done. Retry with the same key.",
            ))
        }
        Outcome::Claimed(claim) | Outcome::Recovered(claim) => {
            Ok(Admitted::Run(Protection::of(claim), body))
        }
        Outcome::Completed(result) | Outcome::Failed(result) => {
            replay(settings, result.bytes()).map(Admitted::Replay)
        }
        Outcome::InProgress(busy) => Err(Problem::in_progress(busy.running_for())),
        Outcome::Mismatch(_) => Err(Problem::new(
            ProblemKind::KeyReused,
            "This key was first used for a different request.",
        )),
    }
}

/// For a request whose claim has failed.
fn without_the_store(
    settings: &Settings,
    parts: &Parts,
    error: Error,
) -> Result<Protection, Problem> {
    let is_down = error.store_stopped()
        || matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Io | ErrorKind::StorageFull);
    if !is_down || !settings.may_run_unprotected.as_ref().is_some_and(|may_run| may_run(parts)) {
        return Err(Problem::of_store(error));
    }
    internal::count_unprotected(&settings.store);
    let path = parts.uri.path();
    contain(
        || tracing::warn!(target: "onceward", %error, ?path, "a request runs unprotected: a retry may run it again"),
    );
    Ok(Protection::Unavailable)
}

fn replay(settings: &Settings, result: &[u8]) -> Result<Response<Body>, Problem> {
    let unreadable = || {
        let detail = "The request was carried out, but its response cannot be replayed.";
        Problem::new(ProblemKind::ResponseUnreadable, detail)
    };
    stored::replay(result).or_else(|cause| match cause {
        // A sender reads only the status, and would take a 500 as a reason to go on delivering.
        NoReplay::NotStored(status) if settings.protocol == Protocol::Webhook => {
            stored::bare(status).ok_or_else(unreadable)
        }
        NoReplay::NotStored(status) => {
            let detail = format!(
                "The request was carried out and answered with status {status}, but the response could not be kept."
            );
            Err(Problem::new(ProblemKind::ResponseNotStored, detail))
        }
        NoReplay::Unreadable => Err(unreadable()),
    })
}
