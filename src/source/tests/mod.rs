//! Promises of the readers that a query cannot see: the sizes of batches, and pieces that add up.

mod fuzz;
mod samples;

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, ListArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;
use parquet::basic::Encoding;
use parquet::file::properties::WriterProperties;
use proptest::prelude::*;

use self::samples::{parquet_bytes, properties, random_table};
use super::{Cut, Request, chunk, open};
use crate::error::Result;
use crate::memory::{Fault, MIB, Pool, Spill};
use crate::monitor::Monitor;
use crate::tuning::Tuning;
use crate::value::Value;
use crate::work::{CHUNK_BYTES, CHUNK_ROWS, Work};

const WHOLE: Cut = Cut::Whole { stored_bytes: 32 * MIB };

fn work(limit_bytes: usize, piece_bytes: usize) -> Work {
    Work {
        pool: Pool::new(limit_bytes, None, Fault::on_call(0, &Monitor::default())),
        spill: Spill::new(Some(std::env::temp_dir()), None, Fault::on_call(0, &Monitor::default())),
        monitor: Default::default(),
        threads: 2,
        tuning: Tuning { piece_bytes, ..Tuning::default() },
        stops: Vec::new(),
        role: None,
    }
}

fn request(path: &Path, options: &[(&str, Value)]) -> Request {
    Request {
        function: None,
        paths: vec![path.to_str().unwrap().into()],
        options: options.iter().map(|(name, value)| (name.to_string(), value.clone())).collect(),
        base: "/".into(),
    }
}

/// Gives each batch of the table to `each`, and says how many pieces there were.
fn visit(
    request: &Request,
    cut: Cut,
    work: &Work,
    mut each: impl FnMut(RecordBatch),
) -> Result<usize> {
    let table = open(request, work)?;
    let scan = table.scan(&(0..table.schema().fields().len()).collect::<Vec<_>>(), None, cut)?;
    for piece in 0..scan.pieces() {
        for batch in scan.open(piece, work)? {
            each(batch?);
        }
    }
    Ok(scan.pieces())
}

/// The table of a file with these contents, and its number of pieces.
fn read(
    name: &str,
    contents: &[u8],
    options: &[(&str, Value)],
    cut: Cut,
    work: &Work,
) -> (RecordBatch, usize) {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join(name), contents).unwrap();
    let mut batches = Vec::new();
    let pieces =
        visit(&request(&dir.path().join(name), options), cut, work, |batch| batches.push(batch))
            .unwrap();
    assert_eq!(work.pool.free_bytes(), work.pool.budget().pool_bytes);
    for batch in &batches {
        let bytes = chunk::batch_bytes(batch, 0..batch.num_rows());
        assert!(
            batch.num_rows() <= CHUNK_ROWS && (bytes <= 2 * CHUNK_BYTES || batch.num_rows() == 1)
        );
    }
    (concat_batches(batches[0].schema_ref(), &batches).unwrap(), pieces)
}

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn parquet_gives_what_was_written_however_it_is_cut(seed: u64, rows in 1..3000usize, slice in 2000..60_000usize) {
        let table = random_table(seed, rows);
        let file = parquet_bytes(&table, properties(seed));
        for cut in [WHOLE, Cut::Slices { decoded_bytes: slice }] {
            let (read, _) = read("t.parquet", &file, &[], cut, &work(256 * MIB, MIB));
            prop_assert_eq!(read.columns(), table.columns());
        }
    }

    /// The values are full of what looks like the end of a row, and stretches are a few rows long.
    #[test]
    fn csv_is_cut_only_between_rows(
        values in prop::collection::vec("[a,\"\n\r ;é]{0,12}(\n7,x\n)?", 40..200),
        line_end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
        piece_bytes in 40..400usize,
        is_declared: bool,
    ) {
        let rows = values.iter().enumerate().map(|(id, value)| format!("{id},\"w{}\"{line_end}", value.replace('"', "\"\"")));
        let file = format!("id,text{line_end}{}", rows.collect::<String>());
        let types = [("types", vec!["BIGINT", "TEXT"].into())];
        let cut = Cut::Whole { stored_bytes: piece_bytes };
        let (read, pieces) = read("t.csv", file.as_bytes(), &types[..usize::from(is_declared)], cut, &work(256 * MIB, piece_bytes));
        let expected: [ArrayRef; 2] = [
            Arc::new(Int64Array::from_iter_values(0..values.len() as i64)),
            Arc::new(arrow::array::StringArray::from_iter_values(values.iter().map(|value| format!("w{value}")))),
        ];
        prop_assert_eq!(read.columns(), expected);
        prop_assert!(pieces > 1 || file.len() < 3 * piece_bytes);
    }

    #[test]
    fn json_gives_what_was_written_however_it_is_cut(seed: u64, rows in 200..400usize, piece_bytes in 100..5000usize) {
        let table = random_table(seed, rows);
        let mut writer = arrow::json::WriterBuilder::new().with_explicit_nulls(true).build::<_, arrow::json::writer::LineDelimited>(Vec::new());
        writer.write(&table).unwrap();
        let (read, pieces) = read("t.jsonl", &writer.into_inner(), &[], Cut::Whole { stored_bytes: piece_bytes }, &work(256 * MIB, piece_bytes));
        prop_assert_eq!(read.columns(), table.columns());
        prop_assert!(pieces > 1);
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
        let work = work(256 * MIB, MIB);
        let (read, _) =
            read("t.parquet", &parquet_bytes(&table, properties.build()), &[], WHOLE, &work);
        assert!(read.columns() == table.columns());
        // One burst alone decodes to over 13 MiB, and twice that is reserved to decode it.
        let peak = work.pool.report(Default::default(), 0).readers.peak_bytes;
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
        let (work, mut batches) = (work(limit, MIB), Vec::new());
        visit(&request(&path, &[]), WHOLE, &work, |batch| batches.push(batch)).unwrap();
        (batches, work.spill.usage().1)
    });
    assert!(spilled > 0 && unspilled == 0);
    assert!(small == large);
    assert!(concat_batches(small[0].schema_ref(), &small).unwrap().columns() == table.columns());
}

#[test]
fn a_file_that_changes_after_listing_is_an_error() {
    let dir = tempfile::tempdir().unwrap();
    let (path, work) = (dir.path().join("t.csv"), work(256 * MIB, 32 * MIB));
    std::fs::write(&path, format!("id\n{}", "1234567\n".repeat(200_000))).unwrap();
    let scan = open(&request(&path, &[]), &work).unwrap().scan(&[0], None, WHOLE).unwrap();
    let mut batches = scan.open(0, &work).unwrap();
    batches.next().unwrap().unwrap();
    // The size stays, and the time of change is set back.
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    std::os::unix::fs::FileExt::write_at(&file, b"9", 1_000_003).unwrap();
    file.set_modified(modified).unwrap();
    for error in [batches.find_map(Result::err), scan.open(0, &work).err()] {
        assert!(error.unwrap().message().contains("t.csv was changed"));
    }
}
