//! One aggregate function: over the groups of a loaded part, or over one group of any size.
//!
//! `FILTER`, `DISTINCT` and `ORDER BY` are done here, so DataFusion's accumulator sees plain rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray, RecordBatch, UInt32Array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat, filter_record_batch, is_not_null, take_arrays};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{EmitTo, Expr};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr, create_physical_sort_exprs};

use super::Relation;
use super::exprs::evaluate_all;
use super::groups::{Groups, number_groups};
use super::hash::Keys;
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::work::Work;

/// Functions whose state has a small, fixed size, and can be merged.
const MERGEABLE: &[&str] = &[
    "avg",
    "bit_and",
    "bit_or",
    "bit_xor",
    "bool_and",
    "bool_or",
    "corr",
    "count",
    "covar_pop",
    "covar_samp",
    "max",
    "min",
    "stddev",
    "stddev_pop",
    "sum",
    "var",
    "var_pop",
];

/// Whether the named function's state stays small however many rows it sees.
pub(super) fn has_small_state(name: &str) -> bool {
    MERGEABLE.contains(&name) || name.starts_with("regr_") || name.starts_with("approx_")
}

#[derive(Clone)]
pub(super) struct Measure {
    pub function: Arc<AggregateFunctionExpr>,
    filter: Option<Arc<dyn PhysicalExpr>>,
    order: Vec<PhysicalSortExpr>,
    distinct: bool,
}

impl Measure {
    pub fn new(
        mut call: AggregateFunction,
        input: &DFSchema,
        props: &ExecutionProps,
    ) -> Result<Self> {
        let context = PhysicalPlanningContext::default();
        let distinct = std::mem::take(&mut call.params.distinct);
        // A percentile's WITHIN GROUP is an argument, not an order to feed rows in.
        let order = match call.func.supports_within_group_clause() {
            true => Vec::new(),
            false => std::mem::take(&mut call.params.order_by),
        };
        let order = create_physical_sort_exprs(&order, input, props, &context)?;
        let call = Expr::AggregateFunction(call);
        let lowered = LoweredAggregateBuilder::new(&call, input, input.as_arrow(), props, &context)
            .build()?;
        Ok(Self { function: lowered.aggregate, filter: lowered.filter, order, distinct })
    }

    fn name(&self) -> &str {
        self.function.fun().name()
    }

    /// Whether pieces can each be summed up alone.
    pub fn is_mergeable(&self) -> bool {
        has_small_state(self.name()) && !self.distinct && self.order.is_empty()
    }

    /// Whether DataFusion keeps all groups' states in columns. Sketches are too large for that.
    pub fn is_columnar(&self) -> bool {
        !self.name().starts_with("approx_") && self.function.groups_accumulator_supported()
    }

    pub fn arguments(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        evaluate_all(&self.function.expressions(), batch)
    }

    /// The rows that pass `FILTER`, with no nulls.
    pub fn passing(&self, batch: &RecordBatch) -> Result<Option<BooleanArray>> {
        let Some(filter) = &self.filter else { return Ok(None) };
        let passes =
            cast(&filter.evaluate(batch)?.into_array(batch.num_rows())?, &DataType::Boolean)?;
        Ok(Some(passes.as_boolean().iter().map(|passes| Some(passes == Some(true))).collect()))
    }

    pub fn filtered(&self, batch: RecordBatch) -> Result<RecordBatch> {
        Ok(match self.passing(&batch)? {
            Some(passes) => filter_record_batch(&batch, &passes)?,
            None => batch,
        })
    }

