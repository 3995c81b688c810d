//! Turning samples into batches.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayBuilder, ArrayRef, BinaryBuilder, RecordBatch};
use arrow::datatypes::{DataType, Fields, Schema, SchemaRef};

use super::archive::TarReader;
use super::samples::SampleMember;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Reservation;
use crate::rows::{CHUNK_BYTES, least_row_bytes, most_chunk_rows};
use crate::source::cells::{Cells, Style};
use crate::source::chunk;
use crate::source::file::{Handle, SourceFile};
use crate::source::format::ScanRequest;
use crate::source::formats::json::JsonValues;
use crate::source::text::shown;
use crate::warning::Warning;

pub(super) const KEY: &str = "key";

pub(super) fn is_json(extension: &str) -> bool {
    matches!(extension.rsplit('.').next(), Some("json" | "jsn"))
}

pub(super) fn in_member(error: Error, member: &SampleMember, file: &SourceFile) -> Error {
    let error = error.within(format_args!("{} in {file}", member.stored.name));
    match error.kind() {
        ErrorKind::Data => error.with_help(format!(
            "mend it, or give read_webdataset its type, as in types => {{\"{}\": 'TEXT'}}",
            member.extension
        )),
        _ => error,
    }
}

pub(super) struct SampleColumns {
    schema: SchemaRef,
    columns: Vec<MemberValues>,
    /// For each extension of the table, its column if it is wanted.
    places: HashMap<String, Option<usize>>,
    rows: usize,
    most_rows: usize,
    bytes: usize,
    /// What covers the members of this batch that are larger than a usual batch.
    large: Vec<Reservation>,
    _memory: Reservation,
}

enum MemberValues {
    Bytes(BinaryBuilder),
    Cells(Cells),
    Json(JsonValues),
}

impl SampleColumns {
    pub fn new(fields: &Fields, wanted: &ScanRequest, handle: &Handle) -> Result<Self> {
        let own: Fields = wanted.among(fields).into_iter().map(|it| it.1).collect();
        let column = |field: &Arc<arrow::datatypes::Field>| {
            Ok(match field.data_type() {
                DataType::Binary => MemberValues::Bytes(BinaryBuilder::with_capacity(0, 0)),
                other if other.is_nested() || is_json(field.name()) && *other != DataType::Utf8 => {
                    MemberValues::Json(JsonValues::new(field, &handle.file)?)
                }
                other => MemberValues::Cells(Cells::new(other, Style::default())?),
            })
        };
        let place = |name: &String| (name.clone(), own.find(name).map(|it| it.0));
        Ok(Self {
            columns: own.iter().map(column).collect::<Result<_>>()?,
            places: fields.iter().skip(1).map(|field| place(field.name())).collect(),
            rows: 0,
            most_rows: most_chunk_rows(least_row_bytes(&own)),
            bytes: 0,
            large: Vec::new(),
            _memory: handle.reserve(3 * CHUNK_BYTES, "a batch")?,
            schema: Arc::new(Schema::new(own)),
        })
    }

    pub fn is_full(&self) -> bool {
        self.rows >= self.most_rows || self.bytes >= CHUNK_BYTES / 4 * 3
    }

    pub fn add_member(&mut self, member: &SampleMember, tar: &mut TarReader) -> Result<()> {
        let (file, extension) = (Arc::clone(&tar.handle.file), &member.extension);
        let Some(&place) = self.places.get(extension) else {
            self.places.insert(extension.clone(), None);
            file.monitor().warn(
                Warning::SkippedFile,
                format_args!(
                    "passed over members that end in .{extension}, since no shard starts with one; \
                 read_webdataset(…, columns => ['{extension}']) reads them"
                ),
            );
            return Ok(());
        };
        let Some(place) = place else { return Ok(()) };
        let (bytes, memory) = tar.contents(&member.stored)?;
        self.bytes += bytes.len();
        self.large.extend((self.bytes > CHUNK_BYTES).then_some(memory));
        let pushed = match &mut self.columns[place] {
            MemberValues::Bytes(values) => {
                values.append_value(&bytes);
                Ok(())
            }
            MemberValues::Json(values) => values.push(&bytes),
            MemberValues::Cells(cells) => {
                let value = if cells.is_text() { &bytes[..] } else { bytes.trim_ascii() };
                let data_type = self.schema.field(place).data_type();
                let misfit = || Error::data(format!("{} does not fit {data_type}", shown(value)));
                cells.push(value).then_some(()).ok_or_else(misfit)
            }
        };
        pushed.map_err(|error| in_member(error, member, &file))
    }

    /// A member that the sample lacks is null.
    pub fn end_sample(&mut self, key: &str) {
        for (column, field) in self.columns.iter_mut().zip(self.schema.fields()) {
            match column {
                MemberValues::Cells(keys) if field.name() == KEY => _ = keys.push(key.as_bytes()),
                MemberValues::Cells(cells) if cells.len() == self.rows => cells.push_null(),
                MemberValues::Bytes(values) if values.len() == self.rows => values.append_null(),
                MemberValues::Json(values) if values.len() == self.rows => values.push_null(),
                _ => {}
            }
        }
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + key.len());
    }

    pub fn finish(&mut self) -> Result<Option<RecordBatch>> {
        let finish = |column: &mut MemberValues| match column {
            MemberValues::Bytes(values) => Ok(Arc::new(values.finish()) as ArrayRef),
            MemberValues::Cells(cells) => cells.finish(),
            MemberValues::Json(values) => values.finish(),
        };
        let columns = self.columns.iter_mut().map(finish).collect::<Result<_>>()?;
        let rows = std::mem::take(&mut self.rows);
        (self.bytes, self.large) = (0, Vec::new());
        Ok((rows > 0)
            .then(|| chunk::with_rows(Arc::clone(&self.schema), columns, rows))
            .transpose()?)
    }
}
