//! `median` and `percentile_cont` over frames.
//!
//! The values of a stretch of rows are ranked once. A frame is then a set of ranks, in which the
//! nth is found in logarithmic time. A long frame in a stored partition takes the whole partition
//! as its stretch, ranked by sorting on disk, so it needs little more than a bit for each row.

use std::ops::Range;
use std::rc::Rc;

use super::evaluator::{Evaluator, FramedRow, Sorted, inputs};
use super::pages::RowPages;
use super::ranks::{NO_RANK, Paged, RANKING_BYTES, Ranks};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::query::measure::Measure;
use crate::query::order::ordinals;
use crate::query::quantile::Quantile;

const LEAST_STRETCH: usize = 2048;

struct Quantiles {
    quantile: Quantile,
    measure: Measure,
    pages: Rc<RowPages>,
    stretch: Option<RankedRows>,
    /// Of a whole stored partition, once they are needed.
    stored: Option<Ranks>,
}

struct RankedRows {
    rows: Range<usize>,
    is_stored: bool,
    ranks: Ranks,
    /// The ranks again, for the start of the frame.
    leaving: Paged<u64>,
    /// The values again, for the second of the two that a quantile lies between.
    higher: Paged<i128>,
    frame: Range<usize>,
    in_frame: RankSet,
    _memory: Reservation,
}

pub(super) fn evaluator(quantile: Quantile, measure: &Measure, sorted: &Sorted) -> Evaluator {
    let (measure, pages) = (measure.clone(), Rc::clone(&sorted.pages));
    let mut own = Quantiles { quantile, measure, pages, stretch: None, stored: None };
    Box::new(move |rows| {
        let results = rows.iter().map(|row| own.of(row)).collect::<Result<_>>()?;
        own.quantile.values(results)
    })
}

impl Quantiles {
    fn of(&mut self, FramedRow { frame, .. }: &FramedRow) -> Result<Option<i128>> {
        if frame.is_empty() {
            return Ok(None);
        }
        let long = self.pages.context.tuning.part_bytes / (2 * RANKING_BYTES);
        // The stored values of a short frame lie far apart.
        let serves = |it: &RankedRows| {
            it.rows.start <= frame.start
                && frame.end <= it.rows.end
                && (!it.is_stored || frame.len() > long / 2)
        };
        self.stretch.take_if(|stretch| !serves(stretch));
        let stretch = match &mut self.stretch {
            Some(stretch) => stretch,
            None => {
                let stretch =
                    self.stretch_for(frame, self.pages.is_stored() && frame.len() > long)?;
                self.stretch.insert(stretch)
            }
        };
        stretch.move_to(frame)?;
        let RankedRows { ranks, higher, in_frame, .. } = stretch;
        let (mut values, mut turn) = ([&mut ranks.values_by_rank, higher], 0);
        self.quantile.of(in_frame.len, |place| {
            turn += 1;
            values[turn - 1].get(in_frame.nth(place))
        })
    }

    fn stretch_for(&mut self, frame: &Range<usize>, is_stored: bool) -> Result<RankedRows> {
        let (pages, context) = (&self.pages, &self.pages.context);
        let end = frame.start + (2 * frame.len()).max(LEAST_STRETCH);
        let rows = if is_stored { 0..pages.rows() } else { frame.start..end.min(pages.rows()) };
        let each_value = |take: &mut dyn FnMut(Option<i128>) -> Result<()>| {
            pages.each(rows.clone(), |page| {
                let (arguments, counted) = inputs(&self.measure, &page)?;
                let counts = |row| counted.as_ref().is_none_or(|counted| counted.is_valid(row));
                let values = ordinals(&arguments[0])?;
                let mut values = values.values().iter().enumerate();
                values.try_for_each(|(row, &value)| take(counts(row).then_some(value)))
            })
        };
        let ranks = match (&self.stored, is_stored) {
            (_, false) => Ranks::in_memory(rows.len(), &each_value, context)?,
            (Some(stored), _) => stored.clone(),
            _ => self.stored.insert(Ranks::on_disk(rows.len(), &each_value, context)?).clone(),
        };
        Ok(RankedRows {
            _memory: context.pool.reserve(
                Kind::Query,
                rows.len() / 4,
                "the ranks in a window's frame",
            )?,
            in_frame: RankSet::new(rows.len()),
            leaving: ranks.by_row.clone(),
            higher: ranks.values_by_rank.clone(),
            frame: frame.start..frame.start,
            rows,
            is_stored,
            ranks,
        })
    }
}

impl RankedRows {
    fn move_to(&mut self, frame: &Range<usize>) -> Result<()> {
        let old = std::mem::replace(&mut self.frame, frame.clone());
        // A row that the frame jumps over is toggled by both ends.
        for (ranks, a, b) in [
            (&mut self.ranks.by_row, old.end, frame.end),
            (&mut self.leaving, old.start, frame.start),
        ] {
            for row in a.min(b)..a.max(b) {
                match ranks.get(row - self.rows.start)? {
                    NO_RANK => {}
                    rank => self.in_frame.toggle(rank as usize),
                }
            }
        }
        Ok(())
    }
}

/// A bit for each rank, and a Fenwick tree of how many are set in each word.
struct RankSet {
    words: Vec<u64>,
    tree: Vec<usize>,
    len: usize,
}

impl RankSet {
    fn new(ranks: usize) -> Self {
        let words = ranks.div_ceil(64);
        Self { words: vec![0; words], tree: vec![0; words + 1], len: 0 }
    }

    fn toggle(&mut self, rank: usize) {
        self.words[rank / 64] ^= 1 << (rank % 64);
        let change = if self.words[rank / 64] >> (rank % 64) & 1 == 1 { 1 } else { -1 };
        self.len = self.len.wrapping_add_signed(change);
        let mut node = rank / 64 + 1;
        while node < self.tree.len() {
            self.tree[node] = self.tree[node].wrapping_add_signed(change);
            node += node & node.wrapping_neg();
        }
    }

    /// The rank that has `place` lesser ones in the set.
    fn nth(&self, mut place: usize) -> usize {
        let mut word = 0;
        for step in (0..=self.tree.len().ilog2()).rev().map(|power| 1 << power) {
            if let Some(&count) = self.tree.get(word + step).filter(|&&count| count <= place) {
                (word, place) = (word + step, place - count);
            }
        }
        let bits = (0..place).fold(self.words[word], |bits, _| bits & (bits - 1));
        word * 64 + bits.trailing_zeros() as usize
    }
}
