//! From keys to numbers. The first keys go in a hash table, as many as there is room for. The rest
//! go to disk in order of their hash, where finding one costs one small read.
//!
//! Integers that lie close together need no hash: they index a plain array.
//!
//! Otherwise a key is known by 128 bits: itself if it has eight bytes, and else its XXH3.

use std::hint::select_unpredictable;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch, UInt64Array};
use arrow::buffer::NullBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, UInt64Type};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::MemoryBudget;
use super::record_log::{RecordAddress, RecordLog};
use crate::error::{Error, Result};
use crate::functions::keys::KeyType;
use crate::memory::{Kind, Reservation};
use crate::query::{KeySource, Relation};
use crate::random::mix;
use crate::rows::{prefetch, prefetch_item};
use crate::task::{Driver, TaskContext};

/// The hash, and the number.
type IndexEntry = [u64; 3];
type KeyHash = [u64; 2];

const EMPTY: u64 = u64::MAX;
const PAGE_ENTRIES: usize = 64;
const WHAT: &str = "the index of a vocabulary or of a table for lookups";

#[inline]
fn integer(key: &[u8]) -> Option<u64> {
    key.try_into().ok().map(u64::from_be_bytes)
}

#[inline]
fn hash(key: &[u8]) -> KeyHash {
    integer(key).map_or_else(|| bytemuck::cast(xxh3_128(key)), hash_integer)
}

#[inline]
fn hash_integer(key: u64) -> KeyHash {
    [mix(key), 0]
}

fn filter_bit(hash: KeyHash) -> u8 {
    1 << (hash[0] % 8)
}

pub(crate) enum KeyIndex {
    /// For numbers that fit in 32 bits, as ids do, so that more of it stays in the processor's
    /// cache.
    Narrow(Dense<u32>),
    Wide(Dense<u64>),
    Hashed(Hashed),
}

/// The number of each key from `least` on, plus 1, or 0 if there is no such key.
pub(crate) struct Dense<T> {
    least: u64,
    numbers: Vec<T>,
    _memory: Reservation,
}

pub(crate) struct Hashed {
    slots: Vec<IndexEntry>,
    /// A byte for each slot, in which each key of `slots` sets a bit. The search for a key that is
    /// not there is the longest, and this spares most of those.
    filter: Vec<u8>,
    /// The first hash of each page on disk.
    pages: Vec<(KeyHash, RecordAddress)>,
    log: RecordLog,
    _memory: Reservation,
}

impl KeyIndex {
    /// `entries` has `count` rows of a binary key and a UInt64. `repeated` words the error for a
    /// key that comes twice.
    pub fn build(
        entries: &Relation,
        count: usize,
        repeated: impl Fn(BinaryArray) -> Error,
        budget: &MemoryBudget,
        driver: &Driver,
    ) -> Result<Self> {
        let context = &driver.context;
        let could_fit = count <= budget.left() / size_of::<u32>();
        if could_fit && let Some((keys, greatest)) = integer_range(entries, context)? {
            // No larger than the hash table would be.
            let most_bytes = (32 * count).min(budget.left()) as u64;
            let fits = |width: usize| keys.end() - keys.start() < most_bytes / width as u64;
            if greatest < u32::MAX.into() && fits(size_of::<u32>()) {
                return Dense::build(entries, keys, &repeated, budget, context).map(Self::Narrow);
            } else if fits(size_of::<u64>()) {
                return Dense::build(entries, keys, &repeated, budget, context).map(Self::Wide);
            }
        }
        Hashed::build(entries, count, &repeated, budget, driver).map(Self::Hashed)
    }

    /// The number of each of `values`, or `otherwise` for one that is not here, or null.
    pub fn ids(&self, key_type: KeyType, values: &dyn Array, otherwise: i64) -> Result<Vec<i64>> {
        if let Self::Narrow(dense) = self
            && let Some(keys) = key_type.as_numbers(values)?
        {
            return Ok(dense.ids(&keys, otherwise));
        }
        let mut ids = vec![otherwise; values.len()];
        self.find(key_type, values, |row, id| ids[row] = id as i64)?;
        Ok(ids)
    }

    /// Gives `found` each row of `values` that is here, with its number, in no fixed order.
    pub fn find(
        &self,
        key_type: KeyType,
        values: &dyn Array,
        found: impl FnMut(usize, u64),
    ) -> Result<()> {
        let keys = match (key_type.as_numbers(values)?, self) {
            (Some(keys), _) => keys,
            (None, Self::Hashed(hashed)) => {
                let keys = key_type.encode(values)?;
                return hashed.find(keys.len(), keys.nulls(), |row| hash(keys.value(row)), found);
            }
            (None, _) => key_type.encode(values)?.iter().map(|key| integer(key?)).collect(),
        };
        match self {
            Self::Narrow(dense) => dense.find(&keys, found),
            Self::Wide(dense) => dense.find(&keys, found),
            Self::Hashed(hashed) => {
                hashed.find(keys.len(), keys.nulls(), |row| hash_integer(keys.value(row)), found)?
            }
        }
        Ok(())
    }
}

