//! How a plan's scans are divided, and how soon its first rows can come.

use datafusion::logical_expr::LogicalPlan;

use super::inspect::Facts;
use crate::query::{Input, InputKind};
use crate::source::Partitioning;
use crate::spec::{Ending, Settings, Shuffle};
use crate::tuning::Tuning;

/// Why no batch can come until all rows are stored, whatever the shuffle.
pub(super) fn waits_for_all(facts: &Facts, ending: &Ending, interleaves: bool) -> Option<String> {
    match &facts.changing {
        _ if interleaves => Some("interleave must know how many rows each view has".into()),
        _ if !ending.shuffled => Some("it does not end with ORDER BY random()".into()),
        _ if ending.sorted => Some("it sorts its rows".into()),
        _ if ending.limit.is_some() || ending.offset > 0 => {
            Some("its LIMIT is a sample of all rows".into())
        }
        changing => changing.as_ref().map(|name| format!("{name}() differs from run to run")),
    }
}

/// `is_progressive` if the snapshot is read while it is built.
pub(super) fn partitioning(
    facts: &Facts,
    ending: &Ending,
    settings: &Settings,
    is_progressive: bool,
) -> Partitioning {
    let Tuning { run_bytes, partition_bytes, .. } = settings.tuning;
    // Draws follow from the numbers of partitions, as do the last bits of a sum of floats and the
    // sequences of `pack`. So those plans are divided as they were in format 1.
    let depends_on_division = facts.draws || facts.blocking_besides_joins.is_some();
    let packs_once = settings.pack.is_some() && settings.epoch_packing().is_none();
    match settings.shuffle {
        Shuffle::Streaming => Partitioning::Slices { decoded_bytes: (run_bytes / 16).max(1) },
        _ if is_progressive && !depends_on_division => {
            let divisor = if facts.is_costly { 16 } else { 1 };
            Partitioning::SlicesByFile { decoded_bytes: (partition_bytes / divisor).max(1) }
        }
        _ if depends_on_division || packs_once || ending.sorted => {
            Partitioning::Whole { stored_bytes: partition_bytes }
        }
        _ => Partitioning::ByFile { stored_bytes: partition_bytes },
    }
}

/// How many rows `plan` gives, if its tables say and it drops none.
pub(super) fn stated_rows(plan: &LogicalPlan) -> Option<u64> {
    match plan {
        LogicalPlan::TableScan(scan) => match &Input::of(&scan.source)?.kind {
            InputKind::Table(table) => table.rows().filter(|_| scan.filters.is_empty()),
            _ => None,
        },
        // The only extension is the optimizer's barrier.
        LogicalPlan::Projection(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Extension(_)
        | LogicalPlan::Union(_) => {
            plan.inputs().into_iter().try_fold(0u64, |sum, it| sum.checked_add(stated_rows(it)?))
        }
        _ => None,
    }
}
