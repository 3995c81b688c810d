//! Numbers the distinct values of one column of whole numbers, in the order that they come.
//!
//! It takes the place of DataFusion's table, which waits for each miss of the cache in turn.

use arrow::array::{Array, ArrayData, ArrayRef, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::GroupValues;

use crate::error::Error;
use crate::random::mix;
use crate::rows::prefetch_item;

const EMPTY: u32 = u32::MAX;
const FIRST_VALUES: usize = 128;
const FIRST_BUCKETS: usize = 256;
/// How many rows ahead of its turn a key is asked for. Its slot is, twice as many.
const PREFETCH_ROWS: usize = 12;

pub(super) fn table(data_type: &DataType) -> Option<Box<dyn GroupValues>> {
    use DataType::*;
    match data_type {
        Int32 | UInt32 | Date32 => Some(Box::new(IntegerKeys::<u32>::new(data_type))),
        Int64 | UInt64 | Timestamp(..) => Some(Box::new(IntegerKeys::<u64>::new(data_type))),
        _ => None,
    }
}

struct IntegerKeys<T> {
    data_type: DataType,
    /// The key of each group.
    values: Vec<T>,
    null_group: Option<usize>,
    /// Groups, by linear probing. There are two slots for each of `buckets`.
    slots: Vec<u32>,
    buckets: usize,
    /// The first slot to try for each row of a chunk.
    homes: Vec<usize>,
}

impl<T: ArrowNativeType + Into<u64>> IntegerKeys<T> {
    fn new(data_type: &DataType) -> Self {
        Self {
            data_type: data_type.clone(),
            values: Vec::with_capacity(FIRST_VALUES),
            null_group: None,
            slots: vec![EMPTY; 2 * FIRST_BUCKETS],
            buckets: FIRST_BUCKETS,
            homes: Vec::new(),
        }
    }

    /// How many keys it takes before it grows.
    fn capacity(&self) -> usize {
        self.buckets / 8 * 7
    }

    fn room(&self) -> usize {
        self.capacity() - (self.values.len() - usize::from(self.null_group.is_some()))
    }

    fn grow(&mut self) {
        self.buckets *= 2;
        self.slots = Vec::new();
        self.slots = vec![EMPTY; 2 * self.buckets];
        let mask = self.slots.len() - 1;
        let home = |key: T| mix(key.into()) as usize & mask;
        for (group, &key) in self.values.iter().enumerate() {
            if let Some(&coming) = self.values.get(group + PREFETCH_ROWS) {
                prefetch_item(&self.slots[home(coming)]);
            }
            let mut slot = home(key);
            while self.slots[slot] != EMPTY {
                slot = (slot + 1) & mask;
            }
            self.slots[slot] = if self.null_group == Some(group) { EMPTY } else { group as u32 };
        }
    }

    fn number(&mut self, mut keys: &[T], groups: &mut Vec<usize>) {
        while !keys.is_empty() {
            if self.room() == 0 {
                self.grow();
            }
            let (mask, full) = (self.slots.len() - 1, self.values.len() + self.room());
            let Self { slots, values, homes, .. } = self;
            homes.clear();
            homes.extend(keys.iter().map(|&key| mix(key.into()) as usize & mask));
            let before = groups.len();
            for (row, (&key, &home)) in keys.iter().zip(&*homes).enumerate() {
                if let Some(&far) = homes.get(row + 2 * PREFETCH_ROWS) {
                    prefetch_item(&slots[far]);
                    let near = slots[homes[row + PREFETCH_ROWS]] as usize;
                    prefetch_item(&values[near.min(values.len().saturating_sub(1))..]);
                }
                let mut slot = home;
                while values.get(slots[slot] as usize).is_some_and(|&other| other != key) {
                    slot = (slot + 1) & mask;
                }
                if slots[slot] == EMPTY {
                    slots[slot] = values.len() as u32;
                    values.push(key);
                }
                groups.push(slots[slot] as usize);
                if values.len() == full {
                    break;
                }
            }
            keys = &keys[groups.len() - before..];
        }
    }
}

impl<T: ArrowNativeType + Into<u64>> GroupValues for IntegerKeys<T> {
    fn intern(&mut self, columns: &[ArrayRef], groups: &mut Vec<usize>) -> Result<()> {
        groups.clear();
        let data = columns[0].to_data();
        let keys = &data.buffer::<T>(0)[..data.len()];
        let all = NullBuffer::new_valid(keys.len());
        let stretches = data.nulls().unwrap_or(&all).valid_slices();
        for (start, end) in stretches.chain([(keys.len(), keys.len())]) {
            if groups.len() < start {
                let null_group = *self.null_group.get_or_insert_with(|| {
                    self.values.push(T::default());
                    self.values.len() - 1
                });
                groups.resize(start, null_group);
            }
            self.number(&keys[start..end], groups);
        }
        Ok(())
    }

    /// A little more than it takes. This decides when a partial aggregate gives its groups, and so
    /// the order of rows: it must stay what DataFusion 55 says of its own table.
    fn size(&self) -> usize {
        self.capacity() * 16 + self.values.capacity() * size_of::<T>()
    }

    fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    fn len(&self) -> usize {
        self.values.len()
    }

    fn emit(&mut self, which: EmitTo) -> Result<Vec<ArrayRef>> {
        if which != EmitTo::All {
            return Err(Error::internal("our aggregates give all their groups at once").into());
        }
        let empty = Self::new(&self.data_type);
        let Self { data_type, values, null_group, .. } = std::mem::replace(self, empty);
        let nulls = null_group.map(|null| (0..values.len()).map(|group| group != null).collect());
        let data = ArrayData::builder(data_type).len(values.len()).nulls(nulls);
        Ok(vec![make_array(data.add_buffer(Buffer::from_vec(values)).build()?)])
    }

    fn clear_shrink(&mut self, _: usize) {
        *self = Self::new(&self.data_type);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;
    use arrow::compute::cast;
    use arrow::datatypes::{Field, Schema};
    use datafusion::physical_plan::aggregates::group_values::new_group_values;
    use datafusion::physical_plan::aggregates::order::GroupOrdering;

    use super::*;

    #[test]
    fn groups_and_sizes_are_those_of_datafusion() {
        for seed in 0..24u64 {
            let data_type = [DataType::Int64, DataType::Int32][seed as usize % 2].clone();
            let schema = Arc::new(Schema::new(vec![Field::new("", data_type.clone(), true)]));
            let mut theirs = new_group_values(schema, &GroupOrdering::None).unwrap();
            let mut ours = table(&data_type).unwrap();
            let mut draws = (seed << 32..).map(mix);
            let (distinct, null_share) = ([3, 224, 449, 1 << 30][seed as usize / 2 % 4], seed % 3);
            for _ in 0..1500 {
                // Mostly a few rows, so that some chunk ends just as the table is full.
                let len = draws.next().unwrap().trailing_zeros().pow(2) as usize;
                let keys = draws.by_ref().take(len + 1).map(|draw| {
                    (draw >> 60 >= null_share).then_some((draw % distinct) as i64 - 2)
                });
                let keys = [cast(&Int64Array::from_iter(keys), &data_type).unwrap().slice(1, len)];
                let (mut found, mut expected) = (Vec::new(), Vec::new());
                ours.intern(&keys, &mut found).unwrap();
                theirs.intern(&keys, &mut expected).unwrap();
                assert_eq!((found, ours.size()), (expected, theirs.size()), "seed {seed}");
            }
            assert_eq!(ours.emit(EmitTo::All).unwrap(), theirs.emit(EmitTo::All).unwrap());
        }
    }
}
