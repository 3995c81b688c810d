//! The actions of a Delta log that a reader needs, from commits and checkpoints alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use arrow::datatypes::{Fields, Schema};
use arrow::json::LineDelimitedWriter;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::source::file::SourceFile;
use crate::source::format::ScanRequest;
use crate::source::formats::parquet;
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::text::{Coding, Overrides, TextInput};
use crate::task::Threads;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Action {
    pub add: Option<FileAction>,
    pub remove: Option<FileAction>,
    pub meta_data: Option<TableMetadata>,
    pub protocol: Option<Protocol>,
    pub sidecar: Option<FileAction>,
}

/// The columns of a checkpoint that are read, and the fields of theirs. What it has removed is gone
/// from it already.
const ACTIONS: [&str; 4] = ["add", "metaData", "protocol", "sidecar"];
const FIELDS: [&str; 11] = [
    "path",
    "size",
    "partitionValues",
    "modificationTime",
    "deletionVector",
    "format",
    "schemaString",
    "partitionColumns",
    "configuration",
    "minReaderVersion",
    "readerFeatures",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct FileAction {
    pub path: String,
    pub size: Option<u64>,
    pub partition_values: Option<BTreeMap<String, Option<String>>>,
    pub modification_time: Option<i64>,
    pub deletion_vector: Option<DeletionVector>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeletionVector {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    pub offset: Option<u32>,
    pub size_in_bytes: u32,
    pub cardinality: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TableMetadata {
    pub schema_string: String,
    #[serde(default)]
    pub partition_columns: Vec<String>,
    pub configuration: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Protocol {
    pub min_reader_version: u32,
    pub reader_features: Option<Vec<String>>,
}

impl Protocol {
    pub fn check(&self, table: &str) -> Result<()> {
        /// A column of variants is refused when it is used.
        const HONOURED: [&str; 11] = [
            "columnMapping",
            "deletionVectors",
            "timestampNtz",
            "typeWidening",
            "typeWidening-preview",
            "v2Checkpoint",
            "vacuumProtocolCheck",
            "variantType",
            "variantType-preview",
            "variantShredding",
            "variantShredding-preview",
        ];
        let mut features = self.reader_features.iter().flatten();
        match features.find(|it| !HONOURED.contains(&it.as_str())) {
            Some(feature) => Err(unsupported(table, format_args!("the table feature {feature}"))),
            None if self.min_reader_version > 3 => Err(unsupported(
                table,
                format_args!("a reader of version {}", self.min_reader_version),
            )),
            None => Ok(()),
        }
    }
}

pub(super) fn unsupported(table: &str, what: impl std::fmt::Display) -> Error {
    Error::spec(format!("the Delta table '{table}' needs {what}, which is not supported"))
        .with_help("from Python, pass its rows as a stream in tables=, or export them to Parquet")
}

/// Gives `each` the actions of a commit, a checkpoint or a sidecar, in their order.
pub(super) fn read_actions(
    file: &Arc<SourceFile>,
    threads: &Threads,
    each: &mut dyn FnMut(Action) -> Result<()>,
) -> Result<()> {
    let mut of_line = |line: &[u8]| match line.trim_ascii() {
        [] => Ok(()),
        line => each(serde_json::from_slice(line).map_err(|cause| file.damaged(cause))?),
    };
    if file.bytes == 0 {
        return Err(file.damaged("it is empty"));
    } else if file.name.ends_with(".json") {
        let handle = file.open(&threads.cancel)?;
        let coding = Coding::detect(&handle, Overrides::default())?;
        let mut input = TextInput::open(&handle, coding, 0..file.bytes)?;
        while let Some(len) = input.next_line(b'\n')? {
            of_line(&input.bytes()[..len])?;
            input.consume(len);
        }
        return Ok(());
    }
    let format =
        (parquet::FORMAT.open)(std::slice::from_ref(file), Options(&BTreeMap::new()), threads)?;
    let all = format.fields();
    let own: Fields =
        all.iter().filter(|it| ACTIONS.contains(&it.name().as_str())).cloned().collect();
    let wanted = ScanRequest::of(Arc::new(Schema::new(all)), Arc::new(Schema::new(own)));
    for split in format.splits(0, file, Partitioning::Whole { stored_bytes: usize::MAX }) {
        for batch in format.read(&split, file, &wanted, &threads.cancel)? {
            let mut json = LineDelimitedWriter::new(Vec::new());
            json.write(&needed_fields(&batch?)?)?;
            json.into_inner().split(|&byte| byte == b'\n').try_for_each(&mut of_line)?;
        }
    }
    Ok(())
}

/// Leaves out the statistics, which are most of a checkpoint.
fn needed_fields(batch: &RecordBatch) -> Result<RecordBatch> {
    let mut actions = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let Some(action) = column.as_struct_opt() else { continue };
        let all = action.fields().iter().cloned().zip(action.columns().iter().cloned());
        let (fields, columns): (Vec<_>, _) =
            all.filter(|it| FIELDS.contains(&it.0.name().as_str())).unzip();
        let action = StructArray::try_new_with_length(
            fields.into(),
            columns,
            action.nulls().cloned(),
            action.len(),
        )?;
        actions.push((field.name(), Arc::new(action) as ArrayRef, true));
    }
    Ok(RecordBatch::try_from_iter_with_nullable(actions)?)
}
