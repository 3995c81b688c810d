//! Reading JSON that is held as text.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, ListBuilder, StringArray, StringBuilder};
use arrow::datatypes::DataType;
use serde_json::value::RawValue;

use super::json_path::{JsonPath, items, members};
use super::text::{check_text, texts};
use crate::error::{Error, Result};
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::signature::{Parameter, Takes, Timing, parameter};
use crate::functions::site::CallSite;
use crate::functions::{keys, lists};

const JSON: Parameter =
    parameter("json", Takes::Expression, "Text. If it is not JSON, that is an error.");
const AT_PATH: &[Parameter] = &[
    JSON,
    parameter(
        "path",
        Takes::Default("'$'"),
        "A key, an index from 0, or steps such as `$.tags[0]`.",
    )
    .quoted(),
];

pub(crate) const EXTRACT: Definition = Definition {
    name: "json_extract",
    timing: Timing::Once,
    parameters: AT_PATH,
    about: "The value at a path as JSON, with no spaces, or null if there is none. `json -> path` is the same.\n\n\
            A path with `[*]` gives a list, with an item for each value that it finds.",
    example: "SELECT ('{\"a\": {\"b\": [5, 6]}}' -> 'a' -> '$.b[1]')::INT AS b;\n-- b: [6]",
    build: |site| JsonReader::build(site, Wanted::Json),
};

pub(crate) const EXTRACT_STRING: Definition = Definition {
    name: "json_extract_string",
    timing: Timing::Once,
    parameters: AT_PATH,
    about: "As `json_extract`, but text loses its quotes and `null` is null. `json ->> path` is the same.",
    example: "SELECT '{\"kind\": \"buy\"}' ->> 'kind' = 'buy' AS bought;\n-- bought: [1]",
    build: |site| JsonReader::build(site, Wanted::Text),
};

/// As that, but null for an object or an array.
pub(crate) const SCALAR: Definition = Definition {
    name: "__json_scalar",
    about: "",
    example: "",
    build: |site| JsonReader::build(site, Wanted::Scalar),
    ..EXTRACT_STRING
};

pub(crate) const ARRAY_LENGTH: Definition = Definition {
    name: "json_array_length",
    timing: Timing::Once,
    parameters: AT_PATH,
    about: "How many items the array at a path has. It is 0 for any other value.",
    example: "SELECT json_array_length('{\"a\": [5, 6]}', 'a') AS n;\n-- n: [2]",
    build: |site| JsonReader::build(site, Wanted::Length),
};

pub(crate) const KEYS: Definition = Definition {
    name: "json_keys",
    timing: Timing::Once,
    parameters: AT_PATH,
    about: "A list of the keys of the object at a path. It is empty for any other value.",
    example: "SELECT len(json_keys('{\"a\": 1, \"b\": 2}')) AS n;\n-- n: [2]",
    build: |site| JsonReader::build(site, Wanted::Keys),
};

pub(crate) const VALID: Definition = Definition {
    name: "json_valid",
    timing: Timing::Once,
    parameters: &[parameter("json", Takes::Expression, "Text.")],
    about: "Whether the text is JSON.",
    example: "SELECT json_valid('{\"a\": ') AS ok;\n-- ok: [0]",
    build: |site| JsonReader::build(site, Wanted::Validity),
};

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Json,
    Text,
    Scalar,
    Length,
    Keys,
    Validity,
}

struct JsonReader {
    path: JsonPath,
    wanted: Wanted,
}

impl JsonReader {
    fn build(site: &mut CallSite, wanted: Wanted) -> Result<Arc<dyn Kernel>> {
        let path = JsonPath::new(site.constants.get("path").unwrap_or(&"$".into()))?;
        if path.finds_several() && matches!(wanted, Wanted::Length | Wanted::Keys) {
            return Err(Error::spec("it takes the path of one value, with no [*]"));
        }
        Ok(Arc::new(Self { path, wanted }))
    }

    fn text<'a>(&self, value: &'a RawValue) -> serde_json::Result<Option<Cow<'a, str>>> {
        Ok(match (self.wanted, value.get().as_bytes()[0]) {
            (Wanted::Scalar, b'{' | b'[') | (Wanted::Text | Wanted::Scalar, b'n') => None,
            (Wanted::Text | Wanted::Scalar, b'"') => {
                Some(serde_json::from_str::<String>(value.get())?.into())
            }
            (_, b'{' | b'[') => Some(without_spaces(value.get()).into()),
            _ => Some(value.get().into()),
        })
    }

    /// `read` takes what the path finds in a row.
    fn each<'a, T>(
        &self,
        texts: &'a StringArray,
        read: impl Fn(Vec<&'a RawValue>) -> serde_json::Result<Option<T>>,
    ) -> Result<Vec<Option<T>>> {
        let of_row = |(row, json): (usize, Option<&'a str>)| {
            json.map_or(Ok(None), |json| self.path.find(json).and_then(&read)).map_err(|cause| {
                Error::data(format!("{} is not JSON: {cause}", keys::show(texts, row)))
                    .with_help("filter such rows out with json_valid")
            })
        };
        texts.iter().enumerate().map(of_row).collect()
    }
}

fn without_spaces(json: &str) -> String {
    let (mut is_in_text, mut is_escaped) = (false, false);
    let is_kept = |&c: &char| {
        is_in_text ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_in_text || !c.is_ascii_whitespace()
    };
    json.chars().filter(is_kept).collect()
}

impl Kernel for JsonReader {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        check_text(&arguments[0]).map_err(|error| match arguments[0] {
            DataType::Struct(_) => {
                error.with_help("the file's reader has parsed it already: write column.field")
            }
            _ => error,
        })?;
        Ok(match self.wanted {
            Wanted::Length => DataType::Int64,
            Wanted::Validity => DataType::Boolean,
            wanted if wanted == Wanted::Keys || self.path.finds_several() => {
                DataType::List(lists::item(DataType::Utf8))
            }
            _ => DataType::Utf8,
        })
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let texts = &texts(&arguments[0])?;
        let starts = |value: &RawValue, bracket| value.get().starts_with(bracket);
        let lists = match self.wanted {
            Wanted::Validity => {
                let is_valid = |json: Option<&str>| Some(self.path.find(json?).is_ok());
                return Ok(Arc::new(BooleanArray::from_iter(texts.iter().map(is_valid))));
            }
            Wanted::Length => {
                let length = |it| {
                    if starts(it, '[') { items(it).map(|all| all.len() as i64) } else { Ok(0) }
                };
                let lengths =
                    self.each(texts, |found| found.first().copied().map(length).transpose())?;
                return Ok(Arc::new(Int64Array::from(lengths)));
            }
            Wanted::Keys => {
                let keys = |it| {
                    let all = if starts(it, '{') { members(it)? } else { Vec::new() };
                    Ok(all.into_iter().map(|it| Some(it.0.into())).collect())
                };
                self.each(texts, |found| found.first().copied().map(keys).transpose())?
            }
            _ if self.path.finds_several() => self.each(texts, |found| {
                found.into_iter().map(|it| self.text(it)).collect::<Result<Vec<_>, _>>().map(Some)
            })?,
            _ => {
                let values =
                    self.each(texts, |found| found.first().map_or(Ok(None), |it| self.text(it)))?;
                return Ok(Arc::new(StringArray::from_iter(values)));
            }
        };
        let mut builder = ListBuilder::new(StringBuilder::new());
        lists.into_iter().for_each(|list| builder.append_option(list));
        Ok(Arc::new(builder.finish()))
    }
}
