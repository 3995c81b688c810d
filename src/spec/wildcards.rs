//! `* RENAME` and `a_struct.*`, written out as the columns that they stand for.

use arrow::datatypes::DataType;
use datafusion::common::DFSchemaRef;
use sqlparser::ast::{
    Expr, ObjectName, RenameSelectItem, Select, SelectItem,
    SelectItemQualifiedWildcardKind as Kind, TableFactor, TableWithJoins,
    WildcardAdditionalOptions,
};

use super::columns::{excluded, reference};
use super::syntax::{call, convert_span, literal};
use super::template::named;
use crate::error::{Error, Result};

/// Gives the columns of a select list of one item, over the query's tables.
type DescribeItem<'a> = &'a mut dyn FnMut(SelectItem, &[TableWithJoins]) -> Result<DFSchemaRef>;

pub(super) fn expand(select: &mut Select, describe: DescribeItem) -> Result<()> {
    for mut item in std::mem::take(&mut select.projection) {
        let of_struct = match &item {
            SelectItem::QualifiedWildcard(Kind::Expr(value), _) => Some(value.clone()),
            SelectItem::QualifiedWildcard(Kind::ObjectName(name), _) => column(name, &select.from),
            _ => None,
        };
        let mut describe = |item| describe(item, &select.from);
        let fields = of_struct.and_then(|value| {
            let schema = describe(SelectItem::UnnamedExpr(value.clone())).ok()?;
            let DataType::Struct(fields) = schema.fields().first()?.data_type() else {
                return None;
            };
            let field = |name: &String| {
                (name.clone(), call("get_field", [value.clone(), literal(&name.as_str().into())]))
            };
            Some(Vec::from_iter(fields.iter().map(|it| field(it.name()))))
        });
        let (SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options)) = &mut item
        else {
            select.projection.push(item);
            continue;
        };
        if fields.is_none() && options.opt_rename.is_none() {
            select.projection.push(item);
            continue;
        }
        let options = std::mem::take(options);
        let columns = match fields {
            Some(fields) => fields,
            None => {
                let all = describe(SelectItem::Wildcard(Default::default()))?;
                let own = describe(item)?;
                let column = |(at, (table, field)): (usize, (_, &arrow::datatypes::FieldRef))| {
                    let among_all = all.index_of_column_by_name(table, field.name());
                    let value =
                        among_all.map_or_else(|| reference(&own, at), |at| reference(&all, at));
                    (field.name().clone(), value)
                };
                own.iter().enumerate().map(column).collect()
            }
        };
        select.projection.extend(with_options(columns, options)?);
    }
    Ok(())
}

/// `name` as a column, unless it is one of the tables.
fn column(name: &ObjectName, from: &[TableWithJoins]) -> Option<Expr> {
    let mut path: Vec<_> = name.0.iter().map(|it| it.as_ident().cloned()).collect::<Option<_>>()?;
    if path.len() > 1 {
        return Some(Expr::CompoundIdentifier(path));
    }
    let word = path.pop()?;
    let is_named = |table: &TableFactor| match table {
        TableFactor::Table { alias: Some(own), .. }
        | TableFactor::Derived { alias: Some(own), .. } => {
            own.name.value.eq_ignore_ascii_case(&word.value)
        }
        TableFactor::Table { name: own, .. } => own == name,
        _ => false,
    };
    let has_it = |it: &TableWithJoins| {
        is_named(&it.relation) || it.joins.iter().any(|it| is_named(&it.relation))
    };
    (!from.iter().any(has_it)).then_some(Expr::Identifier(word))
}

fn with_options(
    mut columns: Vec<(String, Expr)>,
    options: WildcardAdditionalOptions,
) -> Result<Vec<SelectItem>> {
    let find = |columns: &[(String, Expr)], name: &sqlparser::ast::Ident| {
        let exact = columns.iter().position(|it| it.0 == name.value);
        exact
            .or_else(|| {
                columns.iter().position(|it| it.0.to_lowercase() == name.value.to_lowercase())
            })
            .ok_or_else(|| {
                Error::spec(format!("unknown column \"{}\" in *", name.value))
                    .suggest(&name.value, columns.iter().map(|it| &it.0))
                    .at(convert_span(name.span))
            })
    };
    for name in excluded(&options) {
        columns.remove(find(&columns, &name)?);
    }
    for replacement in options.opt_replace.into_iter().flat_map(|list| list.items) {
        let at = find(&columns, &replacement.column_name)?;
        columns[at].1 = replacement.expr;
    }
    let renamed = match options.opt_rename {
        Some(RenameSelectItem::Single(one)) => vec![one],
        Some(RenameSelectItem::Multiple(several)) => several,
        None => Vec::new(),
    };
    // All are found first, so that two names can change places.
    let places = renamed.iter().map(|it| find(&columns, &it.ident)).collect::<Result<Vec<_>>>()?;
    places.into_iter().zip(renamed).for_each(|(at, it)| columns[at].0 = it.alias.value);
    Ok(columns.into_iter().map(|(name, value)| named(value, name)).collect())
}
