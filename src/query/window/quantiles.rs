//! `median` and `percentile_cont` over frames.
//!
//! The values of a stretch of rows are ranked once. A frame is then a set of ranks, in which the
//! nth is found in logarithmic time. A long frame in a stored partition takes the whole partition
//! as its stretch, ranked by sorting on disk, so it needs little more than a bit for each row.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema};

use super::function::inputs;
use super::pages::{Cursor, Pages};
use super::{Evaluator, Row, Sorted};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::query::Relation;
use crate::query::measure::Measure;
use crate::query::order::ordinals;
use crate::query::part::Part;
use crate::query::quantile::Quantile;
use crate::query::relation::untyped;
use crate::work::Work;

const WHAT: &str = "the ranks of a window's values";
/// What ranking in memory takes for each row.
const RANKING_BYTES: usize = 64;
const LEAST_STRETCH: usize = 2048;
const PAGE_ROWS: usize = 2048;

struct Quantiles {
    quantile: Quantile,
    measure: Measure,
    pages: Rc<Pages>,
    stretch: Option<Stretch>,
    /// The ranks and the values of a whole stored partition, once they are needed.
    stored: Option<[Rc<Pages>; 2]>,
}

struct Stretch {
    rows: Range<usize>,
    is_stored: bool,
    /// The rank of each row that has a value, for each end of the frame.
    leaving: Cursor<Option<i128>>,
    entering: Cursor<Option<i128>>,
    /// The value at each rank, for each of the two that a quantile lies between.
    values: [Cursor<Option<i128>>; 2],
    frame: Range<usize>,
    ranks: RankSet,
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

/// The ordinals of a page's values, null where the aggregate does not take the row.
fn values_of(measure: &Measure, page: &RecordBatch) -> Result<Decimal128Array> {
    let (arguments, counted) = inputs(measure, page)?;
    Ok(Decimal128Array::new(ordinals(&arguments[0])?.values().clone(), counted))
}

impl Quantiles {
    fn of(&mut self, Row { frame, .. }: &Row) -> Result<Option<i128>> {
        if frame.is_empty() {
            return Ok(None);
        }
        let long = self.pages.work.tuning.part_bytes / (2 * RANKING_BYTES);
        // The stored values of a short frame lie far apart.
        let serves = |it: &Stretch| {
            it.rows.start <= frame.start
                && frame.end <= it.rows.end
                && (!it.is_stored || frame.len() > long / 2)
        };
        self.stretch.take_if(|stretch| !serves(stretch));
        let stretch = match &mut self.stretch {
            Some(stretch) => stretch,
            None => {
                let stretch = match self.pages.as_relation().filter(|_| frame.len() > long) {
                    Some(rows) => self.whole_partition(rows, frame.start)?,
                    None => self.ranked_in_memory(frame)?,
                };
                self.stretch.insert(stretch)
            }
        };
        stretch.move_to(frame)?;
        let (Stretch { ranks, values, .. }, mut turn) = (stretch, 0);
        self.quantile.of(ranks.len, |place| {
            turn += 1;
            Ok(values[turn - 1].get(ranks.nth(place))?.unwrap_or(0))
        })
    }

    fn ranked_in_memory(&self, frame: &Range<usize>) -> Result<Stretch> {
        let (work, length) = (&self.pages.work, (2 * frame.len()).max(LEAST_STRETCH));
        let rows = frame.start..self.pages.rows().min(frame.start + length);
        let mut memory = work.pool.reserve(Kind::Query, rows.len() * RANKING_BYTES, WHAT)?;
        let (mut entries, mut row) = (Vec::with_capacity(rows.len()), 0usize..);
        self.pages.each(rows.clone(), |page| {
            let values = values_of(&self.measure, &page)?;
            entries
                .extend(values.iter().zip(&mut row).filter_map(|(value, row)| Some((value?, row))));
            Ok(())
        })?;
        entries.sort_unstable();
        let (mut ranks, mut valid) = (vec![0; rows.len()], vec![false; rows.len()]);
        for (rank, &(_, row)) in entries.iter().enumerate() {
            (ranks[row], valid[row]) = (rank as i128, true);
        }
        let ranks = Decimal128Array::new(ranks.into(), Some(NullBuffer::from(valid)));
        let values = Decimal128Array::from_iter_values(entries.into_iter().map(|(value, _)| value));
        memory.resize(rows.len() * RANKING_BYTES / 2, WHAT)?;
        let pages = |column: Decimal128Array| {
            let rows = column.len();
            Ok::<_, crate::Error>(Pages::loaded(
                untyped(vec![Arc::new(column)], rows)?,
                PAGE_ROWS,
                work,
            ))
        };
        Ok(Stretch::new(rows.clone(), [pages(ranks)?, pages(values)?], rows.start, memory))
    }

