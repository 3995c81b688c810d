//! Moves late calls out of views, CTEs and unions into the final select list, where the cut finds
//! them.
//!
//! That is done for a column that every step above only passes on. On the way up it keeps its name
//! and its place, and holds a struct of the call's arguments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, ScalarValue};
use datafusion::functions::core::expr_fn::{get_field, named_struct};
use datafusion::logical_expr::{Case, Expr, ExprSchemable, LogicalPlan, Projection, Union, lit};

use super::cut::{collect_early, contains, rename};
use crate::error::Result;
use crate::functions::is_late;
use crate::query::random_site;
use crate::random::mix;
use crate::snapshot::has_length;
use crate::spec::FIRST_HIDDEN_SITE;

const ARGUMENT: &str = "argument";

/// What a column was, from the struct that it now is.
#[derive(Clone, PartialEq)]
struct Deferred {
    /// Over columns that have the names of the struct's fields.
    expr: Expr,
    arguments: Vec<DataType>,
}

/// A plan, and those of its columns that are now structs of arguments.
type Carrying = Option<(LogicalPlan, BTreeMap<usize, Deferred>)>;

/// `None` if there is nothing to move. The output column `sampled` is wanted before the snapshot,
/// and so is `bucketed`, unless the length of an argument can stand for its own.
pub(super) fn defer(
    plan: &LogicalPlan,
    [sampled, bucketed]: [Option<usize>; 2],
) -> Result<Option<LogicalPlan>> {
    let select = match plan {
        LogicalPlan::Projection(select) if !super::cut::only_drops_sort_keys(select) => {
            select.clone()
        }
        LogicalPlan::Projection(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => {
            let (input, columns) = (plan.inputs()[0], plan.schema().columns());
            let below =
                |output: Option<usize>| input.schema().maybe_index_of_column(&columns[output?]);
            let input = defer(input, [sampled, bucketed].map(below))?;
            return input.map(|input| with_inputs(plan, vec![Some(input)])).transpose();
        }
        _ => Projection::try_new(columns_of(plan.schema()), Arc::new(plan.clone()))?,
    };
    let source =
        |output: Option<usize>| passed_column(&select.expr[output?], select.input.schema());
    let all = (0..select.expr.len()).filter(|&output| Some(output) != sampled).collect();
    let mut passed = passed_columns(&select, &all);
    let mut carrying = carry(&select.input, &passed)?;
    if let (Some((_, deferred)), Some(column)) = (&carrying, source(bucketed))
        && deferred.get(&column).is_some_and(|it| !it.arguments.iter().any(has_length))
    {
        passed.remove(&column);
        carrying = carry(&select.input, &passed)?;
    }
    let Some((input, deferred)) = carrying else { return Ok(None) };
    let mut exprs = select.expr.clone();
    for (output, expr) in exprs.iter_mut().enumerate() {
        let Some((&at, own)) = source(Some(output)).and_then(|it| deferred.get_key_value(&it))
        else {
            continue;
        };
        let column = Expr::from(input.schema().qualified_field(at));
        let restored = own.with_arguments(|number| field(&column, number))?;
        *expr = named_as(replace_column(expr, &restored)?, &select.schema, output);
    }
    Ok(Some(LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(input))?)))
}

/// Defers those of the `wanted` columns of `plan` that late calls make.
fn carry(plan: &LogicalPlan, wanted: &BTreeSet<usize>) -> Result<Carrying> {
    match plan {
        _ if wanted.is_empty() => Ok(None),
        LogicalPlan::Projection(select) => carry_select(select, wanted),
        LogicalPlan::Union(union) => carry_union(union, wanted),
        LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Window(_)
        | LogicalPlan::Unnest(_)
        | LogicalPlan::Join(_) => carry_through(plan, wanted),
        _ => Ok(None),
    }
}

