//! The as-of join: each left row, with the nearest right row of its key that passes an inequality.
//!
//! A small right side becomes one table that all threads probe. Otherwise both sides are split by
//! key. For a key too hot for memory, both are sorted by time and merged.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch, new_null_array};
use arrow::compute::take_arrays;
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};

use super::asof_table::{AsOfCondition, AsOfTable};
use super::compiled::Compiled;
use super::exprs::Exprs;
use super::keys::ExprKeys;
use super::range_join::{RangeBlock, RangeSide};
use super::relation::{Flow, Operator, Relation, Reuse, Sink};
use super::repartition::{KeySlice, repartition};
use super::stored::StoredRows;
use super::take::take_rows;
use crate::error::Result;
use crate::rows::{CHUNK_BYTES, array_bytes, chunk_ranges, untyped};
use crate::task::{Driver, Memo, TaskContext};
use crate::wire;

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct AsOfJoin {
    pub condition: AsOfCondition,
    #[serde(with = "wire::schema")]
    pub schema: SchemaRef,
}

impl AsOfJoin {
    pub fn run(
        self,
        probe: Relation,
        build: Relation,
        reuse: Reuse,
        driver: &Driver,
    ) -> Result<Relation> {
        let (_stage, tuning) = (driver.enter("joining"), driver.tuning());
        if let Some(part) = build.store_if_within(tuning.part_bytes, driver)? {
            let (schema, bytes) = (Arc::clone(&self.schema), part.footprint());
            let probing = |probe| AsOfPart {
                join: self,
                probe,
                build: part,
                shared: Memo::default(),
                is_shared: true,
            };
            return probe.then_pinning(bytes, &schema, probing, driver);
        }
        if self.condition.nulls_match.is_empty() {
            return self.merged(&probe, &build, driver);
        }
        let keys = |exprs: &Compiled<Exprs>| {
            Arc::new(ExprKeys { exprs: exprs.clone(), as_declared: false }) as _
        };
        let sides = vec![
            (reuse(build)?, keys(&self.condition.build_keys)),
            (reuse(probe)?, keys(&self.condition.probe_keys)),
        ];
        let mut outputs = Vec::new();
        for KeySlice { parts, hot } in repartition(sides, driver)? {
            let probe = parts[1].clone().into_relation(tuning.partition_bytes);
            let (join, build) = (self.clone(), parts[0].clone());
            outputs.push(match hot {
                true => {
                    join.merged(&probe, &build.into_relation(tuning.partition_bytes), driver)?
                }
                false => probe.then(&self.schema, |probe| AsOfPart {
                    join,
                    probe,
                    build,
                    shared: Memo::default(),
                    is_shared: false,
                }),
            });
        }
        Ok(Relation::concat(&self.schema, outputs))
    }

    /// All rows of `build` have one key.
    fn merged(self, probe: &Relation, build: &Relation, driver: &Driver) -> Result<Relation> {
        let side = |is_build| RangeSide { inequalities: self.condition.time.clone(), is_build };
        let mut blocks = side(true).sorted_blocks(build, driver.tuning().part_bytes / 2, driver)?;
        // Nulls come last. One block stays in any case, for the rows that have no match.
        blocks.truncate(blocks.partition_point(|block| !block.extremes.is_empty()).max(1));
        let (probe, schema) = (side(false).sorted(probe, driver)?, Arc::clone(&self.schema));
        Ok(probe.then(&schema, |probe| AsOfMerge { join: self, probe, blocks }))
    }

    pub(super) fn load(&self, rows: &StoredRows, context: &TaskContext) -> Result<AsOfTable> {
        let (rows, memory) = rows.load("a part of an as-of join", context)?;
        AsOfTable::new(rows, memory, &self.condition)
    }

    pub(super) fn emit(&self, table: &AsOfTable, batch: &RecordBatch, sink: Sink) -> Flow {
        let matches = table.matches(batch, &self.condition)?;
        let nulls =
            |rows| table.rows.columns().iter().map(move |it| new_null_array(it.data_type(), rows));
        // A null embedding takes as much room as a real one.
        let null_bytes = nulls(1).map(|null| array_bytes(&null)).sum();
        let surely_fits = table.largest_size.max(null_bytes) * matches.len() <= CHUNK_BYTES;
        let sizes = matches.iter().map(|row| {
            row.filter(|_| !surely_fits).map_or(null_bytes, |it| table.sizes[it as usize] as usize)
        });
        chunk_ranges(sizes).into_iter().try_for_each(|chunk| {
            let (own, matches) =
                (batch.slice(chunk.start, chunk.len()), matches.slice(chunk.start, chunk.len()));
            let matched = match matches.null_count() {
                0 => take_rows(table.rows.columns(), &matches)?,
                all if all == chunk.len() => nulls(all).collect(),
                _ => take_arrays(table.rows.columns(), &matches, None)?,
            };
            sink(untyped([own.columns(), &matched].concat(), chunk.len())?)
        })
    }
}

/// `build` has every row that one of `probe` could match.
#[derive(Deserialize, Serialize)]
struct AsOfPart {
    join: AsOfJoin,
    probe: Relation,
    build: StoredRows,
    /// Keeps the table for all partitions.
    #[serde(skip)]
    shared: Memo<AsOfTable>,
    is_shared: bool,
}

#[typetag::serde]
impl Operator for AsOfPart {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let load = || self.join.load(&self.build, context);
        let table = if self.is_shared { self.shared.get_or_make(load)? } else { Arc::new(load()?) };
        self.probe.run(partition, context, &mut |batch| self.join.emit(&table, &batch, sink))
    }
}

/// Both sides are in order of time.
#[derive(Deserialize, Serialize)]
struct AsOfMerge {
    join: AsOfJoin,
    probe: Relation,
    blocks: Vec<RangeBlock>,
}

#[typetag::serde]
impl Operator for AsOfMerge {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (time, mut loaded) = (&self.join.condition.time, None);
        self.probe.run(partition, context, &mut |batch| {
            let times = time.encode(&time.probe, &batch)?;
            // A row's match is in the last block whose first row passes.
            let block_of = |row| {
                let passes =
                    |it: &RangeBlock| time.tests[0].passes(&it.extremes[0], times.key(0, row));
                self.blocks[1..].partition_point(passes)
            };
            let (blocks, mut start) = (Vec::from_iter((0..batch.num_rows()).map(block_of)), 0);
            for run in blocks.chunk_by(|a, b| a == b) {
                let table = match loaded.take().filter(|(block, _)| *block == run[0]) {
                    Some((_, table)) => table,
                    None => self.join.load(&self.blocks[run[0]].rows, context)?,
                };
                self.join.emit(&table, &batch.slice(start, run.len()), sink)?;
                (loaded, start) = (Some((run[0], table)), start + run.len());
            }
            Ok(())
        })
    }
}
