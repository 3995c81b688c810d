//! What a format gives to a table.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::physical_optimizer::pruning::PruningPredicate;

use super::chunk::Batches;
use super::file::{Files, SourceFile};
use super::options::Options;
use super::partitioning::Partitioning;
use super::schema;
use super::text::Sample;
use crate::bad_rows::BadRow;
use crate::error::Result;
use crate::task::{CancelToken, Threads};

/// A row of the table of formats.
pub(super) struct FormatDefinition {
    /// The table function that reads it, such as `read_csv`.
    pub function: &'static str,
    /// The named arguments that it takes, besides those that all do.
    pub options: &'static [&'static str],
    /// A file with one of these is in this format.
    pub extensions: &'static [&'static str],
    /// Its files may have one of these, and so may those of other formats.
    pub shared_extensions: &'static [&'static str],
    pub contents: Contents,
    pub open: OpenFormat,
}

type OpenFormat = fn(&Files, Options, &Threads) -> Result<Arc<dyn Format>>;

/// How a format is told from a file's bytes.
pub(super) enum Contents {
    /// A file starts with one of these.
    Magic(&'static [&'static [u8]]),
    /// A test of its first lines and its extension.
    Text(fn(&Sample, &str) -> bool),
    /// Any file will do, even an empty one, so it is read only where it is asked for.
    Any,
}

/// The files of one table, inspected. They are known by their place in the list that was opened.
pub(super) trait Format: Send + Sync {
    /// The columns of all files together.
    fn fields(&self) -> Fields;

    /// The format that this one adds to, which then answers what this one does not.
    fn inner(&self) -> Option<&dyn Format> {
        None
    }

    fn notes(&self) -> Vec<String> {
        self.inner().map_or_else(Vec::new, Format::notes)
    }

    /// As `Table::widths`. It may stop short.
    fn widths(&self) -> Vec<u8> {
        self.inner().map_or_else(Vec::new, Format::widths)
    }

    /// Fails for a column that cannot be read without a guess. Only a query that uses it is
    /// refused.
    fn check_column(&self, field: &Field) -> Result<()> {
        self.inner().map_or(Ok(()), |inner| inner.check_column(field))
    }

    /// As `Table::path_in_record`.
    fn path_in_record(&self, column: &str) -> Option<Vec<String>> {
        self.inner()?.path_in_record(column)
    }

    /// Whether a read of these columns opens the files.
    fn opens_files(&self, wanted: &ScanRequest) -> bool {
        self.inner().is_none_or(|inner| inner.opens_files(wanted))
    }

    /// If the files state how many rows they have.
    fn rows(&self) -> Option<u64> {
        self.inner()?.rows()
    }

    /// If the file states how many of its rows come before `split`.
    fn rows_before(&self, _split: &FileSplit) -> Option<u64> {
        None
    }

    /// The number in its file of the row that follows so many that were given.
    fn number_in_file(&self, index: usize, given: u64) -> u64 {
        self.inner().map_or(given, |inner| inner.number_in_file(index, given))
    }

    /// Whether a read parses all of a file's text, whatever the columns. Such a format also heeds
    /// [`ScanRequest::marks_faults`].
    fn is_parsed(&self) -> bool {
        self.inner().is_some_and(Format::is_parsed)
    }

    /// Whether opening the table reads all of it.
    fn is_surveyed(&self) -> bool {
        self.inner().is_some_and(Format::is_surveyed)
    }

    /// As `Table::version`.
    fn version(&self) -> Option<String> {
        self.inner()?.version()
    }

    /// As `Table::pinned_version`.
    fn pinned_version(&self) -> Option<u64> {
        self.inner()?.pinned_version()
    }

    /// Files that hold no rows, and yet have a say in them.
    fn companions(&self) -> Vec<Arc<SourceFile>> {
        self.inner().map_or_else(Vec::new, Format::companions)
    }

    /// The columns that have one value in all of a file, each with that as an array of one row.
    fn partition_values(&self, index: usize) -> Result<Vec<(usize, ArrayRef)>> {
        self.inner().map_or(Ok(Vec::new()), |inner| inner.partition_values(index))
    }

    /// As `Table::bad_rows`.
    fn bad_rows(&self, files: &Files) -> Vec<BadRow> {
        self.inner().map_or_else(Vec::new, |inner| inner.bad_rows(files))
    }

    fn bad_count(&self) -> u64 {
        self.inner().map_or(0, Format::bad_count)
    }

