//! One handler, behind the HTTP layer or `Tenant::run`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use onceward::{Attempt, Claim, Failure, Ran, RunError, Store};
use onceward_http::{Body, Disposition, IdempotencyLayer};
use parking_lot::Mutex;
use tower::{ServiceBuilder, ServiceExt};
use tower_http::timeout::TimeoutLayer;

use super::HOUR;
use super::witness::{Delivery, Receipt, Witness};

/// What the handler does with one request.
#[derive(Clone, Copy)]
pub(super) struct Script {
    pub(super) key: usize,
    pub(super) is_other_request: bool,
    /// Before its effect, and after.
    pub(super) pauses_ms: [u64; 2],
    pub(super) saves_progress: bool,
    /// Whether a call of `run` goes through `run_many`, with its message twice.
    pub(super) is_batch: bool,
    pub(super) ending: Ending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Success,
    Declined,
    NothingHappened,
    Unknown,
    Panic,
}

pub(super) struct HandlerPanic;

#[derive(Clone)]
pub(super) struct Service {
    pub(super) store: Store,
    pub(super) witness: Arc<Mutex<Witness>>,
    pub(super) is_http: bool,
    pub(super) resumes: bool,
    /// Whether the effect is a named step.
    pub(super) has_steps: bool,
    pub(super) wait: Duration,
    pub(super) inner_timeout_status: Option<u16>,
}

async fn pause(milliseconds: u64) {
    if milliseconds > 0 {
        tokio::time::sleep(Duration::from_millis(milliseconds)).await;
    }
}

impl Service {
    pub(super) async fn send(&self, script: Script) {
        let answer = if self.is_http { self.post(script).await } else { self.run(script).await };
        if let Some((receipt, delivery)) = answer {
            self.witness.lock().note_answer(&script, receipt, delivery);
        }
    }

    fn inner_timeout(&self) -> Duration {
        self.inner_timeout_status.map_or(HOUR, |_| Duration::from_millis(20))
    }

    /// `None` if nothing happened.
    async fn handle(&self, script: Script, attempt: Attempt) -> Option<Receipt> {
        pause(script.pauses_ms[0]).await;
        if script.ending == Ending::NothingHappened {
            return None;
        }
        let effect = || self.witness.lock().note_effect(&script, attempt.number());
        let receipt = if self.has_steps {
            let step = attempt.step("charge", async |key| {
                self.witness.lock().note_step_key(script.key, key);
                Ok(effect())
            });
            let receipt = step.await.expect("the owner holds its key");
            self.witness.lock().note_step_stored(script.key);
            receipt
        } else {
            effect()
        };
        if script.saves_progress {
            attempt.save_progress("charged").await.expect("the owner holds its key");
        }
        pause(script.pauses_ms[1]).await;
        if script.ending == Ending::Panic {
            std::panic::resume_unwind(Box::new(HandlerPanic));
        }
        Some(receipt)
    }

    /// Finishes a key that a reconciler has handed out, by the request that was stored with it.
    pub(super) async fn reconcile(&self, claim: Claim) {
        let attempt = claim.as_attempt().clone();
        let script = Script {
            key: serde_json::from_slice(attempt.key()).expect("a number"),
            is_other_request: serde_json::from_slice(attempt.request().expect("stored"))
                .expect("a boolean"),
            pauses_ms: [0; 2],
            saves_progress: false,
            is_batch: false,
            ending: Ending::Success,
        };
        let json = serde_json::to_vec(&self.handle(script, attempt).await).expect("plain fields");
        let response = Response::builder().status(201).body(&json).expect("a valid response");
        let result = if self.is_http { onceward_http::encode_response(&response) } else { json };
        claim.complete(result).await.expect("the owner holds its key");
    }

