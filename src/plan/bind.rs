//! Plans each statement with DataFusion, and points its errors at the spec.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, SchemaError};
use datafusion::error::DataFusionError;
use datafusion::logical_expr::planner::ContextProvider;
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, LogicalPlanBuilder, TableSource};
use datafusion::sql::planner::SqlToRel;
use sqlparser::ast::{self, Query, Statement};

use super::catalog::Catalog;
use crate::error::{Error, Result, Span};
use crate::functions::cure_for;
use crate::message::as_sql;
use crate::query::{Input, InputKind};
use crate::spec::{
    Calls, Host, KnownNames, NodeBudget, OutputItem, Params, Script, Use, clarify, each_expr,
    inline_alias, mark_unnests, respell, span_of, unmark_unnests,
};

/// Views that each read the one before twice would double the plan each time.
const MAX_PLAN_NODES: usize = 20_000;
const MAX_RESPELLINGS: usize = 500;

impl Catalog {
    /// Adds the script's views and tables, and gives the analyzed plan of its query.
    pub(super) fn bind_script(
        &mut self,
        script: &mut Script,
        items: &[OutputItem],
        params: &Params,
    ) -> Result<LogicalPlan> {
        let mut known = KnownNames::default();
        for (name, table) in &self.tables {
            known.add(name);
            known.add_fields(table.schema().fields());
        }
        for definition in &script.definitions {
            definition
                .columns
                .iter()
                .chain([&definition.name])
                .for_each(|name| known.add(&name.value));
        }
        script.queries_mut().for_each(|query| known.add_declared(query));
        script.queries_mut().for_each(|query| known.respell_all(query));

        let mut calls = Calls::default();
        for definition in &mut script.definitions {
            let name = definition.name.value.clone();
            (calls.resolve(&mut definition.query, None, params, self))
                .map_err(|error| error.at(definition.span))?;
            self.is_in_view = !definition.computed;
            let plan = self.bind(&mut definition.query, params);
            self.is_in_view = false;
            let kind = plan.and_then(|plan| {
                if self.tables.keys().any(|other| other.to_lowercase() == name.to_lowercase()) {
                    return Err(Error::spec(format!("\"{name}\" is defined twice"))
                        .with_help("give each view and table a name of its own"));
                }
                let plan = rename(plan, &definition.columns)?;
                Ok(match definition.computed {
                    true => InputKind::Computed { optimized: self.optimize(plan.clone())?, plan },
                    false => InputKind::View(plan),
                })
            });
            let kind = kind.map_err(|error| error.at(definition.span))?;
            let input = Input { label: name.clone(), identity: name.clone(), kind };
            let is_named =
                self.request.as_ref().is_some_and(|it| it.name.is_some() && it.found.is_none());
            if is_named && self.is_request(&name, std::slice::from_ref(&name))? {
                self.add_request(&name, &name, input.arrow_schema());
            } else {
                self.tables.insert(name, Arc::new(input));
            }
        }
        (calls.resolve(&mut script.query, Some(items), params, self))
            .and_then(|()| self.bind(&mut script.query, params))
            .map_err(|error| error.at(script.query_span))
    }

    pub(super) fn bind(&self, query: &mut Query, params: &Params) -> Result<LogicalPlan> {
        self.refuse_ignored_clauses(query)?;
        if !params.bind_plain(query)? {
            return self.analyzed(query);
        }
        // Planned with its parameters open, the query shows what it wants of each.
        let mut uses = HashMap::new();
        if let Ok(open) = self.planned(query) {
            note_uses(&open, &mut uses);
            self.analyze(open).iter().for_each(|coerced| note_uses(coerced, &mut uses));
        }
        let attempt = |guess| {
            let mut query = query.clone();
            params.bind_rest(&mut query, &uses, guess)?;
            self.analyzed(&mut query)
        };
        attempt(false).or_else(|as_text| attempt(true).map_err(|_| as_text))
    }

