//! Splits rows by a hash of their key until each part fits in memory or has only one key.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::UInt32Array;
use arrow::compute::take_arrays;
use serde::{Deserialize, Serialize};

use super::bucket_writer::BucketWriter;
use super::hash::Keys;
use super::keys::{ColumnKeys, KeySource};
use super::relation::{Halt, Relation, settle};
use super::stored::{BucketedRun, StoredRows};
use crate::error::{Error, Result};
use crate::random::mix;
use crate::rows::{Codec, sent, untyped};
use crate::task::{Driver, Stage, TaskContext, register_stage};
use crate::tuning::Tuning;
use crate::wire::{self, InlineBatch};

/// The buckets of a hash. One more, after them, takes the hot key.
const HASH_BUCKETS: usize = 256;
const HOT_BUCKET: usize = HASH_BUCKETS;

/// Splits `input` by `keys`. With no keys, all its rows are one slice.
pub(super) fn by_columns(
    input: Relation,
    keys: &[usize],
    driver: &Driver,
) -> Result<Vec<KeySlice>> {
    if keys.is_empty() {
        let part = input.store(driver)?;
        return Ok(vec![KeySlice {
            hot: part.footprint() > driver.tuning().part_bytes,
            parts: vec![part],
        }]);
    }
    repartition(vec![(input, Arc::new(ColumnKeys(keys.into())))], driver)
}

impl Relation {
    /// In the first result, each partition has all the rows of some values of `column`, and fits
    /// in memory. The second has the values with too many rows for that.
    pub fn split_by(self, column: usize, driver: &Driver) -> Result<[Self; 2]> {
        let (schema, mut parts) = (Arc::clone(&self.schema), [Vec::new(), Vec::new()]);
        for KeySlice { parts: mut own, hot } in by_columns(self, &[column], driver)? {
            let most_bytes = if hot { driver.tuning().partition_bytes } else { usize::MAX };
            parts[usize::from(hot)].push(own.swap_remove(0).into_relation(most_bytes));
        }
        Ok(parts.map(|parts| Self::concat(&schema, parts)))
    }
}

/// All the rows of some keys, from each input.
pub(super) struct KeySlice {
    pub parts: Vec<StoredRows>,
    /// The first part is too large to load, and all its rows have the same key.
    pub hot: bool,
}

/// One of the inputs that are split alike.
#[derive(Clone, Deserialize, Serialize)]
struct KeyedSide {
    #[serde(with = "wire::shared")]
    keys: Arc<dyn KeySource>,
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
}

/// Rows of each side that are still to be split.
#[derive(Deserialize, Serialize)]
struct Unsplit {
    inputs: Vec<Relation>,
    hot_key: Option<InlineBatch>,
}

/// Splits `inputs` alike. The parts of the first fit in memory; the others are only read through.
pub(super) fn repartition(
    inputs: Vec<(Relation, Arc<dyn KeySource>)>,
    driver: &Driver,
) -> Result<Vec<KeySlice>> {
    let side = |(input, keys): (Relation, _)| {
        Ok((KeyedSide { keys, codec: Codec::new(&input.schema)? }, input))
    };
    let (sides, inputs): (Vec<_>, Vec<_>) = inputs.into_iter().map(side).collect::<Result<_>>()?;
    let (mut unsplit, mut slices, tuning) =
        (vec![Unsplit { inputs, hot_key: None }], Vec::new(), driver.tuning());
    // Each level takes its most frequent key out of a bucket that is too large, so this ends.
    for level in 0.. {
        let mut too_large = Vec::new();
        for whole in split(unsplit, &sides, level, driver)? {
            for parts in group_buckets(&whole, tuning) {
                let hot = parts[0].footprint() > tuning.part_bytes;
                match hot && parts[0].buckets.start != HOT_BUCKET {
                    true => too_large.push(parts),
                    false => slices.push(KeySlice { parts, hot }),
                }
            }
        }
        if too_large.is_empty() {
            break;
        }
        let parts = too_large.iter().map(|parts| parts[0].clone()).collect();
        let hot_keys = driver.run(&FindHotKeys { parts, keys: Arc::clone(&sides[0].keys) })?;
        let again = too_large.into_iter().zip(hot_keys).map(|(parts, hot_key)| Unsplit {
            inputs: parts
                .into_iter()
                .map(|part| part.into_relation(tuning.partition_bytes))
                .collect(),
            hot_key: Some(hot_key),
        });
        unsplit = again.collect();
    }
    Ok(slices)
}

