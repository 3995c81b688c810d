//! `COLUMNS('regex')`, and other uses of the columns that are in scope.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use regex::RegexBuilder;
use sqlparser::ast::{
    self, ExcludeSelectItem, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    SelectItem, VisitMut, WildcardAdditionalOptions,
};

use super::arguments::{parts, plain_arguments};
use super::params::Params;
use super::syntax::{call, called_name, literal, span_of};
use super::template::all_of;
use super::walk::{count_exprs, each_expr};
use crate::error::{Error, Result};
use crate::query::RANDOM;
use crate::value::Value;

pub(super) const COLUMNS: &str = "columns";
const STACK: &str = "stack";

fn calls(expr: &Expr, name: &str) -> bool {
    called_name(expr).as_deref() == Some(name)
}

pub(super) fn is_used(node: &mut impl VisitMut) -> bool {
    count_exprs(node, &|expr| calls(expr, COLUMNS)) > 0
}

/// Whether `expr` stands for several columns: it has `COLUMNS` outside any `stack` or subquery.
pub(super) fn is_several(expr: &Expr) -> bool {
    let mut outside = expr.clone();
    let _ = each_expr(&mut outside, &mut |part| {
        if calls(part, STACK)
            || matches!(part, Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. })
        {
            *part = Expr::value(ast::Value::Null);
        }
        Ok(())
    });
    is_used(&mut outside)
}

/// Gives the columns that each pattern inside a `stack` stood for.
pub(super) fn expand(
    items: &mut Vec<SelectItem>,
    schema: &DFSchema,
    params: &Params,
) -> Result<Vec<Vec<String>>> {
    let mut stacks = Vec::new();
    each_expr(items, &mut |expr| match calls(expr, STACK) {
        true => expand_stack(expr, schema, params, &mut stacks),
        false => Ok(()),
    })?;
    for mut item in std::mem::take(items) {
        let is_used = is_used(&mut item);
        let (expr, prefix) = match &item {
            SelectItem::UnnamedExpr(expr) if is_used => (expr, String::new()),
            SelectItem::ExprWithAlias { expr, alias } if is_used => {
                (expr, format!("{}_", alias.value))
            }
            _ => {
                items.push(item);
                continue;
            }
        };
        items.extend(copies(expr, schema, params)?.into_iter().map(|(name, expr)| {
            SelectItem::ExprWithAlias {
                expr,
                alias: Ident::with_quote('"', format!("{prefix}{name}")),
            }
        }));
    }
    Ok(stacks)
}

/// A condition that holds where it does for each of the columns.
pub(super) fn for_all(condition: Expr, schema: &DFSchema, params: &Params) -> Result<Expr> {
    let copies =
        copies(&condition, schema, params)?.into_iter().map(|it| Expr::Nested(Box::new(it.1)));
    Ok(all_of(copies).unwrap_or(condition))
}

fn expand_stack(
    stack: &mut Expr,
    schema: &DFSchema,
    params: &Params,
    stacks: &mut Vec<Vec<String>>,
) -> Result<()> {
    let Expr::Function(ast::Function { args: FunctionArguments::List(list), .. }) = stack else {
        return Ok(());
    };
    for mut argument in std::mem::take(&mut list.args) {
        let is_used = is_used(&mut argument);
        match &argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) if is_used => {
                let (names, copies): (_, Vec<_>) =
                    copies(expr, schema, params)?.into_iter().unzip();
                stacks.push(names);
                list.args.extend(
                    copies
                        .into_iter()
                        .map(|copy| FunctionArg::Unnamed(FunctionArgExpr::Expr(copy))),
                );
            }
            _ => list.args.push(argument),
        }
    }
    Ok(())
}

/// `expr` for each column that its pattern matches, with that column's name.
fn copies(expr: &Expr, schema: &DFSchema, params: &Params) -> Result<Vec<(String, Expr)>> {
    let mut found: Option<ColumnPattern> = None;
    each_expr(&mut expr.clone(), &mut |part| match &*part {
        Expr::Function(function) if calls(part, COLUMNS) => {
            let same = pattern(function, params).and_then(|pattern| {
                match found.replace(pattern.clone()) {
                    Some(other) if other != pattern => {
                        Err(Error::spec("one expression can have only one pattern of COLUMNS"))
                    }
                    _ => Ok(()),
                }
            });
            same.map_err(|error| error.at(span_of(part)))
        }
        _ => Ok(()),
    })?;
    let matched =
        found.unwrap_or_default().matches(schema).map_err(|error| error.at(span_of(expr)))?;
    let copy = |(number, index): (usize, usize)| {
        let mut copy = expr.clone();
        let _ = each_expr(&mut copy, &mut |part| {
            if calls(part, COLUMNS) {
                *part = reference(schema, index);
            } else if let Some(site) = random_site(part, params) {
                // Each copy draws on its own.
                *part = call(RANDOM, [literal(&(site + ((number as u64) << 40)).into())]);
            }
            Ok(())
        });
        (schema.field(index).name().clone(), copy)
    };
    Ok(matched.into_iter().enumerate().map(copy).collect())
}

fn random_site(expr: &Expr, params: &Params) -> Option<u64> {
    let Expr::Function(function) = expr else { return None };
    let site = plain_arguments(RANDOM, function).ok().filter(|_| calls(expr, RANDOM))?.first()?;
    params.count(parts(site).ok()?.1, 0, "a site").ok()
}

#[derive(Clone, Default, PartialEq)]
struct ColumnPattern {
    regex: String,
    excluded: Vec<String>,
}

