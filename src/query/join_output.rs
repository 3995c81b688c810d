//! What a join is, and the rows that it gives for the pairs that match.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Field, SchemaRef};
use serde::{Deserialize, Serialize};

use super::join_table::{Condition, JoinTable};
use super::relation::{Flow, Sink};
use super::take::take_rows;
use crate::error::Result;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, batch_bytes, untyped};
use crate::task::CancelToken;
use crate::wire;

/// What a join gives. The probe side is the one that an outer, semi, anti or mark join keeps.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum JoinKind {
    Inner,
    Outer,
    Full,
    Semi,
    Anti,
    Mark,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Join {
    pub output: JoinKind,
    pub condition: Condition,
    /// Whether the build side's columns come first.
    pub build_first: bool,
    #[serde(with = "wire::schema")]
    pub schema: SchemaRef,
}

impl Join {
    pub(super) fn swapped(self) -> Self {
        Self { condition: self.condition.swapped(), build_first: !self.build_first, ..self }
    }

    /// A mark for each row of `table`, if those with no match are wanted.
    pub(super) fn unused(&self, table: &JoinTable) -> Vec<bool> {
        vec![false; if self.output == JoinKind::Full { table.rows.num_rows() } else { 0 }]
    }

    pub(super) fn emit_unused(&self, table: &JoinTable, used: &[bool], sink: Sink) -> Flow {
        used.chunks(CHUNK_ROWS).enumerate().try_for_each(|(chunk, used)| {
            self.emit_unmatched(&table.rows.slice(chunk * CHUNK_ROWS, used.len()), used, true, sink)
        })
    }

    pub(super) fn gives_pairs(&self) -> bool {
        matches!(self.output, JoinKind::Inner | JoinKind::Outer | JoinKind::Full)
    }

    /// Marks the matching rows in `matched` and, unless it is empty, in `used`.
    pub(super) fn emit_pairs(
        &self,
        table: &JoinTable,
        batch: &RecordBatch,
        matched: &mut [bool],
        used: &mut [bool],
        cancel: &CancelToken,
        sink: Sink,
    ) -> Flow {
        table.probe(batch, &self.condition, !self.gives_pairs(), matched, cancel, |probe, build| {
            if !self.gives_pairs() {
                return Ok(());
            }
            if !used.is_empty() {
                build.values().iter().for_each(|&row| used[row as usize] = true);
            }
            // As where each row has a key of the other table.
            let is_each_once = probe.values().iter().copied().eq(0..batch.num_rows() as u32);
            let own = match is_each_once {
                true => batch.columns().to_vec(),
                false => take_rows(batch.columns(), &probe)?,
            };
            let mut sides = [own, take_rows(table.rows.columns(), &build)?];
            if self.build_first {
                sides.reverse();
            }
            sink(untyped(sides.concat(), probe.len())?)
        })
    }

    /// Gives the rows that depend on whether a probe row matched at all.
    pub(super) fn emit_probe_rows(
        &self,
        batch: &RecordBatch,
        matched: &[bool],
        sink: Sink,
    ) -> Flow {
        match self.output {
            JoinKind::Inner => Ok(()),
            JoinKind::Outer | JoinKind::Full => self.emit_unmatched(batch, matched, false, sink),
            JoinKind::Semi => sink(rows_where(batch, matched, true)?),
            JoinKind::Anti => sink(rows_where(batch, matched, false)?),
            JoinKind::Mark => {
                let mark: ArrayRef = Arc::new(BooleanArray::from(matched.to_vec()));
                sink(untyped([batch.columns(), &[mark]].concat(), matched.len())?)
            }
        }
    }

    fn emit_unmatched(
        &self,
        batch: &RecordBatch,
        matched: &[bool],
        on_build: bool,
        sink: Sink,
    ) -> Flow {
        let rows = rows_where(batch, matched, false)?;
        let fields = self.schema.fields();
        let comes_first = on_build == self.build_first;
        let missing = match comes_first {
            true => &fields[rows.num_columns()..],
            false => &fields[..fields.len() - rows.num_columns()],
        };
        // A null embedding takes as much room as a real one.
        let null_bytes = batch_bytes(&null_rows(missing, 1)?).max(1);
        let step = (CHUNK_BYTES / null_bytes).max(1);
        (0..rows.num_rows()).step_by(step).try_for_each(|start| {
            let rows = rows.slice(start, step.min(rows.num_rows() - start));
            let nulls = null_rows(missing, rows.num_rows())?;
            let sides = if comes_first { [&rows, &nulls] } else { [&nulls, &rows] };
            sink(untyped(sides.map(RecordBatch::columns).concat(), rows.num_rows())?)
        })
    }
}

fn null_rows(fields: &[Arc<Field>], rows: usize) -> Result<RecordBatch> {
    untyped(fields.iter().map(|field| new_null_array(field.data_type(), rows)).collect(), rows)
}

fn rows_where(batch: &RecordBatch, matched: &[bool], wanted: bool) -> Result<RecordBatch> {
    let keep: Vec<bool> = matched.iter().map(|&matched| matched == wanted).collect();
    Ok(filter_record_batch(batch, &keep.into())?)
}
