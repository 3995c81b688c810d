//! Damaged files of every format give rows or an error of the data, and nothing worse.

use std::io::Write;

use arrow::ipc::CompressionType;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};

use super::samples::{parquet_bytes, properties, random_table};
use super::{context, request, visit};
use crate::error::ErrorKind;
use crate::fuzz::{self, mutate};
use crate::memory::MIB;
use crate::source::partitioning::Partitioning;
use crate::value::Value;

const TEXTS: &[(&str, &str)] = &[
    (
        "csv",
        "id,name,price,day,ok\n1,Ann,1234.5,2024-01-25,true\n2,\"J\"\"o\nsé\",-2e3,2024-02-03 10:00:01.5+01:00,NO\n3,,NA,,\n",
    ),
    (
        "csv",
        "\u{feff}sep=;\r\nReport for May;;\r\n;;\r\na; b; c;\r\n1.234,5; 31.01.2024; 5 Jan 2024;\r\n2,5; 01.02.2024; Feb 3, 2024 1:05 PM;\r\n",
    ),
    ("tsv", "ham\t\"Go on\t1/2/24\nspam\tsaid \"hi\"\t13/2/2024\nham\t\"a\\\"b\"\t12:30:00\n"),
    ("", "# exported on Monday\nx|1990|1991\nA|00501|1 234\nB|12e34567|18446744073709551615\n"),
    (
        "jsonl",
        "{\"a\":1,\"b\":[{\"c\":\"x\\u00e9\\ud83d\\ude00\"},{}],\"d\":null}\n{\"a\":-2.5e3,\"e\":{\"f\":[[true],[]]},\"d\":NaN}\n",
    ),
    ("json", "[\n {\"a\": [1, 2], \"b\": \"]\\\"\"},\n {\"a\": [], \"b\": 3}\n]\n"),
    (
        "json",
        "{\"v\": \"1\", \"data\": {\"skip\": [{}], \"rows\": [{\"a\": 1}, {\"a\": 2}], \"z\": 1}}",
    ),
    ("txt", "one line\r\n\nanother, longer line\n"),
];
const WORDS: &[&str] = &[
    "\"",
    "\"\"",
    ",",
    ";",
    "\t",
    "|",
    "\n",
    "\r",
    " ",
    "\\",
    "\\u",
    "{",
    "}",
    "[",
    "]",
    ":",
    "null",
    "-",
    ".",
    "e9",
    "0",
    "\u{feff}",
    "sep=",
    "#",
    "2024-02-30",
    "99999999999999999999",
    "[[[[[[[[",
    "\u{a0}",
    "Total",
];

fn seeds() -> Vec<(&'static str, Vec<u8>)> {
    let mut seeds: Vec<_> =
        TEXTS.iter().map(|(ending, text)| (*ending, text.as_bytes().to_vec())).collect();
    seeds.extend(seeds.clone());
    let csv = TEXTS[0].1;
    seeds.push((
        "csv",
        format!("\u{feff}{csv}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ));
    seeds.push(("csv.zst", zstd::encode_all(csv.as_bytes(), 1).unwrap()));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(TEXTS[4].1.as_bytes()).unwrap();
    seeds.push(("jsonl.gz", gzip.finish().unwrap()));
    let header = "{'descr': '<i2', 'fortran_order': True, 'shape': (2, 3, 2), }\n";
    seeds.push((
        "npy",
        [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes(), &[1; 24]].concat(),
    ));
    seeds.extend(
        (0..10).map(|seed| ("parquet", parquet_bytes(&random_table(seed, 30), properties(seed)))),
    );
    let table = random_table(0, 10);
    let mut file = FileWriter::try_new(Vec::new(), table.schema_ref()).unwrap();
    file.write(&table).unwrap();
    let packed =
        IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let mut stream =
        StreamWriter::try_new_with_options(Vec::new(), table.schema_ref(), packed).unwrap();
    stream.write(&table).unwrap();
    seeds.extend([("arrow", file.into_inner().unwrap()), ("arrow", stream.into_inner().unwrap())]);
    seeds
}

#[test]
fn fuzz_files() {
    let (seeds, dir) = (seeds(), tempfile::tempdir().unwrap());
    let types = |types: &[(&str, &str)]| {
        Value::Struct(types.iter().map(|&(name, it)| (name.into(), it.into())).collect())
    };
    let options: [(&str, Value); 12] = [
        ("header", false.into()),
        ("skip", 1.into()),
        ("skip_under_header", 2.into()),
        ("short_rows", "null".into()),
        ("multiline", false.into()),
        ("comment", "#".into()),
        ("date_order", "dmy".into()),
        ("date_format", "%d/%m/%y".into()),
        ("records", "data.rows".into()),
        ("records", "".into()),
        ("types", types(&[("price", "DECIMAL(9, 2)"), ("day", "TIMESTAMP(9)"), ("id", "TINYINT")])),
        ("types", types(&[("a", "FLOAT[2]"), ("b", "TEXT")])),
    ];
    fuzz::run("files", 1500, |dice| {
        let (ending, seed) = dice.pick(&seeds);
        let path = dir.path().join(format!("t.{ending}"));
        let contents = mutate(seed, WORDS, dice);
        std::fs::write(&path, &contents).unwrap();
        let options: Vec<_> = (0..dice.below(3)).map(|_| dice.pick(&options).clone()).collect();
        let (request, mut outcomes) = (request(&path, &options), Vec::new());
        for size in [32 * MIB, 16 + dice.below(300)] {
            let (context, mut rows) = (context(128 * MIB, size), 0);
            let outcome =
                visit(&request, Partitioning::Slices { decoded_bytes: size }, &context, |batch| {
                    batch
                        .columns()
                        .iter()
                        .for_each(|column| column.to_data().validate_full().unwrap());
                    rows += batch.num_rows();
                });
            if let Err(error) = &outcome {
                assert!(
                    matches!(error.kind(), ErrorKind::Data | ErrorKind::Spec | ErrorKind::Memory),
                    "{error}"
                );
            }
            outcomes.push(outcome.ok().map(|_| rows));
        }
        if let [Some(whole), Some(sliced)] = outcomes[..] {
            assert_eq!(whole, sliced, "{options:?} {}", contents.escape_ascii());
        }
        outcomes[0].is_some()
    });
}
