//! The adapter. The rules are in `onceward-http`.

use std::cell::Cell;
use std::fmt;
use std::future::{Ready, ready};
use std::rc::{Rc, Weak};

use actix_web::body::{BoxBody, MessageBody};
use actix_web::dev::{
    Extensions, Service, ServiceRequest, ServiceResponse, Transform, forward_ready,
};
use actix_web::error::{ErrorBadRequest, ErrorInternalServerError, InternalError};
use actix_web::{Error, HttpMessage};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use onceward::Attempt;
use onceward_http::internal::{Admission, Charge, Cost, Run, screen};
use onceward_http::{Completion, IdempotencyLayer};
use tracing::Instrument;

use crate::convert;

/// Makes an app's, a scope's or a resource's requests safe to retry. See the
/// [crate](crate) for an example.
#[derive(Clone)]
#[must_use]
pub struct Idempotency {
    options: IdempotencyLayer,
    copy_extensions: Vec<fn(&Extensions, &mut http::Extensions)>,
}

impl Idempotency {
    /// Middleware that acts as this layer does in axum.
    pub fn new(options: IdempotencyLayer) -> Self {
        // These two tell it of a claim that outer middleware holds.
        Self { options, copy_extensions: Vec::new() }
            .extension::<Attempt>()
            .extension::<Completion>()
    }

    /// Shows the request's extension of this type to the hooks, which see no other.
    pub fn extension<T: Clone + Send + Sync + 'static>(mut self) -> Self {
        self.copy_extensions.push(|from, to| {
            if let Some(value) = from.get::<T>() {
                to.insert(value.clone());
            }
        });
        self
    }
}

impl<S, B> Transform<S, ServiceRequest> for Idempotency
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<BoxBody>;
    type Error = Error;
    type Transform = IdempotencyService<S>;
    type InitError = ();
    type Future = Ready<Result<IdempotencyService<S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(IdempotencyService { inner: inner.into(), middleware: self.clone() }))
    }
}

/// The service that [`Idempotency`] makes.
pub struct IdempotencyService<S> {
    inner: Rc<S>,
    middleware: Idempotency,
}

impl<S, B> Service<ServiceRequest> for IdempotencyService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<BoxBody>;
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self::Response, Error>>;

    forward_ready!(inner);

    fn call(&self, mut request: ServiceRequest) -> Self::Future {
        let mut parts = match convert::request_parts(&request) {
            Ok(parts) => parts,
            Err(error) => return ready(Err(ErrorBadRequest(error))).boxed_local(),
        };
        for copy in &self.middleware.copy_extensions {
            copy(&request.extensions(), &mut parts.extensions);
        }
        let Some(screened) = screen(&self.middleware.options, &parts) else {
            return self
                .inner
                .call(request)
                .map_ok(ServiceResponse::map_into_boxed_body)
                .boxed_local();
        };
        let inner = self.inner.clone();
        Box::pin(async move {
            let body = convert::request_body(request.take_payload());
            let (run, body) = match screened.admit(&mut parts, body).await {
                Admission::Answer(response) => {
                    return Ok(request.into_response(convert::into_response(response)));
                }
                Admission::Run(run, body) => (run, body),
            };
            request.set_payload(body.into());
            let Some(cost) = run.cost_of_finishing() else {
                return finish(run, inner, request).await;
            };
            if let (Some(attempt), Some(completion)) =
                (parts.extensions.remove::<Attempt>(), parts.extensions.remove::<Completion>())
            {
                request.extensions_mut().insert(attempt);
                request.extensions_mut().insert(completion);
            }
            // A task of its own, so that a client that leaves cannot cancel the handler.
            let charge = Rc::default();
            let _client = Client { cost, charge: Rc::downgrade(&charge) };
            let task = finish(run, inner, request).inspect(move |_| drop(charge));
            actix_web::rt::spawn(task.in_current_span()).await.map_err(ErrorInternalServerError)?
        })
    }
}

/// When a request's client leaves, this counts its task as in the background until that ends.
struct Client {
    cost: Cost,
    charge: Weak<Cell<Option<Charge>>>,
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some(charge) = self.charge.upgrade() {
            charge.set(Some(self.cost.charge()));
        }
    }
}

async fn finish<S, B>(
    run: Run,
    inner: Rc<S>,
    request: ServiceRequest,
) -> Result<ServiceResponse, Error>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody + 'static,
{
    let mut answered = None;
    let handler = || async {
        let (request, response) = inner.call(request).await?.into_parts();
        // Unlike `into_parts`, this keeps the response's error for outer middleware to log.
        let mut body = BoxBody::new(());
        let head = response.map_body(|_, taken| body = taken.boxed());
        let response = convert::from_response(&head, body);
        answered = Some((request, head));
        response.map_err(ErrorInternalServerError)
    };
    let response = run.finish(handler).await?;
    match answered {
        Some((request, head)) => Ok(ServiceResponse::new(request, convert::onto(head, response))),
        // The request went down with the handler, and only an error can be answered without one.
        None => Err(InternalError::from_response(
            "the handler panicked",
            convert::into_response(response),
        )
        .into()),
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").finish_non_exhaustive()
    }
}

impl<S> fmt::Debug for IdempotencyService<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyService").finish_non_exhaustive()
    }
}
