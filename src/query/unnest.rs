//! `unnest`. DataFusion expands the lists; the columns beside them are repeated a chunk at a time,
//! since a large value beside a long list would otherwise be copied for the whole list at once.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use datafusion::common::UnnestOptions;
use datafusion::logical_expr::Unnest;
use datafusion::physical_plan::unnest::{ListUnnest, UnnestExec};
use serde::{Deserialize, Serialize};

use super::compiled::Compiled;
use super::push_operator::PushOperator;
use super::relation::{Flow, Operator, Relation, Sink};
use crate::error::Result;
use crate::rows::{batch_of, chunk_ranges, row_bytes, untyped};
use crate::task::TaskContext;

pub(super) struct Unnesting {
    lists: Vec<ListUnnest>,
    structs: Vec<usize>,
    options: UnnestOptions,
    /// The input column that each output column comes from.
    sources: Vec<usize>,
    /// Whether each input column is only repeated.
    carried: Vec<bool>,
    schema_in: SchemaRef,
    schema_out: SchemaRef,
}

impl Unnesting {
    pub fn new(plan: &Unnest) -> Self {
        let lists: Vec<_> = (plan.list_type_columns.iter())
            .map(|(index, list)| ListUnnest { index_in_input_schema: *index, depth: list.depth })
            .collect();
        let (structs, options) = (plan.struct_type_columns.clone(), plan.options.clone());
        let sources = plan.dependency_indices.clone();
        let carried: Vec<bool> = (0..plan.input.schema().fields().len())
            .map(|column| {
                !structs.contains(&column)
                    && lists.iter().all(|list| list.index_in_input_schema != column)
            })
            .collect();
        // DataFusion sees row numbers in place of the carried columns.
        let numbered = |schema: &Schema, is_carried: &dyn Fn(usize) -> bool| {
            let fields = schema.fields().iter().enumerate().map(|(column, field)| {
                let data_type =
                    if is_carried(column) { &DataType::UInt32 } else { field.data_type() };
                Field::new(field.name(), data_type.clone(), true)
            });
            Arc::new(Schema::new(fields.collect::<Vec<_>>()))
        };
        // It finds them by name, and a relation's columns may have none.
        let schema_in = numbered(plan.input.schema().as_arrow(), &|column| carried[column]);
        let schema_out = numbered(plan.schema.as_arrow(), &|column| carried[sources[column]]);

        Self { lists, structs, options, sources, carried, schema_in, schema_out }
    }
}

#[derive(Deserialize, Serialize)]
pub(super) struct UnnestRows {
    pub input: Relation,
    pub unnesting: Compiled<Unnesting>,
}

#[typetag::serde]
impl Operator for UnnestRows {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let Unnesting { lists, structs, options, sources, carried, schema_in, schema_out } =
            &*self.unnesting;
        let mut operator = PushOperator::new(schema_in, &context.pool, |input| {
            let schema = Arc::clone(schema_out);
            Ok(Arc::new(UnnestExec::new(
                input,
                lists.clone(),
                structs.clone(),
                schema,
                options.clone(),
            )?))
        })?;
        self.input.run(partition, context, &mut |batch| {
            let rows = batch.num_rows();
            let numbers: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..rows as u32));
            let columns = batch.columns().iter().zip(carried);
            let kept: Vec<_> = columns
                .clone()
                .filter(|(_, carried)| **carried)
                .map(|(column, _)| Arc::clone(column))
                .collect();
            let sizes = row_bytes(&kept, rows);
            let columns = columns
                .map(|(column, &carried)| Arc::clone(if carried { &numbers } else { column }));
            operator.push(batch_of(schema_in, columns.collect(), rows)?, &mut |expanded| {
                let Some(first) = sources.iter().position(|&source| carried[source]) else {
                    return sink(expanded);
                };
                let numbers = expanded.column(first).as_primitive::<UInt32Type>().values();
                let chunks = chunk_ranges(numbers.iter().map(|&row| sizes[row as usize] as usize));
                chunks.into_iter().try_for_each(|chunk| {
                    sink(restore(
                        &expanded.slice(chunk.start, chunk.len()),
                        &batch,
                        sources,
                        carried,
                    )?)
                })
            })
        })
    }
}

fn restore(
    expanded: &RecordBatch,
    input: &RecordBatch,
    sources: &[usize],
    carried: &[bool],
) -> Result<RecordBatch> {
    let columns =
        expanded.columns().iter().zip(sources).map(|(column, &source)| match carried[source] {
            true => take(input.column(source), column, None),
            false => Ok(Arc::clone(column)),
        });
    untyped(columns.collect::<Result<_, _>>()?, expanded.num_rows())
}
