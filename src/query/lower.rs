//! Turns a logical plan into a relation, and runs the stages of whatever must see all of its input.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::new_null_array;
use datafusion::common::ScalarValue;
use datafusion::logical_expr as logical;
use datafusion::logical_expr::LogicalPlan;

use super::compile::{CompiledStep, Compiler, scalar_subqueries, scanned_columns};
use super::compiled::StepBinding;
use super::input::Input;
use super::keys::ExprKeys;
use super::relation::{Relation, Reuse};
use super::row_wise::RowWise;
use super::unnest::UnnestRows;
use crate::error::{Error, Result};
use crate::memory::system;
use crate::rows::untyped;
use crate::source::Partitioning;
use crate::task::Driver;
use crate::wire::InlineValue;

pub(crate) struct Lowering<'a> {
    compiler: &'a Compiler,
    pub(super) driver: &'a Driver,
    pub(super) partitioning: Partitioning,
    reuse: Reuse<'a>,
    /// The results of `CREATE TABLE … AS`, by the address of their input.
    computed: HashMap<*const Input, Relation>,
}

impl<'a> Lowering<'a> {
    pub fn new(
        compiler: &'a Compiler,
        driver: &'a Driver,
        partitioning: Partitioning,
        reuse: Reuse<'a>,
    ) -> Self {
        Self { compiler, driver, partitioning, reuse, computed: HashMap::new() }
    }

    /// `step` must be the plan's own and no copy, since other processes know it by its place there.
    pub fn relation(&mut self, step: &LogicalPlan) -> Result<Relation> {
        self.driver.context.cancel.check()?;
        if let LogicalPlan::TableScan(scan) = step
            && let Some(input) = Input::of(&scan.source)
            && let Some(plan) = input.plan_to_run()
        {
            return self.computed(input, plan)?.select(scanned_columns(scan));
        }
        let mut rows = match step {
            LogicalPlan::SubqueryAlias(alias) => self.relation(&alias.input),
            LogicalPlan::Subquery(subquery) => self.relation(&subquery.subquery),
            // Only the optimizer's barrier is one.
            LogicalPlan::Extension(barrier) => self.relation(barrier.node.inputs()[0]),
            LogicalPlan::Union(union) => self.union(union),
            LogicalPlan::EmptyRelation(empty) => {
                let (rows, fields) = (usize::from(empty.produce_one_row), empty.schema.fields());
                let columns = fields.iter().map(|field| new_null_array(field.data_type(), rows));
                Ok(Relation::of_batch(untyped(columns.collect(), rows)?))
            }
            LogicalPlan::Projection(select) if matches!(*select.input, LogicalPlan::Filter(_)) => {
                self.filtered_columns(step, &select.input)
            }
            _ => {
                let compiled = self.compile(step)?;
                let inputs = step.inputs().into_iter().map(|input| self.relation(input));
                let inputs = inputs.collect::<Result<_>>()?;
                self.apply(compiled, step, inputs)
            }
        }?;
        rows.row_wise.iter_mut().for_each(|row_wise| row_wise.step = Arc::new(step.clone()));
        Ok(rows)
    }

    /// Where `select` only chooses columns, those that `filter` alone reads are not copied.
    fn filtered_columns(&mut self, select: &LogicalPlan, filter: &LogicalPlan) -> Result<Relation> {
        let compiled = self.compile(select)?;
        let chosen = match &compiled {
            CompiledStep::Project(exprs) => exprs.passed_columns().map(|it| (it, &exprs.schema)),
            _ => None,
        };
        let Some((columns, schema)) = chosen else {
            let rows = self.relation(filter)?;
            return self.apply(compiled, select, vec![rows]);
        };
        let CompiledStep::Filter(predicate) = self.compile(filter)? else {
            return Err(Error::internal("a filter compiles to something else"));
        };
        let rows = self.relation(filter.inputs()[0])?;
        Ok(row_wise(rows, select, |rows| rows.filter_columns(predicate, columns, schema)))
    }

    /// Runs `step` over `rows`, in place of its own input.
    pub fn over(&mut self, step: &LogicalPlan, rows: Relation) -> Result<Relation> {
        let compiled = self.compile(step)?;
        self.apply(compiled, step, vec![rows])
    }

    pub(super) fn compile(&mut self, step: &LogicalPlan) -> Result<CompiledStep> {
        let subqueries = scalar_subqueries(step)?.into_iter().map(|plan| self.scalar(&plan));
        let subqueries = subqueries.collect::<Result<_>>()?;
        let binding = StepBinding {
            step: std::ptr::from_ref(step).addr(),
            subqueries,
            partitioning: self.partitioning,
        };
        self.compiler.compile(step, &Arc::new(binding))
    }