    /// One value for each of `groups`.
    pub fn of_groups(&self, batch: &RecordBatch, groups: &Groups) -> Result<ArrayRef> {
        let arguments = self.arguments(batch)?;
        let mut groups = groups.clone();
        if let Some(passes) = self.passing(batch)? {
            groups.retain(|_, row| passes.value(row));
        }
        groups.sort(&self.order, batch)?;
        if self.distinct {
            let (values, _) = number_groups(&arguments, batch.num_rows())?;
            let mut last_group = vec![usize::MAX; batch.num_rows()];
            groups.retain(|group, row| {
                std::mem::replace(&mut last_group[values[row]], group) != group
            });
        }
        let field = self.function.field();
        let list_item = match field.data_type() {
            DataType::List(item) if self.name() == "array_agg" => Some(item),
            _ => None,
        };
        if let Some(nulls) = arguments[0]
            .logical_nulls()
            .filter(|_| list_item.is_some() && self.function.ignore_nulls())
        {
            groups.retain(|_, row| nulls.is_valid(row));
        }
        let order = UInt32Array::from(std::mem::take(&mut groups.order));
        let arguments = take_arrays(&arguments, &order, None)?;

        if let Some(item) = list_item {
            let offsets = OffsetBuffer::from_lengths(groups.ranges().map(|range| range.len()));
            let nulls = NullBuffer::from_iter(groups.ranges().map(|range| !range.is_empty()));
            let items = cast(&arguments[0], item.data_type())?;
            return Ok(Arc::new(ListArray::try_new(
                Arc::clone(item),
                offsets,
                items,
                Some(nulls),
            )?));
        }
        if self.is_columnar() {
            let numbers =
                groups.ranges().enumerate().flat_map(|(group, rows)| rows.map(move |_| group));
            let mut accumulator = self.function.create_groups_accumulator()?;
            // Without a filter, an accumulator takes it that every group has a row, and gives no null.
            let filter = groups
                .ranges()
                .any(|rows| rows.is_empty())
                .then(|| BooleanArray::from(vec![true; order.len()]));
            accumulator.update_batch(
                &arguments,
                &numbers.collect::<Vec<_>>(),
                filter.as_ref(),
                groups.count(),
            )?;
            return Ok(accumulator.evaluate(EmitTo::All)?);
        }
        let values = groups.ranges().map(|rows| {
            let mut accumulator = self.function.create_accumulator()?;
            if !rows.is_empty() {
                let slices: Vec<_> =
                    arguments.iter().map(|each| each.slice(rows.start, rows.len())).collect();
                accumulator.update_batch(&slices)?;
            }
            accumulator.evaluate()
        });
        Ok(ScalarValue::iter_to_array(values.collect::<Result<Vec<_>, _>>()?)?)
    }

    /// The value for all of `rows`, which may be many times the memory limit.
    pub fn of_all(&self, rows: &Relation, work: &Work) -> Result<ScalarValue> {
        let measure = self.clone();
        let mut rows = rows.clone().map(&rows.schema, move |batch, _| measure.filtered(batch));
        if self.distinct {
            rows = self.without_repeats(&rows, work)?;
        }
        if matches!(self.name(), "median" | "percentile_cont") {
            return self.quantile(&rows, work);
        }
        let mut accumulator = self.function.create_accumulator()?;
        let mut memory = work.pool.nothing(Kind::Query);
        let what = format!("the {} of one group", self.name());
        let mut next_check = 0;
        let mut chunks = 0;
        rows.sorted(&self.order, work)?.run_all(work, &mut |batch| {
            accumulator.update_batch(&self.arguments(&batch)?)?;
            chunks += 1;
            // Measuring walks the whole state, so it is done ever more seldom as that grows.
            if chunks >= next_check {
                next_check = chunks + chunks / 8;
                // The state, the value made from it, and the row that it is stored as.
                memory.cover(3 * accumulator.size(), &what)?;
            }
            Ok(())
        })?;
        Ok(accumulator.evaluate()?)
    }

