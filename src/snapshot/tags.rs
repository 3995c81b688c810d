//! The sizes and weights of rows, from their columns.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::{DataType, Float64Type};

use crate::epoch::sample::CERTAIN;
use crate::error::{Error, Result};
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, row_bytes};

const MOST_WEIGHT: f64 = 1e6;
const SIGN: u64 = 1 << 63;

/// Whether it is a list, or a struct that has one.
pub(crate) fn has_length(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(_) | DataType::LargeList(_) => true,
        DataType::Struct(fields) => fields.iter().any(|field| has_length(field.data_type())),
        _ => false,
    }
}

/// The length of each list, or each number as bits that sort as it does. A null counts as 0.
pub(super) fn sizes(column: &ArrayRef) -> Result<Vec<u64>> {
    let inner = column.as_struct_opt().map(|fields| fields.columns());
    let inner = inner.and_then(|all| all.iter().find(|it| has_length(it.data_type())));
    let mut sizes: Vec<u64> =
        match (column.as_list_opt::<i32>(), column.as_list_opt::<i64>(), inner) {
            (Some(list), ..) => list.offsets().lengths().map(|length| length as u64).collect(),
            (_, Some(list), _) => list.offsets().lengths().map(|length| length as u64).collect(),
            (.., Some(list)) => sizes(list)?,
            _ => return numbers(column),
        };
    (0..column.len()).filter(|&row| column.is_null(row)).for_each(|row| sizes[row] = 0);
    Ok(sizes)
}

fn numbers(column: &ArrayRef) -> Result<Vec<u64>> {
    let sorting = |number: Option<f64>| match number.unwrap_or(0.0) {
        number if number.is_nan() => Err(Error::data("the column of bucket_by is NaN in some row")
            .with_help("replace it with nanvl(x, 0), or filter it with WHERE")),
        number if number < 0.0 => Ok(!number.to_bits()),
        number => Ok(number.to_bits() | SIGN),
    };
    cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().iter().map(sorting).collect()
}

/// The number that [`sizes`] made `size` from.
pub(super) fn number_of(size: u64) -> f64 {
    f64::from_bits(if size & SIGN == 0 { !size } else { size ^ SIGN })
}

/// Takes some rows to store, the row of the batch that each is, and their weights.
type TakeCopies<'a> = &'a mut dyn FnMut(&RecordBatch, &[u32], Vec<u64>) -> Result<()>;

/// Gives `take` the rows to store for `batch`, a chunk at a time. A weight of 2.3 becomes rows of
/// 1, 1 and 0.3, which the shuffle then parts like any others.
pub(super) fn copies(batch: &RecordBatch, column: usize, take: TakeCopies) -> Result<()> {
    let weights = cast(batch.column(column), &DataType::Float64)?;
    let weights = weights.as_primitive::<Float64Type>().iter().map(weight);
    let weights = weights.collect::<Result<Vec<_>>>()?;
    if weights.iter().all(|weight| (1..=CERTAIN).contains(weight)) {
        return take(batch, &Vec::from_iter(0..weights.len() as u32), weights);
    }
    let mut give = |rows: Vec<u32>, weights| {
        take(&take_record_batch(batch, &UInt32Array::from(rows.clone()))?, &rows, weights)
    };
    let (mut rows, mut own, mut bytes) = (Vec::new(), Vec::new(), 0);
    let sizes = row_bytes(batch.columns(), batch.num_rows());
    for ((row, mut rest), size) in (0..).zip(weights).zip(sizes) {
        while rest > 0 {
            rows.push(row);
            own.push(rest.min(CERTAIN));
            (rest, bytes) = (rest.saturating_sub(CERTAIN), bytes + size as usize);
            if rows.len() == CHUNK_ROWS || bytes >= CHUNK_BYTES {
                give(std::mem::take(&mut rows), std::mem::take(&mut own))?;
                bytes = 0;
            }
        }
    }
    give(rows, own)
}

fn weight(value: Option<f64>) -> Result<u64> {
    let (shown, help) = match value {
        Some(weight) if (0.0..=MOST_WEIGHT).contains(&weight) => {
            return Ok((weight * CERTAIN as f64).round() as u64);
        }
        None => ("null".into(), "fill it with coalesce(weight, 0), or filter it with WHERE"),
        Some(weight) if weight > 0.0 => {
            (weight.to_string(), "a weight is how often its row comes in an epoch: scale them down")
        }
        Some(weight) => (weight.to_string(), "replace it with CASE, or filter it with WHERE"),
    };
    let what = format!("takes weights from 0 to {MOST_WEIGHT}, and a row has {shown}");
    Err(Error::data(format!("sample_by {what}")).with_help(help))
}
