//! `GROUP BY` and `DISTINCT` of any size.
//!
//! Sums, counts and their like are taken within each piece first, and only their states are split
//! by key. Medians, lists and distinct counts need a group's rows, so the rows are split.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array, new_null_array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_plan::aggregates::group_values::GroupValues;

use super::Relation;
use super::groups::{Groups, key_table};
use super::measure::Measure;
use super::order::all_canonical;
use super::part::Part;
use super::partition::{Slice, by_columns};
use super::relation::{Sink, untyped};
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::work::{CHUNK_BYTES, Work};

const WHAT: &str = "a part of a GROUP BY";

#[derive(Clone)]
pub(super) struct Aggregate {
    pub keys: Vec<usize>,
    pub measures: Vec<Measure>,
    /// The keys, then the measures.
    pub schema: SchemaRef,
}

impl Aggregate {
    pub fn run(self, input: Relation, work: &Work) -> Result<Relation> {
        let _stage = work.monitor.enter("aggregating");
        let mergeable = self.measures.iter().all(Measure::is_mergeable);
        if self.keys.is_empty() && mergeable {
            return self.merge_pieces(&input, work);
        }
        if mergeable && self.measures.iter().all(Measure::is_columnar) {
            return self.merge_groups(input, work);
        }
        let slices = by_columns(input, &self.keys, work)?;
        let mut outputs = Vec::new();
        for Slice { mut parts, hot } in slices {
            let part = parts.swap_remove(0);
            outputs.push(if hot {
                self.one_large_group(part, work)?
            } else {
                self.clone().loaded_groups(part)
            });
        }
        Ok(Relation::concat(&self.schema, outputs))
    }

    fn key_arrays(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        self.keys.iter().map(|&key| Arc::clone(batch.column(key))).collect()
    }

    /// No keys, and small states: one state for each piece, merged in order.
    fn merge_pieces(&self, input: &Relation, work: &Work) -> Result<Relation> {
        let fresh = || self.measures.iter().map(Measure::accumulator).collect::<Result<Vec<_>>>();
        let states = work.each_anywhere(input.pieces, |piece, work| {
            let mut accumulators = fresh()?;
            input.run(piece, work, &mut |batch| {
                self.measures.iter().zip(&mut accumulators).try_for_each(
                    |(measure, accumulator)| {
                        Ok(accumulator
                            .update_batch(&measure.arguments(&measure.filtered(batch.clone())?)?)?)
                    },
                )
            })?;
            Ok(accumulators.iter_mut().map(|each| each.state()).collect::<Result<Vec<_>, _>>()?)
        })?;
        let mut columns = Vec::new();
        for (index, mut accumulator) in fresh()?.into_iter().enumerate() {
            for state in &states {
                let state = state[index]
                    .iter()
                    .map(ScalarValue::to_array)
                    .collect::<Result<Vec<_>, _>>()?;
                accumulator.merge_batch(&state)?;
            }
            columns.push(accumulator.evaluate()?.to_array()?);
        }
        Ok(Relation::of_batch(super::batch_of(&self.schema, columns, 1)?))
    }

    /// Keys, and small states.
    fn merge_groups(self, input: Relation, work: &Work) -> Result<Relation> {
        let mut fields: Vec<_> =
            self.keys.iter().map(|&key| Arc::clone(&input.schema.fields()[key])).collect();
        let key_types: Vec<_> = fields.iter().map(|field| field.data_type().clone()).collect();
        let mut state_columns = Vec::new();
        for measure in &self.measures {
            let start = fields.len();
            fields.extend(measure.function.state_fields()?);
            state_columns.push(start..fields.len());
        }
        let (this, types) = (self.clone(), key_types.clone());
        // Each row can start a group, whose states may be far wider than the row.
        let input = input.in_chunks_of(2 * CHUNK_BYTES / (fields.len() * size_of::<u64>()));
        let states = input.wrap(&Schema::new(fields), move |input, piece, work, sink| {
            let mut table = StateTable::new(&types, &this.measures, work)?;
            input.run(piece, work, &mut |batch| {
                table.add(&this.key_arrays(&batch), |index, accumulator, groups, count| {
                    let measure = &this.measures[index];
                    let passing = measure.passing(&batch)?;
                    Ok(accumulator.update_batch(
                        &measure.arguments(&batch)?,
                        groups,
                        passing.as_ref(),
                        count,
                    )?)
                })?;
                if table.memory.bytes() > work.tuning.part_bytes {
                    std::mem::replace(&mut table, StateTable::new(&types, &this.measures, work)?)
                        .emit(false, sink)?;
                }
                Ok(())
            })?;
            table.emit(false, sink)
        });
        let slices = by_columns(states, &Vec::from_iter(0..key_types.len()), work)?;
        let weight = slices.iter().map(|slice| slice.parts[0].weight() as u64).sum();
        Ok(Relation::new(&self.schema.clone(), slices.len(), weight, move |piece, work, sink| {
            let mut table = StateTable::new(&key_types, &self.measures, work)?;
            slices[piece].parts[0].read(work, &mut |batch| {
                table.add(
                    &batch.columns()[..key_types.len()],
                    |index, accumulator, groups, count| {
                        Ok(accumulator.merge_batch(
                            &batch.columns()[state_columns[index].clone()],
                            groups,
                            count,
                        )?)
                    },
                )
            })?;
            table.emit(true, sink)
        }))
    }