fn carry_select(select: &Projection, wanted: &BTreeSet<usize>) -> Result<Carrying> {
    let schema = select.input.schema();
    let carrying = carry(&select.input, &passed_columns(select, wanted))?;
    let (input, below) = carrying.map_or((None, BTreeMap::new()), |it| (Some(it.0), it.1));
    let (mut exprs, mut deferred) = (select.expr.clone(), BTreeMap::new());
    for &output in wanted {
        let expr = exprs[output].clone().unalias_nested().data;
        let passed = passed_column(&expr, schema).and_then(|column| below.get_key_value(&column));
        let (own, value) = if let Some((&column, own)) = passed {
            let own = Deferred { expr: replace_column(&expr, &own.expr)?, ..own.clone() };
            (own, Expr::from(schema.qualified_field(column)))
        } else if let Some((own, arguments)) = Deferred::of(expr, schema)? {
            (own, struct_of(arguments))
        } else {
            continue;
        };
        exprs[output] = named_as(value, &select.schema, output);
        deferred.insert(output, own);
    }
    if deferred.is_empty() {
        return Ok(None);
    }
    let input = input.map_or_else(|| Arc::clone(&select.input), Arc::new);
    Ok(Some((LogicalPlan::Projection(Projection::try_new(exprs, input)?), deferred)))
}

/// For a step whose columns are those of its inputs, and perhaps more.
fn carry_through(plan: &LogicalPlan, wanted: &BTreeSet<usize>) -> Result<Carrying> {
    let mut used = used_columns(&plan.expressions());
    if let LogicalPlan::Unnest(unnest) = plan {
        used.extend(unnest.exec_columns.iter().cloned());
    }
    let (mut inputs, mut deferred, mut first) = (Vec::new(), BTreeMap::new(), 0);
    for (side, input) in plan.inputs().into_iter().enumerate() {
        // A side that may be missing gives nulls, which a call on null arguments need not.
        let is_open = match plan {
            LogicalPlan::Join(join) if !join.right.all_out_ref_exprs().is_empty() => false,
            LogicalPlan::Join(join) if join.join_type != JoinType::Inner => {
                [JoinType::Left, JoinType::Right][side] == join.join_type
            }
            _ => true,
        };
        let (schema, width) = (input.schema(), input.schema().fields().len());
        let source = move |output: usize| match plan {
            LogicalPlan::Unnest(unnest) => Some(unnest.dependency_indices[output]),
            _ => output.checked_sub(first).filter(|&column| column < width),
        };
        first += width;
        let used: BTreeSet<_> =
            used.iter().filter_map(|it| schema.maybe_index_of_column(it)).collect();
        let is_free = |column: &usize| is_open && !used.contains(column);
        let passed = wanted.iter().filter_map(|&output| source(output)).filter(is_free).collect();
        let (input, below) = carry(input, &passed)?.unzip();
        inputs.push(input);
        for &output in wanted {
            let Some(own) = source(output).and_then(|it| below.as_ref()?.get(&it)) else {
                continue;
            };
            // Both sides may be one view, and their rows must not share draws.
            deferred.insert(output, if side == 0 { own.clone() } else { own.with_other_draws()? });
        }
    }
    match deferred.is_empty() {
        true => Ok(None),
        false => Ok(Some((with_inputs(plan, inputs)?.recompute_schema()?, deferred))),
    }
}

