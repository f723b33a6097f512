use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{Request, Response};
use onceward::Attempt;
use tower_service::Service;

use crate::body::{Body, BoxError};
use crate::detach::Uncancellable;
use crate::exchange::Admitted;
use crate::layer::Settings;

/// The service that [`IdempotencyLayer`](crate::IdempotencyLayer) makes.
#[derive(Clone)]
pub struct Idempotency<S> {
    pub(crate) inner: S,
    pub(crate) settings: Arc<Settings>,
}

impl<S, In, Out> Service<Request<In>> for Idempotency<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send, Error: Send>,
    S: Clone + Send + 'static,
    In: http_body::Body<Data = Bytes, Error: Into<BoxError>> + From<Bytes> + Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut parts, body) = request.into_parts();
        // An outer copy of the layer holds the key already, and would be taken for a duplicate.
        let is_covered = parts.extensions.get::<Attempt>().is_some();
        let key = if is_covered { Ok(None) } else { self.settings.key(&parts) };
        let Some(key) = key.transpose() else {
            let passed = self.inner.call(Request::from_parts(parts, body));
            return Box::pin(passed.map_ok(|response| response.map(Body::new)));
        };
        // The clone may not be ready, so it stays and the original goes.
        let clone = self.inner.clone();
        let (mut inner, settings) =
            (std::mem::replace(&mut self.inner, clone), self.settings.clone());
        Box::pin(async move {
            let admitted = async { settings.admit(key?, &parts, Body::new(body)).await };
            let (claim, body) = match admitted.await {
                Ok(Admitted::Run(claim, body)) => (claim, body),
                Ok(Admitted::Replay(response)) => return Ok(response),
                Err(problem) => return Ok(problem.into_response(&settings.documentation_url)),
            };
            parts.extensions.insert(onceward::internal::attempt(&claim));
            let handler = async move {
                let response = inner.call(Request::from_parts(parts, body.into())).await?;
                Ok(response.map(Body::new))
            };
            Uncancellable::new(async move { settings.run(claim, handler).await }).await
        })
    }
}

impl<S> fmt::Debug for Idempotency<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").finish_non_exhaustive()
    }
}
