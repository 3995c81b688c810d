//! Gives `tokenize_chat` what a table's types leave out: JSON as it is written, and each row's
//! place. A foreign function gets the place too.
//!
//! One Arrow type for all rows cannot keep the order of an object's keys, 3 beside 2.5, or a null
//! beside a key that is missing, and a chat template writes all of these. So the JSON of each
//! argument is carried up from its scan as one more column. The cache key is taken before this
//! pass.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    Case, Distinct, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Projection, TableScan,
    Union, lit,
};

use super::inspect::{visit_exprs, visit_steps};
use crate::error::Result;
use crate::functions::{Call, CallEnvironment, JsonText};
use crate::query::{Input, InputKind, builtin_name};
use crate::source::{PLACE, RECORD, Table, place_type};
use crate::warning::Warning;

pub(super) fn trace(plan: LogicalPlan, shared: &CallEnvironment) -> Result<LogicalPlan> {
    if !shared.has_labels && !shared.calls_foreign {
        return Ok(plan);
    }
    let mut tracer = OriginTracer { shared, added: 0 };
    Ok(plan.transform_up_with_subqueries(|step| Ok(tracer.step(step)?))?.data)
}

/// What is carried beside a value.
#[derive(Clone, Copy, PartialEq)]
enum Carried {
    Json,
    Place,
}

struct OriginTracer<'a> {
    shared: &'a CallEnvironment,
    /// The columns that were added so far.
    added: usize,
}

fn is_chat(expr: &Expr) -> bool {
    Call::of(expr).is_some_and(|(call, _)| call.definition.name == "tokenize_chat")
}

fn columns(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().map(Expr::Column).collect()
}

fn project(exprs: Vec<Expr>, input: LogicalPlan) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(input))?))
}

fn with_input(step: LogicalPlan, at: usize, input: LogicalPlan) -> Result<LogicalPlan> {
    let mut inputs = (0..).map(|index| (index == at).then(|| input.clone()));
    let step =
        step.map_children(|old| Ok(Transformed::yes(inputs.next().flatten().unwrap_or(old))));
    Ok(step?.data.recompute_schema()?)
}

fn files(scan: &TableScan) -> Option<(&Input, &Arc<dyn Table>)> {
    let input = Input::of(&scan.source)?;
    if let InputKind::Table(table) = &input.kind { Some((input, table)) } else { None }
}

