//! The lengths of a list column, drawn to help choose a pad length.

use std::collections::BTreeMap;

const BARS: usize = 8;
const BAR_WIDTH: u64 = 30;

/// `counts` gives how many lists have each length.
pub fn lines(counts: &BTreeMap<usize, u64>) -> Vec<String> {
    let Some(((&shortest, _), (&longest, _))) =
        counts.first_key_value().zip(counts.last_key_value())
    else {
        return Vec::new();
    };
    let total: u64 = counts.values().sum();
    let percentile = |percent: u64| {
        let mut seen = 0;
        let reaches = |(_, count): &(_, &u64)| {
            seen += **count;
            seen * 100 >= total * percent
        };
        counts.iter().find(reaches).map_or(longest, |(&length, _)| length)
    };
    // The longest hundredth gets one bar, so that an outlier does not squeeze the rest into one.
    let step = (percentile(99) - shortest + 1).div_ceil(BARS);
    let mut bars: Vec<_> = (shortest..=percentile(99))
        .step_by(step)
        .map(|from| from..=longest.min(from + step - 1))
        .collect();
    let covered = bars.last().map_or(longest, |last| *last.end());
    bars.extend((covered < longest).then(|| covered + 1..=longest));
    let heights: Vec<u64> =
        bars.iter().map(|bar| counts.range(bar.clone()).map(|(_, count)| count).sum()).collect();
    let (tallest, digits) = (heights.iter().copied().max().unwrap_or(1), longest.to_string().len());
    let bar = |(range, &height): (&std::ops::RangeInclusive<usize>, &u64)| {
        let drawn = "█".repeat((height * BAR_WIDTH).div_ceil(tallest) as usize);
        let (share, width) = (100.0 * height as f64 / total as f64, BAR_WIDTH as usize);
        format!("{:digits$} to {:digits$}  {drawn:width$} {share:5.1}%", range.start(), range.end())
    };
    let [half, most, nearly_all] = [50, 90, 99].map(percentile);
    let summary =
        format!("50% fit in {half}, 90% in {most}, 99% in {nearly_all}, all in {longest}");
    bars.iter().zip(&heights).map(bar).chain([summary]).collect()
}
