//! `loader show`: the first batch, for a person to read.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sql_loader::half::{bf16, f16};
use sql_loader::{Batch, Builder, DType, Loader, Stats, Tensor, Text};

use crate::progress::Display;
use crate::{Failure, histogram, print, words};

const ROWS: usize = 5;
/// The lengths of lists are counted over this many rows, or for this long.
const SAMPLE_ROWS: u64 = 50_000;
const SAMPLE_TIME: Duration = Duration::from_secs(2);
/// The elements of a row, and the lists inside a list, that are shown.
const ELEMENTS: usize = 12;
const INNER_LISTS: usize = 3;
const TEXT_CHARACTERS: usize = 100;

pub fn show(spec: Builder, step: Option<u64>, display: &Display) -> Result<(), Failure> {
    let first_batch = |loader: &Loader| {
        step.map(|step| loader.seek(step)).transpose()?;
        let mut batches = loader.epoch(loader.epochs().start)?;
        let batch = batches.next().transpose()?;
        Ok::<_, Failure>((batch.map(|batch| render(&batch, loader.is_preview())), batches))
    };
    let spec = spec.count_lengths();
    let mut loader =
        display.build(if step.is_some() { spec.clone() } else { spec.clone().preview() })?;
    let mut first = first_batch(&loader);
    // A filter may leave nothing of the sample.
    if loader.is_preview() && !matches!(first, Ok((Some(_), _))) {
        loader.close();
        loader = display.build(spec)?;
        first = first_batch(&loader);
    }
    let (page, mut batches) = first?;
    let (started, mut rows) = (Instant::now(), loader.stats().rows);
    if !loader.stats().list_lengths.is_empty() {
        // An error further on ends the sample, and is for a real run to report.
        while rows < SAMPLE_ROWS
            && started.elapsed() < SAMPLE_TIME
            && let Some(Ok(batch)) = batches.next()
        {
            rows += batch.rows() as u64;
        }
    }
    display.finish();
    match page {
        Some(page) => print(page + &render_lengths(&loader.stats())),
        None => {
            display.say(crate::run::NO_ROWS);
            Ok(())
        }
    }
}

fn render_lengths(stats: &Stats) -> String {
    let rows = words::count(stats.rows, "row", "rows");
    let mut page = String::new();
    for (name, counts) in &stats.list_lengths {
        page += &format!("\n{}  before any cut, over {rows}\n", words::escaped(name));
        page.extend(histogram::lines(counts).iter().map(|line| format!("  {line}\n")));
    }
    page
}

fn render(batch: &Batch, is_preview: bool) -> String {
    let of_texts: HashSet<_> =
        batch.texts().flat_map(|text| text.tensors()).map(|tensor| tensor.name()).collect();
    let rows = words::count(batch.rows() as u64, "row", "rows");
    let mut page = match is_preview {
        true => format!(
            "This batch of {rows} is not the run's real first batch. Its rows, and any guessed types and\n\
             fitted values, come from the start of a few files. --steps 1 --out DIR writes the real one.\n"
        ),
        false => format!("The first batch has {rows}.\n"),
    };
    for tensor in batch.tensors() {
        let text = batch
            .texts()
            .find(|text| text.tensors().next().is_some_and(|first| first.name() == tensor.name()));
        let (heading, lines) = match text {
            Some(text) => (
                format!("{}  {}", text.name(), if text.is_utf8() { "text" } else { "bytes" }),
                text_lines(&text, batch.rows()),
            ),
            None if of_texts.contains(tensor.name()) => continue,
            None => (
                format!("{}  {}  {:?}", tensor.name(), tensor.dtype(), tensor.shape()),
                tensor_lines(&tensor),
            ),
        };
        page += &format!("\n{}\n", words::escaped(&heading));
        page.extend(lines.iter().map(|line| format!("  {line}\n")));
    }
    page
}

/// The first `most` of `count` items, and a mark if there are more.
fn first(count: usize, most: usize, item: impl Fn(usize) -> String) -> Vec<String> {
    (0..count.min(most)).map(item).chain((count > most).then(|| "…".into())).collect()
}

fn tensor_lines(tensor: &Tensor) -> Vec<String> {
    match tensor.shape() {
        [rows, rest @ ..] if !rest.is_empty() => first(*rows, ROWS, |row| block(tensor, rest, row)),
        shape => vec![block(tensor, shape, 0)],
    }
}

/// The `index`th block of shape `shape`.
fn block(tensor: &Tensor, shape: &[usize], index: usize) -> String {
    let items = match shape {
        [] => return element(tensor, index),
        // Both ends, since padding on the left leaves the values at the far one.
        &[len] if len > ELEMENTS => {
            let shown =
                |range: std::ops::Range<usize>| range.map(|at| element(tensor, index * len + at));
            shown(0..ELEMENTS / 2)
                .chain(["…".into()])
                .chain(shown(len - ELEMENTS / 2..len))
                .collect()
        }
        [len, rest @ ..] => {
            first(*len, if rest.is_empty() { ELEMENTS } else { INNER_LISTS }, |at| {
                block(tensor, rest, index * len + at)
            })
        }
    };
    format!("[{}]", items.join(", "))
}

fn element(tensor: &Tensor, index: usize) -> String {
    macro_rules! by_dtype {
        ($($dtype:ident: $type:ty),*) => {
            match tensor.dtype() {
                $(DType::$dtype => (tensor.as_slice::<$type>())
                    .map(|values| format!("{:?}", values[index]))
                    .unwrap_or_default(),)*
                _ => "?".into(),
            }
        };
    }
    by_dtype!(
        Bool: bool, U8: u8, U16: u16, U32: u32, U64: u64, I8: i8, I16: i16,
        I32: i32, I64: i64, F16: f16, BF16: bf16, F32: f32, F64: f64
    )
}

fn text_lines(text: &Text, rows: usize) -> Vec<String> {
    let values: Vec<_> = text.bytes().collect();
    let levels = text.list_offsets();
    first(rows, ROWS, |row| text_value(&values, text.is_utf8(), &levels, row))
}

fn text_value(values: &[&[u8]], is_utf8: bool, levels: &[&[i64]], index: usize) -> String {
    let Some((offsets, inner)) = levels.split_first() else {
        if !is_utf8 {
            let start: String =
                values[index].iter().take(16).map(|byte| format!("{byte:02x}")).collect();
            return format!(
                "{start}{} ({} bytes)",
                if values[index].len() > 16 { "…" } else { "" },
                values[index].len()
            );
        }
        let whole = String::from_utf8_lossy(values[index]);
        let shown: String = whole.chars().take(TEXT_CHARACTERS).collect();
        return format!("{shown:?}{}", if shown.len() < whole.len() { "…" } else { "" });
    };
    let (start, end) = (offsets[index] as usize, offsets[index + 1] as usize);
    format!(
        "[{}]",
        first(end - start, INNER_LISTS, |at| text_value(values, is_utf8, inner, start + at))
            .join(", ")
    )
}
