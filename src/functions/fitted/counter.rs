//! Counts a column's commonest keys in a small table, so that few need to be stored.

use std::hint::select_unpredictable;

use arrow::array::{Array, BinaryArray, UInt64Array};

use super::buckets::{KeyBuckets, ShortKey};
use crate::random::GOLDEN;
use crate::rows::prefetch_item;

const MOST_SLOTS: usize = 1 << 16;
const TILE_KEYS: usize = 128;
/// After so many keys, a cache that has missed most of them is not asked again.
const TRIAL_KEYS: u64 = 1 << 16;

/// Each key that it takes in comes out once, within some count.
pub(super) struct KeyCounter {
    state: u32,
    /// The count of each number from `least` on, and then one that stands for all others. Ids often
    /// start with the commonest, and this is the densest table for them.
    dense: Vec<u32>,
    least: Option<u64>,
    /// The keys that it has been given since it was empty, which bounds its counts.
    dense_keys: usize,
    /// A direct-mapped cache for the other keys.
    slots: Vec<ShortKey>,
    asked: u64,
    missed: u64,
}

impl KeyCounter {
    /// It takes less than three times `bytes`.
    pub fn new(state: u32, bytes: usize) -> Self {
        let slots = (bytes / size_of::<ShortKey>()).clamp(2, MOST_SLOTS).next_power_of_two();
        let (dense, slots) = (vec![0; 2 * slots + 1], vec![ShortKey::default(); slots]);
        Self { state, dense, least: None, dense_keys: 0, slots, asked: 0, missed: 0 }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.slots[..]) + size_of_val(&self.dense[..])
    }

    /// Takes keys of eight bytes, as big-endian numbers, and gives `rest` what it has no room for.
    pub fn add_numbers(&mut self, keys: &UInt64Array, rest: &mut KeyBuckets) {
        let mut keys = match keys.null_count() {
            0 => keys.values().to_vec(),
            _ => keys.iter().flatten().collect(),
        };
        if self.dense_keys + keys.len() > u32::MAX as usize {
            self.empty_dense(rest);
        }
        self.dense_keys += keys.len();
        self.least = self.least.or_else(|| keys.iter().copied().min());
        let (least, others) = (self.least.unwrap_or(0), self.dense.len() - 1);
        let mut left = 0;
        for place in 0..keys.len() {
            let index = (keys[place].wrapping_sub(least) as usize).min(others);
            self.dense[index] += 1;
            keys[left] = keys[place];
            left += usize::from(index == others);
        }
        let like = ShortKey::of_number(self.state, 0);
        self.add(&keys[..left], |&bits| ShortKey { bits, ..like }, rest);
    }

    fn empty_dense(&mut self, rest: &mut KeyBuckets) {
        let (least, others) = (self.least.unwrap_or(0), self.dense.len() - 1);
        let counts = (0..).zip(&self.dense[..others]).filter(|(_, count)| **count > 0);
        rest.short.extend(counts.map(|(index, &count)| ShortKey {
            count,
            ..ShortKey::of_number(self.state, least.wrapping_add(index))
        }));
        self.dense.fill(0);
        self.dense_keys = 0;
    }

    /// The same for keys of any length.
    pub fn add_bytes(&mut self, keys: &BinaryArray, rest: &mut KeyBuckets) {
        let mut short = Vec::with_capacity(keys.len());
        for key in keys.iter().flatten() {
            match ShortKey::new(self.state, key) {
                Some(key) => short.push(key),
                None => rest.add_long(self.state, key, 1),
            }
        }
        self.add(&short, |&key| key, rest);
    }

    /// Gives `rest` the keys that it holds.
    pub fn finish(&mut self, rest: &mut KeyBuckets) {
        self.empty_dense(rest);
        rest.short.extend(self.slots.iter().filter(|key| key.count > 0));
    }

    /// No branch depends on a slot, so that the cache misses of many keys overlap.
    fn add<T>(&mut self, keys: &[T], key: impl Fn(&T) -> ShortKey, rest: &mut KeyBuckets) {
        if self.asked > TRIAL_KEYS && self.missed > self.asked / 4 * 3 {
            return rest.short.extend(keys.iter().map(key));
        }
        let slots = &mut self.slots[..];
        let (mask, index_bits) = (slots.len() - 1, slots.len().ilog2());
        // Neighbouring ids get neighbouring slots, so they share cache lines and never collide.
        let index = |bits: u64| {
            let offset = (bits >> index_bits).wrapping_mul(GOLDEN) >> (64 - index_bits);
            bits.wrapping_add(offset) as usize & mask
        };
        let mut passed = [ShortKey::default(); TILE_KEYS];
        for tile in keys.chunks(TILE_KEYS) {
            tile.iter().for_each(|own| prefetch_item(&slots[index(key(own).bits)]));
            let mut count = 0;
            for own in tile.iter().map(&key) {
                let slot = &mut slots[index(own.bits)];
                let held = *slot;
                let has_room = held.count < u32::MAX;
                let is_same = (held.bits == own.bits) & (held.tag == own.tag) & has_room;
                // A key that has come twice stays, or rare ones would push the common ones out.
                let stays = is_same | (held.count >= 2) & has_room;
                passed[count % TILE_KEYS] = either(stays, own, held);
                count += usize::from(!is_same & (held.count > 0));
                let counted = ShortKey { count: held.count + u32::from(is_same), ..held };
                *slot = either(stays, counted, own);
            }
            rest.short.extend_from_slice(&passed[..count]);
            (self.asked, self.missed) =
                (self.asked + tile.len() as u64, self.missed + count as u64);
        }
    }
}

