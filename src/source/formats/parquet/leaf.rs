//! One leaf column, read a few pages ahead of its decoder so that rows can be measured first.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use parking_lot::Mutex;
use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::ParquetError;

use super::flat::{self, RowMark};
use super::no_nulls;
use super::pages::{ChunkPages, PageHeader};
use super::sizes::{Entries, PageSegment, measure, uses_dictionary};
use super::values::TextDictionary;
use crate::error::{Error, Result};
use crate::memory::Reservation;

/// Where a page is, and how many rows start before it.
#[derive(Clone, Copy)]
pub(super) struct PageMark {
    offset: u64,
    rows: u64,
}

pub(super) struct LeafReader {
    pub pages: ChunkPages,
    /// The first page that is not yet loaded.
    next: PageMark,
    next_header: Option<PageHeader>,
    dictionary: Option<Dictionary>,
    /// Later pages may do without the dictionary, since writers give up on one that grows large.
    starts_inside: bool,
    loaded: VecDeque<LoadedPage>,
    segments: VecDeque<PageSegment>,
    /// How many of `loaded` the decoder has taken.
    served: usize,
    /// The rows before the loaded pages, which a new decoder has yet to skip.
    unskipped: usize,
    /// The decoder would turn this into mere text.
    pub failure: Option<Error>,
}

struct LoadedPage {
    page: Page,
    rows: Range<u64>,
    /// Found when [`LeafReader::decode_directly`] first needs them.
    bounds: Option<(Vec<u32>, Reservation)>,
    /// Where [`flat`] has come to.
    mark: RowMark,
}

struct Dictionary {
    header: PageHeader,
    /// Held only until the decoder has made its copy.
    page: Option<Page>,
    entries: Entries,
    /// Made when [`flat`] first needs it.
    texts: Option<(TextDictionary, Reservation)>,
    is_served: bool,
    /// What the decoder's copy takes, and its reservation once there is one.
    copy_bytes: u64,
    copy: Option<Reservation>,
}

impl LeafReader {
    pub fn new(pages: ChunkPages) -> Self {
        Self {
            next: PageMark { offset: pages.range.start, rows: 0 },
            pages,
            next_header: None,
            dictionary: None,
            starts_inside: false,
            loaded: VecDeque::new(),
            segments: VecDeque::new(),
            served: 0,
            unskipped: 0,
            failure: None,
        }
    }

