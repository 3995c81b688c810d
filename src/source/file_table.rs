//! Many files as one table.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::stats::{ColumnStatistics, Precision, Statistics};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::file::{FileStamp, SourceContext, SourceFile};
use super::file_scan::{FileScan, ScannedTable};
use super::format::{Contents, Format, ScanRequest};
use super::list::list_files;
use super::options::Options;
use super::partitioning::Partitioning;
use super::request::Request;
use super::schema::Disagreements;
use super::table::{RowFilter, Scan, Table};
use super::trace::{PLACE, Places, RECORD};
use super::{formats, hive};
use crate::error::{Error, Result};
use crate::memory::{Reservation, show_bytes};
use crate::task::Threads;

/// A sample of a table is of this many of its files.
const SAMPLED_FILES: usize = 8;

#[derive(Clone)]
pub(crate) struct FileTable(Arc<TableFiles>);

struct TableFiles {
    files: Vec<Arc<SourceFile>>,
    listed_files: usize,
    format: Arc<dyn Format>,
    /// The format's function and its options. They may hold a secret, so they are only hashed.
    call: Arc<str>,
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
        let (listed_files, files) = (files.len(), chosen(files));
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
            listed_files,
            format,
            call: format!("{:?}", (definition.function, &request.options)).into(),
            schema,
            stored_columns,
            disagreements: Arc::new(disagreements),
            listing: Some(listing),
        })))
    }
}

/// The files that a resumed run began with, or those of a sample.
fn chosen(mut files: Vec<Arc<SourceFile>>) -> Vec<Arc<SourceFile>> {
    let choice = files[0].root.context.choice.clone();
    if let Some(keeps) = choice.kept.map(|kept| kept.test()) {
        let keeps = |file: &Arc<SourceFile>| keeps(&file.table_name(), file.modified);
        // With none left, it is for the state's own check to say what has changed.
        if files.iter().any(keeps) {
            files.retain(keeps);
        }
    }
    match choice.samples {
        true => files.iter().step_by(files.len().div_ceil(SAMPLED_FILES)).cloned().collect(),
        false => files,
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
        for (index, file) in table.files.iter().enumerate() {
            if table.may_pass(file, filter.as_ref())? {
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
        let wanted = ScanRequest { table: self.schema(), schema, filter, revisits };
        Ok(Box::new(FileScan::new(scanned, &passing, columns, wanted, partitioning)))
    }
}
