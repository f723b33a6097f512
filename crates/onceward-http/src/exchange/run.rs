//! Runs the handler of an admitted request, and settles its key by the response.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Once};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Response, request, response};
use onceward::{Claim, internal};
use onceward_core::callback::{contain, panic_message};
use onceward_core::rules::{self, Conclusion, Evidence, Redelivery, Report};

use crate::exchange::background::Cost;
use crate::exchange::completion::{ClaimSlot, Completion};
use crate::exchange::handover::Handover;
use crate::exchange::settings::{Protocol, Settings};
use crate::exchange::{refusal, result};
use crate::response::body::{Body, BoxError, Tail};
use crate::response::disposition::{Disposition, Observed};
use crate::response::problem::Problem;
use crate::response::{grpc_status, stored};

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

/// Who waits for a handler's response.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    Client,
    /// A webhook's sender has had its 2xx, and will not deliver again.
    AnsweredFirst,
    Reconciler,
}

/// A request whose handler is about to run. Dropping it abandons the key.
pub struct Run {
    settings: Arc<Settings>,
    protection: Protection,
    observed: Observed,
    occasion: Occasion,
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
        let is_reconciled = Handover::find(&settings, parts).is_some();
        Self {
            settings,
            protection,
            occasion: if is_reconciled { Occasion::Reconciler } else { Occasion::Client },
            observed: Observed::of_request(parts, body),
            request_bytes: body.len(),
        }
    }

    /// The memory that the handler would hold after its client has left. Returns `None` if the
    /// request has no claim, because its handler is then cancelled.
    pub fn cost_of_finishing(&self) -> Option<Cost> {
        matches!(self.protection, Protection::Claimed(_)).then(|| Cost {
            background: self.settings.background.clone(),
            request_bytes: self.request_bytes,
        })
    }

    /// Says whether the adapter is to answer now, and to run the handler in a task of its own.
    pub(crate) fn answer_first(&mut self) -> bool {
        let is_claimed = matches!(self.protection, Protection::Claimed(_));
        if self.settings.answers_first && is_claimed && self.occasion == Occasion::Client {
            self.occasion = Occasion::AnsweredFirst;
        }
        self.occasion == Occasion::AnsweredFirst
    }

    /// Runs the handler, and returns its response once that is stored.
    pub async fn finish<E, F>(self, handler: impl FnOnce() -> F) -> Result<Response<Body>, E>
    where
        F: Future<Output = Result<Response<Body>, E>>,
    {
        let Self { settings, protection, mut observed, occasion, .. } = self;
        // Each path that stores nothing and releases nothing drops the claim, which abandons it.
        let run = async {
            let mut response = {
                let mut handler = pin!(handler());
                poll_fn(|context| {
                    let polled = handler.as_mut().poll(context);
                    observed.has_waited |= polled.is_pending();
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
            let body = settle(&settings, claim, (&observed, occasion), &parts, body).await;
            Ok(body.map(|body| Response::from_parts(parts, body)))
        };
        let cause = match AssertUnwindSafe(run).catch_unwind().await {
            Ok(Ok(Ok(response))) => return Ok(response),
            Ok(Err(error)) => return Err(error),
            Ok(Ok(Err(Withheld::RedactionFailed(error)))) => format!("redact: {error}"),
            Ok(Ok(Err(Withheld::LeftToReconciler))) => {
                return Ok(refusal::refuse(
                    &settings,
                    &Problem::awaiting_reconciler(Duration::ZERO),
                ));
            }
            Err(panic) if matches!(protection, Protection::Claimed(_)) => {
                panic_message(&*panic).into()
            }
            Err(panic) => std::panic::resume_unwind(panic),
        };
        contain(
            || tracing::error!(target: "onceward", ?cause, "a handler or a hook failed, so the outcome is unknown"),
        );
        let goes_on = settings.resume || settings.kept_headers.is_some();
        Ok(refusal::refuse(&settings, &Problem::outcome_unknown(goes_on)))
    }
}

/// Why the client does not get the handler's response.
enum Withheld {
    RedactionFailed(BoxError),
    /// Its status would invite a new key, while the reconciler goes on with this one.
    LeftToReconciler,
}

/// Ends the claim as the response asks, and returns the same body.
async fn settle(
    settings: &Settings,
    claim: Claim,
    (observed, occasion): (&Observed, Occasion),
    parts: &response::Parts,
    mut body: Body,
) -> Result<Body, Withheld> {
    let attempt = claim.as_attempt().clone();
    let log = |error| {
        contain(
            || tracing::error!(target: "onceward", %error, ?attempt, "a response was sent, but its key was not settled"),
        );
    };
    // A gRPC status is in the trailers, so the body must be read before the key can be settled.
    let is_grpc = matches!(settings.protocol, Protocol::Grpc(_));
    if is_grpc {
        body = body.buffer(result::body_bytes_max(settings)).await;
    }
    let conclusion = conclude(settings, &claim, (observed, occasion), parts, &body);
    let sounds_final = parts.status.is_redirection() || parts.status.is_client_error();
    if sounds_final
        && occasion == Occasion::Client
        && internal::leaves_to_reconciler(&claim, conclusion)
    {
        return Err(Withheld::LeftToReconciler);
    }
    if conclusion == Conclusion::Failed && settings.answers_first {
        let status = parts.status;
        contain(
            || tracing::error!(target: "onceward", ?attempt, %status, "an event that was answered has failed for good"),
        );
    }
    let store_result = match conclusion {
        // Only the reconciler can run it again now, and it takes only keys in doubt.
        Conclusion::Released | Conclusion::TurnedAway if occasion == Occasion::AnsweredFirst => {
            return Ok(body);
        }
        Conclusion::Completed => Claim::complete,
        Conclusion::Failed => Claim::fail,
        Conclusion::Released => {
            claim.release().await.unwrap_or_else(log);
            return Ok(body);
        }
        Conclusion::TurnedAway => {
            internal::turn_away(claim).await.unwrap_or_else(log);
            return Ok(body);
        }
        Conclusion::InDoubt => return Ok(body),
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
    let encoded = catch_unwind(AssertUnwindSafe(|| result::encode(settings, parts, &body)));
    let (result, answer) = match encoded.unwrap_or_else(|panic| Err(panic_message(&*panic).into()))
    {
        Ok(Some(result)) => (result, Ok(body)),
        Ok(None) => {
            contain(
                || tracing::warn!(target: "onceward", ?attempt, "a response is too large to be replayed"),
            );
            (stored::status_only(parts.status), Ok(body))
        }
        // A key left in doubt would be resumed, and each attempt would repeat the work and fail to
        // redact it again. So the key is finished with only the status.
        Err(error) if settings.resume || attempt.request().is_some() => {
            (stored::status_only(parts.status), Err(Withheld::RedactionFailed(error)))
        }
        Err(error) => return Err(Withheld::RedactionFailed(error)),
    };
    store_result(claim, result).await.unwrap_or_else(log);
    answer
}

fn conclude(
    settings: &Settings,
    claim: &Claim,
    (observed, occasion): (&Observed, Occasion),
    parts: &response::Parts,
    body: &Body,
) -> Conclusion {
    let with_status;
    let (parts, report, redelivery) = match settings.protocol {
        Protocol::Http => (parts, observed.report(parts.status), Redelivery::No),
        Protocol::Webhook => {
            (parts, observed.report_to_sender(parts.status), Redelivery::UntilSuccess)
        }
        Protocol::Grpc(_) => {
            with_status = with_grpc_status(parts, body);
            (&with_status, grpc_status::report(&with_status.headers), Redelivery::No)
        }
    };
    let has_open_step = internal::has_open_step(claim);
    let is_handlers_choice = parts.extensions.get::<Disposition>().is_some();
    // Only a wait or a step shows that the handler was reached. A router or an extractor may have
    // refused the request for a route or a header that it lacks now, and that ends no doubt.
    let is_success = parts.status.is_success() && report == Report::Success;
    if occasion == Occasion::Reconciler
        && !is_success
        && !is_handlers_choice
        && !observed.has_waited
        && !internal::has_replayed_steps(claim)
    {
        return Conclusion::InDoubt;
    }
    // Each answer of gRPC has the HTTP status 200, which a classifier may have taken for a success.
    let is_grpc_error = matches!(settings.protocol, Protocol::Grpc(_)) && report != Report::Success;
    if let Some(chosen) = result::chosen_conclusion(settings, parts, has_open_step)
        && (is_handlers_choice || !is_grpc_error || chosen != Conclusion::Completed)
    {
        return chosen;
    }
    let is_resumable = settings.resume || internal::is_resumable(claim);
    let has_waited = observed.has_waited;
    let conclusion =
        rules::conclude(report, Evidence { has_waited, has_open_step, is_resumable, redelivery });
    if (report, redelivery, conclusion)
        == (Report::NotAdmitted, Redelivery::No, Conclusion::TurnedAway)
    {
        static ADVISED: Once = Once::new();
        ADVISED.call_once(|| contain(|| tracing::warn!(
            target: "onceward",
            "a request was turned away inside the idempotency layer, so its key cannot be used \
             again: put authentication, rate limits and load shedding outside the layer"
        )));
    }
    conclusion
}

/// The response's head, with the status that may have followed its body.
fn with_grpc_status(parts: &response::Parts, body: &Body) -> response::Parts {
    let status = match &body.tail {
        Tail::Trailers(trailers) => trailers.get(grpc_status::STATUS).cloned(),
        // A unary call sends a message only if it has succeeded.
        Tail::Unread(_) => Some(0.into()),
        Tail::Nothing | Tail::Broken(_) => None,
    };
    let mut parts = parts.clone();
    parts.headers.extend(status.map(|status| (grpc_status::STATUS, status)));
    parts
}