    /// All that decides the `wanted` values of a file, besides its bytes, the options and their
    /// types. Stored rows are known by it, so it must hold whatever other files have a say in.
    fn reading(&self, index: usize, file: &SourceFile, wanted: &ScanRequest) -> String;

    fn splits(&self, index: usize, file: &SourceFile, partitioning: Partitioning)
    -> Vec<FileSplit>;

    /// Gives those of the wanted columns that the file has, under its own names and in any order.
    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches>;
}

/// A stretch of one file that can be read by itself.
#[derive(Clone, Debug)]
pub(super) struct FileSplit {
    pub file: usize,
    /// The row group, where there are any.
    pub group: usize,
    /// Rows, bytes or blocks, as suits the format.
    pub range: Range<u64>,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
}

impl FileSplit {
    pub fn whole(index: usize, file: &SourceFile, decoded_bytes: u64) -> Self {
        Self { file: index, group: 0, range: 0..u64::MAX, stored_bytes: file.bytes, decoded_bytes }
    }

    /// The start of a text file, if only a sample of its table is read.
    pub fn sample(index: usize, file: &SourceFile, start: u64) -> Option<Self> {
        let bytes = file.sample_bytes()?;
        Some(Self { range: start..start + bytes, ..Self::whole(index, file, bytes) })
    }

    /// Cuts the range evenly, into as many splits as `partitioning` asks for.
    pub fn divide(self, partitioning: Partitioning) -> Vec<Self> {
        let (Range { start, end }, (size, target)) =
            (self.range.clone(), self.measure(partitioning));
        let count = (size.saturating_add(target / 2) / target).clamp(1, (end - start).max(1));
        // A damaged size must not ask for endless splits.
        let count = count.min(self.stored_bytes / 16 + 1);
        let at =
            |index: u64| start + (u128::from(end - start) * index as u128 / count as u128) as u64;
        let split = |index| Self {
            range: at(index)..at(index + 1),
            stored_bytes: self.stored_bytes / count,
            decoded_bytes: self.decoded_bytes / count,
            ..self
        };
        (0..count).map(split).collect()
    }

    /// Its size, and the size of a partition, in the bytes that `partitioning` goes by.
    pub fn measure(&self, partitioning: Partitioning) -> (u64, u64) {
        let size = if partitioning.slices() { self.decoded_bytes } else { self.stored_bytes };
        (size, partitioning.bytes().max(1) as u64)
    }
}

/// The hidden column that says what is wrong with a row. It is null for a good one.
pub(super) const FAULT: &str = "__fault";

/// What a scan asks of each file.
#[derive(Clone)]
pub(super) struct ScanRequest {
    pub table: SchemaRef,
    pub schema: SchemaRef,
    pub filter: Option<PruningPredicate>,
    /// The scan comes back to each part of a file many times, for a little of it.
    pub revisits: bool,
    /// A row that cannot be parsed, in any of its columns, is given with a [`FAULT`].
    pub marks_faults: bool,
}

impl ScanRequest {
    /// For all the rows of `schema`'s columns.
    pub fn of(table: SchemaRef, schema: SchemaRef) -> Self {
        Self { table, schema, filter: None, revisits: false, marks_faults: false }
    }

    pub fn no_columns(table: SchemaRef) -> Self {
        Self::of(table, Arc::new(Schema::empty()))
    }

    /// As [`among`](Self::among), but all of them where faults are marked.
    pub fn to_parse(&self, own: &Fields) -> Vec<(usize, FieldRef)> {
        match self.marks_faults {
            true => Self::of(Arc::clone(&self.table), Arc::clone(&self.table)).among(own),
            false => self.among(own),
        }
    }

    /// Which of a file's `own` columns the scan asks for, each with its type in the table.
    pub fn among(&self, own: &Fields) -> Vec<(usize, FieldRef)> {
        let asked: HashSet<_> = self.schema.fields().iter().map(|it| it.name()).collect();
        let places =
            schema::match_names(self.table.fields(), own).into_iter().zip(self.table.fields());
        let mut found: Vec<_> = (places.filter(|(_, field)| asked.contains(field.name())))
            .filter_map(|(place, field)| Some((place?, Arc::clone(field))))
            .collect();
        found.sort_unstable_by_key(|(place, _)| *place);
        found
    }
}

/// In lower case, and without that of a compressor.
pub(super) fn extension(name: &str) -> String {
    let name = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    let mut endings = name.split('.').skip(1).collect::<Vec<_>>().into_iter().rev();
    let packed = ["gz", "gzip", "zst", "zstd", "bz2", "bzip2", "xz"];
    endings.find(|ending| !packed.contains(ending)).unwrap_or("").to_owned()
}
