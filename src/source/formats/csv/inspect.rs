//! Settling how each file is split, before its types are known.

use std::collections::HashSet;
use std::sync::Arc;

use encoding_rs::WINDOWS_1252;
use parking_lot::Mutex;

use super::settings::CsvOptions;
use super::shape::{CsvShape, Inspected};
use super::sniff::{Top, column_names, sniff};
use super::split::Dialect;
use super::survey::Survey;
use crate::error::{Error, Result};
use crate::source::file::{Files, SourceFile, each_file};
use crate::source::schema::MAX_COLUMNS;
use crate::source::text::{Sample, TextInput, line_at};
use crate::task::{CancelToken, Threads};
use crate::warning::Warning;

pub(super) struct Inspector<'a> {
    pub settings: &'a Arc<CsvOptions>,
    /// Files of one shape share it.
    pub shapes: Mutex<HashSet<Arc<CsvShape>>>,
}

impl Inspector<'_> {
    /// Looks at the start of each file. Those whose first row could be either follow the others.
    pub fn look_at_all(&self, files: &Files, threads: &Threads) -> Result<Vec<Inspected>> {
        let (quote, escape) =
            (self.settings.quote.unwrap_or(Some(b'"')), self.settings.escape.flatten());
        let quoting =
            Dialect { delimiter: None, quote, escape: escape.filter(|&it| Some(it) != quote) };
        // A user who gives names most likely has a file that lacks them.
        let usual = self.settings.names.is_none();
        let mut found = each_file(files, threads, |file, cancel| {
            self.look(file, quoting, usual, None, cancel)
        })?;
        if self.settings.header.is_some() {
            return Ok(found);
        }
        let first = |top: Top| found.iter().position(|file| file.top == top);
        let has_header = match (first(Top::Header), first(Top::Data)) {
            (Some(headed), Some(_))
                if found
                    .iter()
                    .all(|it| it.top != Top::Data || it.first_row == found[headed].first_row) =>
            {
                true
            }
            (Some(_), Some(_)) if !usual => return Ok(found),
            (Some(headed), Some(bare)) => {
                let (headed, bare) = (&files[headed], &files[bare]);
                return Err(Error::data(format!(
                    "{headed} starts with a header, but {bare} seems not to"
                ))
                .with_help("give read_csv header => true or false, or the names of the columns"));
            }
            (None, None) => usual,
            (headed, _) => headed.is_some(),
        };
        for (file, found) in files.iter().zip(&mut found) {
            if found.has_header != has_header {
                *found = self.look(file, quoting, usual, Some(has_header), &threads.cancel)?;
            }
        }
        Ok(found)
    }

    fn look(
        &self,
        file: &Arc<SourceFile>,
        quoting: Dialect,
        usual: bool,
        has_header: Option<bool>,
        cancel: &CancelToken,
    ) -> Result<Inspected> {
        let settings = self.settings;
        let sample = Sample::take(file, settings.overrides, cancel)?;
        let sniffed = sniff(&sample, settings, quoting);
        if sniffed.most_fields >= MAX_COLUMNS {
            return Err(Error::data(format!(
                "the first row of {file} has {MAX_COLUMNS} fields or more"
            ))
            .with_help("check the delimiter and the line ends"));
        }
        if sniffed.first.is_empty() && !sample.0.is_last() {
            return Err(Error::data(format!(
                "{file} has no whole row in its first {} bytes",
                sample.bytes().len()
            ))
            .with_help("check its format, and the option skip"));
        }
        let detected = if sniffed.top == Top::Unsure { usual } else { sniffed.top == Top::Header };
        let has_header = settings.header.or(has_header).unwrap_or(detected);
        let name = |cell: &Vec<u8>| match str::from_utf8(cell) {
            _ if !has_header => String::new(),
            Ok(name) if settings.is_legacy != Some(true) => {
                name.trim_matches(['\u{feff}', '\u{a0}']).into()
            }
            _ => WINDOWS_1252.decode_without_bom_handling(cell).0.into_owned(),
        };
        let names = match &settings.names {
            Some(names) => column_names(names.iter().cloned()),
            None => column_names(sniffed.first.iter().map(name)),
        };
        let shape = CsvShape {
            dialect: sniffed.dialect,
            most_fields: sniffed.most_fields,
            names,
            header: if has_header { sniffed.first.clone() } else { Vec::new() },
            is_padded: sniffed.is_padded,
        };
        let mut shapes = self.shapes.lock();
        let shape = shapes.get(&shape).cloned().unwrap_or_else(|| Arc::new(shape));
        shapes.insert(Arc::clone(&shape));
        Ok(Inspected {
            shape,
            coding: sample.0.coding,
            is_legacy: settings.is_legacy == Some(true),
            top: sniffed.top,
            first_row: xxhash_rust::xxh3::xxh3_64(&sniffed.first.join(&0)),
            has_header,
            title_lines: sniffed.title_lines,
            start: if has_header { sniffed.after_header } else { sniffed.start },
            checkpoints: Vec::new(),
        })
    }

    /// Surveys a file. Where its quotes do not work as usual, it tries the other two habits.
    pub fn survey(
        &self,
        file: &Arc<SourceFile>,
        found: &Inspected,
        threads: &Threads,
    ) -> Result<(Inspected, Survey)> {
        let cancel = &threads.cancel;
        let settings = self.settings;
        let (mut found, mut survey) =
            (found.clone(), Survey::take(file, found, settings, threads)?);
        let input = |found: &Inspected| TextInput::open(&file.open(cancel)?, found.coding, 0..0);
        if let Some(fault) = survey.fault.take() {
            let usual = found.shape.dialect;
            let by_backslash = Dialect { escape: Some(b'\\'), ..usual };
            let others = [
                (by_backslash, settings.escape.is_none() && usual.quote.is_some()),
                (Dialect { quote: None, ..usual }, settings.quote.is_none()),
            ];
            let mut settled = None;
            for (quoting, _) in others.into_iter().filter(|(_, is_open)| *is_open) {
                let other = self.look(file, quoting, true, Some(found.has_header), cancel)?;
                let survey = Survey::take(file, &other, settings, threads)?;
                // Where quotes mostly enclose fields, they are meant, and the file has a fault.
                let are_strays = survey.fields_in_quotes * 2 < survey.fields_with_quotes
                    && !fault.is_in_unended_line;
                let is_alike = other.shape.names.len() == found.shape.names.len();
                if survey.fault.is_none() && is_alike && (quoting.quote.is_some() || are_strays) {
                    settled = Some((other, survey));
                    break;
                }
            }
            let Some(settled) = settled else { return Err(fault.report(&input(&found)?)) };
            (found, survey) = settled;
        }

        if settings.is_legacy.is_none() && survey.charset.first_invalid.is_some() {
            found.is_legacy = survey.charset.is_legacy(&file.open(cancel)?, found.coding)?;
        }
        let warn = |position: u64, warning: &str| {
            let line = line_at(&file.open(cancel)?, found.coding, position)?;
            file.monitor().warn(Warning::CsvRows, format_args!("{file}, line {line}: {warning}"));
            Ok::<_, Error>(())
        };
        if let Some(position) = survey.suspect_row.filter(|_| settings.quote.is_none()) {
            warn(
                position,
                "a quoted field spans lines that each look like a row; if they are rows, give read_csv quote => '', and if not, quote => '\"'",
            )?;
        }
        if let Some(position) = survey.total_row {
            warn(
                position,
                "the last row looks like a row of totals, and is read as data; read_csv(…, comment => 'Total') skips lines that start so",
            )?;
        }
        if survey.header_rows > 0 {
            file.monitor().warn(
                Warning::CsvRows,
                format_args!("{file} repeats its header among its rows; the repeats are skipped"),
            );
        }
        found.checkpoints = std::mem::take(&mut survey.checkpoints);
        Ok((found, survey))
    }
}