/// Where the inputs differ in their calls, the struct also says which of those a row needs.
fn carry_union(union: &Union, wanted: &BTreeSet<usize>) -> Result<Carrying> {
    let carried = union.inputs.iter().map(|input| {
        Ok(carry(input, wanted)?.unwrap_or_else(|| (LogicalPlan::clone(input), BTreeMap::new())))
    });
    let carried = carried.collect::<Result<Vec<_>>>()?;
    let mut selects: Vec<_> = carried.iter().map(|it| columns_of(it.0.schema())).collect();
    let mut deferred = BTreeMap::new();
    for column in BTreeSet::from_iter(carried.iter().flat_map(|it| it.1.keys().copied())) {
        let data_type = union.schema.field(column).data_type();
        let (mut types, mut calls, mut rows) = (Vec::<DataType>::new(), Vec::new(), Vec::new());
        for ((input, own), select) in carried.iter().zip(&selects) {
            let (own, values) = match own.get(&column) {
                Some(own) => {
                    let values = (0..own.arguments.len()).map(|it| field(&select[column], it));
                    (own.clone(), values.collect())
                }
                None => {
                    let value = select[column].clone().cast_to(data_type, input.schema())?;
                    (
                        Deferred { expr: argument(0), arguments: vec![data_type.clone()] },
                        vec![value],
                    )
                }
            };
            // The inputs share the fields that are of one type.
            let mut places = Vec::new();
            for wanted in &own.arguments {
                let free =
                    (0..types.len()).find(|at| types[*at] == *wanted && !places.contains(at));
                places.push(free.unwrap_or(types.len()));
                types.extend(free.is_none().then(|| wanted.clone()));
            }
            let call = own.with_arguments(|number| argument(places[number]))?;
            let number = calls.iter().position(|other| *other == call).unwrap_or(calls.len());
            calls.extend((number == calls.len()).then_some(call));
            rows.push((number, BTreeMap::from_iter(places.into_iter().zip(values))));
        }
        for ((number, mut values), select) in rows.into_iter().zip(&mut selects) {
            let value = |(at, data_type)| {
                values.remove(&at).map_or_else(|| ScalarValue::try_from(data_type).map(lit), Ok)
            };
            let mut values = types.iter().enumerate().map(value).collect::<Result<Vec<_>, _>>()?;
            values.extend((calls.len() > 1).then(|| lit(number as i32)));
            select[column] = struct_of(values).alias(format!("deferred{column}"));
        }
        let mut expr = calls.remove(0);
        if !calls.is_empty() {
            let arms =
                (1..).zip(calls).map(|(number, call): (i32, _)| (lit(number).into(), call.into()));
            expr = Expr::Case(Case::new(
                Some(argument(types.len()).into()),
                arms.collect(),
                Some(expr.into()),
            ));
            types.push(DataType::Int32);
        }
        deferred.insert(column, Deferred { expr, arguments: types });
    }
    if deferred.is_empty() {
        return Ok(None);
    }
    let inputs = carried.into_iter().zip(selects).map(|((input, _), exprs)| {
        let named = exprs.into_iter().enumerate().map(|(at, it)| named_as(it, &union.schema, at));
        Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(
            named.collect(),
            Arc::new(input),
        )?)))
    });
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let fields = union.schema.iter().enumerate().map(|(at, (table, field))| {
        let own = if deferred.contains_key(&at) { inputs[0].schema().field(at) } else { field };
        (table.cloned(), Arc::new(own.as_ref().clone().with_nullable(true)))
    });
    let schema = DFSchema::new_with_metadata(fields.collect(), union.schema.metadata().clone())?;
    Ok(Some((LogicalPlan::Union(Union { inputs, schema: Arc::new(schema) }), deferred)))
}

impl Deferred {
    /// If `expr` has a late call: it, and the values of its arguments. A `random()` that the spec
    /// spells out is among those, since it is drawn once.
    fn of(expr: Expr, schema: &DFSchema) -> Result<Option<(Self, Vec<Expr>)>> {
        let is_spelled = |expr: &Expr| random_site(expr).is_some_and(|it| it < FIRST_HIDDEN_SITE);
        let is_deferred = |expr: &Expr| is_late(expr) && !is_spelled(expr);
        if !contains(&expr, is_deferred) {
            return Ok(None);
        }
        let mut early = Vec::new();
        collect_early(&expr, &is_deferred, &mut early)?;
        early.sort_by_cached_key(|expr| format!("{expr}"));
        early.dedup();
        let expr = rename(early.clone(), vec![expr], ARGUMENT)?.1.remove(0);
        // A struct needs a field, even if the call reads nothing of its row.
        early.extend(early.is_empty().then(|| lit(true)));
        let arguments = early.iter().map(|it| it.get_type(schema)).collect::<Result<_, _>>()?;
        Ok((!contains(&expr, is_spelled)).then_some((Self { expr, arguments }, early)))
    }

    fn with_arguments(&self, value: impl Fn(usize) -> Expr) -> Result<Expr> {
        let number = |expr: &Expr| expr.try_as_col()?.name.strip_prefix(ARGUMENT)?.parse().ok();
        replace(&self.expr, |part| number(part).map(&value))
    }

