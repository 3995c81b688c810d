//! `PIVOT` as filtered aggregates, and `UNPIVOT` as an `unnest`.

use datafusion::common::DFSchema;
use sqlparser::ast::{
    Expr, ExprWithAlias, FunctionArguments, GroupByExpr, Ident, NullInclusion, PivotValueSource,
    Query, SelectItem, TableFactor, VisitMut,
};

use super::arguments::parts;
use super::columns::{matched_by, reference};
use super::params::Params;
use super::syntax::{call, called_name, first_select, literal, span_of};
use super::template::{all_of, derived, filled, named, quoted, selecting};
use super::tokens::{KEYS_MARK, unlisted_values};
use super::walk::each_expr;
use crate::error::{Error, Result};
use crate::value::Value;

/// The table that `table` turns, if it is either.
pub(super) fn source(table: &TableFactor) -> Option<&TableFactor> {
    match table {
        TableFactor::Pivot { table, .. } | TableFactor::Unpivot { table, .. } => Some(table),
        _ => None,
    }
}

/// `schema` is that of the [`source`].
pub(super) fn expand(
    table: &mut TableFactor,
    schema: &DFSchema,
    params: &Params,
    is_aggregate: &dyn Fn(&str) -> bool,
) -> Result<()> {
    let (query, alias) = match table.clone() {
        TableFactor::Pivot {
            table,
            aggregate_functions,
            value_column,
            value_source,
            default_on_null,
            alias,
        } => {
            let PivotValueSource::List(values) = value_source else {
                return Err(unlisted_values().at(value_column.first().and_then(span_of)));
            };
            let pivot = Pivot {
                measures: aggregate_functions,
                columns: value_column,
                values,
                default: default_on_null,
            };
            (pivot.query(*table, schema, params, is_aggregate)?, alias)
        }
        TableFactor::Unpivot { table, value, name, columns, null_inclusion, alias } => {
            let keeps_nulls = null_inclusion == Some(NullInclusion::IncludeNulls);
            (unpivot(*table, (name, value), columns, keeps_nulls, schema, params)?, alias)
        }
        _ => return Ok(()),
    };
    *table = derived(query, alias, None, None);
    Ok(())
}

/// The columns of `schema` that `node` does not read.
fn others(node: &mut impl VisitMut, schema: &DFSchema) -> Result<Vec<SelectItem>> {
    let mut read = Vec::new();
    each_expr(node, &mut |expr| {
        match expr {
            Expr::Identifier(name) => read.push(name.value.to_lowercase()),
            Expr::CompoundIdentifier(path) => {
                read.extend(path.iter().map(|it| it.value.to_lowercase()))
            }
            _ => {}
        }
        Ok(())
    })?;
    let fields = schema.fields().iter().enumerate();
    let unread = fields.filter(|(_, field)| !read.contains(&field.name().to_lowercase()));
    Ok(unread.map(|(at, _)| SelectItem::UnnamedExpr(reference(schema, at))).collect())
}

struct Pivot {
    measures: Vec<ExprWithAlias>,
    columns: Vec<Expr>,
    values: Vec<ExprWithAlias>,
    default: Option<Expr>,
}

impl Pivot {
    fn query(
        mut self,
        table: TableFactor,
        schema: &DFSchema,
        params: &Params,
        is_aggregate: &dyn Fn(&str) -> bool,
    ) -> Result<Query> {
        let listed = self.measures.pop_if(|it| called_name(&it.expr).as_deref() == Some(KEYS_MARK));
        let mut items = match listed.map(|it| it.expr) {
            Some(Expr::Function(sqlparser::ast::Function {
                args: FunctionArguments::List(list),
                ..
            })) => {
                let key = |it| Ok(SelectItem::UnnamedExpr(parts(it)?.1.clone()));
                list.args.iter().map(key).collect::<Result<_>>()?
            }
            _ => {
                let measures = self.measures.iter().map(|it| it.expr.clone());
                others(&mut Vec::from_iter(measures.chain(self.columns.clone())), schema)?
            }
        };
        let keys = items.iter().filter_map(|item| match item {
            SelectItem::UnnamedExpr(key) => Some(key.clone()),
            _ => None,
        });
        let keys = GroupByExpr::Expressions(keys.collect(), Vec::new());
        for value in &self.values {
            let (test, label) = self.test_and_label(value, params)?;
            for ExprWithAlias { expr, alias } in &self.measures {
                let name = match alias {
                    Some(alias) => format!("{label}_{}", alias.value),
                    None if self.measures.len() == 1 => label.clone(),
                    None => {
                        return Err(Error::spec(
                            "each of a PIVOT's several aggregates needs a name",
                        )
                        .with_help("add AS and a name")
                        .at(span_of(expr)));
                    }
                };
                let measure = filtered(expr.clone(), &test, is_aggregate)?;
                let or_default = self
                    .default
                    .iter()
                    .fold(measure, |it, other| call("coalesce", [it, other.clone()]));
                items.push(named(or_default, name));
            }
        }
        let mut query = selecting(items, table)?;
        first_select(&mut query.body).into_iter().for_each(|select| select.group_by = keys.clone());
        Ok(query)
    }

