//! JSON Lines, arrays of records, and documents.

mod build;
mod frame;
mod parse;
mod shape;
mod values;

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{AsArray, BinaryBuilder};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, Reservation};
use crate::monitor::Monitor;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS};
use crate::source::chunk::{self, Batches, until_error};
use crate::source::faults::Faults;
use crate::source::file::{Files, ReadAhead, SourceFile, each_file, inspection_of};
use crate::source::format::{self, Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::options::{Declared, Options};
use crate::source::partitioning::Partitioning;
use crate::source::text::{self, Coding, Overrides, Sample, shown};
use crate::source::trace::RECORD;
use crate::task::{CancelToken, Threads};
use crate::warning::Warning;
use build::{JsonColumn, Meter};
use frame::{Form, JsonRecords};
use parse::JsonFault;
pub(crate) use parse::{JsonResult, Parser, Token, read_whole};
use shape::JsonShape;
pub(in crate::source) use values::{JsonSurvey, JsonValues};

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_json",
    options: &["format", "records", "types", "other_kinds", "encoding", "compression"],
    extensions: &["json", "jsonl", "ndjson", "jsonlines"],
    shared_extensions: &[],
    contents: Contents::Text(|sample, _| looks_like(sample)),
    open: |files, options, threads| Ok(Arc::new(Json::open(files, options, threads)?)),
};

/// The column that holds records which are not objects.
const VALUE: &str = "value";
/// If `types` covers the keys in this much of the first file, nothing more is surveyed.
const START_BYTES: u64 = 256 * KIB as u64;

fn looks_like(sample: &Sample) -> bool {
    let text = sample.bytes().trim_ascii_start();
    let line = text.split(|&byte| byte == b'\n').next().unwrap_or(text).trim_ascii();
    match text.split_first() {
        Some((b'{', rest)) => matches!(rest.trim_ascii_start(), [b'"' | b'}', ..]),
        Some((b'[', rest)) => {
            matches!(rest.trim_ascii_start(), [b'{' | b'[' | b'"', ..])
                || line == b"["
                || Parser::whole(line, |parser| parser.skip().map(drop)).is_ok()
        }
        _ => false,
    }
}

#[derive(Deserialize, Serialize)]
struct Json {
    files: Vec<(Coding, Form)>,
    path: Vec<String>,
    #[serde(with = "crate::wire::fields")]
    fields: Fields,
    are_objects: bool,
    /// A value of another kind than its declared type is null, and not an error.
    nulls_others: bool,
    /// The declared keys, when no survey has shown that there are no others.
    only_keys: Option<DeclaredKeys>,
    /// The places whose values are of several kinds, and so are text.
    mixed: Vec<String>,
    /// The columns that `types` leaves to the survey.
    inferred: HashSet<String>,
    notes: Vec<String>,
    #[serde(skip)]
    monitor: Monitor,
}

