//! Ranges of numbers in a path, as in `train-{000..127}.tar`.

use std::sync::LazyLock;

use regex::Regex;

use crate::error::{Error, Result};

const MOST_PATHS: u64 = 100_000;

static RANGE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{([0-9]{1,18})\.\.([0-9]{1,18})\}").expect("the pattern is fixed")
});

/// The paths that `path` stands for, in the order of its numbers. `None` if it has no range.
pub(super) fn expand(path: &str) -> Result<Option<Vec<String>>> {
    let (mut paths, mut done) = (vec![String::new()], 0);
    for found in RANGE.captures_iter(path) {
        let (whole, ends) = (found.get_match(), [&found[1], &found[2]]);
        let [first, last] = ends.map(|end| end.parse::<u64>().unwrap_or(0));
        if first > last || (last - first + 1).saturating_mul(paths.len() as u64) > MOST_PATHS {
            return Err(Error::spec(format!(
                "the range {} must rise, and a path may stand for at most 100,000 files",
                whole.as_str()
            )));
        }
        let is_padded = ends.iter().any(|end| end.len() > 1 && end.starts_with('0'));
        let width = if is_padded { ends[0].len().max(ends[1].len()) } else { 0 };
        let between = &path[done..whole.start()];
        let longer =
            |start: String| (first..=last).map(move |it| format!("{start}{between}{it:0width$}"));
        (paths, done) = (paths.into_iter().flat_map(longer).collect(), whole.end());
    }
    Ok((done > 0).then(|| paths.into_iter().map(|start| start + &path[done..]).collect()))
}

/// A glob that takes all that `path` stands for, unless it has wildcards of its own.
pub(super) fn as_glob(path: &str) -> Option<String> {
    let is_plain = super::pattern::split(&RANGE.replace_all(path, "")).is_none();
    (is_plain && !path.contains('\\')).then(|| RANGE.replace_all(path, "[0-9]*").into())
}
