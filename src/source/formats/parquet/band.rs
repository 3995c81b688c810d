//! Decoding some columns of a row group, in batches whose size is known before they are made.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, Schema};
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{
    ParquetRecordBatchReader, RowGroups, RowSelection, RowSelector,
};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::column::page::PageIterator;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::footer::FileLayout;
use super::leaf::{LeafReader, PageFeed};
use super::{flat, no_nulls};
use crate::error::Result;
use crate::memory::Reservation;
use crate::source::file::Handle;

/// After this many light batches in a row, larger ones are tried again.
const PATIENCE: usize = 8;

/// What the bands of one row group share.
pub(super) struct Group {
    pub handle: Arc<Handle>,
    pub layout: Arc<FileLayout>,
    pub metadata: ParquetMetaData,
    pub most_rows: u64,
    pub _reservation: Reservation,
}

pub(super) struct Band {
    group: Arc<Group>,
    /// With its index in the schema, in that order.
    leaves: Vec<(usize, Arc<Mutex<LeafReader>>)>,
    /// For each leaf, while [`flat`] or [`no_nulls`] decodes it: its place among the band's columns.
    direct: Vec<Option<(usize, FieldRef)>>,
    rows: Range<u64>,
    target_bytes: u64,
    /// The rows of the last batch.
    step: Option<u64>,
    /// The crate's decoder has a fixed number of rows to a batch, so a new number takes a new one.
    decoder: Option<ParquetRecordBatchReader>,
    light_batches: usize,
    decoding: Reservation,
}

impl Band {
    pub fn new(
        group: &Arc<Group>,
        leaves: Vec<(usize, LeafReader)>,
        rows: Range<u64>,
        target_bytes: u64,
    ) -> Result<Self> {
        let FileLayout { fields, leaves: ranges, .. } = &*group.layout;
        let mut columns = 0;
        let direct = leaves.iter().map(|(index, leaf)| {
            let field = ranges.partition_point(|range| range.end <= *index);
            columns += usize::from(ranges[field].start == *index);
            let (data_type, leaf) = (fields[field].data_type(), &leaf.pages.leaf);
            let suits =
                flat::takes(data_type, leaf) || no_nulls::items_of(data_type, leaf).is_some();
            suits.then(|| (columns - 1, Arc::clone(&fields[field])))
        });
        Ok(Self {
            direct: direct.collect(),
            step: None,
            group: Arc::clone(group),
            leaves: leaves.into_iter().map(|(at, leaf)| (at, Arc::new(Mutex::new(leaf)))).collect(),
            rows,
            target_bytes,
            decoder: None,
            light_batches: 0,
            decoding: group.handle.reserve(0, "rows")?,
        })
    }

