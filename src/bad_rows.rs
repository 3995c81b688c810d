//! The rows that `on_error = 'skip'` leaves out, and how many it may.

use std::fmt;

use serde::Serialize;

use crate::error::Error;
use crate::value::Value;

/// A row that could not be parsed or decoded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BadRow {
    /// Its file, as the spec spells it, where that is known.
    pub file: Option<String>,
    /// Its number in that file, from 0.
    pub file_row: Option<u64>,
    /// What is wrong with it.
    pub reason: String,
}

/// The setting `max_errors`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MaxErrors {
    Rows(u64),
    Percent(f64),
}

impl MaxErrors {
    pub fn parse(value: &Value) -> Option<Self> {
        match value.as_text().and_then(|text| text.trim().strip_suffix('%')) {
            Some(percent) => {
                let percent = percent.trim().parse().ok();
                percent.filter(|it| (0.0..=100.0).contains(it)).map(Self::Percent)
            }
            None => value.as_int()?.try_into().ok().map(Self::Rows),
        }
    }

    /// How many of `rows` may be bad.
    pub fn of(self, rows: u64) -> u64 {
        match self {
            Self::Rows(most) => most,
            Self::Percent(percent) => (rows as f64 * percent / 100.0).ceil() as u64,
        }
    }

    /// `what` says how many are bad, and `example` why one is.
    pub fn passed(self, what: impl fmt::Display, example: impl fmt::Display) -> Error {
        let most = match self {
            Self::Rows(most) => most.to_string(),
            Self::Percent(percent) => format!("{percent}%"),
        };
        Error::data(format!("{what}, and max_errors is {most}; one is {example}"))
            .with_help("mend the data, or raise max_errors, as in 500 or '5%'")
    }
}
