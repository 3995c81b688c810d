//! What decides the rows of one partition of a row-wise relation, besides the files that it reads.

use datafusion::logical_expr::LogicalPlan;

use super::Plan;
use super::inspect::{inspect, visit_steps};
use super::key::plan_key_without;
use crate::error::Result;
use crate::query::{Input, InputKind, RowWise};
use crate::snapshot::cache::REVISION;
use crate::source::Table;

pub(crate) struct RowWiseKey {
    pub hash: u128,
    /// It draws at random, so its rows also follow from the partition's number.
    pub draws: bool,
    pub is_costly: bool,
}

impl Plan {
    /// `None` if stored rows cannot stand for it: it reads other tables than files, or differs from
    /// run to run.
    pub fn row_wise_key(&self, rows: &RowWise) -> Result<Option<RowWiseKey>> {
        let facts = inspect(&rows.step)?;
        if !rows.reads_only_files() || facts.changing.is_some() || self.changing.is_some() {
            return Ok(None);
        }
        let mut scanned = Vec::new();
        visit_steps(&rows.step, &mut |step| {
            if let LogicalPlan::TableScan(scan) = step {
                scanned.extend(Input::of(&scan.source).map(std::ptr::from_ref));
            }
            Ok(())
        })?;
        let streamed = rows.scans.iter().filter_map(|(source, _)| Input::of(source));
        let streamed: Vec<_> = streamed.map(std::ptr::from_ref).collect();
        // A table that is also read whole, as in a join to itself, counts with all its files.
        let is_only_streamed = |input: &Input| {
            let count =
                |all: &[*const Input]| all.iter().filter(|&&it| std::ptr::eq(it, input)).count();
            count(&streamed) == count(&scanned)
        };
        let needed = self.needs.identity(&self.needs.called_in(&rows.step)?);
        let settings =
            format!("{:?}", (REVISION, facts.draws.then_some(self.compiler.seed), needed));
        Ok(Some(RowWiseKey {
            hash: plan_key_without(&rows.step, &settings, &is_only_streamed)?,
            draws: facts.draws,
            is_costly: facts.is_costly,
        }))
    }

    /// Each table, with what messages call it.
    pub fn tables(&self) -> impl Iterator<Item = (&str, &dyn Table)> {
        self.inputs.iter().filter_map(|input| match &input.kind {
            InputKind::Table(table) => Some((&*input.label, &**table)),
            _ => None,
        })
    }
}
