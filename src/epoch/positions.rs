//! The positions that are still to be delivered, counted from 0.

use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Positions {
    ranges: Vec<Range<u64>>,
    /// The count at which each range ends.
    ends: Vec<u64>,
}

impl Positions {
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        let ends = ranges.iter().scan(0, |total, range| {
            *total += range.end - range.start;
            Some(*total)
        });
        Self { ends: ends.collect(), ranges }
    }

    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    pub fn total(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn at(&self, counts: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.ends.partition_point(|&end| end <= counts.start);
        let overlaps =
            self.ranges[first..].iter().zip(&self.ends[first..]).map(move |(range, &end)| {
                let start = end - (range.end - range.start);
                let position = |count: u64| range.start + count.clamp(start, end) - start;
                position(counts.start)..position(counts.end)
            });
        overlaps.take_while(|range| !range.is_empty())
    }
}
