//! The shares of an interleave's views, step by step.

use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3;

/// Shares are whole numbers that add up to about this, so that 7 to 3 is just what 0.7 to 0.3 is.
const WHOLE: f64 = 1e12;

/// From each step on, the share of each view. The first step is 0, and neighbours differ.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shares(pub(super) Vec<(u64, Vec<u64>)>);

impl Shares {
    /// `changes` are in the order of their steps, and none is all zeros.
    pub fn new(first: Vec<f64>, changes: Vec<(u64, Vec<f64>)>) -> Self {
        let first = changes.first().is_none_or(|(step, _)| *step > 0).then_some((0, first));
        let whole = |(step, shares): (u64, Vec<f64>)| {
            let sum: f64 = shares.iter().sum();
            (step, shares.iter().map(|share| (share / sum * WHOLE).round() as u64).collect())
        };
        let mut all: Vec<(u64, Vec<u64>)> = first.into_iter().chain(changes).map(whole).collect();
        all.dedup_by(|later, earlier| later.1 == earlier.1);
        Self(all)
    }

    pub fn ever_has(&self, view: usize) -> bool {
        self.0.iter().any(|(_, shares)| shares[view] > 0)
    }

    /// A hash of those of the steps before `step`.
    pub fn digest_before(&self, step: u64) -> String {
        let mut hash = Xxh3::new();
        self.0.iter().take_while(|it| it.0 < step).for_each(|it| it.hash(&mut hash));
        format!("{:016x}", hash.digest())
    }

    /// Each change, with its shares as fractions.
    pub fn fractions(&self) -> impl Iterator<Item = (u64, Vec<f64>)> {
        let fractions = |shares: &[u64]| shares.iter().map(|&it| it as f64 / WHOLE).collect();
        self.0.iter().map(move |(step, shares)| (*step, fractions(shares)))
    }
}
