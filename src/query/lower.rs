//! Turns a logical plan into a relation. Whatever must see all of its input runs here.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt64Array, new_null_array};
use arrow::compute::{SortOptions, concat};
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType, NullEquality, ScalarValue};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    self as logical, Expr, FetchType, GroupingSet, LogicalPlan, SkipType,
};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr, create_physical_sort_exprs};

use super::aggregate::{Aggregate, expand_sets, set_id};
use super::exprs::Operands;
use super::groups::Groups;
use super::join::{Join, Output};
use super::join_table::{Condition, Filter};
use super::measure::Measure;
use super::range_index::Inequalities;
use super::relation::{nullable, untyped};
use super::window::{Function, Window};
use super::{Exprs, Input, InputKind, Relation, batch_of, inequalities};
use crate::error::{Error, Result};
use crate::memory::system;
use crate::source::Cut;
use crate::work::Work;

pub(crate) struct Lowering<'a> {
    work: &'a Work,
    props: &'a ExecutionProps,
    seed: u64,
    cut: Cut,
    /// The results of `CREATE TABLE … AS`, by the address of their input.
    computed: HashMap<*const Input, Relation>,
}

impl<'a> Lowering<'a> {
    pub fn new(work: &'a Work, props: &'a ExecutionProps, seed: u64, cut: Cut) -> Self {
        Self { work, props, seed, cut, computed: HashMap::new() }
    }

