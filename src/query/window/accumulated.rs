//! Any other aggregate over frames, through its accumulator: those with `DISTINCT`, sketches,
//! texts, and the caller's own.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::compute::filter;
use arrow::row::{RowConverter, SortField};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Accumulator;

use super::evaluator::{Evaluator, Sorted};
use super::pages::RowPages;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::query::measure::Measure;
use crate::query::order::all_canonical;

/// The rows that may be taken in again, on average for each row, where none can be taken out.
const MOST_REPEATS: usize = 10_000;
/// A distinct value's entry in a hash table, beside its bytes.
const ENTRY_BYTES: usize = 80;

struct Accumulated {
    measure: Measure,
    pages: Rc<RowPages>,
    /// `None` until the first frame.
    state: Option<AccumulatorState>,
    converter: Option<RowConverter>,
    memory: Reservation,
    /// Rows that were taken in, and how many there were when the state was last measured.
    taken: usize,
    measured_at: usize,
}

struct AccumulatorState {
    accumulator: Box<dyn Accumulator>,
    frame: Range<usize>,
    result: Option<ScalarValue>,
    /// With `DISTINCT`, how often each value is in the frame.
    repeats: HashMap<Box<[u8]>, usize>,
    key_bytes: usize,
}

pub(super) fn evaluator(measure: Measure, sorted: &Sorted) -> Evaluator {
    let (pages, most_bytes) = (Rc::clone(&sorted.pages), sorted.result_bytes);
    let memory = pages.context.pool.nothing(Kind::Query);
    let mut own = Accumulated {
        measure,
        pages,
        state: None,
        converter: None,
        memory,
        taken: 0,
        measured_at: 0,
    };
    Box::new(move |rows| {
        let (mut results, mut bytes) = (Vec::new(), 0);
        for row in rows {
            let result = match &row.pieces {
                Some(pieces) => own.of_pieces(&pieces[..], row.number)?,
                None => own.of(&row.frame)?,
            };
            bytes += result.size();
            results.push(result);
            if bytes > most_bytes {
                break;
            }
        }
        Ok(ScalarValue::iter_to_array(results)?)
    })
}

impl Accumulated {
    fn of(&mut self, frame: &Range<usize>) -> Result<ScalarValue> {
        // Only counts and whole sums are exact when rows are taken out. A caller's function says so
        // itself.
        let is_exact = matches!(self.measure.name(), "" | "count")
            || self.measure.name() == "sum" && !self.measure.data_type().is_floating();
        let can_follow = |state: &AccumulatorState| {
            let retracts = is_exact && state.accumulator.supports_retract_batch();
            let Range { start, end } = state.frame;
            end <= frame.end
                && (start == frame.start || retracts && (start..end).contains(&frame.start))
        };
        let mut state = match self.state.take().filter(can_follow) {
            Some(state) => state,
            None => self.fresh(frame.start)?,
        };
        if state.frame != *frame {
            let old = std::mem::replace(&mut state.frame, frame.clone());
            self.feed(&mut state, old.end..frame.end, true)?;
            self.feed(&mut state, old.start..frame.start, false)?;
            state.result = None;
        }
        let result = state.result.take().map_or_else(|| state.accumulator.evaluate(), Ok)?;
        self.state = Some(AccumulatorState { result: Some(result.clone()), ..state });
        Ok(result)
    }

    fn of_pieces(&mut self, pieces: &[Range<usize>], row: usize) -> Result<ScalarValue> {
        let mut state = self.fresh(row)?;
        pieces.iter().try_for_each(|rows| self.feed(&mut state, rows.clone(), true))?;
        Ok(state.accumulator.evaluate()?)
    }

    fn fresh(&self, start: usize) -> Result<AccumulatorState> {
        if self.taken > MOST_REPEATS.saturating_mul(start + MOST_REPEATS / 10) {
            let name = self.measure.function.fun().name();
            return Err(Error::spec(format!("this {name} starts afresh for each frame, and the frames are over {MOST_REPEATS} rows long"))
                .with_help("use a shorter frame, or one that starts at UNBOUNDED PRECEDING and has no EXCLUDE"));
        }
        let sliding = self.measure.function.create_sliding_accumulator().ok();
        let callers = sliding.filter(|_| self.measure.name().is_empty());
        let accumulator = callers.map_or_else(|| self.measure.accumulator(), Ok)?;
        Ok(AccumulatorState {
            accumulator,
            frame: start..start,
            result: None,
            repeats: HashMap::new(),
            key_bytes: 0,
        })
    }

    fn feed(
        &mut self,
        state: &mut AccumulatorState,
        rows: Range<usize>,
        enters: bool,
    ) -> Result<()> {
        Rc::clone(&self.pages).each(rows, |page| {
            self.taken += page.num_rows();
            let mut arguments = self.measure.arguments(&self.measure.filtered(page)?)?;
            if self.measure.distinct {
                let changes = self.count_repeats(state, &arguments, enters)?;
                arguments =
                    arguments.iter().map(|it| filter(it, &changes)).collect::<Result<_, _>>()?;
            }
            match enters {
                true => state.accumulator.update_batch(&arguments)?,
                false => state.accumulator.retract_batch(&arguments)?,
            }
            // Measuring can walk the whole state, so it is done more seldom as that grows.
            if self.taken - self.measured_at > state.frame.len() / 16 {
                self.measured_at = self.taken;
                let bytes = 3 * state.accumulator.size() + state.key_bytes;
                self.memory.cover(bytes, "the values of a window's frame").map_err(|error| {
                    error.with_help("use a shorter frame, or add to PARTITION BY")
                })?;
            }
            Ok(())
        })
    }

    /// Tells for each row whether it is the first of its value to enter, or the last to leave.
    fn count_repeats(
        &mut self,
        state: &mut AccumulatorState,
        arguments: &[ArrayRef],
        enters: bool,
    ) -> Result<BooleanArray> {
        let converter = match &mut self.converter {
            Some(converter) => converter,
            none => none.insert(RowConverter::new(
                arguments.iter().map(|it| SortField::new(it.data_type().clone())).collect(),
            )?),
        };
        let keys = converter.convert_columns(&all_canonical(arguments)?)?;
        let changes = keys.iter().map(|key| {
            let count = state.repeats.entry(key.data().into()).or_default();
            *count = if enters { *count + 1 } else { *count - 1 };
            let changes = *count == usize::from(enters);
            let bytes = key.data().len() + ENTRY_BYTES;
            if changes && enters {
                state.key_bytes += bytes;
            } else if changes {
                state.key_bytes -= bytes;
                state.repeats.remove(key.data());
            }
            changes
        });
        Ok(changes.collect::<Vec<_>>().into())
    }
}