    async fn run(&self, script: Script) -> Option<(Receipt, Delivery)> {
        let tenant = self.store.tenant("shop").expect("a valid name");
        let handler = async |attempt| {
            let handled = tokio::time::timeout(self.inner_timeout(), self.handle(script, attempt));
            match (handled.await?, script.ending) {
                (None, _) => Err(Failure::nothing_happened("no connection")),
                (Some(receipt), Ending::Success) => Ok(receipt),
                (Some(receipt), Ending::Declined) => Err(Failure::refuse(receipt)),
                (Some(_), _) => Err("the gateway hung up".into()),
            }
        };
        let (key, request) = (script.key.to_string(), script.is_other_request);
        let ran = if script.is_batch {
            let handle_all = async |new: Vec<(bool, Attempt)>| {
                let mut handled = Vec::new();
                for (_, attempt) in new {
                    handled.push(handler(attempt).await);
                }
                handled
            };
            let run =
                tenant.run_many([(&key, request); 2], handle_all).store_requests().wait(self.wait);
            let reports =
                if self.resumes { run.resume() } else { run }.await.expect("a small batch");
            // The repeat may win, if the first met an owner that then gave up.
            let is_own =
                |report: &Result<Ran<_>, _>| !matches!(report, Err(RunError::InProgress(_)));
            reports.into_iter().find(is_own)?
        } else {
            let run = tenant.run(key, &request, handler).store_request().wait(self.wait);
            if self.resumes { run.resume() } else { run }.await
        };
        let (receipt, replayed) = match ran {
            Ok(ran) => (ran.value, ran.replayed),
            Err(RunError::Refused(refusal)) => {
                (refusal.reason().expect("a receipt"), refusal.replayed())
            }
            Err(RunError::Store(error)) if error.store_stopped() => return None,
            Err(error @ (RunError::Store(_) | RunError::NotStored { .. })) => panic!("{error}"),
            Err(_) => return None,
        };
        Some((receipt, if replayed { Delivery::Replay } else { Delivery::First }))
    }

    async fn post(&self, script: Script) -> Option<(Receipt, Delivery)> {
        let service = self.clone();
        let handler = tower::service_fn(move |request: Request<Body>| {
            let service = service.clone();
            let attempt = request.extensions().get::<Attempt>().expect("the layer's").clone();
            async move {
                let receipt = service.handle(script, attempt).await;
                let response = match script.ending {
                    Ending::NothingHappened => Response::builder().status(429),
                    Ending::Declined => Response::builder().status(402),
                    Ending::Unknown => {
                        Response::builder().status(502).extension(Disposition::Abandon)
                    }
                    Ending::Success | Ending::Panic => Response::builder().status(201),
                };
                let body = serde_json::to_string(&receipt).expect("plain fields");
                Ok::<_, Infallible>(response.body(body).expect("a valid response"))
            }
        });
        let layer = IdempotencyLayer::new(self.store.clone(), |_| Some("shop".into()))
            .wait(self.wait)
            .store_request(|parts, _| parts.uri.path()[1..].into());
        let status = StatusCode::from_u16(self.inner_timeout_status.unwrap_or(408)).expect("valid");
        let stack = ServiceBuilder::new()
            .layer(if self.resumes { layer.resume() } else { layer })
            .layer(TimeoutLayer::with_status_code(status, self.inner_timeout()))
            .service(handler);
        let request = Request::post(format!("/{}", script.is_other_request))
            .header("idempotency-key", script.key)
            .body(Body::default());
        let Ok(response) = stack.oneshot(request.expect("a valid request")).await;
        let replayed = response.headers().contains_key("idempotent-replayed");
        if !matches!(response.status().as_u16(), 201 | 402) {
            assert!(!replayed, "a {} was stored", response.status());
            return None;
        }
        let body = response.into_body().collect().await.expect("in memory").to_bytes();
        let receipt = serde_json::from_slice(&body).expect("a receipt");
        Some((receipt, if replayed { Delivery::Replay } else { Delivery::First }))
    }
}
