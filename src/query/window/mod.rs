//! Window functions that share a `PARTITION BY` and an `ORDER BY`.
//!
//! The rows are sorted, and then read as pages: slices of a loaded part with many partitions, or
//! stored pages of one partition of any size. Each function moves a few cursors over the pages as
//! its frame moves, so its time does not depend on the frame's length, and neither does its memory.

mod accumulated;
mod aggregates;
mod counter;
mod frames;
mod function;
mod large;
mod lists;
mod pages;
mod picks;
mod quantiles;
mod ranking;
mod ranks;
mod sliding;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::physical_expr::PhysicalSortExpr;

use super::Relation;
use super::exprs::evaluate_all;
use super::groups::Groups;
use super::hash::Keys;
use super::part::Part;
use super::partition::{Slice, by_columns};
use super::relation::{Sink, untyped};
use super::take::take_rows;
use crate::error::Result;
use crate::memory::Kind;
use crate::work::{CHUNK_BYTES, Work};
use frames::Frames;
pub(super) use function::Function;
use pages::Pages;

const WHAT: &str = "a part of a window";
/// What a function's cursors and frames hold for each row of a page, at most.
const CURSOR_BYTES: usize = 384;

#[derive(Clone)]
pub(super) struct Window {
    pub keys: Vec<usize>,
    pub order: Vec<PhysicalSortExpr>,
    pub functions: Vec<Function>,
}

/// A row, by its number among the sorted rows.
struct Row {
    number: usize,
    partition: Range<usize>,
    frame: Range<usize>,
}

/// Gives the results for `rows`, or for as many of the first as fit, and at least one. It is asked
/// for each row once, in order.
type Evaluator = Box<dyn FnMut(&[Row]) -> Result<ArrayRef>>;

/// What a function is evaluated over.
struct Sorted<'a> {
    pages: Rc<Pages>,
    order: &'a [PhysicalSortExpr],
    /// The column that numbers each row's group of peers, if any function needs it.
    peers: usize,
    /// What one function's results may take at once.
    result_bytes: usize,
}

/// `input`'s columns, and then one for each of `functions`.
fn with_results(input: &Schema, functions: &[Function]) -> SchemaRef {
    let results = functions.iter().map(|it| Arc::new(Field::new("", it.data_type.clone(), true)));
    Arc::new(Schema::new(input.fields().iter().cloned().chain(results).collect::<Vec<_>>()))
}

impl Window {
    /// Appends a column for each function.
    pub fn run(self, input: Relation, work: &Work) -> Result<Relation> {
        let _stage = work.monitor.enter("computing windows");
        let schema = with_results(&input.schema, &self.functions);
        let slices = by_columns(input, &self.keys, work)?;
        let mut outputs = Vec::new();
        for Slice { mut parts, hot } in slices {
            let (part, this) = (parts.swap_remove(0), self.clone());
            outputs.push(match hot {
                true => self.large_partition(part, work)?,
                false => Relation::new(&schema, 1, part.weight() as u64, move |_, work, sink| {
                    this.loaded_partitions(&part, work, sink)
                }),
            });
        }
        Ok(Relation::concat(&schema, outputs))
    }

    fn loaded_partitions(&self, part: &Part, work: &Work, sink: Sink) -> Result<()> {
        let (batch, mut memory) = part.load_all(WHAT, work)?;
        let (loaded_bytes, rows, width) = (memory.bytes(), batch.num_rows(), batch.num_columns());
        memory.grow(loaded_bytes, WHAT)?;
        let keys: Vec<_> = self.keys.iter().map(|&key| Arc::clone(batch.column(key))).collect();
        let (mut groups, _) = Groups::new(&keys, rows)?;
        groups.sort(&self.order, &batch)?;
        let order = UInt32Array::from(std::mem::take(&mut groups.order));
        let mut sorted = untyped(take_rows(batch.columns(), &order)?, rows)?;
        drop((batch, keys, order));
        if self.needs_peers() {
            sorted = Peers::default().numbered(&sorted, &self.order)?;
        }
        memory.resize(loaded_bytes, WHAT)?;
        let pages = Pages::loaded(sorted, self.page_rows(), work);
        self.evaluate(pages, width, groups.ranges(), work, sink)
    }

