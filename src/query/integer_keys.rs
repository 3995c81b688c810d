//! Numbers the distinct values of one column of whole numbers, in the order that they come.
//!
//! It takes the place of DataFusion's table, which waits for each miss of the cache in turn.

use std::hint::select_unpredictable;

use arrow::array::{Array, ArrayData, ArrayRef, make_array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::GroupValues;

use crate::error::Error;
use crate::random::mix;

const EMPTY: u32 = u32::MAX;
/// So many keys are looked for before any is added.
const KEYS_AT_ONCE: usize = 512;
/// Up to this many slots, a table is kept emptier, so that more keys are in their first slot.
const SPARSE_SLOTS: usize = 1 << 16;
/// What a thread's own reservation has room for.
const SMALL_DENSE_SLOTS: usize = 1 << 18;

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
    /// Groups: by linear probing or, if there is a `least`, by how far their key is above that.
    slots: Vec<u32>,
    least: Option<u64>,
    /// How many keys DataFusion's table would have room for.
    capacity: usize,
}

impl<T: ArrowNativeType + Into<u64>> IntegerKeys<T> {
    fn new(data_type: &DataType) -> Self {
        let (data_type, values, slots) = (data_type.clone(), Vec::new(), Vec::new());
        Self { data_type, values, null_group: None, slots, least: Some(0), capacity: 224 }
    }

    fn keyed_groups(&self) -> impl Iterator<Item = (u32, u64)> + use<'_, T> {
        let all = (0..).zip(self.values.iter().map(|&key| key.into()));
        all.filter(|(group, _)| Some(*group as usize) != self.null_group)
    }

    /// Keeps a slot for each number from the least key to the greatest, for as long as that is small.
    fn make_room_for(&mut self, keys: &[T], nulls: Option<&NullBuffer>) {
        let Some(least) = self.least else { return };
        let most = (3 * self.capacity).max(SMALL_DENSE_SLOTS.min(32 * keys.len()));
        let widen = |(low, high): (u64, u64), key: u64| (low.min(key), high.max(key));
        let (low, high) = match nulls {
            None => keys.iter().map(|&key| key.into()).fold((u64::MAX, 0), widen),
            Some(nulls) => {
                nulls.valid_indices().map(|it| keys[it].into()).fold((u64::MAX, 0), widen)
            }
        };
        if low > high || low >= least && high - least < self.slots.len() as u64 {
            return;
        }
        let (low, high) = self.keyed_groups().map(|it| it.1).fold((low, high), widen);
        let span = usize::try_from(high - low).unwrap_or(usize::MAX);
        self.slots = Vec::new();
        if span >= most {
            self.least = None;
            return;
        }
        // Some room on both sides, so that it is seldom made anew.
        let margin = span / 8;
        let (least, mut slots) =
            (low.saturating_sub(margin as u64), vec![EMPTY; span + 2 * margin + 1]);
        self.keyed_groups().for_each(|(group, key)| slots[(key - least) as usize] = group);
        (self.least, self.slots) = (Some(least), slots);
    }

    fn number_by_place(&mut self, least: u64, keys: &[T], groups: &mut Vec<usize>) {
        let (mut new, mut count, first) = ([T::default(); KEYS_AT_ONCE], 0, self.values.len());
        let slots = &mut self.slots[..];
        groups.extend(keys.iter().map(|&key| {
            let slot = &mut slots[(key.into() - least) as usize];
            let is_new = *slot == EMPTY;
            *slot = select_unpredictable(is_new, (first + count) as u32, *slot);
            new[count] = key;
            count += usize::from(is_new);
            *slot as usize
        }));
        new[..count].iter().for_each(|&key| self.values.push(key));
    }

    fn number_by_hash(&mut self, keys: &[T], groups: &mut Vec<usize>) {
        let most = self.values.len() + keys.len();
        let wanted = (2 * most).max(SPARSE_SLOTS.min(8 * most));
        if self.slots.len() < wanted {
            self.rehash(wanted.next_power_of_two());
        }
        let (slots, values) = (&mut self.slots[..], &mut self.values);
        let mask = slots.len() - 1;
        let home = |key: T| mix(key.into()) as usize & mask;
        // No branch depends on what these two read, so that the cache misses overlap.
        let first = groups.len();
        groups.extend(keys.iter().map(|&key| slots[home(key)] as usize));
        let (groups, mut missed, mut count) = (&mut groups[first..], [0u16; KEYS_AT_ONCE], 0);
        let known = if values.is_empty() { &keys[..1] } else { &values[..] };
        for (row, (&key, &group)) in keys.iter().zip(&*groups).enumerate() {
            missed[count] = row as u16;
            count +=
                usize::from((group == EMPTY as usize) | (known[group.min(known.len() - 1)] != key));
        }
        for &row in &missed[..count] {
            let key = keys[usize::from(row)];
            let mut slot = home(key);
            while values.get(slots[slot] as usize).is_some_and(|&other| other != key) {
                slot = (slot + 1) & mask;
            }
            if slots[slot] == EMPTY {
                slots[slot] = values.len() as u32;
                values.push(key);
            }
            groups[usize::from(row)] = slots[slot] as usize;
        }
    }

    fn rehash(&mut self, len: usize) {
        self.slots = Vec::new();
        let mut slots = vec![EMPTY; len];
        for (group, key) in self.keyed_groups() {
            let mut slot = mix(key) as usize & (len - 1);
            while slots[slot] != EMPTY {
                slot = (slot + 1) & (len - 1);
            }
            slots[slot] = group;
        }
        self.slots = slots;
    }

    fn number(&mut self, keys: &[T], groups: &mut Vec<usize>) {
        let Some((last, others)) = keys.split_last() else { return };
        let mut number = |table: &mut Self, keys: &[T]| match table.least {
            Some(least) => table.number_by_place(least, keys, groups),
            None => table.number_by_hash(keys, groups),
        };
        others.chunks(KEYS_AT_ONCE).for_each(|keys| number(self, keys));
        // DataFusion's grows when it is full and a key comes, whether that is new or not.
        while self.values.len() - usize::from(self.null_group.is_some()) >= self.capacity {
            self.capacity *= 2;
        }
        number(self, std::slice::from_ref(last));
    }
}

