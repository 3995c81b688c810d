//! `hash_fraction`: splits that do not move when rows are added.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array};
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::kernel::Kernel;
use super::keys::{self, KeyType};
use super::lists;
use super::signature::{Takes, Timing, parameter};
use crate::error::Result;

pub(super) const DEFINITION: Definition = Definition {
    name: "hash_fraction",
    timing: Timing::Once,
    parameters: &[
        parameter("x", Takes::Expressions, "The values to hash together. One alone may be a list."),
        parameter("salt", Takes::Default("0"), "Another salt gives an unrelated hash."),
    ],
    about: "A float64 in [0, 1) that the values alone decide, for splits that stay put as the data \
            grows.\n\nIt is the top 53 bits of the hash of `hash_bucket`, over 2^53. Each value's \
            hash is the seed of the next. A null is hashed as the one byte 0xFF, so that no row \
            falls out of both sides of a split.",
    example: "SELECT value AS id FROM range(8) WHERE hash_fraction(value) < 0.5;
-- id: [1, 2, 3, 6]",
    build: |site| Ok(Arc::new(HashFraction { salt: site.count("salt", 0..=u64::MAX)? })),
};

struct HashFraction {
    salt: u64,
}

impl HashFraction {
    fn fractions(&self, columns: &[ArrayRef]) -> Result<ArrayRef> {
        let mut hashes = vec![self.salt; columns[0].len()];
        columns.iter().try_for_each(|values| keys::chain_hashes(values, &mut hashes))?;
        let fractions = hashes.into_iter().map(|hash| (hash >> 11) as f64 / (1u64 << 53) as f64);
        Ok(Arc::new(Float64Array::from_iter_values(fractions)))
    }
}

impl Kernel for HashFraction {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match arguments {
            [only] => KeyType::of(lists::leaf_type(only)).map(drop)?,
            several => several.iter().try_for_each(|each| KeyType::of(each).map(drop))?,
        }
        Ok(lists::around(&arguments[0], DataType::Float64))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        match arguments {
            [only] => lists::map(only, &mut |values| self.fractions(std::slice::from_ref(values))),
            several => self.fractions(several),
        }
    }
}
