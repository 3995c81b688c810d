//! The options of `read_csv`. `None` leaves a thing to be detected.

use super::split::Delimiter;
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
    "empty_rows",
    "decimal",
    "date_order",
    "date_format",
    "multiline",
    "encoding",
    "compression",
];

pub(super) struct CsvOptions {
    pub overrides: Overrides,
    pub delimiter: Option<Delimiter>,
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
    pub keeps_empty_rows: Option<bool>,
    pub mark: Option<DecimalMark>,
    pub day_first: Option<bool>,
    pub date_format: Option<String>,
    /// A quoted field may hold a line break.
    pub is_multiline: bool,
}

impl CsvOptions {
    pub fn new(options: Options) -> Result<Self> {
        const DELIMITERS: &str = "text of up to 16 bytes with no line end, or 'whitespace'";
        let skip_under_header = options.count("skip_under_header")?.unwrap_or(0);
        let settings = Self {
            overrides: Overrides::new(options)?,
            delimiter: options
                .get("delimiter", DELIMITERS, |it| Delimiter::parse(it.as_text()?))?,
            quote: options.mark("quote")?,
            escape: options.mark("escape")?,
            header: options.flag("header")?.or((skip_under_header > 0).then_some(true)),
            names: options.texts("names")?,
            types: options.types()?,
            skip: options.count("skip")?,
            skip_under_header,
            comment: options.text("comment")?.filter(|text| !text.is_empty()).map(Into::into),
            trim: options.flag("trim")?,
            null_values: options.texts("null_values")?,
            fills_short_rows: options.choice("short_rows", &[("error", false), ("null", true)])?
                == Some(true),
            keeps_empty_rows: options.choice("empty_rows", &[("skip", false), ("null", true)])?,
            mark: options
                .choice("decimal", &[(".", DecimalMark::Point), (",", DecimalMark::Comma)])?,
            day_first: options.choice("date_order", &[("dmy", true), ("mdy", false)])?,
            date_format: options.text("date_format")?.map(Into::into),
            is_multiline: options.flag("multiline")? != Some(false),
        };
        let marks = [settings.quote.unwrap_or(Some(b'"')), settings.escape.flatten()];
        let delimiter = settings.delimiter.filter(|it| *it != Delimiter::Whitespace);
        if delimiter.is_some_and(|it| it.bytes().iter().any(|&byte| marks.contains(&Some(byte)))) {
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
