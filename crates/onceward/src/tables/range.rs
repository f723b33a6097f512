use std::ops::{
    Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive,
};

use onceward_core::KeyBounds;

/// A range of table keys: `..`, `"a".."m"`, `key..`, a pair of [`Bound`]s, and so on.
pub trait KeyRange: sealed::Sealed {}

impl<T: sealed::Sealed> KeyRange for T {}

pub(super) mod sealed {
    pub trait Sealed {
        fn key_bounds(&self) -> onceward_core::KeyBounds;
    }
}

impl sealed::Sealed for RangeFull {
    fn key_bounds(&self) -> KeyBounds {
        (Bound::Unbounded, Bound::Unbounded)
    }
}

macro_rules! key_range {
    ($($range:ty),*) => {$(
        impl<K: AsRef<[u8]>> sealed::Sealed for $range {
            fn key_bounds(&self) -> KeyBounds {
                let owned = |key: &K| key.as_ref().to_vec();
                (self.start_bound().map(owned), self.end_bound().map(owned))
            }
        }
    )*};
}
key_range!(
    Range<K>,
    RangeFrom<K>,
    RangeInclusive<K>,
    RangeTo<K>,
    RangeToInclusive<K>,
    (Bound<K>, Bound<K>)
);