impl OriginTracer<'_> {
    fn step(&mut self, step: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        let mut calls = Vec::new();
        visit_exprs(&step, |expr| {
            let is_foreign = Call::of(expr).is_some_and(|(call, _)| call.foreign_name().is_some());
            calls.extend((is_chat(expr) || is_foreign).then(|| expr.clone()))
        })?;
        let arguments = |call| Call::of(call).map_or(&[][..], |(_, arguments)| arguments);
        let mut input = match step.inputs()[..] {
            [input] if !calls.is_empty() => input.clone(),
            _ => {
                for argument in calls.iter().filter(|it| is_chat(it)).flat_map(arguments) {
                    self.give_up(argument, &step)?;
                }
                return Ok(Transformed::no(step));
            }
        };
        // Equal calls stay equal, for the optimizer to compute once.
        let mut traced = HashMap::new();
        for call in &calls {
            let (Expr::ScalarFunction(function), false) = (call, traced.contains_key(call)) else {
                continue;
            };
            let mut args = Vec::new();
            for argument in &function.args {
                let json = if is_chat(call) { self.json(argument, &mut input)? } else { None };
                args.push(json.unwrap_or_else(|| argument.clone()));
            }
            args.extend(self.place(&function.args[0], &mut input)?);
            traced.insert(call, function.func.call(args));
        }
        let (schema, names) = (Arc::clone(step.schema()), NamePreserver::new(&step));
        let step = step.map_expressions(|expr| {
            let name = names.save(&expr);
            let expr = expr.transform_down(|part| {
                Ok(traced.get(&part).cloned().map_or(Transformed::no(part), Transformed::yes))
            });
            Ok(expr?.update_data(|expr| name.restore(expr)))
        })?;
        Ok(Transformed::yes(match with_input(step.data, 0, input)? {
            step if step.schema().fields().len() == schema.fields().len() => step,
            wider => project(columns(&schema), wider)?,
        }))
    }

    /// The place of the first of `expr`'s columns that has one. It adds columns to `input`.
    fn place(&mut self, expr: &Expr, input: &mut LogicalPlan) -> Result<Option<Expr>> {
        let mut found = None;
        expr.apply(|part| {
            if let Expr::Column(column) = part {
                found = self.carry(Carried::Place, column, input)?;
            }
            Ok(if found.is_some() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })?;
        Ok(found)
    }

    /// The JSON of `expr`, or `None` if no file has more to say than its value does.
    fn json(&mut self, expr: &Expr, input: &mut LogicalPlan) -> Result<Option<Expr>> {
        let data_type = expr.get_type(input.schema())?;
        match expr {
            _ if !data_type.is_nested() => Ok(None),
            Expr::Column(column) => self.carry(Carried::Json, column, input),
            Expr::Alias(alias) => self.json(&alias.expr, input),
            Expr::Cast(cast) if keeps_all(&cast.expr.get_type(input.schema())?, &data_type) => {
                self.json(&cast.expr, input)
            }
            Expr::Case(case) => {
                let results =
                    case.when_then_expr.iter().map(|(_, then)| then).chain(&case.else_expr);
                let results = self.all_json(results.map(|result| &**result), input)?;
                Ok(results.map(|results| {
                    let mut results = results.into_iter().map(Box::new);
                    let whens = case.when_then_expr.iter().map(|(when, _)| when.clone());
                    let arms = whens.zip(&mut results).collect();
                    Expr::Case(Case::new(case.expr.clone(), arms, results.next()))
                }))
            }
            Expr::ScalarFunction(call) => self.json_of_call(expr, call, input),
            _ => self.give_up(expr, input),
        }
    }

    /// The JSON of each of `exprs`, if any has a file's.
    fn all_json<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        input: &mut LogicalPlan,
    ) -> Result<Option<Vec<Expr>>> {
        let (mut all, mut is_traced) = (Vec::new(), false);
        for expr in exprs {
            let json = self.json(expr, input)?;
            is_traced |= json.is_some();
            all.push(json.unwrap_or_else(|| JsonText::Of.call(vec![expr.clone()])));
        }
        Ok(is_traced.then_some(all))
    }

    /// A function that only moves values about does the same with their JSON.
    fn json_of_call(
        &mut self,
        expr: &Expr,
        ScalarFunction { func, args }: &ScalarFunction,
        input: &mut LogicalPlan,
    ) -> Result<Option<Expr>> {
        let keys = |step| {
            let key = |key: &Expr| Some(key.as_literal()?.try_as_str()??.to_owned());
            let keys = args.iter().skip(2 - step).step_by(step);
            keys.map(key).collect::<Option<Vec<_>>>()
        };
        // How many arguments hold values, which of those are lists, and whether the result is one.
        let (values, lists, gives_list) = match (builtin_name(&**func), keys(1), keys(2)) {
            ("get_field", Some(path), _) => {
                return Ok(self.json(&args[0], input)?.map(|it| JsonText::At(path).call(vec![it])));
            }
            ("named_struct", _, Some(keys)) => {
                let values = self.all_json(args.iter().skip(1).step_by(2), input)?;
                return Ok(values.map(|values| JsonText::Object(keys).call(values)));
            }
            ("array_slice" | "array_pop_back" | "array_pop_front" | "array_reverse", ..) => {
                (1, 0..1, true)
            }
            ("array_element", ..) => (1, 0..1, false),
            ("array_concat", ..) => (args.len(), 0..args.len(), true),
            ("array_append", ..) => (2, 0..1, true),
            ("array_prepend", ..) => (2, 1..2, true),
            ("make_array", ..) => (args.len(), 0..0, true),
            ("coalesce" | "nvl", ..) => (args.len(), 0..0, false),
            _ => return self.give_up(expr, input),
        };
        let Some(mut json) = self.all_json(&args[..values], input)? else { return Ok(None) };
        json[lists].iter_mut().for_each(|list| *list = JsonText::Items.call(vec![list.clone()]));
        let result = func.call([&json, &args[values..]].concat());
        Ok(Some(if gives_list { JsonText::Array.call(vec![result]) } else { result }))
    }

    /// Adds to `plan` a column with the `carried` of `column`, and gives it.
    fn carry(
        &mut self,
        carried: Carried,
        column: &Column,
        plan: &mut LogicalPlan,
    ) -> Result<Option<Expr>> {
        let Some(index) = plan.schema().maybe_index_of_column(column) else { return Ok(None) };
        self.added += 1;
        let name = format!("__traced{}", self.added);
        let Some((wider, name)) = self.widen(carried, index, plan, name)? else { return Ok(None) };
        *plan = wider;
        Ok(Some(Column::from(plan.schema().qualified_field_with_unqualified_name(&name)?).into()))
    }

    /// `plan` with one more column, which is called `name` unless it comes from further down.
    fn widen(
        &mut self,
        carried: Carried,
        index: usize,
        plan: &LogicalPlan,
        name: String,
    ) -> Result<Option<(LogicalPlan, String)>> {
        let column = Column::from(plan.schema().qualified_field(index));
        let mut follow = |expr: &Expr, input: &mut LogicalPlan| match carried {
            Carried::Json => self.json(expr, input),
            Carried::Place => self.place(expr, input),
        };
        let inputs = plan.inputs();
        let own = |index| Column::from(inputs[0].schema().qualified_field(index));
        let below = match plan {
            LogicalPlan::TableScan(scan) if files(scan).is_some() => {
                return Ok(self.scan(carried, &column, scan, &name)?.map(|plan| (plan, name)));
            }
            LogicalPlan::Projection(Projection { expr, .. }) => {
                let mut input = inputs[0].clone();
                let Some(more) = follow(&expr[index], &mut input)? else { return Ok(None) };
                return Ok(Some((
                    project([expr, &[more.alias(&name)][..]].concat(), input)?,
                    name,
                )));
            }
            LogicalPlan::Distinct(Distinct::On(on)) => {
                let (mut on, mut input) = (on.clone(), inputs[0].clone());
                let Some(more) = follow(&on.select_expr[index], &mut input)? else {
                    return Ok(None);
                };
                on.select_expr.push(more.alias(&name));
                return Ok(Some((
                    with_input(LogicalPlan::Distinct(Distinct::On(on)), 0, input)?,
                    name,
                )));
            }
            LogicalPlan::Union(union) => {
                return Ok(self.union(carried, index, union, &name)?.map(|plan| (plan, name)));
            }
            LogicalPlan::SubqueryAlias(_) => Some((0, own(index))),
            LogicalPlan::Unnest(unnest) => Some((0, own(unnest.dependency_indices[index])))
                .filter(|(_, own)| carried == Carried::Place || !unnest.exec_columns.contains(own)),
            LogicalPlan::Filter(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Limit(_)
            | LogicalPlan::Window(_)
            | LogicalPlan::Join(_) => {
                let at = inputs.iter().position(|input| input.schema().has_column(&column));
                at.map(|at| (at, column.clone()))
            }
            _ => None,
        };
        let Some((at, below)) = below else {
            if carried == Carried::Json {
                self.give_up(&column.into(), plan)?;
            }
            return Ok(None);
        };
        let mut input = inputs[at].clone();
        let Some(Expr::Column(added)) = self.carry(carried, &below, &mut input)? else {
            return Ok(None);
        };
        Ok(Some((with_input(plan.clone(), at, input)?, added.name)))
    }

    fn scan(
        &self,
        carried: Carried,
        column: &Column,
        scan: &TableScan,
        name: &str,
    ) -> Result<Option<LogicalPlan>> {
        let Some((input, table)) = files(scan) else { return Ok(None) };
        let hidden = |name| Expr::Column(Column::new(Some(scan.table_name.clone()), name));
        let more = match (carried, table.path_in_record(&column.name)) {
            (Carried::Place, _) => hidden(PLACE),
            (Carried::Json, Some(path)) => JsonText::At(path).call(vec![hidden(RECORD)]),
            (Carried::Json, None) => return Ok(None),
        };
        let Some(table) = table.traced(&self.shared.places) else { return Ok(None) };
        let (label, identity) = (input.label.clone(), input.identity.clone());
        let input = Arc::new(Input { label, identity, kind: InputKind::Table(table) });
        let traced = LogicalPlanBuilder::scan(scan.table_name.clone(), input, None)?.build()?;
        let exprs = columns(&scan.projected_schema).into_iter().chain([more.alias(name)]);
        project(exprs.collect(), traced).map(Some)
    }

    fn union(
        &mut self,
        carried: Carried,
        index: usize,
        union: &Union,
        name: &str,
    ) -> Result<Option<LogicalPlan>> {
        let data_type = if carried == Carried::Json { DataType::Utf8 } else { place_type() };
        let (mut inputs, mut is_traced) = (Vec::new(), false);
        for input in &union.inputs {
            let (mut exprs, mut input) = (columns(input.schema()), LogicalPlan::clone(input));
            let column = Column::from(input.schema().qualified_field(index));
            let more = self.carry(carried, &column, &mut input)?;
            is_traced |= more.is_some();
            let instead = match carried {
                Carried::Json => JsonText::Of.call(vec![column.into()]),
                Carried::Place => lit(ScalarValue::try_from(&data_type)?),
            };
            exprs.push(more.unwrap_or(instead).alias(name));
            inputs.push(Arc::new(project(exprs, input)?));
        }
        let field = vec![Field::new(name, data_type, true)];
        let schema =
            union.schema.join(&DFSchema::from_unqualified_fields(field.into(), HashMap::new())?)?;
        Ok(is_traced.then(|| LogicalPlan::Union(Union { inputs, schema: Arc::new(schema) })))
    }

    /// Leaves `expr` to its type, and warns if that may change objects from a JSON file.
    fn give_up(&self, expr: &Expr, input: &LogicalPlan) -> Result<Option<Expr>> {
        let has_objects = |expr: &Expr| {
            expr.get_type(input.schema()).is_ok_and(|data_type| has_inner_objects(&data_type, 0))
        };
        let reads_objects = expr.exists(|part| {
            Ok(matches!(part, Expr::Column(_) | Expr::LambdaVariable(_)) && has_objects(part))
        })?;
        if !(reads_objects && has_objects(expr)) {
            return Ok(None);
        }
        visit_steps(input, &mut |step| {
            if let LogicalPlan::TableScan(scan) = step
                && let Some((input, table)) = files(scan)
                && table.schema().fields().iter().any(|field| {
                    table.path_in_record(field.name()).is_some()
                        && has_inner_objects(field.data_type(), 0)
                })
            {
                self.shared.monitor.warn(Warning::RetypedJson, format_args!(
                    "tokenize_chat gets objects from {} through a step that may reorder their keys, drop \
                     their nulls and retype their numbers; call it before any GROUP BY, DISTINCT, unnest, \
                     lambda or CREATE TABLE that they pass through",
                    input.label
                ));
            }
            Ok(())
        })?;
        Ok(None)
    }
}

/// Whether it has objects inside objects, as tool calls and tools do. Parts of content do not
/// count.
fn has_inner_objects(data_type: &DataType, depth: usize) -> bool {
    match data_type {
        DataType::Struct(_) | DataType::Map(..) if depth > 0 => true,
        DataType::Struct(fields) => fields
            .iter()
            .any(|field| field.name() != "content" && has_inner_objects(field.data_type(), 1)),
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            has_inner_objects(item.data_type(), depth)
        }
        _ => false,
    }
}

/// Whether a cast only makes room for other values, as those that SQL adds by itself do.
fn keeps_all(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::List(from), DataType::List(to) | DataType::LargeList(to)) => {
            keeps_all(from.data_type(), to.data_type())
        }
        (DataType::Struct(from), DataType::Struct(to)) => from.iter().all(|field| {
            to.find(field.name())
                .is_some_and(|(_, to)| keeps_all(field.data_type(), to.data_type()))
        }),
        _ => from == to || !from.is_nested(),
    }
}
