//! CSV and its kin, as they are found rather than as they are specified.

mod inspect;
mod read;
mod records;
mod resolve;
mod settings;
mod sniff;
mod split;
mod survey;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use parking_lot::Mutex;

use self::inspect::Inspector;
use self::read::{Reader, Target};
use self::records::Records;
use self::resolve::Seen;
pub(super) use self::settings::OPTIONS;
use self::settings::Settings;
use self::sniff::Top;
use self::split::Dialect;
use super::Cut;
use super::cells::{Cells, Style};
use super::file::{Files, SourceFile};
use super::format::{Format, Part, Wanted};
use super::options::Options;
use super::schema::{self, Clash};
use super::store::ReadAhead;
use super::table::until_error;
use super::text::{self, Coding, Input, Sample};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::monitor::Monitor;
use crate::warning::Warning;
use crate::work::{Batches, CHUNK_BYTES, Work};

pub(super) fn looks_like(sample: &Sample, is_likely_prose: bool) -> bool {
    let settings = Settings::new(Options(&BTreeMap::new()));
    settings.is_ok_and(|settings| sniff::is_table(sample, &settings, is_likely_prose))
}

/// What files that are written alike have in common.
#[derive(PartialEq, Eq, Hash)]
struct Shape {
    dialect: Dialect,
    names: Vec<String>,
    /// As it is written. Empty if there is none.
    header: Vec<Vec<u8>>,
    most_fields: usize,
    is_padded: bool,
}

impl Shape {
    fn undeclared(&self, settings: &Settings) -> Vec<usize> {
        (0..self.names.len())
            .filter(|&at| settings.types.of(at, &self.names[at]).is_none())
            .collect()
    }
}

#[derive(Clone)]
struct Inspected {
    shape: Arc<Shape>,
    coding: Coding,
    is_legacy: bool,
    top: Top,
    /// A hash of the first row.
    first_row: u64,
    has_header: bool,
    title_lines: usize,
    /// Where in the text the rows start.
    start: u64,
    checkpoints: Vec<u64>,
}

/// How the files of one shape are read.
struct Reading {
    fields: Fields,
    /// For each column its spelling, and whether its text loses the spaces around it.
    styles: Vec<(Style, bool)>,
}

pub(super) struct Csv {
    settings: Arc<Settings>,
    files: Vec<Inspected>,
    readings: HashMap<Arc<Shape>, Reading>,
    fields: Fields,
    notes: Vec<String>,
    /// By column, in lower case. They are raised only for columns that a query uses.
    doubts: HashMap<String, Error>,
    warnings: HashMap<String, String>,
    monitor: Monitor,
    _reservation: Reservation,
}