#[derive(Clone, Deserialize, Serialize)]
struct DeclaredKeys(#[serde(with = "crate::wire::shared")] Arc<HashSet<Vec<u8>>>);

/// What a survey has seen.
#[derive(Default)]
struct Surveyed {
    shape: JsonShape,
    /// Where bad lines are skipped, the records that are no objects. Among objects, they are bad.
    others: JsonShape,
}

impl Surveyed {
    fn see_if_sound(&mut self, line: &[u8], held: &mut Reservation) -> JsonResult<()> {
        if str::from_utf8(line).is_err() || Parser::whole(line, |it| it.skip().map(drop)).is_err() {
            return Ok(());
        }
        let is_object = line.trim_ascii_start().starts_with(b"{");
        let shape = if is_object { &mut self.shape } else { &mut self.others };
        Parser::whole(line, |parser| shape.see_record(parser, held))
    }

    fn records(mut self) -> JsonShape {
        if !self.shape.has_objects() {
            self.shape.merge_records(self.others);
        }
        self.shape
    }
}

impl Json {
    pub fn open(files: &Files, options: Options, threads: &Threads) -> Result<Self> {
        let inspection = inspection_of((FORMAT.function, options.0), files);
        if let Some(known) = inspection.known() {
            return Ok(Self { monitor: files[0].monitor().clone(), ..known });
        }
        let overrides = Overrides::new(options)?;
        let forms = [("lines", Form::Lines), ("values", Form::Values), ("array", Form::Array)];
        let (form, records) = (options.choice("format", &forms)?, options.texts("records")?);
        if records.is_some() && form.is_some_and(|form| form != Form::Array) {
            return Err(Error::spec(
                "records picks an array from one document, so it goes with no other format",
            ));
        }
        let form = form.or(records.as_ref().map(|_| Form::Array));
        let path = match records.as_deref().unwrap_or(&[]) {
            [dotted] => dotted.split('.').filter(|key| !key.is_empty()).map(Into::into).collect(),
            keys => keys.to_vec(),
        };
        let found = each_file(files, threads, |file, cancel| {
            let sample = Sample::take(file, overrides, cancel)?;
            let is_named_lines =
                matches!(&*format::extension(&file.name), "jsonl" | "ndjson" | "jsonlines");
            // Its first line may be a bad one.
            let form = form.or((is_named_lines && file.skips_bad_rows()).then_some(Form::Lines));
            Ok((sample.0.coding, form.unwrap_or_else(|| Form::detect(&sample, is_named_lines))))
        })?;
        let notes = found.iter().map(|(coding, form)| {
            let name = forms.iter().find(|(_, own)| own == form).map_or("", |(name, _)| name);
            format!("JSON, format '{name}', {}", coding.describe())
        });
        let mut json = Self {
            notes: text::tally(notes.zip(files.iter().map(|file| &**file))),
            files: found,
            path,
            fields: Fields::empty(),
            are_objects: true,
            nulls_others: options.choice("other_kinds", &[("error", false), ("null", true)])?
                == Some(true),
            only_keys: None,
            mixed: Vec::new(),
            inferred: HashSet::new(),
            monitor: files[0].monitor().clone(),
        };
        json.find_columns(files, &options.types()?, threads)?;
        inspection.keep(|| &json);
        Ok(json)
    }

    fn find_columns(
        &mut self,
        files: &Files,
        declared: &Declared,
        threads: &Threads,
    ) -> Result<()> {
        let Declared::ByName(types) = declared else {
            return Err(Error::spec(
                "read_json takes types by name, as in {id: 'BIGINT', tags: 'TEXT[]'}",
            ));
        };
        if !types.is_empty() {
            let start = Mutex::default();
            self.survey(
                &files[0],
                &FileSplit::whole(0, &files[0], 0),
                START_BYTES,
                &start,
                &threads.cancel,
            )?;
            self.adopt(&start.into_inner().records(), declared)?;
            if self.fields.iter().all(|field| declared.named(field.name()).is_some()) {
                let is_new =
                    |name: &str| !self.fields.iter().any(|it| it.name().eq_ignore_ascii_case(name));
                let new = types.iter().filter(|(name, _)| self.are_objects && is_new(name));
                let new = new
                    .map(|(name, data_type)| Arc::new(Field::new(name, data_type.clone(), true)));
                self.fields = self.fields.iter().cloned().chain(new).collect();
                let keys = self.fields.iter().map(|field| field.name().clone().into_bytes());
                self.only_keys = Some(DeclaredKeys(Arc::new(keys.collect())));
                return Ok(());
            }
        }
        let partitioning =
            Partitioning::Whole { stored_bytes: files[0].root.context.partition_bytes / 4 };
        let splits: Vec<_> = files
            .iter()
            .enumerate()
            .flat_map(|(at, file)| self.splits(at, file, partitioning))
            .collect();
        let shape = Mutex::default();
        let ahead = ReadAhead::default();
        threads.map(splits.len(), |at, threads| {
            ahead.fetch(splits[at..].iter().map(|split| &files[split.file]), &threads.cancel)?;
            let file = &files[splits[at].file];
            let end = file.sample_bytes().unwrap_or(u64::MAX);
            self.survey(file, &splits[at], end, &shape, &threads.cancel)
        })?;
        self.adopt(&shape.into_inner().records(), declared)
    }

    /// Adds the records of `split` that start before `end` to `all`.
    fn survey(
        &self,
        file: &Arc<SourceFile>,
        split: &FileSplit,
        end: u64,
        all: &Mutex<Surveyed>,
        cancel: &CancelToken,
    ) -> Result<()> {
        let mut records = self.records(split, file, cancel)?;
        let (mut own, mut held, mut rows) =
            (Surveyed::default(), file.pool().nothing(Kind::Readers), 0);
        let skips = file.skips_bad_rows() && self.files[split.file].1 == Form::Lines;
        let mut see = |parser: &mut Parser| match skips {
            true => own.see_if_sound(parser.take_all(), &mut held),
            false => own.shape.see_record(parser, &mut held),
        };
        while records.input.position() < end && records.next(&mut see)? {
            rows += 1;
            if rows == CHUNK_ROWS {
                file.monitor().add_rows(std::mem::take(&mut rows));
            }
        }
        let mut all = all.lock();
        all.shape.merge_records(own.shape);
        all.others.merge_records(own.others);
        Ok(())
    }

    fn adopt(&mut self, shape: &JsonShape, declared: &Declared) -> Result<()> {
        self.mixed.clear();
        let columns = shape.columns(&mut self.mixed);
        self.are_objects = columns.is_some();
        if !self.are_objects && shape.has_objects() {
            self.monitor.warn(Warning::JsonKinds, "some JSON records are objects and some are not, so all are text in one column, \"value\"");
        }
        let value =
            || vec![Field::new(VALUE, shape.data_type(VALUE, &mut self.mixed), true)].into();
        let field = |field: &Arc<Field>| match declared.named(field.name()) {
            Some(data_type) => Arc::new(Field::new(field.name(), data_type.clone(), true)),
            None => Arc::clone(field),
        };
        self.fields = columns.unwrap_or_else(value).iter().map(field).collect();
        let names = self.fields.iter().map(|field| field.name().clone());
        self.inferred = names.filter(|name| declared.named(name).is_none()).collect();
        self.mixed.retain(|path| declared.named(path.split('.').next().unwrap_or("")).is_none());
        Ok(())
    }

    fn records(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        cancel: &CancelToken,
    ) -> Result<JsonRecords> {
        let (coding, form) = self.files[split.file];
        JsonRecords::open(&file.open(cancel)?, coding, form, &self.path, split.range.clone())
    }
}

impl Format for Json {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }

    fn check_column(&self, field: &Field) -> Result<()> {
        let is_inside = |path: &&String| {
            path.strip_prefix(field.name()).is_some_and(|it| it.is_empty() || it.starts_with('.'))
        };
        if let Some(path) = self.mixed.iter().find(is_inside) {
            self.monitor.warn(
                Warning::JsonKinds,
                format_args!(
                    "\"{path}\" holds JSON values of several kinds, so all are read as text; \
                 to keep one kind, give read_json its type in types, and other_kinds => 'null'"
                ),
            );
        }
        Ok(())
    }

    fn path_in_record(&self, column: &str) -> Option<Vec<String>> {
        let key = self.are_objects.then(|| column.to_owned());
        self.inferred.contains(column).then(|| key.into_iter().collect())
    }

    fn is_parsed(&self) -> bool {
        true
    }

    fn is_surveyed(&self) -> bool {
        self.only_keys.is_none()
    }

    fn reading(&self, index: usize, _: &SourceFile, _: &ScanRequest) -> String {
        let value = (!self.are_objects).then(|| self.fields[0].data_type().to_string());
        format!("{:?}", (self.files[index], value))
    }

    fn splits(
        &self,
        index: usize,
        file: &SourceFile,
        partitioning: Partitioning,
    ) -> Vec<FileSplit> {
        let (coding, form) = self.files[index];
        let whole = FileSplit::whole(index, file, coding.text_bytes(file.bytes));
        match coding.can_seek() && form == Form::Lines && file.sample_bytes().is_none() {
            true => FileSplit { range: 0..file.bytes, ..whole }.divide(partitioning),
            false => vec![whole],
        }
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let fields = wanted.to_parse(&self.fields).into_iter().map(|(_, field)| field);
        let (are_objects, fields): (_, Fields) = (self.are_objects, fields.collect());
        let (schema, name, data_type) = match are_objects {
            true => (fields.clone(), "a record", DataType::Struct(fields)),
            false => (self.fields.clone(), VALUE, self.fields[0].data_type().clone()),
        };
        let mut column = JsonColumn::new(name, &data_type, self.nulls_others)?;
        let schema = Arc::new(Schema::new(schema));
        // Only where each record has a line of its own is it known where a broken one ends.
        let mut faults =
            Faults::new(wanted.marks_faults && self.files[split.file].1 == Form::Lines);
        let nulls_others = self.nulls_others;
        let new_trial = move || JsonColumn::new(name, &data_type, nulls_others);
        let mut records = self.records(split, file, cancel)?;
        let reservation = records.input.handle.reserve(3 * CHUNK_BYTES, "a batch")?;
        let mut meter = Meter { bytes: 0, reservation, file: Arc::clone(file) };
        let (mut only_keys, monitor, file) =
            (self.only_keys.clone().map(|keys| keys.0), file.monitor().clone(), Arc::clone(file));
        let end = file.sample_bytes().unwrap_or(u64::MAX);
        let is_traced = wanted.schema.column_with_name(RECORD).is_some();
        let mut raw = (is_traced && self.fields.find(RECORD).is_none()).then(BinaryBuilder::new);
        Ok(Box::new(until_error(move || {
            let mut other = |key: &[u8]| {
                if only_keys.take_if(|keys| !keys.contains(key)).is_some() {
                    monitor.warn(
                        Warning::JsonKeys,
                        format_args!("{file} has the key {}, which types leaves out", shown(key)),
                    );
                }
            };
            meter.bytes = 0;
            // A record that fails leaves a column half filled, so it is first tried on another.
            let mut trial = faults.are_marked().then(&new_trial).transpose()?;
            while column.len() < CHUNK_ROWS
                && meter.bytes < CHUNK_BYTES
                && records.input.position() < end
                && records.next(|parser| {
                    if let Some(raw) = &mut raw {
                        meter.add(parser.bytes().len())?;
                        raw.append_value(parser.bytes());
                    }
                    if let Some(trial) = &mut trial {
                        match Parser::whole(parser.bytes(), |it| {
                            trial.push_row(it, &mut meter, &mut |_| ())
                        }) {
                            Err(JsonFault::At(_, problem)) => {
                                faults.mark(column.len(), &problem);
                                column.push_null();
                                parser.take_all();
                                *trial = new_trial().map_err(JsonFault::Other)?;
                                return Ok(());
                            }
                            outcome => outcome?,
                        }
                    }
                    column.push_row(parser, &mut meter, &mut other)
                })?
            {}
            let (rows, array) = (column.len(), column.finish()?);
            let columns =
                if are_objects { array.as_struct().columns().to_vec() } else { vec![array] };
            let mut batch = chunk::with_rows(Arc::clone(&schema), columns, rows)?;
            if let Some(raw) = &mut raw {
                batch = chunk::with_column(&batch, RECORD, Arc::new(raw.finish()))?;
            }
            (rows > 0).then(|| faults.add_to(batch)).transpose()
        })))
    }
}
