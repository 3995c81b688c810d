//! NumPy's `.npy`: a row for each entry of the first axis, in one column.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayData, ArrayRef, BooleanArray, StringArray, make_array};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use regex::bytes::Regex;

use crate::error::{Error, Result};
use crate::rows::most_chunk_rows;
use crate::source::chunk::{self, Batches, until_error};
use crate::source::conform::conform;
use crate::source::file::{Files, Handle, RangeReader, SourceFile, each_file};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::partitioning::Partitioning;
use crate::source::schema::{self, Clash, MAX_DEPTH};
use crate::source::tensor;
use crate::task::{CancelToken, Threads};

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_npy",
    options: &[],
    extensions: &["npy"],
    shared_extensions: &[],
    contents: Contents::Magic(&[b"\x93NUMPY"]),
    open: |files, _, threads| Ok(Arc::new(Npy::open(files, threads)?)),
};

struct Npy {
    headers: Vec<Arc<NpyHeader>>,
    fields: Fields,
}

struct NpyHeader {
    /// NumPy's letter for the kind of element, and the bytes of one.
    kind: u8,
    width: usize,
    element: DataType,
    is_big_endian: bool,
    is_fortran: bool,
    rows: u64,
    /// The axes after the first.
    axes: Vec<usize>,
    row_bytes: usize,
    start: u64,
    fields: Fields,
}

impl Npy {
    pub fn open(files: &Files, threads: &Threads) -> Result<Self> {
        let headers = each_file(files, threads, |file, cancel| {
            Ok(Arc::new(NpyHeader::read(&*file.open(cancel)?)?))
        })?;
        let schemas = headers.iter().zip(files).map(|(header, file)| (&header.fields, &**file));
        Ok(Self { fields: schema::merge(schemas, Clash::Refuse)?, headers })
    }
}

impl NpyHeader {
    fn read(handle: &Handle) -> Result<Self> {
        static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
            [
                r"'descr':\s*'([<>|=])([a-zA-Z])([0-9]{0,8})(\[[a-zA-Z]+\])?'",
                r"'fortran_order':\s*(True|False)",
                r"'shape':\s*\(([0-9L, ]*)\)",
            ]
            .map(|pattern| Regex::new(&format!("(?-u){pattern}")).expect("the patterns are fixed"))
        });
        let file = &handle.file;
        let (text_start, len) =
            match handle.read(0..file.bytes.min(12), "the header")?.strip_prefix(b"\x93NUMPY") {
                Some(&[1, _, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0])),
                Some(&[2 | 3, _, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d])),
                _ => return Err(file.damaged("it does not start as a .npy file does")),
            };
        let start = text_start + u64::from(len);
        let text = handle.read(text_start..start, "the header")?;
        let unsupported = || {
            Error::data(format!(
                "{file} holds objects, records or another dtype that is not supported"
            ))
            .with_help("save an array of numbers, booleans, strings or datetimes")
        };
        let [descr, order, shape] = PATTERNS.each_ref().map(|pattern| pattern.captures(&text));
        let (order, shape) =
            order.zip(shape).ok_or_else(|| file.damaged("its header cannot be read"))?;
        let descr = descr.ok_or_else(unsupported)?;
        let (kind, size) = (descr[2][0], String::from_utf8_lossy(&descr[3]).parse().unwrap_or(0));
        let element = element_type(kind, size, descr.get(4).map_or(b"", |unit| unit.as_bytes()))
            .ok_or_else(unsupported)?;
        let width = if kind == b'U' { 4 * size } else { size };

        let shape = String::from_utf8_lossy(&shape[1]);
        let axes =
            shape.split([',', ' ', 'L']).filter(|axis| !axis.is_empty()).map(str::parse::<usize>);
        let mut axes = axes.collect::<Result<Vec<_>, _>>().map_err(|cause| file.damaged(cause))?;
        let rows = if axes.is_empty() { 1 } else { axes.remove(0) as u64 };
        let row_bytes = axes.iter().try_fold(width, |bytes, &axis| bytes.checked_mul(axis));
        let Some(row_bytes) = row_bytes
            .filter(|bytes| (1..=i32::MAX as usize).contains(bytes) && axes.len() <= MAX_DEPTH)
        else {
            return Err(Error::data(format!(
                "{file} has the shape ({shape}), whose rows are empty or over 2 GiB"
            )));
        };
        if rows.checked_mul(row_bytes as u64) != Some(file.bytes - start) {
            return Err(file.damaged(format_args!("its size is not that of the shape ({shape})")));
        }
        let nest = |inner, &axis: &usize| DataType::FixedSizeList(schema::item(inner), axis as i32);
        let fields =
            vec![Field::new("value", axes.iter().rev().fold(element.clone(), nest), true)].into();
        let (is_big_endian, is_fortran) =
            (&descr[1] == b">", &order[1] == b"True" && !axes.is_empty());
        Ok(Self {
            kind,
            width,
            element,
            is_big_endian,
            is_fortran,
            rows,
            axes,
            row_bytes,
            start,
            fields,
        })
    }

    /// The elements of `rows` rows from `first` on, row after row and with the low byte first.
    fn elements(
        &self,
        stretch: &mut RangeReader,
        first: u64,
        rows: usize,
    ) -> Result<MutableBuffer> {
        let mut bytes = MutableBuffer::from_len_zeroed(rows * self.row_bytes);
        if self.is_fortran {
            // Each element of a row has a column of its own, and the first axis varies fastest.
            for place in 0..self.row_bytes / self.width {
                let step =
                    |(column, rest), &axis: &usize| (column * axis + rest % axis, rest / axis);
                let column = self.axes.iter().rev().fold((0, place), step).0 as u64;
                let start = self.start + (column * self.rows + first) * self.width as u64;
                let values =
                    stretch.handle.read(start..start + (rows * self.width) as u64, "a row")?;
                for (row, value) in bytes.chunks_mut(self.row_bytes).zip(values.chunks(self.width))
                {
                    row[place * self.width..][..self.width].copy_from_slice(value);
                }
            }
        } else {
            let start = self.start + first * self.row_bytes as u64;
            bytes.copy_from_slice(
                &stretch.read(start..start + (rows * self.row_bytes) as u64, "a row")?,
            );
        }
        if self.is_big_endian {
            bytes
                .chunks_mut(if self.kind == b'U' { 4 } else { self.width })
                .for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }

    fn array(&self, bytes: MutableBuffer, file: &SourceFile) -> Result<ArrayRef> {
        let values = || bytes.chunks(self.width);
        let array: ArrayRef = match self.kind {
            b'b' => Arc::new(BooleanArray::from_iter(bytes.iter().map(|&byte| Some(byte != 0)))),
            b'U' => {
                let text = |value: &[u8]| {
                    let text: Option<String> = value
                        .chunks(4)
                        .map(|it| char::from_u32(bytemuck::pod_read_unaligned(it)))
                        .collect();
                    let text = text.ok_or_else(|| file.damaged("a string is not Unicode"))?;
                    Ok(Some(text.trim_end_matches('\0').to_owned()))
                };
                Arc::new(values().map(text).collect::<Result<StringArray>>()?)
            }
            _ => {
                // NumPy's "not a time" is the least 64-bit number.
                let is_time = matches!(self.kind, b'M' | b'm');
                let nulls =
                    is_time.then(|| values().map(|it| it != i64::MIN.to_le_bytes()).collect());
                let stored = if self.element == DataType::Date32 {
                    DataType::Int64
                } else {
                    self.element.clone()
                };
                let data = ArrayData::builder(stored).len(bytes.len() / self.width).nulls(nulls);
                conform(&make_array(data.add_buffer(bytes.into()).build()?), &self.element)?
            }
        };
        tensor::nest(array, &self.axes, None)
    }
}

