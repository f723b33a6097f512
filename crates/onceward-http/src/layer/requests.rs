//! The options for where a request's key is, and for what makes two requests the same.

use std::sync::Arc;

use http::{HeaderName, request};
use onceward::Fingerprint;

use crate::layer::IdempotencyLayer;
use crate::request::fields::{Fields, Pointers};
use crate::response::body::BoxError;

impl IdempotencyLayer {
    /// The header that carries the key, in place of `Idempotency-Key`.
    pub fn header(self, header: HeaderName) -> Self {
        self.with(|it| (it.header, it.header_alias, it.key_from) = (header, None, None))
    }

    /// Takes the key from anywhere in the request or its body, in place of a header. `Ok(None)`
    /// means that there is none, and an error gives 500.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.key_from(|_parts, body| {
    ///     let event = serde_json::from_slice(body).unwrap_or(serde_json::Value::Null);
    ///     Ok(event["id"].as_str().map(String::from))
    /// });
    /// let app = Router::new().route("/", post(async || "handled")).layer(layer);
    ///
    /// assert!(!is_replay(&send(&app, Request::post("/"), r#"{"id":"evt_1"}"#).await));
    /// assert!(is_replay(&send(&app, Request::post("/"), r#"{"id":"evt_1"}"#).await));
    /// assert_eq!(send(&app, Request::post("/"), "{}").await.status(), 400);
    /// # Ok(()) }
    /// ```
    pub fn key_from(
        self,
        key: impl Fn(&request::Parts, &[u8]) -> Result<Option<String>, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.key_from = Some(Arc::new(key)))
    }

    /// Stores each key as `prefix:key`, so that two handlers of one event each run once.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let app = Router::new()
    ///     .route("/ship", post(async || "shipped").layer(layer.clone().key_prefix("ship")))
    ///     .route("/mail", post(async || "mailed").layer(layer.key_prefix("mail")));
    ///
    /// assert_eq!(send(&app, post_with_key("evt_1").uri("/ship"), "").await.body(), "shipped");
    /// assert_eq!(send(&app, post_with_key("evt_1").uri("/mail"), "").await.body(), "mailed");
    /// assert!(store.tenant("acct_42")?.get("ship:evt_1").await?.is_some());
    /// # Ok(()) }
    /// ```
    pub fn key_prefix(self, prefix: impl Into<String>) -> Self {
        self.with(|settings| settings.key_prefix = Some(prefix.into()))
    }

    /// The longest key, in place of 255 characters. The store's own limit holds too.
    pub fn max_key_length(self, characters: usize) -> Self {
        self.with(|settings| settings.key_length_max = characters)
    }

    /// Lets requests without a key pass through, unprotected, where they would get 400.
    pub fn key_optional(self) -> Self {
        self.key_optional_if(|_| true)
    }

    /// [`key_optional`](Self::key_optional) for some routes.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.key_optional_if(|parts| parts.uri.path() == "/search");
    /// let app = Router::new().fallback(async || "done").layer(layer);
    ///
    /// assert_eq!(send(&app, Request::post("/search"), "").await.status(), 200);
    /// assert_eq!(send(&app, Request::post("/charges"), "").await.status(), 400);
    /// # Ok(()) }
    /// ```
    pub fn key_optional_if(
        self,
        optional: impl Fn(&request::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.key_optional = Arc::new(optional))
    }

    /// Supplies the whole fingerprint from a request and its body, in place of
    /// [`request_fingerprint`](crate::request_fingerprint). It may be called more than once.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.fingerprint(|_parts, body| onceward::Fingerprint::of(body.to_ascii_lowercase()));
    /// let app = Router::new().route("/", post(async || "charged")).layer(layer);
    ///
    /// send(&app, post_with_key("k1"), "PAY").await;
    /// assert!(is_replay(&send(&app, post_with_key("k1"), "pay").await));
    /// # Ok(()) }
    /// ```
    pub fn fingerprint(
        self,
        fingerprint: impl Fn(&request::Parts, &[u8]) -> Fingerprint + Send + Sync + 'static,
    ) -> Self {
        self.with(|settings| settings.fingerprint = Some(Arc::new(fingerprint)))
    }

    fn with_fields(self, fields: Fields) -> Self {
        self.with(|settings| (settings.fields, settings.fingerprint) = (fields, None))
    }

    /// Leaves these fields of the body, and all inside them, out of the default fingerprint.
    ///
    /// Each is a JSON Pointer (RFC 6901), in which `*` stands for any name or index. In a form,
    /// `/meta/sent_at` is the field `meta[sent_at]`. A pointer that does not start with `/` gives
    /// every request a 500. Of this option, [`fingerprint_only`](Self::fingerprint_only)
    /// and `fingerprint`, the last one holds.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.fingerprint_without(["/items/*/trace"]);
    /// let app = Router::new().route("/", post(async || "charged")).layer(layer);
    ///
    /// let order = async |body| send(&app, post_with_key("k1"), body).await;
    /// order(r#"{"items":[{"id":7,"trace":"a"}]}"#).await;
    /// assert!(is_replay(&order(r#"{"items":[{"id":7,"trace":"b"}]}"#).await));
    /// assert_eq!(order(r#"{"items":[{"id":8,"trace":"a"}]}"#).await.status(), 422);
    /// # Ok(()) }
    /// ```
    pub fn fingerprint_without(self, pointers: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.with_fields(Pointers::parse(pointers).map_or(Fields::Invalid, Fields::Without))
    }

    /// Counts only these fields of the body, which are written as for
    /// [`fingerprint_without`](Self::fingerprint_without). Requests that differ in any other field
    /// get each other's response. A body that is neither JSON nor a form counts whole.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.fingerprint_only(["/charge/amount"]);
    /// let app = Router::new().route("/", post(async || "charged")).layer(layer);
    ///
    /// let charge = async |body| send(&app, post_with_key("k1"), body).await;
    /// charge(r#"{"charge":{"amount":10,"note":"a"}}"#).await;
    /// assert!(is_replay(&charge(r#"{"charge":{"amount":10},"try":2}"#).await));
    /// assert_eq!(charge(r#"{"charge":{"amount":20}}"#).await.status(), 422);
    /// # Ok(()) }
    /// ```
    pub fn fingerprint_only(self, pointers: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.with_fields(Pointers::parse(pointers).map_or(Fields::Invalid, Fields::Only))
    }

    /// Stores what the hook returns with each claim, until its request is finished, for a worker of
    /// your own. What that stores with [`encode_response`](crate::encode_response) does not pass
    /// through [`redact`](Self::redact), so prefer [`keep_requests`](Self::keep_requests). Of the two,
    /// the last one holds.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.store_request(|_parts, body| body.to_vec());
    /// let app = Router::new().route("/", post(async || StatusCode::GATEWAY_TIMEOUT)).layer(layer);
    ///
    /// send(&app, post_with_key("k1"), r#"{"amount":10}"#).await;
    /// let in_doubt = store.tenant("acct_42")?.get("k1").await?.unwrap();
    /// assert_eq!(in_doubt.request().unwrap(), br#"{"amount":10}"#);
    /// # Ok(()) }
    /// ```
    pub fn store_request(
        self,
        request: impl Fn(&request::Parts, &[u8]) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        self.with(|it| {
            it.store_request = Some(Arc::new(request));
            (it.kept_headers, it.answers_first) = (None, false);
        })
    }

    /// Counts these headers in the fingerprint too, whatever else it covers. `Host` is also read
    /// from the authority of an HTTP/2 request.
    ///
    /// ```
    #[doc = include_str!("example_start.txt")]
    /// let layer = layer.fingerprint_headers([header::HOST]);
    /// let app = Router::new().route("/", post(async || "charged")).layer(layer);
    ///
    /// send(&app, post_with_key("k1").header("Host", "live.example.com"), "").await;
    /// let other = send(&app, post_with_key("k1").header("Host", "test.example.com"), "").await;
    /// assert_eq!(other.status(), 422);
    /// # Ok(()) }
    /// ```
    pub fn fingerprint_headers(self, headers: impl IntoIterator<Item = HeaderName>) -> Self {
        let mut headers = Vec::from_iter(headers);
        headers.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        headers.dedup();
        self.with(|settings| settings.fingerprint_headers = headers)
    }
}
