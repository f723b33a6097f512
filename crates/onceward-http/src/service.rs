use std::fmt;
use std::future::{Pending, poll_fn};
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use tower_service::Service;

use crate::background::Cost;
use crate::body::{Body, BoxError};
use crate::completion::{ClaimSlot, Completion};
use crate::disposition::Observed;
use crate::exchange::Admitted;
use crate::future::ResponseFuture;
use crate::layer::Settings;
use crate::problem::Problem;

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
        let Some(key) = self.settings.key(&parts).transpose() else {
            let passed = self.inner.call(Request::from_parts(parts, body));
            return ResponseFuture::new::<_, Pending<_>>(passed.map(|response| {
                ControlFlow::Break(response.map(|response| response.map(Body::new)))
            }));
        };
        // The clone may not be ready, so it stays and the original goes.
        let clone = self.inner.clone();
        let (mut inner, settings) =
            (std::mem::replace(&mut self.inner, clone), self.settings.clone());
        ResponseFuture::new(async move {
            let (claim, body) = match settings.admit(key, &parts, Body::new(body)).await {
                Ok(Admitted::Run(claim, body)) => (claim, body),
                Ok(Admitted::Replay(response)) => return ControlFlow::Break(Ok(response)),
                Err(problem) => return ControlFlow::Break(Ok(settings.refuse(problem))),
            };
            parts.extensions.insert(onceward::internal::attempt(&claim));
            let slot = Arc::new(ClaimSlot::new(Some(claim)));
            let claim = Arc::downgrade(&slot);
            parts.extensions.insert(Completion { settings: settings.clone(), claim });
            let cost = Cost { background: settings.background.clone(), request_bytes: body.len() };
            let on_panic = settings.clone();
            // Each path that stores nothing and releases nothing drops the claim, which abandons it.
            let run = async move {
                let mut observed = Observed::of_request(&parts, &body);
                let response = {
                    let mut handler = pin!(inner.call(Request::from_parts(parts, body.into())));
                    poll_fn(|context| {
                        let polled = handler.as_mut().poll(context);
                        observed.waited |= polled.is_pending();
                        polled
                    })
                    .await?
                };
                let (parts, body) = response.into_parts();
                let (unsettled, body) = (slot.lock().take(), Body::new(body));
                let body = match unsettled {
                    Some(claim) => settings.settle(claim, observed, &parts, body).await,
                    None => body,
                };
                Ok(Response::from_parts(parts, body))
            };
            let run = AssertUnwindSafe(run).catch_unwind().map(move |ran| {
                ran.unwrap_or_else(|_panic| Ok(on_panic.refuse(Problem::OutcomeUnknown)))
            });
            ControlFlow::Continue((run, cost))
        })
    }
}

impl<S> fmt::Debug for Idempotency<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").finish_non_exhaustive()
    }
}
