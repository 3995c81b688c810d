//! Running, describing and preparing a spec.

use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use serde_json::json;
use sql_loader::{Batch, Builder, Loader, State, Stats};

use crate::args::RunOptions;
use crate::output::{Output, write_whole};
use crate::progress::Display;
use crate::{Failure, guard, print, words};

pub const NO_ROWS: &str = "the result is empty: the query gave no rows, so there are no batches";

pub fn describe(spec: Builder, display: &Display) -> Result<(), Failure> {
    let description = display.build(spec)?.describe()?;
    display.finish();
    print(description)
}

pub fn prepare(spec: Builder, stats_file: Option<&Path>, display: &Display) -> Result<(), Failure> {
    let started = Instant::now();
    let loader = display.build(spec)?;
    let rows = words::count(loader.prepare()?, "row", "rows");
    let (stats, seconds) = (loader.stats(), started.elapsed().as_secs_f64());
    let size = words::bytes(stats.snapshot_bytes);
    display.finish();
    display.say(match stats.cache_hit {
        true => format!("the cache already holds this snapshot: {rows}, {size}"),
        false if stats.shards_reused > 0 => format!(
            "built a snapshot of {rows}, {size}, in {seconds:.2} s; {} of its {} shards were in the cache",
            stats.shards_reused,
            stats.shards_reused + stats.shards_built
        ),
        false => format!("built a snapshot of {rows}, {size}, in {seconds:.2} s"),
    });
    stats_file.map_or(Ok(()), |path| write_stats(path, &loader, seconds, &Seen::default()))
}

/// What the program has seen of a run.
#[derive(Default)]
struct Seen {
    batches: u64,
    first_batch_seconds: Option<f64>,
    epoch_seconds: Vec<f64>,
    /// The least and the most of each axis of each tensor.
    shapes: Vec<Vec<(usize, usize)>>,
}

impl Seen {
    fn note(&mut self, batch: &Batch, started: Instant) {
        self.batches += 1;
        if self.first_batch_seconds.is_none() {
            self.first_batch_seconds = Some(started.elapsed().as_secs_f64());
            self.shapes =
                batch.tensors().map(|tensor| vec![(usize::MAX, 0); tensor.shape().len()]).collect();
        }
        for (seen, tensor) in self.shapes.iter_mut().zip(batch.tensors()) {
            seen.iter_mut()
                .zip(tensor.shape())
                .for_each(|(seen, &axis)| *seen = (seen.0.min(axis), seen.1.max(axis)));
        }
    }
}

pub fn run(spec: Builder, options: &RunOptions, display: &Display) -> Result<(), Failure> {
    let started = Instant::now();
    let loader = display.build(if options.format.is_table() { spec.keep_rows() } else { spec })?;
    if let Some(path) = &options.resume {
        loader.resume(&read_state(path)?)?;
    }
    options.from_step.map(|step| loader.seek(step)).transpose()?;
    [&options.save_state, &options.stats, &options.bad_rows]
        .into_iter()
        .flatten()
        .try_for_each(|path| check_writable(path))?;
    let mut output = Output::open(options.out.as_deref(), options.format, &loader)?;
    let mut seen = Seen::default();
    let (mut unwritten, mut is_lost) = (None, false);
    let mut deliver = || -> Result<(), Failure> {
        for number in loader.epochs() {
            let (mut step, epoch_started) = (loader.state().step(), Instant::now());
            let mut epoch = loader.epoch(number)?;
            display.set_place(number, 0, None);
            while options.steps != Some(seen.batches) {
                // If this batch cannot be written, the state to save is the one from before it.
                unwritten = options.save_state.as_ref().map(|_| loader.state());
                let Some(batch) = epoch.next().transpose()? else { break };
                // A table that fails loses its earlier batches too.
                output
                    .write(&batch, number)
                    .inspect_err(|_| is_lost = options.format.is_table())?;
                seen.note(&batch, started);
                step += 1;
                display.set_place(number, step, epoch.steps());
            }
            unwritten = None;
            seen.epoch_seconds.push(epoch_started.elapsed().as_secs_f64());
            if options.steps == Some(seen.batches) || seen.batches == 0 && options.resume.is_none()
            {
                break;
            }
        }
        Ok(())
    };
    let outcome = deliver();
    if outcome.is_ok() && seen.batches == 0 {
        output.write_no_rows(&loader)?;
    }
    // A file that a failure cut short would pass for a whole epoch, unless a state says where it
    // ends.
    if outcome.is_ok() || options.save_state.is_some() {
        output.finish()?;
    }
    drop(output);
    let seconds = started.elapsed().as_secs_f64();
    // A run that failed before its first batch must not replace a good state.
    if let Some(path) =
        options.save_state.as_ref().filter(|_| outcome.is_ok() || seen.batches > 0 && !is_lost)
    {
        let state = unwritten.unwrap_or_else(|| loader.state()).to_json();
        write_whole(path, |file| writeln!(file, "{state}"))?;
    }
    options.stats.iter().try_for_each(|path| write_stats(path, &loader, seconds, &seen))?;
    if let Some(path) = &options.bad_rows {
        let rows = loader.bad_rows()?;
        write_whole(path, |file| rows.iter().try_for_each(|row| writeln!(file, "{}", json!(row))))?;
    }
    outcome?;
    display.finish();
    display.say(summary(&loader, &seen, seconds, options).trim_end());

    Ok(())
}

pub fn read_state(path: &Path) -> Result<State, Failure> {
    let (name, mut json) = (words::escaped(&path.display().to_string()), String::new());
    std::fs::File::open(path)
        .and_then(|file| file.take(32 << 20).read_to_string(&mut json))
        .map_err(|cause| {
            Failure::Usage(format!(
                "cannot read the state {name}: {cause}\nhelp: name a file that --save-state wrote"
            ))
        })?;
    State::from_json(&json).map_err(|error| Failure::Other(format!("{name}: {error}")))
}

