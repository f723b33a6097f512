//! The options for what is stored of a response, and for how refusals are rendered.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, response};

use crate::layer::IdempotencyLayer;
use crate::response::body::BoxError;
use crate::response::disposition::Disposition;
use crate::response::problem::Problem;

impl IdempotencyLayer {
    /// Decides what responses mean for their keys, in place of the table of [`Disposition::of`]. A
    /// [`Disposition`] in a response's extensions overrides it, and a step whose outcome is unknown
    /// keeps it from storing a failure. For gRPC, `grpc-status` is among the headers.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// use onceward_http::Disposition;
    ///
    /// let layer = layer.classify(|parts| match parts.status {
    ///     StatusCode::CONFLICT => Disposition::Release,
    ///     status => Disposition::of(status),
    /// });
    /// let app = Router::new().route("/", post(async || StatusCode::CONFLICT)).layer(layer);
    ///
    /// send(&app, post_with_key("k1"), "").await;
    /// assert!(!is_replay(&send(&app, post_with_key("k1"), "").await));
    /// # Ok(()) }
    /// ```
    pub fn classify(
        self,
        classify: impl Fn(&response::Parts) -> Disposition + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.classify = Some(Arc::new(classify)))
    }

    /// Stores only these headers, and those that say how to read the body: `Content-*` and
    /// `grpc-*`. Trailers count as headers.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let handler = async || ([("location", "/orders/1"), ("x-trace", "abc")], "ordered");
    /// let app = Router::new().route("/", post(handler)).layer(layer.store_headers([header::LOCATION]));
    ///
    /// send(&app, post_with_key("k1"), "").await;
    /// let replay = send(&app, post_with_key("k1"), "").await;
    /// assert!(replay.headers().contains_key("location") && !replay.headers().contains_key("x-trace"));
    /// # Ok(()) }
    /// ```
    pub fn store_headers(self, headers: impl IntoIterator<Item = HeaderName>) -> Self {
        self.with(|settings| settings.stored_headers.only = Some(headers.into_iter().collect()))
    }

    /// Leaves these headers out of what is stored. The first client still gets them.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.drop_headers([HeaderName::from_static("x-trace")]);
    /// let app = Router::new().route("/", post(async || [("x-trace", "abc")])).layer(layer);
    ///
    /// assert!(send(&app, post_with_key("k1"), "").await.headers().contains_key("x-trace"));
    /// assert!(!send(&app, post_with_key("k1"), "").await.headers().contains_key("x-trace"));
    /// # Ok(()) }
    /// ```
    pub fn drop_headers(self, headers: impl IntoIterator<Item = HeaderName>) -> Self {
        self.with(|settings| settings.stored_headers.dropped = headers.into_iter().collect())
    }

    /// Edits the copy of a response that is stored and replayed. The first client gets the original.
    ///
    /// If it fails or panics, the client gets 500, and the key is in doubt. Where `resume` or a
    /// reconciler would then do the work again, the key is finished with only the status.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.redact(|response| {
    ///     let mut card: serde_json::Value = serde_json::from_slice(response.body())?;
    ///     card["number"] = "redacted".into();
    ///     *response.body_mut() = card.to_string().into();
    ///     Ok(())
    /// });
    /// let app = Router::new().route("/", post(async || r#"{"number":"4242"}"#)).layer(layer);
    ///
    /// assert_eq!(send(&app, post_with_key("k1"), "").await.body(), r#"{"number":"4242"}"#);
    /// assert_eq!(send(&app, post_with_key("k1"), "").await.body(), r#"{"number":"redacted"}"#);
    /// # Ok(()) }
    /// ```
    pub fn redact(
        self,
        redact: impl Fn(&mut Response<Bytes>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.redact = Some(Arc::new(redact)))
    }

    /// Words the layer's refusals in your API's own error format.
    ///
    /// The hook gets the default response, with its status and headers, and changes what it likes.
    /// Its `Content-Type` is `application/json`, and its body is empty. It does not apply to gRPC.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.render_problems(|problem, response| {
    ///     let error = serde_json::json!({"code": problem.kind().code(), "retry": problem.is_retryable()});
    ///     *response.body_mut() = error.to_string().into();
    /// });
    /// let app = Router::new().route("/", post(async || "charged")).layer(layer);
    ///
    /// let refused = send(&app, Request::post("/"), "").await;
    /// assert_eq!(refused.status(), 400);
    /// assert_eq!(refused.body(), r#"{"code":"missing-key","retry":false}"#);
    /// # Ok(()) }
    /// ```
    pub fn render_problems(
        self,
        render: impl Fn(&Problem, &mut Response<Bytes>) + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.render = Some(Arc::new(render)))
    }

    /// The `WWW-Authenticate` header of the layer's 401, in place of `Bearer`.
    pub fn www_authenticate(self, challenge: HeaderValue) -> Self {
        self.with(|settings| settings.challenge = challenge)
    }

    /// Stores and replays `Set-Cookie`, which is left out by default.
    pub fn replay_cookies(self) -> Self {
        self.with(|settings| settings.stored_headers.has_cookies = true)
    }

    /// Where the service documents its keys, in place of `/docs/idempotency`. Each problem's `type`
    /// is this URL with a fragment.
    pub fn documentation_url(self, url: impl Into<String>) -> Self {
        self.with(|settings| settings.documentation_url = url.into())
    }
}
