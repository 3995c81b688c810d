//! Hashing and comparing keys. The hashes decide the order of rows, so they are our own and fixed.

use std::cmp::Ordering;

use arrow::array::{Array, ArrayRef, AsArray, DynComparator, make_comparator};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use xxhash_rust::xxh3::xxh3_64;

use super::order::canonical;
use crate::error::Result;
use crate::random::mix;
use crate::rows::plain_type;

const NULL_BITS: u64 = 0x6e75_6c6c_6e75_6c6c;

/// Keys in the form in which equal ones have equal bits.
#[derive(Clone)]
pub(super) struct Keys(pub Vec<ArrayRef>);

impl Keys {
    pub fn new(columns: Vec<ArrayRef>) -> Result<Self> {
        let key = |column: &ArrayRef| canonical(&cast(column, &plain_type(column.data_type())?)?);
        Ok(Self(columns.iter().map(key).collect::<Result<_>>()?))
    }

    pub fn hashes(&self, rows: usize) -> Result<Vec<u64>> {
        let mut hashes = vec![0; rows];
        for column in &self.0 {
            let data = column.to_data();
            match (column.data_type(), column.data_type().primitive_width()) {
                (DataType::Utf8, _) => {
                    let texts = column.as_string::<i32>();
                    fold(&mut hashes, column, |row| xxh3_64(texts.value(row).as_bytes()));
                }
                (_, Some(8)) => {
                    let values = data.buffer::<u64>(0);
                    fold(&mut hashes, column, |row| values[row]);
                }
                (_, Some(4)) => {
                    let values = data.buffer::<u32>(0);
                    fold(&mut hashes, column, |row| values[row].into());
                }
                (data_type, _) => {
                    let converter = RowConverter::new(vec![SortField::new(data_type.clone())])?;
                    let encoded = converter.convert_columns(std::slice::from_ref(column))?;
                    fold(&mut hashes, column, |row| xxh3_64(encoded.row(row).data()));
                }
            }
        }
        Ok(hashes)
    }

    /// The bits of each, if they are one column of 32 or 64.
    pub fn numbers(&self) -> Option<ScalarBuffer<i64>> {
        let [only] = &self.0[..] else { return None };
        let (data, len) = (only.to_data(), only.len());
        match only.data_type().primitive_width()? {
            4 => Some(data.buffer::<i32>(0)[..len].iter().map(|&it| it.into()).collect()),
            8 => Some(ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), len)),
            _ => None,
        }
    }

    /// Whether no two of these keys can have one hash, which holds since `mix` is a bijection.
    pub fn have_distinct_hashes(&self) -> bool {
        matches!(&self.0[..], [only] if only.null_count() == 0
            && matches!(only.data_type().primitive_width(), Some(4 | 8)))
    }

    /// Tells whether a row of these keys equals a row of `other`. A null equals a null.
    pub fn equality(&self, other: &Self) -> Result<impl Fn(usize, usize) -> bool + use<>> {
        let comparators = (self.0.iter().zip(&other.0))
            .map(|(ours, theirs)| make_comparator(ours, theirs, SortOptions::default()))
            .collect::<Result<Vec<DynComparator>, _>>()?;
        Ok(move |ours, theirs| {
            comparators.iter().all(|compare| compare(ours, theirs) == Ordering::Equal)
        })
    }
}

fn fold(hashes: &mut [u64], column: &dyn Array, bits: impl Fn(usize) -> u64) {
    let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
    let add = |hash: &mut u64, bits: u64| *hash = mix(hash.rotate_left(1) ^ bits);
    let hashes = hashes.iter_mut().enumerate();
    match nulls {
        None => hashes.for_each(|(row, hash)| add(hash, bits(row))),
        Some(nulls) => hashes.for_each(|(row, hash)| {
            add(hash, if nulls.is_null(row) { NULL_BITS } else { bits(row) })
        }),
    }
}