/// So that a long run does not fail at its very end.
fn check_writable(path: &Path) -> Result<(), Failure> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let checked = match path.symlink_metadata() {
        _ if path.is_dir() => Err(std::io::ErrorKind::IsADirectory.into()),
        Ok(metadata) if !metadata.is_file() => Ok(()),
        _ => tempfile::tempfile_in(dir).map(drop),
    };
    checked.map_err(|cause| Failure::writing(path.display(), cause))
}

fn write_stats(path: &Path, loader: &Loader, seconds: f64, seen: &Seen) -> Result<(), Failure> {
    let mut stats = json!(loader.stats());
    stats["seconds"] = json!(seconds);
    stats["first_batch_seconds"] = json!(seen.first_batch_seconds);
    stats["epoch_seconds"] = json!(seen.epoch_seconds);
    stats["peak_resident_bytes"] = json!(guard::peak_resident_bytes());
    stats["tensors"] = json!(loader.tensors());
    write_whole(path, |file| writeln!(file, "{stats:#}"))
}

fn summary(loader: &Loader, seen: &Seen, seconds: f64, options: &RunOptions) -> String {
    let stats = loader.stats();
    let Some(first_batch) = seen.first_batch_seconds else {
        return match stats.dropped_rows {
            _ if options.steps == Some(0) => "no batches, as --steps 0 asks".into(),
            _ if options.resume.is_some() => {
                "no batches are left after this state; raise --epochs to go on".into()
            }
            0 => NO_ROWS.into(),
            rows => format!(
                "no batches: --last drop left out all {}, too few to fill one on each rank",
                words::count(rows, "row", "rows")
            ),
        };
    };
    let axis = |&(least, most): &(usize, usize)| {
        if least == most { most.to_string() } else { format!("{least}..{most}") }
    };
    let tensors = loader.tensors().iter().zip(&seen.shapes).filter(|_| !options.format.is_table());
    let tensors = tensors.map(|(tensor, shape)| {
        let shape: Vec<_> = shape.iter().map(axis).collect();
        vec![
            format!("  {}", words::escaped(&tensor.name)),
            tensor.dtype.to_string(),
            format!("[{}]", shape.join(", ")),
            value_notes(&stats, &tensor.name),
        ]
    });
    let (rows, batches) =
        (words::count(stats.rows, "row", "rows"), words::count(stats.batches, "batch", "batches"));
    let rate = indicatif::HumanCount((stats.rows as f64 / seconds) as u64);
    let speed = format!(
        "{rows} in {batches}, {seconds:.2} s: {rate} rows/s, first batch after {first_batch:.2} s"
    );
    let lines: Vec<_> =
        [speed].into_iter().chain(row_notes(&stats)).chain(memory_lines(&stats)).collect();
    words::table(&tensors.collect::<Vec<_>>()) + &lines.join("\n")
}

fn value_notes(stats: &Stats, tensor: &str) -> String {
    let unseen = stats.unseen_share.get(tensor).filter(|share| **share > 0.0);
    let unseen = unseen.map(|share| format!("{:.2}% unseen ids", (100.0 * share).max(0.01)));
    let counts = [(&stats.nan_values, "NaN"), (&stats.infinite_values, "infinite")]
        .into_iter()
        .filter_map(|(all, what)| {
            all.get(tensor)
                .filter(|count| **count > 0)
                .map(|count| words::count(*count, what, what))
        });
    Vec::from_iter(unseen.into_iter().chain(counts)).join(", ")
}

fn row_notes(stats: &Stats) -> Vec<String> {
    let counts = [
        (stats.dropped_rows, "dropped, over all ranks, to keep batches full"),
        (stats.added_rows, "added to fill the last batches, false in __real"),
        (stats.skipped_rows, "skipped, false in __real"),
        (stats.bad_rows, "left out as bad, which --bad-rows lists"),
        (stats.truncated_rows, "truncated to fit a length"),
    ];
    let notes = counts
        .iter()
        .filter(|(rows, _)| *rows > 0)
        .map(|(rows, what)| format!("{} {what}", words::count(*rows, "row", "rows")));
    let padding = (stats.padding_share > 0.0).then(|| {
        format!("padding fills {:.1}% of the padded tensors", 100.0 * stats.padding_share)
    });
    let tokens = (stats.truncated_tokens > 0)
        .then(|| format!("{} cut off", words::count(stats.truncated_tokens, "token", "tokens")));
    notes.chain(tokens).chain(padding).collect()
}

fn memory_lines(stats: &Stats) -> [String; 2] {
    let memory = &stats.memory;
    let peak = guard::peak_resident_bytes().unwrap_or(memory.total.peak_bytes as u64);
    let spill = match memory.spilled_bytes {
        0 => "nothing spilled".into(),
        bytes => format!("{} spilled", words::bytes(bytes)),
    };
    let cache = if stats.cache_hit { "; the snapshot came from the cache" } else { "" };
    let kinds = [
        ("readers", memory.readers),
        ("query", memory.query),
        ("shuffle", memory.shuffle),
        ("prefetch", memory.prefetch),
        ("held batches", memory.held),
    ];
    let kinds =
        kinds.map(|(kind, usage)| format!("{kind} {}", words::bytes(usage.peak_bytes as u64)));
    [
        format!(
            "peak memory {} of {}; {spill}{cache}",
            words::bytes(peak),
            words::bytes(memory.budget.limit_bytes as u64)
        ),
        format!("peaks by kind: {}", kinds.join(", ")),
    ]
}
