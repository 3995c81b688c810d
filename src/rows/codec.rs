//! Record batches to rows, and back.
//!
//! A row is its length (only if that varies), a null bit and a slot for each fixed-width column,
//! the other columns one after another, and for a sort its key and the key's length.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::row::Rows;

use super::narrow::{check_width, narrow_type, resize};
use super::nested::{ColumnBuilder, ValueSource, fixed_array, fixed_values, fixed_width};
use super::plain::plain_type;
use super::{malformed, read_u32};
use crate::error::{Error, Result};

const LENGTH_BYTES: usize = 4;

#[derive(Debug)]
pub(crate) struct Codec {
    schema: SchemaRef,
    /// What it was laid out from, besides the schema.
    pub(super) widths: Vec<u8>,
    pub(super) is_keyed: bool,
    plain: Vec<DataType>,
    /// The plain types, or narrower ones.
    pub(super) stored: Vec<DataType>,
    pub(super) slots: Vec<Slot>,
    /// The columns that have no slot.
    pub(super) varying: Vec<usize>,
    /// Where the null bits start: after the length, if there is one.
    pub(super) nulls_at: usize,
    pub(super) null_bytes: usize,
    /// Where the slots end.
    pub(super) head_bytes: usize,
}

impl Codec {
    pub fn new(schema: &SchemaRef) -> Result<Arc<Self>> {
        Self::lay_out(schema, &[], false)
    }

    /// `widths` has the bytes that hold any whole number of each column unsigned, or 0 if unknown.
    pub fn narrowed(schema: &SchemaRef, widths: &[u8]) -> Result<Arc<Self>> {
        Self::lay_out(schema, widths, false)
    }

    /// For rows that each end with a sort key.
    pub fn keyed(schema: &SchemaRef) -> Result<Arc<Self>> {
        Self::lay_out(schema, &[], true)
    }

    pub(super) fn lay_out(schema: &SchemaRef, widths: &[u8], keyed: bool) -> Result<Arc<Self>> {
        let plain: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| plain_type(field.data_type()))
            .collect::<Result<_>>()?;
        let stored: Vec<_> = (plain.iter().zip(widths.iter().chain(std::iter::repeat(&0))))
            .map(|(plain, &width)| narrow_type(plain, width).unwrap_or_else(|| plain.clone()))
            .collect();
        let (fixed, varying): (Vec<_>, Vec<_>) =
            (0..plain.len()).partition(|&column| fixed_width(&plain[column]).is_some());
        let nulls_at = if keyed || !varying.is_empty() { LENGTH_BYTES } else { 0 };
        let null_bytes = fixed.len().div_ceil(8).max(1);
        let mut head_bytes = nulls_at + null_bytes;
        let slots = (fixed.into_iter())
            .map(|column| {
                let [width, full_width] =
                    [&stored, &plain].map(|types| fixed_width(&types[column]).unwrap_or(0));
                head_bytes += width;
                Slot { column, offset: head_bytes - width, width, full_width }
            })
            .collect();
        let schema = Arc::clone(schema);
        Ok(Arc::new(Self {
            schema,
            widths: widths.into(),
            is_keyed: keyed,
            plain,
            stored,
            slots,
            varying,
            nulls_at,
            null_bytes,
            head_bytes,
        }))
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn plain_type(&self, column: usize) -> &DataType {
        &self.plain[column]
    }

    /// The bytes of every row, if they cannot vary.
    pub fn fixed_bytes(&self) -> Option<usize> {
        (self.nulls_at == 0).then_some(self.head_bytes)
    }

