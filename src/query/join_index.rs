//! Finds the rows of one side of a join by their key.

use std::hint::select_unpredictable;

use arrow::array::Array;
use arrow::buffer::NullBuffer;

use super::hash::Keys;
use crate::error::Result;
use crate::memory::Reservation;

pub(super) const NONE: u32 = u32::MAX;
const WHAT: &str = "the table of a join";

/// A row of the probe side, and the first row of the table that may match it.
pub(super) type Candidate = (u32, u32);

/// Rows in chains, each in the order of its rows.
pub(super) struct JoinIndex {
    /// The first row of each chain, and for each row the next in its chain.
    heads: Vec<u32>,
    next: Vec<u32>,
    chains: Chains,
    /// No two rows that can match have one hash or, without hashes, one key.
    pub is_unique: bool,
}

enum Chains {
    /// One for each slot. `filter` has eight bits for each, of which each row sets one: it tells most
    /// keys that are not here.
    ByHash { hashes: Vec<u64>, filter: Vec<u8> },
    /// One for each key, in rising order.
    ByRank(Bitmap),
}

/// A set of whole numbers that lie close together, as ids do. It is far smaller than a hash table,
/// and numbers that come in order read it in order.
struct Bitmap {
    least: i64,
    /// A bit for each of 32 numbers, and how many bits are set before them. The last has none.
    words: Vec<(u32, u32)>,
}

impl Bitmap {
    /// How many words `numbers` need, unless they are too far apart.
    fn span(numbers: impl Iterator<Item = i64> + Clone, count: usize) -> Option<(i64, usize)> {
        let (least, greatest) = (numbers.clone().min()?, numbers.max()?);
        let (span, most) = (greatest.abs_diff(least), (128 * count).clamp(1 << 18, 1 << 24));
        (span < most as u64).then_some((least, span as usize / 32 + 2))
    }

    fn new(numbers: impl Iterator<Item = i64>, (least, words): (i64, usize)) -> Self {
        let mut set = Self { least, words: vec![(0, 0); words] };
        for number in numbers {
            let (word, bit) = set.place(number);
            set.words[word].0 |= bit;
        }
        set.words.iter_mut().fold(0, |count, (bits, before)| {
            *before = count;
            count + bits.count_ones()
        });
        set
    }

    fn len(&self) -> usize {
        self.words.last().map_or(0, |last| last.1 as usize)
    }

    #[inline(always)]
    fn place(&self, number: i64) -> (usize, u32) {
        let offset = number.wrapping_sub(self.least) as u64;
        ((offset / 32).min(self.words.len() as u64 - 1) as usize, 1 << (offset % 32))
    }

    #[inline(always)]
    fn has(&self, number: i64) -> bool {
        let (word, bit) = self.place(number);
        self.words[word].0 & bit != 0
    }

    /// How many lesser numbers it has.
    #[inline(always)]
    fn rank(&self, number: i64) -> usize {
        let (word, bit) = self.place(number);
        let (bits, before) = self.words[word];
        (before + (bits & (bit - 1)).count_ones()) as usize
    }
}

impl JoinIndex {
    /// Leaves out the rows that are not `usable`.
    pub fn by_hash(
        keys: &Keys,
        count: usize,
        usable: Option<&NullBuffer>,
        memory: &mut Reservation,
    ) -> Result<Self> {
        let slots = (2 * count).next_power_of_two();
        memory.grow(slots * (size_of::<u32>() + 1), WHAT)?;
        let (mut heads, mut next) = (vec![NONE; slots], vec![NONE; count]);
        let (hashes, mut filter, mut is_unique) = (keys.hashes(count)?, vec![0; slots], true);
        // From the end, so that matches come in the order of their rows.
        for row in usable_rows(count, usable).rev() {
            let (hash, slot) = (hashes[row], hashes[row] as usize & (slots - 1));
            if is_unique && filter[slot] & filter_bit(hash) != 0 {
                is_unique = chain(&next, heads[slot]).all(|other| hashes[other as usize] != hash);
            }
            filter[slot] |= filter_bit(hash);
            next[row] = std::mem::replace(&mut heads[slot], row as u32);
        }
        Ok(Self { heads, next, chains: Chains::ByHash { hashes, filter }, is_unique })
    }

