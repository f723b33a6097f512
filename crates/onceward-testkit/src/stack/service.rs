//! One handler, behind the HTTP layer, a webhook or `Tenant::run`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use onceward::{Attempt, Claim, Failure, FailureKind, Ran, RunError, Store};
use onceward_http::{Body, IdempotencyLayer};
use parking_lot::Mutex;
use tower::{ServiceBuilder, ServiceExt};
use tower_http::timeout::TimeoutLayer;

use super::HOUR;
use super::handler::{Calls, Luck, Shape, Work, pause};
use super::witness::{LaterAttempts, Meaning, Run, Witness};

/// The rows of the manual's table of statuses.
const REJECTIONS: [u16; 12] = [307, 308, 405, 411, 413, 414, 415, 417, 421, 426, 428, 431];
const NOT_ADMITTED: [u16; 5] = [401, 407, 425, 429, 503];
const TIME_OUTS: [u16; 2] = [408, 504];
const OTHER_ERRORS: [u16; 9] = [400, 402, 403, 404, 409, 422, 500, 501, 502];
pub(super) const ERRORS: [&[u16]; 4] = [&REJECTIONS, &NOT_ADMITTED, &TIME_OUTS, &OTHER_ERRORS];

/// What the handler does with one request.
#[derive(Clone, Copy)]
pub(super) struct Script {
    pub(super) key: usize,
    pub(super) is_other_request: bool,
    pub(super) calls: Calls,
    pub(super) saves_progress: bool,
    /// Whether a call of `run` goes through `run_many`, with its message twice.
    pub(super) is_batch: bool,
    pub(super) ending: Ending,
    /// The status of any answer but a success.
    pub(super) error_status: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// As its work went.
    AsWorked,
    /// An error at once, with no work and no wait.
    EarlyError,
    /// An error after its work, as when it passes on that of another service.
    LateError,
    Panic,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Front {
    Run,
    Http,
    Webhook,
}

pub(super) struct HandlerPanic;

/// What stays the same for all the lives of a service.
#[derive(Clone, Copy)]
pub(super) struct Design {
    pub(super) front: Front,
    pub(super) shape: Shape,
    pub(super) resumes: bool,
    pub(super) stores_requests: bool,
}

#[derive(Clone)]
pub(super) struct Service {
    pub(super) store: Store,
    pub(super) witness: Arc<Mutex<Witness>>,
    pub(super) design: Design,
    pub(super) wait: Duration,
    pub(super) inner_timeout_status: Option<u16>,
}

impl Service {
    pub(super) async fn send(&self, script: Script) {
        let is_http = self.design.front != Front::Run;
        let answer = if is_http { self.post(script).await } else { self.run(script).await };
        if let Some((run, is_replay)) = answer {
            self.witness.lock().note_answer(run, script.is_other_request, is_replay);
        }
    }

    fn inner_timeout(&self) -> Duration {
        self.inner_timeout_status.map_or(HOUR, |_| Duration::from_millis(40))
    }

    async fn handle(&self, script: Script, attempt: &Attempt) -> (Run, Result<(), Failure>) {
        let allowed = match self.design {
            Design { resumes: true, .. } => LaterAttempts::Any,
            Design { front: Front::Webhook, .. } => LaterAttempts::AfterBeingTurnedAway,
            _ => LaterAttempts::None,
        };
        let request = (script.key, script.is_other_request);
        let run = self.witness.lock().begin_run(request, attempt.number(), allowed);
        if script.ending == Ending::EarlyError {
            return (run, Err(Failure::nothing_happened("not now")));
        }
        let work = Work { witness: &self.witness, run, attempt, calls: script.calls };
        let worked = work.perform(self.design.shape).await;
        if script.saves_progress {
            attempt.save_progress("charged").await.expect("the owner holds its key");
        }
        pause(0).await;
        match script.ending {
            Ending::Panic => std::panic::resume_unwind(Box::new(HandlerPanic)),
            Ending::LateError => (run, Err("another service failed".into())),
            _ => (run, worked),
        }
    }

    fn has_open_step(&self, run: Run) -> bool {
        self.design.shape != Shape::WithoutSteps && self.witness.lock().has_open_step(run)
    }

    /// Finishes a key that a reconciler has handed out, by the request that was stored with it.
    pub(super) async fn reconcile(&self, claim: Claim) {
        let attempt = claim.as_attempt().clone();
        let key = serde_json::from_slice(attempt.key()).expect("a number");
        let request =
            serde_json::from_slice(attempt.request().expect("stored")).expect("a boolean");
        let run =
            self.witness.lock().begin_run((key, request), attempt.number(), LaterAttempts::Any);
        let calls = [(Luck::Answered, 0); 4];
        let worked = Work { witness: &self.witness, run, attempt: &attempt, calls };
        if let Err(failure) = worked.perform(self.design.shape).await {
            assert_eq!(
                failure.kind(),
                FailureKind::Refused,
                "key {key} did not recover: {failure}"
            );
        }
        self.witness.lock().end_run(run, Meaning::Finishes);
        let json = serde_json::to_vec(&run).expect("plain fields");
        let response = Response::builder().status(201).body(&json).expect("a valid response");
        let is_http = self.design.front != Front::Run;
        let result = if is_http { onceward_http::encode_response(&response) } else { json };
        claim.complete(result).await.expect("the owner holds its key");
    }

