//! Flat files of token ids, with or without Megatron's index of their documents.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, ListArray, make_array};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Fields, Schema};

use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS};
use crate::source::chunk::{self, Batches, until_error};
use crate::source::conform::conform;
use crate::source::file::{Files, Handle, RangeReader, SourceFile, each_file};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::list;
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::schema;
use crate::task::{CancelToken, Threads};

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_tokens",
    options: &["dtype", "length"],
    extensions: &[],
    shared_extensions: &["bin"],
    contents: Contents::Magic(&[]),
    open: |files, options, threads| Ok(Arc::new(TokenFiles::open(files, options, threads)?)),
};

const DTYPES: [(&str, &DataType); 6] = [
    ("uint8", &DataType::UInt8),
    ("int16", &DataType::Int16),
    ("uint16", &DataType::UInt16),
    ("int32", &DataType::Int32),
    ("uint32", &DataType::UInt32),
    ("int64", &DataType::Int64),
];
/// The magic, the version, the dtype, and the counts of sequences and of the documents' bounds.
const INDEX_HEADER_BYTES: u64 = 34;

struct TokenFiles {
    files: Vec<Arc<TokenFile>>,
    item: DataType,
}

#[derive(Debug)]
struct TokenFile {
    dtype: &'static DataType,
    /// Where the tokens start.
    start: u64,
    rows: u64,
    cut: RowCut,
}

#[derive(Debug)]
enum RowCut {
    Length(u64),
    Documents(DocumentIndex),
}

struct DocumentIndex {
    file: Arc<SourceFile>,
    sequences: u64,
    documents: u64,
}

/// What shards know it by.
impl std::fmt::Debug for DocumentIndex {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        (self.file.bytes, &self.file.version).fmt(f)
    }
}

fn width(dtype: &DataType) -> u64 {
    dtype.primitive_width().unwrap_or(1) as u64
}

