//! What the inspection of a CSV file finds.

use std::sync::Arc;

use super::settings::CsvOptions;
use super::sniff::Top;
use super::split::Dialect;
use crate::source::text::Coding;

/// What files that are written alike have in common.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct CsvShape {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// As it is written. Empty if there is none.
    pub header: Vec<Vec<u8>>,
    pub most_fields: usize,
    pub is_padded: bool,
}

impl CsvShape {
    pub fn undeclared(&self, settings: &CsvOptions) -> Vec<usize> {
        (0..self.names.len())
            .filter(|&at| settings.types.of(at, &self.names[at]).is_none())
            .collect()
    }
}

#[derive(Clone)]
pub(super) struct Inspected {
    pub shape: Arc<CsvShape>,
    pub coding: Coding,
    pub is_legacy: bool,
    pub top: Top,
    /// A hash of the first row.
    pub first_row: u64,
    pub has_header: bool,
    pub title_lines: usize,
    /// Where in the text the rows start.
    pub start: u64,
    pub checkpoints: Vec<u64>,
}

impl Inspected {
    pub fn describe(&self) -> String {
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
