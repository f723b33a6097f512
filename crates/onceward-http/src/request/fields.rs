//! Which parts of a request count in its default fingerprint.

use std::borrow::Cow;

use onceward_core::json::Segment;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Fields {
    All,
    /// Neither the query nor the body.
    PathOnly,
    Only(Pointers),
    Without(Pointers),
    /// A pointer did not parse. Requests are refused, because a guess at what it meant could give
    /// different requests the same fingerprint.
    Invalid,
}

/// JSON Pointers, each as its segments.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Pointers(Vec<Vec<String>>);

impl Pointers {
    pub(crate) fn parse(pointers: impl IntoIterator<Item = impl AsRef<str>>) -> Option<Self> {
        let unescape = |segment: &str| segment.replace("~1", "/").replace("~0", "~");
        let parse = |text: &str| Some(text.strip_prefix('/')?.split('/').map(unescape).collect());
        pointers.into_iter().map(|pointer| parse(pointer.as_ref())).collect::<Option<_>>().map(Self)
    }

    /// The lengths of the pointers that agree with `path` for as far as both go.
    fn along(&self, path: &[Segment<'_>]) -> impl Iterator<Item = usize> {
        let agrees = |(wanted, segment): (&String, &Segment<'_>)| match segment {
            _ if wanted == "*" => true,
            Segment::Member(name) => wanted == name,
            Segment::Item(index) => wanted.parse() == Ok(*index),
        };
        self.0.iter().filter(move |pointer| pointer.iter().zip(path).all(agrees)).map(Vec::len)
    }
}

impl Fields {
    pub(crate) fn counts_json(&self, path: &[Segment<'_>]) -> bool {
        match self {
            // A value also counts if it is on the way to a chosen one.
            Self::Only(chosen) => chosen.along(path).next().is_some(),
            Self::Without(left_out) => left_out.along(path).all(|length| length > path.len()),
            _ => true,
        }
    }

    /// The name `a[b][]` is the path `a`, `b` and an empty segment.
    pub(crate) fn counts_form(&self, name: &str) -> bool {
        if !matches!(self, Self::Only(_) | Self::Without(_)) {
            return true;
        }
        let segments = name.split('[').map(|segment| segment.strip_suffix(']').unwrap_or(segment));
        self.counts_json(&Vec::from_iter(
            segments.map(|segment| Segment::Member(Cow::from(segment))),
        ))
    }
}
