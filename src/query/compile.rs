//! Compiles one step of a logical plan. No row is read, so every process gets the same result.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, NullEquality};
use datafusion::logical_expr as logical;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, SkipType};
use datafusion::physical_expr::create_physical_sort_exprs;

use super::aggregate::Aggregate;
use super::asof::AsOfJoin;
use super::asof_condition::AsOfTerms;
use super::asof_table::AsOfCondition;
use super::compiled::{Compiled, StepBinding, StepValue};
use super::exprs::{Exprs, Operands};
use super::grouping_sets::{Sets, keys_and_sets};
use super::inequalities;
use super::input::{Input, InputKind};
use super::join_output::{Join, JoinKind};
use super::join_table::{Condition, JoinFilter};
use super::measure::Measure;
use super::range_index::Inequalities;
use super::unnest::Unnesting;
use super::values::ValuesList;
use super::window::{Exclusion, Window, WindowCall};
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::rows::nullable;
use crate::source::{RowFilter, Scan};

#[derive(Clone)]
pub(crate) struct Compiler {
    pub props: ExecutionProps,
    pub seed: u64,
    pub pool: Arc<Pool>,
}

#[derive(Clone)]
pub(super) enum CompiledStep {
    Scan(Compiled<Box<dyn Scan>>),
    Values(Compiled<ValuesList>),
    Project(Compiled<Exprs>),
    Filter(Compiled<Exprs>),
    Unnest(Compiled<Unnesting>),
    Sort {
        keys: Compiled<Exprs>,
        fields: Vec<(DataType, SortOptions)>,
        fetch: Option<usize>,
    },
    Join {
        join: Join,
        is_null_aware: bool,
    },
    AsOf(AsOfJoin),
    Limit {
        skip: u64,
        fetch: Option<u64>,
    },
    Union,
    Aggregate {
        operands: Compiled<Exprs>,
        aggregate: Aggregate,
        sets: Option<Sets>,
    },
    /// `output` picks the input's columns and the results.
    Window {
        operands: Compiled<Exprs>,
        windows: Vec<Window>,
        output: Vec<usize>,
    },
}

