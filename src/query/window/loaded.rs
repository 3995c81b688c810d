//! Evaluates the functions of a window over sorted rows.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_expr::PhysicalSortExpr;
use serde::{Deserialize, Serialize};

use super::evaluator::{Evaluator, FramedRow, Sorted};
use super::exclusion::Excluder;
use super::frames::Frames;
use super::function::WindowCall;
use super::pages::RowPages;
use crate::error::Result;
use crate::memory::Kind;
use crate::query::compiled::Compiled;
use crate::query::exprs::evaluate_all;
use crate::query::groups::Groups;
use crate::query::hash::Keys;
use crate::query::relation::{Flow, Operator, Relation, Sink};
use crate::query::stored::StoredRows;
use crate::query::take::take_rows;
use crate::rows::{CHUNK_BYTES, appended, untyped, with_columns};
use crate::task::TaskContext;
use crate::wire;

const WHAT: &str = "a part of a window";

/// What a function's cursors and frames hold for each row of a page, at most.
const CURSOR_BYTES: usize = 384;

#[derive(Clone, Deserialize, Serialize)]
pub(in crate::query) struct Window {
    pub keys: Vec<usize>,
    pub order: Compiled<Vec<PhysicalSortExpr>>,
    pub functions: Vec<Compiled<WindowCall>>,
}

/// `input`'s columns, and then one for each of `functions`.
pub(super) fn with_results(input: &Schema, functions: &[Compiled<WindowCall>]) -> SchemaRef {
    with_columns(input, functions.iter().map(|function| function.data_type()))
}

/// The partitions of a part that fits in memory.
#[derive(Deserialize, Serialize)]
struct WindowLoaded {
    #[serde(with = "wire::shared")]
    window: Arc<Window>,
    part: StoredRows,
}

#[typetag::serde]
impl Operator for WindowLoaded {
    fn run(&self, _: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.window.loaded_partitions(&self.part, context, sink)
    }
}

impl Window {
    /// `input` with a column for each function.
    pub(super) fn of_loaded(self: &Arc<Self>, input: StoredRows) -> Relation {
        let schema = with_results(input.codec.schema(), &self.functions);
        let bytes = input.footprint() as u64;
        Relation::new(&schema, 1, bytes, WindowLoaded { window: Arc::clone(self), part: input })
    }

    fn loaded_partitions(&self, part: &StoredRows, context: &TaskContext, sink: Sink) -> Flow {
        let (batch, mut memory) = part.load(WHAT, context)?;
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
        let pages = RowPages::loaded(sorted, self.page_rows(), context);
        self.evaluate(pages, width, groups.ranges(), context, sink)
    }

    pub(super) fn needs_peers(&self) -> bool {
        self.functions.iter().any(|function| function.needs_peers())
    }

    pub(super) fn page_rows(&self) -> usize {
        (16 * 1024 / self.functions.len().max(1)).clamp(64, 4096)
    }

    /// Gives `sink` the first `width` columns of `pages`, and the results.
    pub(super) fn evaluate(
        &self,
        pages: Rc<RowPages>,
        width: usize,
        partitions: impl Iterator<Item = Range<usize>>,
        context: &TaskContext,
        sink: Sink,
    ) -> Flow {
        let count = self.functions.len();
        let cursor_bytes = count * CURSOR_BYTES * pages.most_rows();
        let _cursors = context.pool.reserve(Kind::Query, cursor_bytes, "window functions")?;
        let result_bytes = CHUNK_BYTES / count.max(1);
        let sorted =
            Sorted { pages: Rc::clone(&pages), order: &self.order, peers: width, result_bytes };
        let mut running = Vec::new();
        for function in &self.functions {
            let (frames, evaluator) = (function.frames(&sorted)?, function.evaluator(&sorted)?);
            running.push(RunningCall {
                frames,
                excluder: function.excluder(&sorted)?,
                evaluator,
                rows: Vec::new(),
            });
        }
        let mut rows = partitions.flat_map(|rows| rows.clone().map(move |row| (row, rows.clone())));
        let mut done = 0;
        while done < pages.rows() {
            let (numbers, page) = pages.around(done)?;
            let own: Vec<_> = rows.by_ref().take(numbers.len()).collect();
            for RunningCall { frames, excluder, rows, .. } in &mut running {
                rows.clear();
                for (number, partition) in own.iter().cloned() {
                    let frame = frames.of(number, &partition)?;
                    let pieces = match excluder {
                        Some(excluder) => Some(excluder.pieces(number, &partition, &frame)?.into()),
                        None => None,
                    };
                    rows.push(FramedRow { frame, pieces, number, partition });
                }
            }
            emit(&mut running, 0..own.len(), page.columns()[..width].to_vec(), sink)?;
            done = numbers.end;
        }
        Ok(())
    }
}

struct RunningCall {
    frames: Frames,
    excluder: Option<Excluder>,
    evaluator: Evaluator,
    /// Those of the current page.
    rows: Vec<FramedRow>,
}

/// Adds the results of `functions` to `columns`, which hold `rows` of the page.
fn emit(
    functions: &mut [RunningCall],
    rows: Range<usize>,
    mut columns: Vec<ArrayRef>,
    sink: Sink,
) -> Flow {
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
pub(super) struct Peers {
    previous: Option<Keys>,
    number: u64,
}

impl Peers {
    /// `batch`, which follows the earlier ones, with a column of those numbers.
    pub(super) fn numbered(
        &mut self,
        batch: &RecordBatch,
        order: &[PhysicalSortExpr],
    ) -> Result<RecordBatch> {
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
        appended(batch, Arc::new(numbers))
    }
}
