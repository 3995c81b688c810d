//! The order of one epoch over a whole snapshot.
//!
//! The volumes of a large one come in an order that is drawn. Where each starts follows from the
//! snapshot's list of them, so a rank opens only those that its own positions are in.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::rules::EpochRules;
use super::windows::{EpochWindow, VolumePlace, Windows};
use super::{Snapshot, Volume};
use crate::epoch::sample;
use crate::error::Result;
use crate::memory::{Kind, Reservation};
use crate::random::Rng;
use crate::task::TaskContext;

pub(crate) struct EpochOrder {
    snapshot: Arc<Snapshot>,
    rules: EpochRules,
    threads: usize,
    /// For a snapshot with no volumes.
    whole: Option<Arc<Windows>>,
    volumes: Vec<(Volume, VolumePlace)>,
    /// Where each volume, or the whole, ends: in positions or, under `concat`, in tokens.
    ends: Vec<u64>,
    open: Mutex<OpenVolumes>,
    _memory: Reservation,
}

/// A volume stays open while one of its windows is in hand, or until another is opened.
#[derive(Default)]
struct OpenVolumes {
    in_use: HashMap<usize, Weak<Windows>>,
    latest: Option<Arc<Windows>>,
}

impl EpochOrder {
    /// Where positions do not follow from the index, this reads the tags of all rows.
    pub fn new(
        snapshot: &Arc<Snapshot>,
        rules: EpochRules,
        threads: usize,
        context: &TaskContext,
    ) -> Result<Self> {
        let whole =
            (!snapshot.is_large()).then(|| Windows::new(snapshot, rules.clone(), threads, context));
        let whole = whole.transpose()?.map(Arc::new);
        // With the snapshot's own list.
        let bytes = snapshot.volume_entries().count() * 2 * size_of::<(Volume, VolumePlace)>();
        let mut order = Self {
            snapshot: Arc::clone(snapshot),
            ends: whole.iter().map(|windows| windows.end()).collect(),
            volumes: Vec::new(),
            open: Mutex::default(),
            _memory: context.pool.reserve(
                Kind::Shuffle,
                bytes,
                "the order of the snapshot's volumes",
            )?,
            rules,
            threads,
            whole,
        };
        let (arrangement, [seed, epoch], mut next) =
            (snapshot.arrangement, order.rules.key, VolumePlace::default());
        for (section, volumes) in (0..).zip(&snapshot.volumes) {
            let mut drawn = Vec::from_iter(volumes);
            Rng::new("volumes", &[seed, epoch, section]).shuffle(&mut drawn);
            for volume in drawn {
                order.volumes.push((volume.clone(), next));
                let entry = volume.entry;
                next.start += if order.rules.counts_by_tags(arrangement) {
                    order.volume(next.number, context)?.end() - next.start
                } else if arrangement.weight.is_some() {
                    sample::drawn(next.weight, entry.sum)
                } else if arrangement.packs {
                    entry.sum as u64
                } else {
                    entry.rows
                };
                (next.number, next.weight) = (next.number + 1, next.weight + entry.sum);
                order.ends.push(next.start);
            }
        }
        Ok(order)
    }