/// The subqueries whose values a step must be bound to, in a fixed order.
pub(super) fn scalar_subqueries(step: &LogicalPlan) -> Result<Vec<Arc<LogicalPlan>>> {
    let mut found: Vec<Arc<LogicalPlan>> = Vec::new();
    if matches!(step, LogicalPlan::TableScan(_)) {
        return Ok(found);
    }
    step.apply_expressions(|expr| {
        expr.apply(|part| {
            match part {
                Expr::ScalarSubquery(own) if own.subquery.all_out_ref_exprs().is_empty() => {
                    found.push(Arc::clone(&own.subquery))
                }
                Expr::ScalarSubquery(_)
                | Expr::Exists(_)
                | Expr::InSubquery(_)
                | Expr::SetComparison(_) => {
                    return Err(misplaced_subquery().into());
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(found)
}

fn misplaced_subquery() -> Error {
    Error::spec(
        "a subquery like this cannot stand in an outer join's condition, a window or a sort",
    )
    .with_help("compute it as a column of a subquery in FROM, or write it as a join")
}

impl Compiler {
    /// Compiles `step` as another process did, for the values that a message refers to.
    #[cfg(feature = "cluster")]
    pub fn values_of(
        &self,
        step: &LogicalPlan,
        binding: &Arc<StepBinding>,
    ) -> Result<Vec<StepValue>> {
        let mut compiler = StepCompiler::new(self, step, binding)?;
        compiler.compile(step)?;
        Ok(compiler.values)
    }

    pub(super) fn compile(
        &self,
        step: &LogicalPlan,
        binding: &Arc<StepBinding>,
    ) -> Result<CompiledStep> {
        StepCompiler::new(self, step, binding)?.compile(step)
    }
}

struct StepCompiler<'a> {
    compiler: &'a Compiler,
    binding: &'a Arc<StepBinding>,
    subqueries: Vec<Arc<LogicalPlan>>,
    values: Vec<StepValue>,
}

impl<'a> StepCompiler<'a> {
    fn new(
        compiler: &'a Compiler,
        step: &LogicalPlan,
        binding: &'a Arc<StepBinding>,
    ) -> Result<Self> {
        Ok(Self { compiler, binding, subqueries: scalar_subqueries(step)?, values: Vec::new() })
    }

    fn keep<T: Send + Sync + 'static>(&mut self, value: T) -> Compiled<T> {
        Compiled::new(value, self.binding, &mut self.values)
    }

    fn compile(&mut self, step: &LogicalPlan) -> Result<CompiledStep> {
        Ok(match step {
            LogicalPlan::TableScan(scan) => self.scan(scan)?,
            LogicalPlan::Values(values) => {
                let rows =
                    values.values.iter().map(|row| self.bound(row)).collect::<Result<_>>()?;
                let (schema, props) =
                    (nullable(values.schema.inner()), self.compiler.props.clone());
                CompiledStep::Values(self.keep(ValuesList {
                    rows,
                    schema,
                    props,
                    seed: self.compiler.seed,
                }))
            }
            LogicalPlan::Projection(select) => {
                CompiledStep::Project(self.exprs(&select.expr, select.input.schema())?)
            }
            LogicalPlan::Filter(filter) => CompiledStep::Filter(
                self.exprs(std::slice::from_ref(&filter.predicate), filter.input.schema())?,
            ),
            LogicalPlan::Unnest(unnest) => CompiledStep::Unnest(self.keep(Unnesting::new(unnest))),
            LogicalPlan::Sort(sort) => self.sort(sort)?,
            LogicalPlan::Join(join) => match AsOfTerms::of(join) {
                Some(terms) => self.asof(terms?, join)?,
                None => self.join(join)?,
            },
            LogicalPlan::Limit(limit) => match (limit.get_skip_type()?, limit.get_fetch_type()?) {
                (SkipType::Literal(skip), FetchType::Literal(fetch)) => {
                    CompiledStep::Limit { skip: skip as u64, fetch: fetch.map(|it| it as u64) }
                }
                _ => return Err(Error::spec("LIMIT and OFFSET take a constant or a parameter")),
            },
            LogicalPlan::Union(_) => CompiledStep::Union,
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate)?,
            LogicalPlan::Window(window) => self.window(window)?,
            other => return Err(Error::spec(format!("not supported: {}", other.display()))),
        })
    }

    /// With each scalar subquery's value in its place.
    fn bound(&self, exprs: &[Expr]) -> Result<Vec<Expr>> {
        let value_of = |expr: Expr| {
            let Expr::ScalarSubquery(own) = &expr else { return Ok(Transformed::no(expr)) };
            let place = self.subqueries.iter().position(|it| Arc::ptr_eq(it, &own.subquery));
            let value = place.and_then(|place| self.binding.subqueries.get(place));
            let value = value.ok_or_else(|| Error::internal("a subquery has no value"))?;
            Ok(Transformed::yes(Expr::Literal(value.0.clone(), None)))
        };
        exprs.iter().map(|expr| Ok(expr.clone().transform_down(value_of).data()?)).collect()
    }

    fn exprs(&mut self, exprs: &[Expr], input: &DFSchema) -> Result<Compiled<Exprs>> {
        let Compiler { props, seed, pool } = self.compiler;
        Ok(self.keep(
            Exprs::compile(&self.bound(exprs)?, input, props)?.seeded(*seed, None).within(pool),
        ))
    }

    fn scan(&mut self, scan: &logical::TableScan) -> Result<CompiledStep> {
        let Some(InputKind::Table(table)) = Input::of(&scan.source).map(|input| &input.kind) else {
            return Err(Error::internal("a table is not ours"));
        };
        let filter = RowFilter { conditions: &scan.filters, props: &self.compiler.props };
        Ok(CompiledStep::Scan(self.keep(table.scan(
            &scanned_columns(scan),
            filter,
            self.binding.partitioning,
        )?)))
    }

    fn sort(&mut self, sort: &logical::Sort) -> Result<CompiledStep> {
        let exprs: Vec<_> = sort.expr.iter().map(|key| key.expr.clone()).collect();
        let keys = self.exprs(&exprs, sort.input.schema())?;
        let fields = keys.schema.fields().iter().zip(&sort.expr).map(|(field, key)| {
            (
                field.data_type().clone(),
                SortOptions { descending: !key.asc, nulls_first: key.nulls_first },
            )
        });
        Ok(CompiledStep::Sort { fields: fields.collect(), keys, fetch: sort.fetch })
    }

    fn join(&mut self, join: &logical::Join) -> Result<CompiledStep> {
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
        if filter.chain([&condition.probe_keys, &condition.build_keys]).any(|it| it.is_random()) {
            return Err(Error::spec("random() cannot stand in a join's condition")
                .with_help("draw it in a subquery, as a column, and join on that"));
        }
        let (output, keeps_right) = match join.join_type {
            JoinType::Inner => (JoinKind::Inner, false),
            JoinType::Full => (JoinKind::Full, false),
            JoinType::Left => (JoinKind::Outer, false),
            JoinType::Right => (JoinKind::Outer, true),
            JoinType::LeftSemi => (JoinKind::Semi, false),
            JoinType::RightSemi => (JoinKind::Semi, true),
            JoinType::LeftAnti => (JoinKind::Anti, false),
            JoinType::RightAnti => (JoinKind::Anti, true),
            JoinType::LeftMark => (JoinKind::Mark, false),
            JoinType::RightMark => (JoinKind::Mark, true),
        };
        let condition = if keeps_right { condition.swapped() } else { condition };
        let (schema, is_null_aware) = (nullable(join.schema.inner()), join.null_aware);
        Ok(CompiledStep::Join {
            join: Join { output, condition, build_first: keeps_right, schema },
            is_null_aware,
        })
    }

    fn asof(&mut self, terms: AsOfTerms, join: &logical::Join) -> Result<CompiledStep> {
        if join.join_type != JoinType::Left || !join.on.is_empty() {
            return Err(Error::internal("the optimizer has changed an as-of join"));
        }
        let (left, right) = (join.left.schema(), join.right.schema());
        let (probe, build, nulls_match): (Vec<_>, Vec<_>, _) = terms.keys.into_iter().collect();
        let (probe_keys, build_keys) = (self.exprs(&probe, left)?, self.exprs(&build, right)?);
        let (probe, build, test) = terms.time;
        let time = Inequalities {
            probe: self.exprs(&[probe], left)?,
            build: self.exprs(&[build], right)?,
            tests: vec![test],
        };
        let condition = AsOfCondition { probe_keys, build_keys, nulls_match, time };
        Ok(CompiledStep::AsOf(AsOfJoin { condition, schema: nullable(join.schema.inner()) }))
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

    fn join_filter(&mut self, filter: &Expr, join: &logical::Join) -> Result<JoinFilter> {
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
        Ok(JoinFilter { predicate: self.exprs(std::slice::from_ref(filter), &schema)?, columns })
    }

    /// Also gives their schema.
    fn operands(
        &mut self,
        operands: &Operands,
        input: &LogicalPlan,
    ) -> Result<(Compiled<Exprs>, DFSchema)> {
        let exprs = self.exprs(&operands.exprs, input.schema())?;
        let schema = DFSchema::try_from(Arc::clone(&exprs.schema))?;
        Ok((exprs, schema))
    }

    fn aggregate(&mut self, plan: &logical::Aggregate) -> Result<CompiledStep> {
        let mut operands = Operands::default();
        let (key_exprs, sets) = keys_and_sets(&plan.group_expr)?;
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
        let (operands, schema) = self.operands(&operands, &plan.input)?;
        let props = &self.compiler.props;
        let measures =
            calls.into_iter().map(|call| Ok(self.keep(Measure::new(call, &schema, props)?)));
        let (measures, schema) = (measures.collect::<Result<_>>()?, nullable(plan.schema.inner()));
        Ok(CompiledStep::Aggregate {
            operands,
            aggregate: Aggregate { keys, measures, schema },
            sets,
        })
    }

    fn window(&mut self, plan: &logical::Window) -> Result<CompiledStep> {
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
            let keys = params.partition_by.iter().filter(|key| Exclusion::of_expr(key).is_none());
            let keys: Vec<_> = keys.map(|key| operands.index(key)).collect();
            operands.replace_all(&mut params.args, &mut params.filter, &mut params.order_by);
            calls.push((keys, *call));
        }
        let (operands, schema) = self.operands(&operands, &plan.input)?;
        let (props, planning) = (&self.compiler.props, PhysicalPlanningContext::default());
        let mut windows = Vec::new();
        for alike in calls.chunk_by(|a, b| a.0 == b.0 && a.1.params.order_by == b.1.params.order_by)
        {
            let order =
                create_physical_sort_exprs(&alike[0].1.params.order_by, &schema, props, &planning)?;
            let mut functions = Vec::new();
            for (_, call) in alike {
                let function =
                    WindowCall::new(call.clone(), &schema, props, |measure| self.keep(measure))?;
                functions.push(self.keep(function));
            }
            windows.push(Window { keys: alike[0].0.clone(), order: self.keep(order), functions });
        }
        output.extend((schema.fields().len()..).take(calls.len()));
        Ok(CompiledStep::Window { operands, windows, output })
    }
}

pub(super) fn scanned_columns(scan: &logical::TableScan) -> Vec<usize> {
    scan.projection.clone().unwrap_or_else(|| (0..scan.source.schema().fields().len()).collect())
}
