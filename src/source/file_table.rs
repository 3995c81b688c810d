//! Many files as one table.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::stats::{ColumnStatistics, Precision, Statistics};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::as_trained::place_of;
use super::checked::Checked;
use super::file::{FileStamp, SourceContext, SourceFile};
use super::file_columns::WithFileColumns;
use super::file_scan::{FileScan, ScannedTable};
use super::format::{Format, ScanRequest};
use super::hive;
use super::opened::OpenedFiles;
use super::options::Options;
use super::partitioning::Partitioning;
use super::request::Request;
use super::schema::Disagreements;
use super::table::{RowFilter, Scan, Table};
use super::trace::{PLACE, Places, RECORD};
use crate::bad_rows::BadRow;
use crate::error::{Error, Result};
use crate::memory::{Reservation, show_bytes};
use crate::task::Threads;
use crate::value::Value;

#[derive(Clone)]
pub(crate) struct FileTable(Arc<TableFiles>);

struct TableFiles {
    files: Vec<Arc<SourceFile>>,
    listed_files: usize,
    format: Arc<dyn Format>,
    /// As `OpenedFiles::call`.
    call: Arc<str>,
    /// The files' columns, and then those of partitions.
    schema: SchemaRef,
    stored_columns: usize,
    disagreements: Arc<Disagreements>,
    /// `None` in a traced table, which has the files of another.
    listing: Option<Reservation>,
}

impl FileTable {
    /// As [`open`](Self::open). A column of CSV that is text or a float in `known` is not taken
    /// for less, as `12345678` among hexadecimal ids would be; nor is a float of JSON.
    pub fn open_as(
        request: &Request,
        known: Option<&Schema>,
        context: &SourceContext,
        threads: &Threads,
    ) -> Result<Self> {
        let table = Self::open(request, context, threads)?;
        let function = ["read_csv", "read_json"]
            .into_iter()
            .find(|it| table.0.call.starts_with(&format!("({it:?}")));
        let Some((known, function)) = known.zip(function) else { return Ok(table) };
        let mut types = match request.options.get("types") {
            None => Vec::new(),
            Some(Value::Struct(declared)) => declared.clone(),
            Some(_) => return Ok(table),
        };
        let declared = types.len();
        for field in &table.0.schema.fields()[..table.0.stored_columns] {
            let is_declared = types.iter().any(|it| it.0.eq_ignore_ascii_case(field.name()));
            let then = place_of(field.name(), known).ok().filter(|_| !is_declared);
            let wider = match (then.map(|at| known.field(at).data_type()), field.data_type()) {
                (Some(DataType::Utf8), now) if *now != DataType::Utf8 && function == "read_csv" => {
                    "TEXT"
                }
                (Some(DataType::Float64), now) if now.is_integer() => "DOUBLE",
                _ => continue,
            };
            types.push((field.name().clone(), wider.into()));
        }
        if types.len() == declared {
            return Ok(table);
        }
        drop(table);
        let mut typed = Request { function: Some(function.into()), ..request.clone() };
        typed.options.insert("types".into(), Value::Struct(types));
        Self::open(&typed, context, threads)
    }

    /// Finds the files and works out their schema.
    pub fn open(request: &Request, context: &SourceContext, threads: &Threads) -> Result<Self> {
        let _stage = context.monitor.enter("inspecting files");
        let options = Options(&request.options);
        let OpenedFiles { files, listed_files, format, call, has_hive, memory } =
            OpenedFiles::open(request, context, threads)?;
        let mut format = WithFileColumns::around(format, options)?;
        if let Some(most) = context.choice.max_errors.filter(|_| format.is_parsed()) {
            format = Checked::around(format, &call, &files, most, threads)?;
        }

        let (disagreements, stored) = Disagreements::take(&format.fields());
        if stored.is_empty() {
            return Err(Error::data(format!("{} has no rows and names no columns", files[0])));
        }
        let declared = options.types()?;
        let mut fields = stored.to_vec();
        if has_hive {
            fields.extend(hive::fields(&files, &stored, &declared).into_iter().map(Arc::new));
        }
        declared.check_used(&fields.iter().map(|it| it.name().as_str()).collect::<Vec<_>>())?;
        let (schema, stored_columns) = (Arc::new(Schema::new(fields)), stored.len());
        Ok(Self(Arc::new(TableFiles {
            files,
            listed_files,
            format,
            call: call.into(),
            schema,
            stored_columns,
            disagreements: Arc::new(disagreements),
            listing: Some(memory),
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

    /// Whether the partition that a file lies in can hold a row that passes `filter`.
    fn may_pass(&self, file: usize, filter: Option<&PruningPredicate>) -> Result<bool> {
        let Some(filter) = filter else { return Ok(true) };
        let mut values = self.format.partition_values(file)?;
        for (index, field) in self.schema.fields().iter().enumerate().skip(self.stored_columns) {
            values.push((index, hive::value(&self.files[file], field)?));
        }
        if values.is_empty() {
            return Ok(true);
        }
        let mut statistics = Statistics::new_unknown(&self.schema);
        statistics.num_rows = Precision::Exact(1);
        for (index, value) in values {
            let value = ScalarValue::try_from_array(&value, 0)?;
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
        self.0.files.iter().chain(&self.0.format.companions()).map(|file| file.stamp()).collect()
    }

    fn version(&self) -> Result<Option<String>> {
        Ok(self.0.format.version().or(self.pinned_version().map(|it| format!("version {it}"))))
    }

    fn pinned_version(&self) -> Option<u64> {
        self.0.format.pinned_version()
    }

    fn bad_rows(&self) -> Vec<BadRow> {
        self.0.format.bad_rows(&self.0.files)
    }

    fn bad_count(&self) -> u64 {
        self.0.format.bad_count()
    }

    fn files_passing(&self, filter: RowFilter) -> Result<Vec<bool>> {
        let filter = self.0.pruning(filter);
        let passing = (0..self.0.files.len()).map(|file| self.0.may_pass(file, filter.as_ref()));
        passing.chain(self.0.format.companions().iter().map(|_| Ok(true))).collect()
    }

    fn disagreements(&self) -> Option<&Disagreements> {
        Some(&self.0.disagreements)
    }

    fn widths(&self) -> Vec<u8> {
        let mut widths = self.0.format.widths();
        widths.resize(self.0.schema.fields().len(), 0);
        widths
    }

    fn rows(&self) -> Option<u64> {
        self.0.format.rows()
    }

    fn is_sample(&self) -> bool {
        self.0.files[0].sample_bytes().is_some()
    }

    fn listed_files(&self) -> usize {
        self.0.listed_files
    }

    fn is_surveyed(&self) -> bool {
        self.0.format.is_surveyed()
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
        let TableFiles {
            files, format, call, schema, stored_columns, disagreements, listing, ..
        } = &*self.0;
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
            listed_files: self.0.listed_files,
            format,
            call: Arc::clone(call),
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
        let mut passing = Vec::new();
        for index in 0..table.files.len() {
            if table.may_pass(index, filter.as_ref())? {
                passing.push(index);
            }
        }
        let scanned = ScannedTable {
            files: table.files.clone(),
            format: Arc::clone(&table.format),
            call: Arc::clone(&table.call),
            stored_columns: table.stored_columns,
        };
        let revisits = matches!(partitioning, Partitioning::Slices { .. });
        let wanted = ScanRequest { filter, revisits, ..ScanRequest::of(self.schema(), schema) };
        Ok(Box::new(FileScan::new(scanned, &passing, columns, wanted, partitioning)))
    }
}