    pub fn relation(&mut self, plan: &LogicalPlan) -> Result<Relation> {
        self.work.check()?;
        let schema = plan.schema().as_arrow();
        let relation = match plan {
            LogicalPlan::TableScan(scan) => return self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => return self.relation(&alias.input),
            LogicalPlan::Subquery(subquery) => return self.relation(&subquery.subquery),
            // Only the optimizer's barrier is one.
            LogicalPlan::Extension(barrier) => return self.relation(barrier.node.inputs()[0]),
            LogicalPlan::Projection(projection) => {
                let exprs = self.exprs(&projection.expr, projection.input.schema())?;
                return Ok(self.relation(&projection.input)?.project(exprs));
            }
            LogicalPlan::Filter(filter) => {
                let predicate =
                    self.exprs(std::slice::from_ref(&filter.predicate), filter.input.schema())?;
                return Ok(self.relation(&filter.input)?.filter(predicate));
            }
            LogicalPlan::Unnest(unnest) => {
                return Ok(super::unnest::unnest(self.relation(&unnest.input)?, unnest));
            }
            LogicalPlan::Limit(limit) => return self.limit(limit),
            LogicalPlan::Values(values) => return self.values(values),
            LogicalPlan::EmptyRelation(empty) => {
                let rows = usize::from(empty.produce_one_row);
                let columns =
                    schema.fields().iter().map(|field| new_null_array(field.data_type(), rows));
                return Ok(Relation::of_batch(untyped(columns.collect(), rows)?));
            }
            LogicalPlan::Union(union) => self.union(union)?,
            LogicalPlan::Sort(sort) => self.sort(sort)?,
            LogicalPlan::Join(join) => self.join(join)?,
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate)?,
            LogicalPlan::Window(window) => self.window(window)?,
            other => return Err(Error::spec(format!("not supported: {}", other.display()))),
        };
        system::trim_heap();
        Ok(relation)
    }

    fn exprs(&mut self, exprs: &[Expr], input: &DFSchema) -> Result<Exprs> {
        let exprs = exprs
            .iter()
            .map(|expr| self.run_subqueries(expr.clone()))
            .collect::<Result<Vec<_>>>()?;
        Ok(Exprs::compile(&exprs, input, self.props)?
            .seeded(self.seed, None)
            .within(&self.work.pool))
    }

    /// Replaces each scalar subquery with its value.
    fn run_subqueries(&mut self, expr: Expr) -> Result<Expr> {
        let replaced = expr.transform_down(|expr| match &expr {
            Expr::ScalarSubquery(subquery) if subquery.subquery.all_out_ref_exprs().is_empty() => {
                Ok(Transformed::yes(Expr::Literal(self.scalar(&subquery.subquery)?, None)))
            }
            Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_) | Expr::SetComparison(_) => {
                Err(Error::spec("a subquery like this cannot stand in an outer join's condition, a window or a sort")
                    .with_help("compute it as a column of a subquery in FROM, or write it as a join")
                    .into())
            }
            _ => Ok(Transformed::no(expr)),
        });
        Ok(replaced.data()?)
    }

    fn scalar(&mut self, plan: &LogicalPlan) -> Result<ScalarValue> {
        let mut found = None;
        self.relation(plan)?.run_all(self.work, &mut |batch| {
            if found.replace(ScalarValue::try_from_array(batch.column(0), 0)?).is_some()
                || batch.num_rows() > 1
            {
                return Err(Error::data(
                    "a subquery that is used as a value gave more than one row",
                )
                .with_help("aggregate its rows, or add ORDER BY … LIMIT 1"));
            }
            Ok(())
        })?;
        found.map_or_else(|| Ok(ScalarValue::try_from(plan.schema().field(0).data_type())?), Ok)
    }

    fn scan(&mut self, scan: &logical::TableScan) -> Result<Relation> {
        let input =
            Input::of(&scan.source).ok_or_else(|| Error::internal("a table is not ours"))?;
        let schema = scan.source.schema();
        let columns =
            scan.projection.clone().unwrap_or_else(|| (0..schema.fields().len()).collect());
        let (Cut::Whole { stored_bytes: piece_bytes } | Cut::Slices { decoded_bytes: piece_bytes }) =
            self.cut;
        let rows = match &input.kind {
            InputKind::Files(table) => {
                let files = table.scan(&columns, scan_filter(scan, self.props), self.cut)?;
                let (pieces, bytes) = (files.pieces(), files.estimated_bytes());
                Relation::new(
                    &schema.project(&columns)?,
                    pieces,
                    bytes,
                    move |piece, work, sink| {
                        files.open(piece, work)?.try_for_each(|batch| sink(batch?))
                    },
                )
            }
            InputKind::Memory(table) => table.relation(&columns, piece_bytes)?,
            InputKind::Series(series) => series.relation(piece_bytes).select(columns)?,
            InputKind::View(plan) | InputKind::Computed { optimized: plan, .. } => {
                if !self.computed.contains_key(&(input as _)) {
                    let rows = self.relation(plan)?;
                    let _stage = self.work.monitor.enter("storing a table");
                    self.computed.insert(input, rows.stored(self.work)?);
                }
                self.computed[&(input as _)].clone().select(columns)?
            }
        };
        Ok(rows.counted())
    }

    fn limit(&mut self, limit: &logical::Limit) -> Result<Relation> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return Err(Error::spec("LIMIT and OFFSET take a constant or a parameter"));
        };
        Ok(self.relation(&limit.input)?.limit(skip as u64, fetch.map(|fetch| fetch as u64)))
    }

    fn values(&mut self, values: &logical::Values) -> Result<Relation> {
        let (schema, nothing) = (nullable(values.schema.as_arrow()), untyped(Vec::new(), 1)?);
        let mut rows = Vec::new();
        for row in &values.values {
            rows.push(batch_of(
                &schema,
                self.exprs(row, &DFSchema::empty())?.columns(&nothing, 0..)?,
                1,
            )?);
        }
        let column = |index| {
            concat(&rows.iter().map(|row| row.column(index).as_ref()).collect::<Vec<&dyn Array>>())
        };
        let columns = (0..schema.fields().len()).map(column).collect::<Result<_, _>>()?;
        Ok(Relation::of_batch(batch_of(&schema, columns, rows.len())?))
    }

    fn union(&mut self, union: &logical::Union) -> Result<Relation> {
        let (mut inputs, mut pinned) = (Vec::new(), 0);
        for input in &union.inputs {
            let mut input = self.relation(input)?;
            if pinned + input.pinned_bytes > 2 * self.work.tuning.part_bytes {
                input = input.stored(self.work)?;
            }
            pinned += input.pinned_bytes;
            inputs.push(input);
        }
        Ok(Relation::concat(union.schema.as_arrow(), inputs))
    }

    fn sort(&mut self, sort: &logical::Sort) -> Result<Relation> {
        let exprs: Vec<_> = sort.expr.iter().map(|key| key.expr.clone()).collect();
        let keys = self.exprs(&exprs, sort.input.schema())?;
        let fields = keys.schema.fields().iter().zip(&sort.expr).map(|(field, key)| {
            (
                field.data_type().clone(),
                SortOptions { descending: !key.asc, nulls_first: key.nulls_first },
            )
        });
        let evaluate = |batch: &_, first| Ok(keys.evaluate(batch, first..)?.columns().to_vec());
        let sorted = self.relation(&sort.input)?.sorted_by(
            fields.collect(),
            evaluate,
            sort.fetch,
            self.work,
        )?;
        Ok(match sort.fetch {
            Some(fetch) => sorted.limit(0, Some(fetch as u64)),
            None => sorted,
        })
    }

    fn join(&mut self, join: &logical::Join) -> Result<Relation> {
        let (left_keys, right_keys): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
        let condition = Condition {
            probe_keys: self.exprs(&left_keys, join.left.schema())?,
            build_keys: self.exprs(&right_keys, join.right.schema())?,
            nulls_match: join.null_equality == NullEquality::NullEqualsNull,
            filter: join
                .filter
                .as_ref()
                .map(|filter| self.join_filter(filter, join))
                .transpose()?,
            inequalities: self.inequalities(join)?,
        };
        let filter = condition.filter.iter().map(|filter| &filter.predicate);
        if filter.chain([&condition.probe_keys, &condition.build_keys]).any(Exprs::is_random) {
            return Err(Error::spec("random() cannot stand in a join's condition")
                .with_help("draw it in a subquery, as a column, and join on that"));
        }
        let (output, keeps_right) = match join.join_type {
            JoinType::Inner => (Output::Inner, false),
            JoinType::Full => (Output::Full, false),
            JoinType::Left => (Output::Outer, false),
            JoinType::Right => (Output::Outer, true),
            JoinType::LeftSemi => (Output::Semi, false),
            JoinType::RightSemi => (Output::Semi, true),
            JoinType::LeftAnti => (Output::Anti, false),
            JoinType::RightAnti => (Output::Anti, true),
            JoinType::LeftMark => (Output::Mark, false),
            JoinType::RightMark => (Output::Mark, true),
        };
        let (left, right) = (self.relation(&join.left)?, self.relation(&join.right)?);
        let (probe, build, condition) = match keeps_right {
            true => (right, left, condition.swapped()),
            false => (left, right, condition),
        };
        let operator = Join {
            output,
            condition,
            build_first: keeps_right,
            schema: nullable(join.schema.as_arrow()),
        };
        match join.null_aware {
            true => operator.run_null_aware(probe, &build, self.work),
            false => operator.run(probe, build, self.work),
        }
    }

    fn inequalities(&mut self, join: &logical::Join) -> Result<Option<Inequalities>> {
        let (left, right) = (join.left.schema(), join.right.schema());
        let found = join.filter.iter().flat_map(|filter| inequalities::find(filter, left, right));
        let (probe, build, tests): (Vec<_>, Vec<_>, Vec<_>) = found.collect();
        if tests.is_empty() {
            return Ok(None);
        }
        Ok(Some(Inequalities {
            probe: self.exprs(&probe, left)?,
            build: self.exprs(&build, right)?,
            tests,
        }))
    }

    fn join_filter(&mut self, filter: &Expr, join: &logical::Join) -> Result<Filter> {
        let mut read: Vec<&Column> = filter.column_refs().into_iter().collect();
        read.sort();
        let (mut columns, mut fields) = (Vec::new(), Vec::new());
        for column in read {
            let on_right = !join.left.schema().has_column(column);
            let side = if on_right { &join.right } else { &join.left }.schema();
            let index = side.index_of_column(column)?;
            let (qualifier, field) = side.qualified_field(index);
            columns.push((on_right, index));
            fields.push((qualifier.cloned(), Arc::clone(field)));
        }
        let schema = DFSchema::new_with_metadata(fields, HashMap::new())?;
        Ok(Filter { predicate: self.exprs(std::slice::from_ref(filter), &schema)?, columns })
    }

    /// Computes `operands` from `input`, and gives their schema too.
    fn operands(
        &mut self,
        operands: &Operands,
        input: &LogicalPlan,
    ) -> Result<(Relation, Arc<DFSchema>)> {
        let exprs = self.exprs(&operands.exprs, input.schema())?;
        let schema = Arc::new(DFSchema::try_from(Arc::clone(&exprs.schema))?);
        Ok((self.relation(input)?.project(exprs), schema))
    }

    fn aggregate(&mut self, plan: &logical::Aggregate) -> Result<Relation> {
        let mut operands = Operands::default();
        let (key_exprs, sets) = grouping_sets(&plan.group_expr)?;
        let keys: Vec<_> =
            key_exprs.iter().map(|key| operands.index(&key.clone().unalias())).collect();
        let mut calls = Vec::new();
        for expr in &plan.aggr_expr {
            let Expr::AggregateFunction(mut call) = expr.clone().unalias_nested().data else {
                return Err(Error::internal(format!("{expr} is not an aggregate")));
            };
            let params = &mut call.params;
            operands.replace_all(&mut params.args, &mut params.filter, &mut params.order_by);
            calls.push(call);
        }
        let (input, schema) = self.operands(&operands, &plan.input)?;
        let measures = calls
            .into_iter()
            .map(|call| Measure::new(call, &schema, self.props))
            .collect::<Result<_>>()?;
        let aggregate = Aggregate { keys, measures, schema: nullable(plan.schema.as_arrow()) };
        let Some(sets) = sets else { return aggregate.run(input, self.work) };

        let input = input.stored(self.work)?;
        if input.pieces == 0 {
            return totals_of_nothing(&aggregate, &input.schema, &sets);
        }
        let width = input.schema.fields().len();
        let keys = (width..=width + aggregate.keys.len()).collect();
        let expanded = expand_sets(input, aggregate.keys.clone(), sets);
        Aggregate { keys, ..aggregate }.run(expanded, self.work)
    }

    fn window(&mut self, plan: &logical::Window) -> Result<Relation> {
        let mut operands = Operands::default();
        let mut output: Vec<_> = plan
            .input
            .schema()
            .columns()
            .into_iter()
            .map(|column| operands.index(&Expr::Column(column)))
            .collect();
        let mut calls = Vec::new();
        for expr in &plan.window_expr {
            let Expr::WindowFunction(mut call) = expr.clone().unalias_nested().data else {
                return Err(Error::internal(format!("{expr} is not a window function")));
            };
            let params = &mut call.params;
            let keys: Vec<_> = params.partition_by.iter().map(|key| operands.index(key)).collect();
            operands.replace_all(&mut params.args, &mut params.filter, &mut params.order_by);
            calls.push((keys, *call));
        }
        let (mut rows, schema) = self.operands(&operands, &plan.input)?;
        let context = PhysicalPlanningContext::default();
        for alike in calls.chunk_by(|a, b| a.0 == b.0 && a.1.params.order_by == b.1.params.order_by)
        {
            let order = &alike[0].1.params.order_by;
            let functions =
                alike.iter().map(|(_, call)| Function::new(call.clone(), &schema, self.props));
            let window = Window {
                keys: alike[0].0.clone(),
                order: create_physical_sort_exprs(order, &schema, self.props, &context)?,
                functions: functions.collect::<Result<_>>()?,
            };
            output.extend((rows.schema.fields().len()..).take(alike.len()));
            rows = window.run(rows, self.work)?;
        }
        rows.select(output)
    }
}

