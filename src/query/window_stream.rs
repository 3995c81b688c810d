//! Window functions over one partition that is larger than memory.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch, UInt64Array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Float64Type, UInt64Type};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::first_last::{first_value_udaf, last_value_udaf};
use datafusion::functions_window::{rank::rank_udwf, row_number::row_number_udwf};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    AggregateUDF, Expr, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition,
    lit,
};
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::windows::BoundedWindowAggExec;

use super::Relation;
use super::driven::Driven;
use super::measure::{Measure, has_small_state};
use super::part::Part;
use super::relation::untyped;
use super::window::{Function, Window, with_results};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Kind;
use crate::rows::batch_bytes;
use crate::work::{CHUNK_ROWS, Work};

/// Appends a column for each of the window's functions.
pub(super) fn large_partition(part: Part, window: &Window, work: &Work) -> Result<Relation> {
    let count = part.rows() as u64;
    let sorted = part.into_relation(work.tuning.piece_bytes).sorted(&window.order, work)?;
    let mut rows = sorted.clone();
    for function in &window.functions {
        let (call, frame) = (&function.call, &function.call.params.window_frame);
        let from_start = frame.start_bound.is_unbounded();
        let is_aggregate = matches!(call.fun, WindowFunctionDefinition::AggregateUDF(_));
        let grows = is_aggregate && (call.params.distinct || !has_small_state(call.fun.name()));
        // With no order, all the rows are peers of each other.
        let all_peers = window.order.is_empty() && frame.units != WindowFrameUnits::Rows;
        let whole_frame = all_peers || from_start && frame.end_bound.is_unbounded();
        rows = match as_aggregate(&call.fun).filter(|_| whole_frame) {
            Some(aggregate) => {
                let params = call.params.clone();
                let whole = AggregateFunction::new_udf(
                    aggregate,
                    params.args,
                    params.distinct,
                    params.filter,
                    Vec::new(),
                    params.null_treatment,
                );
                let value =
                    Measure::new(whole, &function.input, &function.props)?.of_all(&sorted, work)?;
                append_constant(rows, function, value)?
            }
            _ if grows && (from_start || frame.end_bound.is_unbounded()) => {
                return Err(refusal(function));
            }
            _ if matches!(call.fun.name(), "ntile" | "percent_rank" | "cume_dist") => {
                append_share(rows, function, count)?
            }
            _ if function.expr.uses_bounded_memory() => {
                append_streamed(rows, vec![Arc::clone(&function.expr)])?
            }
            _ => match function.expr.get_reverse_expr().filter(|expr| expr.uses_bounded_memory()) {
                Some(backwards) => {
                    reversed(&append_streamed(reversed(&rows, work)?, vec![backwards])?, work)?
                }
                None => return Err(refusal(function)),
            },
        };
    }
    Ok(rows)
}

/// The aggregate that gives a window function's value when its frame is the whole partition.
fn as_aggregate(function: &WindowFunctionDefinition) -> Option<Arc<AggregateUDF>> {
    match (function, function.name()) {
        (WindowFunctionDefinition::AggregateUDF(aggregate), _) => Some(Arc::clone(aggregate)),
        (_, "first_value") => Some(first_value_udaf()),
        (_, "last_value") => Some(last_value_udaf()),
        _ => None,
    }
}

fn refusal(function: &Function) -> Error {
    let name = function.call.fun.name();
    Error::memory(format!("the window function {name} with this frame needs all of a partition in memory, and one is too large"))
        .with_help("bound the frame, as in ROWS BETWEEN 100 PRECEDING AND CURRENT ROW, or add to PARTITION BY")
}

fn append_constant(rows: Relation, function: &Function, value: ScalarValue) -> Result<Relation> {
    let schema = with_results(&rows.schema, [&function.expr])?;
    let step = (crate::work::CHUNK_BYTES / value.size()).max(1);
    Ok(rows.wrap(&schema, move |rows, piece, work, sink| {
        rows.run(piece, work, &mut |batch| {
            (0..batch.num_rows()).step_by(step).try_for_each(|start| {
                let batch = batch.slice(start, step.min(batch.num_rows() - start));
                let values = value.to_array_of_size(batch.num_rows())?;
                sink(untyped([batch.columns(), &[values]].concat(), batch.num_rows())?)
            })
        })
    }))
}