    /// The row that `bytes` starts with.
    #[inline]
    pub fn first_row<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let len = if self.nulls_at == 0 { self.head_bytes } else { read_u32(bytes)? };
        bytes.get(..len).filter(|row| row.len() >= self.head_bytes)
    }

    /// The sort key of a keyed row.
    #[inline]
    pub fn key(row: &[u8]) -> &[u8] {
        let (body, len) = row.split_at(row.len() - LENGTH_BYTES);
        &body[body.len() - read_u32(len).unwrap_or(0)..]
    }

    /// The last column of `row`, where that is a 64-bit tag.
    #[inline]
    pub fn tag(&self, row: &[u8]) -> u64 {
        self.tag_before(row, 0)
    }

    /// The tag that so many `others` follow.
    #[inline]
    pub fn tag_before(&self, row: &[u8], others: usize) -> u64 {
        let head = &row[..self.head_bytes - others * size_of::<u64>()];
        head.last_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }

    pub(super) fn encoder<'a>(
        &'a self,
        batch: &RecordBatch,
        keys: Option<&'a Rows>,
    ) -> Result<RowEncoder<'a>> {
        let stored = |column: usize| {
            let array = convert(batch.column(column), &self.plain[column])?;
            if self.stored[column] == self.plain[column] {
                Ok(array)
            } else {
                resize(&array, &self.stored[column])
            }
        };
        let fixed = self.slots.iter().map(|slot| {
            let array = convert(batch.column(slot.column), &self.plain[slot.column])?;
            // Writing the first bytes of each is what narrows it.
            if slot.width < slot.full_width {
                check_width(&array, slot.width)?;
            }
            Ok((
                fixed_values(&array),
                array.nulls().filter(|nulls| nulls.null_count() > 0).cloned(),
            ))
        });
        let varying = self.varying.iter().map(|&column| Ok(ValueSource::new(&stored(column)?)));
        Ok(RowEncoder {
            codec: self,
            fixed: fixed.collect::<Result<_>>()?,
            varying: varying.collect::<Result<_>>()?,
            keys,
        })
    }

    /// The rows of `batch` end to end, and the bounds between them.
    pub fn encode(&self, batch: &RecordBatch) -> Result<(Vec<u8>, Vec<u32>)> {
        let (encoder, mut bounds) = (self.encoder(batch, None)?, vec![0]);
        for row in 0..batch.num_rows() {
            let end = u32::try_from(bounds[row] as usize + encoder.size(row));
            bounds.push(end.map_err(|_| Error::data("a chunk of rows is over 4 GiB"))?);
        }
        let mut bytes = vec![0; bounds[batch.num_rows()] as usize];
        encoder.write(0, &bounds, &bounds, &mut bytes);
        Ok((bytes, bounds))
    }

    pub fn decode(&self, rows: &[&[u8]]) -> Result<RecordBatch> {
        self.decode_with(rows, None)
    }

    /// Decodes only the `items` of each row's outermost lists, so that a little of a long row costs
    /// little.
    pub fn decode_slices(&self, rows: &[&[u8]], items: &[Range<usize>]) -> Result<RecordBatch> {
        self.decode_with(rows, Some(items))
    }

    fn decode_with(&self, rows: &[&[u8]], items: Option<&[Range<usize>]>) -> Result<RecordBatch> {
        let (shortest, total) = (rows.iter())
            .fold((usize::MAX, 0), |(least, sum), row| (row.len().min(least), sum + row.len()));
        if shortest < self.head_bytes {
            return Err(malformed());
        }
        let varying_bytes = total - rows.len() * self.head_bytes;
        let leaf_bytes = match items {
            None => varying_bytes.min(2 * varying_bytes / self.varying.len().max(1)),
            Some(items) => items.iter().map(Range::len).sum::<usize>() * size_of::<u32>(),
        };
        let mut builders: Vec<_> = (self.varying.iter())
            .map(|&column| ColumnBuilder::new(&self.stored[column], rows.len(), leaf_bytes))
            .collect();
        let bytes_of = |slot: &Slot| slot.full_width * rows.len();
        let mut values: Vec<_> =
            self.slots.iter().map(|slot| MutableBuffer::new(bytes_of(slot))).collect();
        let outs = values.iter_mut().zip(&self.slots).map(|(values, slot)| {
            // SAFETY: the buffer was made with this capacity, and is borrowed for as long.
            unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), bytes_of(slot)) }
        });
        let (outs, mut items) = (&mut outs.enumerate().collect::<Vec<_>>(), items.map(<[_]>::iter));
        let read = |mut rest: &[u8]| match items.as_mut().and_then(Iterator::next) {
            None => builders.iter_mut().try_for_each(|it| it.read_row(&mut rest)),
            Some(own) => builders.iter_mut().try_for_each(|it| it.read_slice(own, &mut rest)),
        };
        let any_nulls =
            self.gather_slots(rows, outs, varying_bytes, read).ok_or_else(|| unreadable(total))?;

        let mut columns: Vec<Option<ArrayRef>> = vec![None; self.plain.len()];
        for (index, (slot, mut values)) in self.slots.iter().zip(values).enumerate() {
            // SAFETY: `gather_slots` has written all these bytes.
            unsafe { values.set_len(bytes_of(slot)) };
            let (byte, bit) = (index / 8, 1 << (index % 8));
            let valid = |row: usize| rows[row][self.nulls_at + byte] & bit == 0;
            let nulls = (any_nulls[byte] & bit != 0)
                .then(|| NullBuffer::new(BooleanBuffer::collect_bool(rows.len(), valid)));
            columns[slot.column] =
                Some(fixed_array(&self.plain[slot.column], rows.len(), values.into(), nulls)?);
        }
        for (&column, builder) in self.varying.iter().zip(builders) {
            let (array, plain) = (builder.finish(&self.stored[column])?, &self.plain[column]);
            columns[column] =
                Some(if array.data_type() == plain { array } else { resize(&array, plain)? });
        }
        let columns = (columns.iter().flatten().zip(self.schema.fields()))
            .map(|(array, field)| convert(array, field.data_type()))
            .collect::<Result<_>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)?)
    }
}

