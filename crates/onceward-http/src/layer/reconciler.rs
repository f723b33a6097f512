//! Finishing requests that were cut short, by sending them through their routes again.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, Request, Response, request};
use onceward::{Claim, Record, Store, Work, internal};
use onceward_core::callback::contain;
use tokio::task::JoinHandle;
use tower_service::Service;

use crate::exchange::handover::Handover;
use crate::exchange::settings::Protocol;
use crate::layer::IdempotencyLayer;
use crate::layer::scope::Scope;
use crate::request::kept::KeptRequest;
use crate::response::body::Body;

/// A lease would free a place too, but the next attempt could then run beside a slow handler.
const COUNTED_TIME_MAX: Duration = Duration::from_secs(300);

type Identify = Arc<dyn Fn(&str, &mut request::Parts) + Send + Sync>;

impl IdempotencyLayer {
    /// Stores each request with its claim until it is finished, so that the layer's
    /// [`reconciler`](Self::reconciler) can finish one that is cut short. **Some process must run that
    /// reconciler**, because a retry is told to come back for as long as it has attempts left.
    ///
    /// It keeps the method, the path, the query, the body, the key, the
    /// [`fingerprint_headers`](Self::fingerprint_headers), and `Accept`, `Accept-Language`,
    /// `Content-Encoding`, `Content-Length`, `Content-Type` and `Host`. It keeps no credential or cookie
    /// unless you [name](Self::keep_request_headers) it. A request gets 413 unless it fits the store's limit
    /// on results, with a 32nd of that left for its steps.
    pub fn keep_requests(self) -> Self {
        self.keep_request_headers([])
    }

    /// [`keep_requests`](Self::keep_requests), with these headers too. Name each that your handlers read.
    pub fn keep_request_headers(self, headers: impl IntoIterator<Item = HeaderName>) -> Self {
        self.with(|settings| settings.kept_headers.get_or_insert_default().extend(headers))
    }

    /// Answers a [webhook](Self::webhook) with 200 as soon as its request is durable, and runs the
    /// handler afterwards. It turns [`keep_requests`](Self::keep_requests) on. If the handler is cut
    /// short or gives no 2xx, the [`reconciler`](Self::reconciler) runs it again.
    ///
    /// It does nothing for a layer that is not a webhook's.
    pub fn answer_first(self) -> Self {
        match self.0.protocol {
            Protocol::Webhook => {
                self.keep_requests().with(|settings| settings.answers_first = true)
            }
            _ => self,
        }
    }

    /// A reconciler that sends each [kept request](Self::keep_requests) whose key is in doubt through
    /// `routes` again. The same handler then finishes it, under the same `classify`, `redact` and
    /// rules for headers. Make the handler's effects in [steps](onceward::Attempt::step).
    ///
    /// `routes` must hold this layer, and have the paths that clients use. Leave out what lies
    /// outside the layer, such as authentication, and use [`identify`](Reconciler::identify) in its
    /// place. A webhook's reconciler takes the keys of all its sender's layers. Any other takes those of all
    /// the store's other layers. So give it all their routes.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// use std::time::Duration;
    /// use axum::Extension;
    ///
    /// #[derive(Clone)]
    /// struct Account(String);
    ///
    /// async fn charge(attempt: Extension<onceward::Attempt>, account: Extension<Account>) -> Result<String, StatusCode> {
    ///     let is_up = attempt.number() > 1;
    ///     let charged = attempt.step("charge", async |_key| if is_up { Ok(()) } else { Err("down".into()) });
    ///     charged.await.map(|()| format!("charged {}", account.0.0)).map_err(|_| StatusCode::BAD_GATEWAY)
    /// }
    ///
    /// let layer = layer.keep_requests();
    /// let routes = Router::new().route("/", post(charge)).route_layer(layer.clone());
    /// let app = routes.clone().layer(Extension(Account("acct_42".into()))); // your authentication
    /// assert_eq!(send(&app, post_with_key("k1"), "").await.status(), 502);
    /// assert_eq!(send(&app, post_with_key("k1"), "").await.status(), 409);
    ///
    /// let reconciler = layer.reconciler(routes).backoff(Duration::ZERO, Duration::from_secs(60));
    /// reconciler.identify(|tenant, parts| _ = parts.extensions.insert(Account(tenant.into()))).spawn()?;
    /// while send(&app, post_with_key("k1"), "").await.status() == 409 {
    ///     tokio::time::sleep(Duration::from_millis(10)).await;
    /// }
    /// assert_eq!(send(&app, post_with_key("k1"), "").await.body(), "charged acct_42");
    /// # Ok(()) }
    /// ```
    pub fn reconciler<S>(&self, routes: S) -> Reconciler<S> {
        let (store, is_webhook) = (self.0.store.clone(), self.0.protocol == Protocol::Webhook);
        let keys = match &self.0.sender {
            Some(sender) => store.tenant(sender).map(|sender| sender.reconciler()),
            None => Ok(store.reconciler()),
        };
        let is_kept = move |record: &Record| {
            let request = record.request().and_then(KeptRequest::decode);
            request.is_some_and(|it| it.is_webhook == is_webhook)
        };
        let keys = keys.map(|keys| {
            let keys = self.0.lease.into_iter().fold(keys, onceward::Reconciler::lease);
            internal::count_claims_only_for(keys.only(is_kept), COUNTED_TIME_MAX)
        });
        let scope = Scope { store, sender: self.0.sender.clone() };
        Reconciler { scope, keys, routes, identify: Arc::new(|_, _| {}) }
    }
}

