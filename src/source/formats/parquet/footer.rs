//! The little that is kept of a footer. A row group's metadata is read again when it is needed.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use parking_lot::Mutex;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::basic::Type as Physical;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor, SchemaDescPtr};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::thrift::{BINARY, I64, LIST, STRUCT, Thrift};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::source::file::{Files, Handle, SourceFile, each_file, inspection_of};
use crate::source::schema::{self, MAX_DEPTH};
use crate::source::tensor::is_tensor;
use crate::task::{CancelToken, Threads};

/// Decoded metadata takes up to about this many times its stored size.
const DECODED_FACTOR: usize = 8;
/// What a leaf column's descriptor and Arrow field take.
const LEAF_BYTES: usize = 640;
const UNKNOWN_WIDTH: u8 = 8;

/// A schema that files share.
pub(super) struct FileLayout {
    pub descriptor: SchemaDescPtr,
    /// The types that the decoder is asked for.
    pub fields: Fields,
    /// The leaf columns of each field.
    pub leaves: Vec<Range<usize>>,
    pub example: Arc<SourceFile>,
    /// For each leaf, the most that [`stated_width`] has given in any file.
    widths: Mutex<Vec<u8>>,
    _reservation: Reservation,
}

/// The layouts seen so far, by the hash of their stored schema.
#[derive(Default)]
struct FileLayouts(Mutex<HashMap<u128, Vec<Arc<FileLayout>>>>);

pub(super) struct Footer {
    pub layout: Arc<FileLayout>,
    pub groups: Vec<RowGroup>,
    _reservation: Reservation,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct RowGroup {
    /// Where in the file its metadata lies.
    metadata: Range<u64>,
    pub rows: u64,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
}

/// Where things are in the bytes of a footer.
#[derive(Default)]
struct Outline {
    schema: Range<usize>,
    group_list: Range<usize>,
    groups: Vec<RowGroup>,
    widths: Vec<u8>,
}

impl Footer {
    /// Also gives their distinct layouts.
    pub fn read_all(
        files: &Files,
        int96: TimeUnit,
        threads: &Threads,
    ) -> Result<(Vec<Self>, Vec<Arc<FileLayout>>)> {
        let (inspection, layouts) =
            (inspection_of(("footers", int96), files), FileLayouts::default());
        let read = |file: &Arc<SourceFile>, cancel: &CancelToken| {
            Self::read(&*file.open(cancel)?, &layouts, int96)
        };
        let footers = match inspection.known::<Vec<(usize, Vec<u8>, Vec<RowGroup>)>>() {
            None => each_file(files, threads, read)?,
            // Only the first file of each layout is read. The others name it.
            Some(known) => {
                let mut footers = Vec::<Self>::new();
                for (file, (first, widths, groups)) in files.iter().zip(known) {
                    let footer = match footers.get(first) {
                        Some(Self { layout, .. }) => Self::new(file, Arc::clone(layout), groups)?,
                        None => read(file, &threads.cancel)
                            .inspect(|it| *it.layout.widths.lock() = widths)?,
                    };
                    footers.push(footer);
                }
                footers
            }
        };
        inspection.keep(|| {
            let mut firsts = HashMap::new();
            let of_file = footers.iter().enumerate().map(|(index, Self { layout, groups, .. })| {
                let first = *firsts.entry(Arc::as_ptr(layout)).or_insert(index);
                (
                    first,
                    if first == index { layout.widths.lock().clone() } else { Vec::new() },
                    groups,
                )
            });
            of_file.collect::<Vec<_>>()
        });
        Ok((footers, layouts.0.into_inner().into_values().flatten().collect()))
    }

    fn new(file: &SourceFile, layout: Arc<FileLayout>, groups: Vec<RowGroup>) -> Result<Self> {
        let what = format_args!("the footer of {file}");
        let _reservation = file.pool().reserve(Kind::Readers, size_of_val(&groups[..]), what)?;
        Ok(Self { layout, groups, _reservation })
    }