impl<T: Copy + Default + Into<u64> + TryFrom<u64>> Dense<T> {
    fn build(
        entries: &Relation,
        keys: RangeInclusive<u64>,
        repeated: &dyn Fn(BinaryArray) -> Error,
        budget: &MemoryBudget,
        context: &TaskContext,
    ) -> Result<Self> {
        let (least, len) = (*keys.start(), (keys.end() - keys.start()) as usize + 1);
        let _memory = context.pool.reserve(Kind::Query, budget.take(len * size_of::<T>()), WHAT)?;
        let mut numbers = vec![T::default(); len];
        entries.read_all(context, |batch| {
            add_each(&batch, repeated, &mut |key, number| {
                let slot = &mut numbers[(integer(key).unwrap_or(least) - least) as usize];
                let own = T::try_from(number.wrapping_add(1)).unwrap_or_default();
                Ok(std::mem::replace(slot, own).into() == 0)
            })
        })?;
        Ok(Self { least, numbers, _memory })
    }

    fn find(&self, keys: &UInt64Array, mut found: impl FnMut(usize, u64)) {
        let (least, numbers) = (self.least, &self.numbers[..]);
        let find = |(row, key): (usize, u64)| {
            let number =
                usize::try_from(key.wrapping_sub(least)).ok().and_then(|at| numbers.get(at));
            if let Some(number) = number.and_then(|&number| number.into().checked_sub(1)) {
                found(row, number);
            }
        };
        match keys.nulls() {
            None => keys.values().iter().copied().enumerate().for_each(find),
            Some(nulls) => nulls.valid_indices().map(|row| (row, keys.value(row))).for_each(find),
        }
    }
}

impl Dense<u32> {
    /// No branch depends on a key, so that the cache misses of many overlap.
    fn ids(&self, keys: &UInt64Array, otherwise: i64) -> Vec<i64> {
        let (least, numbers, last) = (self.least, &self.numbers[..], self.numbers.len() as u64 - 1);
        let id = |key: &u64| {
            let place = key.wrapping_sub(least);
            let number = i64::from(numbers[place.min(last) as usize]);
            select_unpredictable((place <= last) & (number > 0), number - 1, otherwise)
        };
        let mut ids = Vec::from_iter(keys.values().iter().map(id));
        if let Some(nulls) = keys.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| ids[row] = otherwise);
        }
        ids
    }
}

/// The range of the keys, and the greatest number, if there are keys and all are integers.
fn integer_range(
    entries: &Relation,
    context: &TaskContext,
) -> Result<Option<(RangeInclusive<u64>, u64)>> {
    let (mut range, mut number) = (Some((u64::MAX, 0)), 0);
    entries.read_all(context, |batch| {
        range = range.and_then(|range| {
            batch.column(0).as_binary::<i32>().iter().try_fold(range, |(least, greatest), key| {
                integer(key?).map(|key| (key.min(least), key.max(greatest)))
            })
        });
        let numbers = batch.column(1).as_primitive::<UInt64Type>().values();
        number = numbers.iter().copied().fold(number, u64::max);
        Ok(())
    })?;
    let range = range.map(|(least, greatest)| least..=greatest);
    Ok(range.filter(|range| !range.is_empty()).map(|range| (range, number)))
}

/// Gives `add` each key and its number. It tells whether the key is new.
fn add_each(
    batch: &RecordBatch,
    repeated: &dyn Fn(BinaryArray) -> Error,
    add: &mut dyn FnMut(&[u8], u64) -> Result<bool>,
) -> Result<()> {
    let (keys, numbers) =
        (batch.column(0).as_binary::<i32>(), batch.column(1).as_primitive::<UInt64Type>());
    for (row, &number) in numbers.values().iter().enumerate() {
        if !add(keys.value(row), number)? {
            return Err(repeated(keys.slice(row, 1)));
        }
    }
    Ok(())
}

impl Hashed {
    fn build(
        entries: &Relation,
        count: usize,
        repeated: &dyn Fn(BinaryArray) -> Error,
        budget: &MemoryBudget,
        driver: &Driver,
    ) -> Result<Self> {
        let context = &driver.context;
        // Two slots in three are used.
        const SLOT_BYTES: usize = size_of::<IndexEntry>() + 1;
        let slots = budget.take((count * 3 / 2 + 2) * SLOT_BYTES) / SLOT_BYTES;
        let resident = (slots.saturating_sub(1) * 2 / 3).min(count);
        let pages = (count - resident).div_ceil(PAGE_ENTRIES);
        let bytes = slots * SLOT_BYTES + pages * size_of::<(KeyHash, RecordAddress)>();
        let mut index = Self {
            _memory: context.pool.reserve(Kind::Query, bytes, WHAT)?,
            slots: vec![[0, 0, EMPTY]; slots.max(1)],
            filter: vec![0; slots.max(1)],
            pages: Vec::with_capacity(pages),
            log: RecordLog::new(&context.pool),
        };
        let each = |batch: RecordBatch, add: &mut dyn FnMut(IndexEntry) -> Result<bool>| {
            add_each(&batch, repeated, &mut |key, number| {
                let [high, low] = hash(key);
                add([high, low, number])
            })
        };
        entries.clone().limit(0, Some(resident as u64)).read_all(context, |batch| {
            each(batch, &mut |entry| {
                let hash = [entry[0], entry[1]];
                let (home, slot) = (index.home(hash), index.slot(hash));
                index.filter[home] |= filter_bit(hash);
                Ok(std::mem::replace(&mut index.slots[slot], entry)[2] == EMPTY)
            })
        })?;
        if resident == count {
            return Ok(index);
        }

        let fields = vec![(DataType::UInt64, SortOptions::default()); 2];
        let rest = entries.clone().limit(resident as u64, None);
        let (mut page, mut last) = (Vec::with_capacity(PAGE_ENTRIES), None);
        rest.sorted_by(fields, KeyHashes, None, driver)?.read_all(context, |batch| {
            each(batch, &mut |entry| {
                let hash = [entry[0], entry[1]];
                if page.len() == PAGE_ENTRIES {
                    index.write_page(&mut page)?;
                }
                page.push(entry);
                Ok(last.replace(hash) != Some(hash) && index.slots[index.slot(hash)][2] == EMPTY)
            })
        })?;
        index.write_page(&mut page)?;
        index.log.close(None)?;
        Ok(index)
    }

