//! `hash_bucket`: ids with no vocabulary.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::kernel::Kernel;
use super::signature::{Takes, Timing, parameter};
use super::{fitted, keys, lists};
use crate::error::Result;

pub(super) const DEFINITION: Definition = Definition {
    name: "hash_bucket",
    timing: Timing::Once,
    parameters: &[
        parameter(
            "x",
            Takes::Expressions,
            "A value, or lists of values; or several values to hash together, as a cross.",
        ),
        parameter("n", Takes::Constant, "How many buckets."),
        parameter("salt", Takes::Default("0"), "Another salt gives an unrelated hash."),
    ],
    about: "An int64 from 0 to n − 1: the hash of x, modulo n. A null stays null.\n\nThe hash is \
            XXH3-64 with `salt` as its seed. It is taken over text as UTF-8, over an integer of any \
            width as 8 little-endian bytes, and over a float as those of a float64. A boolean, date \
            or timestamp counts as its integer. It does not depend on `seed` or on the release.\n\nOf several \
            values, each one's hash is the seed of the next, and a null is hashed as the one byte 0xFF.",
    example: "SELECT hash_bucket(word, 1000) AS word FROM (VALUES ('a'), ('b'), ('a')) t(word);
-- word: [719, 615, 719]",
    build: |site| {
        let (n, salt) = (site.count("n", 1..=1 << 63)?, site.count("salt", 0..=u64::MAX)?);
        Ok(Arc::new(HashBucket { n, salt }))
    },
};

struct HashBucket {
    n: u64,
    salt: u64,
}

impl Kernel for HashBucket {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        if arguments.len() > 1 {
            arguments.iter().try_for_each(|each| keys::KeyType::of(each).map(drop))?;
        }
        fitted::id_type(&arguments[0])
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let buckets = |columns: &[ArrayRef]| {
            let mut hashes = vec![self.salt; columns[0].len()];
            columns.iter().try_for_each(|values| keys::chain_hashes(values, &mut hashes))?;
            let buckets = hashes.into_iter().map(|hash| (hash % self.n) as i64);
            Ok(fitted::id_array(
                buckets.collect(),
                columns[0].logical_nulls().filter(|_| columns.len() == 1),
            ))
        };
        match arguments {
            [only] => lists::map(only, &mut |values| buckets(std::slice::from_ref(values))),
            several => buckets(several),
        }
    }
}
