//! Which of the query's rows some positions of an epoch have.

use std::ops::Range;

use super::Snapshot;
use super::order::EpochOrder;
use super::provenance::RunShape;
use super::windows::EpochWindow;
use crate::error::Result;
use crate::task::TaskContext;

#[derive(Clone, Copy)]
pub(crate) struct TracedRow {
    pub position: u64,
    /// It is no copy in the place of a skipped row.
    pub is_real: bool,
    row: StoredRow,
}

#[derive(Clone, Copy)]
enum StoredRow {
    Numbered(u64),
    InRun(RunShape, u32),
}

impl EpochOrder {
    /// The rows at `positions`, in their order. Under `concat`, a row that is cut comes for each of
    /// its sequences.
    pub fn trace(&self, positions: &Range<u64>, context: &TaskContext) -> Result<Vec<TracedRow>> {
        let (arrangement, mut traced) = (self.snapshot().arrangement, Vec::new());
        for part in self.parts(positions, context) {
            let (EpochWindow { of: windows, number }, positions) = part?;
            let loaded = windows.load_indexed(number, context)?;
            let (local, sources) = (loaded.local(&positions), windows.sources(loaded.source));
            let numbers = arrangement.numbering.map(|_| windows.numbers(loaded.source, context));
            let numbers = numbers.transpose()?;
            let ends = sources.iter().scan(0, |end, (_, rows)| {
                *end += rows.len() as u32;
                Some(*end)
            });
            let ends: Vec<_> = ends.collect();
            let pieces = loaded.pieces(local.clone()).iter();
            let pieces = pieces.map(|piece| (piece.sequence as usize, piece.row as usize));
            let rows = local.clone().filter(|_| !arrangement.packs).map(|row| (row, row));
            for (place, row) in pieces.chain(rows) {
                let (position, index) = (loaded.first + place as u64, loaded.indexes[row]);
                let is_real = loaded.copies(row..row + 1).is_empty();
                let mut add = |row| traced.push(TracedRow { position, is_real, row });
                let Some(numbers) = &numbers else {
                    let source = ends.partition_point(|&end| end <= index);
                    let (run, rows) = &sources[source];
                    add(StoredRow::InRun(run.shape(), rows.end - (ends[source] - index)));
                    continue;
                };
                let stays = loaded.thinned(row..row + 1).next().map(|it| it.1);
                let own =
                    numbers.of(index).enumerate().filter(|it| stays.is_none_or(|all| all[it.0]));
                own.for_each(|(_, number)| add(StoredRow::Numbered(number)));
            }
        }
        Ok(traced)
    }
}

impl Snapshot {
    /// The number of each of `rows`, which are of this snapshot or of a round on the way to it.
    pub fn numbers_of(
        &self,
        rows: &[TracedRow],
        threads: usize,
        context: &TaskContext,
    ) -> Result<Vec<u64>> {
        let (mut numbered, mut in_runs) = (Vec::new(), Vec::new());
        for traced in rows {
            match traced.row {
                StoredRow::Numbered(number) => numbered.push(number),
                StoredRow::InRun(run, index) => in_runs.push((run, index)),
            }
        }
        // A snapshot has only one of the two kinds.
        Ok([numbered, self.provenance(context)?.numbers(&in_runs, &context.threads(threads))?]
            .concat())
    }
}
