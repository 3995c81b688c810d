//! `ROLLUP`, `CUBE` and `GROUPING SETS`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array, new_null_array};
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::{Expr, GroupingSet};
use serde::{Deserialize, Serialize};

use super::aggregate::Aggregate;
use super::groups::Groups;
use super::relation::{Flow, Operator, Relation, Sink};
use crate::error::{Error, Result};
use crate::rows::{untyped, with_columns};
use crate::task::{Driver, TaskContext};

/// Which of the keys each set includes.
pub(super) type Sets = Vec<Vec<bool>>;

/// The keys of a `GROUP BY`, and its sets if it has any.
pub(super) fn keys_and_sets(exprs: &[Expr]) -> Result<(Vec<Expr>, Option<Sets>)> {
    const MAX_CUBE_KEYS: usize = 12;
    let [Expr::GroupingSet(grouping)] = exprs else { return Ok((exprs.to_vec(), None)) };
    let keys: Vec<Expr> = grouping.distinct_expr().into_iter().cloned().collect();
    let sets: Vec<Vec<&Expr>> = match grouping {
        GroupingSet::GroupingSets(sets) => sets.iter().map(|set| set.iter().collect()).collect(),
        GroupingSet::Rollup(all) => {
            (0..=all.len()).map(|len| all[..len].iter().collect()).collect()
        }
        GroupingSet::Cube(all) if all.len() <= MAX_CUBE_KEYS => (0..1usize << all.len())
            .map(|bits| {
                all.iter()
                    .enumerate()
                    .filter(|(at, _)| bits >> at & 1 == 1)
                    .map(|(_, key)| key)
                    .collect()
            })
            .collect(),
        GroupingSet::Cube(_) => {
            return Err(Error::spec(format!("CUBE takes at most {MAX_CUBE_KEYS} keys")));
        }
    };
    if keys.len() > 48 {
        return Err(Error::spec("grouping sets take at most 48 keys"));
    }
    let sets = sets.iter().map(|set| keys.iter().map(|key| set.contains(&key)).collect()).collect();
    Ok((keys, Some(sets)))
}

impl Aggregate {
    pub(super) fn run_sets(
        self,
        sets: Sets,
        input: &Relation,
        driver: &Driver,
    ) -> Result<Relation> {
        let input = input.stored(driver)?;
        if input.partitions == 0 {
            return totals_of_nothing(&self, &input.schema, &sets);
        }
        let (width, keys) = (input.schema.fields().len(), self.keys.clone());
        let added = keys.iter().map(|&key| input.schema.field(key).data_type().clone());
        let schema = with_columns(&input.schema, added.chain([DataType::UInt64]));
        let by_added = Self { keys: (width..=width + keys.len()).collect(), ..self };
        by_added.run(input.then(&schema, |input| ExpandSets { input, keys, sets }), driver)
    }
}

/// Each row once for each set, with new columns at the end for the keys (null where the set leaves
/// one out) and for the set's id.
#[derive(Deserialize, Serialize)]
struct ExpandSets {
    input: Relation,
    keys: Vec<usize>,
    sets: Sets,
}

#[typetag::serde]
impl Operator for ExpandSets {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        self.input.run(partition, context, &mut |batch| {
            self.sets.iter().enumerate().try_for_each(|(index, set)| {
                let (mut columns, rows) = (batch.columns().to_vec(), batch.num_rows());
                columns.extend(self.keys.iter().zip(set).map(|(&key, &included)| match included {
                    true => Arc::clone(batch.column(key)),
                    false => new_null_array(batch.column(key).data_type(), rows),
                }));
                columns.push(Arc::new(UInt64Array::from_value(set_id(&self.sets, index), rows)));
                sink(untyped(columns, rows)?)
            })
        })
    }
}

/// As DataFusion's `grouping()` reads it: a bit for each key left out, under a count of repeats.
fn set_id(sets: &[Vec<bool>], index: usize) -> u64 {
    let repeats = sets[..index].iter().filter(|earlier| **earlier == sets[index]).count() as u64;
    sets[index].iter().fold(repeats, |id, &included| id << 1 | u64::from(!included))
}

/// With no input, each grouping set that has no keys still gives its one row.
fn totals_of_nothing(aggregate: &Aggregate, input: &SchemaRef, sets: &Sets) -> Result<Relation> {
    let (nothing, (groups, _)) = (RecordBatch::new_empty(Arc::clone(input)), Groups::new(&[], 0)?);
    let mut totals = Vec::new();
    for index in (0..sets.len()).filter(|&index| !sets[index].contains(&true)) {
        let mut columns: Vec<ArrayRef> = aggregate
            .keys
            .iter()
            .map(|&key| new_null_array(input.field(key).data_type(), 1))
            .collect();
        columns.push(Arc::new(UInt64Array::from_value(set_id(sets, index), 1)));
        for measure in &aggregate.measures {
            columns.push(measure.of_groups(&nothing, &groups)?);
        }
        totals.push(Relation::of_batch(untyped(columns, 1)?));
    }
    Ok(Relation::concat(&aggregate.schema, totals))
}
