//! Counting and listing the rows that `on_error = 'skip'` has left out.

use super::core::Core;
use super::counters::FailedStep;
use super::seek::FoundStep;
use crate::bad_rows::{BadRow, MaxErrors};
use crate::error::{ErrorKind, Result};
use crate::feed::FailedRows;
use crate::message::cut;
use crate::source::FileRow;
use crate::task::TaskContext;
use crate::warning::Warning;

const MOST_LISTED: usize = 20_000;
const REASON_CHARACTERS: usize = 300;

impl Core {
    /// `count` have failed in this pass, and its epoch has `rows` over all ranks or, if that is not
    /// known, has had so many.
    pub fn note_failures(
        &self,
        failed: &FailedRows,
        (epoch, step): (u64, FoundStep),
        count: u64,
        (rows, is_known): (u64, bool),
    ) -> Result<()> {
        let Some((_, first)) = failed.first() else { return Ok(()) };
        let (most, world) = (self.settings.max_errors, self.settings.world as f64);
        // A rank knows only its own count, which chance puts above its share.
        let share = most.of(rows) as f64 / world;
        let mut allowed = (share + 5.0 * share.sqrt() + 5.0) as u64;
        if is_known || matches!(most, MaxErrors::Rows(_)) {
            allowed = allowed.min(most.of(rows));
        }
        let mut all = self.counters.late_failures.lock();
        if all.count == 0 {
            let message = first.message();
            let warning = format_args!(
                "rows that fail are replaced by copies, false in __real; the first: {message}"
            );
            self.context.monitor.warn(Warning::BadRows, warning);
        }
        all.count += failed.len() as u64;
        if all.listed < MOST_LISTED {
            all.listed += failed.len();
            let reason = |(row, error): &(usize, crate::Error)| {
                (*row, cut(error.message(), REASON_CHARACTERS).to_string())
            };
            all.steps.push(FailedStep {
                epoch,
                earlier: step.earlier,
                step: step.own,
                reasons: failed.iter().map(reason).collect(),
            });
        }
        match count > allowed {
            true => Err(most.passed(
                format_args!("{count} rows of this rank have failed in epoch {epoch}"),
                first.message(),
            )),
            false => self.context.monitor.check_warnings(),
        }
    }

    pub fn bad_count(&self) -> u64 {
        let of_tables =
            self.plan().map_or(0, |plan| plan.tables().map(|it| it.1.bad_count()).sum());
        of_tables + self.counters.late_failures.lock().count
    }

    pub fn bad_rows(&self, context: &TaskContext) -> Result<Vec<BadRow>> {
        let steps = std::mem::take(&mut self.counters.late_failures.lock().steps);
        for FailedStep { epoch, earlier, step, reasons } in steps {
            let step = FoundStep { earlier, own: step, is_of_another: false };
            let rows = Vec::from_iter(reasons.iter().map(|it| it.0));
            let sources = match self.sources_in_step(epoch, &step, &rows, context) {
                Err(error) if error.kind() != ErrorKind::Setting => return Err(error),
                sources => sources.unwrap_or_default(),
            };
            let mut all = self.counters.late_failures.lock();
            for (at, (_, reason)) in reasons.into_iter().enumerate() {
                if sources.get(at).is_none_or(|(place, _)| all.places.insert(*place)) {
                    let source = sources.get(at).and_then(|it| it.1.clone());
                    let (file, file_row) = source.map(|FileRow { file, row }| (file, row)).unzip();
                    all.found.push(BadRow { file, file_row, reason });
                }
            }
        }
        let mut rows: Vec<_> =
            self.plan()?.tables().flat_map(|(_, table)| table.bad_rows()).collect();
        rows.extend_from_slice(&self.counters.late_failures.lock().found);
        Ok(rows)
    }

    /// What a message calls the row at `row` of a step's batch.
    pub fn name_row(
        &self,
        epoch: u64,
        step: &FoundStep,
        row: usize,
        context: &TaskContext,
    ) -> String {
        let is_built = self.build().is_ok_and(|build| build.is_built());
        let source =
            is_built.then(|| self.sources_in_step(epoch, step, &[row], context).ok()?.pop());
        match source.flatten() {
            Some((_, Some(FileRow { file, row }))) => format!("row {} of {file}", row + 1),
            Some((place, None)) => format!("row {} of the query's result", place + 1),
            None => {
                let step = step.earlier.iter().fold(step.own, |sum, it| sum + it.steps);
                format!("row {} of the batch at step {step}", row + 1)
            }
        }
    }
}
