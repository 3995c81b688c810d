//! `FROM interleave(…)`, which is planned as the union of its views, so that they get the same
//! columns and the same fitted state. Aliases mark the union and each view, for the planner to take
//! them apart again.

use std::ops::Range;

use sqlparser::ast::{Query, TableFactor};

use super::params::Params;
use super::sampling::{fill_views, views_and_shares};
use super::syntax::{single_name, span_of};
use super::template::{derived, template};
use super::walk::each_table;
use crate::error::{Error, Result, Span};

/// The alias of the union. That of a view has the view's number after it.
pub(crate) const INTERLEAVED: &str = "__interleaved";
const MAX_VIEWS: usize = 1000;

pub(crate) struct InterleaveCall {
    /// Each with its share.
    pub views: Vec<(String, f64)>,
    pub span: Option<Span>,
}

/// `found` takes the call, of which a spec may have one.
pub(crate) fn expand_interleave(
    query: &mut Query,
    params: &Params,
    found: &mut Option<InterleaveCall>,
) -> Result<()> {
    each_table(query, &mut |table| {
        let TableFactor::Table { name, alias, args: Some(call), sample, .. } = table else {
            return Ok(());
        };
        let Some(word) = single_name(name).filter(|it| it.value.eq_ignore_ascii_case("interleave"))
        else {
            return Ok(());
        };
        let span = span_of(name);
        if found.is_some() {
            return Err(Error::spec("a spec can have only one interleave")
                .with_help("name all the views in one, with their shares multiplied out")
                .at(span));
        }
        let views = views_and_shares("interleave", &call.args, MAX_VIEWS, params);
        let views = views.map_err(|error| error.at(span))?;
        let mut query =
            template(&format!("SELECT * FROM ({}) AS {INTERLEAVED}", union(0..views.len())))?;
        fill_views(&mut query, &views)?;
        *table = derived(query, alias.take(), Some(word), sample.take());
        let views = views.into_iter().map(|(name, share)| (name.value, share)).collect();
        *found = Some(InterleaveCall { views, span });
        Ok(())
    })
}

/// As a balanced tree, so that no view lies deep.
fn union(views: Range<usize>) -> String {
    let (first, middle) = (views.start, views.start.midpoint(views.end));
    match views.len() {
        1 => format!("SELECT * FROM (SELECT * FROM __view{first}) AS {INTERLEAVED}{first}"),
        _ => format!("({}) UNION ALL BY NAME ({})", union(first..middle), union(middle..views.end)),
    }
}