impl ColumnPattern {
    fn matches(&self, schema: &DFSchema) -> Result<Vec<usize>> {
        let mut matched = matching(&self.regex, schema)?;
        for name in &self.excluded {
            let is_it = |at: &usize| schema.field(*at).name().to_lowercase() == name.to_lowercase();
            let names = schema.fields().iter().map(|field| field.name());
            let unknown =
                || Error::spec(format!("unknown column \"{name}\" in *")).suggest(name, names);
            matched.remove(matched.iter().position(is_it).ok_or_else(unknown)?);
        }
        Ok(matched)
    }
}

/// The columns that `expr` matches, if it is a bare `COLUMNS`.
pub(super) fn matched_by(
    expr: &Expr,
    schema: &DFSchema,
    params: &Params,
) -> Result<Option<Vec<usize>>> {
    let (Expr::Function(function), true) = (expr, calls(expr, COLUMNS)) else { return Ok(None) };
    let matched = pattern(function, params).and_then(|pattern| pattern.matches(schema));
    matched.map(Some).map_err(|error| error.at(span_of(expr)))
}

/// The names after `EXCLUDE` or `EXCEPT`.
pub(super) fn excluded(options: &WildcardAdditionalOptions) -> Vec<Ident> {
    let names = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let excepted = options
        .opt_except
        .iter()
        .flat_map(|it| it.additional_elements.iter().chain([&it.first_element]));
    names.iter().filter_map(|name| name.0.last()?.as_ident()).chain(excepted).cloned().collect()
}

fn pattern(function: &ast::Function, params: &Params) -> Result<ColumnPattern> {
    let wrong = || {
        Error::spec("COLUMNS takes one regular expression")
            .with_help("write COLUMNS('c[0-9]+'), COLUMNS(['a', 'b']), or COLUMNS(* EXCLUDE (id))")
    };
    let all_but = |names: Vec<Ident>| {
        Ok(ColumnPattern {
            regex: "(?s).*".into(),
            excluded: names.into_iter().map(|it| it.value).collect(),
        })
    };
    let regex = match plain_arguments("COLUMNS", function)? {
        [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] => return all_but(Vec::new()),
        [FunctionArg::Unnamed(FunctionArgExpr::WildcardWithOptions(options))]
            if options.opt_replace.is_none() && options.opt_rename.is_none() =>
        {
            return all_but(excluded(options));
        }
        [only] => match params
            .constant(parts(only).map_err(|_| wrong())?.1)
            .map_err(|error| error.with_help(wrong().help().unwrap_or_default()))?
        {
            Value::Text(regex) => Some(regex),
            Value::List(names) => {
                let names = names.iter().map(|name| name.as_text().map(regex::escape));
                names.collect::<Option<Vec<_>>>().map(|names| names.join("|"))
            }
            _ => None,
        },
        _ => None,
    };
    Ok(ColumnPattern { regex: regex.ok_or_else(wrong)?, excluded: Vec::new() })
}

fn matching(pattern: &str, schema: &DFSchema) -> Result<Vec<usize>> {
    let wrong = |cause: regex::Error| {
        let cause = cause.to_string();
        let reason = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
        Error::spec(format!("COLUMNS has a wrong pattern: {reason}"))
    };
    // Alone first, so that its brackets cannot close ours.
    RegexBuilder::new(pattern).build().map_err(wrong)?;
    for any_case in [false, true] {
        let whole = RegexBuilder::new(&format!("^(?:{pattern})$"))
            .case_insensitive(any_case)
            .build()
            .map_err(wrong)?;
        let matched: Vec<_> = (0..schema.fields().len())
            .filter(|&at| whole.is_match(schema.field(at).name()))
            .collect();
        if !matched.is_empty() {
            return Ok(matched);
        }
    }
    let names: Vec<_> =
        schema.fields().iter().take(20).map(|field| field.name().as_str()).collect();
    Err(Error::spec(format!("COLUMNS('{pattern}') matches no column")).with_help(format!(
        "the pattern must match a whole name; the columns start {}",
        names.join(", ")
    )))
}

pub(super) fn reference(schema: &DFSchema, index: usize) -> Expr {
    let (table, field) = schema.qualified_field(index);
    let name = Ident::with_quote('"', field.name());
    match table.filter(|_| schema.fields_with_unqualified_name(field.name()).len() > 1) {
        Some(table) => Expr::CompoundIdentifier(vec![Ident::with_quote('"', table.table()), name]),
        None => Expr::Identifier(name),
    }
}

/// The column beside `column`, or the field beside it in its struct, that tells a person its row.
pub(super) fn row_name(column: &Expr, schema: &DFSchema) -> Option<Expr> {
    const NAMES: [&str; 7] = ["path", "file_name", "filename", "url", "id", "image_id", "key"];
    let path = match column {
        Expr::Identifier(name) => std::slice::from_ref(name),
        Expr::CompoundIdentifier(parts) => parts,
        _ => return None,
    };
    let is_at = |index: usize, path: &[Ident]| match (schema.qualified_field(index), path) {
        ((_, field), [name]) => *field.name() == name.value,
        ((Some(table), field), [own, name]) => {
            table.table() == own.value && *field.name() == name.value
        }
        _ => false,
    };
    let find = |path| (0..schema.fields().len()).find(|&index| is_at(index, path));
    let whole = find(path).or_else(|| find(&path[..path.len() - 1]))?;
    if let DataType::Struct(fields) = schema.field(whole).data_type()
        && fields.find("path").is_some()
    {
        return Some(call("get_field", [reference(schema, whole), literal(&"path".into())]));
    }
    let is_beside = |index: usize, name: &str| {
        let (table, field) = schema.qualified_field(index);
        table == schema.qualified_field(whole).0
            && field.name().eq_ignore_ascii_case(name)
            && !field.data_type().is_nested()
    };
    let index = NAMES
        .iter()
        .find_map(|name| (0..schema.fields().len()).find(|&index| is_beside(index, name)))?;
    Some(reference(schema, index))
}
