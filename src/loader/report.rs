//! What a loader tells about itself: its plan, its counts, and what closing it left.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::core::Core;
use super::counters::{Closed, DeliveryCounts};
use crate::batch::{Cuts, TensorInfo};
use crate::epoch::{Division, PackMode};
use crate::error::Result;
use crate::feed::{Made, Timers};
use crate::memory::{Budget, MemoryReport, show_bytes};
use crate::message::printable;
use crate::plan::Plan;
use crate::snapshot::Snapshot;
use crate::spec::Shuffle;
use crate::warning::Warning;

/// What a loader has done so far.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Real rows delivered.
    pub rows: u64,
    /// Batches delivered.
    pub batches: u64,
    /// Rows that `last = drop` left out, over all ranks.
    pub dropped_rows: u64,
    /// Rows that `last = pad` added, on this rank.
    pub added_rows: u64,
    /// Rows of this rank's batches that only stand in for rows of `skip_rows`, or for bad ones.
    pub skipped_rows: u64,
    /// Under `on_error = 'skip'`: the tables' rows that cannot be parsed, and the rows of this
    /// rank's batches that have failed. [`Loader::bad_rows`](crate::Loader::bad_rows) lists them.
    pub bad_rows: u64,
    /// Rows that lost elements to `pad` or `pack`.
    pub truncated_rows: u64,
    /// The elements that `pad` cut from the batches delivered, and those that `pack` and
    /// `max_length` cut from all rows when the query ran.
    pub truncated_tokens: u64,
    /// The share of the padded tensors' places that hold padding.
    pub padding_share: f64,
    /// For each tensor of `categorify`'s ids: the share of them, without padding, that stand for
    /// unseen values.
    pub unseen_share: BTreeMap<String, f64>,
    /// For each tensor of floats, how many of its values were NaN.
    pub nan_values: BTreeMap<String, u64>,
    /// And how many were infinite.
    pub infinite_values: BTreeMap<String, u64>,
    /// With [`Builder::count_lengths`](crate::Builder::count_lengths): by the name of each lengths
    /// or offsets tensor, how many lists had each length.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub list_lengths: BTreeMap<String, BTreeMap<usize, u64>>,
    /// Seconds from when the loader was planned to its first batch.
    pub first_batch_seconds: Option<f64>,
    /// Seconds in each stage.
    pub stage_seconds: BTreeMap<&'static str, f64>,
    /// Seconds that a blocking caller waited for a batch, by the stage that it waited on.
    pub waited_seconds: BTreeMap<&'static str, f64>,
    /// Seconds that all the workers together spent on each step of making batches.
    pub worker_seconds: BTreeMap<&'static str, f64>,
    /// The snapshot's size, or 0 if there is none.
    pub snapshot_bytes: u64,
    /// Bytes of it that were read.
    pub snapshot_bytes_read: u64,
    /// Whether the snapshot came from the cache.
    pub cache_hit: bool,
    /// The shards that this process built for it.
    pub shards_built: u64,
    /// Those that it found in the cache. There are none of either if it found the whole.
    pub shards_reused: u64,
    /// As in [`Progress`](crate::Progress), while a build runs.
    pub built_share: Option<f64>,
    /// As in [`Progress`](crate::Progress).
    pub build_seconds_left: Option<f64>,
    /// Memory by kind, and spill.
    pub memory: MemoryReport,
}

/// A loader's tensors, plan and memory budget. Its `Display` is what `loader describe` prints.
#[derive(Clone, Debug)]
pub struct Description {
    tensors: Vec<TensorInfo>,
    sections: Vec<(&'static str, Vec<String>)>,
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Tensors")?;
        let names: Vec<_> = self.tensors.iter().map(|tensor| printable(&tensor.name)).collect();
        let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        for (name, tensor) in names.iter().zip(&self.tensors) {
            writeln!(f, "  {name:width$}  {:8}  [{}]", tensor.dtype, tensor.axes.join(", "))?;
        }
        for (title, lines) in self.sections.iter().filter(|(_, lines)| !lines.is_empty()) {
            writeln!(f, "\n{title}")?;
            lines.iter().try_for_each(|line| writeln!(f, "  {}", printable(line)))?;
        }
        Ok(())
    }
}

impl Core {
    pub fn note_snapshot(&self, snapshot: &Snapshot, is_new: bool, shards: [u64; 2]) {
        let mut counts = self.counters.counts.lock();
        (counts.snapshot_bytes, counts.cache_hit) = (snapshot.bytes(), !is_new);
        (counts.cuts, counts.shards) = (snapshot.cuts, shards);
        if counts.cuts.by_pack > 0 {
            self.warn_of_pack(&mut counts);
        }
    }

