//! One spelling for each form and media type. Stored fingerprints depend on it, so it must not change.

use http::header::CONTENT_TYPE;
use http::request::Parts;
use percent_encoding::percent_decode;

use crate::request::fields::Fields;

/// Keeps the fields of a form or query that count, sorts them by name, and percent-encodes them
/// in one way.
pub(crate) fn form(encoded: &[u8], counted: &Fields) -> String {
    let counts = |field: &&[u8]| {
        let first = || form_urlencoded::parse(field).next();
        matches!(counted, Fields::All) || first().is_none_or(|(name, _)| counted.counts_form(&name))
    };
    let mut respelled = String::with_capacity(encoded.len());
    for field in
        encoded.split(|&byte| byte == b'&').filter(|field| !field.is_empty()).filter(counts)
    {
        for (part, separator) in field.splitn(2, |&byte| byte == b'=').zip(["", "="]) {
            respelled.push_str(separator);
            for (index, word) in part.split(|&byte| byte == b'+').enumerate() {
                respelled.extend((index > 0).then_some('+'));
                let decoded = std::borrow::Cow::from(percent_decode(word));
                respelled.extend(form_urlencoded::byte_serialize(&decoded));
            }
        }
        respelled.push('&');
    }
    let mut fields: Vec<&str> = respelled.split_terminator('&').collect();
    // The sort is stable, so repeated names keep their order. So do `a[][x]` and `a[][y]`, whose
    // order says which item of the list they belong to.
    fields.sort_by_key(|field| {
        let name = field.split_once('=').map_or(*field, |(name, _)| name);
        name.split_once("%5B%5D").map_or(name, |(list, _)| list)
    });
    fields.join("&")
}

pub(crate) struct ContentType<'a> {
    /// The whole header.
    pub(crate) text: &'a str,
}

impl<'a> ContentType<'a> {
    pub(crate) fn of(parts: &'a Parts) -> Self {
        let text = parts.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        Self { text: text.unwrap_or_default() }
    }

    fn media_type(&self) -> &'a str {
        self.text.split(';').next().unwrap_or_default().trim()
    }

    pub(crate) fn is(&self, media_type: &str) -> bool {
        self.media_type().eq_ignore_ascii_case(media_type)
    }

    pub(crate) fn is_json(&self) -> bool {
        let suffix = self.media_type().rsplit_once('+').map_or("", |(_, suffix)| suffix);
        self.is("application/json") || suffix.eq_ignore_ascii_case("json")
    }

    /// The media type and its sorted parameters in lower case, without a boundary or UTF-8 as charset.
    pub(crate) fn canonical(&self) -> String {
        let parameters = self
            .text
            .split(';')
            .skip(1)
            .map(|parameter| parameter.trim().replace('"', "").to_ascii_lowercase());
        let counts = |parameter: &String| {
            !matches!(parameter.as_str(), "" | "charset=utf-8")
                && !parameter.starts_with("boundary=")
        };
        let mut parameters: Vec<_> = parameters.filter(counts).collect();
        parameters.sort_unstable();
        let media_type = self.media_type().to_ascii_lowercase();
        parameters.iter().fold(media_type, |all, parameter| all + ";" + parameter)
    }
}
