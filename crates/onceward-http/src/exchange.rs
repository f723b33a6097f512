//! One request's way: find its key, claim it, run the handler, store the response.

use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Response, request};
use onceward::internal::{self, Answer};
use onceward::{Claim, Outcome};

use crate::body::{Body, Tail};
use crate::layer::Settings;
use crate::problem::Problem;
use crate::{Disposition, key, stored};

pub(crate) enum Admitted {
    Run(Claim, Bytes),
    Replay(Response<Body>),
}

impl Settings {
    /// `None` if the request passes through.
    pub(crate) fn key(&self, parts: &request::Parts) -> Result<Option<String>, Problem> {
        if !self.methods.contains(&parts.method) {
            return Ok(None);
        }
        match key::from_headers(&parts.headers, &self.header, self.key_length_max)? {
            None if !(self.key_optional)(parts) => {
                Err(Problem::MissingKey(format!("This request needs the {} header.", self.header)))
            }
            key => Ok(key),
        }
    }

    pub(crate) async fn admit(
        &self,
        key: String,
        parts: &request::Parts,
        body: Body,
    ) -> Result<Admitted, Problem> {
        let tenant = self.store.tenant((self.tenant)(parts).ok_or(Problem::NoTenant)?);
        let tenant = tenant.map_err(|error| {
            tracing::warn!(target: "onceward", %error, "a request's tenant is not valid");
            Problem::NoTenant
        })?;
        let body = match body.buffer(self.request_bytes_max).await {
            Body { tail: Tail::Unread(_), .. } => {
                Err(Problem::BodyTooLarge(self.request_bytes_max))
            }
            Body { tail: Tail::Broken(_), .. } => Err(Problem::BodyBroken),
            Body { data, .. } => Ok(data),
        }?;
        let mut claim = tenant.claim(key, (self.fingerprint)(parts, &body)).wait(self.wait);
        if let Some(ttl) = self.ttl {
            claim = claim.ttl(ttl);
        }
        if let Some(lease) = self.lease {
            claim = claim.lease(lease);
        }
        let Answer::Outcome(outcome) = internal::claim(claim, self.resume).await? else {
            return Err(Problem::OutcomeUnknown);
        };
        match outcome {
            Outcome::Claimed(claim) | Outcome::Recovered(claim) => Ok(Admitted::Run(claim, body)),
            Outcome::Completed(result) | Outcome::Failed(result) => {
                stored::replay(result.bytes()).map(Admitted::Replay)
            }
            Outcome::InProgress(busy) => Err(Problem::InProgress(busy.retry_after())),
            Outcome::Mismatch(_) => Err(Problem::Mismatch),
        }
    }

    /// Each path that stores nothing and releases nothing drops the claim, which abandons it.
    pub(crate) async fn run<E>(
        &self,
        claim: Claim,
        handler: impl Future<Output = Result<Response<Body>, E>>,
    ) -> Result<Response<Body>, E> {
        let handled = async {
            let response = handler.await?;
            Ok(self.settle(claim, response).await)
        };
        AssertUnwindSafe(handled).catch_unwind().await.unwrap_or_else(|_panic| {
            Ok(Problem::OutcomeUnknown.into_response(&self.documentation_url))
        })
    }

    async fn settle(&self, claim: Claim, response: Response<Body>) -> Response<Body> {
        let (parts, body) = response.into_parts();
        let chosen = parts.extensions.get::<Disposition>().copied();
        let attempt = internal::attempt(&claim);
        let log = |error| {
            tracing::error!(target: "onceward", %error, ?attempt, "a response was sent, but its key was not settled");
        };
        let store_result = match chosen.unwrap_or_else(|| (self.classify)(&parts)) {
            Disposition::Complete => Claim::complete,
            Disposition::Fail => Claim::fail,
            Disposition::Release => {
                claim.release().await.unwrap_or_else(log);
                return Response::from_parts(parts, body);
            }
            Disposition::Abandon => return Response::from_parts(parts, body),
        };
        let result_bytes_max = internal::max_result_bytes(&self.store);
        let body = body.buffer(self.response_bytes_max.min(result_bytes_max)).await;
        let response = Response::from_parts(parts, body);
        let Body { data, tail } = response.body();
        let whole = match tail {
            Tail::Nothing => Some(stored::whole(&response, data, None, self.cookies)),
            Tail::Trailers(trailers) => {
                Some(stored::whole(&response, data, Some(trailers), self.cookies))
            }
            Tail::Unread(_) => None,
            Tail::Broken(error) => {
                tracing::error!(target: "onceward", %error, ?attempt, "a response broke off, so its outcome is unknown");
                return response;
            }
        };
        let result: Vec<u8> = whole.filter(|whole| whole.len() <= result_bytes_max).unwrap_or_else(|| {
            tracing::warn!(target: "onceward", ?attempt, "a response is too large to be replayed");
            stored::too_large(response.status())
        });
        store_result(claim, result).await.unwrap_or_else(log);
        response
    }
}
