//! The ids of the words that one thread has tokenized.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::memory::{Buffer, Kind, MIB, Reservation};
use crate::random::GOLDEN;
use crate::rows::prefetch_item;
use crate::task::Threads;

/// A longer word is unlikely to come again.
const MAX_WORD_BYTES: usize = 256;

pub(super) struct WordCache {
    /// [`ShortWords`], which are looked at first. They are read at random, so huge pages help.
    short: Buffer,
    pieces: PieceCache,
    _memory: Reservation,
}

/// The latest two with one hash, in one line of the processor's cache.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct ShortWords([ShortWord; 2]);

/// A word of up to 15 bytes and 3 ids.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct ShortWord {
    /// From [`short_key`], or 0.
    key: u128,
    ids: [u32; 3],
    count: u32,
}

/// The key of every longer word, which no slot has.
const LONG: u128 = u128::MAX;

/// The bytes of a word, below its length plus 1.
#[inline(always)]
fn short_key(text: &[u8], start: usize, len: usize) -> u128 {
    if len >= size_of::<u128>() {
        return LONG;
    }
    let bytes = text[start..].first_chunk().copied().unwrap_or_else(|| {
        let mut bytes = [0; size_of::<u128>()];
        bytes[..len].copy_from_slice(&text[start..][..len]);
        bytes
    });
    u128::from_le_bytes(bytes) & ((1 << (8 * len)) - 1) | (len as u128 + 1) << 120
}

impl WordCache {
    /// `None` if there is no room, which only costs time.
    pub fn new(threads: &Threads, most_bytes: usize) -> Option<Self> {
        let share = threads.pool.budget().pool_bytes / 12 / threads.affordable();
        let bytes = share.min(24 * MIB).min(most_bytes).max(4096);
        let (half, what) = (bytes / 2, "a tokenizer's known words");
        let _memory = threads.pool.reserve(Kind::Query, half, what).ok()?;
        let whole_slots = half - half % size_of::<ShortWords>();
        let mut short = Buffer::new(&threads.pool, Kind::Query, whole_slots, what).ok()?;
        short.fill(0);
        Some(Self { short, pieces: PieceCache::new(half), _memory })
    }

    /// Appends the ids of each of `words`. `encode` appends those of one that is not known.
    pub fn append_words(
        &mut self,
        text: &str,
        mut words: impl Iterator<Item = Range<usize>>,
        ids: &mut Vec<i64>,
        mut encode: impl FnMut(&str, &mut PieceCache, &mut Vec<i64>) -> Result<()>,
    ) -> Result<()> {
        /// So many slots are asked for before any is read.
        const TILE_WORDS: usize = 32;
        let short = bytemuck::cast_slice_mut::<u8, ShortWords>(&mut self.short);
        let mut tile = [(0, 0, LONG, 0); TILE_WORDS];
        loop {
            let mut count = 0;
            while count < TILE_WORDS
                && let Some(Range { start, end }) = words.next()
            {
                let key = short_key(text.as_bytes(), start, end - start);
                let slot = slot_of(key, short.len());
                prefetch_item(&short[slot]);
                tile[count] = (start, end, key, slot);
                count += 1;
            }
            for &(start, end, key, slot) in &tile[..count] {
                let (ShortWords(pair), before) = (&mut short[slot], ids.len());
                let known = &pair[usize::from(pair[1].key == key)];
                if known.key == key {
                    // All three, since a copy of a fixed length needs no branch.
                    ids.extend_from_slice(&known.ids.map(i64::from));
                    ids.truncate(before + known.count as usize);
                    continue;
                }
                encode(&text[start..end], &mut self.pieces, ids)?;
                let own = &ids[before..];
                if key != LONG && own.len() <= known.ids.len() {
                    let ids = std::array::from_fn(|at| own.get(at).map_or(0, |&id| id as u32));
                    *pair = [ShortWord { key, ids, count: own.len() as u32 }, pair[0]];
                }
            }
            if count < TILE_WORDS {
                return Ok(());
            }
        }
    }
}

#[inline(always)]
fn slot_of(key: u128, slots: usize) -> usize {
    let product = u128::from(key as u64 ^ GOLDEN) * u128::from((key >> 64) as u64 ^ !GOLDEN);
    let hash = (product as u64 ^ (product >> 64) as u64).wrapping_mul(GOLDEN);
    ((u128::from(hash) * slots as u128) >> 64) as usize
}

/// Words of any length, and pieces of words. It starts afresh when it is full.
pub(super) struct PieceCache {
    /// Open addressing: where a record starts, or 0.
    slots: Vec<u32>,
    /// Each is a word's length in bytes, its number of ids, its bytes, and its ids.
    records: Vec<u32>,
}

impl PieceCache {
    fn new(bytes: usize) -> Self {
        // A record is at least three numbers, so a third of the slots stay empty.
        let slots = bytes / size_of::<u32>() / 3;
        let mut records = Vec::with_capacity(2 * slots);
        records.push(0);
        Self { slots: vec![0; slots], records }
    }

    /// Appends the ids of `word`, from `encode` unless they are known.
    #[inline]
    pub fn append(
        &mut self,
        word: &[u8],
        ids: &mut Vec<i64>,
        encode: impl FnOnce() -> Result<Vec<u32>>,
    ) -> Result<()> {
        let padded = word.len().div_ceil(size_of::<u32>());
        let mut slot = ((u128::from(xxh3_64(word)) * self.slots.len() as u128) >> 64) as usize;
        while self.slots[slot] != 0 {
            let (head, rest) = self.records[self.slots[slot] as usize..].split_at(2);
            if head[0] as usize == word.len() && bytemuck::cast_slice(rest).starts_with(word) {
                ids.extend(rest[padded..][..head[1] as usize].iter().copied().map(i64::from));
                return Ok(());
            }
            slot = if slot + 1 == self.slots.len() { 0 } else { slot + 1 };
        }
        let encoded = encode()?;
        ids.extend(encoded.iter().copied().map(i64::from));
        if (1..=MAX_WORD_BYTES).contains(&word.len()) {
            self.remember(slot, word, &encoded);
        }
        Ok(())
    }

    fn remember(&mut self, slot: usize, word: &[u8], ids: &[u32]) {
        let start = self.records.len();
        let word_end = start + 2 + word.len().div_ceil(size_of::<u32>());
        if word_end + ids.len() > 2 * self.slots.len() {
            self.slots.fill(0);
            return self.records.truncate(1);
        }
        self.slots[slot] = start as u32;
        self.records.extend([word.len() as u32, ids.len() as u32]);
        self.records.resize(word_end, 0);
        bytemuck::cast_slice_mut(&mut self.records[start + 2..])[..word.len()]
            .copy_from_slice(word);
        self.records.extend_from_slice(ids);
    }
}
