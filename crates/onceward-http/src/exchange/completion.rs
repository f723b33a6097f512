//! A handler's way to commit its own data together with its response.

use std::fmt;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use onceward::{Claim, Error, ErrorKind, Result, SqlTransaction, Transaction};
use onceward_core::rules::{Conclusion, Report};
use parking_lot::Mutex;

use crate::exchange::result;
use crate::exchange::settings::Settings;
use crate::response::body::{Body, BoxError, Tail};
use crate::response::disposition::report_of;

/// Holds a request's claim until the handler takes it, or has returned.
pub(crate) type ClaimSlot = Mutex<Option<Claim>>;

/// Commits a handler's own data and its response in one transaction, so that the effect happens
/// exactly once. The layer puts it in the extensions of each request that has a key.
///
/// Retries replay the response as it is given here, so return it unchanged. It is stored whatever
/// its status, and its body must be in memory and within
/// [`max_response_bytes`](crate::IdempotencyLayer::max_response_bytes).
///
/// After an error nothing is committed, unless it [may have been](Error::may_have_committed), and
/// the layer stores nothing either. If all the handler's effects are in the transaction, turn on
/// [`resume`](crate::IdempotencyLayer::resume): a retry after an error or a crash then runs it again.
///
/// ```
/// use axum::response::IntoResponse;
/// use axum::{Extension, Router, body::Body, http::{Request, StatusCode}, routing::post};
/// use onceward_http::{Completion, IdempotencyLayer};
/// use tower::ServiceExt;
///
/// async fn open_account(Extension(completion): Extension<Completion>) -> impl IntoResponse {
///     let committed = completion.commit_with(|tables| {
///         tables.put("accounts", "alice", "100")?;
///         Ok::<_, onceward::Error>((StatusCode::CREATED, "opened").into_response())
///     });
///     committed.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let store = onceward::Store::in_memory()?;
/// let layer = IdempotencyLayer::new(store.clone(), |_| Some("bank".to_owned())).resume();
/// let app = Router::new().route("/accounts", post(open_account)).layer(layer);
///
/// let open = || Request::post("/accounts").header("Idempotency-Key", "k1").body(Body::empty());
/// assert_eq!(app.clone().oneshot(open()?).await?.status(), 201);
/// assert_eq!(app.oneshot(open()?).await?.headers()["Idempotent-Replayed"], "true");
/// assert_eq!(store.tenant("bank")?.table("accounts").get("alice").await?, Some(b"100".to_vec()));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Completion {
    /// The settings of the layer that holds the claim.
    pub(crate) settings: Arc<Settings>,
    /// Weak, so that a value that the handler keeps cannot keep the claim open.
    pub(crate) claim: Weak<ClaimSlot>,
}

/// A response, and the result that replays it.
struct Encoded {
    response: Response<Body>,
    result: Vec<u8>,
    is_success: bool,
}

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.result
    }
}

impl Completion {
    /// Stores `response` in a transaction of sqlx or tokio-postgres, commits it, and gives the
    /// response back. The example `orders` of `onceward-sqlx` shows it in a service.
    ///
    /// # Errors
    /// Those of [`Claim::complete_and_commit`]. A second call gets
    /// [`ClaimLost`](ErrorKind::ClaimLost), and a streamed body or a failed redaction
    /// [`InvalidInput`](ErrorKind::InvalidInput).
    pub async fn commit<Driver, B>(
        &self,
        transaction: impl SqlTransaction<Driver>,
        response: Response<B>,
    ) -> Result<Response<Body>>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let claim = self.take_claim()?;
        let Encoded { response, result, is_success } =
            encode(&self.settings, response.map(Body::new))?;
        match is_success {
            true => claim.complete_and_commit(transaction, result).await?,
            false => claim.fail_and_commit(transaction, result).await?,
        }
        Ok(response)
    }

    /// On an embedded store, commits the closure's writes to the tenant's tables together with the
    /// response that it returns, and gives that response back.
    ///
    /// # Errors
    /// The closure's, those of [`Claim::complete_with`], and the last two of
    /// [`commit`](Self::commit).
    pub async fn commit_with<B, E>(
        &self,
        closure: impl FnOnce(&mut Transaction<'_>) -> Result<Response<B>, E> + Send + 'static,
    ) -> Result<Response<Body>, E>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let settings = self.settings.clone();
        let committed = self.take_claim()?.complete_with(move |tables| {
            let encoded = encode(&settings, closure(tables)?.map(Body::new))?;
            if !encoded.is_success {
                tables.mark_failed();
            }
            Ok::<_, E>(encoded)
        });
        Ok(committed.await?.response)
    }

    fn take_claim(&self) -> Result<Claim> {
        self.claim.upgrade().and_then(|slot| slot.lock().take()).ok_or_else(|| {
            let message =
                "the request's claim is over: it was committed before, or the handler returned";
            Error::new(ErrorKind::ClaimLost, message)
        })
    }
}

fn encode(settings: &Settings, response: Response<Body>) -> Result<Encoded> {
    let (parts, body) = response.into_parts();
    let limit = result::body_bytes_max(settings);
    // A streamed body is refused, because the transaction would stay open until the stream ends.
    let body =
        body.buffer(limit).now_or_never().filter(|body| !matches!(body.tail, Tail::Broken(_)));
    let body = body.ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, "a response that is committed must be in memory")
    })?;
    let result = result::encode(settings, &parts, &body).map_err(|error| {
        Error::new(ErrorKind::InvalidInput, format!("cannot redact the response: {error}"))
    })?;
    let result = result.ok_or_else(|| {
        Error::new(ErrorKind::TooLarge, format!("the response is over the limit of {limit} bytes"))
    })?;
    let conclusion = result::chosen_conclusion(settings, &parts, false);
    let is_success = conclusion
        .map_or(report_of(parts.status) == Report::Success, |it| it == Conclusion::Completed);
    Ok(Encoded { response: Response::from_parts(parts, body), result, is_success })
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