    fn write_page(&mut self, page: &mut Vec<IndexEntry>) -> Result<()> {
        if let Some(&[high, low, _]) = page.first() {
            self.pages.push(([high, low], self.log.push(bytemuck::cast_slice(page), None)?));
        }
        page.clear();
        Ok(())
    }

    #[inline]
    fn home(&self, hash: KeyHash) -> usize {
        ((u128::from(hash[0]) * self.slots.len() as u128) >> 64) as usize
    }

    /// The slot that holds `hash`, or the empty one where it would go.
    #[inline]
    fn slot(&self, hash: KeyHash) -> usize {
        let mut slot = self.home(hash);
        let is_another = |[high, low, number]: IndexEntry| number != EMPTY && [high, low] != hash;
        while is_another(self.slots[slot]) {
            slot = if slot + 1 == self.slots.len() { 0 } else { slot + 1 };
        }
        slot
    }

    fn find(
        &self,
        len: usize,
        nulls: Option<&NullBuffer>,
        hash: impl Fn(usize) -> KeyHash,
        mut found: impl FnMut(usize, u64),
    ) -> Result<()> {
        const TILE_KEYS: usize = 64;
        let (mut elsewhere, mut tile) = (Vec::new(), [([0; 2], 0); TILE_KEYS]);
        for start in (0..len).step_by(TILE_KEYS) {
            let rows = start..len.min(start + TILE_KEYS);
            // Each step is a loop of its own, so that the cache misses of a large table overlap.
            let mut count = 0;
            for row in rows.filter(|&row| nulls.is_none_or(|nulls| nulls.is_valid(row))) {
                tile[count] = (hash(row), row);
                prefetch_item(&self.filter[self.home(tile[count].0)]);
                count += 1;
            }
            for place in 0..std::mem::take(&mut count) {
                let (hash, row) = tile[place];
                let may_be_here = self.filter[self.home(hash)] & filter_bit(hash) != 0;
                if !self.pages.is_empty() && !may_be_here {
                    elsewhere.push((hash, row));
                }
                tile[count] = (hash, row);
                count += usize::from(may_be_here);
            }
            for &(hash, _) in &tile[..count] {
                prefetch(bytemuck::bytes_of(&self.slots[self.home(hash)]));
            }
            for &(hash, row) in &tile[..count] {
                match self.slots[self.slot(hash)][2] {
                    EMPTY if self.pages.is_empty() => {}
                    EMPTY => elsewhere.push((hash, row)),
                    number => found(row, number),
                }
            }
        }
        // In order, so that keys on one page share its read.
        elsewhere.sort_unstable();
        let (mut buffer, mut in_buffer) = ([[0; 3]; PAGE_ENTRIES], None);
        for (hash, row) in elsewhere {
            let after = self.pages.partition_point(|(first, _)| *first <= hash);
            let Some(&(_, address)) = self.pages[..after].last() else { continue };
            let page: &mut [IndexEntry] = &mut buffer[..address.bytes() / size_of::<IndexEntry>()];
            if in_buffer.replace(address) != Some(address) {
                self.log.read(address, bytemuck::cast_slice_mut(page))?;
            }
            if let Ok(at) = page.binary_search_by_key(&hash, |entry| [entry[0], entry[1]]) {
                found(row, page[at][2]);
            }
        }
        Ok(())
    }
}

#[derive(Deserialize, Serialize)]
struct KeyHashes;

#[typetag::serde]
impl KeySource for KeyHashes {
    fn keys(&self, batch: &RecordBatch, _: u64) -> Result<Vec<ArrayRef>> {
        let hashes: Vec<_> =
            batch.column(0).as_binary::<i32>().iter().flatten().map(hash).collect();
        let half =
            |half: usize| UInt64Array::from_iter_values(hashes.iter().map(|hash| hash[half]));
        Ok(vec![Arc::new(half(0)), Arc::new(half(1))])
    }
}
