//! Batches of rows of like length, cut from a window whose rows are sorted by length.
//!
//! Both functions give ranges of those rows, in the random order in which they are delivered.

use std::ops::Range;

use crate::random::Rng;

/// Batches of `batch` rows, for a window that starts at `position` in its epoch.
///
/// The batches that straddle two windows take the shortest rows of both, so they are tight too.
pub(crate) fn by_rows(rows: usize, position: u64, batch: usize, mut rng: Rng) -> Vec<Range<usize>> {
    let head = ((position.next_multiple_of(batch as u64) - position) as usize).min(rows);
    let tail = (rows - head) % batch;
    let mut ranges: Vec<_> =
        (head + tail..rows).step_by(batch).map(|start| start..start + batch).collect();
    rng.shuffle(&mut ranges);
    ranges.insert(0, 0..head);
    ranges.push(head..head + tail);
    ranges
}

/// Batches that keep rows × longest within `budget`. No length is above it, or 0.
pub(crate) fn by_tokens(lengths: &[f64], budget: u64, mut rng: Rng) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    let mut end = lengths.len();
    // From the longest down, so that the one batch that is not full has the shortest rows.
    while end > 0 {
        let rows = ((budget as f64 / lengths[end - 1]) as usize).clamp(1, end);
        ranges.push(end - rows..end);
        end -= rows;
    }
    rng.shuffle(&mut ranges);
    ranges
}
