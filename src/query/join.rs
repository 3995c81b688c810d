//! Joins of every kind and size.
//!
//! A side that turns out small becomes one table that all threads probe. Otherwise both sides are
//! split by key. A key too hot for memory is loaded a part at a time, with a pass of the other side
//! for each, unless inequalities tell which parts can match.

use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::compute::{filter_record_batch, is_not_null, is_null};
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::exprs::Exprs;
use super::join_output::{Join, JoinKind};
use super::join_table::JoinTable;
use super::keys::ExprKeys;
use super::relation::{Flow, Operator, Relation, Reuse, Sink};
use super::repartition::{KeySlice, repartition};
use super::stored::StoredRows;
use crate::error::Result;
use crate::memory::Kind;
use crate::task::{Driver, Memo, TaskContext};
use crate::wire;

impl Join {
    pub fn run(
        self,
        probe: Relation,
        build: Relation,
        reuse: Reuse,
        driver: &Driver,
    ) -> Result<Relation> {
        let (_stage, tuning) = (driver.enter("joining"), driver.tuning());
        let symmetric = matches!(self.output, JoinKind::Inner | JoinKind::Full);
        let (join, mut probe, mut build) =
            match symmetric && probe.estimated_bytes < build.estimated_bytes {
                true => (self.swapped(), build, probe),
                false => (self, probe, build),
            };
        if join.output != JoinKind::Full {
            if let Some(part) = build.store_if_within(tuning.part_bytes, driver)? {
                drop(build);
                return join.broadcast(probe, part, driver);
            }
            if let Some(part) = probe.store_if_within(tuning.part_bytes, driver)? {
                if join.output == JoinKind::Inner {
                    drop(probe);
                    return join.swapped().broadcast(build, part, driver);
                }
                // The small side's rows must each come once, so it only picks the rows worth
                // keeping.
                let schema = Arc::clone(&build.schema);
                let pick = Self { output: JoinKind::Semi, schema, ..join.clone().swapped() };
                build = pick.broadcast(reuse(build)?, part.clone(), driver)?;
                build.row_wise = None;
                probe = part.into_relation(tuning.partition_bytes);
            }
        }
        if join.condition.probe_keys.schema.fields().is_empty() {
            join.nested_loop(&probe, &build, driver)
        } else {
            join.partitioned(reuse(probe)?, reuse(build)?, driver)
        }
    }

    /// `NOT IN`: an anti join, except that a null on either side is never known to differ.
    pub fn run_null_aware(
        self,
        probe: Relation,
        build: &Relation,
        driver: &Driver,
    ) -> Result<Relation> {
        let build = build.store(driver)?;
        if build.rows() == 0 {
            return Ok(Relation::concat(&self.schema, vec![probe]));
        }
        let build = build.into_relation(driver.tuning().partition_bytes);
        let (probe_keys, build_keys) =
            (self.condition.probe_keys.clone(), self.condition.build_keys.clone());
        let nulls =
            build.clone().pipe(|input| FilterByKey { input, keys: build_keys, is_null: true });
        if nulls.select(Vec::new())?.head(1, driver)?.num_rows() > 0 {
            return Ok(Relation::concat(&self.schema, Vec::new()));
        }
        let probe = probe.then(&self.schema, |input| FilterByKey {
            input,
            keys: probe_keys,
            is_null: false,
        });
        self.run(probe, build, &Ok, driver)
    }

    fn broadcast(self, probe: Relation, build: StoredRows, driver: &Driver) -> Result<Relation> {
        let (schema, bytes) = (Arc::clone(&self.schema), build.footprint());
        let probing = |probe| BroadcastJoin { join: self, probe, build, table: Memo::default() };
        probe.then_pinning(bytes, &schema, probing, driver)
    }

    fn nested_loop(self, probe: &Relation, build: &Relation, driver: &Driver) -> Result<Relation> {
        let build = build.store(driver)?;
        if let Some(inequalities) = self.condition.inequalities.clone()
            && build.footprint() > driver.tuning().part_bytes
        {
            let build = build.into_relation(driver.tuning().partition_bytes);
            return self.by_range(inequalities, probe, &build, driver);
        }
        let probe = probe.stored(driver)?;
        let probe = if self.output == JoinKind::Full { probe.into_one_partition() } else { probe };
        Ok(probe.then(&Arc::clone(&self.schema), |probe| NestedLoopJoin {
            join: self,
            probe,
            build,
        }))
    }

    fn partitioned(self, probe: Relation, build: Relation, driver: &Driver) -> Result<Relation> {
        let keys = |exprs: &Compiled<Exprs>| {
            Arc::new(ExprKeys { exprs: exprs.clone(), as_declared: false }) as _
        };
        let sides = vec![
            (build, keys(&self.condition.build_keys)),
            (probe, keys(&self.condition.probe_keys)),
        ];
        let (join, mut outputs) = (Arc::new(self), Vec::new());
        for KeySlice { parts, hot } in repartition(sides, driver)? {
            let [build, probe] = [0, 1].map(|side| parts[side].clone());
            outputs.push(match join.condition.inequalities.clone().filter(|_| hot) {
                Some(inequalities) => {
                    let [build, probe] = [build, probe]
                        .map(|side| side.into_relation(driver.tuning().partition_bytes));
                    Self::clone(&join).by_range(inequalities, &probe, &build, driver)?
                }
                None => {
                    let bytes = (build.footprint() + probe.footprint()) as u64;
                    Relation::new(
                        &join.schema,
                        1,
                        bytes,
                        HashJoin { join: Arc::clone(&join), build, probe, hot },
                    )
                }
            });
        }
        Ok(Relation::concat(&join.schema, outputs))
    }

