//! Between actix-web's types and those of the `http` crate.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll};

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest};
use actix_web::{HttpResponse, http as actix_http};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, Version, request};
use http_body::{Frame, SizeHint};
use onceward_http::{Body, Disposition};
use send_wrapper::SendWrapper;

type BoxError = Box<dyn Error + Send + Sync>;

fn headers(from: &actix_http::header::HeaderMap) -> Result<HeaderMap, http::Error> {
    let mut headers = HeaderMap::new();
    for (name, value) in from {
        headers.try_append(
            HeaderName::try_from(name.as_str())?,
            HeaderValue::from_bytes(value.as_bytes())?,
        )?;
    }
    Ok(headers)
}

pub(crate) fn request_parts(request: &ServiceRequest) -> Result<request::Parts, http::Error> {
    let version = match request.version() {
        actix_http::Version::HTTP_10 => Version::HTTP_10,
        actix_http::Version::HTTP_2 => Version::HTTP_2,
        _ => Version::HTTP_11,
    };
    let head = Request::builder().method(request.method().as_str()).uri(request.uri().to_string());
    let (mut parts, ()) = head.version(version).body(())?.into_parts();
    parts.headers = headers(request.headers())?;
    Ok(parts)
}

pub(crate) fn request_body(payload: Payload) -> Body {
    Body::new(WorkerBody(SendWrapper::new(actix_web::body::BodyStream::new(payload).boxed())))
}

pub(crate) fn from_response(
    head: &HttpResponse<()>,
    body: BoxBody,
) -> Result<Response<Body>, http::Error> {
    let mut response = Response::new(Body::new(WorkerBody(SendWrapper::new(body))));
    *response.status_mut() = StatusCode::from_u16(head.status().as_u16())?;
    *response.headers_mut() = headers(head.headers())?;
    if let Some(&disposition) = head.extensions().get::<Disposition>() {
        response.extensions_mut().insert(disposition);
    }
    Ok(response)
}

/// Turns the response that a [`Completion`](crate::Completion) gives back into actix-web's type.
pub fn into_response(response: Response<Body>) -> HttpResponse {
    onto(HttpResponse::with_body(actix_http::StatusCode::OK, ()), response)
}

/// Gives `head` the status, headers and body of `response`. It keeps its extensions and its error.
pub(crate) fn onto(mut head: HttpResponse<()>, response: Response<Body>) -> HttpResponse {
    let (parts, body) = response.into_parts();
    // Both versions of `http` accept the same statuses, names and values.
    *head.status_mut() =
        parts.status.as_u16().try_into().unwrap_or(actix_http::StatusCode::INTERNAL_SERVER_ERROR);
    head.headers_mut().clear();
    for (name, value) in &parts.headers {
        if let (Ok(name), Ok(value)) = (name.as_str().try_into(), value.as_bytes().try_into()) {
            head.headers_mut().append(name, value);
        }
    }
    if let Some(&disposition) = parts.extensions.get::<Disposition>() {
        head.extensions_mut().insert(disposition);
    }
    head.set_body(BoxBody::new(LayerBody(body)))
}

/// A body of actix-web, which is not `Send`. The layer asks for `Send`, but a request never leaves
/// its worker's thread, and the wrapper checks that.
struct WorkerBody(SendWrapper<BoxBody>);

impl http_body::Body for WorkerBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let chunk = Pin::new(&mut *self.0).poll_next(context);
        chunk.map_ok(Frame::data).map_err(|error| error.to_string().into())
    }

    fn size_hint(&self) -> SizeHint {
        match self.0.size() {
            BodySize::None => SizeHint::with_exact(0),
            BodySize::Sized(bytes) => SizeHint::with_exact(bytes),
            BodySize::Stream => SizeHint::new(),
        }
    }
}

/// A body of the layer. actix-web sends no trailers.
struct LayerBody(Body);

impl MessageBody for LayerBody {
    type Error = Box<dyn Error>;

    fn size(&self) -> BodySize {
        http_body::Body::size_hint(&self.0).exact().map_or(BodySize::Stream, BodySize::Sized)
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        http_body::Body::poll_frame(Pin::new(&mut self.0), context).map(|frame| match frame? {
            Ok(frame) => frame.into_data().ok().map(Ok),
            Err(error) => Some(Err(error as Self::Error)),
        })
    }
}
