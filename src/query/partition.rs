//! Splits rows by a hash of their key until each part fits in memory or has only one key.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;

use super::Relation;
use super::hash::Keys;
use super::part::{BucketedRun, Part, SPILL};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::random::mix;
use crate::rows::{Arena, Codec, ROW_OVERHEAD_BYTES, Run};
use crate::work::Work;

/// The buckets of a hash. One more, after them, takes the hot key.
const HASH_BUCKETS: usize = 256;
const HOT_BUCKET: usize = HASH_BUCKETS;

pub(super) type KeyFn = Arc<dyn Fn(&RecordBatch) -> Result<Vec<ArrayRef>> + Send + Sync>;

/// Splits `input` by `keys`. With no keys, all its rows are one slice.
pub(super) fn by_columns(input: Relation, keys: &[usize], work: &Work) -> Result<Vec<Slice>> {
    if keys.is_empty() {
        let part = Part::store(&input, work)?;
        return Ok(vec![Slice { hot: part.weight() > work.tuning.part_bytes, parts: vec![part] }]);
    }
    let keys = keys.to_vec();
    let key_fn: KeyFn =
        Arc::new(move |batch| Ok(keys.iter().map(|&key| Arc::clone(batch.column(key))).collect()));
    partition(vec![(input, key_fn)], work)
}

/// All the rows of some keys, from each input.
pub(super) struct Slice {
    pub parts: Vec<Part>,
    /// The first part is too large to load, and all its rows have the same key.
    pub hot: bool,
}

/// Inputs that are still to be split.
struct Pending {
    inputs: Vec<Relation>,
    hot_key: Option<Keys>,
}

/// Splits `inputs` alike. The parts of the first fit in memory; the others are only read through.
pub(super) fn partition(inputs: Vec<(Relation, KeyFn)>, work: &Work) -> Result<Vec<Slice>> {
    let (inputs, key_fns): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
    let codecs =
        inputs.iter().map(|input| Codec::new(&input.schema)).collect::<Result<Vec<_>>>()?;
    let mut pending = vec![Pending { inputs, hot_key: None }];
    let mut slices = Vec::new();
    // Each level takes its most frequent key out of a bucket that is too large, so this ends.
    for level in 0.. {
        let jobs: Vec<(usize, usize, usize)> = (pending.iter().enumerate())
            .flat_map(|(index, each)| {
                let sides = each.inputs.iter().enumerate();
                sides.flat_map(move |(side, input)| {
                    (0..input.pieces).map(move |piece| (index, side, piece))
                })
            })
            .collect();
        let written = work.each_anywhere(jobs.len(), |job, work| {
            let (index, side, piece) = jobs[job];
            let Pending { inputs, hot_key } = &pending[index];
            let buckets =
                |batch: &RecordBatch| buckets_of(batch, &key_fns[side], level, hot_key.as_ref());
            write_piece(&inputs[side], piece, &codecs[side], buckets, work)
        })?;
        let mut runs = vec![vec![Vec::new(); codecs.len()]; pending.len()];
        for (&(index, side, _), written) in jobs.iter().zip(written) {
            runs[index][side].extend(written);
        }
        pending.clear();
        for runs in runs {
            let whole: Vec<_> = (codecs.iter().zip(runs))
                .map(|(codec, runs)| Part {
                    codec: Arc::clone(codec),
                    runs: runs.into(),
                    buckets: 0..0,
                })
                .collect();
            for parts in group_buckets(&whole, work) {
                let too_large = parts[0].weight() > work.tuning.part_bytes;
                if too_large && parts[0].buckets.start != HOT_BUCKET {
                    let hot_key = Some(most_frequent_key(&parts[0], &key_fns[0], work)?);
                    let inputs =
                        parts.into_iter().map(|part| part.into_relation(work.tuning.piece_bytes));
                    pending.push(Pending { inputs: inputs.collect(), hot_key });
                } else {
                    slices.push(Slice { parts, hot: too_large });
                }
            }
        }
        if pending.is_empty() {
            break;
        }
    }
    Ok(slices)
}

