//! Reading the key from its header, and checking it.

use http::{HeaderMap, HeaderName};

/// Returns `None` if the header is absent. The error is a sentence for the client.
pub(crate) fn from_headers(
    headers: &HeaderMap,
    name: &HeaderName,
    length_max: usize,
) -> Result<Option<String>, String> {
    let mut values = headers.get_all(name).iter();
    let Some(value) = values.next() else { return Ok(None) };
    let key =
        if values.next().is_some() { Err("is repeated".into()) } else { parse(value.as_bytes()) };
    let checked = key.and_then(|key| check_length(key, length_max));
    checked.map(Some).map_err(|fault| format!("The {name} header {fault}."))
}

/// Checks a key that a hook has found. The error is a sentence for the client.
pub(crate) fn from_hook(key: String, length_max: usize) -> Result<String, String> {
    check_length(key, length_max).map_err(|fault| format!("The request's key {fault}."))
}

fn check_length(key: String, length_max: usize) -> Result<String, String> {
    match key.chars().count() {
        0 => Err("is empty".into()),
        length if length > length_max => {
            Err(format!("has {length} characters; the limit is {length_max}"))
        }
        _ => Ok(key),
    }
}

/// Takes the draft's quoted string, and the bare form that SDKs send.
pub(crate) fn parse(value: &[u8]) -> Result<String, String> {
    let trimmed = value.trim_ascii();
    if trimmed.starts_with(b"\"") {
        let item = sfv::Parser::new(value).parse::<sfv::Item>();
        let key = item.ok().and_then(|item| Some(item.bare_item.as_string()?.as_str().to_owned()));
        return key.ok_or_else(|| "is not a valid quoted string".into());
    }
    // A comma is refused because a proxy joins repeated headers with one.
    match trimmed.iter().find(|byte| !byte.is_ascii_graphic() || matches!(byte, b'"' | b',')) {
        Some(byte) => {
            Err(format!("holds '{}', which an unquoted key may not", byte.escape_ascii()))
        }
        None => String::from_utf8(trimmed.into()).map_err(|error| error.to_string()),
    }
}
