//! Sums the counts of each key, and leaves out those that are too rare to keep, or known already.

use std::sync::Arc;

use arrow::array::BooleanArray;
use arrow::compute::filter_record_batch;
use datafusion::common::DFSchema;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan, LogicalPlanBuilder, col};
use serde::{Deserialize, Serialize};

use super::buckets::packed_keys;
use super::counts::{KeyCounts, learned_schema, rows};
use super::state::FittedState;
use crate::error::Result;
use crate::memory::Kind;
use crate::query::{Flow, Operator, Relation, Sink};
use crate::rows::batch_bytes;
use crate::task::{Driver, TaskContext};

/// The `GROUP BY` for buckets that are too large to load. Its input only stands for the rows.
pub(crate) fn summing_step() -> Result<LogicalPlan> {
    let schema = Arc::new(DFSchema::try_from(learned_schema())?);
    let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema });
    Ok(LogicalPlanBuilder::from(input)
        .aggregate([col("state"), col("key")], [sum(col("count"))])?
        .build()?)
}

/// From rows of buckets to one for each key, in no fixed order. `group` runs [`summing_step`].
pub(crate) fn sum_counts(
    states: &[Arc<FittedState>],
    buckets: Relation,
    group: impl FnOnce(Relation) -> Result<Relation>,
    driver: &Driver,
) -> Result<Relation> {
    let least = Vec::from_iter(states.iter().map(|state| state.method.least_count()));
    let ([loadable, large], schema) = (buckets.split_by(0, driver)?, learned_schema());
    let summed = loadable.then(&schema, |input| SumBuckets { input, least: least.clone() });
    if large.partitions == 0 {
        return Ok(summed);
    }
    let grouped = group(large.then(&schema, |input| UnpackBuckets { input }))?;
    Ok(Relation::concat(&schema, vec![summed, grouped.pipe(|input| DropRareKeys { input, least })]))
}

/// Each partition of `input` has whole buckets, and fits in memory.
#[derive(Deserialize, Serialize)]
struct SumBuckets {
    input: Relation,
    /// For each state.
    least: Vec<i64>,
}

#[typetag::serde]
impl Operator for SumBuckets {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        const WHAT: &str = "the counts of some values";
        let (mut batches, mut memory) = (Vec::new(), context.pool.nothing(Kind::Query));
        self.input.read(partition, context, |batch| {
            // With room to sort them, if all are of one bucket.
            memory.grow(batch_bytes(&batch) * 5 / 2, WHAT)?;
            batches.push(batch);
            Ok(())
        })?;
        let mut all = Vec::from_iter(batches.iter().flat_map(packed_keys));
        all.sort_by_key(|keys| keys.bucket);
        let (mut counts, mut short, mut long) = (KeyCounts::default(), Vec::new(), Vec::new());
        let mut keep = |state: u32, key: &[u8], count: i64| {
            if count >= self.least[state as usize] {
                counts.push(state, key, count);
            }
            if counts.is_full() { sink(counts.finish()?) } else { Ok(()) }
        };
        for bucket in all.chunk_by(|a, b| a.bucket == b.bucket) {
            short.clear();
            long.clear();
            for keys in bucket {
                short.extend(keys.short());
                long.extend(keys.long());
            }
            short.sort_unstable_by_key(|key| u128::from(key.tag) << 64 | u128::from(key.bits));
            for same in short.chunk_by(|a, b| (a.bits, a.tag) == (b.bits, b.tag)) {
                let count = same.iter().map(|key| key.signed_count()).sum();
                same[0].with_bytes(|key| keep(same[0].state(), key, count))?;
            }
            long.sort_unstable();
            for same in long.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
                keep(same[0].0, same[0].1, same.iter().map(|key| key.2).sum())?;
            }
        }
        sink(counts.finish()?)
    }
}

#[derive(Deserialize, Serialize)]
struct UnpackBuckets {
    input: Relation,
}

#[typetag::serde]
impl Operator for UnpackBuckets {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| {
            let mut counts = KeyCounts::default();
            for keys in packed_keys(&batch) {
                keys.for_each(|state, key, count| counts.push(state, key, count));
            }
            sink(counts.finish()?)
        })
    }
}

#[derive(Deserialize, Serialize)]
struct DropRareKeys {
    input: Relation,
    least: Vec<i64>,
}

#[typetag::serde]
impl Operator for DropRareKeys {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| {
            let kept = rows(&batch).map(|(state, _, count)| count >= self.least[state as usize]);
            sink(filter_record_batch(&batch, &BooleanArray::from(Vec::from_iter(kept)))?)
        })
    }
}