    fn read(handle: &Handle, layouts: &FileLayouts, int96: TimeUnit) -> Result<Self> {
        let file = &handle.file;
        let end = file.bytes.saturating_sub(8);
        let tail = handle.read(end..file.bytes, "the footer")?;
        let len = match tail[..] {
            [a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
            [.., b'P', b'A', b'R', b'E'] => {
                return Err(Error::data(format!("{file} is encrypted, which is not supported")));
            }
            _ if handle.read(0..file.bytes.min(2), "the start")? == [0x1f, 0x8b][..] => {
                return Err(Error::data(format!("{file} is packed with gzip as a whole"))
                    .with_help("unpack it, since Parquet is read from its end"));
            }
            _ => return Err(file.damaged("it does not end as a Parquet file does")),
        };
        let start =
            end.checked_sub(len).ok_or_else(|| file.damaged("its footer is longer than it"))?;
        let bytes = handle.read(start..end, "the footer")?;
        let Outline { schema, group_list, mut groups, widths } =
            outline(&bytes, start).ok_or_else(|| file.damaged("its footer cannot be read"))?;
        if !is_sound_schema(&bytes[schema.clone()]) {
            return Err(file.damaged(format_args!("its schema is broken or over {MAX_DEPTH} deep")));
        }

        const NO_ITEMS: &[u8] = &[STRUCT];
        let _decoding =
            handle.reserve((bytes.len() - group_list.len()) * DECODED_FACTOR, "the footer")?;
        let rest = [&bytes[..group_list.start], NO_ITEMS, &bytes[group_list.end..]].concat();
        let metadata = file.decode(|| ParquetMetaDataReader::decode_metadata(&rest))?;
        let layout = FileLayout::new(handle, &metadata, int96)?;
        let mut layouts = layouts.0.lock();
        let alike = layouts.entry(xxh3_128(&bytes[schema])).or_default();
        let place = alike.iter().position(|other| other.fields == layout.fields);
        let layout = place.map_or_else(|| Arc::new(layout), |place| Arc::clone(&alike[place]));
        alike.extend(place.is_none().then(|| Arc::clone(&layout)));
        drop(layouts);
        layout.widths.lock().iter_mut().zip(widths).for_each(|(all, own)| *all = own.max(*all));

        groups.retain(|group| group.rows > 0);
        groups.shrink_to_fit();
        Self::new(file, layout, groups)
    }

    /// The metadata of a file that has only this row group.
    pub fn row_group(
        &self,
        handle: &Handle,
        group: usize,
    ) -> Result<(ParquetMetaData, Reservation)> {
        // The version, a row count, and the head of a list of one row group.
        const BEFORE: &[u8] = &[0x15, 2, 0x26, 0, 0x19, 0x1c];
        let bytes = handle.read(self.groups[group].metadata.clone(), "the footer")?;
        let reservation = handle.reserve(bytes.len() * DECODED_FACTOR, "the footer")?;
        let options =
            ParquetMetaDataOptions::new().with_schema(Arc::clone(&self.layout.descriptor));
        let footer = [BEFORE, &bytes, &[0]].concat();
        let decode =
            || ParquetMetaDataReader::decode_metadata_with_options(&footer, Some(&options));
        Ok((handle.file.decode(decode)?, reservation))
    }
}

fn outline(footer: &[u8], offset: u64) -> Option<Outline> {
    let mut outline = Outline::default();
    let mut rows = None;
    Thrift::new(footer).fields(|thrift, id, kind| {
        let start = thrift.position;
        match (id, kind) {
            (2, LIST) => thrift.skip(kind).map(|()| outline.schema = start..thrift.position),
            (3, _) => thrift.size().map(|count| rows = Some(count)),
            (4, LIST) => {
                thrift.items(|thrift, _| {
                    row_group(thrift, offset, &mut outline.widths).map(|it| outline.groups.push(it))
                })?;
                outline.group_list = start..thrift.position;
                Some(())
            }
            (2 | 4, _) => None,
            _ => thrift.skip(kind),
        }
    })?;
    // Some old writers leave the file's own count at 0.
    let counted = outline.groups.iter().try_fold(0u64, |sum, group| sum.checked_add(group.rows))?;
    (!outline.group_list.is_empty() && [0, counted].contains(&rows?)).then_some(outline)
}

fn row_group(thrift: &mut Thrift, offset: u64, widths: &mut Vec<u8>) -> Option<RowGroup> {
    let start = offset + thrift.position as u64;
    let mut group = RowGroup::default();
    let (mut stored, mut decoded, mut leaf) = (0u64, 0u64, 0);
    let mut chunk = |thrift: &mut Thrift| {
        let (mut physical, mut values, mut uncompressed, mut stated) = (0, 0, 0, UNKNOWN_WIDTH);
        thrift.fields(|thrift, id, kind| match id {
            1 => thrift.size().map(|it| physical = it),
            5 => thrift.size().map(|it| values = it),
            6 => thrift.size().map(|it| uncompressed = it),
            7 => thrift.size().map(|it| stored = stored.saturating_add(it)),
            12 if kind == STRUCT => stated_width(thrift, values).map(|it| stated = it),
            _ => thrift.skip(kind),
        })?;
        widths.resize(widths.len().max(leaf + 1), 0);
        widths[leaf] = stated.max(widths[leaf]);
        leaf += 1;
        let width = [1, 4, 8, 8, 4, 8].get(physical as usize).unwrap_or(&12);
        decoded = decoded.saturating_add(uncompressed.max(values.saturating_mul(*width)));
        Some(())
    };
    thrift.fields(|thrift, id, kind| match (id, kind) {
        (1, LIST) => thrift.items(|thrift, _| {
            thrift
                .fields(|thrift, id, kind| if id == 3 { chunk(thrift) } else { thrift.skip(kind) })
        }),
        (3, _) => thrift.size().map(|rows| group.rows = rows),
        _ => thrift.skip(kind),
    })?;
    group.metadata = start..offset + thrift.position as u64;
    Some(RowGroup { stored_bytes: stored, decoded_bytes: decoded, ..group })
}

/// The bytes that hold any value of a column chunk unsigned, by its statistics, if it is of signed
/// whole numbers. It is 0 for a chunk of any type that holds only nulls.
fn stated_width(thrift: &mut Thrift, values: u64) -> Option<u8> {
    let (mut nulls, mut bounds) = (None, [None; 2]);
    thrift.fields(|thrift, id, kind| match (id, kind) {
        (3, I64) => thrift.int().map(|count| nulls = u64::try_from(count).ok()),
        (5 | 6, BINARY) => {
            let len = thrift.varint()?;
            bounds[usize::from(id == 5)] = match *thrift.take(len as usize)? {
                [a, b, c, d] => Some(i32::from_le_bytes([a, b, c, d]).into()),
                ref bytes => bytes.try_into().ok().map(i64::from_le_bytes),
            };
            Some(())
        }
        _ => thrift.skip(kind),
    })?;
    Some(match bounds {
        [None, None] if nulls == Some(values) => 0,
        [Some(0..), Some(0..=0xff)] => 1,
        [Some(0..), Some(0..=0xffff)] => 2,
        [Some(0..), Some(0..=0xffff_ffff)] => 4,
        _ => UNKNOWN_WIDTH,
    })
}

/// Whether the flat list of schema elements is a whole tree of bounded depth.
fn is_sound_schema(elements: &[u8]) -> bool {
    // A list takes two levels of the schema.
    const MAX_LEVELS: usize = 2 * MAX_DEPTH;
    let mut awaited = vec![1u64];
    let read = Thrift::new(elements).items(|thrift, _| {
        let mut children = 0;
        thrift.fields(|thrift, id, kind| match id {
            5 => thrift.size().map(|count| children = count),
            _ => thrift.skip(kind),
        })?;
        *awaited.last_mut()? -= 1;
        awaited.push(children);
        while awaited.pop_if(|count| *count == 0).is_some() {}
        (awaited.len() <= MAX_LEVELS).then_some(())
    });
    read.is_some() && awaited.is_empty()
}

impl FileLayout {
    fn new(handle: &Handle, metadata: &ParquetMetaData, int96: TimeUnit) -> Result<Self> {
        let (file, metadata) = (&handle.file, metadata.file_metadata());
        let descriptor = metadata.schema_descr_ptr();
        let reservation = handle.reserve(descriptor.num_columns() * LEAF_BYTES, "the schema")?;
        let stored = file
            .decode(|| parquet_to_arrow_schema(&descriptor, metadata.key_value_metadata()))
            .or_else(|_| file.decode(|| parquet_to_arrow_schema(&descriptor, None)))?;
        let mut columns = descriptor.columns().iter();
        let (mut fields, mut leaves) = (Vec::new(), Vec::new());
        for field in stored.fields() {
            let first = descriptor.num_columns() - columns.len();
            fields.push(decoded_as(field, &mut columns, int96));
            leaves.push(first..descriptor.num_columns() - columns.len());
        }
        let (fields, example) = (fields.into(), Arc::clone(file));
        let widths = Mutex::new(vec![0; descriptor.num_columns()]);
        Ok(Self { descriptor, fields, leaves, example, widths, _reservation: reservation })
    }

