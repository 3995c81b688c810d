//! CSV and its kin, as they are found rather than as they are specified.

mod header;
mod inspect;
mod plain_rows;
mod read;
mod records;
mod resolve;
mod sample;
mod settings;
mod shape;
mod skipped;
mod sniff;
mod split;
mod survey;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::monitor::Monitor;
use crate::rows::CHUNK_BYTES;
use crate::source::cells::{Cells, Style};
use crate::source::chunk::{Batches, until_error};
use crate::source::faults::Faults;
use crate::source::file::{Files, ReadAhead, SourceFile, inspection_of};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::schema::{self, Clash};
use crate::source::text::{self, Sample, TextInput};
use crate::task::{CancelToken, Threads};
use crate::warning::Warning;
use crate::wire;
use inspect::Inspector;
use read::{CsvReader, TargetColumn};
use records::CsvRecords;
use settings::CsvOptions;
use shape::{CsvShape, Inspected};
use skipped::Skipped;
use survey::SeenColumns;

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_csv",
    options: settings::OPTIONS,
    extensions: &["csv", "tsv", "tab", "psv"],
    shared_extensions: &[],
    contents: Contents::Text(|sample, extension| {
        looks_like(sample, matches!(extension, "txt" | "text" | "md"))
    }),
    open: |files, options, threads| Ok(Arc::new(Csv::open(files, options, threads)?)),
};

fn looks_like(sample: &Sample, is_likely_prose: bool) -> bool {
    let settings = CsvOptions::new(Options(&BTreeMap::new()));
    settings.is_ok_and(|settings| sniff::is_table(sample, &settings, is_likely_prose))
}

/// How the files of one shape are read.
#[derive(Clone, Deserialize, Serialize)]
struct Reading {
    #[serde(with = "wire::fields")]
    fields: Fields,
    /// For each column its spelling, and whether its text loses the spaces around it.
    styles: Vec<(Style, bool)>,
}

/// All that reading the rows takes. The notes and doubts are only for the process that plans.
#[derive(Deserialize, Serialize)]
struct CsvInspection {
    files: Vec<Inspected>,
    readings: Vec<ShapeReading>,
    #[serde(with = "wire::fields")]
    fields: Fields,
}

