//! Counting the lines that are not read as rows, and telling the user.

use std::fmt::Display;

use crate::monitor::Monitor;
use crate::warning::Warning;

#[derive(Clone, Copy)]
pub(super) enum Reason {
    Title,
    Empty,
    Header,
    EndMark,
}

/// For each [`Reason`], what the lines are and what settles it.
const WORDS: [(&str, &str); 4] = [
    (
        "above the table",
        "give read_csv the lines to skip, or skip => 0 and the delimiter to read them",
    ),
    ("empty of values", "give read_csv empty_rows => 'null' to keep such rows, or 'skip'"),
    ("where the file repeats its header", "header => false, skip => 1 and names read them as rows"),
    ("with only Ctrl-Z or a Markdown fence", "remove them, or give read_csv comment"),
];

/// For each [`Reason`], the number of lines and the first of them, as a file and a position in it.
#[derive(Clone, Copy, Default)]
pub(super) struct Skipped([(u64, (usize, u64)); 4]);

impl Skipped {
    pub fn count(&mut self, reason: Reason, lines: u64, position: u64) {
        let mut new = Self::default();
        new.0[reason as usize] = (lines, (0, position));
        self.add(new, 0);
    }

    pub fn add(&mut self, other: Self, file: usize) {
        for ((lines, first), (more, (_, position))) in self.0.iter_mut().zip(other.0) {
            if more > 0 && (*lines == 0 || (file, position) < *first) {
                *first = (file, position);
            }
            *lines += more;
        }
    }

    pub fn tell<P: Display, E>(
        self,
        monitor: &Monitor,
        mut place: impl FnMut(usize, u64) -> Result<P, E>,
    ) -> Result<(), E> {
        for ((lines, (file, position)), (what, cure)) in self.0.into_iter().zip(WORDS) {
            if lines > 0 {
                let (place, plural) = (place(file, position)?, if lines == 1 { "" } else { "s" });
                let warning = format_args!("{place}: skipped {lines} line{plural} {what}; {cure}");
                monitor.warn(Warning::CsvRows, warning);
            }
        }
        Ok(())
    }
}
