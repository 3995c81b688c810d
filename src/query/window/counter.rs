//! Counts the rows that qualify, such as those that are not null, and finds them by that count.

use super::pages::PageCursor;
use crate::error::Result;

/// Its time is the distance between the rows that it is asked about.
#[derive(Clone)]
pub(super) struct RowCounter {
    /// 0 for a row that does not qualify.
    sizes: PageCursor<u32>,
    row: usize,
    /// Of the rows before `row`.
    count: usize,
    size: usize,
}

impl RowCounter {
    pub fn new(sizes: PageCursor<u32>) -> Self {
        Self { sizes, row: 0, count: 0, size: 0 }
    }

    /// The count, and the total size, of those before `row`.
    #[inline]
    pub fn before(&mut self, row: usize) -> Result<(usize, usize)> {
        while self.row < row {
            let size = *self.sizes.get(self.row)? as usize;
            self.count += usize::from(size > 0);
            (self.row, self.size) = (self.row + 1, self.size + size);
        }
        while self.row > row {
            let size = *self.sizes.get(self.row - 1)? as usize;
            self.count -= usize::from(size > 0);
            (self.row, self.size) = (self.row - 1, self.size - size);
        }
        Ok((self.count, self.size))
    }

    /// The row that qualifies after `count` others.
    pub fn after(&mut self, count: usize) -> Result<Option<usize>> {
        while self.count > count {
            self.before(self.row - 1)?;
        }
        while self.row < self.sizes.rows() {
            if self.count == count && *self.sizes.get(self.row)? > 0 {
                return Ok(Some(self.row));
            }
            self.before(self.row + 1)?;
        }
        Ok(None)
    }
}
