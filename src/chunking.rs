//! Content-defined chunking: groups whose bounds stay put when items come and go elsewhere.

use std::ops::Range;

use crate::random::mix;

/// Cuts items of the given sizes into groups of about twice `least`, and at most `most`. An item
/// of `least` or more is a group by itself.
pub(crate) fn groups_by_size(
    sizes: impl Iterator<Item = u64>,
    least: u64,
    most: u64,
) -> Vec<Range<usize>> {
    let (mut groups, least) = (Vec::<Range<usize>>::new(), least.max(1));
    let mut open: Option<u64> = None;
    for (index, size) in sizes.enumerate() {
        let joined = open.map(|filled| filled + size).filter(|&it| size < least && it <= most);
        match groups.last_mut().filter(|_| joined.is_some()) {
            Some(group) => group.end += 1,
            None => groups.push(index..index + 1),
        }
        open = Some(joined.unwrap_or(size)).filter(|&it| it < least || mix(size) % least >= size);
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Rng;

    fn groups(sizes: &[u64]) -> Vec<&[u64]> {
        let ranges = groups_by_size(sizes.iter().copied(), 10_000, 80_000);
        ranges.into_iter().map(|range| &sizes[range]).collect()
    }

    #[test]
    fn a_change_moves_only_the_groups_near_it() {
        let mut rng = Rng::new("test", &[]);
        let sizes: Vec<_> = (0..2000).map(|_| 1 + rng.below(2000) as u64).collect();
        let before = groups(&sizes);
        assert_eq!(before.concat(), sizes);
        assert!(before.len() > 50 && before.iter().all(|it| it.iter().sum::<u64>() <= 80_000));
        for removed in (0..sizes.len()).step_by(97) {
            let rest = [&sizes[..removed], &sizes[removed + 1..]].concat();
            assert!(groups(&rest).iter().filter(|group| !before.contains(group)).count() <= 4);
        }
    }

    #[test]
    fn a_large_item_stands_alone() {
        assert_eq!(groups(&[1, 2, 10_000, 3]), [&[1, 2][..], &[10_000], &[3]]);
    }
}
