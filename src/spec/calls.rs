//! Gives each call of one of our functions a kernel of its own, with its constants settled.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use datafusion::common::DFSchemaRef;
use datafusion::logical_expr::LogicalPlan;
use sqlparser::ast::{
    Cte, Expr, Function, GroupByExpr, Ident, ObjectName, OrderBy, OrderByKind, Query, Select,
    SelectItem, SetExpr, TableFactor, TableWithJoins, VisitMut, VisitorMut, With,
};
use xxhash_rust::xxh3::xxh3_64;

use super::arguments::{assigned, bind, parts, plain_arguments};
use super::columns::{self, COLUMNS};
use super::outputs::{OutputItem, only_column};
use super::params::Params;
use super::syntax::{call, called_name, first_select, flow, literal, span_of};
use super::template::template;
use super::walk::{count_exprs, each_expr, each_table, walk};
use super::{asof, named_windows, pivot, using, wildcards};
use crate::error::{Error, Result};
use crate::functions::{
    Call, CallEnvironment, CallSite, DEFINITIONS, Definition, JsonText, Takes, Timing,
};
use crate::query::RANDOM;
use crate::value::Value;
use crate::warning::Warning;

/// Where the hidden draws are numbered from. The final select list has a range of its own, so that
/// adding a call there moves no other.
const FIRST_SITES: [u64; 2] = [FIRST_HIDDEN_SITE, 3 << 32];
pub(crate) const FIRST_HIDDEN_SITE: u64 = 2 << 32;
/// The draws that calls share are numbered by a hash of their name.
const FIRST_NAMED_SITE: u64 = 1 << 62;

/// The planner, as this pass needs it.
pub(crate) trait Host {
    fn shared(&mut self) -> &mut CallEnvironment;

    /// Whether the caller has a function of this name, which then wins.
    fn has_function(&self, name: &str) -> bool;

    fn is_aggregate(&self, name: &str) -> bool;

    fn plan(&mut self, query: Query, params: &Params) -> Result<LogicalPlan>;

    /// Whether the files of some table differ in the order of these columns.
    fn differ_in_order(&self, columns: &[String]) -> bool;

    /// Whether to correct DataFusion's reading of the spec. Only to find a snapshot of revision 0
    /// is that left undone.
    fn corrects(&self) -> bool;

    /// Says that the plan is not the one that revision 0 made.
    fn note_correction(&self);

    /// Gives the name by which the query can call it.
    fn register(&mut self, call: Call, arguments: &[Expr]) -> String;
}

#[derive(Default)]
pub(crate) struct Calls {
    draws: [u64; 2],
    /// The first argument of the fitted calls, in any `SELECT`, whose states have names by default.
    unnamed: BTreeMap<String, String>,
}

impl Calls {
    /// `items` are those of the final select list, if `query` is the last.
    pub fn resolve(
        &mut self,
        query: &mut Query,
        items: Option<&[OutputItem]>,
        params: &Params,
        host: &mut dyn Host,
    ) -> Result<()> {
        let (ctes, open, unnamed) = Default::default();
        walk(query, &mut Resolver { calls: self, items, params, host, ctes, open, unnamed })
    }
}

struct Resolver<'a> {
    calls: &'a mut Calls,
    items: Option<&'a [OutputItem]>,
    params: &'a Params,
    host: &'a mut dyn Host,
    /// Those in scope, already resolved.
    ctes: Vec<Cte>,
    /// For each query around this place, its `WITH`, which is put back afterwards.
    open: Vec<Option<With>>,
    /// The arguments of each fitted call in this `SELECT` whose state has its name by default.
    unnamed: BTreeMap<String, Vec<Expr>>,
}

fn has_word(expr: &Expr) -> bool {
    count_exprs(&mut expr.clone(), &|part| matches!(part, Expr::Identifier(_))) > 0
}

/// Where a call stands.
#[derive(Clone, Copy, Default)]
struct CallPlace<'a> {
    /// The output column, if that can name a fitted call's state.
    output: Option<&'a str>,
    /// The tables, if each of their columns could be selected here.
    from: Option<&'a [TableWithJoins]>,
    is_final: bool,
}

impl VisitorMut for Resolver<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        self.open.push(None);
        let mut with = query.with.take();
        for cte in with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            flow(walk(&mut *cte.query, self))?;
            self.ctes.push(cte.clone());
        }
        self.open.pop();
        self.open.push(with);
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Error> {
        let Some(relation) = pivot::source(table).cloned() else {
            return ControlFlow::Continue(());
        };
        flow(self.schema(&[TableWithJoins { relation, joins: Vec::new() }]).and_then(|schema| {
            pivot::expand(table, &schema, self.params, &|name| self.host.is_aggregate(name))
        }))
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        flow(self.select(select))
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        flow(self.calls_in(query, CallPlace::default()))?;
        if self.host.corrects() {
            flow(self.correct(&mut query.body, query.order_by.as_mut()))?;
        }
        flow(self.order_by_all(query))?;
        query.with = self.open.pop().flatten();
        let own = query.with.as_ref().map_or(0, |with| with.cte_tables.len());
        self.ctes.truncate(self.ctes.len() - own);
        ControlFlow::Continue(())
    }
}