    /// DataFusion passes over an aggregate's clauses on a function of one row.
    fn refuse_ignored_clauses(&self, query: &mut Query) -> Result<()> {
        each_expr(query, &mut |expr| {
            let ast::Expr::Function(call) = expr else { return Ok(()) };
            let inside = matches!(
                &call.args,
                ast::FunctionArguments::List(list)
                    if list.duplicate_treatment.is_some() || !list.clauses.is_empty()
            );
            let after = call.filter.is_some()
                || call.over.is_some()
                || call.null_treatment.is_some()
                || !call.within_group.is_empty();
            let name = call.name.to_string();
            if !(inside || after) || self.get_function_meta(&name).is_none() {
                return Ok(());
            }
            Err(
                Error::spec(format!("{name} is not an aggregate, so DISTINCT, ORDER BY, FILTER or OVER on it would be ignored"))
                    .with_help("remove the clause")
                    .at(span_of(&call.name)),
            )
        })
    }

    /// A query that DataFusion refuses is tried again with more spelled out, and then with its
    /// keys.
    fn analyzed(&self, query: &mut Query) -> Result<LogicalPlan> {
        let (refusal, hide_keys) = match (self.analyzed_as_written(query), &self.hide_keys) {
            (Err(refusal), Some(hide_keys)) => (refusal, hide_keys),
            (outcome, _) => return outcome,
        };
        let mut clearer = query.clone();
        if clarify(&mut clearer)
            && let Ok(plan) = self.analyzed_as_written(&mut clearer)
        {
            return Ok(plan);
        }
        if !hide_keys.has_hidden.load(Ordering::Relaxed) {
            return Err(refusal);
        }
        hide_keys.keeps_sound.store(true, Ordering::Relaxed);
        let with_keys = self.analyzed_as_written(query);
        hide_keys.keeps_sound.store(false, Ordering::Relaxed);
        with_keys.map_err(|_| refusal)
    }

    fn analyzed_as_written(&self, query: &mut Query) -> Result<LogicalPlan> {
        self.shared.threads.cancel.check()?;
        let plan = self.planned(query)?;
        let mut nodes = 0;
        plan.apply_with_subqueries(|_| {
            nodes += 1;
            Ok(if nodes > MAX_PLAN_NODES {
                TreeNodeRecursion::Stop
            } else {
                TreeNodeRecursion::Continue
            })
        })?;
        if nodes > MAX_PLAN_NODES {
            return Err(Error::spec(format!(
                "with its views written out, the query has more than {MAX_PLAN_NODES} steps"
            ))
            .with_help("define a view that is read many times with CREATE TABLE … AS"));
        }
        let analyzed =
            if self.is_in_view { self.analyze_own_steps(plan) } else { self.analyze(plan) };
        analyzed.map_err(|error| self.explain(error, query))
    }

