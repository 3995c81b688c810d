//! The stored pages of a column chunk. Each is reserved from its header, before it is read.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::TimeUnit;
use parquet::basic::{Compression, Type as Physical};
use parquet::column::page::{Page, PageReader};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::dictionaries::GroupDictionaries;
use super::sizes::{sections, uses_dictionary};
use super::thrift::{STRUCT, Thrift};
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::source::file::{Handle, RangeReader, counted};
use crate::warning::Warning;

/// A header is longer than the first guess only when it holds the statistics of long values.
const HEADER_GUESSES: [u64; 4] = [256, 16 << 10, 1 << 20, 32 << 20];

#[derive(Clone, Default)]
pub(super) struct PageHeader {
    /// The header and the body.
    pub range: Range<u64>,
    pub is_data: bool,
    pub is_dictionary: bool,
    pub values: u64,
    /// Only pages of the second version say.
    pub rows: Option<u64>,
    uncompressed_bytes: u64,
}

pub(super) struct ChunkPages {
    pub leaf: ColumnDescPtr,
    pub range: Range<u64>,
    compression: Compression,
    values: u64,
    int96: TimeUnit,
    stretch: RangeReader,
    dictionaries: Option<Arc<GroupDictionaries>>,
}

impl ChunkPages {
    pub fn new(
        handle: &Arc<Handle>,
        chunk: &ColumnChunkMetaData,
        sharers: usize,
        int96: TimeUnit,
        dictionaries: Option<Arc<GroupDictionaries>>,
    ) -> Result<Self> {
        let file = &handle.file;
        if chunk.file_path().is_some_and(|path| !path.is_empty()) {
            return Err(Error::data(format!("{file} holds only the metadata of other files")));
        }
        // Some writers give 0 as the offset of a dictionary that is not there.
        let dictionary = chunk.dictionary_page_offset().filter(|&offset| offset > 0);
        let start = u64::try_from(dictionary.unwrap_or(chunk.data_page_offset())).ok();
        let range = start.zip(u64::try_from(chunk.compressed_size()).ok());
        let range = range.map(|(start, len)| start..start + len).filter(|it| it.end <= file.bytes);
        let range = range.ok_or_else(|| file.damaged("a column lies outside it"))?;
        Ok(Self {
            leaf: chunk.column_descr_ptr(),
            compression: chunk.compression(),
            values: chunk.num_values() as u64,
            int96,
            stretch: RangeReader::new(handle, range.clone(), sharers),
            range,
            dictionaries,
        })
    }

    pub fn begin(&mut self) -> Result<()> {
        self.stretch.begin()
    }

    pub fn reserve(&self, bytes: u64, what: &str) -> Result<Reservation> {
        self.stretch.handle.reserve(bytes as usize, format_args!("{what} of {self}"))
    }

    pub fn damaged(&self, cause: impl fmt::Display) -> Error {
        self.stretch.handle.file.damaged(format_args!("in {self}, {cause}"))
    }

    pub fn header(&mut self, offset: u64) -> Result<PageHeader> {
        for guess in HEADER_GUESSES {
            let end = (offset + guess).min(self.range.end);
            match parse_header(&self.stretch.read(offset..end, "a page header")?, offset) {
                Some(header) if self.is_plausible(&header) => return Ok(header),
                None if end < self.range.end => {}
                _ => break,
            }
        }
        Err(self.damaged("a page header cannot be read"))
    }

    fn is_plausible(&self, header: &PageHeader) -> bool {
        let most_values = match header.is_dictionary {
            true if self.leaf.physical_type() == Physical::BOOLEAN => 2,
            true => header.uncompressed_bytes,
            false => self.values,
        };
        header.range.end <= self.range.end && header.values <= most_values
    }

    pub fn page(&mut self, header: &PageHeader) -> Result<Page> {
        let kept = self.dictionaries.clone().filter(|_| header.is_dictionary);
        if let Some(page) = kept.as_ref().and_then(|kept| kept.get(header.range.start)) {
            return Ok(page);
        }
        let page = self.read_page(header)?;
        kept.inspect(|kept| kept.keep(header.range.start, &page, self.stretch.handle.file.pool()));
        Ok(page)
    }