    /// Whether the statistics of all files of this layout show a field to hold only nulls.
    pub fn is_all_null(&self, field: usize) -> bool {
        !self.fields[field].data_type().is_nested()
            && self.widths.lock().get(self.leaves[field].start) == Some(&0)
    }

    /// The bytes that hold any value of a field unsigned, in all the files of this layout.
    pub fn width(&self, field: usize) -> u8 {
        let mut data_type = self.fields[field].data_type();
        while let DataType::List(item) | DataType::FixedSizeList(item, _) = data_type {
            data_type = item.data_type();
        }
        let stated = self.widths.lock().get(self.leaves[field].start).copied();
        stated.filter(|_| data_type.is_signed_integer()).unwrap_or(UNKNOWN_WIDTH)
    }
}

/// The field with plain types, in the shape that the file stores.
fn decoded_as(
    field: &Field,
    leaves: &mut std::slice::Iter<ColumnDescPtr>,
    int96: TimeUnit,
) -> FieldRef {
    use DataType::*;
    let mut inner = |field: &FieldRef| decoded_as(field, leaves, int96);
    let data_type = match field.data_type() {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => List(inner(item)),
        FixedSizeList(item, size) => FixedSizeList(inner(item), *size),
        Map(entries, sorted) => Map(inner(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(inner).collect()),
        leaf => match (leaves.next().map(|leaf| leaf.physical_type()), leaf) {
            (Some(Physical::INT96), Timestamp(_, zone)) => Timestamp(int96, zone.clone()),
            (_, FixedSizeBinary(_)) => leaf.clone(),
            _ => schema::plain(leaf),
        },
    };
    let metadata = if is_tensor(field) { field.metadata().clone() } else { HashMap::new() };
    Arc::new(Field::new(field.name(), data_type, field.is_nullable()).with_metadata(metadata))
}

/// What one value takes when decoded, apart from the bytes of a text.
pub(super) fn value_bytes(leaf: &ColumnDescriptor) -> u64 {
    match leaf.physical_type() {
        Physical::BOOLEAN => 1,
        Physical::INT32 | Physical::FLOAT | Physical::BYTE_ARRAY => 4,
        Physical::INT64 | Physical::DOUBLE | Physical::INT96 => 8,
        Physical::FIXED_LEN_BYTE_ARRAY => leaf.type_length().max(1) as u64,
    }
}