    /// Loads `build` a part at a time, with a pass of the probe side for each.
    fn join_parts(
        &self,
        build: &StoredRows,
        one_key: bool,
        read_probe: &dyn Fn(Sink) -> Flow,
        context: &TaskContext,
        sink: Sink,
    ) -> Flow {
        let mut parts = build.split(context.tuning.part_bytes);
        if parts.is_empty() {
            parts.push(build.clone());
        }
        let only = parts.len() == 1;
        // With one key and no other condition, the first rows settle whether a row has a match.
        if one_key && self.condition.filter.is_none() && !self.gives_pairs() {
            parts.truncate(1);
        }
        let mut earlier = BooleanBufferBuilder::new(0);
        let mut earlier_memory = context.pool.nothing(Kind::Query);
        for part in parts {
            let (rows, memory) = part.load("a part of a join", context)?;
            let table = JoinTable::new(rows, memory, &self.condition)?;
            let (mut used, mut first) = (self.unused(&table), 0);
            if only || !table.matches_nothing() {
                read_probe(&mut |batch| {
                    let rows = first..first + batch.num_rows();
                    first = rows.end;
                    let mut matched = recall(&earlier, rows.clone());
                    self.emit_pairs(
                        &table,
                        &batch,
                        &mut matched,
                        &mut used,
                        &context.cancel,
                        sink,
                    )?;
                    if only {
                        return self.emit_probe_rows(&batch, &matched, sink);
                    }
                    earlier_memory.cover(rows.end / 4, "the matches of a hot join key")?;
                    earlier.resize(earlier.len().max(rows.end));
                    rows.zip(matched).for_each(|(row, matched)| earlier.set_bit(row, matched));
                    Ok(())
                })?;
            }
            self.emit_unused(&table, &used, sink)?;
        }
        if only || self.output == JoinKind::Inner {
            return Ok(());
        }
        let mut first = 0;
        read_probe(&mut |batch| {
            first += batch.num_rows();
            self.emit_probe_rows(&batch, &recall(&earlier, first - batch.num_rows()..first), sink)
        })
    }
}

fn recall(earlier: &BooleanBufferBuilder, rows: std::ops::Range<usize>) -> Vec<bool> {
    rows.map(|row| row < earlier.len() && earlier.get_bit(row)).collect()
}

#[derive(Deserialize, Serialize)]
struct BroadcastJoin {
    join: Join,
    probe: Relation,
    build: StoredRows,
    #[serde(skip)]
    table: Memo<JoinTable>,
}

#[typetag::serde]
impl Operator for BroadcastJoin {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let table = self.table.get_or_make(|| {
            let (rows, memory) = self.build.load("the small side of a join", context)?;
            JoinTable::new(rows, memory, &self.join.condition)
        })?;
        self.probe.run(partition, context, &mut |batch| {
            let mut matched = vec![false; batch.num_rows()];
            self.join.emit_pairs(&table, &batch, &mut matched, &mut [], &context.cancel, sink)?;
            self.join.emit_probe_rows(&batch, &matched, sink)
        })
    }
}

#[derive(Deserialize, Serialize)]
struct NestedLoopJoin {
    join: Join,
    probe: Relation,
    build: StoredRows,
}

#[typetag::serde]
impl Operator for NestedLoopJoin {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let read_probe = |sink: Sink| self.probe.run(partition, context, sink);
        self.join.join_parts(&self.build, false, &read_probe, context, sink)
    }
}

/// The rows of some keys from both sides.
#[derive(Deserialize, Serialize)]
struct HashJoin {
    #[serde(with = "wire::shared")]
    join: Arc<Join>,
    build: StoredRows,
    probe: StoredRows,
    hot: bool,
}

#[typetag::serde]
impl Operator for HashJoin {
    fn run(&self, _: usize, context: &TaskContext, sink: Sink) -> Flow {
        if self.probe.rows() == 0 && self.join.output != JoinKind::Full {
            return Ok(());
        }
        self.join.join_parts(
            &self.build,
            self.hot,
            &|sink| self.probe.read(context, sink),
            context,
            sink,
        )
    }
}

/// Keeps the rows whose one key is null, or those whose key is not.
#[derive(Deserialize, Serialize)]
struct FilterByKey {
    input: Relation,
    keys: Compiled<Exprs>,
    is_null: bool,
}

#[typetag::serde]
impl Operator for FilterByKey {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| {
            let key = &self.keys.columns(&batch, 0..)?[0];
            sink(filter_record_batch(
                &batch,
                &if self.is_null { is_null(key)? } else { is_not_null(key)? },
            )?)
        })
    }
}
