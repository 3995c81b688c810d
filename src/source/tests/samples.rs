//! Seeded tables, and files of them as other crates write them.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, ListBuilder, RecordBatch,
    StringArray, StringBuilder, StructArray,
};
use arrow::datatypes::Int64Type;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterVersion};

use crate::fuzz::Dice;

pub(super) fn random_table(seed: u64, rows: usize) -> RecordBatch {
    let mut dice = Dice::new(seed);
    let mut some = |most: usize| (dice.below(6) > 0).then(|| dice.below(most));
    let word = |index: usize| {
        ["", "a", "é\"\n", "😀 \\"][index % 4].repeat(index % 7) + &index.to_string()
    };
    let ints = Int64Array::from_iter((0..rows).map(|_| some(1000).map(|it| it as i64 - 500)));
    let floats = Float64Array::from_iter((0..rows).map(|_| some(1000).map(|it| it as f64 / 7.0)));
    let flags = BooleanArray::from_iter((0..rows).map(|_| some(2).map(|it| it == 1)));
    let texts = StringArray::from_iter((0..rows).map(|_| some(500).map(word)));
    let lists = (0..rows).map(|_| {
        some(30).map(|len| (0..len).map(|_| some(99).map(|it| it as i64)).collect::<Vec<_>>())
    });
    let lists = ListArray::from_iter_primitive::<Int64Type, _, _>(lists);
    let mut nested = ListBuilder::new(ListBuilder::new(StringBuilder::new()));
    for _ in 0..rows {
        nested.append_option(some(4).map(|len| {
            (0..len)
                .map(|_| {
                    some(4).map(|len| (0..len).map(|_| some(50).map(word)).collect::<Vec<_>>())
                })
                .collect::<Vec<_>>()
        }));
    }
    let table = |columns: Vec<(&str, ArrayRef)>| {
        RecordBatch::try_from_iter_with_nullable(
            columns.into_iter().map(|(name, it)| (name, it, true)),
        )
        .unwrap()
    };
    let pair =
        StructArray::from(table(vec![("flag", Arc::new(flags)), ("float", Arc::new(floats))]));
    table(vec![
        ("int", Arc::new(ints)),
        ("text", Arc::new(texts)),
        ("list", Arc::new(lists)),
        ("nested", Arc::new(nested.finish())),
        ("pair", Arc::new(pair)),
    ])
}

pub(super) fn properties(seed: u64) -> WriterProperties {
    let mut dice = Dice::new(!seed);
    let codecs = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::ZSTD(Default::default()),
        Compression::LZ4_RAW,
    ];
    WriterProperties::builder()
        .set_writer_version(*dice.pick(&[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_compression(*dice.pick(&codecs))
        .set_dictionary_enabled(dice.below(3) > 0)
        .set_dictionary_page_size_limit(*dice.pick(&[200, 1 << 20]))
        .set_write_batch_size(1 + dice.below(50))
        .set_data_page_row_count_limit(1 + dice.below(300))
        .set_max_row_group_row_count(Some(100 + dice.below(3000)))
        .build()
}

pub(super) fn parquet_bytes(table: &RecordBatch, properties: WriterProperties) -> Vec<u8> {
    let mut writer = ArrowWriter::try_new(Vec::new(), table.schema(), Some(properties)).unwrap();
    writer.write(table).unwrap();
    writer.into_inner().unwrap()
}
