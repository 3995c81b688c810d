//! Follows rows of a row-wise plan back to the files that they came from.
//!
//! A filter or an `unnest` is run again, on the partitions concerned and only as far as needed.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{EmptyRelation, Filter, LogicalPlan, TableScanBuilder, Unnest};

use super::compile::{CompiledStep, scanned_columns};
use super::input::{Input, InputKind};
use super::lower::Lowering;
use super::relation::{Halt, Relation, settle};
use crate::error::{Error, Result};
use crate::source::{FileRow, Partitioning};
use crate::task::Threads;

/// A partition, and a row's number in it.
type PartitionRow = (usize, u64);

impl Lowering<'_> {
    /// The file and row of each of `rows` of `step`, where its table has files. `counts` are the
    /// rows of each of its partitions, if those are known.
    pub fn source_rows(
        &mut self,
        step: &LogicalPlan,
        rows: &[PartitionRow],
        counts: Option<&[u64]>,
        threads: &Threads,
    ) -> Result<Vec<Option<FileRow>>> {
        let input = match step {
            _ if rows.is_empty() => return Ok(Vec::new()),
            LogicalPlan::TableScan(scan)
                if matches!(
                    Input::of(&scan.source).map(|it| &it.kind),
                    Some(InputKind::Table(_))
                ) =>
            {
                let CompiledStep::Scan(scan) = self.compile(step)? else {
                    return Err(unexpected());
                };
                return scan.file_rows(rows, counts, threads);
            }
            LogicalPlan::Union(union) => {
                return self.in_union(&union.inputs, rows, counts, threads);
            }
            LogicalPlan::Projection(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Extension(_) => {
                return self.source_rows(step.inputs()[0], rows, counts, threads);
            }
            LogicalPlan::Filter(own) => self.before_filter(own, rows, threads)?,
            LogicalPlan::Unnest(own) => self.before_unnest(own, rows, threads)?,
            _ => return Ok(vec![None; rows.len()]),
        };
        self.source_rows(step.inputs()[0], &input, None, threads)
    }

    fn in_union(
        &mut self,
        inputs: &[Arc<LogicalPlan>],
        rows: &[PartitionRow],
        counts: Option<&[u64]>,
        threads: &Threads,
    ) -> Result<Vec<Option<FileRow>>> {
        let (mut found, mut first) = (vec![None; rows.len()], 0);
        for input in inputs {
            let own = first..first + self.relation(input)?.partitions;
            let inside = rows.iter().enumerate().filter(|(_, row)| own.contains(&row.0));
            let (slots, inside): (Vec<_>, Vec<_>) =
                inside.map(|(slot, row)| (slot, (row.0 - first, row.1))).unzip();
            let counts = counts.and_then(|counts| counts.get(own.clone()));
            for (slot, row) in
                slots.into_iter().zip(self.source_rows(input, &inside, counts, threads)?)
            {
                found[slot] = row;
            }
            first = own.end;
        }
        Ok(found)
    }

    fn before_filter(
        &mut self,
        step: &Filter,
        rows: &[PartitionRow],
        threads: &Threads,
    ) -> Result<Vec<PartitionRow>> {
        let mut step = step.clone();
        // Slices follow from the columns that are read, and the other partitions do not.
        if let LogicalPlan::TableScan(scan) = &*step.input
            && !matches!(self.partitioning, Partitioning::SlicesByFile { .. })
        {
            let used = step.predicate.column_refs();
            let columns = scanned_columns(scan).into_iter().zip(scan.projected_schema.columns());
            let columns = columns.filter(|it| used.iter().any(|own| own.name == it.1.name));
            let (name, source) = (scan.table_name.clone(), Arc::clone(&scan.source));
            let columns = Some(columns.map(|it| it.0).collect());
            let narrow = TableScanBuilder::new(name, source).with_projection(columns);
            let scan = narrow.with_filters(scan.filters.clone()).build()?;
            step.input = Arc::new(LogicalPlan::TableScan(scan));
        }
        let input = self.relation(&step.input)?;
        let CompiledStep::Filter(predicate) = self.compile(&LogicalPlan::Filter(step))? else {
            return Err(unexpected());
        };
        self.inputs_of(&input, rows, threads, &|batch, first| {
            let keep = cast(predicate.evaluate(batch, first..)?.column(0), &DataType::Boolean)?;
            let numbers = UInt64Array::from_iter_values((first..).take(batch.num_rows()));
            Ok(filter(&numbers, keep.as_boolean())?.as_primitive().clone())
        })
    }

    fn before_unnest(
        &mut self,
        step: &Unnest,
        rows: &[PartitionRow],
        threads: &Threads,
    ) -> Result<Vec<PartitionRow>> {
        let number = Schema::new(vec![Field::new("__number", DataType::UInt64, true)]);
        let schema = Arc::new(step.input.schema().join(&DFSchema::try_from(number)?)?);
        let empty = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema });
        let numbered =
            Unnest::try_new(empty.into(), step.exec_columns.clone(), step.options.clone())?;
        let input = self.relation(&step.input)?.numbered(0);
        let output = self.over(&LogicalPlan::Unnest(numbered), input)?;
        self.inputs_of(&output, rows, threads, &|batch, _| {
            Ok(batch.column(batch.num_columns() - 1).as_primitive::<UInt64Type>().clone())
        })
    }

    /// The input row of each of the output's `rows`. For a chunk of `relation` and the number of
    /// its first row, `numbers` gives that of the input row behind each output row.
    fn inputs_of(
        &self,
        relation: &Relation,
        rows: &[PartitionRow],
        threads: &Threads,
        numbers: &(dyn Fn(&RecordBatch, u64) -> Result<UInt64Array> + Sync),
    ) -> Result<Vec<PartitionRow>> {
        let mut wanted = rows.to_vec();
        wanted.sort_unstable();
        wanted.dedup();
        let partitions: Vec<_> = wanted.chunk_by(|a, b| a.0 == b.0).collect();
        let context = &self.driver.context;
        let found = threads.map(partitions.len(), |index, threads| {
            let (own, context) = (partitions[index], context.with_cancel(threads.cancel.clone()));
            let (partition, mut found, mut done) = (own[0].0, Vec::new(), 0);
            settle(relation.run_numbered(partition, &context, |batch, first| {
                let numbers = numbers(&batch, first)?;
                let end = done + numbers.len() as u64;
                for &row in own[found.len()..].iter().take_while(|row| row.1 < end) {
                    let number = numbers.value((row.1 - done) as usize);
                    found.push((row, (partition, number - ((partition as u64) << 40))));
                }
                done = end;
                if found.len() == own.len() { Err(Halt::Enough) } else { Ok(()) }
            }))?;
            Ok(found)
        })?;
        let found = BTreeMap::from_iter(found.into_iter().flatten());
        let changed = || {
            Error::state("the query no longer gives the rows that the snapshot has")
                .with_help("if it calls a function of your own, have that give the same results")
        };
        rows.iter().map(|row| found.get(row).copied().ok_or_else(changed)).collect()
    }
}

fn unexpected() -> Error {
    Error::internal("a step was compiled as another")
}
