//! An aggregate over one group, which may be many times the memory limit.

use arrow::compute::{filter_record_batch, is_not_null};
use datafusion::common::ScalarValue;
use datafusion::physical_expr::PhysicalSortExpr;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::hash::Keys;
use super::keys::SortKey;
use super::measure::{Measure, has_small_state};
use super::order::ordinals;
use super::quantile::Quantile;
use super::relation::{Flow, Operator, Relation, Sink};
use crate::error::Result;
use crate::memory::Kind;
use crate::rows::{array_bytes, schema_of, untyped};
use crate::task::{Driver, Stage, TaskContext, register_stage};
use crate::wire::InlineValue;

pub(super) fn aggregate_all(
    measure: &Compiled<Measure>,
    rows: &Relation,
    driver: &Driver,
) -> Result<ScalarValue> {
    let rows = rows.clone().pipe(|input| ApplyFilterClause { input, measure: measure.clone() });
    let order = SortKey::of_operands(&measure.order)?;
    let input = match measure.distinct {
        true => without_repeats(measure, &order, rows, driver)?,
        false => rows.sorted(&order, driver)?,
    };
    match &measure.quantile {
        Some(quantile) => quantile_of(measure, quantile, input, driver),
        None => Ok(driver.run_one(&Accumulate { input, measure: measure.clone() })?.0),
    }
}

/// The first row with each value, in the function's order and then in that of `rows`.
fn without_repeats(
    measure: &Compiled<Measure>,
    order: &[SortKey],
    rows: Relation,
    driver: &Driver,
) -> Result<Relation> {
    let number = SortKey::ascending(rows.schema.fields().len());
    let arguments = measure.function.expressions().into_iter().map(PhysicalSortExpr::new_default);
    let by = SortKey::of_operands(&arguments.collect::<Vec<_>>())?;
    let sorted = rows.numbered(0).sorted(&[&by, order].concat(), driver)?;
    // Equal keys are never in different partitions of a sort, but a part of the key can be.
    let sorted =
        if order.is_empty() && !by.is_empty() { sorted } else { sorted.into_one_partition() };
    let firsts = sorted.pipe(|input| FirstOfEach { input, measure: measure.clone() });
    if has_small_state(measure.name()) || measure.quantile.is_some() {
        return Ok(firsts);
    }
    firsts.sorted(&[order, &[number]].concat(), driver)
}

/// Sorts the values and takes the one or two at the wanted rank.
fn quantile_of(
    measure: &Compiled<Measure>,
    quantile: &Quantile,
    rows: Relation,
    driver: &Driver,
) -> Result<ScalarValue> {
    let schema = schema_of([("", measure.function.expressions()[0].data_type(&rows.schema)?)]);
    let values = rows.then(&schema, |input| FirstArgument { input, measure: measure.clone() });
    let sorted = values.sorted(&[SortKey::ascending(0)], driver)?;
    let counts = driver.run(&CountRows { input: sorted.clone() })?;
    let at = |mut rank: usize| {
        let mut partition = 0;
        while rank >= counts[partition] {
            rank -= counts[partition];
            partition += 1;
        }
        let own = sorted.clone().coalesce(partition..partition + 1);
        Ok(ordinals(own.limit(rank as u64, None).head(1, driver)?.column(0))?.value(0))
    };
    let result = quantile.values(vec![quantile.of(counts.iter().sum(), at)?])?;
    Ok(ScalarValue::try_from_array(&result, 0)?)
}

#[derive(Deserialize, Serialize)]
struct ApplyFilterClause {
    input: Relation,
    measure: Compiled<Measure>,
}

#[typetag::serde]
impl Operator for ApplyFilterClause {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| sink(self.measure.filtered(batch)?))
    }
}

/// Drops each row whose arguments are those of the row before.
#[derive(Deserialize, Serialize)]
struct FirstOfEach {
    input: Relation,
    measure: Compiled<Measure>,
}

#[typetag::serde]
impl Operator for FirstOfEach {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let mut previous: Option<(Keys, usize)> = None;
        self.input.run(partition, context, &mut |batch| {
            let keys = Keys::new(self.measure.arguments(&batch)?)?;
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
    }
}

/// Without its nulls.
#[derive(Deserialize, Serialize)]
struct FirstArgument {
    input: Relation,
    measure: Compiled<Measure>,
}

#[typetag::serde]
impl Operator for FirstArgument {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let value = &self.measure.function.expressions()[0];
        self.input.run(partition, context, &mut |batch| {
            let values = untyped(
                vec![value.evaluate(&batch)?.into_array(batch.num_rows())?],
                batch.num_rows(),
            )?;
            sink(filter_record_batch(&values, &is_not_null(values.column(0))?)?)
        })
    }
}

#[derive(Deserialize, Serialize)]
struct CountRows {
    input: Relation,
}

register_stage!(CountRows);

impl Stage for CountRows {
    type Output = usize;

    fn tasks(&self) -> usize {
        self.input.partitions
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let mut count = 0;
        self.input.read(task, context, |batch| {
            count += batch.num_rows();
            Ok(())
        })?;
        Ok(count)
    }
}

#[derive(Deserialize, Serialize)]
struct Accumulate {
    input: Relation,
    measure: Compiled<Measure>,
}

register_stage!(Accumulate);

impl Stage for Accumulate {
    type Output = InlineValue;

    fn tasks(&self) -> usize {
        1
    }

    fn run(&self, _: usize, context: &TaskContext) -> Result<Self::Output> {
        let mut accumulator = self.measure.accumulator()?;
        let mut memory = context.pool.nothing(Kind::Query);
        let what = format!("the {} of one group", self.measure.function.fun().name());
        let (mut chunks, mut next_check, mut bytes, mut refusal) = (0, 0, 0, None);
        self.input.read_all(context, |batch| {
            let arguments = self.measure.arguments(&batch)?;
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
            return Err(context.pool.cure_for_value(error, bytes));
        }
        Ok(InlineValue(accumulator.evaluate()?))
    }
}
