//! Delta tables. The log says which Parquet files make a version, and our own reader reads them.
//!
//! The log is read here too, and not by delta_kernel, whose engine has clients of its own for
//! stores and takes its memory outside the pool.

mod actions;
mod columns;
mod deletions;
mod log;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, StringArray, UInt32Array};
use arrow::compute::{filter_record_batch, take};
use arrow::datatypes::{Field, Fields, Schema};

use super::parquet;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, Reservation};
use crate::secrets::hide_secrets;
use crate::source::choice::KeptFiles;
use crate::source::chunk::{self, Batches};
use crate::source::conform::conform;
use crate::source::file::{SourceContext, SourceFile, chosen};
use crate::source::format::{FileSplit, Format, ScanRequest};
use crate::source::list::list_files;
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::request::Request;
use crate::source::schema::match_names;
use crate::task::{CancelToken, Threads};
use actions::{FileAction, unsupported};
use columns::{DeltaColumns, renamed};
use log::TableState;

pub(in crate::source) const FUNCTION: &str = "read_delta";
pub(in crate::source) const OPTIONS: &[&str] = &["version"];

/// All that lies in a table's `_delta_log`.
pub(in crate::source) struct LogFiles {
    files: Vec<Arc<SourceFile>>,
    context: SourceContext,
    _memory: Reservation,
}

pub(in crate::source) struct OpenedDelta {
    pub files: Vec<Arc<SourceFile>>,
    pub listed_files: usize,
    pub format: Arc<dyn Format>,
    pub memory: Reservation,
}

impl LogFiles {
    pub fn list(request: &Request, context: &SourceContext, threads: &Threads) -> Result<Self> {
        let [path] = &request.paths[..] else {
            return Err(
                Error::spec("read_delta takes one table").with_help("join several with UNION ALL")
            );
        };
        let paths = vec![format!("{}/_delta_log/", path.trim_end_matches('/'))];
        let listing =
            list_files(&Request { paths, ..request.clone() }, true, context, &threads.cancel)?;
        let files = listing.files.into_iter().map(|listed| listed.file).collect();
        Ok(Self { files, context: context.clone(), _memory: listing.memory })
    }

