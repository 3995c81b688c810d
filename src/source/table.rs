//! Many files as one table, read in pieces.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::stats::{ColumnStatistics, Precision, Statistics};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::conform::conform;
use super::file::SourceFile;
use super::format::{self, Format, Kind, Part, Wanted};
use super::options::Options;
use super::store::ReadAhead;
use super::{
    Cut, Disagreements, FileStamp, PLACE, Places, RECORD, Request, Scan, Table, chunk, hive, list,
    schema,
};
use crate::error::{Error, Result};
use crate::memory::{self, Reservation};
use crate::work::{Batches, CHUNK_BYTES, Work};

/// Opening a file costs about as much as reading this many bytes.
const OPENING_BYTES: u64 = 16 * 1024;

#[derive(Clone)]
pub(super) struct FileTable(Arc<Contents>);

struct Contents {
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
    pub fn open(request: &Request, work: &Work) -> Result<Self> {
        let options = Options(&request.options);
        let asked = request.function.as_deref().and_then(Kind::of_function);
        asked.map_or(Ok(()), |kind| kind.check_options(options))?;
        let (listed, listing) = list::list(request, asked == Some(Kind::Files), work)?;
        let (kind, files) = format::choose(asked, listed, work)?;
        let format: Arc<dyn Format> = kind.open(&files, options, work)?.into();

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
        Ok(Self(Arc::new(Contents {
            files,
            format,
            schema,
            stored_columns,
            disagreements: Arc::new(disagreements),
            listing: Some(listing),
        })))
    }
}