    fn without_repeats(&self, rows: &Relation, work: &Work) -> Result<Relation> {
        let by: Vec<_> =
            self.function.expressions().into_iter().map(PhysicalSortExpr::new_default).collect();
        let measure = self.clone();
        // Equal keys are never in different pieces of a sort.
        Ok(rows.sorted(&by, work)?.wrap(&rows.schema, move |sorted, piece, work, sink| {
            let mut previous: Option<(Keys, usize)> = None;
            sorted.run(piece, work, &mut |batch| {
                let keys = Keys::new(measure.arguments(&batch)?)?;
                let first_is_new = match &previous {
                    Some((earlier, last)) => !keys.equality(earlier)?(0, *last),
                    None => true,
                };
                let equal = keys.equality(&keys)?;
                let is_new = |row| if row == 0 { first_is_new } else { !equal(row, row - 1) };
                let keep: Vec<bool> = (0..batch.num_rows()).map(is_new).collect();
                previous = Some((keys, batch.num_rows() - 1));
                sink(filter_record_batch(&batch, &keep.into())?)
            })
        }))
    }

    /// Sorts the values and takes the one or two at the wanted rank.
    fn quantile(&self, rows: &Relation, work: &Work) -> Result<ScalarValue> {
        let exprs = self.function.expressions();
        let (value, data_type) = (Arc::clone(&exprs[0]), exprs[0].data_type(&rows.schema)?);
        let schema = arrow::datatypes::Schema::new(vec![arrow::datatypes::Field::new(
            "",
            data_type.clone(),
            true,
        )]);
        let values = rows.clone().map(&schema, move |batch, _| {
            let values = value.evaluate(&batch)?.into_array(batch.num_rows())?;
            let values = super::relation::untyped(vec![values], batch.num_rows())?;
            Ok(filter_record_batch(&values, &is_not_null(values.column(0))?)?)
        });
        let by = vec![(data_type, Default::default())];
        let sorted = values.sorted_by(by, |batch, _| Ok(batch.columns().to_vec()), None, work)?;
        let counts = work.each_anywhere(sorted.pieces, |piece, work| {
            let mut count = 0;
            sorted.run(piece, work, &mut |batch| {
                count += batch.num_rows();
                Ok(())
            })?;
            Ok(count)
        })?;
        let mut accumulator = self.function.create_accumulator()?;
        let Some(last) = counts.iter().sum::<usize>().checked_sub(1) else {
            return Ok(accumulator.evaluate()?);
        };
        let rank = self.fraction(rows)? * last as f64;
        let at = |rank: f64| value_at(&sorted, &counts, rank as usize, work);
        let pair = concat(&[&at(rank.floor())?, &at(rank.ceil())?])?;
        if self.name() == "median" {
            accumulator.update_batch(&[pair.slice(0, 1 + usize::from(rank.fract() > 0.0))])?;
            return Ok(accumulator.evaluate()?);
        }
        let floats = cast(&pair, &DataType::Float64)?;
        let [low, high] = [0, 1].map(|index| floats.as_primitive::<Float64Type>().value(index));
        // To the same six places as DataFusion, so that large and small groups agree.
        let weight = (rank.fract() * 1e6).floor() / 1e6;
        let value = if low == high { low } else { low + (high - low) * weight };
        Ok(ScalarValue::from(value).cast_to(pair.data_type())?)
    }

    fn fraction(&self, rows: &Relation) -> Result<f64> {
        let exprs = self.function.expressions();
        let Some(fraction) = exprs.get(1) else { return Ok(0.5) };
        let fraction =
            fraction.evaluate(&RecordBatch::new_empty(Arc::clone(&rows.schema)))?.into_array(1)?;
        let fraction = cast(&fraction, &DataType::Float64)?.as_primitive::<Float64Type>().value(0);
        let descending =
            self.function.order_bys().first().is_some_and(|key| key.options.descending);
        Ok(if descending { 1.0 - fraction } else { fraction })
    }
}

fn value_at(sorted: &Relation, counts: &[usize], mut rank: usize, work: &Work) -> Result<ArrayRef> {
    let mut piece = 0;
    while rank >= counts[piece] {
        rank -= counts[piece];
        piece += 1;
    }
    let mut found = None;
    sorted.run(piece, work, &mut |batch| {
        if found.is_none() && rank < batch.num_rows() {
            found = Some(batch.column(0).slice(rank, 1));
        }
        rank = rank.saturating_sub(batch.num_rows());
        Ok(())
    })?;
    found.ok_or_else(|| Error::internal("a sort lost rows"))
}
