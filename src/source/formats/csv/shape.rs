//! What the inspection of a CSV file finds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::header::Top;
use super::settings::CsvOptions;
use super::split::Dialect;
use crate::source::text::Coding;

/// How much of a file shows the spelling of columns whose types are declared.
pub(super) const START_BYTES: u64 = 256 * 1024;

/// What files that are written alike have in common.
#[derive(Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) struct CsvShape {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// As it is written. Empty if there is none.
    pub header: Vec<Vec<u8>>,
    pub most_fields: usize,
    pub is_padded: bool,
    pub is_first_padded: bool,
}

impl CsvShape {
    pub fn undeclared(&self, settings: &CsvOptions) -> Vec<usize> {
        (0..self.names.len())
            .filter(|&at| settings.types.of(at, &self.names[at]).is_none())
            .collect()
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Inspected {
    #[serde(with = "crate::wire::shared")]
    pub shape: Arc<CsvShape>,
    pub coding: Coding,
    /// Its start is ASCII and no encoding is named, so a later line settles the encoding.
    pub is_encoding_open: bool,
    pub top: Top,
    pub is_sure: bool,
    /// A hash of the first row.
    pub first_row: u64,
    pub has_header: bool,
    /// The lines above the table, and those of them that no option skips.
    pub lines_above: usize,
    pub guessed_lines: usize,
    /// Where in the text the rows start.
    pub start: u64,
    pub checkpoints: Vec<u64>,
}

impl Inspected {
    pub fn describe(&self) -> String {
        let mark = |mark: &[u8]| match String::from_utf8_lossy(mark).replace('\t', "\\t") {
            mark if mark.is_empty() => "none".into(),
            mark => format!("'{mark}'"),
        };
        let Dialect { delimiter, quote, escape } = self.shape.dialect;
        let (delimiter, quote) = (mark(delimiter.bytes()), mark(quote.as_slice()));
        let mut note = format!("CSV, delimiter {delimiter}, quote {quote}");
        if escape.is_some() {
            note += &format!(", escape {}", mark(escape.as_slice()));
        }
        note += if self.has_header { ", header" } else { ", no header" };
        if self.lines_above > 0 {
            note += &format!(", skip {}", self.lines_above);
        }
        format!("{note}, {}", self.coding.describe())
    }

    /// Up to here the survey splits every row. Later ones may be seen only by the reader.
    pub fn surveyed_end(&self, settings: &CsvOptions) -> u64 {
        if self.shape.undeclared(settings).is_empty() { self.start + START_BYTES } else { u64::MAX }
    }
}
