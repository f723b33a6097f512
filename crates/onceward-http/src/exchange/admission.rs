//! Decides whether a request's handler runs, by claiming its key.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http::request::Parts;
use onceward::internal::{self, Answer};
use onceward::{Attempt, ClaimOp, Error, ErrorKind, Fingerprint, Outcome, Tenant};
use onceward_core::callback::{contain, panic_message};

use crate::exchange::completion::Completion;
use crate::exchange::handover::Handover;
use crate::exchange::identify::{check_agreement, key_from_headers, key_from_hook, tenant_of};
use crate::exchange::refusal;
use crate::exchange::run::{Protection, Run};
use crate::exchange::settings::{GrpcMethods, Protocol, Settings};
use crate::request::fields::Fields;
use crate::request::fingerprint::{self, Format1};
use crate::request::uri;
use crate::response::body::{Body, Tail};
use crate::response::problem::{Problem, ProblemKind};
use crate::response::stored::{self, NoReplay};

/// A request that concerns the layer, with what its head says about its key.
pub struct Screened {
    settings: Arc<Settings>,
    /// This is `None` if a hook is to find the key once the body is read, or a reconciler holds it.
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
pub(crate) fn screen(settings: &Arc<Settings>, parts: &Parts) -> Option<Screened> {
    if Handover::find(settings, parts).is_some() {
        return Some(Screened { settings: settings.clone(), key: None });
    }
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
    let from_header = || key_from_headers(settings, parts);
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

/// Refuses a gRPC call that has a key although its method is not listed. The client relies on that
/// key, so a typo in the list must not leave the call unprotected.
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

fn check_set_up(settings: &Settings, parts: &Parts) -> Result<(), Problem> {
    if settings.fingerprint.is_some() {
        Ok(())
    } else if matches!(settings.fields, Fields::Invalid) {
        Err(Problem::misconfigured(
            "each field of a fingerprint must start with \"/\", as in \"/meta/sent_at\"",
        ))
    } else if uri::is_path_hidden(parts) {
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
            let detail = "The request body did not arrive whole, so this request was not run.";
            Err(Problem::temporary(ProblemKind::BodyUnreadable, detail))
        }
        Body { data, .. } => Ok(data),
    }
}

/// The fingerprint before headers are added to it. Those of format 1 never include headers.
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
    let request = settings.request_to_store(parts, body);
    // The steps share the limit with the request.
    let limit = internal::max_result_bytes(&settings.store);
    let room_for_steps = if settings.kept_headers.is_some() { limit / 32 } else { 0 };
    if request.as_ref().is_some_and(|it| it.len() > limit - room_for_steps) {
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
    if let Some(handover) = Handover::find(settings, parts) {
        if let Some(Completion { settings: outer, .. }) = parts.extensions.get() {
            check_agreement(settings, outer)?;
            return Ok(Admitted::Run(Protection::NotNeeded, read(body, usize::MAX).await?));
        }
        let claim = handover.take().ok_or_else(|| Problem::outcome_unknown(true))?;
        return Ok(Admitted::Run(Protection::of(claim), read(body, usize::MAX).await?));
    }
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
        base_fingerprint(settings, &parts, &body)
    };
    let claim = claim(settings, tenant, key, parts, &body)?;
    let label = || {
        [parts.method.as_str(), " ", uri::original_uri(parts).unwrap_or(&parts.uri).path()].concat()
    };
    let outcome = match internal::claim(
        claim,
        (settings.result_form(), settings.takeover()),
        label,
        format_1,
    )
    .await
    {
        Ok(Answer::Outcome(outcome)) => outcome,
        Ok(Answer::InDoubt(record)) if internal::awaits_reconciler(&record) => {
            let waited = record.created_at().elapsed().unwrap_or_default();
            return match settings.answers_first {
                true => Ok(Admitted::Replay(Response::default())),
                false => Err(Problem::awaiting_reconciler(waited)),
            };
        }
        Ok(Answer::InDoubt(_) | Answer::OtherType { .. }) => {
            return Err(Problem::outcome_unknown(false));
        }
        // A webhook's sender reads only the status, and would deliver again after an error.
        Err(error)
            if error.kind() == ErrorKind::Erased && settings.protocol == Protocol::Webhook =>
        {
            return Ok(Admitted::Replay(Response::new(Bytes::new().into())));
        }
        Err(error) => {
            return without_the_store(settings, parts, error).map(|it| Admitted::Run(it, body));
        }
    };
    match outcome {
        // Replays are served even under overload, and only a claim shows that a key is new. So the
        // limit is checked after the claim.
        Outcome::Claimed(claim) | Outcome::Recovered(claim)
            if settings.background.bytes() > settings.background_bytes_max =>
        {
            // Some senders never deliver again. The dropped claim leaves the event to the reconciler.
            if settings.answers_first {
                return Ok(Admitted::Replay(Response::default()));
            }
            claim.release().await.map_err(Problem::of_store)?;
            Err(Problem::temporary(
                ProblemKind::Overloaded,
                "This request was not run. Retry with the same key.",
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

/// Decides whether a request whose claim failed with `error` may run unprotected.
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
        // A webhook's sender reads only the status, and would deliver again after a 500.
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