    pub(super) fn apply(
        &self,
        compiled: CompiledStep,
        step: &LogicalPlan,
        inputs: Vec<Relation>,
    ) -> Result<Relation> {
        let (driver, schema, mut inputs) = (self.driver, step.schema().inner(), inputs.into_iter());
        let mut input = || inputs.next().ok_or_else(|| Error::internal("a step lacks an input"));
        let reuse = self.reuse;
        let relation = match compiled {
            CompiledStep::Scan(scan) => {
                let mut rows = Relation::of_scan(schema, scan.clone());
                if let LogicalPlan::TableScan(own) = step {
                    let scans = vec![(Arc::clone(&own.source), scan)];
                    rows.row_wise = Some(RowWise { step: Arc::new(step.clone()), scans });
                }
                return Ok(rows);
            }
            CompiledStep::Values(list) => return Relation::of_values(list, driver),
            CompiledStep::Project(exprs) => {
                return Ok(row_wise(input()?, step, |rows| rows.project(exprs)));
            }
            CompiledStep::Filter(predicate) => {
                return Ok(row_wise(input()?, step, |rows| rows.filter(predicate)));
            }
            CompiledStep::Unnest(unnesting) => {
                let unnest = |input| UnnestRows { input, unnesting };
                return Ok(row_wise(input()?, step, |rows| rows.then(schema, unnest)));
            }
            CompiledStep::Sort { keys, fields, fetch } => {
                let sorted = reuse(input()?)?.sorted_by(
                    fields,
                    ExprKeys { exprs: keys, as_declared: true },
                    fetch,
                    driver,
                )?;
                fetch.into_iter().fold(sorted, |sorted, fetch| sorted.limit(0, Some(fetch as u64)))
            }
            CompiledStep::Join { join, is_null_aware } => {
                let (left, right) = (input()?, input()?);
                let (probe, build) = if join.build_first { (right, left) } else { (left, right) };
                match is_null_aware {
                    true => join.run_null_aware(probe, &build, driver)?,
                    false => join.run(probe, build, reuse, driver)?,
                }
            }
            CompiledStep::AsOf(join) => join.run(input()?, input()?, reuse, driver)?,
            CompiledStep::Limit { skip, fetch } => return Ok(input()?.limit(skip, fetch)),
            CompiledStep::Union => return Ok(Relation::concat(schema, inputs.collect())),
            CompiledStep::Aggregate { operands, aggregate, sets } => {
                let rows = reuse(row_wise(input()?, step, |rows| rows.project(operands)))?;
                match sets {
                    Some(sets) => aggregate.run_sets(sets, &rows, driver)?,
                    None => aggregate.run(rows, driver)?,
                }
            }
            CompiledStep::Window { operands, windows, output } => {
                let rows = reuse(row_wise(input()?, step, |rows| rows.project(operands)))?;
                windows
                    .into_iter()
                    .try_fold(rows, |rows, window| window.run(rows, driver))?
                    .select(output)?
            }
        };
        system::trim_heap();
        Ok(relation)
    }

    fn scalar(&mut self, plan: &LogicalPlan) -> Result<InlineValue> {
        let rows = self.relation(plan)?.head(2, self.driver)?;
        Ok(InlineValue(match rows.num_rows() {
            0 => ScalarValue::try_from(plan.schema().field(0).data_type())?,
            1 => ScalarValue::try_from_array(rows.column(0), 0)?,
            _ => {
                return Err(Error::data(
                    "a subquery that is used as a value gave more than one row",
                )
                .with_help("aggregate its rows, or add ORDER BY … LIMIT 1"));
            }
        }))
    }

    fn computed(&mut self, input: &Input, plan: &LogicalPlan) -> Result<Relation> {
        if let Some(rows) = self.computed.get(&std::ptr::from_ref(input)) {
            return Ok(rows.clone());
        }
        let rows = (self.reuse)(self.relation(plan)?)?;
        let _stage = self.driver.enter("storing a table");
        Ok(self.computed.entry(input).or_insert(rows.stored(self.driver)?).clone())
    }

    fn union(&mut self, union: &logical::Union) -> Result<Relation> {
        let (mut inputs, mut pinned) = (Vec::new(), 0);
        for input in &union.inputs {
            let mut input = self.relation(input)?;
            if pinned + input.pinned_bytes > 2 * self.driver.tuning().part_bytes {
                input = input.stored(self.driver)?;
            }
            pinned += input.pinned_bytes;
            inputs.push(input);
        }
        let scans = inputs.iter_mut().map(|input| Some(input.row_wise.take()?.scans));
        let scans = scans.collect::<Option<Vec<_>>>().map(|scans| scans.concat());
        let mut all = Relation::concat(union.schema.inner(), inputs);
        all.row_wise =
            scans.map(|scans| RowWise { step: Arc::new(LogicalPlan::Union(union.clone())), scans });
        Ok(all)
    }
}

/// Applies an operator of `step` that makes each partition from the same one of `rows`.
fn row_wise(
    mut rows: Relation,
    step: &LogicalPlan,
    operator: impl FnOnce(Relation) -> Relation,
) -> Relation {
    let scans = rows.row_wise.take().map(|row_wise| row_wise.scans);
    let mut rows = operator(rows);
    rows.row_wise = scans.map(|scans| RowWise { step: Arc::new(step.clone()), scans });
    rows
}