    fn test_and_label(&self, value: &ExprWithAlias, params: &Params) -> Result<(Expr, String)> {
        let values = match &value.expr {
            Expr::Tuple(values) => &values[..],
            one => std::slice::from_ref(one),
        };
        if values.len() != self.columns.len() {
            return Err(Error::spec("a value of PIVOT needs one part for each column after FOR")
                .at(span_of(&value.expr)));
        }
        let (mut tests, mut labels) = (Vec::new(), Vec::new());
        for (column, value) in self.columns.iter().zip(values) {
            let (value, label) = match (value, params.constant(value)) {
                (Expr::TypedString(typed), _) => {
                    (value.clone(), typed.value.clone().into_string().unwrap_or_default())
                }
                (_, Ok(Value::Text(text))) => (literal(&text.as_str().into()), text),
                (_, other) => (value.clone(), other?.to_string()),
            };
            tests.push(filled("(__0 IS NOT DISTINCT FROM __1)", &[column, &value])?);
            labels.push(label);
        }
        let label = value.alias.as_ref().map_or_else(|| labels.join("_"), |it| it.value.clone());
        Ok((all_of(tests).unwrap_or(literal(&true.into())), label))
    }
}

fn filtered(mut measure: Expr, test: &Expr, is_aggregate: &dyn Fn(&str) -> bool) -> Result<Expr> {
    let mut found = false;
    each_expr(&mut measure, &mut |part| {
        if let (Some(true), Expr::Function(call)) =
            (called_name(part).map(|it| is_aggregate(&it)), part)
        {
            let own = call.filter.take().map(Expr::Nested);
            (call.filter, found) =
                (all_of(own.into_iter().chain([test.clone()])).map(Box::new), true);
        }
        Ok(())
    })?;
    let wrong = || {
        Error::spec("PIVOT takes aggregates")
            .with_help("write sum(x), or first(x) where a key has one row")
    };
    if found { Ok(measure) } else { Err(wrong().at(span_of(&measure))) }
}

fn unpivot(
    table: TableFactor,
    (name, value): (Ident, Expr),
    listed: Vec<ExprWithAlias>,
    keeps_nulls: bool,
    schema: &DFSchema,
    params: &Params,
) -> Result<Query> {
    let Expr::Identifier(value_name) = &value else {
        return Err(Error::spec("UNPIVOT gives one column of values")
            .with_help("for several, select unnest([a1, a2]) AS a, unnest([b1, b2]) AS b")
            .at(span_of(&value)));
    };
    let (mut labels, mut columns) = (Vec::new(), Vec::new());
    for ExprWithAlias { expr, alias } in listed {
        if let Some(matched) = matched_by(&expr, schema, params)? {
            labels.extend(matched.iter().map(|&at| schema.field(at).name().clone()));
            columns.extend(matched.iter().map(|&at| reference(schema, at)));
            continue;
        }
        let label =
            alias.map(|it| it.value).or_else(|| super::outputs::only_column(&mut expr.clone()));
        labels.push(label.ok_or_else(|| {
            Error::spec("this needs a name").with_help("add AS and one").at(span_of(&expr))
        })?);
        columns.push(expr);
    }
    let mut items = others(&mut columns, schema)?;
    items.push(named(call("unnest", [literal(&labels.into())]), name.value));
    items.push(named(call("unnest", [call("make_array", columns)]), &value_name.value));
    let all = SelectItem::Wildcard(Default::default());
    let mut query = selecting(vec![all], derived(selecting(items, table)?, None, None, None))?;
    let test = Expr::IsNotNull(Box::new(Expr::Identifier(quoted(&value_name.value))));
    first_select(&mut query.body)
        .into_iter()
        .for_each(|it| it.selection = (!keeps_nulls).then(|| test.clone()));
    Ok(query)
}
