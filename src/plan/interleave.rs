//! Takes the plan of an interleave apart, into one for each view.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection, Union};

use super::inspect::{blocking_name, visit_steps};
use crate::error::{Error, Result};
use crate::spec::{Ending, INTERLEAVED, InterleaveCall, Settings, Shuffle};

const ENDLESS: &str = "interleave is an endless stream, so the query cannot sort or limit it";
const END_IT: &str = "set steps_per_epoch, and put any LIMIT in the views";

/// Refuses the settings that do not go with `call`, or that need one.
pub(super) fn check(
    call: Option<&InterleaveCall>,
    settings: &Settings,
    ending: &Ending,
) -> Result<()> {
    let refusals: &[_] = match call {
        None => &[
            (
                settings.shares.is_some(),
                "shares is for a query that reads interleave(…), and this one does not",
                "write FROM interleave(web => 0.7, code => 0.3); the shares of mix are set in the spec",
            ),
            (
                settings.steps_per_epoch.is_some() && settings.shuffle == Shuffle::Global,
                "steps_per_epoch is for the streaming shuffle and the progressive one, and for interleave",
                "to shorten each epoch, add LIMIT after ORDER BY random()",
            ),
        ],
        Some(_) => &[
            (ending.sorted || ending.limit.is_some() || ending.offset > 0, ENDLESS, END_IT),
            (
                settings.steps_per_epoch.is_none(),
                "interleave is an endless stream, so it needs steps_per_epoch",
                "pass --steps-per-epoch, or write SET loader.steps_per_epoch = 1000",
            ),
            (
                settings.shuffle == Shuffle::Streaming,
                "interleave takes each view's rows from a snapshot, which the streaming shuffle has not",
                "use --shuffle global",
            ),
            (
                settings.bucket_by.is_some(),
                "interleave chooses a step's rows by their views, and bucket_by by their lengths",
                "use pack to save padding, or weigh the views with sample_by in place of interleave",
            ),
            (
                settings.refresh,
                "interleave goes on through its views from epoch to epoch, so refresh cannot change them",
                "leave refresh out, and take new files in with a new run",
            ),
        ],
    };
    match refusals.iter().find(|it| it.0) {
        Some((_, message, help)) => Err(Error::setting(message).with_help(help)),
        None => Ok(()),
    }
}

/// For each view, `plan` as if the interleave had only that.
pub(super) fn split(plan: &LogicalPlan, call: &InterleaveCall) -> Result<Vec<LogicalPlan>> {
    let mut uses = 0;
    visit_steps(plan, &mut |step| {
        uses += usize::from(marker(step) == Some(""));
        Ok(())
    })?;
    let views = views(plan, false).map_err(|error| error.at(call.span))?;
    if uses != 1 || views.len() != call.views.len() {
        let what = "is read twice or not at all, or in a subquery or CREATE TABLE";
        return Err(misplaced(what).at(call.span));
    }
    Ok(views)
}

fn misplaced(what: &str) -> Error {
    Error::spec(format!("interleave gives the final query its rows one by one, and here it {what}"))
        .with_help("do that in each of its views, or use mix(…), which is a table like any other")
}

/// What follows [`INTERLEAVED`] in the alias that `step` is.
fn marker(step: &LogicalPlan) -> Option<&str> {
    let LogicalPlan::SubqueryAlias(alias) = step else { return None };
    alias.alias.table().strip_prefix(INTERLEAVED)
}

/// None if `step` does not read the interleave. `is_inside` below the alias of its union.
fn views(step: &LogicalPlan, is_inside: bool) -> Result<Vec<LogicalPlan>> {
    if marker(step).is_some_and(|number| !number.is_empty()) {
        return Ok(vec![step.clone()]);
    }
    let mut all = Vec::new();
    for (at, input) in step.inputs().into_iter().enumerate() {
        for view in views(input, is_inside || marker(step).is_some())? {
            all.push(match step {
                LogicalPlan::Union(union) if is_inside => as_union(view, union)?,
                _ if keeps_rows_apart(step, at) => {
                    let mut inputs = (0..).map(|own| (own == at).then(|| view.clone()));
                    let replace =
                        |old| Ok(Transformed::yes(inputs.next().flatten().unwrap_or(old)));
                    step.clone().map_children(replace)?.data
                }
                LogicalPlan::Limit(_) => return Err(Error::setting(ENDLESS).with_help(END_IT)),
                _ => {
                    let name = blocking_name(step).unwrap_or("UNION ALL");
                    return Err(misplaced(&format!("goes into {name}")));
                }
            });
        }
    }
    Ok(all)
}

/// Whether what `step` makes of a row of its input `at` does not depend on the other rows there.
fn keeps_rows_apart(step: &LogicalPlan, at: usize) -> bool {
    match step {
        LogicalPlan::Join(join) => match join.join_type {
            JoinType::Inner => true,
            JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti => at == 0,
            JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => at == 1,
            _ => false,
        },
        LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Unnest(_) => true,
        _ => false,
    }
}

/// `input` with the columns of `union`.
fn as_union(input: LogicalPlan, union: &Union) -> Result<LogicalPlan> {
    let column = |(own, (table, field)): (_, (Option<&_>, &arrow::datatypes::FieldRef))| {
        let typed = Expr::Column(own).cast_to(field.data_type(), input.schema())?;
        Ok(typed.alias_qualified(
            Option::<&datafusion::common::TableReference>::cloned(table),
            field.name(),
        ))
    };
    let columns = input.schema().columns().into_iter().zip(union.schema.iter()).map(column);
    Ok(LogicalPlan::Projection(Projection::try_new(
        columns.collect::<Result<_>>()?,
        Arc::new(input),
    )?))
}