/// What a scan's files may be skipped by. A filter that cannot be planned here is only not used.
pub(crate) fn scan_filter(
    scan: &logical::TableScan,
    props: &ExecutionProps,
) -> Option<Arc<dyn PhysicalExpr>> {
    let filter = conjunction(scan.filters.iter().cloned().map(unnormalize_col))?;
    let whole = DFSchema::try_from(scan.source.schema()).ok()?;
    create_physical_expr(&filter, &whole, props, &PhysicalPlanningContext::default()).ok()
}

impl Relation {
    /// Shows the rows that pass as progress.
    fn counted(self) -> Self {
        self.clone().wrap(&self.schema, |rows, piece, work, sink| {
            rows.run(piece, work, &mut |batch| {
                work.monitor.add_rows(batch.num_rows());
                sink(batch)
            })
        })
    }
}

type Sets = Vec<Vec<bool>>;

/// The keys and, for grouping sets, which of them each set includes.
fn grouping_sets(exprs: &[Expr]) -> Result<(Vec<Expr>, Option<Sets>)> {
    const MAX_CUBE_KEYS: usize = 12;
    let [Expr::GroupingSet(grouping)] = exprs else { return Ok((exprs.to_vec(), None)) };
    let keys: Vec<Expr> = grouping.distinct_expr().into_iter().cloned().collect();
    let sets: Vec<Vec<&Expr>> = match grouping {
        GroupingSet::GroupingSets(sets) => sets.iter().map(|set| set.iter().collect()).collect(),
        GroupingSet::Rollup(all) => {
            (0..=all.len()).map(|len| all[..len].iter().collect()).collect()
        }
        GroupingSet::Cube(all) if all.len() <= MAX_CUBE_KEYS => (0..1usize << all.len())
            .map(|bits| {
                all.iter()
                    .enumerate()
                    .filter(|(at, _)| bits >> at & 1 == 1)
                    .map(|(_, key)| key)
                    .collect()
            })
            .collect(),
        GroupingSet::Cube(_) => {
            return Err(Error::spec(format!("CUBE takes at most {MAX_CUBE_KEYS} keys")));
        }
    };
    if keys.len() > 48 {
        return Err(Error::spec("grouping sets take at most 48 keys"));
    }
    let sets = sets.iter().map(|set| keys.iter().map(|key| set.contains(&key)).collect()).collect();
    Ok((keys, Some(sets)))
}

/// With no input, each grouping set that has no keys still gives its one row.
fn totals_of_nothing(aggregate: &Aggregate, input: &SchemaRef, sets: &Sets) -> Result<Relation> {
    let (nothing, (groups, _)) =
        (arrow::array::RecordBatch::new_empty(Arc::clone(input)), Groups::new(&[], 0)?);
    let mut totals = Vec::new();
    for index in (0..sets.len()).filter(|&index| !sets[index].contains(&true)) {
        let mut columns: Vec<ArrayRef> = aggregate
            .keys
            .iter()
            .map(|&key| new_null_array(input.field(key).data_type(), 1))
            .collect();
        columns.push(Arc::new(UInt64Array::from_value(set_id(sets, index), 1)));
        for measure in &aggregate.measures {
            columns.push(measure.of_groups(&nothing, &groups)?);
        }
        totals.push(Relation::of_batch(untyped(columns, 1)?));
    }
    Ok(Relation::concat(&aggregate.schema, totals))
}
