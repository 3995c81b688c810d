//! Many files as one table, read in partitions.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::stats::{ColumnStatistics, Precision, Statistics};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::chunk::{self, Batches, until_error};
use super::conform::conform;
use super::file::{FileStamp, ReadAhead, SourceContext, SourceFile};
use super::format::{Contents, FileSplit, Format, ScanRequest};
use super::list::list_files;
use super::options::Options;
use super::partitioning::Partitioning;
use super::request::Request;
use super::schema::{self, Disagreements};
use super::table::{RowFilter, Scan, Table};
use super::tensor::shaped_batch;
use super::trace::{PLACE, Places, RECORD};
use super::{formats, hive};
use crate::error::{Error, Result};
use crate::memory::{self, Reservation, show_bytes};
use crate::rows::{
    CHUNK_BYTES, decoded_batch_bytes, least_bytes, least_row_bytes, most_chunk_rows,
};
use crate::task::{CancelToken, Threads};

/// Opening a file costs about as much as reading this many bytes.
const OPENING_BYTES: u64 = 16 * 1024;

#[derive(Clone)]
pub(crate) struct FileTable(Arc<TableFiles>);

struct TableFiles {
    files: Vec<Arc<SourceFile>>,
    format: Arc<dyn Format>,
    /// The files' columns, and then those of partitions.
    schema: SchemaRef,
    stored_columns: usize,
    disagreements: Arc<Disagreements>,
    /// `None` in a traced table, which has the files of another.
    listing: Option<Reservation>,
}

impl FileTable {
    /// Finds the files and works out their schema.
    pub fn open(request: &Request, context: &SourceContext, threads: &Threads) -> Result<Self> {
        let _stage = context.monitor.enter("inspecting files");
        let options = Options(&request.options);
        let asked = request.function.as_deref().and_then(formats::of_function);
        asked.map_or(Ok(()), |format| options.allow(format.function, format.options))?;
        let takes_any = asked.is_some_and(|format| matches!(format.contents, Contents::Any));
        let (listed, listing) = list_files(request, takes_any, context, &threads.cancel)?;
        let (definition, files) = formats::choose(asked, listed, &threads.cancel)?;
        let format = (definition.open)(&files, options, threads)?;

        let (disagreements, stored) = Disagreements::take(&format.fields());
        if stored.is_empty() {
            return Err(Error::data(format!("{} has no rows and names no columns", files[0])));
        }
        let declared = options.types()?;
        let mut fields = stored.to_vec();
        if options.flag("hive")? != Some(false) {
            fields.extend(hive::fields(&files, &stored, &declared).into_iter().map(Arc::new));
        }
        declared.check_used(&fields.iter().map(|it| it.name().as_str()).collect::<Vec<_>>())?;
        let (schema, stored_columns) = (Arc::new(Schema::new(fields)), stored.len());
        Ok(Self(Arc::new(TableFiles {
            files,
            format,
            schema,
            stored_columns,
            disagreements: Arc::new(disagreements),
            listing: Some(listing),
        })))
    }
}

impl TableFiles {
    fn pruning(&self, filter: RowFilter) -> Option<PruningPredicate> {
        let builder = PruningPredicateBuilder::new().with_file_schema(Arc::clone(&self.schema));
        builder
            .try_build(filter.planned(Arc::clone(&self.schema))?)
            .ok()
            .filter(|filter| !filter.always_true())
    }

    /// Whether the partition that `file` lies in can hold a row that passes `filter`.
    fn may_pass(&self, file: &SourceFile, filter: Option<&PruningPredicate>) -> Result<bool> {
        let Some(filter) = filter.filter(|_| self.stored_columns < self.schema.fields().len())
        else {
            return Ok(true);
        };
        let mut statistics = Statistics::new_unknown(&self.schema);
        statistics.num_rows = Precision::Exact(1);
        for (index, field) in self.schema.fields().iter().enumerate().skip(self.stored_columns) {
            let value = ScalarValue::try_from_array(&hive::value(file, field)?, 0)?;
            statistics.column_statistics[index] = ColumnStatistics::new_unknown()
                .with_null_count(Precision::Exact(value.is_null().into()))
                .with_min_value(Precision::Exact(value.clone()))
                .with_max_value(Precision::Exact(value));
        }
        let statistics = PrunableStatistics::new(vec![statistics.into()], Arc::clone(&self.schema));
        Ok(filter.prune(&statistics).map_or(true, |verdicts| verdicts[0]))
    }
}

