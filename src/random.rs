//! Random numbers that are the same on every machine and in every release: SplitMix64.

pub(crate) const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Scrambles 64 bits. No two inputs give the same output.
pub(crate) fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[derive(Clone, Copy)]
pub(crate) struct Rng(u64);

impl Rng {
    /// A stream of its own for each purpose and key. The parts of the key are hashed, not added.
    pub fn new(purpose: &str, key: &[u64]) -> Self {
        let start = xxhash_rust::xxh3::xxh3_64(purpose.as_bytes());
        Self(key.iter().fold(start, |state, &part| mix(state.wrapping_add(GOLDEN) ^ mix(part))))
    }

    /// The number in [0, 1) that the stream holds at `index`.
    pub fn fraction_at(self, index: u64) -> f64 {
        (mix(self.0.wrapping_add(index.wrapping_mul(GOLDEN))) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(GOLDEN);
        ((u128::from(mix(self.0)) * bound as u128) >> 64) as usize
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}
