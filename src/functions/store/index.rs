//! From keys to numbers. The first keys go in a hash table, as many as there is room for. The rest
//! go to disk in order of their hash, where finding one costs one small read.
//!
//! Integers that lie close together need no hash: they index a plain array.
//!
//! Otherwise a key is known by 128 bits: itself if it has eight bytes, and else its XXH3.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, UInt64Type};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::MemoryBudget;
use super::record_log::{RecordAddress, RecordLog};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::query::{KeySource, Relation};
use crate::random::mix;
use crate::rows::prefetch;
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
    match integer(key) {
        Some(bits) => [mix(bits), 0],
        None => bytemuck::cast(xxh3_128(key)),
    }
}

pub(crate) enum KeyIndex {
    /// The number of each key from `least` on.
    Dense {
        least: u64,
        numbers: Vec<u64>,
        _memory: Reservation,
    },
    Hashed(Hashed),
}

pub(crate) struct Hashed {
    slots: Vec<IndexEntry>,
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
        // No larger than the hash table would be.
        let most_keys = (4 * count).min(budget.left() / size_of::<u64>());
        let range = if count <= most_keys { integer_range(entries, context)? } else { None };
        let Some((least, greatest)) =
            range.filter(|(least, greatest)| greatest - least < most_keys as u64)
        else {
            return Hashed::build(entries, count, &repeated, budget, driver).map(Self::Hashed);
        };
        let len = (greatest - least) as usize + 1;
        let _memory =
            context.pool.reserve(Kind::Query, budget.take(len * size_of::<u64>()), WHAT)?;
        let mut numbers = vec![EMPTY; len];
        entries.read_all(context, |batch| {
            add_each(&batch, &repeated, &mut |key, number| {
                let at = integer(key).unwrap_or(least) - least;
                Ok(std::mem::replace(&mut numbers[at as usize], number) == EMPTY)
            })
        })?;
        Ok(Self::Dense { least, numbers, _memory })
    }

    /// Gives `found` each row of `keys` whose key is here, with its number, in no fixed order.
    pub fn find(&self, keys: &BinaryArray, mut found: impl FnMut(usize, u64)) -> Result<()> {
        let (least, numbers) = match self {
            Self::Dense { least, numbers, .. } => (*least, numbers),
            Self::Hashed(hashed) => return hashed.find(keys, found),
        };
        for (row, key) in keys.iter().enumerate() {
            let number = key
                .and_then(integer)
                .and_then(|key| numbers.get(usize::try_from(key.wrapping_sub(least)).ok()?));
            if let Some(&number) = number.filter(|&&number| number != EMPTY) {
                found(row, number);
            }
        }
        Ok(())
    }
}

/// The least key and the greatest, if there are keys and all are integers.
fn integer_range(entries: &Relation, context: &TaskContext) -> Result<Option<(u64, u64)>> {
    let mut range = Some((u64::MAX, 0));
    entries.read_all(context, |batch| {
        range = range.and_then(|range| {
            batch.column(0).as_binary::<i32>().iter().try_fold(range, |(least, greatest), key| {
                integer(key?).map(|key| (key.min(least), key.max(greatest)))
            })
        });
        Ok(())
    })?;
    Ok(range.filter(|(least, greatest)| least <= greatest))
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
        let slots =
            budget.take((count * 3 / 2 + 2) * size_of::<IndexEntry>()) / size_of::<IndexEntry>();
        let resident = (slots.saturating_sub(1) * 2 / 3).min(count);
        let pages = (count - resident).div_ceil(PAGE_ENTRIES);
        let bytes = slots * size_of::<IndexEntry>() + pages * size_of::<(KeyHash, RecordAddress)>();
        let mut index = Self {
            _memory: context.pool.reserve(Kind::Query, bytes, WHAT)?,
            slots: vec![[0, 0, EMPTY]; slots.max(1)],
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
                let slot = index.slot([entry[0], entry[1]]);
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
        while self.slots[slot][2] != EMPTY && self.slots[slot][..2] != hash {
            slot = if slot + 1 == self.slots.len() { 0 } else { slot + 1 };
        }
        slot
    }

    fn find(&self, keys: &BinaryArray, mut found: impl FnMut(usize, u64)) -> Result<()> {
        const TILE_KEYS: usize = 32;
        let (mut elsewhere, mut tile) = (Vec::new(), [[0; 2]; TILE_KEYS]);
        for start in (0..keys.len()).step_by(TILE_KEYS) {
            let rows = start..keys.len().min(start + TILE_KEYS);
            // So that the cache misses of a large table overlap.
            for (row, own) in rows.clone().zip(&mut tile) {
                *own = hash(keys.value(row));
                prefetch(bytemuck::bytes_of(&self.slots[self.home(*own)]));
            }
            for (row, hash) in rows.zip(tile).filter(|&(row, _)| keys.is_valid(row)) {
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
