//! One aggregate function: over the groups of a loaded part, or over one group of any size.
//!
//! `FILTER`, `DISTINCT` and `ORDER BY` are done here, so DataFusion's accumulator sees plain rows.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, ListArray, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, filter_record_batch, is_not_null, take_arrays};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Accumulator, EmitTo, Expr, GroupsAccumulator};
use datafusion::physical_expr::aggregate::{AggregateFunctionExpr, LoweredAggregateBuilder};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr, create_physical_sort_exprs};

use super::builtin::is_builtin;
use super::exprs::evaluate_all;
use super::groups::{Groups, number_groups};
use super::hash::Keys;
use super::order::{all_canonical, ordinals};
use super::quantile::Quantile;
use super::relation::untyped;
use super::{Relation, accumulators};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::rows::array_bytes;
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
fn has_small_state(name: &str) -> bool {
    MERGEABLE.contains(&name) || name.starts_with("regr_") || name.starts_with("approx_")
}

#[derive(Clone)]
pub(super) struct Measure {
    pub function: Arc<AggregateFunctionExpr>,
    filter: Option<Arc<dyn PhysicalExpr>>,
    order: Vec<PhysicalSortExpr>,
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

    /// Whether pieces can each be summed up alone.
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

    /// The value for all of `rows`, which may be many times the memory limit.
    pub fn of_all(&self, rows: &Relation, work: &Work) -> Result<ScalarValue> {
        let measure = self.clone();
        let mut rows = rows.clone().map(&rows.schema, move |batch, _| measure.filtered(batch));
        rows = match self.distinct {
            true => self.without_repeats(rows, work)?,
            false => rows.sorted(&self.order, work)?,
        };
        if let Some(quantile) = &self.quantile {
            return self.quantile_of(quantile, &rows, work);
        }
        let mut accumulator = self.accumulator()?;
        let mut memory = work.pool.nothing(Kind::Query);
        let what = format!("the {} of one group", self.function.fun().name());
        let (mut chunks, mut next_check, mut bytes, mut refusal) = (0, 0, 0, None);
        rows.run_all(work, &mut |batch| {
            let arguments = self.arguments(&batch)?;
            bytes += arguments.iter().map(array_bytes).sum::<usize>();
            // The rest is only measured, to name a limit that would do.
            if refusal.is_some() {
                return Ok(());
            }
            accumulator.update_batch(&arguments)?;
            chunks += 1;
            // Measuring walks the whole state, so it is done ever more seldom as that grows.
            if chunks >= next_check {
                next_check = chunks + chunks / 8;
                // The state, the value made from it, and the row that it is stored as.
                refusal = memory.cover(3 * accumulator.size(), &what).err();
            }
            Ok(())
        })?;
        if let Some(error) = refusal {
            return Err(work.pool.cure_for_value(error, bytes));
        }
        Ok(accumulator.evaluate()?)
    }

    /// The first row with each value, in the function's order and then in that of `rows`.
    fn without_repeats(&self, rows: Relation, work: &Work) -> Result<Relation> {
        let mut fields = rows.schema.fields().to_vec();
        let number = Column::new("number", fields.len());
        fields.push(Arc::new(Field::new(number.name(), DataType::UInt64, true)));
        let rows = rows.map(&Schema::new(fields), |batch, first| {
            let numbers = UInt64Array::from_iter_values(first..first + batch.num_rows() as u64);
            untyped([batch.columns(), &[Arc::new(numbers)]].concat(), batch.num_rows())
        });
        let by: Vec<_> =
            self.function.expressions().into_iter().map(PhysicalSortExpr::new_default).collect();
        let measure = self.clone();
        let sorted = rows.sorted(&[&by[..], &self.order].concat(), work)?;
        // Equal keys are never in different pieces of a sort, but a part of the key can be.
        let sorted = if self.order.is_empty() { sorted } else { sorted.into_one_piece() };
        let firsts = sorted.wrap(&rows.schema, move |sorted, piece, work, sink| {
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
        });
        if has_small_state(self.name()) || self.quantile.is_some() {
            return Ok(firsts);
        }
        firsts.sorted(
            &[&self.order[..], &[PhysicalSortExpr::new_default(Arc::new(number))]].concat(),
            work,
        )
    }

    /// Sorts the values and takes the one or two at the wanted rank.
    fn quantile_of(
        &self,
        quantile: &Quantile,
        rows: &Relation,
        work: &Work,
    ) -> Result<ScalarValue> {
        let exprs = self.function.expressions();
        let (value, data_type) = (Arc::clone(&exprs[0]), exprs[0].data_type(&rows.schema)?);
        let schema = Schema::new(vec![Field::new("", data_type.clone(), true)]);
        let values = rows.clone().map(&schema, move |batch, _| {
            let values = value.evaluate(&batch)?.into_array(batch.num_rows())?;
            let values = untyped(vec![values], batch.num_rows())?;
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
        let at = |rank| Ok(ordinals(&value_at(&sorted, &counts, rank, work)?)?.value(0));
        let result = quantile.values(vec![quantile.of(counts.iter().sum(), at)?])?;
        Ok(ScalarValue::try_from_array(&result, 0)?)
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