    /// Leaves out the views that `plan` reads, so that a stack of them is not analyzed at each
    /// level.
    fn analyze_own_steps(&self, plan: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
        let mut views = HashMap::new();
        let hidden = plan.transform_down_with_subqueries(|mut step| {
            if let LogicalPlan::SubqueryAlias(alias) = &mut step
                && let Some(InputKind::View(view)) =
                    self.tables.get(alias.alias.table()).map(|it| &it.kind)
                && Arc::ptr_eq(view.schema(), alias.input.schema())
            {
                let schema = Arc::new(DFSchema::clone(view.schema()));
                views.insert(Arc::as_ptr(&schema), (Arc::clone(&schema), view));
                alias.input =
                    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema })
                        .into();
            }
            Ok(Transformed::no(step))
        })?;
        let restored = self.analyze(hidden.data)?.transform_up_with_subqueries(|step| {
            Ok(match (&step, views.get(&Arc::as_ptr(step.schema()))) {
                (LogicalPlan::EmptyRelation(_), Some((_, view))) => {
                    Transformed::yes(LogicalPlan::clone(view))
                }
                _ => Transformed::no(step),
            })
        });
        Ok(restored?.data)
    }

    fn planned(&self, query: &mut Query) -> Result<LogicalPlan> {
        Ok(super::lateral::inline(self.with_unnests(query)?)?)
    }

    fn with_unnests(&self, query: &mut Query) -> Result<LogicalPlan> {
        if self.corrects() && mark_unnests(query) {
            let plan = self.respelled(query).and_then(|plan| Ok(super::unnest::expand(plan)?));
            unmark_unnests(query);
            self.note_correction();
            if plan.is_ok() {
                return plan;
            }
        }
        self.respelled(query)
    }

    /// Plans `query`, respelling each column that is in scope under another letter case, and
    /// writing out each alias that is read as a column.
    fn respelled(&self, query: &mut Query) -> Result<LogicalPlan> {
        let (mut attempts, mut budget) = (0, NodeBudget::default());
        loop {
            let statement = Statement::Query(Box::new(query.clone()));
            let error = match SqlToRel::new(self).sql_statement_to_plan(statement) {
                Ok(plan) => return Ok(plan),
                Err(error) => error,
            };
            attempts += 1;
            let respelt = missing_column(&error).filter(|_| attempts < MAX_RESPELLINGS).and_then(
                |(column, valid)| {
                    let [only] = alike(column, valid)[..] else { return None };
                    let place = place(&error, Some(column));
                    let tables = column
                        .relation
                        .as_ref()
                        .zip(only.relation.as_ref())
                        .map(|(from, to)| (from.table(), to.table()));
                    let changes = tables
                        .into_iter()
                        .chain([(column.name(), only.name())])
                        .filter(|(from, to)| from != to);
                    changes.filter_map(|(from, to)| respell(query, from, to, place)).last()
                },
            );
            let mut inline = |(column, _): (&Column, _)| {
                let is_alias = column.relation.is_none() && attempts < MAX_RESPELLINGS;
                Ok::<_, Error>(
                    is_alias
                        && inline_alias(
                            query,
                            &column.name,
                            place(&error, Some(column)),
                            &mut budget,
                        )?,
                )
            };
            if respelt.is_none() && !missing_column(&error).map_or(Ok(false), &mut inline)? {
                return Err(self.explain(error, query));
            }
        }
    }

    fn explain(&self, error: DataFusionError, query: &mut Query) -> Error {
        if let Some((column, valid)) = missing_column(&error) {
            let name = column.name();
            let place = place(&error, Some(column)).or_else(|| respell(query, name, name, None));
            let mut spellings: Vec<_> =
                alike(column, valid).iter().map(|other| format!("\"{}\"", other.name)).collect();
            spellings.dedup();
            let spelled = |other: &Column| {
                if column.relation.is_some() { other.flat_name() } else { other.name.clone() }
            };
            let known = valid.iter().filter(|other| !other.name.starts_with("__")).map(spelled);
            return match spellings.len() {
                0 | 1 => Error::spec(format!("unknown column \"{}\"", as_sql(&column.flat_name())))
                    .suggest(&column.flat_name(), known),
                _ => Error::spec(format!(
                    "column \"{name}\" is ambiguous: it could be {}",
                    spellings.join(" or ")
                ))
                .with_help("spell it exactly"),
            }
            .at(place);
        }
        if let DataFusionError::SchemaError(cause, _) = error.find_root()
            && let SchemaError::AmbiguousReference { field } = &**cause
        {
            let place = place(&error, Some(field))
                .or_else(|| respell(query, &field.name, &field.name, None));
            return Error::spec(format!("column \"{}\" is in more than one table", field.name))
                .with_help("put its table's name and a dot before it")
                .at(place);
        }
        let place = place(&error, None);
        let error = Error::from(error);
        // One of our functions has refused its arguments.
        if error.position().is_some() {
            return error;
        }
        let message = error.message();
        if let Some(name) =
            message.strip_prefix("Invalid function '").and_then(|rest| rest.split('\'').next())
        {
            // A name that is merely alike, as `array_max` is to `arg_max`, would mislead.
            let mut slips = self.function_names();
            slips.retain(|it| strsim::damerau_levenshtein(it, name) <= 1 + name.len() / 8);
            return Error::spec(format!("unknown function \"{name}\""))
                .with_help("`loader functions` lists ours; write another with CREATE MACRO, or pass it from Python in functions=")
                .suggest(name, slips)
                .at(place);
        }
        if message.starts_with("lambda defined") {
            return Error::spec("a lambda takes one item").with_help(
                "for its place too, go over the places: [xs[i] * i FOR i IN range(1, len(xs) + 1)]",
            );
        }
        if message.starts_with("Projections require unique expression names") {
            return Error::spec("two items of a select list have the same name")
                .with_help("rename one with AS");
        }
        let place = place.or_else(|| named_call(query, message));
        let plain = Error::spec(message);
        let function = message.strip_prefix("Function '").and_then(|rest| rest.split('\'').next());
        error
            .help()
            .or(function.and_then(cure_for))
            .into_iter()
            .fold(plain, Error::with_help)
            .at(place)
    }
}

