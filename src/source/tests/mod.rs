//! Promises of the readers that a query cannot see: the sizes of batches, and partitions that add
//! up.

mod fuzz;
mod samples;

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, ListArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;
use datafusion::logical_expr::execution_props::ExecutionProps;
use parquet::basic::Encoding;
use parquet::file::properties::WriterProperties;
use proptest::prelude::*;

use super::{FileTable, Partitioning, Request, RowFilter, Scan, SourceContext, Table};
use crate::error::Result;
use crate::memory::{Fault, MIB, Pool, Spill};
use crate::monitor::Monitor;
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, decoded_batch_bytes};
use crate::task::{CancelToken, Threads};
use crate::value::Value;
use samples::{parquet_bytes, properties, random_table};

const WHOLE: Partitioning = Partitioning::Whole { stored_bytes: 32 * MIB };

fn context(limit_bytes: usize, partition_bytes: usize) -> SourceContext {
    let never = || Fault::on_call(0, &Monitor::default());
    let spill = Spill::new(Some(std::env::temp_dir()), None, never());
    SourceContext {
        pool: Pool::new(limit_bytes, None, never(), spill),
        monitor: Monitor::default(),
        partition_bytes,
        choice: Default::default(),
        inspections: Default::default(),
    }
}

fn scan_all(
    request: &Request,
    partitioning: Partitioning,
    context: &SourceContext,
) -> Result<Box<dyn Scan>> {
    let threads =
        Threads { count: 2, pool: Arc::clone(&context.pool), cancel: CancelToken::default() };
    let table = FileTable::open(request, context, &threads)?;
    let no_filter = RowFilter { conditions: &[], props: &ExecutionProps::new() };
    table.scan(&Vec::from_iter(0..table.schema().fields().len()), no_filter, partitioning)
}

fn request(path: &Path, options: &[(&str, Value)]) -> Request {
    Request {
        function: None,
        paths: vec![path.to_str().unwrap().into()],
        options: options.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
        base: "/".into(),
    }
}

/// Gives each batch of the table to `each`, and says how many partitions there were.
fn visit(
    request: &Request,
    partitioning: Partitioning,
    context: &SourceContext,
    mut each: impl FnMut(RecordBatch),
) -> Result<usize> {
    let scan = scan_all(request, partitioning, context)?;
    for partition in 0..scan.partitions() {
        for batch in scan.open(partition, &CancelToken::default())? {
            each(batch?);
        }
    }
    Ok(scan.partitions())
}

/// The table of a file with these contents, and its number of partitions.
fn read(
    name: &str,
    contents: &[u8],
    options: &[(&str, Value)],
    partitioning: Partitioning,
    context: &SourceContext,
) -> (RecordBatch, usize) {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(name), contents).unwrap();
    let mut batches = Vec::new();
    let partitions =
        visit(&request(&dir.path().join(name), options), partitioning, context, |batch| {
            batches.push(batch)
        })
        .unwrap();
    assert_eq!(context.pool.free_bytes(), context.pool.budget().pool_bytes);
    for batch in &batches {
        let bytes = decoded_batch_bytes(batch, 0..batch.num_rows());
        assert!(
            batch.num_rows() <= CHUNK_ROWS && (bytes <= 2 * CHUNK_BYTES || batch.num_rows() == 1)
        );
    }
    (concat_batches(batches[0].schema_ref(), &batches).unwrap(), partitions)
}

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn parquet_gives_what_was_written_however_it_is_cut(
        seed: u64,
        rows in 1..3000usize,
        slice in 2000..60_000usize,
    ) {
        let table = random_table(seed, rows);
        let file = parquet_bytes(&table, properties(seed));
        for partitioning in [WHOLE, Partitioning::Slices { decoded_bytes: slice }] {
            let (read, _) = read("t.parquet", &file, &[], partitioning, &context(256 * MIB, MIB));
            prop_assert_eq!(read.columns(), table.columns());
        }
    }

    /// The values are full of what looks like the end of a row, and stretches are a few rows long.
    #[test]
    fn csv_is_cut_only_between_rows(
        values in prop::collection::vec("[a,\"\n\r ;é]{0,12}(\n7,x\n)?", 40..200),
        line_end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
        partition_bytes in 40..400usize,
        is_declared: bool,
    ) {
        let rows = values
            .iter()
            .enumerate()
            .map(|(id, value)| format!("{id},\"w{}\"{line_end}", value.replace('"', "\"\"")));
        let file = format!("id,text{line_end}{}", rows.collect::<String>());
        let types = [("types", vec!["BIGINT", "TEXT"].into())];
        let partitioning = Partitioning::Whole { stored_bytes: partition_bytes };
        let (read, partitions) = read(
            "t.csv",
            file.as_bytes(),
            &types[..usize::from(is_declared)],
            partitioning,
            &context(256 * MIB, partition_bytes),
        );
        let expected: [ArrayRef; 2] = [
            Arc::new(Int64Array::from_iter_values(0..values.len() as i64)),
            Arc::new(arrow::array::StringArray::from_iter_values(
                values.iter().map(|value| format!("w{value}")),
            )),
        ];
        prop_assert_eq!(read.columns(), expected);
        prop_assert!(partitions > 1 || file.len() < 3 * partition_bytes);
    }

    #[test]
    fn json_gives_what_was_written_however_it_is_cut(
        seed: u64,
        rows in 200..400usize,
        partition_bytes in 100..5000usize,
    ) {
        let table = random_table(seed, rows);
        let mut writer = arrow::json::WriterBuilder::new()
            .with_explicit_nulls(true)
            .build::<_, arrow::json::writer::LineDelimited>(Vec::new());
        writer.write(&table).unwrap();
        let (read, partitions) = read(
            "t.jsonl",
            &writer.into_inner(),
            &[],
            Partitioning::Whole { stored_bytes: partition_bytes },
            &context(256 * MIB, partition_bytes),
        );
        prop_assert_eq!(read.columns(), table.columns());
        prop_assert!(partitions > 1);
    }
}

