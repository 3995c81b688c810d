//! Rows of a state's place, a key and a count, in which learning holds all that it has.

use std::sync::Arc;

use arrow::array::{AsArray, BinaryBuilder, Int64Array, RecordBatch, UInt32Array};
use arrow::datatypes::{DataType, Int64Type, SchemaRef, UInt32Type};

use crate::error::Result;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, batch_of, schema_of};

pub(crate) fn learned_schema() -> SchemaRef {
    schema_of([("state", DataType::UInt32), ("key", DataType::Binary), ("count", DataType::Int64)])
}

pub(super) fn rows(batch: &RecordBatch) -> impl Iterator<Item = (u32, &[u8], i64)> {
    let states = batch.column(0).as_primitive::<UInt32Type>();
    let keys = batch.column(1).as_binary::<i32>();
    let counts = batch.column(2).as_primitive::<Int64Type>();
    (0..batch.num_rows()).map(|row| (states.value(row), keys.value(row), counts.value(row)))
}

#[derive(Default)]
pub(super) struct KeyCounts {
    states: Vec<u32>,
    keys: BinaryBuilder,
    counts: Vec<i64>,
}

impl KeyCounts {
    pub fn push(&mut self, state: u32, key: &[u8], count: i64) {
        self.states.push(state);
        self.keys.append_value(key);
        self.counts.push(count);
    }

    pub fn is_full(&self) -> bool {
        self.states.len() >= CHUNK_ROWS / 2 || self.keys.values_slice().len() >= CHUNK_BYTES
    }

    pub fn finish(&mut self) -> Result<RecordBatch> {
        let Self { states, mut keys, counts } = std::mem::take(self);
        let (rows, states, counts) =
            (states.len(), UInt32Array::from(states), Int64Array::from(counts));
        let columns =
            vec![Arc::new(states) as _, Arc::new(keys.finish()) as _, Arc::new(counts) as _];
        batch_of(&learned_schema(), columns, rows)
    }
}
