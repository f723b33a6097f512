//! The adapter for tower.

use std::fmt;
use std::future::Pending;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use tower_service::Service;

use crate::exchange::admission::{self, Admission};
use crate::exchange::background::Cost;
use crate::exchange::settings::Settings;
use crate::layer::future::ResponseFuture;
use crate::response::body::{Body, BoxError};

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
    type Future = ResponseFuture<S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut parts, body) = request.into_parts();
        let Some(screened) = admission::screen(&self.settings, &parts) else {
            let passed = self.inner.call(Request::from_parts(parts, body));
            return ResponseFuture::new::<_, Pending<_>>(passed.map(|response| {
                ControlFlow::Break(response.map(|response| response.map(Body::new)))
            }));
        };
        // Only the original was polled until it was ready, so it serves this request, and the clone
        // takes its place.
        let clone = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, clone);
        ResponseFuture::new(async move {
            let (mut run, body) = match screened.admit(&mut parts, Body::new(body)).await {
                Admission::Answer(response) => return ControlFlow::Break(Ok(response)),
                Admission::Run(run, body) => (run, body),
            };
            let handler = move || {
                inner
                    .call(Request::from_parts(parts, body.into()))
                    .map_ok(|response| response.map(Body::new))
            };
            let cost = run.cost_of_finishing();
            if let Ok(runtime) = tokio::runtime::Handle::try_current()
                && run.answer_first()
            {
                let charge = cost.as_ref().map(Cost::charge);
                runtime.spawn(async { drop((run.finish(handler).await, charge)) });
                return ControlFlow::Break(Ok(Response::default()));
            }
            ControlFlow::Continue((run.finish(handler), cost))
        })
    }
}

impl<S> fmt::Debug for Idempotency<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").finish_non_exhaustive()
    }
}