    /// Reads, checks and decompresses a page.
    fn read_page(&mut self, header: &PageHeader) -> Result<Page> {
        let stored_bytes = header.range.end - header.range.start;
        let is_compressed = self.compression != Compression::UNCOMPRESSED;
        let decoded_bytes = if is_compressed { header.uncompressed_bytes } else { 0 };

        let copy_bytes = if header.is_dictionary { header.uncompressed_bytes } else { 0 };
        let peak_bytes = decoded_bytes + stored_bytes.max(copy_bytes);
        let mut reservation = self.reserve(peak_bytes, "a page").map_err(|refusal| {
            // The limit that the refusal names must also hold one of its values, decoded and passed
            // on.
            let value_bytes = header.uncompressed_bytes / header.values.max(1);
            self.reserve(peak_bytes + 3 * value_bytes, "decoding a page").err().unwrap_or(refusal)
        })?;
        reservation.resize(decoded_bytes as usize, "a page")?;
        let what = format!("a page of {self}");
        let stored = Arc::new(self.stretch.read(header.range.clone(), what)?);

        let decode = || {
            let chunk = ColumnChunkMetaData::builder(Arc::clone(&self.leaf))
                .set_compression(self.compression)
                .set_total_compressed_size(stored_bytes as i64)
                .build()?;
            SerializedPageReader::new(stored, &chunk, 0, None)?.get_next_page()
        };
        let file = &self.stretch.handle.file;
        let page = file.decode(|| decode().map_err(|cause| format!("in {self}: {cause}")))?;
        let page = page.filter(|page| u64::from(page.num_values()) == header.values);
        let mut page = page.ok_or_else(|| self.damaged("a page cannot be read"))?;
        let (Page::DataPage { buf, .. }
        | Page::DataPageV2 { buf, .. }
        | Page::DictionaryPage { buf, .. }) = &mut page;
        *buf = counted(std::mem::take(buf), reservation);
        if self.leaf.physical_type() == Physical::INT96 {
            self.check_int96(&page)?;
        }
        Ok(page)
    }

    /// No 64-bit timestamp has both the range and the precision of these.
    fn check_int96(&self, page: &Page) -> Result<()> {
        /// The Julian days that nanoseconds from 1970 reach.
        const NANOSECOND_DAYS: Range<i32> = 2_333_837..2_547_339;
        let is_plain = page.is_dictionary_page() || !uses_dictionary(page);
        let values = sections(page, &self.leaf).filter(|_| is_plain).map_or(&[][..], |it| it[2]);
        let Handle { file, .. } = &*self.stretch.handle;
        for value in values.chunks_exact(12) {
            let nanoseconds: i64 = bytemuck::pod_read_unaligned(&value[..8]);
            let day: i32 = bytemuck::pod_read_unaligned(&value[8..]);
            if self.int96 == TimeUnit::Nanosecond && !NANOSECOND_DAYS.contains(&day) {
                return Err(Error::data(format!(
                    "{self} of {file} has a time outside 1678 to 2261"
                ))
                .with_help("leave out int96 => 'ns', to read microseconds"));
            } else if self.int96 != TimeUnit::Nanosecond && nanoseconds % 1000 != 0 {
                file.monitor().warn(Warning::TimePrecision, format_args!(
                    "the times of {self} are cut to microseconds; read_parquet(…, int96 => 'ns') keeps nanoseconds"
                ));
                break;
            }
        }
        Ok(())
    }
}

impl fmt::Display for ChunkPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "column \"{}\"", self.leaf.path().parts().first().map_or("", String::as_str))
    }
}

fn parse_header(bytes: &[u8], offset: u64) -> Option<PageHeader> {
    let (mut header, mut body_bytes) = (PageHeader::default(), None);
    let size = |thrift: &mut Thrift| thrift.size().filter(|&size| size <= i32::MAX as u64);
    let mut thrift = Thrift::new(bytes);
    thrift.fields(|thrift, id, kind| match (id, kind) {
        (1, _) => thrift.size().map(|page_type| {
            (header.is_data, header.is_dictionary) = (matches!(page_type, 0 | 3), page_type == 2);
        }),
        (2, _) => size(thrift).map(|size| header.uncompressed_bytes = size),
        (3, _) => size(thrift).map(|size| body_bytes = Some(size)),
        (5 | 7 | 8, STRUCT) => thrift.fields(|thrift, inner, kind| match (id, inner) {
            (_, 1) => size(thrift).map(|values| header.values = values),
            (8, 3) => size(thrift).map(|rows| header.rows = Some(rows)),
            _ => thrift.skip(kind),
        }),
        _ => thrift.skip(kind),
    })?;
    header.range = offset..offset + thrift.position as u64 + body_bytes?;
    Some(header)
}
