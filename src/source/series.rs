//! `range` and `generate_series`: `count` whole numbers in a column named `value`.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use super::chunk::Batches;
use super::partitioning::Partitioning;
use super::table::{RowFilter, Scan, Table};
use crate::error::Result;
use crate::rows::CHUNK_ROWS;
use crate::task::CancelToken;

const MAX_PARTITIONS: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Series {
    pub start: i64,
    pub step: i64,
    pub count: u64,
}

impl Table for Series {
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("value", DataType::Int64, false)]))
    }

    fn rows(&self) -> Option<u64> {
        Some(self.count)
    }

    fn scan(
        &self,
        columns: &[usize],
        _: RowFilter,
        partitioning: Partitioning,
    ) -> Result<Box<dyn Scan>> {
        let partition_rows =
            (partitioning.bytes() as u64 / 8).max(self.count / MAX_PARTITIONS).max(1);
        Ok(Box::new(SeriesScan { series: *self, columns: columns.into(), partition_rows }))
    }
}

struct SeriesScan {
    series: Series,
    columns: Vec<usize>,
    partition_rows: u64,
}

impl Scan for SeriesScan {
    fn partitions(&self) -> usize {
        self.series.count.div_ceil(self.partition_rows) as usize
    }

    fn estimated_bytes(&self) -> u64 {
        self.series.count.saturating_mul(8)
    }

    fn open(&self, partition: usize, _: &CancelToken) -> Result<Batches> {
        let Series { start, step, count } = self.series;
        let (schema, columns) = (self.series.schema(), self.columns.clone());
        let first = partition as u64 * self.partition_rows;
        let end = count.min(first.saturating_add(self.partition_rows));
        Ok(Box::new((first..end).step_by(CHUNK_ROWS).map(move |first| {
            let numbers = first..end.min(first + CHUNK_ROWS as u64);
            let values = numbers.map(|number| start.wrapping_add(step.wrapping_mul(number as i64)));
            let values = Arc::new(Int64Array::from_iter_values(values));
            Ok(RecordBatch::try_new(Arc::clone(&schema), vec![values])?.project(&columns)?)
        })))
    }
}