impl Table for FileTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.0.schema)
    }

    fn files(&self) -> Vec<FileStamp> {
        self.0.files.iter().map(|file| file.stamp()).collect()
    }

    fn files_passing(&self, filter: RowFilter) -> Result<Vec<bool>> {
        let filter = self.0.pruning(filter);
        self.0.files.iter().map(|file| self.0.may_pass(file, filter.as_ref())).collect()
    }

    fn disagreements(&self) -> Option<&Disagreements> {
        Some(&self.0.disagreements)
    }

    fn widths(&self) -> Vec<u8> {
        let mut widths = self.0.format.widths();
        widths.resize(self.0.schema.fields().len(), 0);
        widths
    }

    fn takes_filters(&self) -> bool {
        true
    }

    fn describe(&self) -> Vec<String> {
        let TableFiles { files, format, schema, stored_columns, .. } = &*self.0;
        let size = show_bytes(files.iter().map(|file| file.bytes).sum());
        let plural = if files.len() == 1 { "" } else { "s" };
        let mut notes = vec![format!("{} file{plural}, {size}", files.len())];
        notes.extend(format.notes());
        for field in &schema.fields()[*stored_columns..] {
            notes.push(format!(
                "\"{}\" ({}) comes from folder names",
                field.name(),
                field.data_type()
            ));
        }
        notes.iter().map(|note| crate::message::printable(note)).collect()
    }

    fn traced(&self, places: &Places) -> Option<Arc<dyn Table>> {
        let TableFiles { files, format, schema, stored_columns, disagreements, listing } = &*self.0;
        if listing.is_none() {
            return Some(Arc::new(self.clone()));
        } else if [PLACE, RECORD].iter().any(|name| schema.column_with_name(name).is_some()) {
            return None;
        }
        let format = places.add(Arc::clone(format), files.clone());
        let stored = format.fields();
        let schema = Arc::new(Schema::new([&stored, &schema.fields()[*stored_columns..]].concat()));
        let (files, stored_columns) = (files.clone(), stored.len());
        let contents = TableFiles {
            files,
            format,
            schema,
            stored_columns,
            disagreements: Arc::clone(disagreements),
            listing: None,
        };
        Some(Arc::new(Self(Arc::new(contents))))
    }

    fn path_in_record(&self, column: &str) -> Option<Vec<String>> {
        self.0.format.path_in_record(column)
    }

    fn scan(
        &self,
        columns: &[usize],
        filter: RowFilter,
        partitioning: Partitioning,
    ) -> Result<Box<dyn Scan>> {
        let table = &self.0;
        let schema = Arc::new(table.schema.project(columns)?);
        schema.fields().iter().try_for_each(|field| table.format.check_column(field))?;
        let filter = table.pruning(filter);
        let mut splits = Vec::new();
        for (index, file) in table.files.iter().enumerate() {
            if table.may_pass(file, filter.as_ref())? {
                splits.extend(table.format.splits(index, file, partitioning));
            }
        }
        Ok(Box::new(FileScan(Arc::new(ScanPlan {
            table: Arc::clone(table),
            columns: columns.to_vec(),
            wanted: ScanRequest { table: self.schema(), schema, filter },
            partitions: gather(&splits, partitioning),
            splits,
        }))))
    }
}

/// Joins neighbouring splits for as long as they fit in a partition.
fn gather(splits: &[FileSplit], partitioning: Partitioning) -> Vec<Range<usize>> {
    let mut partitions: Vec<Range<usize>> = Vec::new();
    let mut filled = 0u64;
    for (index, split) in splits.iter().enumerate() {
        let (size, target) = split.measure(partitioning);
        let size = size.max(OPENING_BYTES);
        filled = filled.saturating_add(size);
        match partitions.last_mut() {
            Some(partition) if filled <= target => partition.end += 1,
            _ => {
                partitions.push(index..index + 1);
                filled = size;
            }
        }
    }
    partitions
}

struct FileScan(Arc<ScanPlan>);

struct ScanPlan {
    table: Arc<TableFiles>,
    columns: Vec<usize>,
    wanted: ScanRequest,
    splits: Vec<FileSplit>,
    partitions: Vec<Range<usize>>,
}

impl Scan for FileScan {
    fn partitions(&self) -> usize {
        self.0.partitions.len()
    }

    fn estimated_bytes(&self) -> u64 {
        let ScanPlan { wanted, splits, .. } = &*self.0;
        // Text and lists are taken to hold several times what a number does.
        let row_bytes = |schema: &Schema| -> f64 {
            let types = schema.fields().iter().map(|field| field.data_type());
            types.map(|it| it.primitive_width().unwrap_or(least_bytes(it).max(64)) as f64).sum()
        };
        let all: f64 = splits.iter().map(|split| split.decoded_bytes as f64).sum();
        (all * row_bytes(&wanted.schema) / row_bytes(&wanted.table).max(1.0)) as u64
    }