    fn needs_peers(&self) -> bool {
        self.functions.iter().any(Function::needs_peers)
    }

    fn page_rows(&self) -> usize {
        (16 * 1024 / self.functions.len().max(1)).clamp(64, 4096)
    }

    /// Gives `sink` the first `width` columns of `pages`, and the results.
    fn evaluate(
        &self,
        pages: Rc<Pages>,
        width: usize,
        partitions: impl Iterator<Item = Range<usize>>,
        work: &Work,
        sink: Sink,
    ) -> Result<()> {
        let count = self.functions.len();
        let cursor_bytes = count * CURSOR_BYTES * pages.most_rows();
        let _cursors = work.pool.reserve(Kind::Query, cursor_bytes, "window functions")?;
        let result_bytes = CHUNK_BYTES / count.max(1);
        let sorted =
            Sorted { pages: Rc::clone(&pages), order: &self.order, peers: width, result_bytes };
        let mut running = Vec::new();
        for function in &self.functions {
            let (frames, evaluator) = (function.frames(&sorted)?, function.evaluator(&sorted)?);
            running.push(Running { frames, evaluator, rows: Vec::new() });
        }
        let mut rows = partitions.flat_map(|rows| rows.clone().map(move |row| (row, rows.clone())));
        let mut done = 0;
        while done < pages.rows() {
            let (numbers, page) = pages.around(done)?;
            let own: Vec<_> = rows.by_ref().take(numbers.len()).collect();
            for Running { frames, rows, .. } in &mut running {
                rows.clear();
                for (number, partition) in own.iter().cloned() {
                    rows.push(Row { frame: frames.of(number, &partition)?, number, partition });
                }
            }
            emit(&mut running, 0..own.len(), page.columns()[..width].to_vec(), sink)?;
            done = numbers.end;
        }
        Ok(())
    }
}

struct Running {
    frames: Frames,
    evaluator: Evaluator,
    /// Those of the current page.
    rows: Vec<Row>,
}

/// Adds the results of `functions` to `columns`, which hold `rows` of the page.
fn emit(
    functions: &mut [Running],
    rows: Range<usize>,
    mut columns: Vec<ArrayRef>,
    sink: Sink,
) -> Result<()> {
    for at in 0..functions.len() {
        let (earlier, later) = functions.split_at_mut(at + 1);
        let own = &mut earlier[at];
        let mut results = (own.evaluator)(&own.rows[rows.clone()])?;
        if results.len() == rows.len() {
            columns.push(results);
            continue;
        }
        let mut done = 0;
        loop {
            let (start, count) = (rows.start + done, results.len());
            let sliced = columns.iter().map(|column| column.slice(done, count));
            emit(later, start..start + count, sliced.chain([results]).collect(), sink)?;
            done += count;
            if done == rows.len() {
                return Ok(());
            }
            results = (own.evaluator)(&own.rows[start + count..rows.end])?;
        }
    }
    sink(untyped(columns, rows.len())?)
}

/// Numbers the runs of sorted rows that tie.
#[derive(Default)]
struct Peers {
    previous: Option<Keys>,
    number: u64,
}

impl Peers {
    /// `batch`, which follows the earlier ones, with a column of those numbers.
    fn numbered(&mut self, batch: &RecordBatch, order: &[PhysicalSortExpr]) -> Result<RecordBatch> {
        let exprs: Vec<_> = order.iter().map(|key| Arc::clone(&key.expr)).collect();
        let (keys, rows) = (Keys::new(evaluate_all(&exprs, batch)?)?, batch.num_rows());
        let (within, across) = (
            keys.equality(&keys)?,
            self.previous.as_ref().map(|it| keys.equality(it)).transpose()?,
        );
        let numbers = UInt64Array::from_iter_values((0..rows).map(|row| {
            let ties = match row {
                0 => across.as_ref().is_none_or(|equal| equal(0, 0)),
                _ => within(row, row - 1),
            };
            self.number += u64::from(!ties);
            self.number
        }));
        let last = |row| Keys(keys.0.iter().map(|key| key.slice(row, 1)).collect());
        self.previous = rows.checked_sub(1).map(last);
        untyped([batch.columns(), &[Arc::new(numbers)]].concat(), rows)
    }
}
