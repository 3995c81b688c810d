//! Reads one clean CSV file with DataFusion's own reader and with ours, on the same threads.
//!
//! `cargo bench --bench csv [-- MEGABYTES]`. The query adds up every column, so all are parsed.

use std::error::Error;
use std::io::{BufWriter, Write};
use std::time::Instant;

use sql_loader::Loader;
use sql_loader::arrow::array::AsArray;
use sql_loader::arrow::datatypes::{DataType, Field, Int64Type, Schema};
use sql_loader::datafusion::prelude::{CsvReadOptions, SessionContext};
use xxhash_rust::xxh3::xxh3_64;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 3;
const COLUMNS: [(&str, &str, DataType); 8] = [
    ("id", "BIGINT", DataType::Int64),
    ("label", "INT", DataType::Int32),
    ("clicks", "INT", DataType::Int32),
    ("price", "DOUBLE", DataType::Float64),
    ("score", "DOUBLE", DataType::Float64),
    ("day", "DATE", DataType::Date32),
    ("item", "TEXT", DataType::Utf8),
    ("title", "TEXT", DataType::Utf8),
];
const TOTAL: &str = "sum(id + label + clicks + CAST(price + score AS BIGINT) + CAST(day AS INT) \
                     + octet_length(item) + octet_length(title)) AS total";

fn main() -> Result<()> {
    let megabytes = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1000);
    let file = tempfile::Builder::new().suffix(".csv").tempfile()?;
    write_rows(BufWriter::new(file.as_file()), megabytes * 1_000_000)?;
    let path = file.path().to_str().ok_or("the temporary folder's name is not UTF-8")?;
    let types = COLUMNS.map(|(_, sql, _)| format!("'{sql}'")).join(", ");
    let declared = format!(", types => [{types}]");
    let readers: [(&str, &dyn Fn() -> Result<i64>); 3] = [
        ("DataFusion, declared types", &|| with_datafusion(path)),
        ("sql-loader, declared types", &|| with_loader(path, &declared)),
        ("sql-loader, inferred types", &|| with_loader(path, "")),
    ];

    let (mut best, mut expected) = ([f64::INFINITY; 3], None);
    for _ in 0..ROUNDS {
        for ((name, read), best) in readers.iter().zip(&mut best) {
            let start = Instant::now();
            let total = read()?;
            *best = best.min(start.elapsed().as_secs_f64());
            assert_eq!(total, *expected.get_or_insert(total), "{name} read other values");
        }
    }
    println!("{megabytes} MB, {} threads, best of {ROUNDS}", std::thread::available_parallelism()?);
    for ((name, _), seconds) in readers.iter().zip(best) {
        let (rate, ratio) = (megabytes as f64 / seconds, best[0] / seconds);
        println!("{name}: {seconds:.2} s, {rate:.0} MB/s, {ratio:.2} of DataFusion's speed");
    }
    Ok(())
}

fn write_rows(mut out: impl Write, bytes: usize) -> Result<()> {
    writeln!(out, "{}", COLUMNS.map(|(name, ..)| name).join(","))?;
    let (mut written, mut id) = (0, 0u64);
    while written < bytes {
        let draw = |salt: u64, end: u64| xxh3_64(&(id * 16 + salt).to_le_bytes()) % end;
        let words = &"a few plain words of a short title"[..5 + draw(0, 29) as usize];
        // One title in a hundred needs quotes.
        let title =
            if draw(1, 100) == 0 { format!("\"{words}, new\"") } else { words.trim_end().into() };
        let row = format!(
            "{id},{},{},{:.2},{:.6},2024-{:02}-{:02},item-{:x},{title}\n",
            draw(2, 2),
            draw(3, 5000),
            draw(4, 1_000_000) as f64 / 100.0,
            draw(5, 1_000_000) as f64 / 1e6,
            1 + draw(6, 12),
            1 + draw(7, 28),
            draw(8, 1 << 24),
        );
        out.write_all(row.as_bytes())?;
        (written, id) = (written + row.len(), id + 1);
    }
    Ok(out.flush()?)
}

fn with_datafusion(path: &str) -> Result<i64> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let schema =
            Schema::new(COLUMNS.map(|(name, _, arrow)| Field::new(name, arrow, true)).to_vec());
        let context = SessionContext::new();
        context.register_csv("t", path, CsvReadOptions::new().schema(&schema)).await?;
        let batches = context.sql(&format!("SELECT {TOTAL} FROM t")).await?.collect().await?;
        Ok(batches[0].column(0).as_primitive::<Int64Type>().value(0))
    })
}

fn with_loader(path: &str, options: &str) -> Result<i64> {
    let spec = format!("SELECT {TOTAL} FROM read_csv($path{options})");
    let loader = Loader::builder().spec(spec).param("path", path).memory("256MiB").build()?;
    let batch = loader.epoch(0)?.next().ok_or("no rows")??;
    Ok(batch.tensor("total")?.as_slice::<i64>()?[0])
}