    /// The pages and dictionaries that it holds.
    pub fn held_bytes(&self) -> usize {
        self.leaves.iter().map(|(_, leaf)| leaf.lock().held_bytes()).sum()
    }

    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.rows.is_empty() {
            return Ok(None);
        }
        let step = self.choose_step()?;
        if self.step.replace(step) != Some(step) {
            self.decoder = None;
        }
        let rows = step.min(self.rows.end - self.rows.start);
        let mut own = Vec::new();
        for ((_, leaf), direct) in self.leaves.iter().zip(&mut self.direct) {
            let Some((place, field)) = direct else { continue };
            match leaf
                .lock()
                .decode_directly(self.rows.start..self.rows.start + rows, field.data_type())?
            {
                Some(column) => own.push((*place, Arc::clone(field), column)),
                None => (*direct, self.decoder) = (None, None),
            }
        }
        let decoded = self.direct.contains(&None).then(|| self.decode(step, rows)).transpose()?;
        let batch = match decoded {
            Some(batch) if own.is_empty() => batch,
            decoded => {
                let (mut fields, mut columns) = decoded
                    .map(|it| (it.schema_ref().fields().to_vec(), it.into_parts().1))
                    .unwrap_or_default();
                // The columns keep their order, whichever way each is decoded.
                for (place, field, column) in own {
                    fields.insert(place, field);
                    columns.insert(place, column);
                }
                RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?
            }
        };
        self.rows.start += rows;
        for (_, leaf) in &self.leaves {
            let mut leaf = leaf.lock();
            leaf.release(self.rows.start);
            if self.rows.start == self.num_rows() as u64 {
                leaf.check_end(self.rows.start)?;
            }
        }
        Ok(Some(batch))
    }

    /// The next `rows` of the leaves that are left to the parquet crate.
    fn decode(&mut self, step: u64, rows: u64) -> Result<RecordBatch> {
        let file = &self.group.handle.file;
        let mut decoder = match self.decoder.take() {
            Some(decoder) => decoder,
            None => file.decode(|| self.new_decoder(step))?,
        };
        let batch = file.decode(|| decoder.next().transpose()).map_err(|error| {
            self.leaves.iter().find_map(|(_, leaf)| leaf.lock().failure.take()).unwrap_or(error)
        })?;
        self.decoder = Some(decoder);
        let batch = batch.filter(|batch| batch.num_rows() as u64 == rows);
        batch.ok_or_else(|| file.damaged("a row group has fewer rows than it says"))
    }

    /// Settles how many rows the next batch has, loads their pages, and reserves room to decode
    /// them.
    fn choose_step(&mut self) -> Result<u64> {
        let (mut step, mut limit) = match self.step {
            Some(step) if self.light_batches < PATIENCE => (step, 3 * self.target_bytes),
            _ => (self.group.most_rows, self.target_bytes * 3 / 2),
        };
        loop {
            let rows = self.rows.start..self.rows.end.min(self.rows.start + step);
            let limit_now = if step == 1 { u64::MAX } else { limit };
            let (mut bytes, mut heaviest) = (0u64, (0, 0));
            for (place, (_, leaf)) in self.leaves.iter().enumerate() {
                let own = leaf.lock().measure(rows.clone(), limit_now.saturating_sub(bytes))?;
                heaviest = heaviest.max((own, place));
                bytes = bytes.saturating_add(own);
            }
            if bytes > limit_now {
                (step, limit) = (step / 2, self.target_bytes * 3 / 2);
                continue;
            }
            let is_light = bytes < self.target_bytes / 4 && self.light_batches < PATIENCE;
            self.light_batches = if is_light { self.light_batches + 1 } else { 0 };
            // Levels, and buffers that double as they grow, take as much again. One value is copied
            // once.
            let (leaf, file) = (self.leaves[heaviest.1].1.lock(), &self.group.handle.file);
            let what = format_args!("a row of {} of {file}", leaf.pages);
            let is_one_value = step == 1 && leaf.pages.leaf.max_rep_level() == 0;
            self.decoding
                .resize(bytes.saturating_mul(if is_one_value { 1 } else { 2 }) as usize, what)?;
            return Ok(step);
        }
    }

    fn new_decoder(&self, step: u64) -> Result<ParquetRecordBatchReader, ParquetError> {
        let FileLayout { descriptor, fields, .. } = &*self.group.layout;
        let left_to_it =
            self.leaves.iter().zip(&self.direct).filter(|(_, direct)| direct.is_none());
        let mask = ProjectionMask::leaves(descriptor, left_to_it.map(|((index, _), _)| *index));
        let levels = parquet_to_arrow_field_levels(descriptor, mask, Some(fields))?;
        let (skipped, left) =
            (self.rows.start as usize, (self.rows.end - self.rows.start) as usize);
        let selection = (left < self.num_rows()).then(|| {
            RowSelection::from(vec![RowSelector::skip(skipped), RowSelector::select(left)])
        });
        ParquetRecordBatchReader::try_new_with_row_groups(&levels, self, step as usize, selection)
    }
}

impl RowGroups for Band {
    fn num_rows(&self) -> usize {
        self.group.metadata.row_group(0).num_rows() as usize
    }

    fn column_chunks(&self, index: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        let place = self.leaves.binary_search_by_key(&index, |(index, _)| *index);
        let place = place.map_err(|_| ParquetError::General("a column was not opened".into()))?;
        Ok(PageFeed::restart(&self.leaves[place].1))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(self.group.metadata.row_groups().iter())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.group.metadata
    }
}
