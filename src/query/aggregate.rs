//! `GROUP BY` and `DISTINCT` of any size.
//!
//! Sums, counts and their like are taken within each partition first, and only their states are
//! split by key. Medians, lists and distinct counts need a group's rows, so the rows are split.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_plan::aggregates::group_values::GroupValues;
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::groups::{Groups, key_table};
use super::large_group::aggregate_all;
use super::measure::Measure;
use super::order::all_canonical;
use super::relation::{Flow, Operator, Relation, Sink};
use super::repartition::{KeySlice, by_columns};
use super::stored::StoredRows;
use crate::error::Result;
use crate::memory::{Kind, Pool, Reservation};
use crate::rows::{CHUNK_BYTES, batch_of, untyped};
use crate::task::{Driver, Stage, TaskContext, register_stage};
use crate::wire::{self, InlineValue};

const WHAT: &str = "a part of a GROUP BY";

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Aggregate {
    pub keys: Vec<usize>,
    pub measures: Vec<Compiled<Measure>>,
    /// The keys, then the measures.
    #[serde(with = "wire::schema")]
    pub schema: SchemaRef,
}

impl Aggregate {
    pub fn run(self, input: Relation, driver: &Driver) -> Result<Relation> {
        let _stage = driver.enter("aggregating");
        let mergeable = self.measures.iter().all(|measure| measure.is_mergeable());
        if self.keys.is_empty() && mergeable {
            return self.merge_partitions(input, driver);
        }
        if mergeable && self.measures.iter().all(|measure| measure.is_columnar()) {
            return self.merge_groups(input, driver);
        }
        let (slices, aggregate) = (by_columns(input, &self.keys, driver)?, Arc::new(self));
        let outputs = slices.into_iter().map(|KeySlice { mut parts, hot }| {
            let (part, aggregate) = (parts.swap_remove(0), Arc::clone(&aggregate));
            if hot {
                return aggregate.one_large_group(part, driver);
            }
            let (schema, bytes) = (Arc::clone(&aggregate.schema), part.footprint() as u64);
            Ok(Relation::new(&schema, 1, bytes, AggregateLoaded { aggregate, part }))
        });
        Ok(Relation::concat(&aggregate.schema, outputs.collect::<Result<_>>()?))
    }

    fn key_arrays(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        self.keys.iter().map(|&key| Arc::clone(batch.column(key))).collect()
    }

    /// No keys, and small states: one state for each partition, merged in order.
    fn merge_partitions(self, input: Relation, driver: &Driver) -> Result<Relation> {
        let states = driver.run(&SummarizePartitions { input, measures: self.measures.clone() })?;
        let mut columns = Vec::new();
        for (index, measure) in self.measures.iter().enumerate() {
            let mut accumulator = measure.accumulator()?;
            for state in &states {
                let state = state[index].iter().map(|value| value.0.to_array());
                accumulator.merge_batch(&state.collect::<Result<Vec<_>, _>>()?)?;
            }
            columns.push(accumulator.evaluate()?.to_array()?);
        }
        Ok(Relation::of_batch(batch_of(&self.schema, columns, 1)?))
    }

    /// Keys, and small states.
    fn merge_groups(self, input: Relation, driver: &Driver) -> Result<Relation> {
        let mut fields: Vec<_> =
            self.keys.iter().map(|&key| Arc::clone(&input.schema.fields()[key])).collect();
        let mut state_columns = Vec::new();
        for measure in &self.measures {
            let start = fields.len();
            fields.extend(measure.function.state_fields()?);
            state_columns.push(start..fields.len());
        }
        // Each row can start a group, whose states may be far wider than the row.
        let input = input.in_chunks_of(2 * CHUNK_BYTES / (fields.len() * size_of::<u64>()));
        let states = input.then(&Arc::new(Schema::new(fields)), |input| PartialAggregate {
            input,
            aggregate: self.clone(),
        });
        let slices = by_columns(states, &Vec::from_iter(0..self.keys.len()), driver)?;
        let parts: Vec<_> = slices.into_iter().flat_map(|slice| slice.parts).collect();
        let (schema, bytes) =
            (Arc::clone(&self.schema), parts.iter().map(|part| part.footprint() as u64).sum());
        Ok(Relation::new(
            &schema,
            parts.len(),
            bytes,
            FinalAggregate { aggregate: self, parts, state_columns },
        ))
    }

    fn one_large_group(&self, part: StoredRows, driver: &Driver) -> Result<Relation> {
        let rows = part.into_relation(driver.tuning().partition_bytes);
        let mut columns =
            rows.clone().select(self.keys.clone())?.head(1, driver)?.columns().to_vec();
        for measure in &self.measures {
            columns.push(aggregate_all(measure, &rows, driver)?.to_array()?);
        }
        Relation::of_batch(batch_of(&self.schema, columns, 1)?).stored(driver)
    }
}