    fn with_other_draws(&self) -> Result<Self> {
        let other = |part: &Expr| {
            let (Expr::ScalarFunction(call), site) = (part, random_site(part)?) else {
                return None;
            };
            Some(call.func.call(vec![lit((mix(site) >> 1 | FIRST_HIDDEN_SITE) as i64)]))
        };
        Ok(Self { expr: replace(&self.expr, other)?, ..self.clone() })
    }
}

fn replace(expr: &Expr, with: impl Fn(&Expr) -> Option<Expr>) -> Result<Expr> {
    let replace = |part| Ok(with(&part).map_or(Transformed::no(part), Transformed::yes));
    Ok(expr.clone().transform_up(replace).data()?)
}

/// For an `expr` that has one column.
fn replace_column(expr: &Expr, with: &Expr) -> Result<Expr> {
    replace(expr, |part| part.try_as_col().map(|_| with.clone()))
}

fn argument(number: usize) -> Expr {
    Expr::Column(Column::new_unqualified(format!("{ARGUMENT}{number}")))
}

fn field(arguments: &Expr, number: usize) -> Expr {
    get_field(arguments.clone(), format!("{ARGUMENT}{number}"))
}

fn struct_of(values: Vec<Expr>) -> Expr {
    let named = values.into_iter().enumerate().map(|(at, it)| [lit(format!("{ARGUMENT}{at}")), it]);
    named_struct(named.flatten().collect())
}

fn named_as(expr: Expr, schema: &DFSchema, column: usize) -> Expr {
    let (table, field) = schema.qualified_field(column);
    expr.unalias().alias_qualified(table.cloned(), field.name())
}

fn columns_of(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().map(Expr::Column).collect()
}

/// `plan` with each input that is given in place of its own.
fn with_inputs(plan: &LogicalPlan, inputs: Vec<Option<LogicalPlan>>) -> Result<LogicalPlan> {
    let mut inputs = inputs.into_iter();
    Ok(plan
        .clone()
        .map_children(|old| Ok(Transformed::yes(inputs.next().flatten().unwrap_or(old))))?
        .data)
}

/// The column of `input` that `expr` is, perhaps under another name or type.
fn passed_column(expr: &Expr, input: &DFSchema) -> Option<usize> {
    match expr {
        Expr::Column(column) => input.maybe_index_of_column(column),
        Expr::Alias(alias) => passed_column(&alias.expr, input),
        Expr::Cast(cast) => passed_column(&cast.expr, input),
        _ => None,
    }
}

/// The input's columns that `select` passes on as `wanted` ones, and does nothing else with.
fn passed_columns(select: &Projection, wanted: &BTreeSet<usize>) -> BTreeSet<usize> {
    let (schema, mut passed, mut others) = (select.input.schema(), BTreeSet::new(), Vec::new());
    for (output, expr) in select.expr.iter().enumerate() {
        match passed_column(expr, schema).filter(|_| wanted.contains(&output)) {
            Some(column) => _ = passed.insert(column),
            None => others.push(expr.clone()),
        }
    }
    let used = used_columns(&others);
    let used: BTreeSet<_> = used.iter().filter_map(|it| schema.maybe_index_of_column(it)).collect();
    &passed - &used
}

/// Those of their subqueries too.
fn used_columns(exprs: &[Expr]) -> BTreeSet<Column> {
    let mut used = BTreeSet::new();
    for expr in exprs {
        let _ = expr.apply(|part| {
            let subquery = match part {
                Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => {
                    used.insert(column.clone());
                    None
                }
                Expr::ScalarSubquery(own) => Some(own),
                Expr::Exists(own) => Some(&own.subquery),
                Expr::InSubquery(own) => Some(&own.subquery),
                Expr::SetComparison(own) => Some(&own.subquery),
                _ => None,
            };
            used.extend(subquery.iter().flat_map(|own| used_columns(&own.outer_ref_columns)));
            Ok(TreeNodeRecursion::Continue)
        });
    }
    used
}