fn definition_of(expr: &Expr) -> Option<&'static Definition> {
    let name = called_name(expr)?;
    DEFINITIONS.iter().copied().find(|definition| definition.name == name)
}

/// Whether the item is about one fitted value, whose state can then go by the item's name.
fn has_one_state(expr: &mut Expr) -> bool {
    let mut count = |test: fn(&Definition) -> bool| {
        count_exprs(expr, &|part| definition_of(part).is_some_and(test))
    };
    count(|called| called.timing == Timing::Fitted) == 1
        && count(|called| called.name == "stack") == 0
}

impl Resolver<'_> {
    /// Writes out what DataFusion would misread. Any queries inside `body` are done already.
    fn correct(&mut self, body: &mut SetExpr, mut order: Option<&mut OrderBy>) -> Result<()> {
        let select = match body {
            SetExpr::Select(select) => select,
            SetExpr::SetOperation { left, right, .. } => {
                return self.correct(left, None).and_then(|()| self.correct(right, None));
            }
            _ => return Ok(()),
        };
        if named_windows::expand(select, order.as_deref_mut())? {
            self.host.note_correction();
        }
        if select.from.iter_mut().any(using::is_used) {
            self.host.note_correction();
            using::expand(select, order, &mut |from| self.schema(from))?;
        }
        Ok(())
    }

    /// `ORDER BY ALL` is by each column in turn, unless one has that name.
    fn order_by_all(&mut self, query: &mut Query) -> Result<()> {
        let Some(OrderByKind::Expressions(keys)) = query.order_by.as_ref().map(|it| &it.kind)
        else {
            return Ok(());
        };
        let [key] = &keys[..] else { return Ok(()) };
        let is_all = matches!(&key.expr, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("all"));
        if !is_all || self.plan(query.clone()).is_ok() {
            return Ok(());
        }
        let count = self.plan(Query { order_by: None, ..query.clone() })?.schema().fields().len();
        let keys = (1..=count)
            .map(|at| sqlparser::ast::OrderByExpr { expr: literal(&at.into()), ..key.clone() });
        query.order_by =
            Some(OrderBy { kind: OrderByKind::Expressions(keys.collect()), interpolate: None });
        Ok(())
    }

    /// What a fitted call's state goes by, if `name` is its output's or its column's.
    fn default_name(
        &mut self,
        definition: &Definition,
        mut name: String,
        arguments: &[Expr],
    ) -> Result<String> {
        // A label is learned from too, and a fold is not.
        let (argument, learned) = (&arguments[0], &arguments[..arguments.len().min(2)]);
        let shared = self.host.shared();
        if shared.states.get(&name).is_some_and(|state| state.function() != definition.name) {
            name = format!("{name}_{}", definition.name);
        }
        let in_this_select = self.unnamed.contains_key(&name);
        if *self.unnamed.entry(name.clone()).or_insert(learned.to_vec()) != learned {
            return Err(Error::spec(format!(
                "two calls over different values would both learn the state \"{name}\""
            ))
            .with_help(
                "give each its own name =>, or both the same if they are to learn together",
            ));
        }
        // A vocabulary for one column of two tables, such as an item's id, is meant to be shared.
        let spelled = only_column(&mut argument.clone()).unwrap_or_else(|| argument.to_string());
        let is_vocabulary = matches!(definition.name, "categorify" | "label_encode");
        let earlier = self.calls.unnamed.insert(name.clone(), spelled.clone());
        if earlier.is_some_and(|earlier| !(in_this_select || is_vocabulary && earlier == spelled)) {
            shared.monitor.warn(Warning::SharedState, format_args!(
                "calls of {} in two queries both have the name \"{name}\" by default, so they learn from each other's rows; \
                 give each its own name =>, or both the same if that is meant",
                definition.name
            ));
        }
        Ok(name)
    }

    fn select(&mut self, select: &mut Select) -> Result<()> {
        self.unnamed.clear();
        self.calls_in(&mut select.from, CallPlace::default())?;
        wildcards::expand(select, &mut |item, from| self.schema_of(item, from))?;
        if columns::is_used(&mut select.projection) {
            let schema = self.schema(&select.from)?;
            for stack in columns::expand(&mut select.projection, &schema, self.params)? {
                if self.host.differ_in_order(&stack) {
                    self.host.shared().monitor.warn(Warning::ColumnOrder, format_args!(
                        "the files differ in the order of their columns, so another file could move those that stack has as {}; \
                         name them in place of COLUMNS",
                        stack.join(", ")
                    ));
                }
                self.host.shared().stacks.push(stack);
            }
        }
        if columns::is_used(&mut select.selection) {
            let schema = self.schema(&select.from)?;
            select.selection = select
                .selection
                .take()
                .map(|it| columns::for_all(it, &schema, self.params))
                .transpose()?;
        }
        let is_plain = select.distinct.is_none()
            && matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        let is_final = self.items.is_some() && self.open.len() == 1;
        for item in &mut select.projection {
            let output = match item {
                SelectItem::ExprWithAlias { expr, alias } => {
                    let named = self
                        .items
                        .unwrap_or_default()
                        .iter()
                        .find_map(|item| item.name_of(&alias.value));
                    has_one_state(expr).then(|| named.unwrap_or_else(|| alias.value.clone()))
                }
                _ => None,
            };
            let from = is_plain.then_some(&select.from[..]);
            self.calls_in(item, CallPlace { output: output.as_deref(), from, is_final })?;
        }
        Ok(())
    }

    fn calls_in(&mut self, node: &mut impl VisitMut, place: CallPlace) -> Result<()> {
        each_expr(node, &mut |expr| {
            let (definition, name) = (definition_of(expr), called_name(expr));
            let Expr::Function(function) = expr else { return Ok(()) };
            let span = span_of(&function.name);
            let foreign = name.as_ref().filter(|it| self.host.shared().foreign.contains_key(*it));
            if let Some(name) = foreign {
                let resolved = self.resolve_foreign(name, function, place);
                return resolved.map(|resolved| *expr = resolved).map_err(|error| error.at(span));
            }
            let resolved = match definition {
                Some(definition) if !self.host.has_function(definition.name) => {
                    self.resolve(definition, function, place).map(|resolved| *expr = resolved)
                }
                _ if name.as_deref() == Some(COLUMNS) => {
                    Err(Error::spec("COLUMNS stands only in a select list or in WHERE")
                        .with_help("name the columns here, or select them in a subquery"))
                }
                _ => Ok(()),
            };
            resolved.map_err(|error| error.at(span))
        })
    }

    fn resolve(
        &mut self,
        definition: &'static Definition,
        function: &Function,
        place: CallPlace,
    ) -> Result<Expr> {
        let (mut expressions, mut constants) = (Vec::new(), BTreeMap::new());
        let mut arguments = plain_arguments(definition.name, function)?;
        if definition.parameters[0].takes == Takes::Expressions {
            // A number after the values is for the next parameter, if that must be given.
            let ends_at_number =
                definition.parameters.get(1).is_some_and(|it| it.takes == Takes::Constant);
            let is_number = |it| self.params.constant(it).is_ok_and(|it| it.as_float().is_some());
            let is_constant =
                |it| ends_at_number && (is_number(it) || it.to_string().starts_with('$'));
            while let [_, next, ..] = arguments
                && let (None, value) = parts(next)?
                && !is_constant(value)
                && !(ends_at_number && assigned(next).is_some())
            {
                expressions.push(parts(&arguments[0])?.1.clone());
                arguments = &arguments[1..];
            }
        }
        let mut named = Vec::new();
        let names: Vec<_> = definition.parameters.iter().map(|parameter| parameter.name).collect();
        for (parameter, given) in
            definition.parameters.iter().zip(bind(definition.name, arguments, &names)?)
        {
            match (parameter.takes, given) {
                (Takes::Expression | Takes::Expressions | Takes::MaybeExpression, Some(given)) => {
                    expressions.push(self.expression(definition, parameter.name, given));
                    named.push(parameter.name);
                }
                (_, Some(given)) if !parameter.takes_word && has_word(given) => {
                    return Err(Error::spec(format!("the {} must be a constant, not a column", parameter.name))
                        .with_help("write quoted text or a $parameter, and choose among several calls with CASE")
                        .at(span_of(given)));
                }
                (_, Some(given)) => {
                    _ = constants.insert(parameter.name, self.params.constant(given)?)
                }
                (Takes::Expression | Takes::Expressions | Takes::Constant, None) => {
                    return Err(Error::spec(format!(
                        "{} needs its argument \"{}\"",
                        definition.name, parameter.name
                    ))
                    .with_help(format!("write {}", definition.usage())));
                }
                (takes, None) => {
                    constants.extend(takes.default_value().map(|value| (parameter.name, value)))
                }
            }
        }
        if definition.timing == Timing::Fitted
            && !constants.contains_key("name")
            && let Some(name) =
                place.output.map(String::from).or_else(|| only_column(&mut expressions[0]))
        {
            let name = self.default_name(definition, name, &expressions)?;
            constants.insert("name", name.into());
        }
        // Once it is loaded, it reads neither labels nor folds.
        if definition.name == "target_encode" && self.host.shared().loads_targets() {
            expressions.truncate(1);
        }
        if let ("decode_image" | "decode_audio", [bytes]) = (definition.name, &expressions[..]) {
            let schema = place.from.and_then(|from| self.schema(from).ok());
            expressions.extend(schema.and_then(|schema| columns::row_name(bytes, &schema)));
        }
        let view =
            constants.get("view").and_then(|view| view.as_text()).map(|name| self.view(name));
        let (view, shared) = (view.transpose()?, self.host.shared());
        let draw = constants.get("draw").and_then(Value::as_text);
        let named_site = draw.map(|name| FIRST_NAMED_SITE | xxh3_64(name.as_bytes()) >> 2);
        let site = CallSite {
            shared,
            constants,
            view,
            expressions: expressions.len(),
            given: named,
            digests: Vec::new(),
        };
        let built = site.build(definition, span_of(&function.name))?;
        Ok(self.finish(built, expressions, named_site, place))
    }

    fn resolve_foreign(
        &mut self,
        name: &str,
        function: &Function,
        place: CallPlace,
    ) -> Result<Expr> {
        let unnamed = |argument| match parts(argument)? {
            (None, value) => Ok(value.clone()),
            _ => Err(Error::spec(format!("{name} takes its arguments in order, and not by name"))),
        };
        let arguments =
            plain_arguments(name, function)?.iter().map(unnamed).collect::<Result<Vec<_>>>()?;
        let built =
            self.host.shared().foreign_call(name, arguments.len(), span_of(&function.name))?;
        Ok(self.finish(built, arguments, None, place))
    }

    /// Adds the call's draws, if it has any: those of `site`, or its own.
    fn finish(
        &mut self,
        built: Call,
        mut arguments: Vec<Expr>,
        site: Option<u64>,
        place: CallPlace,
    ) -> Expr {
        if built.draws() {
            let range = usize::from(place.is_final);
            let own = FIRST_SITES[range] + self.calls.draws[range];
            arguments.push(call(RANDOM, [literal(&site.unwrap_or(own).into())]));
            self.calls.draws[range] += 1;
        }
        call(&self.host.register(built, &arguments), arguments)
    }

    /// Constant tools become JSON, since no one SQL type holds schemas that differ in their keys.
    fn expression(&self, definition: &Definition, name: &str, given: &Expr) -> Expr {
        let is_json = definition.name == "tokenize_chat" && name != "messages";
        match (is_json && !has_word(given)).then(|| self.params.constant(given)) {
            Some(Ok(value @ (Value::List(_) | Value::Struct(_)))) => {
                literal(&JsonText::of_constant(&value).into())
            }
            _ => given.clone(),
        }
    }

    /// The columns of `from`.
    fn schema(&mut self, from: &[TableWithJoins]) -> Result<DFSchemaRef> {
        self.schema_of(SelectItem::Wildcard(Default::default()), from)
    }

    fn schema_of(&mut self, item: SelectItem, from: &[TableWithJoins]) -> Result<DFSchemaRef> {
        let mut query = template("SELECT 1")?;
        if let Some(select) = first_select(&mut query.body) {
            (select.projection, select.from) = (vec![item], from.to_vec());
            select.from.iter_mut().for_each(asof::stand_in);
        }
        Ok(self.plan(query)?.schema().clone())
    }

    /// A view's name is one word. Anything else is a path.
    fn view(&mut self, name: &str) -> Result<LogicalPlan> {
        let quote = if name.contains(['.', '/', '*']) { '\'' } else { '"' };
        let cte = self
            .ctes
            .iter()
            .rev()
            .map(|cte| &cte.alias.name.value)
            .find(|cte| cte.eq_ignore_ascii_case(name));
        let table = Ident::with_quote(quote, cte.map_or(name, String::as_str));
        let mut query = template("SELECT * FROM t")?;
        each_table(&mut query, &mut |only| {
            if let TableFactor::Table { name, .. } = only {
                *name = ObjectName::from(vec![table.clone()]);
            }
            Ok(())
        })?;
        self.plan(query)
    }

    fn plan(&mut self, mut query: Query) -> Result<LogicalPlan> {
        // One query around another for each, since an inner name may hide an outer.
        for cte in self.ctes.iter().rev() {
            let mut outer = template("WITH t AS (SELECT 1) SELECT 1")?;
            outer.with.iter_mut().for_each(|with| with.cte_tables = vec![cte.clone()]);
            *outer.body = SetExpr::Query(Box::new(query));
            query = outer;
        }
        self.host.plan(query, self.params)
    }
}