/// A task gives the state of each measure for one partition.
#[derive(Deserialize, Serialize)]
struct SummarizePartitions {
    input: Relation,
    measures: Vec<Compiled<Measure>>,
}

register_stage!(SummarizePartitions);

impl Stage for SummarizePartitions {
    type Output = Vec<Vec<InlineValue>>;

    fn tasks(&self) -> usize {
        self.input.partitions
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let accumulators = self.measures.iter().map(|measure| measure.accumulator());
        let mut accumulators = accumulators.collect::<Result<Vec<_>>>()?;
        self.input.read(task, context, |batch| {
            self.measures.iter().zip(&mut accumulators).try_for_each(|(measure, accumulator)| {
                Ok(accumulator
                    .update_batch(&measure.arguments(&measure.filtered(batch.clone())?)?)?)
            })
        })?;
        accumulators
            .iter_mut()
            .map(|each| Ok(each.state()?.into_iter().map(InlineValue).collect()))
            .collect()
    }
}

/// Gives the keys of a partition with their states, more than once if they are many.
#[derive(Deserialize, Serialize)]
struct PartialAggregate {
    input: Relation,
    aggregate: Aggregate,
}

#[typetag::serde]
impl Operator for PartialAggregate {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let Aggregate { keys, measures, .. } = &self.aggregate;
        let key_types = || keys.iter().map(|&key| self.input.schema.field(key).data_type());
        let empty = || StateTable::new(key_types(), measures, &context.pool);
        let mut table = empty()?;
        self.input.run(partition, context, &mut |batch| {
            table.add(
                &self.aggregate.key_arrays(&batch),
                |index, accumulator, groups, count| {
                    let (passing, arguments) =
                        (measures[index].passing(&batch)?, measures[index].arguments(&batch)?);
                    Ok(accumulator.update_batch(&arguments, groups, passing.as_ref(), count)?)
                },
            )?;
            if table.memory.bytes() > context.tuning.part_bytes {
                std::mem::replace(&mut table, empty()?).emit(false, sink)?;
            }
            Ok(())
        })?;
        table.emit(false, sink)
    }
}

/// Merges the states of each key.
#[derive(Deserialize, Serialize)]
struct FinalAggregate {
    aggregate: Aggregate,
    parts: Vec<StoredRows>,
    state_columns: Vec<Range<usize>>,
}

#[typetag::serde]
impl Operator for FinalAggregate {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (part, keys) = (&self.parts[partition], self.aggregate.keys.len());
        let key_types = part.codec.schema().fields()[..keys].iter().map(|field| field.data_type());
        let mut table = StateTable::new(key_types, &self.aggregate.measures, &context.pool)?;
        part.read(context, &mut |batch| {
            Ok(table.add(&batch.columns()[..keys], |index, accumulator, groups, count| {
                let states = &batch.columns()[self.state_columns[index].clone()];
                Ok(accumulator.merge_batch(states, groups, count)?)
            })?)
        })?;
        table.emit(true, sink)
    }
}

/// The groups of a part that fits in memory.
#[derive(Deserialize, Serialize)]
struct AggregateLoaded {
    #[serde(with = "wire::shared")]
    aggregate: Arc<Aggregate>,
    part: StoredRows,
}

#[typetag::serde]
impl Operator for AggregateLoaded {
    fn run(&self, _: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (batch, mut memory) = self.part.load(WHAT, context)?;
        // The groups' order, one function's arguments in that order, and the result.
        memory.grow(memory.bytes() * 3 / 2, WHAT)?;
        let (groups, mut columns) =
            Groups::new(&self.aggregate.key_arrays(&batch), batch.num_rows())?;
        for measure in &self.aggregate.measures {
            columns.push(measure.of_groups(&batch, &groups)?);
        }
        let result = untyped(columns, groups.count())?;
        drop((batch, groups));
        memory.resize(result.get_array_memory_size(), WHAT)?;
        sink(result)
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
    fn new<'a>(
        key_types: impl Iterator<Item = &'a DataType>,
        measures: &[Compiled<Measure>],
        pool: &Arc<Pool>,
    ) -> Result<Self> {
        let accumulators = measures.iter().map(|measure| measure.groups_accumulator());
        Ok(Self {
            keys: key_table(key_types)?,
            accumulators: accumulators.collect::<Result<_>>()?,
            groups: Vec::new(),
            memory: pool.nothing(Kind::Query),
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

    fn emit(mut self, finished: bool, sink: Sink) -> Flow {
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