    async fn run(&self, script: Script) -> Option<(Run, bool)> {
        let tenant = self.store.tenant("shop").expect("a valid name");
        let handler = async |attempt| {
            let handled = tokio::time::timeout(self.inner_timeout(), self.handle(script, &attempt));
            let (run, handled) = handled.await?;
            let has_steps = self.design.shape != Shape::WithoutSteps;
            let has_progress =
                script.ending != Ending::EarlyError && (has_steps || script.saves_progress);
            let meaning = match handled.as_ref().map_err(Failure::kind) {
                Ok(()) => Meaning::Finishes,
                Err(FailureKind::Refused) if !self.has_open_step(run) => Meaning::Finishes,
                Err(FailureKind::NothingHappened) if !has_progress => Meaning::Releases,
                Err(_) => Meaning::LeavesDoubt,
            };
            self.witness.lock().end_run(run, meaning);
            handled.and(Ok(run))
        };
        let (key, request) = (script.key.to_string(), script.is_other_request);
        let Design { resumes, stores_requests, .. } = self.design;
        let ran = if script.is_batch {
            let handle_all = async |new: Vec<(bool, Attempt)>| {
                let mut handled = Vec::new();
                for (_, attempt) in new {
                    handled.push(handler(attempt).await);
                }
                handled
            };
            let run = tenant.run_many([(&key, request); 2], handle_all).wait(self.wait);
            let run = if stores_requests { run.store_requests() } else { run };
            let reports = if resumes { run.resume() } else { run }.await.expect("a small batch");
            // The repeat may win, if the first met an owner that then gave up.
            let is_own =
                |report: &Result<Ran<_>, _>| !matches!(report, Err(RunError::InProgress(_)));
            reports.into_iter().find(is_own)?
        } else {
            let run = tenant.run(key, &request, handler).wait(self.wait);
            let run = if stores_requests { run.store_request() } else { run };
            if resumes { run.resume() } else { run }.await
        };
        match ran {
            Ok(ran) => Some((ran.value, ran.replayed)),
            Err(RunError::Store(error)) if error.store_stopped() => None,
            Err(error @ (RunError::Store(_) | RunError::NotStored { .. })) => panic!("{error}"),
            Err(_) => None,
        }
    }

    /// The manual's table of statuses, and its rule for webhooks.
    fn meaning_of(&self, status: u16, script: Script, run: Run) -> Meaning {
        let Design { front, shape, resumes, stores_requests } = self.design;
        let has_waited = script.ending != Ending::EarlyError;
        let is_rejection = REJECTIONS.contains(&status) || status == 404 && front == Front::Webhook;
        let has_progress = has_waited && (shape != Shape::WithoutSteps || script.saves_progress);
        match status {
            201 => Meaning::Finishes,
            _ if self.has_open_step(run) || TIME_OUTS.contains(&status) => Meaning::LeavesDoubt,
            _ if is_rejection && !has_waited => Meaning::Releases,
            _ if front == Front::Webhook => Meaning::TurnsAway,
            _ if NOT_ADMITTED.contains(&status) && !has_waited => Meaning::TurnsAway,
            _ if is_rejection || NOT_ADMITTED.contains(&status) => Meaning::LeavesDoubt,
            500.. if resumes || stores_requests || has_progress => Meaning::LeavesDoubt,
            _ => Meaning::Finishes,
        }
    }

    async fn post(&self, script: Script) -> Option<(Run, bool)> {
        let service = self.clone();
        let handler = tower::service_fn(move |request: Request<Body>| {
            let service = service.clone();
            let attempt = request.extensions().get::<Attempt>().expect("the layer's").clone();
            async move {
                let (run, handled) = service.handle(script, &attempt).await;
                let status = if handled.is_ok() { 201 } else { script.error_status };
                let meaning = service.meaning_of(status, script, run);
                service.witness.lock().end_run(run, meaning);
                let body = serde_json::to_string(&run).expect("plain fields");
                Ok::<_, Infallible>(Response::builder().status(status).body(body).expect("valid"))
            }
        });
        let mut layer = match self.design.front {
            Front::Webhook => IdempotencyLayer::webhook(self.store.clone(), "shop"),
            _ => IdempotencyLayer::new(self.store.clone(), |_| Some("shop".into())),
        };
        if self.design.stores_requests {
            layer = layer.store_request(|parts, _| parts.uri.path()[1..].into());
        }
        let layer = if self.design.resumes { layer.resume() } else { layer };
        let status = StatusCode::from_u16(self.inner_timeout_status.unwrap_or(408)).expect("valid");
        let stack = ServiceBuilder::new()
            .layer(layer.wait(self.wait))
            .layer(TimeoutLayer::with_status_code(status, self.inner_timeout()))
            .service(handler);
        let request = Request::post(format!("/{}", script.is_other_request))
            .header("idempotency-key", script.key)
            .header("webhook-id", script.key)
            .body(Body::default());
        let Ok(response) = stack.oneshot(request.expect("a valid request")).await;
        let is_replay = response.headers().contains_key("idempotent-replayed");
        if !is_replay && response.status() != 201 {
            return None;
        }
        let body = response.into_body().collect().await.expect("in memory").to_bytes();
        Some((serde_json::from_slice(&body).expect("a time-out's answer was stored"), is_replay))
    }
}