/// A reconciler for HTTP requests that has not started. See [`IdempotencyLayer::reconciler`].
#[must_use = "it does nothing until `spawn` is called"]
pub struct Reconciler<S> {
    scope: Scope,
    /// An error, which `spawn` returns, if a webhook's sender is no valid name of a tenant.
    keys: onceward::Result<onceward::Reconciler>,
    routes: S,
    identify: Identify,
}

impl<S> Reconciler<S> {
    /// Gives the request what your authentication would have, from the name of its tenant.
    pub fn identify(
        self,
        identify: impl Fn(&str, &mut request::Parts) + Send + Sync + 'static,
    ) -> Self {
        Self { identify: Arc::new(identify), ..self }
    }

    /// See [`onceward::Reconciler::max_attempts`].
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { keys: self.keys.map(|keys| keys.max_attempts(attempts)), ..self }
    }

    /// See [`onceward::Reconciler::backoff`].
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { keys: self.keys.map(|keys| keys.backoff(first, longest)), ..self }
    }

    /// See [`onceward::Reconciler::interval`].
    pub fn interval(self, interval: Duration) -> Self {
        Self { keys: self.keys.map(|keys| keys.interval(interval)), ..self }
    }

    /// See [`onceward::Reconciler::concurrency`]. A request that has run for five minutes no longer
    /// counts, so that handlers which hang do not keep it from other keys.
    pub fn concurrency(self, requests: usize) -> Self {
        Self { keys: self.keys.map(|keys| keys.concurrency(requests)), ..self }
    }

    /// Starts it. It logs what fails, and runs until the store is closed, which waits for its requests.
    ///
    /// # Errors
    /// [`InvalidInput`](onceward::ErrorKind::InvalidInput) if a reconciler for the same keys is running
    /// on this store already, or if a webhook's sender is no valid name of a tenant.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn spawn<Out: 'static>(self) -> onceward::Result<JoinHandle<()>>
    where
        S: Service<Request<Body>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    {
        let mut keys = self.keys?;
        let scope = self.scope.register()?;
        Ok(tokio::spawn(async move {
            loop {
                match keys.next().await {
                    Ok(Work::Finish(claim)) => {
                        let (routes, identify) = (self.routes.clone(), self.identify.clone());
                        tokio::spawn(send_again(routes, identify, scope.store.clone(), claim));
                    }
                    Ok(Work::GivenUp(record)) => contain(|| {
                        tracing::error!(target: "onceward", ?record, "a request was given up, and needs an operator");
                    }),
                    Err(error) if error.store_stopped() => return,
                    Err(error) => {
                        contain(|| tracing::error!(target: "onceward", %error, "cannot reconcile"))
                    }
                }
            }
        }))
    }
}

/// Whatever goes wrong here drops the claim, which leaves the key in doubt for a later attempt.
async fn send_again<S, Out>(mut routes: S, identify: Identify, store: Store, claim: Claim)
where
    S: Service<Request<Body>, Response = Response<Out>>,
{
    let attempt = claim.as_attempt().clone();
    let Some(Ok(request)) =
        attempt.request().and_then(KeptRequest::decode).map(|it| it.to_request())
    else {
        return;
    };
    let ((mut parts, body), handover) = (request.into_parts(), Handover::new(store, claim));
    identify(attempt.tenant(), &mut parts);
    parts.extensions.insert(handover.clone());
    let is_ready = poll_fn(|context| routes.poll_ready(context)).await.is_ok();
    let mut status = None;
    if is_ready {
        status =
            routes.call(Request::from_parts(parts, body.into())).await.ok().map(|it| it.status());
    }
    match handover.take() {
        Some(_unused) => contain(|| {
            tracing::error!(
                target: "onceward", ?attempt, ?status,
                "a kept request did not reach its layer: give the reconciler the routes with that layer, \
                 and without the authentication around it"
            )
        }),
        None => contain(
            || tracing::info!(target: "onceward", ?attempt, ?status, "a kept request was run again"),
        ),
    }
}

impl<S> fmt::Debug for Reconciler<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconciler").finish_non_exhaustive()
    }
}