/// The 64-bit numbers at `places` of the array that begins at `start`.
fn numbers(handle: &Handle, start: u64, places: Range<u64>) -> Result<Vec<u64>> {
    let bytes = handle.read(start + 8 * places.start..start + 8 * places.end, "a part")?;
    Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

impl DocumentIndex {
    fn open(
        file: Arc<SourceFile>,
        tokens: &SourceFile,
        cancel: &CancelToken,
    ) -> Result<(Self, &'static DataType)> {
        let handle = file.open(cancel)?;
        let header = handle.read(0..INDEX_HEADER_BYTES, "the header")?;
        let dtype = match header.strip_prefix(b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0").map(|rest| rest[0])
        {
            Some(1) => &DataType::UInt8,
            Some(3) => &DataType::Int16,
            Some(4) => &DataType::Int32,
            Some(5) => &DataType::Int64,
            Some(8) => &DataType::UInt16,
            _ => {
                return Err(
                    file.damaged("it is not Megatron's index of whole numbers, in version 1")
                );
            }
        };
        let counts = numbers(&handle, 18, 0..2)?;
        let bytes = u128::from(counts[0]) * 12 + u128::from(counts[1]) * 8;
        if counts[1] == 0 || bytes > (file.bytes - INDEX_HEADER_BYTES).into() {
            return Err(file.damaged("it is shorter than its header says"));
        }
        let index = Self { file, sequences: counts[0], documents: counts[1] - 1 };
        let mut end = 0;
        if let Some(last) = index.sequences.checked_sub(1) {
            let at = INDEX_HEADER_BYTES + 4 * last;
            let length: u32 = bytemuck::pod_read_unaligned(&handle.read(at..at + 4, "a part")?);
            end = numbers(&handle, index.pointers(), last..last + 1)?[0];
            end = end.saturating_add(u64::from(length) * width(dtype));
        }
        let bound = |at: u64| Ok::<_, Error>(numbers(&handle, index.bounds(), at..at + 1)?[0]);
        if end != tokens.bytes || (bound(0)?, bound(index.documents)?) != (0, index.sequences) {
            return Err(Error::data(format!("{} is not the index of all of {tokens}", index.file))
                .with_help("one of them may be cut short: copy or write both again"));
        }
        Ok((index, dtype))
    }

    fn pointers(&self) -> u64 {
        INDEX_HEADER_BYTES + 4 * self.sequences
    }

    fn bounds(&self) -> u64 {
        self.pointers() + 8 * self.sequences
    }

    /// The byte at which each of `rows` starts, and that at which the last ends.
    fn starts(&self, rows: Range<u64>, tokens: &Handle) -> Result<Vec<u64>> {
        let handle = self.file.open(&tokens.cancel)?;
        let firsts = numbers(&handle, self.bounds(), rows.start..rows.end + 1)?;
        let (first, last) = (firsts[0], firsts[firsts.len() - 1]);
        if !firsts.is_sorted() || last > self.sequences {
            return Err(self.file.damaged("its documents are out of order"));
        }
        let pointers = numbers(&handle, self.pointers(), first..self.sequences.min(last + 1))?;
        let start =
            |at: u64| pointers.get((at - first) as usize).copied().unwrap_or(tokens.file.bytes);
        Ok(firsts.into_iter().map(start).collect())
    }
}

impl TokenFile {
    fn open(file: &Arc<SourceFile>, options: Options, cancel: &CancelToken) -> Result<Self> {
        let named = options.choice("dtype", &DTYPES)?;
        let length = options.get("length", "a whole number from 1 to 2^24", |value| {
            u64::try_from(value.as_int()?).ok().filter(|it| (1..=1 << 24).contains(it))
        })?;
        let stem = file.name.strip_suffix(".bin").unwrap_or(&file.name);
        let index = list::beside(file, &format!("{stem}.idx"), cancel)?;
        let index = index.map(|index| DocumentIndex::open(index, file, cancel)).transpose()?;
        let head = file.open(cancel)?.read(0..file.bytes.min(4096), "the start")?;
        let (start, stated) = match &index {
            Some((_, dtype)) => (0, Some(*dtype)),
            None => header_of(&head, file)?,
        };
        if let Some((named, stated)) =
            named.zip(stated).filter(|(named, stated)| width(named) != width(stated))
        {
            return Err(Error::spec(format!("{file} holds {stated}, and dtype says {named}"))
                .with_help("leave out dtype"));
        }
        let words = head.as_chunks::<4>().0;
        // Read in halves, ids under 2^18 have next to nothing in every other place.
        let looks_wider = words.len() >= 16
            && words.iter().all(|&word| u32::from_le_bytes(word) < 1 << 18)
            && words.iter().any(|&word| u32::from_le_bytes(word) as u16 > 3);
        if looks_wider && stated.or(named).is_none() {
            return Err(Error::data(format!("{file} looks like ids of more than 16 bits"))
                .with_help("give read_tokens its dtype, such as 'uint32'"));
        }
        let dtype = stated.or(named).unwrap_or(&DataType::UInt16);
        if !(file.bytes - start).is_multiple_of(width(dtype)) {
            return Err(file.damaged(format_args!("its size is not that of a number of {dtype}")));
        }
        let (rows, cut) = match (length, index) {
            (Some(length), _) => {
                ((file.bytes - start).div_ceil(length * width(dtype)), RowCut::Length(length))
            }
            (None, Some((index, _))) => (index.documents, RowCut::Documents(index)),
            (None, None) => {
                return Err(Error::spec(format!(
                    "{file} has no {stem}.idx beside it to say where its documents end"
                ))
                .with_help("give read_tokens the length of a row, as in length => 1024"));
            }
        };
        Ok(Self { dtype, start, rows, cut })
    }

    /// As [`DocumentIndex::starts`].
    fn starts(&self, rows: Range<u64>, handle: &Handle) -> Result<Vec<u64>> {
        let (width, end) = (width(self.dtype), handle.file.bytes);
        let starts = match &self.cut {
            RowCut::Documents(index) => index.starts(rows, handle)?,
            RowCut::Length(length) => (rows.start..=rows.end)
                .map(|row| end.min(self.start + row * length * width))
                .collect(),
        };
        match starts.is_sorted() && starts.iter().all(|it| it.is_multiple_of(width)) {
            true => Ok(starts),
            false => Err(handle.file.damaged("its index has documents out of order")),
        }
    }

    fn lists(&self, starts: &[u64], item: &DataType, reader: &mut RangeReader) -> Result<ArrayRef> {
        let (first, end, width) = (starts[0], starts[starts.len() - 1], width(self.dtype));
        let (count, file) = (((end - first) / width) as usize, Arc::clone(&reader.handle.file));
        let mut memory = file.pool().nothing(Kind::Readers);
        memory.cover_value(
            count * self::width(item) as usize,
            2,
            format_args!("a row of {file}"),
        )?;
        let bytes = Buffer::from_slice_ref(reader.read(first..end, "a row")?);
        let stored = ArrayData::builder(self.dtype.clone()).len(count).add_buffer(bytes).build()?;
        let ends =
            OffsetBuffer::new(starts.iter().map(|it| ((it - first) / width) as i32).collect());
        let values = conform(&make_array(stored), item)?;
        Ok(Arc::new(ListArray::try_new(schema::item(item.clone()), ends, values, None)?))
    }
}

/// Where the tokens start, and their type if the file says. llm.c's files, which nanoGPT's
/// descendants also read, start with 256 numbers: a magic, a version and the count of tokens.
fn header_of(head: &[u8], file: &SourceFile) -> Result<(u64, Option<&'static DataType>)> {
    const HEADER_BYTES: u64 = 1024;
    if head.starts_with(b"\x93NUMPY") {
        return Err(Error::spec(format!("{file} is a .npy file")).with_help("use read_npy"));
    }
    let mut words = head.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    let dtype = match [words.next(), words.next()] {
        [Some(20240520), Some(1)] => &DataType::UInt16,
        [Some(20240801), Some(7)] => &DataType::UInt32,
        _ => return Ok((0, None)),
    };
    match words.next().map(|count| HEADER_BYTES + u64::from(count) * width(dtype)) {
        Some(bytes) if bytes == file.bytes => Ok((HEADER_BYTES, Some(dtype))),
        _ => Err(file.damaged("its size is not what its header says")),
    }
}

impl TokenFiles {
    fn open(files: &Files, options: Options, threads: &Threads) -> Result<Self> {
        let open = |file: &_, cancel: &_| TokenFile::open(file, options, cancel).map(Arc::new);
        let files = each_file(files, threads, open)?;
        let is_wide = files.iter().any(|it| matches!(it.dtype, DataType::UInt32 | DataType::Int64));
        Ok(Self { files, item: if is_wide { DataType::Int64 } else { DataType::Int32 } })
    }
}

impl Format for TokenFiles {
    fn fields(&self) -> Fields {
        vec![Field::new("tokens", DataType::List(schema::item(self.item.clone())), true)].into()
    }

    fn notes(&self) -> Vec<String> {
        vec![format!("tokens of {}, rows: {}", self.files[0].dtype, self.rows().unwrap_or(0))]
    }

    fn rows(&self) -> Option<u64> {
        Some(self.files.iter().map(|file| file.rows).sum())
    }

    fn rows_before(&self, split: &FileSplit) -> Option<u64> {
        Some(split.range.start)
    }

    fn companions(&self) -> Vec<Arc<SourceFile>> {
        let index = |file: &Arc<TokenFile>| match &file.cut {
            RowCut::Documents(index) => Some(Arc::clone(&index.file)),
            RowCut::Length(_) => None,
        };
        self.files.iter().filter_map(index).collect()
    }

    fn reading(&self, index: usize, _: &SourceFile, _: &ScanRequest) -> String {
        format!("{:?}", self.files[index])
    }

    fn splits(&self, index: usize, file: &SourceFile, by: Partitioning) -> Vec<FileSplit> {
        let own = &self.files[index];
        let decoded_bytes = file.bytes / width(own.dtype) * width(&self.item);
        FileSplit { range: 0..own.rows, ..FileSplit::whole(index, file, decoded_bytes) }.divide(by)
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let (own, handle, item) =
            (Arc::clone(&self.files[split.file]), file.open(cancel)?, self.item.clone());
        let fields: Fields = wanted.among(&self.fields()).into_iter().map(|it| it.1).collect();
        let (schema, mut left) = (Arc::new(Schema::new(fields)), split.range.clone());
        let start_of = |row: u64| Ok::<_, Error>(own.starts(row..row, &handle)?[0]);
        let mut reader = RangeReader::new(&handle, start_of(left.start)?..start_of(left.end)?, 1);
        let (most_bytes, mut starts) =
            (CHUNK_BYTES as u64 / width(&item) * width(own.dtype), Vec::new());
        Ok(Box::new(until_error(move || {
            if left.is_empty() {
                return Ok(None);
            } else if starts.len() < 2 {
                starts =
                    own.starts(left.start..left.end.min(left.start + CHUNK_ROWS as u64), &handle)?;
            }
            let rows = starts[1..].partition_point(|end| end - starts[0] <= most_bytes).max(1);
            let lists =
                schema.fields().iter().map(|_| own.lists(&starts[..=rows], &item, &mut reader));
            let batch = chunk::with_rows(Arc::clone(&schema), lists.collect::<Result<_>>()?, rows)?;
            starts.drain(..rows);
            left.start += rows as u64;
            Ok(Some(batch))
        })))
    }
}