impl Csv {
    pub fn open(files: &Files, options: Options, work: &Work) -> Result<Self> {
        let settings = Arc::new(Settings::new(options)?);
        let inspector = Inspector { settings: &settings, shapes: Mutex::default() };
        let mut found = inspector.look_at_all(files, work)?;
        let seen = Mutex::new(HashMap::new());
        let survey = |index: usize, work: &Work| {
            let (found, survey) = inspector.survey(&files[index], &found[index], work)?;
            let mut seen = seen.lock();
            let new = || Seen::new(index, survey.columns.len());
            seen.entry(Arc::clone(&found.shape)).or_insert_with(new).add(index, survey);
            Ok((index, found))
        };
        // Large files are surveyed in turn, each on all threads, and small ones side by side.
        let is_small = |&index: &usize| {
            survey::stretches(&files[index], &found[index], &settings, work).len() == 1
        };
        let (small, large): (Vec<_>, Vec<_>) = (0..files.len()).partition(is_small);
        let ahead = ReadAhead::default();
        let mut surveyed = work.each(small.len(), |at, work| {
            ahead.fetch(small[at..].iter().map(|&index| &files[index]), work)?;
            survey(small[at], work)
        })?;
        for index in large {
            surveyed.push(survey(index, work)?);
        }
        surveyed.into_iter().for_each(|(index, surveyed)| found[index] = surveyed);

        let held =
            found.iter().map(|it| size_of::<Inspected>() + size_of_val(&it.checkpoints[..])).sum();
        let notes = found.iter().zip(files).map(|(found, file)| (found.describe(), &**file));
        let mut csv = Self {
            notes: text::tally(notes),
            settings: Arc::clone(&settings),
            files: found,
            readings: HashMap::new(),
            fields: Fields::empty(),
            doubts: HashMap::new(),
            warnings: HashMap::new(),
            monitor: work.monitor.clone(),
            _reservation: work.pool.reserve(
                Kind::Readers,
                held,
                "the places of rows in CSV files",
            )?,
        };
        let mut seen: Vec<(Arc<Shape>, Seen)> = seen.into_inner().into_iter().collect();
        seen.sort_by_key(|(_, seen)| seen.file);
        for (shape, seen) in &seen {
            csv.resolve(shape, seen, files, work)?;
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
}

impl Inspected {
    fn describe(&self) -> String {
        let mark = |mark: Option<u8>| {
            mark.map_or("none".into(), |mark| {
                format!("'{}'", mark.escape_ascii()).replace("\\\"", "\"")
            })
        };
        let Dialect { delimiter, quote, escape } = self.shape.dialect;
        let mut note = format!("CSV, delimiter {}, quote {}", mark(delimiter), mark(quote));
        if escape.is_some() {
            note += &format!(", escape {}", mark(escape));
        }
        note += if self.has_header { ", header" } else { ", no header" };
        if self.title_lines > 0 {
            note += &format!(", skip {}", self.title_lines);
        }
        let coding = if self.is_legacy {
            Coding { encoding: encoding_rs::WINDOWS_1252, ..self.coding }
        } else {
            self.coding
        };
        format!("{note}, {}", coding.describe())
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

    fn parts(&self, index: usize, file: &SourceFile, cut: Cut) -> Vec<Part> {
        let found = &self.files[index];
        let whole = Part::whole(index, file, found.coding.text_bytes(file.bytes));
        if !found.coding.can_seek() {
            return vec![Part { range: found.start..u64::MAX, ..whole }];
        }
        let mut parts = Part { range: found.start..file.bytes, ..whole }.divide(cut);
        if survey::is_thorough(found, &self.settings) {
            let row_start = |position: u64| {
                let later = found.checkpoints.partition_point(|&it| it < position);
                if position == found.start {
                    position
                } else {
                    *found.checkpoints.get(later).unwrap_or(&file.bytes)
                }
            };
            parts.iter_mut().for_each(|part| {
                part.range = row_start(part.range.start)..row_start(part.range.end)
            });
        }
        parts.retain(|part| !part.range.is_empty());
        parts
    }

    fn read(
        &self,
        part: &Part,
        file: &Arc<SourceFile>,
        wanted: &Wanted,
        work: &Work,
    ) -> Result<Batches> {
        let (found, handle) = (&self.files[part.file], file.open(work)?);
        let reading = &self.readings[&found.shape];
        let input = match part.range.start == found.start {
            true => Input::open(&handle, found.coding, part.range.clone())?,
            false => Input::open_at_line(&handle, found.coding, part.range.clone(), true)?,
        };
        let (mut fields, mut targets) = (Vec::new(), Vec::new());
        for (place, field) in wanted.among(&reading.fields) {
            let (style, trims) = reading.styles[place].clone();
            // Whole numbers become floats later, where each is checked for lost digits.
            let own = reading.fields[place].data_type();
            let data_type = if own.is_integer() && field.data_type().is_floating() {
                own
            } else {
                field.data_type()
            };
            targets.push(Target { place, cells: Cells::new(data_type, style)?, trims });
            fields.push(Field::new(reading.fields[place].name(), data_type.clone(), true));
        }
        let mut reader = Reader {
            records: Records::new(input, &found.shape, &self.settings),
            end: part.range.end,
            dialect: found.shape.dialect,
            is_legacy: found.is_legacy,
            settings: Arc::clone(&self.settings),
            schema: Arc::new(Schema::new(fields)),
            targets,
            _reservation: handle.reserve(3 * CHUNK_BYTES, "a batch")?,
        };
        Ok(Box::new(until_error(move || reader.next_batch())))
    }
}
