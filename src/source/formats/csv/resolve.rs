//! From what the survey saw to each column's type and spelling, and to what the user is told.

use std::sync::Arc;

use arrow::datatypes::Field;

use super::shape::CsvShape;
use super::split::Delimiter;
use super::survey::SeenColumns;
use super::{Csv, Reading};
use crate::error::{Error, Result};
use crate::source::cells::{Cells, Context, DecimalMark, Doubt, Style};
use crate::source::file::Files;
use crate::source::options::Declared;
use crate::task::CancelToken;

impl Csv {
    /// Settles the types and spellings of one shape.
    pub(super) fn resolve(
        &mut self,
        shape: &Arc<CsvShape>,
        seen: &SeenColumns,
        files: &Files,
        cancel: &CancelToken,
    ) -> Result<()> {
        let settings = Arc::clone(&self.settings);
        if let Declared::InOrder(types) = &settings.types
            && types.len() != shape.names.len()
            && !shape.names.is_empty()
        {
            let (types, file, columns) = (types.len(), &files[seen.file], shape.names.len());
            return Err(Error::spec(format!(
                "types lists {types} types, but {file} has {columns} columns"
            )));
        }
        let has_semicolons = shape.dialect.delimiter == Delimiter::Byte(b';');
        let mut context = Context {
            mark: settings.mark,
            day_first: settings.day_first,
            has_semicolons,
            ..Context::default()
        };
        seen.columns.iter().for_each(|column| column.evidence.inform(&mut context));
        // Finding a line reads the file up to it, so only a few columns get one.
        let mut lines_left = 8;
        let mut place = |csv: &Self, file: usize, position: u64| {
            lines_left -= 1;
            match lines_left >= 0 {
                true => csv.place(files, file, position, cancel),
                false => Ok(files[file].to_string()),
            }
        };

        let (mut fields, mut styles, mut notes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (name, column)) in shape.names.iter().zip(&seen.columns).enumerate() {
            let (detected, mut style, doubt) = column.evidence.resolve(context);
            let declared = settings.types.of(index, name);
            let data_type = declared.cloned().unwrap_or(detected);
            style.date_format = settings.date_format.clone();
            if !data_type.is_null() {
                Cells::new(&data_type, Style::default())?;
            }
            if let (Some(doubt), Some((position, value))) = (doubt, &column.example) {
                let place = place(self, seen.sources[index][1], *position)?;
                self.doubts
                    .entry(name.to_lowercase())
                    .or_insert_with(|| doubted(doubt, &place, value, name));
            } else if let Some((position, value)) = &column.example
                && declared.is_none()
                && data_type.is_numeric()
                && let Some(reading) = column.evidence.unsupported_reading(style.mark, context)
            {
                let place = place(self, seen.sources[index][1], *position)?;
                self.warnings.entry(name.to_lowercase()).or_insert(format!(
                    "{place}: {value} in column \"{name}\" is read as a number with {reading}, but may be a list; \
                     give read_csv the column's type, such as 'TEXT', or the decimal mark"
                ));
            }
            if let Some((position, word)) = &column.first_word
                && declared.is_none()
                && column.numbers + column.quantities >= 2 * (column.words - column.quantities)
            {
                let place = place(self, seen.sources[index][0], *position)?;
                let cure = match column.quantities > 0 {
                    true => {
                        "a unit or an unusual minus stays part of a value, so mend it with regexp_replace, and then CAST"
                    }
                    false => {
                        "read_csv takes null_values, skip_under_header (for a row of units), comment and types"
                    }
                };
                self.warnings.entry(name.to_lowercase()).or_insert(format!(
"{place}: {word} makes column \"{name}\" text, though it holds mostly numbers or times; {cure}"));
            }
            match style.day_first {
                _ if data_type.is_floating() && style.mark == DecimalMark::Comma => {
                    notes.push(format!("\"{name}\" has decimal commas (decimal)"));
                }
                Some(day_first) if data_type.is_temporal() => {
                    let first = if day_first { "day" } else { "month" };
                    notes.push(format!("\"{name}\" has the {first} first (date_order)"));
                }
                _ => {}
            }
            styles.push((
                style,
                settings.trim.unwrap_or(shape.is_padded || !column.evidence.is_prose()),
            ));
            fields.push(Field::new(name, data_type, true));
        }
        notes.retain(|note| !self.notes.contains(note));
        self.notes.extend(notes.into_iter().take(20usize.saturating_sub(self.notes.len())));
        self.readings.insert(Arc::clone(shape), Reading { fields: fields.into(), styles });
        Ok(())
    }
}

fn doubted(doubt: Doubt, place: &str, value: &str, column: &str) -> Error {
    const DECIMAL: &str = "give read_csv the decimal mark: decimal => '.' or decimal => ','";
    let (problem, help) = match doubt {
        Doubt::Point => ("could have a decimal point or a thousands point", DECIMAL),
        Doubt::Comma => ("could have a decimal comma or a thousands comma", DECIMAL),
        Doubt::DateOrder => (
            "could have the day or the month first",
            "give read_csv date_order => 'dmy' or date_order => 'mdy'",
        ),
        Doubt::ShortYear => (
            "is a date with a year of two digits",
            "give read_csv date_order => 'dmy' or 'mdy' if the year is last and from 1969 to 2068, or else a date_format or types",
        ),
    };
    Error::data(format!(
        "{place}: {value} in column \"{column}\" {problem}, and no other value settles it"
    ))
    .with_help(help)
}
