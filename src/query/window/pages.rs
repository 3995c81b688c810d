//! Sorted rows that can be read at any number, from memory or from storage.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use arrow::array::RecordBatch;

use crate::error::Result;
use crate::memory::Reservation;
use crate::query::stored::StoredRows;
use crate::rows::CHUNK_BYTES;
use crate::task::TaskContext;

/// Enough for the current row and both ends of a frame to share what is decoded.
const CACHED_PAGES: usize = 6;

pub(super) struct RowPages {
    /// The first row of each page, and then the number of rows.
    starts: Vec<usize>,
    source: PageSource,
    pub context: TaskContext,
}

enum PageSource {
    Loaded(RecordBatch),
    Stored { pages: Vec<StoredRows>, cache: RefCell<VecDeque<Cached>> },
}

struct Cached {
    page: usize,
    rows: RecordBatch,
    _memory: Reservation,
}

impl RowPages {
    pub fn loaded(rows: RecordBatch, page_rows: usize, context: &TaskContext) -> Rc<Self> {
        let starts = (0..rows.num_rows()).step_by(page_rows).chain([rows.num_rows()]).collect();
        Rc::new(Self { starts, source: PageSource::Loaded(rows), context: context.clone() })
    }

    pub fn stored(whole: &StoredRows, page_rows: usize, context: &TaskContext) -> Rc<Self> {
        let row_footprint = whole.footprint() / whole.rows().max(1);
        let most = (CHUNK_BYTES / 4).min(context.tuning.part_bytes / 8);
        let pages = whole.split((page_rows * row_footprint).min(most));
        let mut starts = vec![0];
        pages.iter().for_each(|page| starts.push(starts[starts.len() - 1] + page.rows()));
        let source = PageSource::Stored { pages, cache: RefCell::default() };
        Rc::new(Self { starts, source, context: context.clone() })
    }

    pub fn rows(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// Of one page.
    pub fn most_rows(&self) -> usize {
        self.starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }

    pub fn is_stored(&self) -> bool {
        matches!(self.source, PageSource::Stored { .. })
    }

    /// The page that holds `row`, and the numbers of its rows.
    pub fn around(&self, row: usize) -> Result<(Range<usize>, RecordBatch)> {
        self.context.cancel.check()?;
        let page = self.starts.partition_point(|&start| start <= row) - 1;
        let numbers = self.starts[page]..self.starts[page + 1];
        let (pages, mut cache) = match &self.source {
            PageSource::Loaded(all) => {
                return Ok((numbers.clone(), all.slice(numbers.start, numbers.len())));
            }
            PageSource::Stored { pages, cache, .. } => (pages, cache.borrow_mut()),
        };
        let found = cache.iter().position(|it| it.page == page).and_then(|at| cache.remove(at));
        cache.truncate(CACHED_PAGES - 1);
        let cached = match found {
            Some(cached) => cached,
            None => {
                let (rows, _memory) = pages[page].load("a page of a window", &self.context)?;
                Cached { page, rows, _memory }
            }
        };
        let rows = cached.rows.clone();
        cache.push_front(cached);
        Ok((numbers, rows))
    }

    /// Shows `visit` these rows, a page at a time.
    pub fn each(
        &self,
        mut rows: Range<usize>,
        mut visit: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        while !rows.is_empty() {
            let (numbers, page) = self.around(rows.start)?;
            visit(page.slice(rows.start - numbers.start, numbers.end.min(rows.end) - rows.start))?;
            rows.start = numbers.end;
        }
        Ok(())
    }

    /// Reads the value that `derive` gives for each row of a page.
    pub fn cursor<T>(
        self: &Rc<Self>,
        derive: impl Fn(&RecordBatch) -> Result<Vec<T>> + 'static,
    ) -> PageCursor<T> {
        self.numbered_cursor(move |page, _| derive(page))
    }

    /// `derive` also gets the number of the page's first row.
    pub fn numbered_cursor<T>(
        self: &Rc<Self>,
        derive: impl Fn(&RecordBatch, usize) -> Result<Vec<T>> + 'static,
    ) -> PageCursor<T> {
        let none = || (0, Vec::new());
        PageCursor {
            pages: Rc::clone(self),
            derive: Rc::new(derive),
            current: none(),
            previous: none(),
        }
    }
}

type Derive<T> = dyn Fn(&RecordBatch, usize) -> Result<Vec<T>>;

/// Fast while the rows that it is asked for lie near each other.
pub(super) struct PageCursor<T> {
    pages: Rc<RowPages>,
    derive: Rc<Derive<T>>,
    /// A page's first row and values. Two are kept, for going to and fro over the edge of one.
    current: (usize, Vec<T>),
    previous: (usize, Vec<T>),
}

impl<T> PageCursor<T> {
    #[inline(always)]
    pub fn get(&mut self, row: usize) -> Result<&T> {
        if row.wrapping_sub(self.current.0) >= self.current.1.len() {
            self.turn_to(row)?;
        }
        Ok(&self.current.1[row - self.current.0])
    }

    #[cold]
    fn turn_to(&mut self, row: usize) -> Result<()> {
        std::mem::swap(&mut self.current, &mut self.previous);
        if row.wrapping_sub(self.current.0) >= self.current.1.len() {
            let (numbers, page) = self.pages.around(row)?;
            self.current = (numbers.start, (self.derive)(&page, numbers.start)?);
        }
        Ok(())
    }

    /// Of all pages.
    pub fn rows(&self) -> usize {
        self.pages.rows()
    }
}

/// The same values, with a place of its own.
impl<T> Clone for PageCursor<T> {
    fn clone(&self) -> Self {
        let (pages, derive) = (Rc::clone(&self.pages), Rc::clone(&self.derive));
        Self { pages, derive, current: (0, Vec::new()), previous: (0, Vec::new()) }
    }
}
