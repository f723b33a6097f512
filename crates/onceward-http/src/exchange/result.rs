//! What a layer's settings make of a response: its disposition, and the result that replays it.

use http::header::CONTENT_LENGTH;
use http::{Response, response};
use onceward::internal;
use onceward_core::rules::Conclusion;

use crate::exchange::settings::Settings;
use crate::response::body::{Body, BoxError, Tail};
use crate::response::disposition::Disposition;
use crate::response::stored;

/// What the handler or the classifier asks for, unless they leave it to the layer.
pub(crate) fn chosen_conclusion(
    settings: &Settings,
    parts: &response::Parts,
    has_open_step: bool,
) -> Option<Conclusion> {
    if let Some(of_handler) = parts.extensions.get::<Disposition>() {
        return of_handler.conclusion();
    }
    // A classifier sees only the response. It may not store a failure while a step's outcome is
    // unknown.
    let classified = settings.classify.as_ref()?(parts).conclusion();
    classified.filter(|&it| it != Conclusion::Failed || !has_open_step)
}

pub(crate) fn body_bytes_max(settings: &Settings) -> usize {
    settings.response_bytes_max.min(internal::max_result_bytes(&settings.store))
}

/// Returns `None` unless the body is all in memory and the result fits the store. It fails only if
/// the redaction does.
pub(crate) fn encode(
    settings: &Settings,
    parts: &response::Parts,
    body: &Body,
) -> Result<Option<Vec<u8>>, BoxError> {
    let trailers = match &body.tail {
        Tail::Nothing => None,
        Tail::Trailers(trailers) => Some(&**trailers),
        Tail::Unread(_) | Tail::Broken(_) => return Ok(None),
    };
    let whole = |parts: &response::Parts, body: &[u8]| {
        stored::whole(parts.status, &parts.headers, body, trailers, &settings.stored_headers)
    };
    let result = match &settings.redact {
        None => whole(parts, &body.data),
        Some(redact) => {
            let mut copy = Response::from_parts(parts.clone(), body.data.clone());
            redact(&mut copy)?;
            let (mut parts, redacted) = copy.into_parts();
            if redacted.len() != body.data.len() {
                parts.headers.remove(CONTENT_LENGTH);
            }
            whole(&parts, &redacted)
        }
    };
    Ok(Some(result).filter(|result| result.len() <= internal::max_result_bytes(&settings.store)))
}
