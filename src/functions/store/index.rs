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
use xxhash_rust::xxh3::xxh3_128;

use super::{Place, Room, Tape};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::query::Relation;
use crate::random::mix;
use crate::rows::prefetch;
use crate::work::Work;

/// The hash, and the number.
type Entry = [u64; 3];
type Hash = [u64; 2];

const EMPTY: u64 = u64::MAX;
const PAGE_ENTRIES: usize = 64;
const WHAT: &str = "the index of a vocabulary or of a table for lookups";

#[inline]
fn integer(key: &[u8]) -> Option<u64> {
    key.try_into().ok().map(u64::from_be_bytes)
}

#[inline]
fn hash(key: &[u8]) -> Hash {
    match integer(key) {
        Some(bits) => [mix(bits), 0],
        None => bytemuck::cast(xxh3_128(key)),
    }
}

pub(crate) enum Index {
    /// The number of each key from `least` on.
    Dense {
        least: u64,
        numbers: Vec<u64>,
        _memory: Reservation,
    },
    Hashed(Hashed),
}

pub(crate) struct Hashed {
    slots: Vec<Entry>,
    /// The first hash of each page on disk.
    pages: Vec<(Hash, Place)>,
    tape: Tape,
    _memory: Reservation,
}

impl Index {
    /// `entries` has `count` rows of a binary key and a UInt64. `repeated` words the error for a
    /// key that comes twice.
    pub fn build(
        entries: &Relation,
        count: usize,
        repeated: impl Fn(BinaryArray) -> Error,
        room: &Room,
        work: &Work,
    ) -> Result<Self> {
        // No larger than the hash table would be.
        let most_keys = (4 * count).min(room.left() / size_of::<u64>());
        let range = if count <= most_keys { integer_range(entries, work)? } else { None };
        let Some((least, greatest)) =
            range.filter(|(least, greatest)| greatest - least < most_keys as u64)
        else {
            return Hashed::build(entries, count, &repeated, room, work).map(Self::Hashed);
        };
        let len = (greatest - least) as usize + 1;
        let _memory = work.pool.reserve(Kind::Query, room.take(len * size_of::<u64>()), WHAT)?;
        let mut numbers = vec![EMPTY; len];
        entries.run_all(work, &mut |batch| {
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
fn integer_range(entries: &Relation, work: &Work) -> Result<Option<(u64, u64)>> {
    let mut range = Some((u64::MAX, 0));
    entries.run_all(work, &mut |batch| {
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
        room: &Room,
        work: &Work,
    ) -> Result<Self> {
        // Two slots in three are used.
        let slots = room.take((count * 3 / 2 + 2) * size_of::<Entry>()) / size_of::<Entry>();
        let resident = (slots.saturating_sub(1) * 2 / 3).min(count);
        let pages = (count - resident).div_ceil(PAGE_ENTRIES);
        let bytes = slots * size_of::<Entry>() + pages * size_of::<(Hash, Place)>();
        let mut index = Self {
            _memory: work.pool.reserve(Kind::Query, bytes, WHAT)?,
            slots: vec![[0, 0, EMPTY]; slots.max(1)],
            pages: Vec::with_capacity(pages),
            tape: Tape::new(work),
        };
        let each = |batch: RecordBatch, add: &mut dyn FnMut(Entry) -> Result<bool>| {
            add_each(&batch, repeated, &mut |key, number| {
                let [high, low] = hash(key);
                add([high, low, number])
            })
        };
        entries.clone().limit(0, Some(resident as u64)).run_all(work, &mut |batch| {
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
        rest.sorted_by(fields, hash_columns, None, work)?.run_all(work, &mut |batch| {
            each(batch, &mut |entry| {
                let hash = [entry[0], entry[1]];
                if page.len() == PAGE_ENTRIES {
                    index.write_page(&mut page, work)?;
                }
                page.push(entry);
                Ok(last.replace(hash) != Some(hash) && index.slots[index.slot(hash)][2] == EMPTY)
            })
        })?;
        index.write_page(&mut page, work)?;
        index.tape.close(None, work)?;
        Ok(index)
    }

    fn write_page(&mut self, page: &mut Vec<Entry>, work: &Work) -> Result<()> {
        if let Some(&[high, low, _]) = page.first() {
            self.pages.push(([high, low], self.tape.push(bytemuck::cast_slice(page), None, work)?));
        }
        page.clear();
        Ok(())
    }

    #[inline]
    fn home(&self, hash: Hash) -> usize {
        ((u128::from(hash[0]) * self.slots.len() as u128) >> 64) as usize
    }

    /// The slot that holds `hash`, or the empty one where it would go.
    #[inline]
    fn slot(&self, hash: Hash) -> usize {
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
            let Some(&(_, place)) = self.pages[..after].last() else { continue };
            let page: &mut [Entry] = &mut buffer[..place.bytes() / size_of::<Entry>()];
            if in_buffer.replace(place) != Some(place) {
                self.tape.read(place, bytemuck::cast_slice_mut(page))?;
            }
            if let Ok(at) = page.binary_search_by_key(&hash, |entry| [entry[0], entry[1]]) {
                found(row, page[at][2]);
            }
        }
        Ok(())
    }
}

fn hash_columns(batch: &RecordBatch, _: u64) -> Result<Vec<ArrayRef>> {
    let hashes: Vec<_> = batch.column(0).as_binary::<i32>().iter().flatten().map(hash).collect();
    let half = |half: usize| UInt64Array::from_iter_values(hashes.iter().map(|hash| hash[half]));
    Ok(vec![Arc::new(half(0)), Arc::new(half(1))])
}
