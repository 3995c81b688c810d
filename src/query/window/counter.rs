//! Counts the rows that qualify, such as those that are not null, and finds them by that count.

use super::pages::Cursor;
use crate::error::Result;

/// Its time is the distance between the rows that it is asked about.
#[derive(Clone)]
pub(super) struct Counter {
    /// 0 for a row that does not qualify.
    weights: Cursor<u32>,
    row: usize,
    /// Of the rows before `row`.
    count: usize,
    weight: usize,
}

impl Counter {
    pub fn new(weights: Cursor<u32>) -> Self {
        Self { weights, row: 0, count: 0, weight: 0 }
    }

    /// The count, and the total weight, of those before `row`.
    #[inline]
    pub fn before(&mut self, row: usize) -> Result<(usize, usize)> {
        while self.row < row {
            let weight = *self.weights.get(self.row)? as usize;
            self.count += usize::from(weight > 0);
            (self.row, self.weight) = (self.row + 1, self.weight + weight);
        }
        while self.row > row {
            let weight = *self.weights.get(self.row - 1)? as usize;
            self.count -= usize::from(weight > 0);
            (self.row, self.weight) = (self.row - 1, self.weight - weight);
        }
        Ok((self.count, self.weight))
    }

    /// The row that qualifies after `count` others.
    pub fn after(&mut self, count: usize) -> Result<Option<usize>> {
        while self.count > count {
            self.before(self.row - 1)?;
        }
        while self.row < self.weights.rows() {
            if self.count == count && *self.weights.get(self.row)? > 0 {
                return Ok(Some(self.row));
            }
            self.before(self.row + 1)?;
        }
        Ok(None)
    }
}