impl Contents {
    fn pruning(&self, filter: Option<Arc<dyn PhysicalExpr>>) -> Option<PruningPredicate> {
        let builder = PruningPredicateBuilder::new().with_file_schema(Arc::clone(&self.schema));
        builder.try_build(filter?).ok().filter(|filter| !filter.always_true())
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

    fn files_passing(&self, filter: Option<Arc<dyn PhysicalExpr>>) -> Result<Vec<bool>> {
        let filter = self.0.pruning(filter);
        self.0.files.iter().map(|file| self.0.may_pass(file, filter.as_ref())).collect()
    }

    fn disagreements(&self) -> &Disagreements {
        &self.0.disagreements
    }

    fn widths(&self) -> Vec<u8> {
        let mut widths = self.0.format.widths();
        widths.resize(self.0.schema.fields().len(), 0);
        widths
    }

    fn notes(&self) -> Vec<String> {
        let Contents { format, schema, stored_columns, .. } = &*self.0;
        let mut notes = format.notes();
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
        let Contents { files, format, schema, stored_columns, disagreements, listing } = &*self.0;
        if listing.is_none() {
            return Some(Arc::new(self.clone()));
        } else if [PLACE, RECORD].iter().any(|name| schema.column_with_name(name).is_some()) {
            return None;
        }
        let format = places.add(Arc::clone(format), files.clone());
        let stored = format.fields();
        let schema = Arc::new(Schema::new([&stored, &schema.fields()[*stored_columns..]].concat()));
        let (files, stored_columns) = (files.clone(), stored.len());
        let contents = Contents {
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
        filter: Option<Arc<dyn PhysicalExpr>>,
        cut: Cut,
    ) -> Result<Arc<dyn Scan>> {
        let table = &self.0;
        let schema = Arc::new(table.schema.project(columns)?);
        schema.fields().iter().try_for_each(|field| table.format.check_column(field))?;
        let filter = table.pruning(filter);
        let mut parts = Vec::new();
        for (index, file) in table.files.iter().enumerate() {
            if table.may_pass(file, filter.as_ref())? {
                parts.extend(table.format.parts(index, file, cut));
            }
        }
        Ok(Arc::new(FileScan(Arc::new(Plan {
            table: Arc::clone(table),
            columns: columns.to_vec(),
            wanted: Wanted { table: self.schema(), schema, filter },
            pieces: gather(&parts, cut),
            parts,
        }))))
    }
}

/// Joins neighbouring parts for as long as they fit in a piece.
fn gather(parts: &[Part], cut: Cut) -> Vec<Range<usize>> {
    let mut pieces: Vec<Range<usize>> = Vec::new();
    let mut filled = 0u64;
    for (index, part) in parts.iter().enumerate() {
        let (size, target) = part.measure(cut);
        let size = size.max(OPENING_BYTES);
        filled = filled.saturating_add(size);
        match pieces.last_mut() {
            Some(piece) if filled <= target => piece.end += 1,
            _ => {
                pieces.push(index..index + 1);
                filled = size;
            }
        }
    }
    pieces
}

struct FileScan(Arc<Plan>);

struct Plan {
    table: Arc<Contents>,
    columns: Vec<usize>,
    wanted: Wanted,
    parts: Vec<Part>,
    pieces: Vec<Range<usize>>,
}

impl Scan for FileScan {
    fn pieces(&self) -> usize {
        self.0.pieces.len()
    }

    fn estimated_bytes(&self) -> u64 {
        let Plan { wanted, parts, .. } = &*self.0;
        // Text and lists are taken to hold several times what a number does.
        let weight = |schema: &Schema| -> f64 {
            let types = schema.fields().iter().map(|field| field.data_type());
            types
                .map(|it| it.primitive_width().unwrap_or(chunk::fixed_bytes(it).max(64)) as f64)
                .sum()
        };
        let all: f64 = parts.iter().map(|part| part.decoded_bytes as f64).sum();
        (all * weight(&wanted.schema) / weight(&wanted.table).max(1.0)) as u64
    }

    fn open(&self, piece: usize, work: &Work) -> Result<Batches> {
        let mut piece = Piece {
            plan: Arc::clone(&self.0),
            work: work.clone(),
            parts: self.0.pieces[piece].clone(),
            part: None,
            most_rows: chunk::most_rows(chunk::row_bytes(self.0.wanted.schema.fields())),
            ahead: None,
            coming_files: ReadAhead::default(),
            large_rows: work.pool.nothing(memory::Kind::Readers),
        };
        // Reading the first batch now makes the reservations that the rest will need.
        piece.ahead = piece.next_chunk()?;
        Ok(Box::new(until_error(move || piece.next_batch())))
    }
}

/// The batches that `next` gives, up to its first error.
pub(super) fn until_error(
    next: impl FnMut() -> Result<Option<RecordBatch>> + Send,
) -> impl Iterator<Item = Result<RecordBatch>> + Send {
    let mut next = Some(next);
    std::iter::from_fn(move || {
        let batch = next.as_mut()?().transpose();
        if !matches!(batch, Some(Ok(_))) {
            next = None;
        }
        batch
    })
}

struct Piece {
    plan: Arc<Plan>,
    work: Work,
    parts: Range<usize>,
    part: Option<OpenPart>,
    most_rows: usize,
    ahead: Option<RecordBatch>,
    large_rows: Reservation,
    coming_files: ReadAhead,
}

struct OpenPart {
    file: Arc<SourceFile>,
    batches: Batches,
    /// A batch that is too large to give at once, and how many of its rows are given.
    rest: Option<(RecordBatch, usize)>,
    /// Where each of the table's columns is in this file's batches.
    places: Option<Vec<Option<usize>>>,
}

impl Piece {
    /// Joins the small batches of small files and row groups.
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < self.most_rows.div_ceil(4) && bytes < CHUNK_BYTES / 4 && batches.len() < 64 {
            let next = if self.ahead.is_some() { self.ahead.take() } else { self.next_chunk()? };
            let Some(batch) = next else { break };
            rows += batch.num_rows();
            bytes += chunk::batch_bytes(&batch, 0..batch.num_rows());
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
        let Plan { table, wanted, parts, .. } = &*self.plan;
        loop {
            self.work.check()?;
            let Some(part) = &mut self.part else {
                if table.format.opens_files(wanted) {
                    let coming =
                        parts[self.parts.clone()].iter().map(|part| &table.files[part.file]);
                    self.coming_files.fetch(coming, &self.work)?;
                }
                let Some(part) = self.parts.next().map(|index| &parts[index]) else {
                    return Ok(None);
                };
                let file = Arc::clone(&table.files[part.file]);
                let batches = table.format.read(part, &file, wanted, &self.work)?;
                self.part = Some(OpenPart { file, batches, rest: None, places: None });
                continue;
            };
            let Some((batch, done)) = part.rest.take() else {
                match part.batches.next().transpose()? {
                    Some(batch) => part.rest = (batch.num_rows() > 0).then_some((batch, 0)),
                    None => self.part = None,
                }
                continue;
            };
            // A thread's own reservation covers ordinary batches only.
            let row_bytes = chunk::batch_bytes(&batch, done..done + 1)
                .max(chunk::row_bytes(wanted.schema.fields()));
            let large = if row_bytes > 2 * CHUNK_BYTES { row_bytes } else { 0 };
            self.large_rows.resize(large, format_args!("a row of {}", part.file))?;
            let chunk = part.file.decode(|| chunk::next_chunk(&batch, done, self.most_rows))?;
            let done = done + chunk.num_rows();
            part.rest = (done < batch.num_rows()).then_some((batch, done));
            return self.plan.conform(part, &chunk).map(Some);
        }
    }
}

impl Plan {
    fn conform(&self, part: &mut OpenPart, batch: &RecordBatch) -> Result<RecordBatch> {
        let (file, rows, table) = (&part.file, batch.num_rows(), self.wanted.table.fields());
        let places = part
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

impl fmt::Debug for FileTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} files from {}", self.0.files.len(), self.0.files[0])
    }
}

impl fmt::Debug for FileScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} pieces from {}", self.0.pieces.len(), self.0.table.files[0])
    }
}
