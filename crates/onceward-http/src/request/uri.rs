//! The URI that the client sent, which a nested router shortens before the layer sees it.

use http::Uri;
use http::request::Parts;

/// The request's URI before any router stripped a prefix. The prefix must count in the fingerprint,
/// because it may name the account or the order that the request acts on.
#[cfg_attr(not(any(feature = "axum", feature = "axum-07")), allow(unused_variables))]
pub(crate) fn original_uri(parts: &Parts) -> Option<&Uri> {
    #[cfg(feature = "axum-07")]
    if let (Some(original), None) =
        (parts.extensions.get::<axum_07::extract::OriginalUri>(), format_1_uri(parts))
    {
        return Some(&original.0);
    }
    format_1_uri(parts)
}

/// The original URI as fingerprints of format 1 have it. They knew only the extension of axum 0.8.
#[cfg_attr(not(feature = "axum"), allow(unused_variables))]
pub(crate) fn format_1_uri(parts: &Parts) -> Option<&Uri> {
    #[cfg(feature = "axum")]
    return parts.extensions.get::<axum::extract::OriginalUri>().map(|original| &original.0);
    #[cfg(not(feature = "axum"))]
    None
}

/// Whether a version of axum that this build cannot read has stripped a prefix from the path.
pub(crate) fn is_path_hidden(parts: &Parts) -> bool {
    // Only `Debug` shows an extension whose type cannot be named. Nobody promises that text, so the
    // test `a_nested_router_whose_whole_path_is_hidden_is_refused` pins it.
    original_uri(parts).is_none() && format!("{:?}", parts.extensions).contains("::NestedPath")
}
