//! Counts a column's commonest keys in a small table, so that few rows reach the `GROUP BY`.

use arrow::array::{Array, BinaryArray, UInt64Array};

use crate::random::GOLDEN;

const MOST_SLOTS: usize = 1 << 16;

/// A key of up to eight bytes, as the low bytes of a number.
#[derive(Clone, Copy, Default)]
struct CountedKey {
    bits: u64,
    len: u32,
    count: u32,
}

/// A direct-mapped cache. Each key that it takes in comes out once, within some count.
pub(super) struct KeyCounter {
    slots: Vec<CountedKey>,
    index_bits: u32,
    /// Those that lost their slot, or could not have it.
    passed: Vec<CountedKey>,
}

impl KeyCounter {
    /// It takes less than twice `bytes`.
    pub fn new(bytes: usize) -> Self {
        let slots = (bytes / size_of::<CountedKey>()).clamp(2, MOST_SLOTS).next_power_of_two();
        let index_bits = slots.ilog2();
        Self { slots: vec![CountedKey::default(); slots], index_bits, passed: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.slots[..])
    }

    /// Takes keys of eight bytes, as big-endian numbers, and gives `pass` what it has no room for.
    pub fn add_numbers(&mut self, keys: &UInt64Array, pass: impl FnMut(&[u8], i64)) {
        match keys.nulls() {
            None => keys.values().iter().for_each(|&bits| self.add(bits, 8)),
            Some(nulls) => nulls.valid_indices().for_each(|row| self.add(keys.value(row), 8)),
        }
        give(self.passed.drain(..), pass);
    }

    /// The same for keys of any length.
    pub fn add_bytes(&mut self, keys: &BinaryArray, mut pass: impl FnMut(&[u8], i64)) {
        for key in keys.iter().flatten() {
            if key.len() > size_of::<u64>() {
                pass(key, 1);
                continue;
            }
            let bits = key.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            self.add(bits, key.len() as u32);
        }
        give(self.passed.drain(..), pass);
    }

    /// Gives `pass` the keys that it holds.
    pub fn finish(self, pass: impl FnMut(&[u8], i64)) {
        give(self.slots.into_iter(), pass);
    }

    #[inline(always)]
    fn add(&mut self, bits: u64, len: u32) {
        // Neighbouring ids get neighbouring slots, so they share cache lines and never collide.
        let offset = (bits >> self.index_bits).wrapping_mul(GOLDEN) >> (64 - self.index_bits);
        let index = bits.wrapping_add(offset) as usize & (self.slots.len() - 1);
        let (slot, own) = (&mut self.slots[index], CountedKey { bits, len, count: 1 });
        if slot.bits == bits && slot.len == len && slot.count < u32::MAX {
            slot.count += 1;
        } else {
            // A key that has come twice stays, or rare ones would push the common ones out.
            let stays = (2..u32::MAX).contains(&slot.count);
            self.passed.push(if stays { own } else { std::mem::replace(slot, own) });
        }
    }
}

fn give(keys: impl Iterator<Item = CountedKey>, mut pass: impl FnMut(&[u8], i64)) {
    for CountedKey { bits, len, count } in keys.filter(|key| key.count > 0) {
        pass(&bits.to_be_bytes()[size_of::<u64>() - len as usize..], count.into());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::random::mix;

    #[test]
    fn every_key_is_counted_once_whatever_the_size_of_the_table() {
        // Of zeros and ones, so that many differ only in length.
        let key = |draw: u64| Vec::from_iter((0..draw % 11).map(|at| (draw >> (8 + at)) as u8 & 1));
        let keys = Vec::from_iter((0..20_000).map(|it| (it % 7 > 0).then(|| key(mix(it)))));
        let numbers =
            Vec::from_iter((0..20_000).map(|it| (it % 5 > 0).then(|| mix(it) >> (it % 64))));
        let mut expected = BTreeMap::new();
        let as_bytes = numbers.iter().flatten().map(|it| it.to_be_bytes().to_vec());
        for key in keys.iter().flatten().cloned().chain(as_bytes) {
            *expected.entry(key).or_insert(0) += 1;
        }
        for bytes in [0, 1 << 10, 1 << 30] {
            let (mut counter, mut found) = (KeyCounter::new(bytes), BTreeMap::new());
            let mut pass = |key: &[u8], count| *found.entry(key.to_vec()).or_insert(0) += count;
            counter.add_bytes(&keys.iter().map(Option::as_ref).collect(), &mut pass);
            counter.add_numbers(&numbers.clone().into(), &mut pass);
            counter.finish(&mut pass);
            assert_eq!(found, expected);
        }
    }
}