#[derive(Deserialize, Serialize)]
struct ShapeReading(#[serde(with = "wire::shared")] Arc<CsvShape>, Reading);

pub(super) struct Csv {
    settings: Arc<CsvOptions>,
    files: Vec<Inspected>,
    readings: HashMap<Arc<CsvShape>, Reading>,
    fields: Fields,
    notes: Vec<String>,
    /// By column, in lower case. They are raised only for columns that a query uses.
    doubts: HashMap<String, Error>,
    warnings: HashMap<String, String>,
    monitor: Monitor,
    _reservation: Reservation,
}

impl Csv {
    pub fn open(files: &Files, options: Options, threads: &Threads) -> Result<Self> {
        let settings = Arc::new(CsvOptions::new(options)?);
        let inspection = inspection_of((FORMAT.function, options.0), files);
        if let Some(CsvInspection { files: found, readings, fields }) = inspection.known() {
            let readings = readings.into_iter().map(|it| (it.0, it.1)).collect();
            return Ok(Self { readings, fields, ..Self::new(files, found, &settings)? });
        }
        let csv = Self::inspect(files, &settings, threads)?;
        let readings = csv.readings.iter().map(|it| ShapeReading(Arc::clone(it.0), it.1.clone()));
        let fields = csv.fields.clone();
        inspection.keep(|| CsvInspection {
            files: csv.files.clone(),
            readings: readings.collect(),
            fields,
        });
        Ok(csv)
    }

    /// With no columns yet.
    fn new(files: &Files, found: Vec<Inspected>, settings: &Arc<CsvOptions>) -> Result<Self> {
        let held =
            found.iter().map(|it| size_of::<Inspected>() + size_of_val(&it.checkpoints[..])).sum();
        let notes = found.iter().zip(files).map(|(found, file)| (found.describe(), &**file));
        Ok(Self {
            notes: text::tally(notes),
            settings: Arc::clone(settings),
            files: found,
            readings: HashMap::new(),
            fields: Fields::empty(),
            doubts: HashMap::new(),
            warnings: HashMap::new(),
            monitor: files[0].monitor().clone(),
            _reservation: files[0].pool().reserve(
                Kind::Readers,
                held,
                "the places of rows in CSV files",
            )?,
        })
    }

    fn inspect(files: &Files, settings: &Arc<CsvOptions>, threads: &Threads) -> Result<Self> {
        let inspector = Inspector { settings, shapes: Mutex::default() };
        let mut found = inspector.look_at_all(files, threads)?;
        let (seen, skipped) = (Mutex::new(HashMap::new()), Mutex::new(Skipped::default()));
        let survey = |index: usize, threads: &Threads| {
            let (found, survey) = inspector.survey(&files[index], &found[index], threads)?;
            skipped.lock().add(survey.skipped, index);
            let mut seen = seen.lock();
            let new = || SeenColumns::new(index, survey.columns.len());
            seen.entry(Arc::clone(&found.shape)).or_insert_with(new).add(index, survey);
            Ok((index, found))
        };
        // Large files are surveyed in turn, each on all threads, and small ones side by side.
        let is_small =
            |&index: &usize| survey::stretches(&files[index], &found[index], settings).len() == 1;
        let (small, large): (Vec<_>, Vec<_>) = (0..files.len()).partition(is_small);
        let ahead = ReadAhead::default();
        let mut surveyed = threads.map(small.len(), |at, threads| {
            ahead.fetch(small[at..].iter().map(|&index| &files[index]), &threads.cancel)?;
            survey(small[at], threads)
        })?;
        for index in large {
            surveyed.push(survey(index, threads)?);
        }
        surveyed.into_iter().for_each(|(index, surveyed)| found[index] = surveyed);

        let mut csv = Self::new(files, found, settings)?;
        let place = |file, position| csv.place(files, file, position, &threads.cancel);
        skipped.into_inner().tell(&csv.monitor, place)?;
        let mut seen: Vec<(Arc<CsvShape>, SeenColumns)> = seen.into_inner().into_iter().collect();
        seen.sort_by_key(|(_, seen)| seen.file);
        for (shape, seen) in &seen {
            csv.resolve(shape, seen, files, &threads.cancel)?;
        }
        let schemas =
            seen.iter().map(|(shape, seen)| (&csv.readings[shape].fields, &*files[seen.file]));
        let merged = schema::merge(schemas, Clash::KeepText)?;
        let or_text = |field: &Arc<Field>| match field.data_type() {
            DataType::Null => Arc::new(Field::new(field.name(), DataType::Utf8, true)),
            _ => Arc::clone(field),
        };
        csv.fields = merged.iter().map(or_text).collect();
        Ok(csv)
    }

    fn place(&self, files: &Files, file: usize, at: u64, cancel: &CancelToken) -> Result<String> {
        let line = text::line_at(&files[file].open(cancel)?, self.files[file].coding, at)?;
        Ok(format!("{}, line {line}", files[file]))
    }
}

impl Format for Csv {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }

    fn check_column(&self, field: &Field) -> Result<()> {
        let name = field.name().to_lowercase();
        if let Some(warning) = self.warnings.get(&name) {
            self.monitor.warn(Warning::CsvValues, warning);
        }
        self.doubts
            .get(&name)
            .filter(|_| *field.data_type() != DataType::Utf8)
            .cloned()
            .map_or(Ok(()), Err)
    }

    fn is_parsed(&self) -> bool {
        true
    }

    fn is_surveyed(&self) -> bool {
        self.files.iter().any(|found| survey::is_thorough(found, &self.settings))
    }

    fn reading(&self, index: usize, _: &SourceFile, wanted: &ScanRequest) -> String {
        let Inspected { shape, coding, start, .. } = &self.files[index];
        let Reading { fields, styles } = &self.readings[shape];
        let columns = wanted.among(fields).into_iter();
        let columns = columns.map(|(at, _)| (at, fields[at].data_type().to_string(), &styles[at]));
        format!("{:?}", (shape, coding, start, columns.collect::<Vec<_>>()))
    }

    fn splits(
        &self,
        index: usize,
        file: &SourceFile,
        partitioning: Partitioning,
    ) -> Vec<FileSplit> {
        let found = &self.files[index];
        if let Some(sample) = FileSplit::sample(index, file, found.start) {
            return vec![sample];
        }
        let whole = FileSplit::whole(index, file, found.coding.text_bytes(file.bytes));
        if !found.coding.can_seek() {
            return vec![FileSplit { range: found.start..u64::MAX, ..whole }];
        }
        let mut splits = FileSplit { range: found.start..file.bytes, ..whole }.divide(partitioning);
        if survey::is_thorough(found, &self.settings) {
            let row_start = |position: u64| {
                let later = found.checkpoints.partition_point(|&it| it < position);
                if position == found.start {
                    position
                } else {
                    *found.checkpoints.get(later).unwrap_or(&file.bytes)
                }
            };
            splits.iter_mut().for_each(|split| {
                split.range = row_start(split.range.start)..row_start(split.range.end)
            });
        }
        splits.retain(|split| !split.range.is_empty());
        splits
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let (found, handle) = (&self.files[split.file], file.open(cancel)?);
        let reading = &self.readings[&found.shape];
        let input = match split.range.start == found.start {
            true => TextInput::open(&handle, found.coding, split.range.clone())?,
            false => TextInput::open_at_line(&handle, found.coding, split.range.clone(), true)?,
        };
        let is_padding = found.shape.is_padded && found.shape.is_first_padded;
        let warns = self.settings.trim.is_none() && !is_padding;
        let unsurveyed = found.surveyed_end(&self.settings)..u64::MAX;
        let (mut fields, mut targets) = (Vec::new(), Vec::new());
        for (place, field) in wanted.to_parse(&reading.fields) {
            let (style, trims) = reading.styles[place].clone();
            // Whole numbers become floats later, where each is checked for lost digits.
            let own = reading.fields[place].data_type();
            let data_type = if own.is_integer() && field.data_type().is_floating() {
                own
            } else {
                field.data_type()
            };
            targets.push(TargetColumn {
                place,
                cells: Cells::new(data_type, style)?,
                trims,
                warns,
            });
            fields.push(Field::new(reading.fields[place].name(), data_type.clone(), true));
        }
        let mut reader = CsvReader {
            records: CsvRecords::new(input, &found.shape, &self.settings, unsurveyed),
            end: split.range.end,
            dialect: found.shape.dialect,
            settings: Arc::clone(&self.settings),
            schema: Arc::new(Schema::new(fields)),
            targets,
            faults: Faults::new(wanted.marks_faults),
            _reservation: handle.reserve(3 * CHUNK_BYTES, "a batch")?,
        };
        Ok(Box::new(until_error(move || reader.next_batch())))
    }
}
