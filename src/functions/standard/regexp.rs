//! Taking text apart by a regular expression.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, StringArray, StringBuilder};
use arrow::datatypes::DataType;
use regex::Regex;

use super::text::{check_text, texts};
use crate::error::{Error, Result};
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::lists;
use crate::functions::signature::{Parameter, Takes, Timing, parameter};
use crate::functions::site::CallSite;

const TEXT: Parameter = parameter("text", Takes::Expression, "What is searched.");
const PATTERN: Parameter = parameter(
    "pattern",
    Takes::Constant,
    "As the [regex](https://docs.rs/regex/latest/regex/#syntax) crate reads it.",
)
.quoted();
const GROUP: Parameter = parameter(
    "group",
    Takes::Default("0"),
    "The number of a group in brackets, or 0 for the whole match.",
);

pub(crate) const EXTRACT: Definition = Definition {
    name: "regexp_extract",
    timing: Timing::Once,
    parameters: &[TEXT, PATTERN, GROUP],
    about: "The first match, or empty text if there is none.",
    example: "SELECT regexp_extract('size=42;', 'size=(\\d+)', 1)::INT AS size;\n-- size: [42]",
    build: |site| Regexp::build(site, RegexpOutput::First),
};

pub(crate) const EXTRACT_ALL: Definition = Definition {
    name: "regexp_extract_all",
    timing: Timing::Once,
    parameters: &[TEXT, PATTERN, GROUP],
    about: "A list of all the matches.",
    example: "SELECT regexp_extract_all('3 of 12', '\\d+')::INT[] AS n;\n-- n: [[3, 12]]",
    build: |site| Regexp::build(site, RegexpOutput::All),
};

pub(crate) const SPLIT: Definition = Definition {
    name: "regexp_split_to_array",
    timing: Timing::Once,
    parameters: &[
        TEXT,
        PATTERN,
        parameter("literal", Takes::Default("false"), "Takes the pattern as plain text."),
    ],
    about: "A list of the parts between the matches. An empty pattern gives the characters.",
    example: "SELECT regexp_split_to_array('1, 2;3', '[,;] ?')::INT[] AS n;\n-- n: [[1, 2, 3]]",
    build: |site| Regexp::build(site, RegexpOutput::Between),
};

#[derive(Clone, Copy, PartialEq)]
enum RegexpOutput {
    First,
    All,
    Between,
}

struct Regexp {
    regex: Regex,
    group: usize,
    taken: RegexpOutput,
}

impl Regexp {
    fn build(site: &mut CallSite, taken: RegexpOutput) -> Result<Arc<dyn Kernel>> {
        let mut pattern = site.get("pattern", "text", |it| it.as_text().map(String::from))?;
        if site.has("literal") && site.flag("literal")? {
            pattern = regex::escape(&pattern);
        }
        let regex = Regex::new(&pattern).map_err(|cause| {
            let cause = cause.to_string();
            let reason = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Error::spec(format!("the pattern is wrong: {reason}"))
        })?;
        let groups = 0..=regex.captures_len() as u64 - 1;
        let group = if site.has("group") { site.count("group", groups)? as usize } else { 0 };
        Ok(Arc::new(Self { regex, group, taken }))
    }

    fn parts<'a>(&'a self, text: &'a str) -> Box<dyn Iterator<Item = Option<&'a str>> + 'a> {
        match (self.taken, self.group) {
            (RegexpOutput::Between, _) if self.regex.as_str().is_empty() => {
                Box::new(text.split_inclusive(|_| true).map(Some))
            }
            (RegexpOutput::Between, _) if text.is_empty() => Box::new([Some(text)].into_iter()),
            (RegexpOutput::Between, _) => Box::new(self.regex.split(text).map(Some)),
            (_, 0) => Box::new(self.regex.find_iter(text).map(|it| Some(it.as_str()))),
            (_, group) => Box::new(
                self.regex.captures_iter(text).map(move |it| Some(it.get(group)?.as_str())),
            ),
        }
    }
}

impl Kernel for Regexp {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        check_text(&arguments[0])?;
        Ok(if self.taken == RegexpOutput::First {
            DataType::Utf8
        } else {
            DataType::List(lists::item(DataType::Utf8))
        })
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let texts = texts(&arguments[0])?;
        if self.taken == RegexpOutput::First {
            let first = |text| self.parts(text).next().flatten().unwrap_or_default();
            return Ok(Arc::new(StringArray::from_iter(texts.iter().map(|text| text.map(first)))));
        }
        let mut lists = ListBuilder::new(StringBuilder::new());
        texts.iter().for_each(|text| lists.append_option(text.map(|text| self.parts(text))));
        Ok(Arc::new(lists.finish()))
    }
}