/// For each of `unsplit`, each side's rows in buckets.
fn split(
    unsplit: Vec<Unsplit>,
    sides: &[KeyedSide],
    level: u64,
    driver: &Driver,
) -> Result<Vec<Vec<StoredRows>>> {
    let mut sources = Vec::new();
    for (index, each) in unsplit.iter().enumerate() {
        for (side, input) in each.inputs.iter().enumerate() {
            sources.extend((0..input.partitions).map(|partition| (index, side, partition)));
        }
    }
    let mut runs = vec![vec![Vec::new(); sides.len()]; unsplit.len()];
    let stage = HashRows { unsplit, sides: sides.into(), sources, level };
    for (written, &(index, side, _)) in driver.run(&stage)?.into_iter().zip(&stage.sources) {
        runs[index][side].extend(written);
    }
    let stored = |(side, runs): (&KeyedSide, Vec<_>)| StoredRows {
        codec: Arc::clone(&side.codec),
        runs: runs.into(),
        buckets: 0..0,
    };
    Ok(runs.into_iter().map(|runs| sides.iter().zip(runs).map(stored).collect()).collect())
}

#[derive(Deserialize, Serialize)]
struct HashRows {
    unsplit: Vec<Unsplit>,
    sides: Vec<KeyedSide>,
    /// For each task: its place in `unsplit`, its side, and its partition of that input.
    sources: Vec<(usize, usize, usize)>,
    level: u64,
}

register_stage!(HashRows);

impl Stage for HashRows {
    type Output = Vec<BucketedRun>;

    fn tasks(&self) -> usize {
        self.sources.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let (index, side, partition) = self.sources[task];
        let (Unsplit { inputs, hot_key }, KeyedSide { keys, codec }) =
            (&self.unsplit[index], &self.sides[side]);
        let hot_key = hot_key.as_ref().map(|key| Keys(key.0.columns().into()));
        let mut writer = BucketWriter::new(codec, HOT_BUCKET + 1, context);
        inputs[side].read(partition, context, |batch| {
            let keys = Keys::new(keys.keys(&batch, 0)?)?;
            writer
                .write(&batch, &buckets_of(&keys, batch.num_rows(), self.level, hot_key.as_ref())?)
        })?;
        writer.finish()
    }
}

fn buckets_of(keys: &Keys, rows: usize, level: u64, hot_key: Option<&Keys>) -> Result<Vec<u16>> {
    let hot =
        hot_key.map(|hot| Ok::<_, Error>((hot.hashes(1)?[0], keys.equality(hot)?))).transpose()?;
    let bucket = |(row, &hash): (usize, &u64)| match &hot {
        Some((hot_hash, equal)) if hash == *hot_hash && equal(row, 0) => HOT_BUCKET as u16,
        _ => (mix(hash ^ mix(level + 1)) % HASH_BUCKETS as u64) as u16,
    };
    Ok(keys.hashes(rows)?.iter().enumerate().map(bucket).collect())
}

/// Joins neighbouring buckets for as long as they fit.
fn group_buckets(whole: &[StoredRows], tuning: &Tuning) -> Vec<Vec<StoredRows>> {
    let mut groups: Vec<Vec<StoredRows>> = Vec::new();
    let (mut loaded, mut read) = (0, 0);
    for bucket in 0..=HOT_BUCKET {
        let parts: Vec<_> = whole
            .iter()
            .map(|part| StoredRows { buckets: bucket..bucket + 1, ..part.clone() })
            .collect();
        let (first, all) =
            (parts[0].footprint(), parts.iter().map(StoredRows::footprint).sum::<usize>());
        if all == 0 {
            continue;
        }
        (loaded, read) = (loaded + first, read + all);
        // Half of what would fit: small hash tables stay in cache, and there are parts for each
        // thread.
        match groups.last_mut() {
            Some(last) if loaded <= tuning.part_bytes / 2 && read <= tuning.partition_bytes => {
                last.iter_mut().for_each(|part| part.buckets.end = bucket + 1);
            }
            _ => {
                groups.push(parts);
                (loaded, read) = (first, all);
            }
        }
    }
    groups
}

/// A task gives the most frequent key among the first rows of a part.
#[derive(Deserialize, Serialize)]
struct FindHotKeys {
    parts: Vec<StoredRows>,
    #[serde(with = "wire::shared")]
    keys: Arc<dyn KeySource>,
}

register_stage!(FindHotKeys);

impl Stage for FindHotKeys {
    type Output = InlineBatch;

    fn tasks(&self) -> usize {
        self.parts.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        const SAMPLE_ROWS: usize = 1024;
        let mut first = None;
        settle(self.parts[task].clone().into_relation(usize::MAX).run(0, context, &mut |batch| {
            first = Some(batch.slice(0, batch.num_rows().min(SAMPLE_ROWS)));
            Err(Halt::Enough)
        }))?;
        let batch = first.ok_or_else(|| Error::internal("a part that is too large has no rows"))?;
        let keys = Keys::new(self.keys.keys(&batch, 0)?)?;
        let hashes = keys.hashes(batch.num_rows())?;
        let mut counts: HashMap<u64, usize> = HashMap::new();
        hashes.iter().for_each(|&hash| *counts.entry(hash).or_default() += 1);
        let row = (0..hashes.len()).max_by_key(|&row| counts[&hashes[row]]).unwrap_or(0);
        Ok(InlineBatch(untyped(
            take_arrays(&keys.0, &UInt32Array::from(vec![row as u32]), None)?,
            1,
        )?))
    }
}
