//! `mix` and `TABLESAMPLE`, which become subqueries that call `random()`.
//!
//! Each starts from fixed text. The spec's own names and values go in as nodes of the tree.

use sqlparser::ast::{
    Expr, FunctionArg, Ident, ObjectName, Query, Select, TableFactor, TableSample, TableSampleKind,
    TableSampleUnit,
};

use super::arguments::parts;
use super::params::Params;
use super::syntax::{first_select, literal, single_name, span_of};
use super::template::{all_of, derived, filled, parsed, template};
use super::tokens::SAMPLE_MARK;
use super::walk::{each_expr, each_table};
use crate::error::{Error, Result};
use crate::functions::COPIES;
use crate::value::Value;

const MAX_MIXED_VIEWS: usize = 64;

fn fill(query: &mut Query, hole: &str, value: &Value) {
    let _ = each_expr(query, &mut |expr| {
        if matches!(expr, Expr::Identifier(name) if name.value == hole) {
            *expr = literal(value);
        }
        Ok(())
    });
}

/// Runs before the tables are opened, which would refuse `mix` as unknown.
pub(crate) fn expand_mixes(query: &mut Query, params: &Params) -> Result<()> {
    each_table(query, &mut |table| {
        if let TableFactor::Table { name, alias, args: Some(call), sample, .. } = table
            && let Some(word) =
                single_name(name).filter(|word| word.value.eq_ignore_ascii_case("mix"))
        {
            let query = mix(&call.args, params).map_err(|error| error.at(span_of(name)))?;
            *table = derived(query, alias.take(), Some(word), sample.take());
        }
        Ok(())
    })
}

/// The views that a call of `function` names, each with its share.
pub(super) fn views_and_shares<'a>(
    function: &str,
    arguments: impl IntoIterator<Item = &'a FunctionArg>,
    most: usize,
    params: &Params,
) -> Result<Vec<(Ident, f64)>> {
    let wrong = |what: &str| {
        Error::spec(format!("{function} {what}")).with_help(format!(
            "write {function}(web => 0.7, code => 0.3), with a share for each view"
        ))
    };
    let mut views = Vec::<(Ident, f64)>::new();
    for argument in arguments {
        match parts(argument)? {
            (Some(name), _)
                if views.iter().any(|it| it.0.value.eq_ignore_ascii_case(&name.value)) =>
            {
                return Err(wrong(&format!("is given \"{}\" twice", name.value)));
            }
            _ if views.len() == most => return Err(wrong(&format!("takes 1 to {most} views"))),
            (Some(name), value) => {
                let share =
                    params.constant(value)?.as_float().filter(|share| (0.0..1e300).contains(share));
                let share = share.ok_or_else(|| {
                    wrong("takes shares that are numbers from 0").at(span_of(value))
                })?;
                views.push((name.clone(), share));
            }
            (None, _) => return Err(wrong("needs a view's name before each share")),
        }
    }
    if views.iter().all(|(_, share)| *share == 0.0) {
        return Err(wrong(&format!("takes 1 to {most} views, with shares that are not all 0")));
    }
    Ok(views)
}

/// Puts each of `views` where `query` has `__view` and its number.
pub(super) fn fill_views(query: &mut Query, views: &[(Ident, f64)]) -> Result<()> {
    each_table(query, &mut |table| {
        if let TableFactor::Table { name, .. } = table
            && let Some(Ok(number)) =
                name.to_string().strip_prefix("__view").map(str::parse::<usize>)
        {
            *name = ObjectName::from(vec![views[number].0.clone()]);
        }
        Ok(())
    })
}

fn mix(arguments: &[FunctionArg], params: &Params) -> Result<Query> {
    let (mut others, mut rows) = (Vec::new(), None);
    for argument in arguments {
        match parts(argument)? {
            (Some(name), value)
                if name.quote_style.is_none()
                    && name.value.eq_ignore_ascii_case("rows")
                    && rows.is_none() =>
            {
                rows = Some(params.count(value, 1, "rows")?.into());
            }
            _ => others.push(argument),
        }
    }
    let views = views_and_shares("mix", others, MAX_MIXED_VIEWS, params)?;
    let shares = views.iter().map(|(name, share)| (name.value.clone(), Value::Float(*share)));
    let counts: String =
        (0..views.len()).map(|view| format!("(SELECT count(*) FROM __view{view}), ")).collect();
    let part = |own: usize| {
        format!(
            "SELECT * EXCLUDE (__rank, __copies, __copy) FROM (
               SELECT *, unnest(range(__copies)) AS __copy FROM (
                 SELECT *, {COPIES}(__rank, {counts} own => {own}, shares => __shares, rows => __rows) AS __copies
                 FROM (SELECT *, row_number() OVER (ORDER BY random()) AS __rank FROM __view{own})))"
        )
    };
    let mut query =
        template(&(0..views.len()).map(part).collect::<Vec<_>>().join(" UNION ALL BY NAME "))?;
    fill(&mut query, "__shares", &Value::Struct(shares.collect()));
    fill(&mut query, "__rows", &rows.unwrap_or(Value::Null));
    fill_views(&mut query, &views).map(|()| query)
}