    fn open(&self, partition: usize, cancel: &CancelToken) -> Result<Batches> {
        let mut partition = PartitionReader {
            plan: Arc::clone(&self.0),
            cancel: cancel.clone(),
            splits: self.0.partitions[partition].clone(),
            split: None,
            most_rows: most_chunk_rows(least_row_bytes(self.0.wanted.schema.fields())),
            ahead: None,
            coming_files: ReadAhead::default(),
            large_rows: self.0.table.files[0].pool().nothing(memory::Kind::Readers),
        };
        // Reading the first batch now makes the reservations that the rest will need.
        partition.ahead = partition.next_chunk()?;
        Ok(Box::new(until_error(move || partition.next_batch())))
    }
}

struct PartitionReader {
    plan: Arc<ScanPlan>,
    cancel: CancelToken,
    splits: Range<usize>,
    split: Option<OpenSplit>,
    most_rows: usize,
    ahead: Option<RecordBatch>,
    large_rows: Reservation,
    coming_files: ReadAhead,
}

struct OpenSplit {
    file: Arc<SourceFile>,
    batches: Batches,
    /// A batch that is too large to give at once, and how many of its rows are given.
    rest: Option<(RecordBatch, usize)>,
    /// Where each of the table's columns is in this file's batches.
    places: Option<Vec<Option<usize>>>,
}

impl PartitionReader {
    /// Joins the small batches of small files and row groups.
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < self.most_rows.div_ceil(4) && bytes < CHUNK_BYTES / 4 && batches.len() < 64 {
            let next = if self.ahead.is_some() { self.ahead.take() } else { self.next_chunk()? };
            let Some(batch) = next else { break };
            rows += batch.num_rows();
            bytes += decoded_batch_bytes(&batch, 0..batch.num_rows());
            if !batches.is_empty() && (rows > self.most_rows || bytes > CHUNK_BYTES) {
                self.ahead = Some(batch);
                break;
            }
            batches.push(batch);
        }
        if batches.len() <= 1 {
            return Ok(batches.pop());
        }
        Ok(Some(concat_batches(&self.plan.wanted.schema, &batches)?))
    }

    fn next_chunk(&mut self) -> Result<Option<RecordBatch>> {
        let ScanPlan { table, wanted, splits, .. } = &*self.plan;
        loop {
            self.cancel.check()?;
            let Some(split) = &mut self.split else {
                if table.format.opens_files(wanted) {
                    let coming =
                        splits[self.splits.clone()].iter().map(|split| &table.files[split.file]);
                    self.coming_files.fetch(coming, &self.cancel)?;
                }
                let Some(split) = self.splits.next().map(|index| &splits[index]) else {
                    return Ok(None);
                };
                let file = Arc::clone(&table.files[split.file]);
                let batches = table.format.read(split, &file, wanted, &self.cancel)?;
                self.split = Some(OpenSplit { file, batches, rest: None, places: None });
                continue;
            };
            let Some((batch, done)) = split.rest.take() else {
                match split.batches.next().transpose()? {
                    Some(batch) => split.rest = (batch.num_rows() > 0).then_some((batch, 0)),
                    None => self.split = None,
                }
                continue;
            };
            // A thread's own reservation covers ordinary batches only.
            let row_bytes = decoded_batch_bytes(&batch, done..done + 1)
                .max(least_row_bytes(wanted.schema.fields()));
            let large = if row_bytes > 2 * CHUNK_BYTES { row_bytes } else { 0 };
            self.large_rows.resize(large, format_args!("a row of {}", split.file))?;
            let chunk = split.file.decode(|| chunk::next_chunk(&batch, done, self.most_rows))?;
            let done = done + chunk.num_rows();
            split.rest = (done < batch.num_rows()).then_some((batch, done));
            return self.plan.conform(split, &shaped_batch(chunk)?).map(Some);
        }
    }
}

impl ScanPlan {
    fn conform(&self, split: &mut OpenSplit, batch: &RecordBatch) -> Result<RecordBatch> {
        let (file, rows, table) = (&split.file, batch.num_rows(), self.wanted.table.fields());
        let places = split
            .places
            .get_or_insert_with(|| schema::match_names(table, batch.schema_ref().fields()));
        let column = |&index: &usize| -> Result<ArrayRef> {
            let (field, to) = (&table[index], table[index].data_type());
            match places[index] {
                _ if index >= self.table.stored_columns => {
                    Ok(take(&hive::value(file, field)?, &UInt32Array::from(vec![0; rows]), None)?)
                }
                None => Ok(new_null_array(to, rows)),
                Some(place) => conform(batch.column(place), to).map_err(|cause| {
                    let name = field.name();
                    Error::data(format!(
                        "column \"{name}\" of {file} cannot be read as {to}: {cause}"
                    ))
                    .with_help("read files whose types differ apart, and cast the column")
                }),
            }
        };
        let columns = self.columns.iter().map(column).collect::<Result<_>>()?;
        Ok(chunk::with_rows(Arc::clone(&self.wanted.schema), columns, rows)?)
    }
}