/// `ntile`, `percent_rank` and `cume_dist`: a running count, set against the partition's size.
fn append_share(rows: Relation, function: &Function, total: u64) -> Result<Relation> {
    let name = function.call.fun.name().to_owned();
    let mut counter = function.call.clone();
    let tiles = match counter.params.args.pop() {
        Some(Expr::Literal(tiles, _)) => {
            tiles.cast_to(&DataType::UInt64)?.to_array()?.as_primitive::<UInt64Type>().value(0)
        }
        _ => 1,
    };
    counter.fun = match name.as_str() {
        "ntile" => row_number_udwf().into(),
        "percent_rank" => rank_udwf().into(),
        _ => {
            counter.params.args = vec![lit(1)];
            counter.params.window_frame = WindowFrame::new_bounds(
                WindowFrameUnits::Groups,
                WindowFrameBound::Preceding(ScalarValue::UInt64(None)),
                WindowFrameBound::CurrentRow,
            );
            count_udaf().into()
        }
    };
    let schema = with_results(&rows.schema, [&function.expr])?;
    let counter = Function::new(counter, &function.input, &function.props)?;
    Ok(append_streamed(rows, vec![counter.expr])?.map(&schema, move |batch, _| {
        let mut columns = batch.columns().to_vec();
        let last = columns.len() - 1;
        let counts = cast(&columns[last], &DataType::UInt64)?;
        let counts = counts.as_primitive::<UInt64Type>();
        columns[last] = match name.as_str() {
            "ntile" => {
                Arc::new(counts.unary::<_, UInt64Type>(|number| tile_of(number - 1, total, tiles)))
                    as ArrayRef
            }
            "percent_rank" => Arc::new(
                counts
                    .unary::<_, Float64Type>(|rank| (rank - 1) as f64 / (total - 1).max(1) as f64),
            ),
            _ => Arc::new(Float64Array::from_unary(counts, |count| count as f64 / total as f64)),
        };
        untyped(columns, batch.num_rows())
    }))
}

/// The earlier tiles take the rows that are left over, one each.
fn tile_of(index: u64, total: u64, tiles: u64) -> u64 {
    let (size, larger) = (total / tiles.max(1), total % tiles.max(1));
    match index.checked_sub(larger * (size + 1)) {
        Some(past) => larger + past / size.max(1) + 1,
        None => index / (size + 1) + 1,
    }
}

fn reversed(rows: &Relation, work: &Work) -> Result<Relation> {
    let numbers = |batch: &RecordBatch, first: u64| {
        Ok(vec![Arc::new(UInt64Array::from_iter_values(first..first + batch.num_rows() as u64))
            as ArrayRef])
    };
    rows.sorted_by(vec![(DataType::UInt64, SortOptions::default().desc())], numbers, None, work)
}

/// Runs DataFusion's streaming window operator over sorted rows, counting the rows that it holds.
pub(super) fn append_streamed(rows: Relation, exprs: Vec<Arc<dyn WindowExpr>>) -> Result<Relation> {
    let schema = with_results(&rows.schema, &exprs)?;
    let bulky = schema.fields()[rows.schema.fields().len()..]
        .iter()
        .any(|field| !field.data_type().is_primitive());
    let step = if bulky { 256 } else { CHUNK_ROWS };
    Ok(rows.into_one_piece().wrap(&schema, move |rows, _, work, sink| {
        let mut operator = Driven::new(&rows.schema, work, |input| {
            Ok(Arc::new(BoundedWindowAggExec::try_new(exprs.clone(), input, InputOrderMode::Sorted, false)?))
        })?;
        let mut memory = work.pool.nothing(Kind::Query);
        rows.run(0, work, &mut |batch| {
            for start in (0..batch.num_rows()).step_by(step) {
                operator.push(batch.slice(start, step.min(batch.num_rows() - start)), sink)?;
            }
            // It copies what it holds each time that it takes more.
            memory.cover(2 * operator.held_bytes() + batch_bytes(&batch), "the frame of a window function").map_err(|error| {
                match error.kind() {
                    ErrorKind::Memory => error.with_help(
                        "use a shorter frame; if many rows tie in the window's ORDER BY, write ROWS in place of RANGE",
                    ),
                    _ => error,
                }
            })
        })?;
        operator.finish(sink)
    }))
}
