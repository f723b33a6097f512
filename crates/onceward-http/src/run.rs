//! The second half of a request's way, for every adapter: run the handler, and settle its key.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Response, request, response};
use onceward::Claim;
use onceward_core::callback::{contain, panic_message};

use crate::background::Cost;
use crate::body::{Body, BoxError, Tail};
use crate::completion::{ClaimSlot, Completion};
use crate::disposition::Observed;
use crate::settings::{Protocol, Settings};
use crate::{Disposition, Problem, grpc_status, refusal, result, stored};

pub(crate) enum Protection {
    Claimed(Arc<ClaimSlot>),
    /// The request has no key and needs none, or an outer layer holds it.
    NotNeeded,
    /// The store is down, and the route runs all the same.
    Unavailable,
}

impl Protection {
    pub(crate) fn of(claim: Claim) -> Self {
        Self::Claimed(Arc::new(ClaimSlot::new(Some(claim))))
    }
}

/// A request whose handler is about to run. Dropping it abandons the key.
pub struct Run {
    settings: Arc<Settings>,
    protection: Protection,
    observed: Observed,
    request_bytes: usize,
}

impl Run {
    pub(crate) fn new(
        settings: Arc<Settings>,
        protection: Protection,
        parts: &mut request::Parts,
        body: &Bytes,
    ) -> Self {
        if let Protection::Claimed(slot) = &protection {
            slot.lock()
                .as_ref()
                .and_then(|claim| parts.extensions.insert(claim.as_attempt().clone()));
            parts
                .extensions
                .insert(Completion { settings: settings.clone(), claim: Arc::downgrade(slot) });
        }
        Self {
            settings,
            protection,
            observed: Observed::of_request(parts, body),
            request_bytes: body.len(),
        }
    }

    /// What it would cost to go on after the client has left, if the handler must.
    pub fn cost_of_finishing(&self) -> Option<Cost> {
        matches!(self.protection, Protection::Claimed(_)).then(|| Cost {
            background: self.settings.background.clone(),
            request_bytes: self.request_bytes,
        })
    }

    /// Runs the handler, and returns its response once that is stored.
    pub async fn finish<E, F>(self, handler: impl FnOnce() -> F) -> Result<Response<Body>, E>
    where
        F: Future<Output = Result<Response<Body>, E>>,
    {
        let Self { settings, protection, mut observed, .. } = self;
        // Each path that stores nothing and releases nothing drops the claim, which abandons it.
        let run = async {
            let mut response = {
                let mut handler = pin!(handler());
                poll_fn(|context| {
                    let polled = handler.as_mut().poll(context);
                    observed.waited |= polled.is_pending();
                    polled
                })
                .await?
            };
            let unsettled = match &protection {
                Protection::Claimed(slot) => slot.lock().take(),
                Protection::NotNeeded => None,
                Protection::Unavailable => {
                    response
                        .headers_mut()
                        .insert("idempotency-unprotected", HeaderValue::from_static("true"));
                    None
                }
            };
            let Some(claim) = unsettled else { return Ok(Ok(response)) };
            let (parts, body) = response.into_parts();
            let body = settle(&settings, claim, &observed, &parts, body).await;
            Ok(body.map(|body| Response::from_parts(parts, body)))
        };
        let cause = match AssertUnwindSafe(run).catch_unwind().await {
            Ok(Ok(Ok(response))) => return Ok(response),
            Ok(Err(error)) => return Err(error),
            Ok(Ok(Err(error))) => format!("redact: {error}"),
            Err(panic) if matches!(protection, Protection::Claimed(_)) => {
                panic_message(&*panic).into()
            }
            Err(panic) => std::panic::resume_unwind(panic),
        };
        contain(
            || tracing::error!(target: "onceward", ?cause, "a handler or a hook failed, so the outcome is unknown"),
        );
        Ok(refusal::refuse(&settings, &Problem::outcome_unknown(settings.resume)))
    }
}

/// Ends the claim as the response asks, and returns the same body. The error is the redaction's.
async fn settle(
    settings: &Settings,
    claim: Claim,
    observed: &Observed,
    parts: &response::Parts,
    mut body: Body,
) -> Result<Body, BoxError> {
    let attempt = claim.as_attempt().clone();
    let log = |error| {
        contain(
            || tracing::error!(target: "onceward", %error, ?attempt, "a response was sent, but its key was not settled"),
        );
    };
    // gRPC's status follows the body.
    let is_grpc = matches!(settings.protocol, Protocol::Grpc(_));
    if is_grpc {
        body = body.buffer(result::body_bytes_max(settings)).await;
    }
    let store_result = match disposition(settings, observed, parts, &body) {
        Disposition::Complete => Claim::complete,
        Disposition::Fail => Claim::fail,
        Disposition::Release => {
            claim.release().await.unwrap_or_else(log);
            return Ok(body);
        }
        Disposition::Abandon => return Ok(body),
    };
    if !is_grpc {
        body = body.buffer(result::body_bytes_max(settings)).await;
    }
    settings.background.note_response(body.data.len());
    if let Tail::Broken(error) = &body.tail {
        contain(
            || tracing::error!(target: "onceward", %error, ?attempt, "a response broke off, so its outcome is unknown"),
        );
        return Ok(body);
    }
    let result = result::encode(settings, parts, &body)?.unwrap_or_else(|| {
        contain(|| tracing::warn!(target: "onceward", ?attempt, "a response is too large to be replayed"));
        stored::too_large(parts.status)
    });
    store_result(claim, result).await.unwrap_or_else(log);
    Ok(body)
}

fn disposition(
    settings: &Settings,
    observed: &Observed,
    parts: &response::Parts,
    body: &Body,
) -> Disposition {
    let chosen = |parts| result::chosen_disposition(settings, parts);
    match settings.protocol {
        Protocol::Http => chosen(parts).unwrap_or_else(|| observed.disposition(parts.status)),
        Protocol::Webhook => {
            chosen(parts).unwrap_or_else(|| match observed.disposition(parts.status) {
                _ if parts.status.is_success() => Disposition::Complete,
                Disposition::Release => Disposition::Release,
                _ => Disposition::Abandon,
            })
        }
        Protocol::Grpc(_) => {
            let status = match &body.tail {
                Tail::Trailers(trailers) => trailers.get(grpc_status::STATUS).cloned(),
                // A unary call sends a message only if it has succeeded.
                Tail::Unread(_) => Some(0.into()),
                Tail::Nothing | Tail::Broken(_) => None,
            };
            let mut parts = parts.clone();
            parts.headers.extend(status.map(|status| (grpc_status::STATUS, status)));
            result::chosen_disposition(settings, &parts)
                .unwrap_or_else(|| grpc_status::disposition(&parts.headers, observed.waited))
        }
    }
}
