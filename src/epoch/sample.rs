//! Systematic sampling: the rows' weights are laid end to end, and a row is drawn if one of evenly
//! spaced points falls on it. So the number drawn follows from the sum of the weights alone.

use crate::random::Rng;

/// The weight of a row that is always drawn, which is the most that a stored row has.
pub(crate) const CERTAIN: u64 = 1 << 40;

/// How many rows are drawn from a weight of `total`, after one of `before`.
pub(crate) fn drawn(before: u128, total: u128) -> u64 {
    let rounded = |weight: u128| (weight + u128::from(CERTAIN / 2)) / u128::from(CERTAIN);
    (rounded(before + total) - rounded(before)) as u64
}

/// For windows whose weights have the given `sums`: the offset at which each starts, and how many
/// of its rows are drawn. `before` is the weight of all earlier windows, and is moved past these,
/// so that the rows of all together are their rounded weight.
pub(crate) fn offsets(sums: &[u128], before: &mut u128, mut rng: Rng) -> Vec<(u64, u64)> {
    let (one, total) = (u128::from(CERTAIN), sums.iter().sum::<u128>());
    let wanted = u128::from(drawn(*before, total));
    *before += total;
    // Only the offsets that draw that many.
    let [least, end] = [wanted, wanted + 1].map(|rows| (rows * one).saturating_sub(total).min(one));
    let mut offset = least + rng.below((end - least) as usize) as u128;
    let of_window = |sum: &u128| {
        let (start, end) = (offset, offset + sum);
        offset = end % one;
        (start as u64, (end / one) as u64)
    };
    sums.iter().map(of_window).collect()
}

/// Tells of each next weight whether its row is drawn.
pub(crate) fn drawing(mut offset: u64) -> impl FnMut(u64) -> bool {
    move |weight| {
        let end = offset + weight;
        offset = end % CERTAIN;
        end >= CERTAIN
    }
}
