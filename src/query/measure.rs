//! One aggregate function, and its value for each group of a loaded part.
//!
//! `FILTER`, `DISTINCT` and `ORDER BY` are done here, so DataFusion's accumulator sees plain rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, ListArray, RecordBatch, UInt32Array};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, filter_record_batch, take_arrays};
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Accumulator, EmitTo, Expr, GroupsAccumulator};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr, create_physical_sort_exprs};

use super::accumulators;
use super::builtin::is_builtin;
use super::exprs::evaluate_all;
use super::groups::{Groups, number_groups};
use super::order::{all_canonical, ordinals};
use super::quantile::Quantile;
use crate::error::Result;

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
    pub order: Vec<PhysicalSortExpr>,
    pub distinct: bool,
    /// Unless it is the caller's own function.
    builtin: bool,
    pub quantile: Option<Quantile>,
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
        let (params, builtin) = (call.params.clone(), is_builtin(&*call.func));
        let call = Expr::AggregateFunction(call);
        let lowered = LoweredAggregateBuilder::new(&call, input, input.as_arrow(), props, &context)
            .build()?;
        let (function, filter) = (lowered.aggregate, lowered.filter);
        let mut measure = Self { function, filter, order, distinct, builtin, quantile: None };
        measure.quantile = Quantile::new(measure.name(), &params, &measure.data_type())?;
        Ok(measure)
    }

    /// Of a built-in function. A caller's has none here, so that it is never taken for one.
    pub fn name(&self) -> &str {
        if self.builtin { self.function.fun().name() } else { "" }
    }

    pub fn data_type(&self) -> DataType {
        self.function.field().data_type().clone()
    }

    /// Whether partitions can each be summed up alone.
    pub fn is_mergeable(&self) -> bool {
        has_small_state(self.name()) && !self.distinct && self.order.is_empty()
    }

    /// Whether all groups' states are kept in columns. Sketches are too large for that, and
    /// DataFusion's `corr` in columns sums squares, which cancel.
    pub fn is_columnar(&self) -> bool {
        !self.name().starts_with("approx_")
            && self.name() != "corr"
            && self.function.groups_accumulator_supported()
    }

    pub fn accumulator(&self) -> Result<Box<dyn Accumulator>> {
        let ours = accumulators::single(self.name(), &self.data_type());
        Ok(ours.map_or_else(|| self.function.create_accumulator(), Ok)?)
    }

    pub fn groups_accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        let ours = accumulators::grouped(self.name(), &self.data_type());
        Ok(ours.map_or_else(|| self.function.create_groups_accumulator(), Ok)?)
    }

    pub fn arguments(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let arguments = evaluate_all(&self.function.expressions(), batch)?;
        let compares = matches!(self.name(), "min" | "max") || self.name().starts_with("approx_");
        if compares { all_canonical(&arguments) } else { Ok(arguments) }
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
        if let Some(quantile) = &self.quantile {
            let (values, mut own) = (ordinals(&arguments[0])?, Vec::new());
            let results = groups.ranges().map(|rows| {
                own.clear();
                own.extend(rows.filter(|&row| values.is_valid(row)).map(|row| values.value(row)));
                quantile.of(own.len(), |rank| Ok(*own.select_nth_unstable(rank).1))
            });
            return quantile.values(results.collect::<Result<_>>()?);
        }
        if self.is_columnar() {
            let numbers =
                groups.ranges().enumerate().flat_map(|(group, rows)| rows.map(move |_| group));
            let mut accumulator = self.groups_accumulator()?;
            // Without a filter, an accumulator takes it that every group has a row, and gives no
            // null.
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
            let mut accumulator = self.accumulator()?;
            if !rows.is_empty() {
                let slices: Vec<_> =
                    arguments.iter().map(|each| each.slice(rows.start, rows.len())).collect();
                accumulator.update_batch(&slices)?;
            }
            Ok(accumulator.evaluate()?)
        });
        Ok(ScalarValue::iter_to_array(values.collect::<Result<Vec<_>>>()?)?)
    }
}