fn element_type(kind: u8, size: usize, unit: &[u8]) -> Option<DataType> {
    let time_unit = || match unit {
        b"[s]" => Some(TimeUnit::Second),
        b"[ms]" => Some(TimeUnit::Millisecond),
        b"[us]" => Some(TimeUnit::Microsecond),
        b"[ns]" => Some(TimeUnit::Nanosecond),
        _ => None,
    };
    Some(match (kind, size) {
        (b'b', 1) => DataType::Boolean,
        (b'i', 1) => DataType::Int8,
        (b'i', 2) => DataType::Int16,
        (b'i', 4) => DataType::Int32,
        (b'i', 8) => DataType::Int64,
        (b'u', 1) => DataType::UInt8,
        (b'u', 2) => DataType::UInt16,
        (b'u', 4) => DataType::UInt32,
        (b'u', 8) => DataType::UInt64,
        (b'f', 2) => DataType::Float16,
        (b'f', 4) => DataType::Float32,
        (b'f', 8) => DataType::Float64,
        (b'U', 1..) => DataType::Utf8,
        (b'M', 8) if unit == b"[D]" => DataType::Date32,
        (b'M', 8) => DataType::Timestamp(time_unit()?, None),
        (b'm', 8) => DataType::Duration(time_unit()?),
        _ => return None,
    })
}

impl Format for Npy {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn notes(&self) -> Vec<String> {
        vec![format!(".npy, rows: {}", self.rows().unwrap_or(0))]
    }

    fn rows(&self) -> Option<u64> {
        Some(self.headers.iter().map(|header| header.rows).sum())
    }

    fn rows_before(&self, split: &FileSplit) -> Option<u64> {
        Some(split.range.start)
    }

    fn reading(&self, _: usize, _: &SourceFile, _: &ScanRequest) -> String {
        String::new()
    }

    fn splits(
        &self,
        index: usize,
        file: &SourceFile,
        partitioning: Partitioning,
    ) -> Vec<FileSplit> {
        FileSplit {
            range: 0..self.headers[index].rows,
            ..FileSplit::whole(index, file, file.bytes)
        }
        .divide(partitioning)
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let (header, handle, mut left) =
            (Arc::clone(&self.headers[split.file]), file.open(cancel)?, split.range.clone());
        let is_wanted = !wanted.among(&header.fields).is_empty();
        let schema =
            Arc::new(Schema::new(if is_wanted { header.fields.clone() } else { Fields::empty() }));
        let at = |row: u64| header.start + row * header.row_bytes as u64;
        let stored =
            if is_wanted && !header.is_fortran { at(left.start)..at(left.end) } else { 0..0 };
        let mut stretch = RangeReader::new(&handle, stored, 1);
        Ok(Box::new(until_error(move || {
            let rows =
                (left.end - left.start).min(most_chunk_rows(header.row_bytes) as u64) as usize;
            let mut columns = Vec::new();
            if is_wanted && rows > 0 {
                let _decoding = handle.reserve(rows * header.row_bytes, "a row")?;
                columns.push(
                    header.array(header.elements(&mut stretch, left.start, rows)?, &handle.file)?,
                );
            }
            left.start += rows as u64;
            Ok((rows > 0)
                .then(|| chunk::with_rows(Arc::clone(&schema), columns, rows))
                .transpose()?)
        })))
    }
}