impl<T: ArrowNativeType + Into<u64>> GroupValues for IntegerKeys<T> {
    fn intern(&mut self, columns: &[ArrayRef], groups: &mut Vec<usize>) -> Result<()> {
        groups.clear();
        let data = columns[0].to_data();
        let keys = &data.buffer::<T>(0)[..data.len()];
        self.make_room_for(keys, data.nulls());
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

    /// About what it takes. This decides when a partial aggregate gives its groups, and so the order
    /// of rows: it must stay what DataFusion 55 says of its own table.
    fn size(&self) -> usize {
        self.capacity * 16 + self.values.len().next_power_of_two().max(128) * size_of::<T>()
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
        for seed in 0..30u64 {
            let data_type = [DataType::Int64, DataType::Int32][seed as usize % 2].clone();
            let schema = Arc::new(Schema::new(vec![Field::new("", data_type.clone(), true)]));
            let mut theirs = new_group_values(schema, &GroupOrdering::None).unwrap();
            let mut ours = table(&data_type).unwrap();
            let mut draws = (seed << 32..).map(mix);
            let (distinct, null_share) =
                ([3, 224, 449, 3000, 1 << 30][seed as usize / 6], seed % 3);
            for chunk in 0..1500 {
                // Keys that drift, and at last some below zero.
                let offset = if chunk < 1400 { chunk / 100 } else { -2 };
                // Mostly a few rows, so that some chunk ends just as the table is full.
                let len = draws.next().unwrap().trailing_zeros().pow(2) as usize;
                let keys = draws.by_ref().take(len + 1).map(|draw| {
                    (draw >> 60 >= null_share).then_some((draw % distinct) as i64 + offset)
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
