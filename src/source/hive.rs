//! Columns from folders named `key=value`.

use std::collections::BTreeMap;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Fields};

use super::cells::{Cells, Evidence, Style};
use super::file::{Files, SourceFile};
use super::options::Declared;
use crate::error::{Error, Result};

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// The partition columns, in the order of their folders, but for those that the files hold too.
pub(super) fn fields(files: &Files, stored: &Fields, declared: &Declared) -> Vec<Field> {
    let mut keys = BTreeMap::<String, (usize, Evidence)>::new();
    for file in files {
        for (depth, (key, value)) in pairs(&file.table_name()).enumerate() {
            let (least_depth, evidence) = keys.entry(key).or_insert((depth, Evidence::default()));
            *least_depth = depth.min(*least_depth);
            if let Some(value) = value {
                evidence.see(value.as_bytes());
            }
        }
    }
    keys.retain(|key, _| !stored.iter().any(|field| field.name().eq_ignore_ascii_case(key)));
    let mut keys: Vec<_> = keys.into_iter().collect();
    keys.sort_by_key(|(_, (depth, _))| *depth);
    let field = |(key, (_, evidence)): (String, (usize, Evidence))| {
        let data_type = declared.named(&key).cloned().unwrap_or_else(|| evidence.strict_type());
        Field::new(key, data_type, true)
    };
    keys.into_iter().map(field).collect()
}

/// The value of one partition column for `file`, as an array of one row.
pub(super) fn value(file: &SourceFile, field: &Field) -> Result<ArrayRef> {
    let name = file.table_name();
    let value = pairs(&name).filter(|(key, _)| key == field.name()).last().and_then(|pair| pair.1);
    let data_type: &DataType = field.data_type();
    let mut cells = Cells::new(data_type, Style::default())?;
    match value {
        None => cells.push_null(),
        Some(value) if cells.push(value.as_bytes()) => {}
        Some(value) => {
            let key = field.name();
            return Err(Error::data(format!(
                "{key}={value} in {file} cannot be read as {data_type}"
            )));
        }
    }
    cells.finish()
}

fn pairs(name: &str) -> impl Iterator<Item = (String, Option<String>)> {
    let folders = name.rsplit_once('/').map_or("", |(folders, _)| folders);
    let pairs = folders.split('/').filter_map(|folder| folder.split_once('='));
    pairs.filter(|(key, _)| !key.is_empty()).map(|(key, value)| {
        (unescape(key), (value != NULL && !value.is_empty()).then(|| unescape(value)))
    })
}

fn unescape(text: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
    decoded.map_or_else(|_| text.to_owned(), |decoded| decoded.into_owned())
}
