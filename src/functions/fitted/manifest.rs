//! Fitted state as a folder of JSON and Parquet. `docs/fitted.md` describes the format.

use std::collections::BTreeMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Float64Type, Int64Type};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

pub(super) const MANIFEST: &str = "fitted.json";
pub(super) const FORMAT: &str = "sql-loader-fitted";
pub(super) const VERSION: u32 = 2;

#[derive(Deserialize, Serialize)]
pub(super) struct FittedManifest<States> {
    pub format: String,
    pub version: u32,
    /// The revision of results that it was learned under.
    #[serde(default)]
    pub revision: u32,
    /// The columns that each `stack(COLUMNS(…))` stood for, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<Vec<String>>,
    /// The name and type of each column of each table, by how the spec spells that.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, Vec<[String; 2]>>,
    /// The files of the state before this one, which stay for those who are still loading it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<String>,
    pub states: States,
}

/// Floats stay text until they are parsed here, since serde_json may miss the last bit.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct SavedState {
    pub function: String,
    #[serde(default)]
    pub arguments: BTreeMap<String, serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_unit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksum: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deviation: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundaries: Option<Vec<Box<RawValue>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub null_count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub null_sum: Option<Box<RawValue>>,
}

/// `rows` are keys, with their counts and maybe their sums. Counts matter only beside those.
pub(super) fn add_to_checksum(checksum: &mut Xxh3, rows: &RecordBatch) {
    let counts = rows.column(1).as_primitive::<Int64Type>();
    let sums = rows.columns().get(2).and_then(|sums| sums.as_primitive_opt::<Float64Type>());
    for (row, key) in rows.column(0).as_binary::<i32>().iter().flatten().enumerate() {
        checksum.update(&(key.len() as u64).to_le_bytes());
        checksum.update(key);
        if let Some(sums) = sums {
            checksum.update(
                [counts.value(row).to_le_bytes(), sums.value(row).to_le_bytes()].as_flattened(),
            );
        }
    }
}

/// Whether a manifest's `file` names one in its own folder, and only one.
pub(super) fn is_plain_name(file: &str) -> bool {
    !file.contains(['/', ':', '*']) && file.ends_with(".parquet")
}

/// Stays inside the folder, and apart from any other name even where letter case is ignored.
pub(super) fn file_name(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');
    const MAX_STEM: usize = 100;
    let mut stem = utf8_percent_encode(name, ESCAPED).to_string().to_lowercase().replace('%', "-");
    stem.truncate(MAX_STEM);
    // Readers of a folder skip a name that starts with an underscore.
    match stem == name && !stem.starts_with('_') {
        true => format!("{stem}.parquet"),
        false => format!("x{stem}-{:016x}.parquet", xxh3_64(name.as_bytes())),
    }
}
