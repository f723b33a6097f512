use onceward_core::{Downstream, Span};

/// Keys with a shorter TTL are meant to come again.
const DERIVED_TTL_MIN: Span = Span::from_micros(24 * 3600 * 1_000_000);

/// How [downstream keys](crate::Attempt::downstream_key) are made. In every mode they are the same
/// for all attempts at a key, and new after [`forget`](crate::Tenant::forget).
///
/// ```
/// use onceward::{Attempt, Store};
///
/// let in_a_new_store = || -> Result<String, Box<dyn std::error::Error>> {
///     let charge = async |attempt: Attempt| Ok(attempt.downstream_key());
///     Ok(Store::in_memory()?.tenant("shop")?.run("order-1", &10, charge).blocking()?.value)
/// };
/// assert_eq!(in_a_new_store()?, in_a_new_store()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DownstreamKeys {
    /// `Derived` for a key whose TTL is at least 24 hours, and otherwise `Random`.
    #[default]
    ByTtl,
    /// From the tenant, the key, the fingerprint, the operation, the step and the
    /// [namespace](crate::Builder::downstream_namespace). A gateway then deduplicates even after a
    /// restore, a failover or a lost volume. The same key and request, sent on purpose after the
    /// TTL, is a replay at a gateway that still remembers it.
    Derived,
    /// New whenever the key is new, and so also in a store that has lost it.
    Random,
}

impl DownstreamKeys {
    pub(crate) fn for_ttl(self, ttl: Span) -> Downstream {
        match self {
            Self::ByTtl if ttl < DERIVED_TTL_MIN => Downstream::Random,
            Self::ByTtl | Self::Derived => Downstream::Derived,
            Self::Random => Downstream::Random,
        }
    }
}
