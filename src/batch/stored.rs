//! The short way to a batch, for columns that are delivered as they are stored: numbers, and flat
//! lists of them. Each value is copied once, from its row to its tensor.

use std::sync::Arc;

use arrow::datatypes::DataType;

use super::Nulls;
use super::batcher::Batcher;
use super::convert::needs_no_conversion;
use super::draft::Draft;
use super::dtype::DType;
use super::leaf::{Leaf, Level, TensorRole};
use super::tally::Tally;
use super::tensor::Batch;
use super::walk::walk_items;
use crate::memory::Pool;
use crate::rows::Codec;

impl Batcher {
    /// Whether [`Self::make_from_stored`] serves, where each column is that one of `stored`.
    pub fn can_take_stored(&self, codec: &Codec, stored: &[usize]) -> bool {
        !self.keeps_rows
            && self.leaves.iter().all(|(leaf, _)| {
                let plain = &self.columns[leaf.column].1;
                let is_simple =
                    |item| needs_no_conversion(item, leaf.dtype) || self.narrows_floats(leaf);
                codec.plain_type(stored[leaf.column]) == plain
                    && leaf.nulls == Nulls::Error
                    && flat_item(leaf, plain).is_some_and(is_simple)
            })
    }

    /// Gives what [`Self::make`] would. Whatever is unusual, such as a null or a lack of memory,
    /// gives `None`, and is left to that.
    pub fn make_from_stored(
        &self,
        (codec, rows): (&Codec, &[&[u8]]),
        stored: &[usize],
        real: usize,
        pool: &Arc<Pool>,
    ) -> Option<(Batch, Tally)> {
        let (items, mut tally) = (codec.items(rows)?, Tally::new(real));
        let (mut draft, mut scalars) =
            (Draft::new(&self.names, &self.real, rows.len()), Vec::new());
        for (leaf, wanted) in &self.leaves {
            let column = stored[leaf.column];
            if leaf.levels.is_empty() {
                scalars.extend(wanted.iter().map(|it| (column, draft.place(it.1, &[rows.len()]))));
            } else {
                walk_items(leaf, &items[column], &mut tally, &mut |role, shape, fill| {
                    draft.add(wanted, role, shape, fill)
                });
            }
        }
        let mut batch = draft.finish(real, &mut tally, pool).ok()?;
        for (_, wanted) in self.leaves.iter().filter(|it| self.narrows_floats(&it.0)) {
            let values = wanted.iter().filter(|it| it.0 == TensorRole::Values);
            let mut floats = values.map(|it| batch.at(it.1).as_bytes());
            // It may have been a double that is too large, which is an error.
            let has_infinity = |bytes| {
                bytemuck::cast_slice::<u8, f32>(bytes)
                    .iter()
                    .fold(false, |any, it| any | it.is_infinite())
            };
            if floats.any(has_infinity) {
                return None;
            }
        }
        let (mut rest, mut end) = (batch.as_bytes_mut(), 0);
        let mut outs = Vec::with_capacity(scalars.len());
        for (column, bytes) in scalars {
            outs.push((column, &mut rest.split_off_mut(..bytes.end - end)?[bytes.start - end..]));
            end = bytes.end;
        }
        (outs.is_empty() || codec.copy_columns(rows, &mut outs)).then_some((batch, tally))
    }

    /// Whether it is lists of doubles that are delivered as float32.
    fn narrows_floats(&self, leaf: &Leaf) -> bool {
        let item = flat_item(leaf, &self.columns[leaf.column].1);
        !leaf.levels.is_empty() && item == Some(&DataType::Float64) && leaf.dtype == DType::F32
    }
}

/// The type of a column of single values, or of its items if it is one level of lists.
fn flat_item<'a>(leaf: &Leaf, plain: &'a DataType) -> Option<&'a DataType> {
    match (&leaf.levels[..], plain) {
        ([], _) => Some(plain),
        ([Level::List], DataType::List(item)) | ([_], DataType::FixedSizeList(item, _)) => {
            Some(item.data_type())
        }
        _ => None,
    }
}
