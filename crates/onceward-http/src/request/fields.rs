//! Which parts of a request count in its default fingerprint.

use std::borrow::Cow;
use std::sync::Arc;

use onceward_core::json::Step;

#[derive(Clone)]
pub(crate) enum Fields {
    All,
    /// Neither the query nor the body.
    PathOnly,
    /// Top-level JSON members and multipart fields, by name.
    TopLevel(Arc<dyn Fn(&str) -> bool + Send + Sync>),
    Only(Pointers),
    Without(Pointers),
    /// A pointer did not parse. Requests are refused, because a guess at what it meant could give
    /// different requests the same fingerprint.
    Invalid,
}

/// JSON Pointers, each as its steps.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Pointers(Vec<Vec<String>>);

impl Pointers {
    pub(crate) fn parse(pointers: impl IntoIterator<Item = impl AsRef<str>>) -> Option<Self> {
        let unescape = |step: &str| step.replace("~1", "/").replace("~0", "~");
        let parse = |text: &str| Some(text.strip_prefix('/')?.split('/').map(unescape).collect());
        pointers.into_iter().map(|pointer| parse(pointer.as_ref())).collect::<Option<_>>().map(Self)
    }

    /// The lengths of the pointers that agree with `path` for as far as both go.
    fn along(&self, path: &[Step<'_>]) -> impl Iterator<Item = usize> {
        let agrees = |(wanted, step): (&String, &Step<'_>)| match step {
            _ if wanted == "*" => true,
            Step::Member(name) => wanted == name,
            Step::Item(index) => wanted.parse() == Ok(*index),
        };
        self.0.iter().filter(move |pointer| pointer.iter().zip(path).all(agrees)).map(Vec::len)
    }
}

impl Fields {
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::TopLevel(one), Self::TopLevel(other)) => Arc::ptr_eq(one, other),
            (Self::Only(one), Self::Only(other)) | (Self::Without(one), Self::Without(other)) => {
                one == other
            }
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }

    pub(crate) fn counts_json(&self, path: &[Step<'_>]) -> bool {
        match (self, path) {
            (Self::TopLevel(counts), [Step::Member(name)]) => counts(name),
            // A value also counts if it is on the way to a chosen one.
            (Self::Only(chosen), _) => chosen.along(path).next().is_some(),
            (Self::Without(left_out), _) => left_out.along(path).all(|length| length > path.len()),
            _ => true,
        }
    }

    pub(crate) fn counts_multipart(&self, name: &str) -> bool {
        if let Self::TopLevel(counts) = self { counts(name) } else { self.counts_form(name) }
    }

    /// The name `a[b][]` is the path `a`, `b` and an empty step.
    pub(crate) fn counts_form(&self, name: &str) -> bool {
        if !matches!(self, Self::Only(_) | Self::Without(_)) {
            return true;
        }
        let steps = name.split('[').map(|step| step.strip_suffix(']').unwrap_or(step));
        self.counts_json(&Vec::from_iter(steps.map(|step| Step::Member(Cow::from(step)))))
    }
}