    /// As [`Self::by_hash`], if the keys are one column of close numbers and no null is `usable`.
    pub fn by_rank(
        keys: &Keys,
        usable: Option<&NullBuffer>,
        memory: &mut Reservation,
    ) -> Result<Option<Self>> {
        let numbers = keys.numbers().filter(|_| usable.is_some() || keys.0[0].null_count() == 0);
        let Some(numbers) = numbers else { return Ok(None) };
        let rows = usable_rows(numbers.len(), usable);
        let own = rows.clone().map(|row| numbers[row]);
        let Some(span) = Bitmap::span(own.clone(), numbers.len()) else { return Ok(None) };
        memory.grow(span.1 * size_of::<(u32, u32)>() + numbers.len() * size_of::<u32>(), WHAT)?;
        let set = Bitmap::new(own, span);
        let (mut heads, mut next) = (vec![NONE; set.len()], vec![NONE; numbers.len()]);
        for row in rows.clone().rev() {
            next[row] = std::mem::replace(&mut heads[set.rank(numbers[row])], row as u32);
        }
        let is_unique = heads.len() == rows.count();
        Ok(Some(Self { heads, next, chains: Chains::ByRank(set), is_unique }))
    }

    /// That of each row, if it goes by them. If not, a chain has only rows with one key.
    pub fn hashes(&self) -> Option<&[u64]> {
        if let Chains::ByHash { hashes, .. } = &self.chains { Some(hashes) } else { None }
    }

    pub fn is_empty(&self) -> bool {
        self.heads.iter().all(|&head| head == NONE)
    }

    pub fn has_chain_over(&self, rows: usize) -> bool {
        self.heads.iter().any(|&head| self.rows_from(head).nth(rows).is_some())
    }

    /// `row`, and those after it in its chain.
    pub fn rows_from(&self, row: u32) -> impl Iterator<Item = u32> {
        chain(&self.next, row)
    }

    /// In the order of the rows of `keys`. If the index has hashes, `hashes` are those of `keys`.
    ///
    /// No branch depends on what is read, so that the cache misses overlap, and a key that is not
    /// here costs no misprediction.
    pub fn candidates(&self, keys: &Keys, hashes: &[u64]) -> Vec<Candidate> {
        match &self.chains {
            Chains::ByHash { hashes: own, filter } => self.by_their_hashes(own, filter, hashes),
            Chains::ByRank(set) => {
                let numbers = keys.numbers().unwrap_or_default();
                let mut found = rows_where(numbers.iter().map(|&number| set.has(number)));
                if let Some(nulls) = keys.0[0].nulls() {
                    found.retain(|&(row, _)| nulls.is_valid(row as usize));
                }
                for (row, first) in &mut found {
                    *first = self.heads[set.rank(numbers[*row as usize])];
                }
                found
            }
        }
    }

    /// All go down their chains in step.
    fn by_their_hashes(&self, own: &[u64], filter: &[u8], hashes: &[u64]) -> Vec<Candidate> {
        let slot = |hash: u64| hash as usize & (self.heads.len() - 1);
        let mut found = rows_where(hashes.iter().map(|&it| filter[slot(it)] & filter_bit(it) != 0));
        let heads = found.iter().map(|&(row, _)| self.heads[slot(hashes[row as usize])]);
        let (mut open, mut count) = (Vec::from_iter((0u32..).zip(heads)), found.len());
        while count > 0 {
            for at in 0..std::mem::take(&mut count) {
                let (place, other) = open[at];
                let (row, first) = &mut found[place as usize];
                let is_same = own[other as usize] == hashes[*row as usize];
                *first = select_unpredictable(is_same, other, NONE);
                let next = self.next[other as usize];
                open[count] = (place, next);
                count += usize::from(!is_same & (next != NONE));
            }
        }
        found.retain(|&(_, first)| first != NONE);
        found
    }
}

pub(super) fn usable_rows(
    count: usize,
    usable: Option<&NullBuffer>,
) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..count).filter(move |&row| usable.is_none_or(|it| it.is_valid(row)))
}

#[inline(always)]
fn rows_where(holds: impl ExactSizeIterator<Item = bool>) -> Vec<Candidate> {
    let (mut rows, mut count) = (vec![(0, NONE); holds.len()], 0);
    for (row, holds) in holds.enumerate() {
        rows[count].0 = row as u32;
        count += usize::from(holds);
    }
    rows.truncate(count);
    rows
}

fn filter_bit(hash: u64) -> u8 {
    1 << (hash >> 61)
}

fn chain(next: &[u32], head: u32) -> impl Iterator<Item = u32> {
    let row = |row: u32| Some(row).filter(|&row| row != NONE);
    std::iter::successors(row(head), move |&last| row(next[last as usize]))
}
