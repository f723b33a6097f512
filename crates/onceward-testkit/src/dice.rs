//! Where a run's choices come from: a seed, or a fuzzer's bytes.

/// A source of choices.
pub enum Dice {
    /// Endless, from a seed.
    Seeded(fastrand::Rng),
    /// A byte a choice, and zeros once they run out.
    Bytes(std::vec::IntoIter<u8>),
}

impl Dice {
    /// Choices from a seed.
    pub fn seeded(seed: u64) -> Self {
        Self::Seeded(fastrand::Rng::with_seed(seed))
    }

    /// Choices from a fuzzer's input.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self::Bytes(Vec::from(bytes).into_iter())
    }

    /// Whether the input has run out.
    pub fn is_spent(&self) -> bool {
        matches!(self, Self::Bytes(bytes) if bytes.len() == 0)
    }

    /// A number below `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        match self {
            Self::Seeded(rng) => rng.usize(..bound),
            Self::Bytes(bytes) => {
                let needed = (usize::BITS - (bound - 1).leading_zeros()).div_ceil(8) as usize;
                bytes.take(needed).fold(0, |value, byte| value << 8 | usize::from(byte)) % bound
            }
        }
    }

    /// True once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of the options.
    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }
}

/// Options whose weights are drawn once for a run, so that different runs stress different things.
pub struct Weighted<T>(Vec<T>);

impl<T: Copy> Weighted<T> {
    /// A run may leave any of the `optional` ones out.
    pub fn draw(dice: &mut Dice, needed: &[T], optional: &[T]) -> Self {
        let least = needed.iter().map(|it| (it, 1)).chain(optional.iter().map(|it| (it, 0)));
        let weighted =
            least.flat_map(|(&it, least)| std::iter::repeat_n(it, 2 * least + dice.below(4)));
        Self(weighted.collect())
    }

    /// One of them.
    pub fn pick(&self, dice: &mut Dice) -> T {
        dice.pick(&self.0)
    }
}