fn buckets_of(
    batch: &RecordBatch,
    key_fn: &KeyFn,
    level: u64,
    hot_key: Option<&Keys>,
) -> Result<Vec<u16>> {
    let keys = Keys::new(key_fn(batch)?)?;
    let hashes = keys.hashes(batch.num_rows())?;
    let hot =
        hot_key.map(|hot| Ok::<_, Error>((hot.hashes(1)?[0], keys.equality(hot)?))).transpose()?;
    let bucket = |(row, &hash): (usize, &u64)| match &hot {
        Some((hot_hash, equal)) if hash == *hot_hash && equal(row, 0) => HOT_BUCKET as u16,
        _ => (mix(hash ^ mix(level + 1)) % HASH_BUCKETS as u64) as u16,
    };
    Ok(hashes.iter().enumerate().map(bucket).collect())
}

fn write_piece(
    input: &Relation,
    piece: usize,
    codec: &Arc<Codec>,
    buckets_of: impl Fn(&RecordBatch) -> Result<Vec<u16>>,
    work: &Work,
) -> Result<Vec<BucketedRun>> {
    let mut arena = Arena::new(codec, Kind::Query, work);
    let (mut runs, mut buckets) = (Vec::new(), Vec::new());
    input.run(piece, work, &mut |batch| {
        buckets.extend(buckets_of(&batch)?);
        arena.extend(&batch, None, |full| {
            runs.push(write_run(full, &buckets[..full.rows()], work)?);
            buckets.drain(..full.rows());
            Ok(())
        })
    })?;
    if arena.rows() > 0 {
        runs.push(write_run(&arena, &buckets, work)?);
    }
    Ok(runs)
}

fn write_run(arena: &Arena, buckets: &[u16], work: &Work) -> Result<BucketedRun> {
    let (order, bounds) =
        super::groups::sort_by_group(buckets.iter().map(|&b| b as usize), HOT_BUCKET + 1);
    let rows = arena.in_order(&order);
    // A full bucket is usually one block. A hot one is cut, so that it can be read a little at a time.
    let max_weight = 4 * work.tuning.block_bytes;
    let (mut cuts, mut starts) = (Vec::new(), vec![0]);
    for bucket in bounds.windows(2) {
        let mut weight = 0;
        for index in bucket[0] as usize..bucket[1] as usize {
            weight += rows.row(index).len() + ROW_OVERHEAD_BYTES;
            if weight >= max_weight || index + 1 == bucket[1] as usize {
                cuts.push(index + 1);
                weight = 0;
            }
        }
        starts.push(cuts.len() as u32);
    }
    let run = Run::write(
        #[inline(always)]
        move |place| rows.row(place),
        &cuts,
        &SPILL,
        work,
    )?;
    Ok(BucketedRun { run, starts: starts.into() })
}

/// Joins neighbouring buckets for as long as they fit.
fn group_buckets(whole: &[Part], work: &Work) -> Vec<Vec<Part>> {
    let mut groups: Vec<Vec<Part>> = Vec::new();
    let (mut loaded, mut read) = (0, 0);
    for bucket in 0..=HOT_BUCKET {
        let parts: Vec<_> =
            whole.iter().map(|part| Part { buckets: bucket..bucket + 1, ..part.clone() }).collect();
        let (first, all) = (parts[0].weight(), parts.iter().map(Part::weight).sum::<usize>());
        if all == 0 {
            continue;
        }
        (loaded, read) = (loaded + first, read + all);
        // Half of what would fit: small hash tables stay in cache, and there are parts for each thread.
        match groups.last_mut() {
            Some(last)
                if loaded <= work.tuning.part_bytes / 2 && read <= work.tuning.piece_bytes =>
            {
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

/// The most frequent key among the first rows of `part`.
fn most_frequent_key(part: &Part, key_fn: &KeyFn, work: &Work) -> Result<Keys> {
    let mut found = None;
    let first_chunk = part.clone().into_relation(usize::MAX).limit(0, Some(1024));
    first_chunk.run(0, work, &mut |batch| {
        if found.is_none() {
            let keys = Keys::new(key_fn(&batch)?)?;
            let hashes = keys.hashes(batch.num_rows())?;
            let mut counts: HashMap<u64, usize> = HashMap::new();
            hashes.iter().for_each(|&hash| *counts.entry(hash).or_default() += 1);
            let row = (0..hashes.len()).max_by_key(|&row| counts[&hashes[row]]).unwrap_or(0);
            found = Some(Keys(take_arrays(&keys.0, &UInt32Array::from(vec![row as u32]), None)?));
        }
        Ok(())
    })?;
    found.ok_or_else(|| Error::internal("a part that is too large has no rows"))
}
