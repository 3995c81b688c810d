//! The numbers of the query's rows, stored beside the copies or sequences that were made of them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::{OffsetBuffer, ScalarBuffer};
use arrow::datatypes::Int64Type;

use super::arrangement::Arrangement;
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::rows::{Codec, LoadedRows, Run, batch_of};
use crate::task::TaskContext;

const WHAT: &str = "the numbers of rows";

/// Those of the rows that are not yet written, encoded.
pub(super) struct PendingNumbers {
    codec: Arc<Codec>,
    bytes: Vec<u8>,
    bounds: Vec<u32>,
    memory: Reservation,
}

impl PendingNumbers {
    pub fn new(arrangement: Arrangement, context: &TaskContext) -> Result<Self> {
        let (codec, memory) = (arrangement.number_codec()?, context.pool.nothing(Kind::Shuffle));
        Ok(Self { codec, bytes: Vec::new(), bounds: vec![0], memory })
    }

    pub fn push(&mut self, numbers: ArrayRef) -> Result<()> {
        let rows = numbers.len();
        let (bytes, bounds) =
            self.codec.encode(&batch_of(self.codec.schema(), vec![numbers], rows)?)?;
        let start = self.bytes.len() as u32;
        self.bytes.extend(bytes);
        self.bounds.extend(bounds[1..].iter().map(|end| start + end));
        self.memory.cover(self.bytes.capacity() + self.bounds.capacity() * size_of::<u32>(), WHAT)
    }

    pub fn row(&self, index: usize) -> &[u8] {
        &self.bytes[self.bounds[index] as usize..self.bounds[index + 1] as usize]
    }

    pub fn remove_first(&mut self, rows: usize) {
        let end = self.bounds[rows];
        self.bytes.drain(..end as usize);
        self.bounds.drain(..rows);
        self.bounds.iter_mut().for_each(|bound| *bound -= end);
    }
}

/// Those of some blocks.
pub(super) struct LoadedNumbers {
    /// `None` if each row has one.
    offsets: Option<OffsetBuffer<i32>>,
    values: ScalarBuffer<i64>,
    _memory: Reservation,
}

impl LoadedNumbers {
    pub fn read(
        arrangement: Arrangement,
        spans: &[(&Run, Range<usize>)],
        context: &TaskContext,
    ) -> Result<Self> {
        let codec = arrangement.number_codec()?;
        let loaded = LoadedRows::read(&codec, spans, Kind::Shuffle, WHAT, context)?;
        let _memory = context.pool.reserve(Kind::Shuffle, loaded.bytes(), WHAT)?;
        let rows = loaded.starts.len();
        let _slices = context.pool.reserve(Kind::Shuffle, rows * size_of::<&[u8]>(), WHAT)?;
        let column = Arc::clone(loaded.decode(0..rows)?.column(0));
        let lists = column.as_list_opt::<i32>();
        let values = lists.map_or(&column, |lists| lists.values());
        let values = values.as_primitive::<Int64Type>().values().clone();
        Ok(Self { offsets: lists.map(|lists| lists.offsets().clone()), values, _memory })
    }

    pub fn of(&self, row: u32) -> impl Iterator<Item = u64> {
        let row = row as usize;
        let own = (self.offsets.as_ref())
            .map_or(row..row + 1, |ends| ends[row] as usize..ends[row + 1] as usize);
        self.values[own].iter().map(|&number| number as u64)
    }
}
