//! The options of `read_csv`. `None` leaves a thing to be detected.

use std::sync::Arc;

use encoding_rs::WINDOWS_1252;

use crate::error::{Error, Result};
use crate::source::cells::DecimalMark;
use crate::source::options::{Declared, Options};
use crate::source::text::Overrides;

pub(in crate::source) const OPTIONS: &[&str] = &[
    "delimiter",
    "quote",
    "escape",
    "header",
    "names",
    "types",
    "skip",
    "skip_under_header",
    "comment",
    "trim",
    "null_values",
    "short_rows",
    "decimal",
    "date_order",
    "date_format",
    "multiline",
    "encoding",
    "compression",
];

pub(super) struct CsvOptions {
    pub overrides: Overrides,
    /// Whether the text is in Windows-1252, which is split as it is and converted field by field.
    pub is_legacy: Option<bool>,
    pub delimiter: Option<Option<u8>>,
    pub quote: Option<Option<u8>>,
    pub escape: Option<Option<u8>>,
    pub header: Option<bool>,
    pub names: Option<Vec<String>>,
    pub types: Declared,
    pub skip: Option<usize>,
    pub skip_under_header: usize,
    pub comment: Option<String>,
    pub trim: Option<bool>,
    pub null_values: Option<Vec<String>>,
    pub fills_short_rows: bool,
    pub mark: Option<DecimalMark>,
    pub day_first: Option<bool>,
    pub date_format: Option<Arc<str>>,
    /// A quoted field may hold a line break.
    pub is_multiline: bool,
}

impl CsvOptions {
    pub fn new(options: Options) -> Result<Self> {
        let mut overrides = Overrides::new(options)?;
        let is_legacy = overrides.encoding.map(|encoding| encoding == WINDOWS_1252);
        if is_legacy == Some(true) {
            overrides.encoding = Some(encoding_rs::UTF_8);
        }
        let settings = Self {
            overrides,
            is_legacy,
            delimiter: options.mark("delimiter")?,
            quote: options.mark("quote")?,
            escape: options.mark("escape")?,
            header: options.flag("header")?,
            names: options.texts("names")?,
            types: options.types()?,
            skip: options.count("skip")?,
            skip_under_header: options.count("skip_under_header")?.unwrap_or(0),
            comment: options.text("comment")?.filter(|text| !text.is_empty()).map(Into::into),
            trim: options.flag("trim")?,
            null_values: options.texts("null_values")?,
            fills_short_rows: options.choice("short_rows", &[("error", false), ("null", true)])?
                == Some(true),
            mark: options
                .choice("decimal", &[(".", DecimalMark::Point), (",", DecimalMark::Comma)])?,
            day_first: options.choice("date_order", &[("dmy", true), ("mdy", false)])?,
            date_format: options.text("date_format")?.map(Into::into),
            is_multiline: options.flag("multiline")? != Some(false),
        };
        let marks = [settings.quote.unwrap_or(Some(b'"')), settings.escape.flatten()];
        if settings
            .delimiter
            .is_some_and(|delimiter| delimiter.is_some() && marks.contains(&delimiter))
        {
            return Err(Error::spec("the delimiter must differ from the quote and the escape"));
        }
        if let Some(format) = &settings.date_format
            && chrono::format::StrftimeItems::new(format).parse().is_err()
        {
            return Err(Error::spec(format!("date_format cannot take '{format}'"))
                .with_help("write it as for strftime, as in '%d/%m/%y %H:%M'"));
        }
        Ok(settings)
    }

    /// Whether the user listed this value as a null.
    #[inline]
    pub fn is_null(&self, value: &[u8]) -> bool {
        self.null_values.iter().flatten().any(|null| null.as_bytes() == value.trim_ascii())
    }

    #[inline]
    pub fn is_comment(&self, line: &[u8]) -> bool {
        self.comment.as_ref().is_some_and(|start| line.starts_with(start.as_bytes()))
    }
}
