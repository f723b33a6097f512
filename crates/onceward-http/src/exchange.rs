//! One request's way: find its key, claim it, run the handler, store the response.

use bytes::Bytes;
use http::{Response, request, response};
use onceward::internal::{self, Answer};
use onceward::{Attempt, Claim, ClaimOp, Fingerprint, Outcome, Tenant};
use onceward_core::callback::contain;

use crate::body::{Body, Tail};
use crate::disposition::Observed;
use crate::fingerprint::{Format1, request_fingerprint};
use crate::layer::Settings;
use crate::problem::Problem;
use crate::{Completion, Disposition, canonical, key, stored};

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
            Some(key) if self.is_claimed_outside(parts, &key)? => Ok(None),
            key => Ok(key),
        }
    }

    /// Whether an outer layer holds this very key, and acts as this one would.
    fn is_claimed_outside(&self, parts: &request::Parts, key: &str) -> Result<bool, Problem> {
        let Some(Completion { settings: outer, .. }) = parts.extensions.get() else {
            return Ok(false);
        };
        let Some(id) = parts.extensions.get::<Attempt>().map(internal::claimed_id) else {
            return Ok(false);
        };
        if id.key() != key.as_bytes() || id.tenant() != self.tenant(parts)?.name() {
            return Ok(false);
        }
        self.agrees_with(outer).then_some(true).ok_or_else(|| {
            Problem::misconfigured(
                "two IdempotencyLayers with different stores, settings or hooks cover this route \
                 and take the same key; keep the outer one off the route",
            )
        })
    }

    pub(crate) fn refuse(&self, problem: Problem) -> Response<Body> {
        problem.into_response(&self.documentation_url, &self.challenge)
    }

    fn tenant(&self, parts: &request::Parts) -> Result<Tenant, Problem> {
        self.store.tenant((self.tenant)(parts).ok_or(Problem::NoTenant)?).map_err(|error| {
            contain(|| {
                tracing::warn!(target: "onceward", %error, "a request's tenant is not valid");
            });
            Problem::NoTenant
        })
    }

    fn fingerprint_of(&self, parts: &request::Parts, body: &[u8]) -> Fingerprint {
        self.fingerprint.as_deref().unwrap_or(&request_fingerprint)(parts, body)
    }

    fn claim(&self, tenant: Tenant, key: String, parts: &request::Parts, body: &[u8]) -> ClaimOp {
        let mut claim = tenant.claim(key, self.fingerprint_of(parts, body)).wait(self.wait);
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
        if canonical::is_path_hidden(parts) && !self.has_own_fingerprint {
            return Err(Problem::misconfigured(
                "a nested axum router hides the start of the path; turn on the feature of \
                 onceward-http for that version of axum, or put the layer outside the nesting",
            ));
        }
        let body = match body.buffer(self.request_bytes_max).await {
            Body { tail: Tail::Unread(_), .. } => {
                Err(Problem::BodyTooLarge(self.request_bytes_max))
            }
            Body { tail: Tail::Broken(_), .. } => Err(Problem::BodyBroken),
            Body { data, .. } => Ok(data),
        }?;
        let format_1 = || {
            let mut parts = parts.clone();
            parts.extensions.insert(Format1);
            Some(self.fingerprint_of(&parts, &body))
        };
        let claim = internal::claim(self.claim(tenant, key, parts, &body), self.resume, format_1);
        let Answer::Outcome(outcome) = claim.await? else { return Err(Problem::OutcomeUnknown) };
        match outcome {
            // Only the claim tells a new key from a replay, which must go on.
            Outcome::Claimed(claim) | Outcome::Recovered(claim)
                if self.background.bytes() > self.background_bytes_max =>
            {
                claim.release().await?;
                Err(Problem::Overloaded)
            }
            Outcome::Claimed(claim) | Outcome::Recovered(claim) => Ok(Admitted::Run(claim, body)),
            Outcome::Completed(result) | Outcome::Failed(result) => {
                stored::replay(result.bytes()).map(Admitted::Replay)
            }
            Outcome::InProgress(busy) => Err(Problem::InProgress(busy.retry_after())),
            Outcome::Mismatch(_) => Err(Problem::Mismatch),
        }
    }

    /// Ends the claim as the response asks, and returns the same body.
    pub(crate) async fn settle(
        &self,
        claim: Claim,
        observed: Observed,
        parts: &response::Parts,
        body: Body,
    ) -> Body {
        let attempt = internal::attempt(&claim);
        let log = |error| {
            contain(|| {
                tracing::error!(target: "onceward", %error, ?attempt, "a response was sent, but its key was not settled");
            });
        };
        let disposition = self
            .chosen_disposition(parts)
            .unwrap_or_else(move || observed.disposition(parts.status));
        let store_result = match disposition {
            Disposition::Complete => Claim::complete,
            Disposition::Fail => Claim::fail,
            Disposition::Release => {
                claim.release().await.unwrap_or_else(log);
                return body;
            }
            Disposition::Abandon => return body,
        };
        let body = body.buffer(self.stored_body_bytes_max()).await;
        self.background.note_response(body.data.len());
        if let Tail::Broken(error) = &body.tail {
            contain(|| {
                tracing::error!(target: "onceward", %error, ?attempt, "a response broke off, so its outcome is unknown");
            });
            return body;
        }
        let result = self.encode(parts, &body).unwrap_or_else(|| {
            contain(|| tracing::warn!(target: "onceward", ?attempt, "a response is too large to be replayed"));
            stored::too_large(parts.status)
        });
        store_result(claim, result).await.unwrap_or_else(log);
        body
    }

    /// What the handler or the classifier asks for.
    pub(crate) fn chosen_disposition(&self, parts: &response::Parts) -> Option<Disposition> {
        let of_handler = parts.extensions.get::<Disposition>().copied();
        of_handler.or_else(|| self.classify.as_ref().map(|classify| classify(parts)))
    }

    pub(crate) fn stored_body_bytes_max(&self) -> usize {
        self.response_bytes_max.min(internal::max_result_bytes(&self.store))
    }

    /// The result that replays a response, if its body is all in memory and it fits the store.
    pub(crate) fn encode(&self, parts: &response::Parts, body: &Body) -> Option<Vec<u8>> {
        let trailers = match &body.tail {
            Tail::Nothing => None,
            Tail::Trailers(trailers) => Some(&**trailers),
            Tail::Unread(_) | Tail::Broken(_) => return None,
        };
        Some(stored::whole(parts.status, &parts.headers, &body.data, trailers, self.cookies))
            .filter(|result| result.len() <= internal::max_result_bytes(&self.store))
    }
}
