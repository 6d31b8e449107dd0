//! Bit fields and rolling comparison.

/// `count` bits of a word, starting at bit `first`.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    first: u32,
    mask: u64,
}

impl Field {
    #[inline(always)]
    pub const fn new(first: u32, count: u32) -> Self {
        Self { first, mask: u64::MAX >> (64 - count) }
    }

    #[inline(always)]
    pub const fn get(self, word: u64) -> u64 {
        word >> self.first & self.mask
    }

    /// The low bits of `value`, in position. Check [`Self::holds`] first unless the rest go elsewhere.
    #[inline(always)]
    pub const fn put(self, value: u64) -> u64 {
        (value & self.mask) << self.first
    }

    #[inline(always)]
    pub const fn holds(self, value: u64) -> bool {
        value <= self.mask
    }
}

/// Whether a count of `bits` bits (1 to 64) that may wrap has reached `least`.
#[inline(always)]
pub const fn reached(value: u64, least: u64, bits: u32) -> bool {
    let mask = u64::MAX >> (64 - bits);
    value.wrapping_sub(least) & mask <= mask >> 1
}