    fn volume(&self, number: usize, context: &TaskContext) -> Result<Arc<Windows>> {
        if let Some(whole) = &self.whole {
            return Ok(Arc::clone(whole));
        }
        let mut open = context.cancel.lock(&self.open)?;
        if let Some(windows) = open.in_use.get(&number).and_then(Weak::upgrade) {
            return Ok(windows);
        }
        let (volume, place) = &self.volumes[number];
        let runs = volume.open(&self.snapshot, context)?;
        let windows =
            Arc::new(Windows::at(Some(*place), &runs, self.rules.clone(), self.threads, context)?);
        open.in_use.retain(|_, windows| windows.strong_count() > 0);
        open.in_use.insert(number, Arc::downgrade(&windows));
        Ok(Arc::clone(open.latest.insert(windows)))
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// How many positions there are. If more rows are to follow, they fill up the last sequence, so
    /// that does not count yet.
    pub fn total(&self, is_final: bool) -> u64 {
        let (end, unit) = (self.ends.last().copied().unwrap_or(0), self.rules.unit());
        if is_final { end.div_ceil(unit) } else { end / unit }
    }

    /// Each window that has a part in `positions`, of which there are some, with that part.
    pub fn parts<'a>(
        &'a self,
        positions: &Range<u64>,
        context: &'a TaskContext,
    ) -> impl Iterator<Item = Result<(EpochWindow, Range<u64>)>> + use<'a> {
        let (unit, positions) = (self.rules.unit(), positions.clone());
        let start = |number: usize| number.checked_sub(1).map_or(0, |before| self.ends[before]);
        let first = self.ends.partition_point(|&end| end <= positions.start * unit);
        let volumes =
            (first..self.ends.len()).take_while(move |&it| start(it) < positions.end * unit);
        volumes.filter(move |&number| start(number) < self.ends[number]).flat_map(move |number| {
            let (parts, error) = match self.volume(number, context) {
                Ok(windows) => (Some(windows.parts(positions.clone())), None),
                Err(error) => (None, Some(Err(error))),
            };
            parts.into_iter().flatten().map(Ok).chain(error)
        })
    }

    /// Under a token budget, the position at which each batch ends.
    pub fn batch_ends(&self, context: &TaskContext) -> Result<Option<Vec<u64>>> {
        let Some(buckets) = self.rules.buckets.filter(|buckets| buckets.max_tokens.is_some())
        else {
            return Ok(None);
        };
        let mut ends = Vec::new();
        for number in 0..self.ends.len() {
            ends.extend(self.volume(number, context)?.batch_ends(
                buckets,
                self.threads,
                context,
            )?);
        }
        Ok(Some(ends))
    }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;

    use super::*;
    use crate::epoch::{Batching, Division, Last, Schedule};
    use crate::memory::{MIB, Pool};
    use crate::rows::{BlockEnd, Run, schema_of};
    use crate::snapshot::cache_dir::CacheDir;
    use crate::snapshot::cache_files::shard_file;
    use crate::snapshot::{Arrangement, RowOrder, StoredRun};

    const RANKS: u64 = 1024;

    /// Its runs have only indexes, of rows of 128 bytes. All volumes share them.
    fn synthetic(bytes: u64, context: &TaskContext) -> Result<Arc<Snapshot>> {
        let shuffled = Arrangement { order: RowOrder::Shuffled, ..Arrangement::ORDERED };
        let like = Snapshot::empty(&schema_of([("id", DataType::Int64)]), shuffled, &[])?;
        let nowhere = shard_file(&CacheDir::open("".as_ref(), &context.pool)?, 0);
        let run = |number: u32| {
            // Few blocks keep this quick, and each stretch still has several.
            let rows = 21_000 + number % 97;
            let ends = (1..=6).map(|block| BlockEnd(block * rows * 128, block * rows));
            Run::remote(&nowhere, 0, ends.collect(), 0, &context.pool).map(StoredRun::new)
        };
        let volume =
            Volume::new(0, like.with_sections([(0..512).map(run).collect::<Result<_>>()?]));
        let volumes = vec![vec![volume.clone(); bytes.div_ceil(volume.entry.bytes) as usize]];
        Ok(Arc::new(Snapshot { volumes, ..like }))
    }

    fn ranks_read_each_block_once(bytes: u64) -> Result<()> {
        let (cancel, monitor, tuning) = Default::default();
        let context = &TaskContext { pool: Pool::minimal(), cancel, monitor, tuning };
        let snapshot = synthetic(bytes, context)?;
        let order = EpochOrder::new(&snapshot, EpochRules::default(), 1, context)?;
        let division = Division { world: RANKS, batch: 1024, last: Last::Drop, lanes: None };
        let batching = Batching { in_turn: false, ends: None, lanes: 1, ranks: RANKS };
        let all = std::iter::once(0..order.total(true)).collect();
        let schedule = Schedule::new(all, division, batching)?;
        let mut reads = vec![vec![0u8; 512 * 6]; order.volumes.len()];
        let (mut requests, mut fetched, mut shared, mut last) = (0, 0, 0, None);
        for positions in (0..RANKS).flat_map(|rank| schedule.stretch(rank, 0)) {
            for part in order.parts(&positions, context) {
                let window = part?.0;
                let is_shared = last.replace(window.id()) == Some(window.id());
                shared += u64::from(is_shared);
                for (first, run, blocks) in window.of.stretches(&[window.number]) {
                    let own = &mut reads[window.id().0][first as usize..][..blocks.len()];
                    own.iter_mut().for_each(|count| *count += u8::from(!is_shared));
                    (requests, fetched) = (requests + 1, fetched + run.bytes_in(blocks).len());
                }
            }
        }
        let (counts, mean) = (reads.concat(), fetched as f64 / requests as f64 / MIB as f64);
        println!("{requests} requests of {mean:.2} MiB; {shared} windows are read by two ranks");
        // What `drop` leaves out is less than a step, which is nine windows.
        assert!(counts.iter().filter(|&&count| count == 0).count() <= 9 * 6);
        assert!(counts.iter().all(|&count| count <= 1) && shared < RANKS && mean >= 4.0);
        Ok(())
    }

    #[test]
    fn the_ranks_read_a_terabyte_once_in_large_requests() -> Result<()> {
        ranks_read_each_block_once(1_000_000_000_000)
    }

    #[test]
    #[ignore = "takes minutes unoptimised"]
    fn the_ranks_read_100_terabytes_once_in_large_requests() -> Result<()> {
        ranks_read_each_block_once(100_000_000_000_000)
    }
}