fn convert(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(if array.data_type() == data_type { Arc::clone(array) } else { cast(array, data_type)? })
}

fn unreadable(total_bytes: usize) -> Error {
    if total_bytes > i32::MAX as usize {
        return Error::data("one column of a batch is over the limit of 2 GiB")
            .with_help("lower --batch");
    }
    malformed()
}

/// One record batch, ready to be written as rows.
pub(super) struct RowEncoder<'a> {
    codec: &'a Codec,
    fixed: Vec<(Buffer, Option<NullBuffer>)>,
    varying: Vec<ValueSource>,
    keys: Option<&'a Rows>,
}

impl RowEncoder<'_> {
    #[inline]
    pub fn size(&self, row: usize) -> usize {
        let varying: usize = self.varying.iter().map(|source| source.row_size(row)).sum();
        let key = self.keys.map_or(0, |keys| keys.row(row).data().len() + LENGTH_BYTES);
        self.codec.head_bytes + varying + key
    }

    /// Writes the rows from `first` on at `starts`. In their own order, they would lie between
    /// neighbouring `bounds`, which follow [`Self::size`].
    pub fn write(&self, first: usize, bounds: &[u32], starts: &[u32], out: &mut [u8]) {
        let codec = self.codec;
        let count = bounds.len() - 1;
        for from in (0..count).step_by(TILE_ROWS) {
            let to = count.min(from + TILE_ROWS);
            for index in from..to {
                let len = (bounds[index + 1] - bounds[index]) as usize;
                self.write_rest(first + index, &mut out[starts[index] as usize..][..len]);
            }
            for (slot, (values, _)) in codec.slots.iter().zip(&self.fixed) {
                let values =
                    &values[(first + from) * slot.full_width..(first + to) * slot.full_width];
                // SAFETY: `write_rest` has just split `head_bytes` off each of these rows of `out`,
                // and `values` was sliced to one value for each.
                unsafe { slot.scatter(values, &starts[from..to], out) };
            }
        }
        for (index, (_, nulls)) in self.fixed.iter().enumerate() {
            let Some(nulls) = nulls else { continue };
            for row in (!&nulls.inner().slice(first, count)).set_indices() {
                out[starts[row] as usize + codec.nulls_at + index / 8] |= 1 << (index % 8);
            }
        }
    }

    /// Writes all of a row but its slots.
    #[inline]
    fn write_rest(&self, row: usize, out: &mut [u8]) {
        let codec = self.codec;
        let len = out.len() as u32;
        let (head, mut rest) = out.split_at_mut(codec.head_bytes);
        if codec.nulls_at > 0 {
            head[..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
        }
        // One store clears the usual few null bytes; the slots that it overlaps are written later.
        match head[codec.nulls_at..].first_chunk_mut::<8>().filter(|_| codec.null_bytes <= 8) {
            Some(bits) => *bits = [0; 8],
            None => head[codec.nulls_at..][..codec.null_bytes].fill(0),
        }
        for source in &self.varying {
            source.write_row(row, &mut rest);
        }
        if let Some(keys) = self.keys {
            let key = keys.row(row).data();
            let (key_out, len_out) = rest.split_at_mut(key.len());
            key_out.copy_from_slice(key);
            len_out.copy_from_slice(&(key.len() as u32).to_le_bytes());
        }
    }
}

/// Fixed-width columns are moved a tile of rows at a time, so that the rows stay in the first
/// cache.
pub(super) const TILE_ROWS: usize = 32;

/// The place of a fixed-width column in every row.
#[derive(Debug)]
pub(super) struct Slot {
    pub column: usize,
    pub offset: usize,
    pub width: usize,
    /// The width of the plain type, which is more if the column is stored narrow.
    pub full_width: usize,
}