    /// `None` unless the path is the folder of a table, and no part of one.
    pub fn list_if_any(
        request: &Request,
        context: &SourceContext,
        threads: &Threads,
    ) -> Result<Option<Self>> {
        match Self::list(request, context, threads) {
            Ok(log) => {
                Ok(Some(log).filter(|it| it.files[0].root.location.ends_with("/_delta_log/")))
            }
            Err(error) if error.kind() == ErrorKind::Spec => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn open(mut self, request: &Request, threads: &Threads) -> Result<OpenedDelta> {
        let table = hide_secrets(&request.paths[0]).into_owned();
        let version = match self.context.choice.kept {
            Some(KeptFiles::Version(version)) => Some(version),
            _ => Options(&request.options).count("version")?.map(|it| it as u64),
        };
        let state = TableState::read(&self.files, version, &table, threads)?;
        let TableState { version, metadata, files: actions, last, memory } = state;
        let columns = Arc::new(DeltaColumns::new(&metadata, &table)?);
        let mut delta =
            Delta { table, version, columns, parquet: None, files: Vec::new(), _memory: memory };
        if actions.is_empty() {
            // A table has at least one file, which here gives no rows.
            let memory = threads.pool.nothing(Kind::Readers);
            return Ok(OpenedDelta {
                files: vec![last],
                listed_files: 1,
                format: Arc::new(delta),
                memory,
            });
        }
        // After the log, so that the files of every commit in it are there.
        (self.context.choice.as_of, self.context.choice.kept) = (None, None);
        let listing = list_files(request, false, &self.context, &threads.cancel)?;
        let by_name: HashMap<_, _> =
            listing.files.iter().map(|it| (&*it.file.name, &it.file)).collect();
        let find = |name: &str| {
            by_name.get(name).copied().cloned().ok_or_else(|| {
                Error::data(format!(
                    "version {version} of '{}' needs {name}, which is not there",
                    delta.table
                ))
                .with_help("VACUUM removes the files of old versions; read a later one")
            })
        };
        let all = actions.iter().map(|action| find(&action.path)).collect::<Result<Vec<_>>>()?;
        let (root, listed_files) = (&all[0].root, all.len());
        let files = chosen(&all);
        let mut actions: HashMap<_, _> =
            actions.into_iter().map(|it| (it.path.clone(), it)).collect();
        for (file, action) in files.iter().filter_map(|it| Some((it, actions.remove(&*it.name)?))) {
            if action.size.is_some_and(|size| size != file.bytes) {
                return Err(file.damaged("its size is not the one in the table's log"));
            }
            let vector = action
                .deletion_vector
                .as_ref()
                .map(|it| it.file_name(&root.location, &delta.table));
            let vector_file = vector.transpose()?.flatten().map(|name| find(&name)).transpose()?;
            delta.files.push(DeltaFile { action, vector_file });
        }
        delta.parquet = Some((parquet::FORMAT.open)(&files, Options(&BTreeMap::new()), threads)?);
        Ok(OpenedDelta { files, listed_files, format: Arc::new(delta), memory: listing.memory })
    }
}

struct Delta {
    /// What messages call it.
    table: String,
    version: u64,
    columns: Arc<DeltaColumns>,
    /// `None` if the version has no files.
    parquet: Option<Arc<dyn Format>>,
    files: Vec<DeltaFile>,
    _memory: Reservation,
}

struct DeltaFile {
    action: FileAction,
    vector_file: Option<Arc<SourceFile>>,
}

impl Delta {
    /// The value of a partition column, as an array of one row.
    fn partition_value(&self, index: usize, column: usize) -> Result<ArrayRef> {
        let (action, field) = (&self.files[index].action, &self.columns.physical[column]);
        let text =
            action.partition_values.as_ref().and_then(|all| all.get(field.name())?.as_deref());
        // By the protocol, an empty text is null whatever the type.
        let text: ArrayRef = Arc::new(StringArray::from(vec![text.filter(|it| !it.is_empty())]));
        conform(&text, field.data_type()).map_err(|cause| {
            Error::data(format!(
                "the log of '{}' has a wrong partition value for {}: {cause}",
                self.table, action.path
            ))
        })
    }

    fn wanted_columns(&self, wanted: &ScanRequest) -> Vec<usize> {
        wanted.among(&self.columns.logical).into_iter().map(|(column, _)| column).collect()
    }
}

impl Format for Delta {
    fn fields(&self) -> Fields {
        self.columns.logical.clone()
    }

    fn notes(&self) -> Vec<String> {
        vec![format!("Delta, version {}, rows: {}", self.version, self.rows().unwrap_or(0))]
    }

    fn check_column(&self, field: &Field) -> Result<()> {
        match self.columns.unreadable.iter().find(|it| it.0 == *field.name()) {
            Some((name, what)) => {
                Err(unsupported(&self.table, format_args!("{what} for its column \"{name}\"")))
            }
            None => Ok(()),
        }
    }

    fn rows(&self) -> Option<u64> {
        let deleted = self
            .files
            .iter()
            .filter_map(|it| Some(it.action.deletion_vector.as_ref()?.cardinality));
        Some(
            deleted
                .fold(self.parquet.as_ref().map_or(Some(0), |it| it.rows())?, u64::saturating_sub),
        )
    }

    fn rows_before(&self, split: &FileSplit) -> Option<u64> {
        let is_whole = self.files[split.file].action.deletion_vector.is_none();
        self.parquet.as_ref().filter(|_| is_whole)?.rows_before(split)
    }

    fn pinned_version(&self) -> Option<u64> {
        Some(self.version)
    }

    fn partition_values(&self, index: usize) -> Result<Vec<(usize, ArrayRef)>> {
        let columns = self.columns.partitions.iter().filter(|_| self.parquet.is_some());
        let columns = columns.filter(|&&it| self.check_column(&self.columns.logical[it]).is_ok());
        columns.map(|&column| Ok((column, self.partition_value(index, column)?))).collect()
    }

    fn reading(&self, index: usize, _: &SourceFile, wanted: &ScanRequest) -> String {
        let physical = self.wanted_columns(wanted).into_iter().map(|it| &self.columns.physical[it]);
        let physical: Vec<_> = physical.map(|it| (it.name(), it.data_type().to_string())).collect();
        let action = &self.files[index].action;
        format!("{:?}", (physical, &action.partition_values, &action.deletion_vector))
    }

    fn splits(&self, index: usize, file: &SourceFile, by: Partitioning) -> Vec<FileSplit> {
        self.parquet.as_ref().map_or_else(Vec::new, |parquet| parquet.splits(index, file, by))
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let parquet =
            self.parquet.as_ref().ok_or_else(|| Error::internal("an empty table is read"))?;
        let (columns, own) = (Arc::clone(&self.columns), self.wanted_columns(wanted));
        let constant = |&column: &usize| {
            columns.partitions.contains(&column).then(|| self.partition_value(split.file, column))
        };
        let constants =
            own.iter().map(|it| constant(it).transpose()).collect::<Result<Vec<_>>>()?;
        let stored = own.iter().zip(&constants).filter(|it| it.1.is_none());
        let stored: Fields =
            stored.map(|(&column, _)| Arc::clone(&columns.physical[column])).collect();
        let request = ScanRequest {
            // It knows the columns by their logical names.
            filter: wanted.filter.clone().filter(|_| columns.logical == columns.physical),
            revisits: wanted.revisits,
            ..ScanRequest::of(
                Arc::new(Schema::new(columns.physical.clone())),
                Arc::new(Schema::new(stored)),
            )
        };
        let DeltaFile { action, vector_file } = &self.files[split.file];
        let deleted =
            action.deletion_vector.as_ref().map(|it| it.read(vector_file.as_ref(), file, cancel));
        let (deleted, mut next) = (deleted.transpose()?, parquet.rows_before(split).unwrap_or(0));
        let (schema, name) =
            (Arc::new(Schema::new(columns.logical.clone()).project(&own)?), file.to_string());
        let mut logical = move |batch: RecordBatch| {
            let (rows, places) =
                (batch.num_rows(), match_names(&columns.physical, batch.schema_ref().fields()));
            let column = |(&column, constant): (&usize, &Option<ArrayRef>)| {
                let (field, physical) =
                    (&columns.logical[column], columns.physical[column].data_type());
                let values = match (constant, places[column]) {
                    (Some(value), _) => take(value, &UInt32Array::from(vec![0; rows]), None),
                    (_, Some(place)) => conform(batch.column(place), physical)
                        .and_then(|it| renamed(it, field.data_type())),
                    _ => Ok(arrow::array::new_null_array(field.data_type(), rows)),
                };
                values.map_err(|cause| {
                    let (column, to) = (field.name(), field.data_type());
                    Error::data(format!(
                        "column \"{column}\" of {name} cannot be read as {to}: {cause}"
                    ))
                })
            };
            let values = own.iter().zip(&constants).map(column).collect::<Result<_>>()?;
            let batch = chunk::with_rows(Arc::clone(&schema), values, rows)?;
            let first = next;
            next += rows as u64;
            let Some((deleted, _)) = &deleted else { return Ok(batch) };
            let stays =
                BooleanArray::from_iter((first..next).map(|row| Some(!deleted.contains(row))));
            Ok(filter_record_batch(&batch, &stays)?)
        };
        let batches = parquet.read(split, file, &request, cancel)?;
        Ok(Box::new(batches.map(move |batch| batch.and_then(&mut logical))))
    }
}
