//! A join on inequalities whose build side is too large to load, with no equality or one hot key.
//!
//! Both sides are sorted by the first inequality's key, and cut into blocks. A block of the build
//! side is loaded only for the blocks of the probe side that its least keys could match.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder, RecordBatch};
use serde::{Deserialize, Serialize};

use super::exprs::Exprs;
use super::hash::Keys;
use super::join_output::{Join, JoinKind};
use super::join_table::JoinTable;
use super::keys::KeySource;
use super::range_index::Inequalities;
use super::relation::{Flow, Operator, Relation, Sink, settle};
use super::stored::StoredRows;
use crate::error::Result;
use crate::memory::Kind;
use crate::rows::CHUNK_BYTES;
use crate::task::{Driver, Stage, TaskContext, register_stage};

const BLOCKS_PER_TASK: usize = 16;

/// For each test, the key of a block that is likeliest to pass. Empty if no row can match.
type Extremes = Vec<Vec<u8>>;

#[derive(Deserialize, Serialize)]
pub(super) struct RangeBlock {
    pub rows: StoredRows,
    pub extremes: Extremes,
}

/// One side of the inequalities.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct RangeSide {
    pub inequalities: Inequalities,
    pub is_build: bool,
}

impl RangeSide {
    fn exprs(&self) -> &Exprs {
        if self.is_build { &self.inequalities.build } else { &self.inequalities.probe }
    }

    pub fn sorted(&self, rows: &Relation, driver: &Driver) -> Result<Relation> {
        rows.sorted_by(vec![self.inequalities.sort_field(0)?], self.clone(), None, driver)
    }

    /// `rows` in order of the first key, in blocks with a footprint of `bytes`.
    pub fn sorted_blocks(
        self,
        rows: &Relation,
        bytes: usize,
        driver: &Driver,
    ) -> Result<Vec<RangeBlock>> {
        let sorted = self.sorted(rows, driver)?;
        let stage = FindExtremes { blocks: sorted.store(driver)?.split(bytes), side: self };
        let extremes = driver.run(&stage)?.into_iter().flatten();
        Ok(stage
            .blocks
            .into_iter()
            .zip(extremes)
            .map(|(rows, extremes)| RangeBlock { rows, extremes })
            .collect())
    }

    fn extremes(&self, block: &StoredRows, context: &TaskContext) -> Result<Extremes> {
        let mut extremes = Extremes::new();
        settle(block.read(context, &mut |batch| {
            let keys = self.inequalities.encode(self.exprs(), &batch)?;
            let of_test = |test: usize| {
                let rows = (0..batch.num_rows()).filter(|&row| keys.is_usable(row));
                let all =
                    rows.map(|row| keys.key(test, row)).chain(extremes.get(test).map(|it| &it[..]));
                if self.is_build { all.min() } else { all.max() }.map(Vec::from)
            };
            extremes = (0..self.inequalities.tests.len()).filter_map(of_test).collect();
            Ok(())
        }))?;
        Ok(extremes)
    }
}

#[typetag::serde]
impl KeySource for RangeSide {
    fn keys(&self, batch: &RecordBatch, _: u64) -> Result<Vec<ArrayRef>> {
        Ok(Keys::new(self.exprs().columns(batch, 0..)?)?.0[..1].to_vec())
    }
}

#[derive(Deserialize, Serialize)]
struct FindExtremes {
    blocks: Vec<StoredRows>,
    side: RangeSide,
}

register_stage!(FindExtremes);

impl Stage for FindExtremes {
    type Output = Vec<Extremes>;

    fn tasks(&self) -> usize {
        self.blocks.len().div_ceil(BLOCKS_PER_TASK)
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let own = self.blocks.iter().skip(task * BLOCKS_PER_TASK).take(BLOCKS_PER_TASK);
        own.map(|block| self.side.extremes(block, context)).collect()
    }
}

#[derive(Deserialize, Serialize)]
struct RangeJoin {
    join: Join,
    inequalities: Inequalities,
    probe: Vec<RangeBlock>,
    build: Vec<RangeBlock>,
    /// The blocks of the probe side in a partition.
    step: usize,
}

