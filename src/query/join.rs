//! Joins of every kind and size.
//!
//! A side that turns out small becomes one table that all threads probe. Otherwise both sides are
//! split by key. A key too hot for memory is loaded a part at a time, with a pass of the other side
//! for each, unless inequalities tell which parts can match.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, new_null_array,
};
use arrow::compute::{filter_record_batch, is_not_null};
use arrow::datatypes::{Field, SchemaRef};

use super::join_table::{Condition, JoinTable};
use super::part::Part;
use super::partition::{KeyFn, Slice, partition};
use super::relation::{Sink, untyped};
use super::take::take_rows;
use super::{Exprs, Relation};
use crate::error::Result;
use crate::memory::Kind;
use crate::rows::batch_bytes;
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Work};

/// What a join gives. The probe side is the one that an outer, semi, anti or mark join keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    Inner,
    Outer,
    Full,
    Semi,
    Anti,
    Mark,
}

#[derive(Clone)]
pub(super) struct Join {
    pub output: Output,
    pub condition: Condition,
    /// Whether the build side's columns come first.
    pub build_first: bool,
    pub schema: SchemaRef,
}

impl Join {
    pub fn run(self, probe: Relation, build: Relation, work: &Work) -> Result<Relation> {
        let _stage = work.monitor.enter("joining");
        let symmetric = matches!(self.output, Output::Inner | Output::Full);
        let (join, mut probe, mut build) =
            match symmetric && probe.estimated_bytes < build.estimated_bytes {
                true => (self.swapped(), build, probe),
                false => (self, probe, build),
            };
        if join.output != Output::Full {
            let small = |side: &Relation| Part::store_if_within(side, work.tuning.part_bytes, work);
            if let Some(part) = small(&build)? {
                drop(build);
                return join.broadcast(probe, &part, work);
            }
            if let Some(part) = small(&probe)? {
                if join.output == Output::Inner {
                    drop(probe);
                    return join.swapped().broadcast(build, &part, work);
                }
                // The small side's rows must each come once, so it only picks the rows worth keeping.
                let schema = Arc::clone(&build.schema);
                let pick = Self { output: Output::Semi, schema, ..join.clone().swapped() };
                build = pick.broadcast(build, &part, work)?;
                probe = part.into_relation(work.tuning.piece_bytes);
            }
        }
        if join.condition.probe_keys.schema.fields().is_empty() {
            join.nested_loop(probe, &build, work)
        } else {
            join.partitioned(probe, build, work)
        }
    }

    /// `NOT IN`: an anti join, except that a null on either side is never known to differ.
    pub fn run_null_aware(
        self,
        probe: Relation,
        build: &Relation,
        work: &Work,
    ) -> Result<Relation> {
        let build = Part::store(build, work)?;
        let mut any_null = false;
        build.read(work, &mut |batch| {
            any_null |= self.condition.build_keys.columns(&batch, 0..)?[0].logical_null_count() > 0;
            Ok(())
        })?;
        if any_null || build.rows() == 0 {
            return Ok(Relation::concat(&self.schema, if any_null { vec![] } else { vec![probe] }));
        }
        let keys = self.condition.probe_keys.clone();
        let probe = probe.map(&self.schema, move |batch, _| {
            Ok(filter_record_batch(&batch, &is_not_null(&keys.columns(&batch, 0..)?[0])?)?)
        });
        self.run(probe, build.into_relation(work.tuning.piece_bytes), work)
    }

    fn swapped(self) -> Self {
        Self { condition: self.condition.swapped(), build_first: !self.build_first, ..self }
    }

    fn broadcast(self, mut probe: Relation, build: &Part, work: &Work) -> Result<Relation> {
        // A long chain of such joins would hold all their tables at once.
        if probe.pinned_bytes + build.weight() > 2 * work.tuning.part_bytes {
            probe = probe.stored(work)?;
        }
        let (rows, memory) = build.load_all("the small side of a join", work)?;
        let table = JoinTable::new(rows, memory, &self.condition)?;
        let mut joined = probe.wrap(&self.schema.clone(), move |probe, piece, work, sink| {
            probe.run(piece, work, &mut |batch| {
                let mut matched = vec![false; batch.num_rows()];
                self.emit_pairs(&table, &batch, &mut matched, &mut [], work, sink)?;
                self.emit_probe_rows(&batch, &matched, sink)
            })
        });
        joined.pinned_bytes += build.weight();
        Ok(joined)
    }

    fn nested_loop(self, probe: Relation, build: &Relation, work: &Work) -> Result<Relation> {
        let build = Part::store(build, work)?;
        if let Some(inequalities) = self.condition.inequalities.clone()
            && build.weight() > work.tuning.part_bytes
        {
            let build = build.into_relation(work.tuning.piece_bytes);
            return self.by_range(inequalities, &probe, &build, work);
        }
        let probe = probe.stored(work)?;
        let probe = if self.output == Output::Full { probe.into_one_piece() } else { probe };
        Ok(probe.wrap(&self.schema.clone(), move |probe, piece, work, sink| {
            self.join_part(&build, false, &|sink| probe.run(piece, work, sink), work, sink)
        }))
    }

