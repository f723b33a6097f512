//! The tower layer and its options. The options for requests and for responses have a file each.

pub(crate) mod future;
pub(crate) mod reconciler;
mod requests;
mod responses;
mod scope;
pub(crate) mod service;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, Method, request};
use onceward::Store;

use crate::exchange::settings::{Protocol, Settings};
use crate::layer::service::Idempotency;
use crate::request::fields::Fields;

/// Senders retry for days, and some let an operator resend an event for a month.
const WEBHOOK_TTL: Duration = Duration::from_secs(30 * 86_400);
/// This is below the time-outs of common senders, the shortest of which is Slack's 3 seconds.
const WEBHOOK_WAIT: Duration = Duration::from_secs(2);
const _: () = assert!(WEBHOOK_WAIT.as_secs() < 3);

/// Makes a service's requests safe to retry. See the [crate](crate) for the rules.
///
/// ```
/// use std::time::Duration;
/// use onceward_http::IdempotencyLayer;
///
/// #[derive(Clone)]
/// struct Account(String); // put there by your authentication layer
///
/// let store = onceward::Store::in_memory()?;
/// let layer = IdempotencyLayer::new(store, |parts| Some(parts.extensions.get::<Account>()?.0.clone()))
///     .wait(Duration::from_secs(5))
///     .key_optional_if(|parts| parts.uri.path() == "/search")
///     .documentation_url("https://api.example.com/docs/idempotency");
/// let app: axum::Router = axum::Router::new().layer(layer);
/// # Ok::<(), onceward::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct IdempotencyLayer(pub(crate) Arc<Settings>);

impl IdempotencyLayer {
    /// `tenant` names the account that a request's key belongs to. Take it from the request's
    /// verified credentials: whoever can name a tenant can replay its responses. `None` gives 401.
    pub fn new(
        store: Store,
        tenant: impl Fn(&request::Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Settings::new(store, Arc::new(tenant))))
    }

    /// A layer for the webhooks of one `sender`, which is the tenant of their keys. Check each
    /// delivery's signature outside this layer, or anyone could use up an event's id.
    ///
    /// - The key is the `Webhook-Id` or `Svix-Id` header. For another, add [`header`](Self::header),
    ///   and for an id in the body [`key_from`](Self::key_from).
    /// - Deliveries of one id to one path are the same event, whatever else differs.
    /// - Once a delivery has got a 2xx, every later one gets it too, for 30 days. One that arrives
    ///   while the handler runs waits up to 2 seconds for that, and then gets 503.
    /// - After a crash, a panic, a 408, a 504 or a step that has not ended, the event is in doubt, and
    ///   deliveries get 500 until it is settled. If the handler commits its effects through
    ///   [`Completion`](crate::Completion), or makes them in steps, turn on [`resume`](Self::resume).
    /// - Any other answer asks for another delivery, which runs the handler as a later
    ///   [`Attempt`](onceward::Attempt).
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let handler = async |axum::Extension(attempt): axum::Extension<onceward::Attempt>| {
    ///     if attempt.number() == 1 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
    /// };
    /// let app = Router::new().route("/", post(handler)).layer(IdempotencyLayer::webhook(store, "shop"));
    ///
    /// let delivery = || Request::post("/").header("Webhook-Id", "msg_1");
    /// assert_eq!(send(&app, delivery(), r#"{"try":1}"#).await.status(), 500);
    /// assert_eq!(send(&app, delivery(), r#"{"try":2}"#).await.status(), 200);
    /// assert!(is_replay(&send(&app, delivery(), r#"{"try":3}"#).await));
    /// # Ok(()) }
    /// ```
    pub fn webhook(store: Store, sender: impl Into<String>) -> Self {
        let sender = sender.into();
        let tenant = sender.clone();
        Self::new(store, move |_| Some(tenant.clone()))
            .header(HeaderName::from_static("webhook-id"))
            .ttl(WEBHOOK_TTL)
            .wait(WEBHOOK_WAIT)
            .with(|settings| {
                settings.header_alias = Some(HeaderName::from_static("svix-id"));
                (settings.protocol, settings.sender) = (Protocol::Webhook, Some(sender));
                settings.fields = Fields::PathOnly;
            })
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// The methods that need a key. All others then pass through, with a key or without. By default
    /// POST and PATCH need one, and PUT and DELETE honour one that is sent.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        let methods = methods.into_iter().collect();
        self.with(|it| (it.methods, it.methods_with_optional_key) = (methods, Vec::new()))
    }

    /// Has a duplicate wait this long for the first request's response before it gets 409.
    pub fn wait(self, wait: Duration) -> Self {
        self.with(|settings| settings.wait = wait)
    }

    /// How long responses are kept, in place of the tenant's TTL.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.with(|settings| settings.ttl = Some(ttl))
    }

    /// Treats a handler as vanished after this long. See [`onceward::ClaimOp::lease`].
    pub fn lease(self, lease: Duration) -> Self {
        self.with(|settings| settings.lease = Some(lease))
    }

    /// Runs the handler for a retry of a key in doubt, where the default is 500. Only for
    /// handlers that read their [`onceward::Attempt`] and find out what the earlier one did.
    pub fn resume(self) -> Self {
        self.with(|settings| settings.resume = true)
    }

    /// The largest request body, in place of 2 MiB. It is held in memory.
    pub fn max_request_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.request_bytes_max = bytes)
    }

    /// The largest response body that is stored. The store's own limit, which has room for a body
    /// of 1 MiB by default, holds too. A larger response reaches the first client only.
    pub fn max_response_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.response_bytes_max = bytes)
    }

    /// Limits the handlers that go on after their clients have left, in place of 128 MiB. Each
    /// counts as its request body plus the size of recent responses, and as 16 KiB at least. At the
    /// limit new keys get 503, while replays go on.
    pub fn max_background_bytes(self, bytes: usize) -> Self {
        self.with(|settings| settings.background_bytes_max = bytes)
    }

    /// Runs the handler without a claim for these requests while the store is down, where the
    /// default is 503. **A retry may then run it again**, so choose only routes where that is
    /// cheaper than refusing.
    ///
    /// Each such request is logged, is counted in [`Stats::unprotected`](onceward::Stats::unprotected),
    /// and gets the response header `Idempotency-Unprotected: true`. Its handler finds no
    /// [`Attempt`](onceward::Attempt) or [`Completion`](crate::Completion). A quota, a damaged
    /// record and a store that was closed on purpose still refuse.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// # let store = onceward::Store::in_memory()?;
    /// # onceward::internal::engine(&store)?.stop(onceward::Error::new(onceward::ErrorKind::Io, "no disk"));
    /// # let layer = IdempotencyLayer::new(store, |_| Some("acct_42".to_owned()));
    /// // This layer's store is down.
    /// let layer = layer.run_unprotected_if(|parts| parts.uri.path() == "/likes");
    /// let app = Router::new().fallback(async || "done").layer(layer);
    ///
    /// let liked = send(&app, post_with_key("k1").uri("/likes"), "").await;
    /// assert_eq!(liked.headers()["Idempotency-Unprotected"], "true");
    /// assert_eq!(send(&app, post_with_key("k2").uri("/charges"), "").await.status(), 503);
    /// # Ok(()) }
    /// ```
    pub fn run_unprotected_if(
        self,
        may_run: impl Fn(&request::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.may_run_unprotected = Some(Arc::new(may_run)))
    }
}

impl<S> tower_layer::Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Idempotency<S> {
        Idempotency { inner, settings: self.0.clone() }
    }
}

impl fmt::Debug for IdempotencyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer").finish_non_exhaustive()
    }
}