    fn note_cuts(&self, made: &Made, counts: &mut DeliveryCounts) {
        counts.truncated_rows += made.tally.cut_rows.len() as u64;
        counts.cut_by_pad += made.tally.cut_tokens();
        if counts.snapshot_bytes == 0 {
            counts.cuts = self.plan().map_or(counts.cuts, |plan| plan.cuts());
        }
        if !made.tally.cut_rows.is_empty() {
            self.warn_of_pack(counts);
        }
        for (name, length) in &made.tally.cut_special {
            self.context.monitor.warn(Warning::CutSpecial, format_args!(
                "pad cuts the tokenizer's special token, such as [SEP] or </s>, off long rows of \
                 \"{name}\"; give tokenize max_length => {length}, which keeps it"
            ));
        }
    }

    fn warn_of_pack(&self, counts: &mut DeliveryCounts) {
        let Some(length) = self.settings.pack.filter(|_| !counts.warned_of_pack) else { return };
        counts.warned_of_pack = true;
        let tokens = match counts.cuts {
            // The snapshot is older than the count.
            Cuts { by_pack: 0, .. } => "the last tokens".into(),
            Cuts { by_pack, is_partial: true, .. } => format!("at least {by_pack} tokens"),
            Cuts { by_pack, .. } => format!("{by_pack} tokens"),
        };
        self.context.monitor.warn(Warning::CutTokens, format_args!(
            "pack drops {tokens} of rows that are longer than {length}; set pack_mode to split or \
             concat, raise pack, or cut those rows yourself with a slice or max_length"
        ));
    }

    pub fn note_delivery(&self, made: &mut Made) {
        /// A loop that holds the last batch or two while it takes the next is not hoarding.
        const USUAL_HELD_BATCHES: usize = 4;
        made.batch.hand_over(&self.counters.holder);
        let mut counts = self.counters.counts.lock();
        counts.rows += (made.real - made.skipped.len()) as u64;
        counts.skipped_rows += made.skipped.len() as u64;
        counts.batches += 1;
        counts.added_rows += (made.batch.rows() - made.real) as u64;
        self.note_cuts(made, &mut counts);
        counts.padded_slots += made.tally.padded_slots;
        counts.filled_slots += made.tally.filled_slots;
        for (name, lengths) in made.tally.lengths.drain(..) {
            let seen = counts.list_lengths.entry(name).or_default();
            lengths.into_iter().for_each(|length| *seen.entry(length).or_default() += 1);
        }
        made.tally.census.iter().for_each(|it| counts.census.entry(it.0).or_default().add(it.1));
        counts.first_batch.get_or_insert_with(|| self.counters.started.elapsed());
        // With no snapshot, the readers count the rows.
        if counts.snapshot_bytes > 0 || self.settings.shuffle == Shuffle::Progressive {
            self.context.monitor.add_rows(made.real);
        }
        let batches = self.counters.held_batches();
        if batches > USUAL_HELD_BATCHES && !counts.warned_of_hoarding {
            let bytes = self.memory().held.current_bytes;
            counts.warned_of_hoarding = bytes > self.settings.memory / 2;
            if counts.warned_of_hoarding {
                self.context.monitor.warn(Warning::HeldBatches, format_args!(
                    "the caller holds {batches} batches ({}), which the memory limit does not cover; \
                     drop each batch when done with it, and copy any tensor that is to be kept",
                    show_bytes(bytes as u64)
                ));
            }
        }
    }

    pub fn memory(&self) -> MemoryReport {
        self.context.pool.report()
    }

    pub fn closed_report(&self) -> Closed {
        let memory = self.memory();
        let other_bytes = memory.total.current_bytes + memory.spill.current_bytes;
        Closed {
            held_batches: self.counters.held_batches(),
            held_bytes: memory.held.current_bytes,
            other_bytes,
        }
    }

    pub fn stats(&self) -> Stats {
        let Timers { reading, computing, filling } = &self.counters.timers;
        let timers = [
            ("reading rows", reading),
            ("computing late columns", computing),
            ("filling tensors", filling),
        ];
        let bad_rows = self.bad_count();
        let (progress, counts) = (self.context.monitor.progress(), self.counters.counts.lock());
        let census = |of_ids: bool| {
            let own = self.counted.iter().filter(move |it| it.1 == of_ids);
            own.map(|it| {
                (
                    self.tensors[it.0].name.clone(),
                    counts.census.get(&it.0).copied().unwrap_or_default(),
                )
            })
        };
        Stats {
            unseen_share: census(true)
                .map(|(name, it)| (name, it.unseen as f64 / it.ids.max(1) as f64))
                .collect(),
            nan_values: census(false).map(|(name, it)| (name, it.nan)).collect(),
            infinite_values: census(false).map(|(name, it)| (name, it.infinite)).collect(),
            rows: counts.rows,
            batches: counts.batches,
            dropped_rows: self.counters.dropped_rows.load(Ordering::Relaxed),
            added_rows: counts.added_rows,
            skipped_rows: counts.skipped_rows,
            bad_rows,
            truncated_rows: counts.truncated_rows,
            truncated_tokens: counts.cut_by_pad + counts.cuts.by_pack + counts.cuts.by_max_length,
            padding_share: (counts.padded_slots - counts.filled_slots) as f64
                / counts.padded_slots.max(1) as f64,
            list_lengths: counts.list_lengths.clone(),
            first_batch_seconds: counts.first_batch.map(|time| time.as_secs_f64()),
            stage_seconds: self.context.monitor.seconds_by_stage(),
            waited_seconds: counts.waited_seconds.clone(),
            worker_seconds: timers
                .map(|(step, timer)| (step, timer.load(Ordering::Relaxed) as f64 / 1e9))
                .into(),
            snapshot_bytes: counts.snapshot_bytes,
            snapshot_bytes_read: self.counters.snapshot_bytes_read.load(Ordering::Relaxed),
            cache_hit: counts.cache_hit,
            shards_built: counts.shards[0],
            shards_reused: counts.shards[1],
            built_share: progress.built_share,
            build_seconds_left: progress.seconds_left,
            memory: self.memory(),
        }
    }