    fn partitioned(self, probe: Relation, build: Relation, work: &Work) -> Result<Relation> {
        let key_fn = |keys: &Exprs| -> KeyFn {
            let keys = keys.clone();
            Arc::new(move |batch| keys.columns(batch, 0..))
        };
        let sides = vec![
            (build, key_fn(&self.condition.build_keys)),
            (probe, key_fn(&self.condition.probe_keys)),
        ];
        let mut outputs = Vec::new();
        for Slice { parts, hot } in partition(sides, work)? {
            let (join, weight) = (self.clone(), parts.iter().map(Part::weight).sum::<usize>());
            let relation = |side: usize| parts[side].clone().into_relation(work.tuning.piece_bytes);
            outputs.push(match self.condition.inequalities.clone().filter(|_| hot) {
                Some(inequalities) => {
                    join.by_range(inequalities, &relation(1), &relation(0), work)?
                }
                None => Relation::new(&self.schema, 1, weight as u64, move |_, work, sink| {
                    let (build, probe) = (&parts[0], &parts[1]);
                    if probe.rows() == 0 && join.output != Output::Full {
                        return Ok(());
                    }
                    join.join_part(build, hot, &|sink| probe.read(work, sink), work, sink)
                }),
            });
        }
        Ok(Relation::concat(&self.schema, outputs))
    }

    fn join_part(
        &self,
        build: &Part,
        one_key: bool,
        read_probe: &dyn Fn(Sink) -> Result<()>,
        work: &Work,
        sink: Sink,
    ) -> Result<()> {
        // With one key and no other condition, the first rows settle whether a row has a match.
        let first_settles = one_key && self.condition.filter.is_none() && !self.gives_pairs();
        let mut earlier = BooleanBufferBuilder::new(0);
        let mut earlier_memory = work.pool.nothing(Kind::Query);
        let (mut passes, mut finished) = (0, false);
        build.load(work.tuning.part_bytes, "a part of a join", work, |rows, memory, only| {
            if first_settles && passes > 0 {
                return Ok(());
            }
            (passes, finished) = (passes + 1, only);
            let table = JoinTable::new(rows, memory, &self.condition)?;
            let mut used = self.unused(&table);
            let mut first = 0;
            if only || !table.matches_nothing() {
                read_probe(&mut |batch| {
                    let rows = first..first + batch.num_rows();
                    first = rows.end;
                    let mut matched = recall(&earlier, rows.clone());
                    self.emit_pairs(&table, &batch, &mut matched, &mut used, work, sink)?;
                    if only {
                        return self.emit_probe_rows(&batch, &matched, sink);
                    }
                    earlier_memory.cover(rows.end / 4, "the matches of a hot join key")?;
                    earlier.resize(earlier.len().max(rows.end));
                    rows.zip(matched).for_each(|(row, matched)| earlier.set_bit(row, matched));
                    Ok(())
                })?;
            }
            self.emit_unused(&table, &used, sink)
        })?;
        if finished || self.output == Output::Inner {
            return Ok(());
        }
        let mut first = 0;
        read_probe(&mut |batch| {
            first += batch.num_rows();
            self.emit_probe_rows(&batch, &recall(&earlier, first - batch.num_rows()..first), sink)
        })
    }

    /// A mark for each row of `table`, if those with no match are wanted.
    pub(super) fn unused(&self, table: &JoinTable) -> Vec<bool> {
        vec![false; if self.output == Output::Full { table.rows.num_rows() } else { 0 }]
    }

    pub(super) fn emit_unused(&self, table: &JoinTable, used: &[bool], sink: Sink) -> Result<()> {
        used.chunks(CHUNK_ROWS).enumerate().try_for_each(|(chunk, used)| {
            self.emit_unmatched(&table.rows.slice(chunk * CHUNK_ROWS, used.len()), used, true, sink)
        })
    }

    pub(super) fn gives_pairs(&self) -> bool {
        matches!(self.output, Output::Inner | Output::Outer | Output::Full)
    }

    /// Marks the matching rows in `matched` and, unless it is empty, in `used`.
    pub(super) fn emit_pairs(
        &self,
        table: &JoinTable,
        batch: &RecordBatch,
        matched: &mut [bool],
        used: &mut [bool],
        work: &Work,
        sink: Sink,
    ) -> Result<()> {
        table.probe(batch, &self.condition, !self.gives_pairs(), matched, work, |probe, build| {
            if !self.gives_pairs() {
                return Ok(());
            }
            if !used.is_empty() {
                build.values().iter().for_each(|&row| used[row as usize] = true);
            }
            let mut sides =
                [take_rows(batch.columns(), &probe)?, take_rows(table.rows.columns(), &build)?];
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
    ) -> Result<()> {
        match self.output {
            Output::Inner => Ok(()),
            Output::Outer | Output::Full => self.emit_unmatched(batch, matched, false, sink),
            Output::Semi => sink(rows_where(batch, matched, true)?),
            Output::Anti => sink(rows_where(batch, matched, false)?),
            Output::Mark => {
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
    ) -> Result<()> {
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

fn recall(earlier: &BooleanBufferBuilder, rows: std::ops::Range<usize>) -> Vec<bool> {
    rows.map(|row| row < earlier.len() && earlier.get_bit(row)).collect()
}
