//! An associative function over a frame that moves, in constant time for each row.
//!
//! Nothing is ever subtracted, so a NaN or an outlier leaves no trace once it is out of the frame.
//! The frame is cut at a pivot. Rows after it join a running state. For those before it, the state
//! of each suffix is worked out from the right, a block at a time. When the frame's start passes
//! the pivot, the frame's end becomes the next.

use std::ops::Range;

use super::evaluator::FramedRow;
use super::pages::PageCursor;
use crate::error::Result;

const BLOCK_ROWS: usize = 1024;

/// Follows each row's frame, or each of its pieces.
pub(super) struct FrameFold<S, F> {
    states: PageCursor<S>,
    whole: Sliding<S, F>,
    pieces: Vec<Sliding<S, F>>,
}

impl<S: Clone, F: Clone + Fn(&S, &S) -> S> FrameFold<S, F> {
    /// `states` has the state of each row alone.
    pub fn new(states: PageCursor<S>, nothing: S, combine: F) -> Self {
        Self { whole: Sliding::new(states.clone(), nothing, combine), states, pieces: Vec::new() }
    }

    #[inline]
    pub fn of(&mut self, row: &FramedRow) -> Result<S> {
        let Some(pieces) = &row.pieces else { return self.whole.of(&row.frame) };
        let Sliding { nothing, combine, .. } = &self.whole;
        self.pieces.resize_with(pieces.len(), || {
            Sliding::new(self.states.clone(), nothing.clone(), combine.clone())
        });
        let mut filled = self.pieces.iter_mut().zip(&**pieces).filter(|it| !it.1.is_empty());
        filled
            .try_fold(nothing.clone(), |all, (sliding, rows)| Ok(combine(&all, &sliding.of(rows)?)))
    }
}

struct Sliding<S, F> {
    leaving: PageCursor<S>,
    entering: PageCursor<S>,
    /// The state of no rows.
    nothing: S,
    combine: F,
    frame: Range<usize>,
    pivot: usize,
    /// Of the rows from the pivot to the frame's end.
    back: S,
    /// The suffixes that start in one block, from the right. The last starts at `first`.
    suffixes: Vec<S>,
    first: usize,
    /// For each later block, from the right: its end, and the suffix that starts there.
    blocks: Vec<(usize, S)>,
}

impl<S: Clone, F: Fn(&S, &S) -> S> Sliding<S, F> {
    fn new(states: PageCursor<S>, nothing: S, combine: F) -> Self {
        Self {
            leaving: states.clone(),
            entering: states,
            back: nothing.clone(),
            nothing,
            combine,
            frame: 0..0,
            pivot: 0,
            suffixes: Vec::new(),
            first: 0,
            blocks: Vec::new(),
        }
    }

    fn of(&mut self, frame: &Range<usize>) -> Result<S> {
        let goes_back = frame.start < self.frame.start || frame.end < self.frame.end;
        if goes_back || frame.start >= self.frame.end {
            self.cut_at(frame.start, frame.start)?;
        } else if frame.start > self.pivot {
            self.cut_at(frame.start, frame.end)?;
        }
        for row in self.frame.end..frame.end {
            self.back = (self.combine)(&self.back, self.entering.get(row)?);
        }
        self.frame = frame.clone();
        if frame.start == self.pivot {
            return Ok(self.back.clone());
        }
        while frame.start >= self.first + self.suffixes.len() {
            let Some((end, mut suffix)) = self.blocks.pop() else { break };
            self.first += self.suffixes.len();
            self.suffixes.clear();
            for row in (self.first..end).rev() {
                suffix = (self.combine)(self.leaving.get(row)?, &suffix);
                self.suffixes.push(suffix.clone());
            }
        }
        let suffix = &self.suffixes[self.first + self.suffixes.len() - 1 - frame.start];
        Ok((self.combine)(suffix, &self.back))
    }

    fn cut_at(&mut self, start: usize, pivot: usize) -> Result<()> {
        (self.frame, self.pivot, self.first) = (start..pivot, pivot, start);
        self.back = self.nothing.clone();
        self.suffixes.clear();
        self.blocks.clear();
        let (mut end, mut suffix) = (pivot, self.nothing.clone());
        while end > start {
            self.blocks.push((end, suffix.clone()));
            let Some(next) = end.checked_sub(BLOCK_ROWS).filter(|&next| next > start) else {
                break;
            };
            for row in (next..end).rev() {
                suffix = (self.combine)(self.leaving.get(row)?, &suffix);
            }
            end = next;
        }
        Ok(())
    }
}
