//! What `target_encode` learns: the count and the sum of the labels of each value.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryBuilder, Float64Array, Int64Array, UInt64Array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type, SchemaRef};

use crate::error::{Error, Result};
use crate::functions::keys::{KeyType, float_key, float_of};
use crate::query::{Relation, RowWriter};
use crate::rows::{batch_of, schema_of};
use crate::task::TaskContext;

/// The length that stands for a null value.
const NULL: [u8; 4] = [0xff; 4];
const NUMBER_BYTES: usize = 8;

pub(in crate::functions) fn smoothed(count: u64, sum: f64, mean: f64, smoothing: f64) -> f64 {
    if count == 0 { mean } else { (sum + smoothing * mean) / (count as f64 + smoothing) }
}

pub(super) fn totals_schema() -> SchemaRef {
    schema_of([("key", DataType::Binary), ("count", DataType::Int64), ("sum", DataType::Float64)])
}

/// For each pair with a finite label: the value's length, so that its rows sort together, the
/// value, and the label.
pub(super) fn labelled_keys(pairs: &ArrayRef, key_type: KeyType) -> Result<BinaryArray> {
    let pairs = pairs.as_struct();
    let (values, labels) =
        (key_type.encode(pairs.column(0))?, cast(pairs.column(1), &DataType::Float64)?);
    let mut keys = BinaryBuilder::new();
    for (value, label) in values.iter().zip(labels.as_primitive::<Float64Type>()) {
        let Some(label) = label.filter(|it| it.is_finite()) else { continue };
        let length = value.map_or(NULL, |it| (it.len() as u32).to_be_bytes());
        keys.append_value([&length, value.unwrap_or_default(), &float_key(label)].concat());
    }
    Ok(keys.finish())
}

/// The total of one value, as its sorted rows go by.
#[derive(Default)]
pub(super) struct LabelTotal {
    value: Vec<u8>,
    count: i64,
    sum: f64,
}

impl LabelTotal {
    /// Gives the total before it, as [`Self::finish`] does, if `key` is of another value.
    pub fn add(&mut self, key: &[u8], count: i64) -> Option<(Vec<u8>, i64)> {
        let (value, label) = key.split_at(key.len() - NUMBER_BYTES);
        let done = if self.value == value { None } else { self.finish() };
        if self.count == 0 {
            self.value = value.into();
        }
        (self.count, self.sum) = (self.count + count, self.sum + float_of(label) * count as f64);
        done
    }

    /// A key with the sum in place of a label, and the count.
    pub fn finish(&mut self) -> Option<(Vec<u8>, i64)> {
        let Self { value, count, sum } = std::mem::take(self);
        (count > 0).then(|| ([&value[..], &float_key(sum)].concat(), count))
    }
}

pub(super) struct LabelTotals {
    /// In [`totals_schema`], for all values but null.
    pub rows: Relation,
    pub len: u64,
    pub mean: f64,
    pub nulls: (u64, f64),
}

/// `finished` has the keys and counts that [`LabelTotal`] gave.
pub(super) fn totals(finished: &Relation, context: &TaskContext) -> Result<LabelTotals> {
    let (schema, mut all, mut nulls, mut len) = (totals_schema(), (0, 0.0), (0, 0.0), 0);
    let mut rows = RowWriter::new(&schema, context)?;
    finished.read_all(context, |batch| {
        let (mut keys, mut counts, mut sums) = (BinaryBuilder::new(), Vec::new(), Vec::new());
        let own = batch.column(0).as_binary::<i32>().iter().flatten();
        for (key, &count) in own.zip(batch.column(1).as_primitive::<Int64Type>().values()) {
            let (value, sum) = key.split_at(key.len() - NUMBER_BYTES);
            let sum = float_of(sum);
            all = (all.0 + count, all.1 + sum);
            if value == NULL {
                nulls = (count as u64, sum);
            } else {
                keys.append_value(&value[NULL.len()..]);
                counts.push(count);
                sums.push(sum);
            }
        }
        let (keys, counts, sums) =
            (keys.finish(), Int64Array::from(counts), Float64Array::from(sums));
        len += keys.len() as u64;
        let count = keys.len();
        rows.write(&batch_of(
            &schema,
            vec![Arc::new(keys), Arc::new(counts), Arc::new(sums)],
            count,
        )?)
    })?;
    if !all.1.is_finite() {
        return Err(Error::data("the labels of target_encode are too large to add")
            .with_help("scale them down"));
    }
    Ok(LabelTotals { rows: rows.finish()?, len, mean: all.1 / all.0.max(1) as f64, nulls })
}

/// For an index: each key of `totals`, with the bits of its encoding.
pub(super) fn encodings(
    totals: &Relation,
    mean: f64,
    smoothing: f64,
    context: &TaskContext,
) -> Result<Relation> {
    let schema = schema_of([("key", DataType::Binary), ("bits", DataType::UInt64)]);
    let mut rows = RowWriter::new(&schema, context)?;
    totals.read_all(context, |batch| {
        let (counts, sums) = (
            batch.column(1).as_primitive::<Int64Type>(),
            batch.column(2).as_primitive::<Float64Type>(),
        );
        let bits = counts
            .values()
            .iter()
            .zip(sums.values())
            .map(|(&count, &sum)| smoothed(count as u64, sum, mean, smoothing).to_bits());
        let columns =
            vec![Arc::clone(batch.column(0)), Arc::new(UInt64Array::from_iter_values(bits))];
        rows.write(&batch_of(&schema, columns, batch.num_rows())?)
    })?;
    rows.finish()
}
