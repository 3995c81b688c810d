//! DuckDB's names for the functions that read files, and for their options.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::value::Value;

const FUNCTIONS: &[(&str, &str)] = &[
    ("read_csv_auto", "read_csv"),
    ("read_json_auto", "read_json"),
    ("read_ndjson", "read_json"),
    ("read_ndjson_auto", "read_json"),
    ("parquet_scan", "read_parquet"),
    ("delta_scan", "read_delta"),
];

const OPTIONS: &[(&str, &str)] = &[
    ("delim", "delimiter"),
    ("sep", "delimiter"),
    ("nullstr", "null_values"),
    ("dateformat", "date_format"),
    ("decimal_separator", "decimal"),
    ("column_names", "names"),
    ("column_types", "types"),
    ("dtypes", "types"),
    ("hive_partitioning", "hive"),
];

pub(super) fn function(name: &str) -> &str {
    FUNCTIONS.iter().find(|it| it.0 == name).map_or(name, |it| it.1)
}

pub(super) fn translate(
    function: &str,
    given: BTreeMap<String, Value>,
) -> Result<BTreeMap<String, Value>> {
    let mut ours = BTreeMap::new();
    for (name, value) in given {
        for (name, value) in one(function, &name, value)? {
            if ours.insert(name.to_owned(), value).is_some() {
                return Err(Error::spec(format!("{function} is given \"{name}\" twice")));
            }
        }
    }
    Ok(ours)
}

fn one<'a>(function: &str, name: &'a str, value: Value) -> Result<Vec<(&'a str, Value)>> {
    let is_on = value.as_bool() == Some(true);
    Ok(match (function, name, &value) {
        // Files are always matched by name, and types inferred from all rows.
        (_, "union_by_name" | "auto_detect" | "sample_size", _) => Vec::new(),
        (_, "all_varchar", _) => Vec::from_iter(is_on.then(|| ("types", "TEXT".into()))),
        (_, "null_padding", _) => Vec::from_iter(is_on.then(|| ("short_rows", "null".into()))),
        (_, "ignore_errors", _) if is_on => {
            return Err(Error::spec("ignore_errors is a setting here").with_help(
                "write SET loader.on_error = 'skip', which counts and lists the bad rows",
            ));
        }
        (_, "ignore_errors", _) => Vec::new(),
        ("read_csv", "columns", Value::Struct(columns)) => {
            let names = Vec::from_iter(columns.iter().map(|it| it.0.clone()));
            vec![("names", names.into()), ("types", value)]
        }
        ("read_json", "columns", _) => vec![("types", value)],
        ("read_json", "format", Value::Text(format)) => match format.as_str() {
            "auto" => Vec::new(),
            "newline_delimited" | "nd" => vec![(name, "lines".into())],
            "unstructured" => vec![(name, "values".into())],
            _ => vec![(name, value)],
        },
        _ => vec![(OPTIONS.iter().find(|it| it.0 == name).map_or(name, |it| it.1), value)],
    })
}