/// A word at a time, which keeps both in registers.
#[inline(always)]
fn either(is_first: bool, first: ShortKey, second: ShortKey) -> ShortKey {
    let [first, second] = [first, second].map(bytemuck::cast::<_, [u64; 2]>);
    bytemuck::cast([0, 1].map(|word| select_unpredictable(is_first, first[word], second[word])))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::buckets::packed_keys;
    use super::*;
    use crate::error::Result;
    use crate::random::mix;

    #[test]
    fn every_key_is_counted_once_whatever_the_size_of_the_table() -> Result<()> {
        // Of zeros and ones, so that many differ only in length.
        let key = |draw: u64| Vec::from_iter((0..draw % 11).map(|at| (draw >> (8 + at)) as u8 & 1));
        let keys = Vec::from_iter((0..20_000).map(|it| (it % 7 > 0).then(|| key(mix(it)))));
        let numbers =
            Vec::from_iter((0..200_000).map(|it| (it % 5 > 0).then(|| mix(it) >> (it % 64))));
        let mut expected = BTreeMap::new();
        let as_bytes = numbers.iter().flatten().map(|it| it.to_be_bytes().to_vec());
        for key in keys.iter().flatten().cloned().chain(as_bytes) {
            *expected.entry((3, key)).or_insert(0) += 1;
        }
        for bytes in [0, 1 << 10, 1 << 30] {
            let (mut counter, mut rest) = (KeyCounter::new(3, bytes), KeyBuckets::default());
            counter.add_bytes(&keys.iter().map(Option::as_ref).collect(), &mut rest);
            for some in numbers.chunks(5000) {
                counter.add_numbers(&some.to_vec().into(), &mut rest);
            }
            counter.finish(&mut rest);
            let (batch, mut found, mut buckets) = (rest.take()?, BTreeMap::new(), BTreeMap::new());
            for own in packed_keys(&batch) {
                own.for_each(|state, key, count| {
                    *found.entry((state, key.to_vec())).or_insert(0) += count;
                    assert_eq!(*buckets.entry(key.to_vec()).or_insert(own.bucket), own.bucket);
                });
            }
            assert_eq!(found, expected);
        }
        Ok(())
    }
}
