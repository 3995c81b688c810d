//! Reads the places of `skip_rows`.

use std::io::Read;
use std::path::Path;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt64Type};
use arrow::util::display::array_value_to_string;
use datafusion::logical_expr::execution_props::ExecutionProps;

use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::source::{FileTable, Partitioning, Request, RowFilter, SourceContext, Table};
use crate::spec::SkipList;
use crate::task::TaskContext;

const WHAT: &str = "the places of skip_rows";
const HELP: &str =
    "give whole numbers from 0, one to a line, or a table with a column \"row\", as trace gives";

pub(super) struct SkipPlaces {
    /// Each once.
    pub sorted: Vec<u64>,
    memory: Reservation,
}

impl SkipPlaces {
    pub fn read(list: &SkipList, context: &TaskContext) -> Result<Self> {
        let mut places = Self { sorted: Vec::new(), memory: context.pool.nothing(Kind::Shuffle) };
        match list {
            SkipList::Places(given) => places.extend(given)?,
            SkipList::File(path, base) => match numbers_in(&base.join(path), context)? {
                Some(found) => places.extend(&found)?,
                None => {
                    places.read_table(path, base, context).map_err(|it| it.within("skip_rows"))?
                }
            },
        }
        places.sorted.sort_unstable();
        places.sorted.dedup();
        Ok(places)
    }

    fn extend(&mut self, places: &[u64]) -> Result<()> {
        self.memory.grow(2 * size_of_val(places), WHAT)?;
        self.sorted.extend(places);
        Ok(())
    }

    fn read_table(&mut self, path: &str, base: &Path, context: &TaskContext) -> Result<()> {
        let (paths, options) = (vec![path.into()], Default::default());
        let request = Request { function: None, paths, options, base: base.into() };
        let source = SourceContext::of(context);
        let table = FileTable::open(&request, &source, &context.threads(1))?;
        let schema = table.schema();
        // A trace's other numbers are no places.
        let is_other = |name: &str| ["file_row", "sequence"].contains(&name);
        let only = matches!(&schema.fields()[..], [one] if !is_other(one.name())).then_some(0);
        let named = schema.fields().iter().position(|it| it.name().eq_ignore_ascii_case("row"));
        let column = schema.index_of("row").ok().or(named).or(only).ok_or_else(|| {
            Error::setting(format!("'{path}' has no column \"row\"")).with_help(HELP)
        })?;
        let filter = RowFilter { conditions: &[], props: &ExecutionProps::new() };
        let scan = table.scan(
            &[column],
            filter,
            Partitioning::Whole { stored_bytes: context.tuning.partition_bytes },
        )?;
        for partition in 0..scan.partitions() {
            for batch in scan.open(partition, &context.cancel)? {
                let places = as_places(batch?.column(0)).map_err(|value| {
                    Error::setting(format!("'{path}' has {value}, which is no place"))
                        .with_help(HELP)
                })?;
                self.extend(places.as_primitive::<UInt64Type>().values())?;
            }
        }
        Ok(())
    }
}

/// The error shows the value that is most likely to be the cause.
fn as_places(column: &ArrayRef) -> Result<ArrayRef, String> {
    let places = cast(column, &DataType::UInt64).map_err(|_| column.data_type().to_string())?;
    let is_exact = column.data_type().is_integer() || column.data_type().is_string();
    match (0..places.len()).find(|&row| places.is_null(row)) {
        None if is_exact || column.is_empty() => Ok(places),
        Some(row) if column.is_null(row) => Err("an empty value".into()),
        Some(row) => {
            let value = array_value_to_string(column, row).unwrap_or_default();
            Err(format!("{:?}", format!("{value:.60}")))
        }
        // A spreadsheet rounds the digits of a large number away.
        None => Err(format!("numbers of the type {}", column.data_type())),
    }
}

/// `None` unless `path` is a local file of nothing but places.
fn numbers_in(path: &Path, context: &TaskContext) -> Result<Option<Vec<u64>>> {
    const START_BYTES: u64 = 256;
    let read = |most: u64| {
        let mut bytes = Vec::new();
        std::fs::File::open(path).and_then(|file| file.take(most).read_to_end(&mut bytes)).ok()?;
        SkipList::places_in(&encoding_rs::UTF_8.decode(&bytes).0)
    };
    let Some(bytes) = read(START_BYTES).and(path.metadata().ok()).map(|it| it.len()) else {
        return Ok(None);
    };
    let _memory = context.pool.reserve(Kind::Readers, (bytes as usize).saturating_mul(4), WHAT)?;
    Ok(read(bytes))
}
