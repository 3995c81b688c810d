//! Settling how each file is split, before its types are known.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::header::{Top, column_names};
use super::settings::CsvOptions;
use super::shape::{CsvShape, Inspected};
use super::skipped::Reason;
use super::sniff::sniff;
use super::split::{Delimiter, Dialect};
use super::survey::Survey;
use crate::error::{Error, Result};
use crate::source::file::{Files, SourceFile, each_file};
use crate::source::schema::MAX_COLUMNS;
use crate::source::text::{Sample, TextInput, line_at, shown};
use crate::task::Threads;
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
        let quoting = Dialect {
            delimiter: Delimiter::None,
            quote,
            escape: escape.filter(|&it| Some(it) != quote),
        };
        // A user who gives names most likely has a file that lacks them.
        let usual = self.settings.names.is_none();
        let mut found = each_file(files, threads, |file, cancel| {
            self.look(Sample::take(file, self.settings.overrides, cancel)?, quoting, None)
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
                let sample = Sample::read(&file.open(&threads.cancel)?, found.coding)?;
                *found = self.look(sample, quoting, Some(has_header))?;
            }
        }
        // One file that shows it, or several that start alike, speak for all.
        let is_sure = found.iter().any(|it| it.is_sure)
            || (!has_header && !usual)
            || (has_header && found.len() > 1 && found[0].first_row == found[1].first_row);
        if !is_sure {
            let (file, names) = (&files[0], &found[0].shape.header);
            let reading = match has_header {
                true => format!("as a header, {}, but may be data", shown(&names.join(&b", "[..]))),
                false => "as data, but may be a header".into(),
            };
            let cure = "give read_csv header => true or false";
            let warning = format_args!("the first row of {file} is read {reading}; {cure}");
            file.monitor().warn(Warning::CsvHeader, warning);
        }
        Ok(found)
    }

    fn look(
        &self,
        sample: Sample,
        quoting: Dialect,
        has_header: Option<bool>,
    ) -> Result<Inspected> {
        let (settings, file) = (self.settings, &sample.0.handle.file);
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
        let detected =
            sniffed.top == Top::Header || (sniffed.top == Top::Unsure && settings.names.is_none());
        let has_header = settings.header.or(has_header).unwrap_or(detected);
        let name = |cell: &Vec<u8>| match has_header {
            true => String::from_utf8_lossy(cell).trim_matches(['\u{feff}', '\u{a0}']).into(),
            false => String::new(),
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
            is_first_padded: sniffed.is_first_padded,
        };
        let mut shapes = self.shapes.lock();
        let shape = shapes.get(&shape).cloned().unwrap_or_else(|| Arc::new(shape));
        shapes.insert(Arc::clone(&shape));
        Ok(Inspected {
            shape,
            coding: sample.0.coding,
            is_encoding_open: settings.overrides.encoding.is_none()
                && sample.0.coding.encoding == encoding_rs::UTF_8
                && sample.lines().is_ascii(),
            top: sniffed.top,
            is_sure: sniffed.is_sure,
            first_row: xxhash_rust::xxh3::xxh3_64(&sniffed.first.join(&0)),
            has_header,
            lines_above: sniffed.lines_above,
            // Blank lines above data are left to the reader, since they may be rows.
            guessed_lines: if has_header || sniffed.has_titles { sniffed.guessed_lines } else { 0 },
            start: if has_header { sniffed.after_header } else { sniffed.start },
            checkpoints: Vec::new(),
        })
    }

    /// Surveys a file, and warns of what may be misread.
    pub fn survey(
        &self,
        file: &Arc<SourceFile>,
        found: &Inspected,
        threads: &Threads,
    ) -> Result<(Inspected, Survey)> {
        let (settings, open) = (self.settings, || file.open(&threads.cancel));
        let (mut found, mut survey) = self.settle_quotes(file, found.clone(), threads)?;
        if let Some((position, false)) = survey.beyond_ascii.filter(|_| found.is_encoding_open) {
            let coding =
                TextInput::open(&open()?, found.coding, position..u64::MAX)?.guess_coding();
            if coding != found.coding {
                let sample = Sample::read(&open()?, coding)?;
                let decoded = self.look(sample, found.shape.dialect, Some(found.has_header))?;
                (found, survey) = self.settle_quotes(file, decoded, threads)?;
            }
        }
        let warn = |position: u64, warning: &str| {
            let line = line_at(&open()?, found.coding, position)?;
            file.monitor().warn(Warning::CsvRows, format_args!("{file}, line {line}: {warning}"));
            Ok::<_, Error>(())
        };
        if let Some(position) = survey.suspect_row.filter(|_| settings.quote.is_none()) {
            let warning = match found.shape.dialect.quote {
                Some(_) => {
                    "a quoted field spans lines that each look like a row; if they are rows, give read_csv quote => '', and if not, quote => '\"'"
                }
                None => {
                    "a quote is a field by itself, so quotes are read as text; give read_csv quote => '' to confirm that, or quote => '\"'"
                }
            };
            warn(position, warning)?;
        }
        if let Some(position) = survey.total_row {
            warn(
                position,
                "the last row looks like a row of totals, and is read as data; read_csv(…, comment => 'Total') skips lines that start so",
            )?;
        }
        survey.skipped.count(Reason::Title, found.guessed_lines as u64, 0);
        found.checkpoints = std::mem::take(&mut survey.checkpoints);
        Ok((found, survey))
    }

    /// Where a file's quotes do not work as usual, it tries the other two habits.
    fn settle_quotes(
        &self,
        file: &Arc<SourceFile>,
        found: Inspected,
        threads: &Threads,
    ) -> Result<(Inspected, Survey)> {
        let (settings, open) = (self.settings, || file.open(&threads.cancel));
        let first = Survey::take(file, &found, settings, threads)?;
        if first.fault.is_none() && !first.has_lone_quotes {
            return Ok((found, first));
        }
        let usual = found.shape.dialect;
        let may_escape = settings.escape.is_none() && usual.quote.is_some();
        let others = [
            (Dialect { escape: Some(b'\\'), ..usual }, may_escape && !first.has_lone_quotes),
            (Dialect { quote: None, ..usual }, settings.quote.is_none() && usual.escape.is_none()),
        ];
        let is_cut_short = first.fault.as_ref().is_some_and(|fault| fault.is_in_unended_line);
        for (quoting, _) in others.into_iter().filter(|(_, is_open)| *is_open) {
            let sample = Sample::read(&open()?, found.coding)?;
            let other = self.look(sample, quoting, Some(found.has_header))?;
            let mut survey = Survey::take(file, &other, settings, threads)?;
            // Where quotes mostly enclose fields, they are meant, and the file has a fault.
            let are_strays = survey.fields_in_quotes * 2 < survey.fields_with_quotes
                && (!is_cut_short || first.has_lone_quotes);
            let is_alike = other.shape.names.len() == found.shape.names.len();
            if survey.fault.is_none() && is_alike && (quoting.quote.is_some() || are_strays) {
                // With no fault, the file could also be read with its quotes.
                survey.suspect_row =
                    survey.suspect_row.or(first.suspect_row.filter(|_| first.fault.is_none()));
                return Ok((other, survey));
            }
        }
        match &first.fault {
            Some(fault) => Err(fault.report(&TextInput::open(&open()?, found.coding, 0..0)?)),
            None => Ok((found, first)),
        }
    }
}