    pub fn describe(&self) -> Result<Description> {
        let plan = self.plan()?;
        let order = match (
            self.settings.shuffle,
            &self.settings.bucket_by,
            plan.ending.shuffled,
            plan.ending.sorted,
        ) {
            (Shuffle::Streaming, ..) => {
                "Shuffle approximately while streaming; the query runs again in each epoch".into()
            }
            _ if !plan.views.is_empty() => "Take rows from shuffled passes over each view".into(),
            (_, Some(column), ..) => {
                format!("Shuffle all rows, and batch those of like {column}")
            }
            (_, _, true, false) => "Shuffle all rows".into(),
            (_, _, true, true) => "Shuffle the rows that tie on the sort's keys".into(),
            _ => "Keep the order of the rows".into(),
        };
        let early = "In epoch 0, start on the first rows that are stored";
        let early = plan.is_progressive.then(|| early.into());
        let limit = plan.ending.limit.map(|limit| format!("Take {limit} rows"));
        let each_epoch = [order]
            .into_iter()
            .chain(self.setting_lines(&plan))
            .chain(early)
            .chain(limit)
            .chain(plan.late_lines())
            .chain(["Fill the tensors".into()]);
        let sections = self.blocking(|_, _| {
            Ok(vec![
                ("Sources", plan.source_lines()),
                ("Runs once", [plan.needs.lines(), plan.once_lines()].concat()),
                ("Runs in each epoch", each_epoch.collect()),
                ("Left open by SQL", plan.notes().to_vec()),
                (
                    "Memory",
                    budget_lines(
                        self.context.pool.budget(),
                        self.context.threads(self.settings.threads).affordable(),
                        self.context.pool.spill.dir(),
                    ),
                ),
            ])
        })?;
        Ok(Description { tensors: self.tensors.clone(), sections })
    }

    fn setting_lines(&self, plan: &Plan) -> Vec<String> {
        let mut lines = Vec::new();
        for (step, shares) in plan.shares.fractions() {
            let shares = plan.views.iter().zip(shares).filter(|it| it.1 > 0.0);
            let shares: Vec<_> =
                shares.map(|(view, it)| format!("{} {:.2}%", view.name, 100.0 * it)).collect();
            lines.push(format!("  From step {step}: {}", shares.join(", ")));
        }
        let settings = &self.settings;
        lines.extend(
            settings.sample_by.iter().map(|it| format!("Draw each row as often as {it} says")),
        );
        lines.extend(settings.epoch_packing().map(|(mode, length)| match mode {
            PackMode::Concat => {
                format!("Lay rows end to end, and cut them into sequences of {length}")
            }
            _ => {
                format!("Pack rows into sequences of {length}, and cut only those that are longer")
            }
        }));
        let Division { batch, lanes, .. } = self.division(&[]);
        lines.extend(lanes.map(|it| format!("Give each step {batch} rows, from up to {it} lanes")));
        let places = self.kept.lock().places.as_ref().map(|places| places.sorted.len());
        lines.extend(places.map(|count| format!("Replace the {count} rows of skip_rows")));
        lines
    }
}

fn budget_lines(budget: Budget, threads: usize, spill_dir: Option<PathBuf>) -> Vec<String> {
    let parts = [
        (budget.limit_bytes, "the limit, of which"),
        (budget.program_bytes, "the program's own pages"),
        (budget.slack_bytes, "the allocator's slack"),
        (budget.pool_bytes, "the pool for readers, query, shuffle and prefetch"),
    ];
    let spill_dir = spill_dir.map_or_else(
        || "nowhere: name a folder with --spill-dir".into(),
        |dir| dir.display().to_string(),
    );
    let lines = parts.map(|(bytes, what)| format!("{:>10}  {what}", show_bytes(bytes as u64)));
    lines
        .into_iter()
        .chain([format!("The query runs on up to {threads} threads, and spills to {spill_dir}")])
        .collect()
}