/// Bursts of huge values among tiny ones make the decoder start again in the middle of pages.
#[test]
fn rows_are_measured_before_they_are_decoded() {
    let is_huge = |row: usize| row % 40_000 >= 39_970;
    let huge = vec![7; 500_000];
    let blobs = (0..90_000).map(|row| {
        (row % 11 != 0).then(|| &huge[..if is_huge(row) { huge.len() } else { row % 3 }])
    });
    let lists = (0..90_000)
        .map(|row| Some(vec![Some(1); if is_huge(row + 20_000) { 40_000 } else { row % 4 }]));
    let columns: [(_, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..90_000))),
        ("blob", Arc::new(BinaryArray::from_iter(blobs))),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))),
    ];
    let table = RecordBatch::try_from_iter(columns).unwrap();
    let by_prefix = WriterProperties::builder()
        .set_column_dictionary_enabled("blob".into(), false)
        .set_column_encoding("blob".into(), Encoding::DELTA_BYTE_ARRAY)
        .set_data_page_size_limit(8 * MIB);
    for properties in [WriterProperties::builder(), by_prefix] {
        let context = context(256 * MIB, MIB);
        let (read, _) =
            read("t.parquet", &parquet_bytes(&table, properties.build()), &[], WHOLE, &context);
        assert!(read.columns() == table.columns());
        // One burst alone decodes to over 13 MiB, and twice that is reserved to decode it.
        let peak = context.pool.report().readers.peak_bytes;
        assert!(peak < 20 * MIB, "{peak}");
    }
}

#[test]
fn a_wide_row_group_gives_the_same_batches_from_disk_and_from_memory() {
    let column = |at: i64| {
        (
            format!("c{at}"),
            Arc::new(Int64Array::from_iter_values((0..20_000).map(|row| row * 400 + at)))
                as ArrayRef,
        )
    };
    let table = RecordBatch::try_from_iter((0..300).map(column)).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("t.parquet");
    std::fs::write(&path, parquet_bytes(&table, WriterProperties::default())).unwrap();
    let [(small, spilled), (large, unspilled)] = [128 * MIB, 4096 * MIB].map(|limit| {
        let (context, mut batches) = (context(limit, MIB), Vec::new());
        visit(&request(&path, &[]), WHOLE, &context, |batch| batches.push(batch)).unwrap();
        (batches, context.pool.spill.usage().1)
    });
    assert!(spilled > 0 && unspilled == 0);
    assert!(small == large);
    assert!(concat_batches(small[0].schema_ref(), &small).unwrap().columns() == table.columns());
}

#[test]
fn a_file_that_changes_after_listing_is_an_error() {
    let dir = tempfile::tempdir().unwrap();
    let (path, context) = (dir.path().join("t.csv"), context(256 * MIB, 32 * MIB));
    std::fs::write(&path, format!("id\n{}", "1234567\n".repeat(200_000))).unwrap();
    let scan = scan_all(&request(&path, &[]), WHOLE, &context).unwrap();
    let mut batches = scan.open(0, &CancelToken::default()).unwrap();
    batches.next().unwrap().unwrap();
    // The size stays, and the time of change is set back.
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    std::os::unix::fs::FileExt::write_at(&file, b"9", 1_000_003).unwrap();
    file.set_modified(modified).unwrap();
    for error in [batches.find_map(Result::err), scan.open(0, &CancelToken::default()).err()] {
        assert!(error.unwrap().message().contains("t.csv was changed"));
    }
}
