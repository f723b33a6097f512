//! One request's way: find its key, claim it, run the handler, store the response.

use bytes::Bytes;
use http::{Response, request, response};
use onceward::internal::{self, Answer};
use onceward::{Claim, ClaimOp, Outcome, Tenant};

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

    pub(crate) fn refuse(&self, problem: Problem) -> Response<Body> {
        problem.into_response(&self.documentation_url)
    }

    fn tenant(&self, parts: &request::Parts) -> Result<Tenant, Problem> {
        self.store.tenant((self.tenant)(parts).ok_or(Problem::NoTenant)?).map_err(|error| {
            tracing::warn!(target: "onceward", %error, "a request's tenant is not valid");
            Problem::NoTenant
        })
    }

    fn claim(&self, tenant: Tenant, key: String, parts: &request::Parts, body: &[u8]) -> ClaimOp {
        let mut claim = tenant.claim(key, (self.fingerprint)(parts, body)).wait(self.wait);
        if let Some(ttl) = self.ttl {
            claim = claim.ttl(ttl);
        }
        if let Some(lease) = self.lease {
            claim = claim.lease(lease);
        }
        claim
    }

    pub(crate) async fn admit(
        &self,
        key: Result<String, Problem>,
        parts: &request::Parts,
        body: Body,
    ) -> Result<Admitted, Problem> {
        let (key, tenant) = (key?, self.tenant(parts)?);
        let body = match body.buffer(self.request_bytes_max).await {
            Body { tail: Tail::Unread(_), .. } => {
                Err(Problem::BodyTooLarge(self.request_bytes_max))
            }
            Body { tail: Tail::Broken(_), .. } => Err(Problem::BodyBroken),
            Body { data, .. } => Ok(data),
        }?;
        let claim = internal::claim(self.claim(tenant, key, parts, &body), self.resume);
        let Answer::Outcome(outcome) = claim.await? else { return Err(Problem::OutcomeUnknown) };
        match outcome {
            Outcome::Claimed(claim) | Outcome::Recovered(claim) => Ok(Admitted::Run(claim, body)),
            Outcome::Completed(result) | Outcome::Failed(result) => {
                stored::replay(result.bytes()).map(Admitted::Replay)
            }
            Outcome::InProgress(busy) => Err(Problem::InProgress(busy.retry_after())),
            Outcome::Mismatch(_) => Err(Problem::Mismatch),
        }
    }

    /// Ends the claim as the response asks, and returns the same body.
    pub(crate) async fn settle(&self, claim: Claim, parts: &response::Parts, body: Body) -> Body {
        let chosen = parts.extensions.get::<Disposition>().copied();
        let attempt = internal::attempt(&claim);
        let log = |error| {
            tracing::error!(target: "onceward", %error, ?attempt, "a response was sent, but its key was not settled");
        };
        let store_result = match chosen.unwrap_or_else(|| (self.classify)(parts)) {
            Disposition::Complete => Claim::complete,
            Disposition::Fail => Claim::fail,
            Disposition::Release => {
                claim.release().await.unwrap_or_else(log);
                return body;
            }
            Disposition::Abandon => return body,
        };
        let result_bytes_max = internal::max_result_bytes(&self.store);
        let body = body.buffer(self.response_bytes_max.min(result_bytes_max)).await;
        let whole = |trailers| {
            Some(stored::whole(parts.status, &parts.headers, &body.data, trailers, self.cookies))
        };
        let whole = match &body.tail {
            Tail::Nothing => whole(None),
            Tail::Trailers(trailers) => whole(Some(trailers)),
            Tail::Unread(_) => None,
            Tail::Broken(error) => {
                tracing::error!(target: "onceward", %error, ?attempt, "a response broke off, so its outcome is unknown");
                return body;
            }
        };
        let result: Vec<u8> = whole.filter(|whole| whole.len() <= result_bytes_max).unwrap_or_else(|| {
            tracing::warn!(target: "onceward", ?attempt, "a response is too large to be replayed");
            stored::too_large(parts.status)
        });
        store_result(claim, result).await.unwrap_or_else(log);
        body
    }
}