    fn loaded_groups(self, part: Part) -> Relation {
        Relation::new(&self.schema.clone(), 1, part.weight() as u64, move |_, work, sink| {
            part.load(usize::MAX, WHAT, work, |batch, mut memory, _| {
                // The groups' order, one function's arguments in that order, and the result.
                memory.grow(memory.bytes() * 3 / 2, WHAT)?;
                let (groups, mut columns) =
                    Groups::new(&self.key_arrays(&batch), batch.num_rows())?;
                for measure in &self.measures {
                    columns.push(measure.of_groups(&batch, &groups)?);
                }
                let result = untyped(columns, groups.count())?;
                drop((batch, groups));
                memory.resize(result.get_array_memory_size(), WHAT)?;
                sink(result)
            })
        })
    }

    fn one_large_group(&self, part: Part, work: &Work) -> Result<Relation> {
        let rows = part.into_relation(work.tuning.piece_bytes);
        let mut columns = Vec::new();
        rows.clone().limit(0, Some(1)).run(0, work, &mut |first| {
            columns = self.key_arrays(&first);
            Ok(())
        })?;
        for measure in &self.measures {
            columns.push(measure.of_all(&rows, work)?.to_array()?);
        }
        Relation::of_batch(super::batch_of(&self.schema, columns, 1)?).stored(work)
    }
}

/// The keys seen so far, with a state of each measure for each.
struct StateTable {
    keys: Box<dyn GroupValues>,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    groups: Vec<usize>,
    memory: Reservation,
}

impl StateTable {
    fn new(key_types: &[DataType], measures: &[Measure], work: &Work) -> Result<Self> {
        let accumulators = measures.iter().map(Measure::groups_accumulator);
        Ok(Self {
            keys: key_table(key_types.iter())?,
            accumulators: accumulators.collect::<Result<_>>()?,
            groups: Vec::new(),
            memory: work.pool.nothing(Kind::Query),
        })
    }

    /// `update` gets each measure's index and accumulator, the rows' groups, and the group count.
    fn add(
        &mut self,
        keys: &[ArrayRef],
        update: impl Fn(usize, &mut dyn GroupsAccumulator, &[usize], usize) -> Result<()>,
    ) -> Result<()> {
        self.keys.intern(&all_canonical(keys)?, &mut self.groups)?;
        for (index, accumulator) in self.accumulators.iter_mut().enumerate() {
            update(index, accumulator.as_mut(), &self.groups, self.keys.len())?;
        }
        let bytes =
            self.keys.size() + self.accumulators.iter().map(|each| each.size()).sum::<usize>();
        // Half as much again, for the copy that a table makes when it grows.
        self.memory.cover(bytes * 3 / 2, WHAT)
    }

    fn emit(mut self, finished: bool, sink: Sink) -> Result<()> {
        let rows = self.keys.len();
        if rows == 0 {
            return Ok(());
        }
        let mut columns = self.keys.emit(EmitTo::All)?;
        for accumulator in &mut self.accumulators {
            match finished {
                true => columns.push(accumulator.evaluate(EmitTo::All)?),
                false => columns.extend(accumulator.state(EmitTo::All)?),
            }
        }
        sink(untyped(columns, rows)?)
    }
}

/// For `ROLLUP`, `CUBE` and `GROUPING SETS`: each row once for each set, with new columns at the end
/// for the keys (null where the set leaves one out) and for the set's id.
pub(super) fn expand_sets(input: Relation, keys: Vec<usize>, sets: Vec<Vec<bool>>) -> Relation {
    let mut fields = input.schema.fields().to_vec();
    fields.extend(keys.iter().map(|&key| Arc::clone(&input.schema.fields()[key])));
    fields.push(Arc::new(Field::new("set", DataType::UInt64, true)));
    input.wrap(&Schema::new(fields), move |input, piece, work, sink| {
        input.run(piece, work, &mut |batch| {
            sets.iter().enumerate().try_for_each(|(index, set)| {
                let rows = batch.num_rows();
                let mut columns = batch.columns().to_vec();
                columns.extend(keys.iter().zip(set).map(|(&key, &included)| match included {
                    true => Arc::clone(batch.column(key)),
                    false => new_null_array(batch.column(key).data_type(), rows),
                }));
                columns.push(Arc::new(UInt64Array::from_value(set_id(&sets, index), rows)));
                sink(untyped(columns, rows)?)
            })
        })
    })
}

/// As DataFusion's `grouping()` reads it: a bit for each key left out, under a count of repeats.
pub(super) fn set_id(sets: &[Vec<bool>], index: usize) -> u64 {
    let repeats = sets[..index].iter().filter(|earlier| **earlier == sets[index]).count() as u64;
    sets[index].iter().fold(repeats, |id, &included| id << 1 | u64::from(!included))
}
