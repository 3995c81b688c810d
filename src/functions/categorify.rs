//! `categorify`: ids for an embedding table, by falling count.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::definition::Definition;
use super::fitted::{self, FitMethod, FittedState};
use super::kernel::{Kernel, Need};
use super::signature::{Takes, Timing, parameter};
use super::{keys, lists};
use crate::batch::UnseenIds;
use crate::error::Result;

const NULL_ID: i64 = 1;
const UNSEEN_ID: i64 = UnseenIds::FIRST as i64;

pub(super) const DEFINITION: Definition = Definition {
    name: "categorify",
    timing: Timing::Fitted,
    parameters: &[
        parameter("x", Takes::Expression, "A value, or lists of values."),
        parameter(
            "min_count",
            Takes::Default("1"),
            "A value that is seen less often counts as unseen.",
        ),
        parameter(
            "max_size",
            Takes::MaybeConstant,
            "Keeps only this many values, the commonest. The ids of padding, null and unseen values come on top.",
        ),
        fitted::NAME,
        parameter(
            "unseen_buckets",
            Takes::Default("1"),
            "How many ids, from 2, unseen values are spread over by `hash_bucket`. The others then start that much later.",
        ),
    ],
    about: "An int64 id for each value: 0 is padding, 1 null and 2 unseen. The values that were seen \
            have the ids from 3, by falling count and then by rising value.",
    example: "SELECT categorify(city) AS city
FROM (VALUES ('Oslo'), ('Lima'), (NULL), ('Oslo'), ('Bern')) t(city);
-- city: [3, 5, 1, 3, 4]",
    build: |site| {
        let min_count = site.count("min_count", 1..=1 << 62)?;
        let max_size = site.has("max_size").then(|| site.count("max_size", 1..=1 << 62));
        let (max_size, unseen_buckets) =
            (max_size.transpose()?, site.count("unseen_buckets", 1..=1 << 32)?);
        let can_occur = site.shared.loads_fitted || min_count > 1 || max_size.is_some();
        let state =
            FittedState::of(site, FitMethod::Categorify { min_count, max_size, unseen_buckets })?;
        Ok(Arc::new(Categorify(state, UnseenIds { count: unseen_buckets, can_occur })))
    },
};

struct Categorify(Arc<FittedState>, UnseenIds);

impl Kernel for Categorify {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        fitted::id_type(&arguments[0])
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        lists::map(&arguments[0], &mut |values| {
            let (mut ids, nulls) = self.0.ids(values, UNSEEN_ID)?;
            if self.1.count > 1 && ids.contains(&UNSEEN_ID) {
                let mut hashes = vec![0; ids.len()];
                keys::chain_hashes(values, &mut hashes)?;
                let unseen = ids.iter_mut().zip(hashes).filter(|it| *it.0 == UNSEEN_ID);
                unseen.for_each(|(id, hash)| *id += (hash % self.1.count) as i64);
            }
            for (id, valid) in ids.iter_mut().zip(nulls.iter().flatten()) {
                *id = if valid { *id } else { NULL_ID };
            }
            Ok(fitted::id_array(ids, None))
        })
    }

    fn unseen_ids(&self) -> Option<UnseenIds> {
        Some(self.1)
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Fitted(Arc::clone(&self.0)))
    }
}