fn missing_column(error: &DataFusionError) -> Option<(&Column, &[Column])> {
    match error.find_root() {
        DataFusionError::SchemaError(cause, _) => match &**cause {
            SchemaError::FieldNotFound { field, valid_fields } => Some((field, valid_fields)),
            _ => None,
        },
        _ => None,
    }
}

/// The columns in scope that differ from `column` only in case, one for each spelling.
fn alike<'a>(column: &Column, valid: &'a [Column]) -> Vec<&'a Column> {
    let same = |a: &str, b: &str| a.to_lowercase() == b.to_lowercase();
    let same_table = |other: &Column| match (&column.relation, &other.relation) {
        (Some(ours), Some(theirs)) => same(ours.table(), theirs.table()),
        (ours, _) => ours.is_none(),
    };
    let mut alike: Vec<_> =
        valid.iter().filter(|other| same(&other.name, &column.name) && same_table(other)).collect();
    alike.sort_by_key(|other| &other.name);
    alike.dedup_by_key(|other| other.name.clone());
    alike
}

fn place(error: &DataFusionError, column: Option<&Column>) -> Option<Span> {
    let span =
        column.and_then(|column| column.spans().first()).or_else(|| error.diagnostic()?.span)?;
    let width = if span.end.line == span.start.line {
        span.end.column.saturating_sub(span.start.column)
    } else {
        u64::MAX
    };
    Some(Span {
        line: span.start.line as usize,
        column: span.start.column as usize,
        width: width as usize,
    })
    .filter(|span| span.line > 0)
}

/// The first call of a function that `message` names in quotes.
fn named_call(query: &mut Query, message: &str) -> Option<Span> {
    let mut found = None;
    let _ = each_expr(query, &mut |expr| {
        if let ast::Expr::Function(call) = expr
            && ["'", "("].iter().any(|end| message.contains(&format!("'{}{end}", call.name)))
        {
            found = found.or(span_of(&call.name));
        }
        Ok(())
    });
    found
}

fn note_uses(plan: &LogicalPlan, uses: &mut HashMap<String, Use>) {
    let mut note = |expr: &Expr| {
        let (id, data_type) = match expr {
            Expr::Placeholder(open) => (&open.id, open.field.as_ref()?.data_type()),
            Expr::Cast(cast) => match &*cast.expr {
                Expr::Placeholder(open) => (&open.id, cast.field.data_type()),
                _ => return None,
            },
            _ => return None,
        };
        let wanted = match data_type {
            arrow::datatypes::DataType::Null => return None,
            arrow::datatypes::DataType::Boolean => Use::Bool,
            other if other.is_numeric() => Use::Number,
            _ => Use::Text,
        };
        uses.entry(id.clone()).or_insert(wanted);
        Some(())
    };
    let _ = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|expr| {
                note(expr);
                Ok(TreeNodeRecursion::Continue)
            })
        })
    });
}

/// `CREATE VIEW name (a, b) AS …`.
fn rename(plan: LogicalPlan, names: &[ast::Ident]) -> Result<LogicalPlan> {
    let columns = plan.schema().columns();
    if names.is_empty() {
        return Ok(plan);
    }
    if names.len() != columns.len() {
        return Err(Error::spec(format!(
            "the view names {} columns, but its query gives {}",
            names.len(),
            columns.len()
        )));
    }
    let renamed = columns
        .into_iter()
        .zip(names)
        .map(|(column, name)| Expr::Column(column).alias(&name.value));
    Ok(LogicalPlanBuilder::from(plan).project(renamed)?.build()?)
}