    /// Moves to the page in which `row` starts. `marks` remembers the way for later calls.
    pub fn seek(&mut self, row: u64, marks: &mut Vec<PageMark>) -> Result<()> {
        self.starts_inside = true;
        self.next =
            marks.iter().copied().take_while(|mark| mark.rows <= row).last().unwrap_or(self.next);
        while let Some(header) = self.next_header()?.cloned() {
            if marks.last().is_none_or(|last| last.offset < self.next.offset) {
                marks.push(self.next);
            }
            let is_flat = self.pages.leaf.max_rep_level() == 0;
            match is_flat.then_some(header.values).or(header.rows) {
                Some(rows) if self.next.rows + rows > row => break,
                Some(rows) => {
                    self.next = PageMark { offset: header.range.end, rows: self.next.rows + rows };
                    self.next_header = None;
                }
                None => {
                    self.load()?;
                    self.release(row);
                    if self.next.rows > row {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// What `rows` take when decoded. It stops loading pages once that is over `limit`.
    pub fn measure(&mut self, rows: Range<u64>, limit: u64) -> Result<u64> {
        // A list may go on in the next page, so it is whole only once the next row has begun.
        let needed = rows.end + u64::from(self.pages.leaf.max_rep_level() > 0);
        let (mut bytes, mut counted) = (0u64, 0);
        loop {
            for segment in self.segments.range(counted..).take_while(|it| it.rows.start < rows.end)
            {
                let Range { start, end } = segment.rows;
                let shared = end.min(rows.end).saturating_sub(start.max(rows.start));
                bytes += (segment.bytes as f64 * shared as f64 / (end - start) as f64) as u64;
            }
            counted = self.segments.len();
            if self.next.rows >= needed || bytes > limit || !self.load()? {
                return Ok(bytes);
            }
        }
    }

    /// Decodes `rows`, which have been measured, if [`flat`] or [`no_nulls`] can.
    pub fn decode_directly(
        &mut self,
        rows: Range<u64>,
        data_type: &DataType,
    ) -> Result<Option<ArrayRef>> {
        let (leaf, mut pages) = (&*self.pages.leaf, Vec::new());
        if leaf.physical_type() == Physical::BYTE_ARRAY
            && let Some(Dictionary { page: Some(page), texts: texts @ None, .. }) =
                &mut self.dictionary
        {
            let memory = self.pages.reserve(TextDictionary::bytes_for(page), "a page")?;
            *texts = TextDictionary::of(page).map(|texts| (texts, memory));
        }
        let dictionary = self.dictionary.as_ref().and_then(|it| it.page.as_ref());
        let needed = self
            .loaded
            .iter_mut()
            .filter(|it| it.rows.start < rows.end && it.rows.end > rows.start);
        if leaf.max_rep_level() == 0 {
            let texts = self.dictionary.as_ref().and_then(|it| Some(&it.texts.as_ref()?.0));
            let pages = needed.map(|it| (&it.page, it.rows.clone(), &mut it.mark));
            return Ok(flat::column(pages, (dictionary, texts), rows.clone(), (data_type, leaf)));
        }
        for loaded in needed {
            if loaded.bounds.is_none() {
                let memory =
                    self.pages.reserve(8 * (loaded.rows.end - loaded.rows.start), "a page")?;
                loaded.bounds =
                    no_nulls::row_bounds(&loaded.page, leaf).map(|bounds| (bounds, memory));
            }
            let Some((bounds, _)) = &loaded.bounds else { return Ok(None) };
            pages.push((&loaded.page, loaded.rows.clone(), &bounds[..]));
        }
        Ok(no_nulls::lists(&pages, dictionary, rows, (data_type, leaf)))
    }

    /// Frees the pages that hold only rows before `row`.
    pub fn release(&mut self, row: u64) {
        while self.loaded.pop_front_if(|loaded| loaded.rows.end <= row).is_some() {
            self.served = self.served.saturating_sub(1);
        }
        while self.segments.pop_front_if(|segment| segment.rows.end <= row).is_some() {}
    }

    pub fn held_bytes(&self) -> usize {
        let pages = self.loaded.iter().map(|loaded| loaded.page.buffer().len());
        pages.chain(self.dictionary.as_ref().map(|dictionary| dictionary.copy_bytes as usize)).sum()
    }

    /// Fails if the column has more rows than its row group says.
    pub fn check_end(&mut self, rows: u64) -> Result<()> {
        if self.next.rows != rows {
            return Err(self.pages.damaged("the number of rows is not that of the row group"));
        }
        Ok(())
    }

    fn next_header(&mut self) -> Result<Option<&PageHeader>> {
        while self.next_header.is_none() && self.next.offset < self.pages.range.end {
            let header = self.pages.header(self.next.offset)?;
            if header.is_data && header.values > 0 {
                self.next_header = Some(header);
            } else {
                if header.is_dictionary && !self.starts_inside {
                    self.dictionary = Some(self.read_dictionary()?);
                }
                self.next.offset = header.range.end;
            }
        }
        Ok(self.next_header.as_ref())
    }

    /// Loads one more page, if there is one.
    fn load(&mut self) -> Result<bool> {
        self.next_header()?;
        let Some(header) = self.next_header.take() else { return Ok(false) };
        let page = self.pages.page(&header)?;
        if uses_dictionary(&page) && self.dictionary.is_none() {
            self.dictionary = Some(self.read_dictionary()?);
        }
        let has_lengths = matches!(
            page.encoding(),
            Encoding::DELTA_BYTE_ARRAY | Encoding::DELTA_LENGTH_BYTE_ARRAY
        );
        let _lengths =
            has_lengths.then(|| self.pages.reserve(8 * header.values, "a page")).transpose()?;
        let no_entries = Entries::default();
        let entries = self.dictionary.as_ref().map_or(&no_entries, |it| &it.entries);
        let first = self.next.rows;
        let row_sizes = measure(&page, &self.pages.leaf, entries, first)
            .ok_or_else(|| self.pages.damaged("a page cannot be read"))?;
        self.next = PageMark { offset: header.range.end, rows: first + row_sizes.rows };
        let rows = first - u64::from(row_sizes.continues)..self.next.rows;
        self.loaded.push_back(LoadedPage { page, rows, bounds: None, mark: RowMark::default() });
        self.segments.extend(row_sizes.segments);
        Ok(true)
    }

    fn read_dictionary(&mut self) -> Result<Dictionary> {
        let header = self.pages.header(self.pages.range.start)?;
        if !header.is_dictionary {
            return Err(self.pages.damaged("the dictionary is missing"));
        }
        let page = self.pages.page(&header)?;
        let is_text = self.pages.leaf.physical_type() == Physical::BYTE_ARRAY;
        let copy_bytes = page.buffer().len() as u64 + if is_text { 4 * header.values } else { 0 };
        let entries = if is_text { Entries::of(&page) } else { Entries::default() };
        Ok(Dictionary {
            header,
            page: Some(page),
            entries,
            texts: None,
            is_served: false,
            copy_bytes,
            copy: None,
        })
    }

    fn serve(&mut self) -> Result<Option<Page>> {
        if self.unskipped > 0 {
            return Err(Error::internal("the Parquet decoder did not skip to its first row"));
        }
        if self.served == self.loaded.len() && !self.load()? {
            return Ok(None);
        }
        let page = &self.loaded[self.served].page;
        match self.dictionary.as_mut().filter(|it| !it.is_served && uses_dictionary(page)) {
            Some(dictionary) => {
                if dictionary.copy.is_none() {
                    dictionary.copy = Some(self.pages.reserve(dictionary.copy_bytes, "a page")?);
                }
                (dictionary.is_served, dictionary.texts) = (true, None);
                dictionary
                    .page
                    .take()
                    .map_or_else(|| self.pages.page(&dictionary.header), Ok)
                    .map(Some)
            }
            None => {
                self.served += 1;
                Ok(Some(page.clone()))
            }
        }
    }
}

/// A leaf, as the parquet crate's decoder sees it.
pub(super) struct PageFeed(Arc<Mutex<LeafReader>>);

impl PageFeed {
    /// Starts over for a new decoder. The pages already freed appear as one, which it must skip.
    pub fn restart(shared: &Arc<Mutex<LeafReader>>) -> Box<dyn PageIterator> {
        struct Once(Option<PageFeed>);
        impl Iterator for Once {
            type Item = Result<Box<dyn PageReader>, ParquetError>;
            fn next(&mut self) -> Option<Self::Item> {
                Some(Ok(Box::new(self.0.take()?)))
            }
        }
        impl PageIterator for Once {}

        let mut leaf = shared.lock();
        leaf.served = 0;
        leaf.unskipped = leaf.loaded.front().map_or(leaf.next.rows, |it| it.rows.start) as usize;
        leaf.dictionary.iter_mut().for_each(|dictionary| dictionary.is_served = false);
        Box::new(Once(Some(Self(Arc::clone(shared)))))
    }

    fn with<T>(&self, job: impl FnOnce(&mut LeafReader) -> Result<T>) -> Result<T, ParquetError> {
        let mut leaf = self.0.lock();
        job(&mut leaf)
            .map_err(|error| ParquetError::General(leaf.failure.insert(error).to_string()))
    }
}

impl PageReader for PageFeed {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        self.with(LeafReader::serve)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        self.with(|leaf| {
            let num_rows = (leaf.unskipped > 0).then_some(leaf.unskipped);
            let is_more = num_rows.is_some()
                || leaf.served < leaf.loaded.len()
                || leaf.next_header()?.is_some();
            Ok(is_more.then_some(PageMetadata { num_rows, num_levels: None, is_dict: false }))
        })
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.0.lock().unskipped = 0;
        Ok(())
    }
}

impl Iterator for PageFeed {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