    fn whole_partition(&mut self, rows: Relation, start: usize) -> Result<Stretch> {
        // This runs inside a job, which has one thread.
        let work = &Work { threads: 1, role: None, ..self.pages.work.clone() };
        let stored = match self.stored.clone() {
            Some(stored) => stored,
            None => {
                let measure = self.measure.clone();
                let values =
                    numbered(rows, move |page, numbers| Ok([values_of(&measure, page)?, numbers]));
                let by_value = sorted_by(0, &values, work)?;
                let ranks =
                    numbered(by_value.clone().into_relation(usize::MAX), |page, numbers| {
                        let ranks = Decimal128Array::new(
                            numbers.values().clone(),
                            page.column(0).logical_nulls(),
                        );
                        Ok([ranks, page.column(1).as_primitive().clone()])
                    });
                let parts = [sorted_by(1, &ranks, work)?, by_value];
                self.stored.insert(parts.map(|part| Pages::stored(&part, PAGE_ROWS, work))).clone()
            }
        };
        let memory = work.pool.reserve(Kind::Query, self.pages.rows() / 4, WHAT)?;
        Ok(Stretch { is_stored: true, ..Stretch::new(0..self.pages.rows(), stored, start, memory) })
    }
}

/// The two columns that `columns` makes from each chunk and the numbers of its rows.
fn numbered(
    rows: Relation,
    columns: impl Fn(&RecordBatch, Decimal128Array) -> Result<[Decimal128Array; 2]>
    + Send
    + Sync
    + 'static,
) -> Relation {
    let field = Field::new("", DataType::Decimal128(38, 10), true);
    rows.into_one_piece().map(&Schema::new(vec![field.clone(), field]), move |batch, first| {
        let numbers = Decimal128Array::from_iter_values((first.into()..).take(batch.num_rows()));
        let columns = columns(&batch, numbers)?.map(|column| Arc::new(column) as ArrayRef);
        untyped(columns.into(), batch.num_rows())
    })
}

fn sorted_by(column: usize, rows: &Relation, work: &Work) -> Result<Part> {
    let key = (rows.schema.field(column).data_type().clone(), SortOptions::default().nulls_last());
    let keys = |batch: &RecordBatch, _| Ok(vec![Arc::clone(batch.column(column))]);
    Part::store(&rows.sorted_by(vec![key], keys, None, work)?, work)
}

impl Stretch {
    /// The first column of each of `pages` has the ranks of `rows`, and the values by rank.
    fn new(rows: Range<usize>, pages: [Rc<Pages>; 2], start: usize, memory: Reservation) -> Self {
        let [ranks, values] =
            pages.map(|pages| pages.cursor(|page| Ok(ordinals(page.column(0))?.iter().collect())));
        Self {
            is_stored: false,
            ranks: RankSet::new(rows.len()),
            rows,
            leaving: ranks.clone(),
            entering: ranks,
            values: [values.clone(), values],
            frame: start..start,
            _memory: memory,
        }
    }

    fn move_to(&mut self, frame: &Range<usize>) -> Result<()> {
        let old = std::mem::replace(&mut self.frame, frame.clone());
        // A row that the frame jumps over is toggled by both ends.
        for (ranks, a, b) in
            [(&mut self.entering, old.end, frame.end), (&mut self.leaving, old.start, frame.start)]
        {
            for row in a.min(b)..a.max(b) {
                if let Some(rank) = ranks.get(row - self.rows.start)? {
                    self.ranks.toggle(*rank as usize);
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