#[typetag::serde]
impl Operator for RangeJoin {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let own = self.probe.chunks(self.step).nth(partition).unwrap_or_default();
        self.join.join_blocks(&self.inequalities, own, &self.build, context, sink)
    }
}

impl Join {
    pub(super) fn by_range(
        self,
        inequalities: Inequalities,
        probe: &Relation,
        build: &Relation,
        driver: &Driver,
    ) -> Result<Relation> {
        let build_bytes = driver.tuning().part_bytes / 2;
        let probe_bytes = (CHUNK_BYTES / 4).min(build_bytes / 8);
        let side = |is_build| RangeSide { inequalities: inequalities.clone(), is_build };
        let build = side(true).sorted_blocks(build, build_bytes, driver)?;
        let probe = side(false).sorted_blocks(probe, probe_bytes, driver)?;
        // Only all of the probe side can tell which build rows have no match.
        let step = match self.output {
            JoinKind::Full => probe.len().max(1),
            _ => (driver.tuning().partition_bytes / probe_bytes.max(1)).max(1),
        };
        let bytes = probe.iter().chain(&build).map(|block| block.rows.footprint() as u64).sum();
        let (schema, partitions) = (Arc::clone(&self.schema), probe.len().div_ceil(step).max(1));
        Ok(Relation::new(
            &schema,
            partitions,
            bytes,
            RangeJoin { join: self, inequalities, probe, build, step },
        ))
    }

    fn join_blocks(
        &self,
        inequalities: &Inequalities,
        probe: &[RangeBlock],
        build: &[RangeBlock],
        context: &TaskContext,
        sink: Sink,
    ) -> Flow {
        let mut numbers: Vec<Range<usize>> = Vec::new();
        for block in probe {
            let start = numbers.last().map_or(0, |last| last.end);
            numbers.push(start..start + block.rows.rows());
        }
        let rows = numbers.last().map_or(0, |last| last.end);
        let _memory = context.pool.reserve(Kind::Query, rows / 8, "the matches of a join")?;
        let mut matched = BooleanBufferBuilder::new(rows);
        matched.resize(rows);
        // Where only a first match counts, a block whose rows all have one is done.
        let mut is_done = vec![false; probe.len()];
        for block in build {
            let may_match = |other: &RangeBlock| {
                let mut keys = block.extremes.iter().zip(&other.extremes).zip(&inequalities.tests);
                keys.len() > 0 && keys.all(|((ours, theirs), test)| test.passes(ours, theirs))
            };
            let wanted: Vec<_> =
                (0..probe.len()).filter(|&at| !is_done[at] && may_match(&probe[at])).collect();
            if wanted.is_empty() && self.output != JoinKind::Full {
                continue;
            }
            let (rows, memory) = block.rows.load("a part of a join", context)?;
            let table = JoinTable::new(rows, memory, &self.condition)?;
            let mut used = self.unused(&table);
            for at in wanted {
                let mut first = numbers[at].start;
                probe[at].rows.read(context, &mut |batch| {
                    first += batch.num_rows();
                    let rows = first - batch.num_rows()..first;
                    let mut own: Vec<_> = rows.clone().map(|row| matched.get_bit(row)).collect();
                    self.emit_pairs(&table, &batch, &mut own, &mut used, &context.cancel, sink)?;
                    rows.zip(own).for_each(|(row, own)| matched.set_bit(row, own));
                    Ok(())
                })?;
                is_done[at] =
                    !self.gives_pairs() && numbers[at].clone().all(|row| matched.get_bit(row));
            }
            self.emit_unused(&table, &used, sink)?;
        }
        if self.output == JoinKind::Inner {
            return Ok(());
        }
        let mut rows = 0..;
        probe.iter().try_for_each(|block| {
            block.rows.read(context, &mut |batch| {
                let own: Vec<_> =
                    rows.by_ref().take(batch.num_rows()).map(|row| matched.get_bit(row)).collect();
                self.emit_probe_rows(&batch, &own, sink)
            })
        })
    }
}