/// Applies `USING SAMPLE`, which is of all that `FROM` gives.
pub(super) fn place_sample(select: &mut Select) -> Result<()> {
    let Some(TableFactor::Table { name, args: Some(call), .. }) =
        select.from.first().map(|it| &it.relation)
    else {
        return Ok(());
    };
    let ([size, is_percent], true) = (&call.args[..], name.to_string() == SAMPLE_MARK) else {
        return Ok(());
    };
    let (size, is_percent) = (parts(size)?.1.clone(), is_percent.to_string() == "true");
    select.from.remove(0);
    if let [only] = &mut select.from[..]
        && only.joins.is_empty()
        && let TableFactor::Table { sample, .. } | TableFactor::Derived { sample, .. } =
            &mut only.relation
        && sample.is_none()
    {
        let sql = format!("t TABLESAMPLE (1 {})", if is_percent { "PERCENT" } else { "ROWS" });
        if let TableFactor::Table { sample: own, .. } = parsed(&sql, |it| it.parse_table_factor())?
        {
            *sample = own;
        }
        if let Some(
            TableSampleKind::AfterTableAlias(own) | TableSampleKind::BeforeTableAlias(own),
        ) = sample
        {
            own.quantity.iter_mut().for_each(|quantity| quantity.value = size.clone());
        }
    } else if is_percent {
        let own = select.selection.take().map(|it| Expr::Nested(Box::new(it)));
        select.selection =
            all_of(own.into_iter().chain([filled("random() * 100 < __0", &[&size])?]));
    } else {
        return Err(Error::spec("USING SAMPLE takes a number of rows only from one table")
            .with_help("write SELECT … FROM (SELECT … FROM a JOIN b …) USING SAMPLE 1000 ROWS")
            .at(span_of(&size)));
    }
    Ok(())
}

/// Runs after the tables are opened, which gives each path its alias.
pub(crate) fn expand_samples(query: &mut Query, params: &Params) -> Result<()> {
    each_table(query, &mut |table| {
        let (sample, alias, name) = match table {
            TableFactor::Table { sample, alias, name, .. } => {
                (sample, alias, single_name(name).cloned())
            }
            TableFactor::Derived { sample, alias, .. } => (sample, alias, None),
            _ => return Ok(()),
        };
        let Some(
            TableSampleKind::BeforeTableAlias(sample) | TableSampleKind::AfterTableAlias(sample),
        ) = sample.take()
        else {
            return Ok(());
        };
        let alias = alias.take();
        let mut query = sampled(&sample, params).map_err(|error| error.at(span_of(table)))?;
        first_select(&mut query.body)
            .into_iter()
            .for_each(|select| select.from[0].relation = table.clone());
        *table = derived(query, alias, name.as_ref(), None);
        Ok(())
    })
}

fn sampled(sample: &TableSample, params: &Params) -> Result<Query> {
    let wrong = |what: &str| {
        Error::spec(format!("TABLESAMPLE {what}"))
            .with_help("write TABLESAMPLE (10 PERCENT) or TABLESAMPLE (1000 ROWS)")
    };
    if sample.seed.is_some() {
        return Err(wrong("is drawn from the loader's seed, so it takes none of its own")
            .with_help("remove it and pass --seed; for a sample that no seed moves, filter by hash_fraction(id)"));
    }
    let Some(quantity) = sample.quantity.as_ref().filter(|_| sample.offset.is_none()) else {
        return Err(wrong("with BUCKET or OFFSET is not supported"));
    };
    let (sql, size) = match (quantity.unit, sample.name) {
        (Some(TableSampleUnit::Rows), _) => (
            "SELECT * FROM t ORDER BY random() LIMIT __size",
            params.count(&quantity.value, 0, "ROWS")?.into(),
        ),
        (Some(TableSampleUnit::Percent), _) | (None, Some(_)) => {
            let percent = params
                .constant(&quantity.value)?
                .as_float()
                .filter(|percent| (0.0..=100.0).contains(percent));
            let percent = percent.ok_or_else(|| wrong("takes a percentage from 0 to 100"))?;
            ("SELECT * FROM t WHERE random() < __size", Value::Float(percent / 100.0))
        }
        (None, None) => return Err(wrong("needs PERCENT or ROWS after its number")),
    };
    let mut query = template(sql)?;
    fill(&mut query, "__size", &size);
    Ok(query)
}
