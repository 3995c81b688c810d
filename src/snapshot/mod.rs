//! The snapshot: the query's rows, decoded and unpadded, from which every epoch is read.
//!
//! For a shuffle, each run is permuted once, with no seed, so one snapshot serves them all. An
//! epoch deals the runs' blocks over windows and permutes each window. That costs one write, and
//! one read for each epoch, with no sort. A large one is first mixed into volumes.

mod agreement;
mod arrangement;
mod blocks;
mod bucket;
mod build;
pub(crate) mod cache;
mod cache_dir;
mod cache_files;
mod claim;
mod download;
mod entry;
mod evict;
mod folder;
mod format;
mod kept;
mod large;
mod lease;
mod mix;
mod numbers;
mod order;
mod pack;
mod passes;
mod progressive;
mod provenance;
mod read;
mod rules;
mod sequences;
mod shards;
mod skipped;
mod tags;
mod trace;
mod volume;
mod window;
mod windows;
mod writer;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::rows::{Codec, Run, sent};
use crate::task::TaskContext;
use crate::wire;
pub(crate) use agreement::{agree_on_files, announce_files};
pub(crate) use arrangement::{Arrangement, RowNumbering, RowOrder};
pub(crate) use cache_dir::CacheDir;
#[cfg(feature = "cluster")]
pub(crate) use cache_dir::random_number;
pub(crate) use cache_files::CacheFiles;
use cache_files::HexKey;
pub(crate) use cache_files::VERSION;
pub(crate) use download::Download;
pub use entry::CacheEntry;
pub(crate) use entry::{Cache, SnapshotRequest};
pub(crate) use kept::keep_chunks;
pub(crate) use lease::Lease;
pub(crate) use order::EpochOrder;
pub(crate) use pack::PackedOnce;
pub(crate) use passes::ViewPasses;
pub(crate) use progressive::GrowingSnapshot;
pub(crate) use provenance::{PlaceIndex, Provenance, partition_and_row};
use provenance::{RunOrigin, RunShape};
pub(crate) use rules::{Buckets, EpochRules, WindowSize};
pub(crate) use sequences::Packing;
pub(crate) use shards::{PartitionKeys, ShardCache, ShardCounts};
pub(crate) use skipped::SkippedRows;
pub(crate) use tags::has_length;
pub(crate) use trace::TracedRow;
pub(crate) use window::LoadedWindow;
pub(crate) use windows::{EpochWindow, WindowId};

#[derive(Clone, Deserialize, Serialize)]
struct StoredRun {
    #[serde(with = "sent::run")]
    rows: Arc<Run>,
    /// For rows with sizes, the tags again in matching blocks, to count without reading rows.
    #[serde(with = "sent::optional_run")]
    tags: Option<Arc<Run>>,
    /// If the arrangement has a numbering, the numbers in matching blocks.
    #[serde(with = "sent::optional_run")]
    numbers: Option<Arc<Run>>,
    /// One for each block, if the arrangement has sums.
    #[serde(with = "wire::shared")]
    sums: Arc<[u64]>,
    origin: RunOrigin,
    /// All of them, except in the first epoch of the progressive shuffle.
    blocks: Range<usize>,
    /// The rows may be read from a local copy, which does not know this.
    in_shard: Option<ShardPlace>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
struct ShardPlace {
    key: u128,
    /// Those of [`StoredRun::parts`].
    starts: [Option<u64>; 3],
}

impl StoredRun {
    fn new(rows: Arc<Run>) -> Self {
        let (tags, numbers, sums, origin, in_shard) = Default::default();
        Self { blocks: rows.all(), rows, tags, numbers, sums, origin, in_shard }
    }

    /// Its rows, tags and numbers.
    fn parts(&self) -> [Option<&Arc<Run>>; 3] {
        [Some(&self.rows), self.tags.as_ref(), self.numbers.as_ref()]
    }

    fn shape(&self) -> RunShape {
        let all = self.rows.all();
        RunShape(self.origin, self.rows.rows_in(all.clone()) as u32, all.len() as u32)
    }

    /// With each of its parts changed.
    fn try_map(&self, mut change: impl FnMut(&Arc<Run>) -> Result<Arc<Run>>) -> Result<Self> {
        let rows = change(&self.rows)?;
        let [tags, numbers] = [&self.tags, &self.numbers].map(|it| it.as_ref().map(&mut change));
        Ok(Self { rows, tags: tags.transpose()?, numbers: numbers.transpose()?, ..self.clone() })
    }

    fn footprint(&self) -> usize {
        self.rows.footprint_in(self.blocks.clone())
    }
}

/// What one task has stored.
#[derive(Clone, Default, Deserialize, Serialize)]
struct TaskRuns {
    runs: Vec<StoredRun>,
    /// Its part of [`Provenance::partitions`].
    partitions: Vec<u64>,
}

impl TaskRuns {
    /// Tells the runs that they are of `partition`.
    fn of_partition(mut self, partition: usize) -> Self {
        for run in &mut self.runs {
            if let RunOrigin::Written(own, ..) = &mut run.origin {
                *own = partition;
            }
        }
        self
    }

    /// For a partition's shard that does not say how its runs were made, which its `number` tells.
    fn completed(mut self, number: usize, arrangement: Arrangement) -> Self {
        if self.partitions.is_empty() && arrangement.numbering.is_none() {
            let mut rows = 0;
            for (index, run) in self.runs.iter_mut().enumerate() {
                let name = (!arrangement.is_ordered()).then_some([number, index]);
                run.origin = RunOrigin::Written(0, rows, name);
                rows += u64::from(run.shape().1);
            }
            self.partitions.push(rows);
        }
        self
    }

    /// From those of each partition.
    fn joined(all: Vec<Self>) -> Self {
        let mut joined = Self::default();
        for (partition, own) in all.into_iter().enumerate() {
            let Self { runs, partitions } = own.of_partition(partition);
            joined.runs.extend(runs);
            joined.partitions.extend(partitions);
        }
        joined
    }
}

/// What an epoch must know of a volume that it has not opened.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct VolumeEntry {
    key: HexKey,
    rows: u64,
    bytes: u64,
    /// Of its blocks' sums, if the arrangement has any.
    sum: u128,
    digest: u64,
}

#[derive(Clone)]
struct Volume {
    entry: VolumeEntry,
    location: VolumeLocation,
}

#[derive(Clone)]
enum VolumeLocation {
    Open(Arc<Snapshot>),
    /// In the cache of this snapshot.
    Cached(Arc<CacheFiles>),
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Snapshot {
    #[serde(with = "sent::codec")]
    pub codec: Arc<Codec>,
    pub arrangement: Arrangement,
    #[serde(skip)]
    pub cuts: Cuts,
    /// The keys of what was kept in the cache on the way to it, which a later build may use again.
    #[serde(skip)]
    pub made_from: BTreeSet<u128>,
    /// For the progressive shuffle, the shard of each of the query's partitions.
    #[serde(skip)]
    pub partitions: Vec<u128>,
    /// Unset if an earlier release stored it, and for stored volumes until it is asked for.
    #[serde(skip)]
    provenance: Arc<OnceLock<Provenance>>,
    /// What the codec was narrowed by.
    widths: Vec<u8>,
    /// Sections follow each other in every epoch, and only the runs within one are mixed.
    sections: Vec<Vec<StoredRun>>,
    /// The sections of a large snapshot, which has no runs of its own.
    #[serde(skip)]
    volumes: Vec<Vec<Volume>>,
    /// Whatever tells other processes that it is in use.
    #[serde(skip)]
    _lease: Option<Box<dyn Send + Sync>>,
}

impl Snapshot {
    /// One with no rows yet. `widths` may go on past the `stored` columns.
    pub fn empty(stored: &SchemaRef, arrangement: Arrangement, widths: &[u8]) -> Result<Self> {
        let widths: Vec<_> = widths.iter().copied().take(stored.fields().len()).collect();
        Ok(Self::of(arrangement.codec(stored, &widths)?, arrangement, widths))
    }

    fn of(codec: Arc<Codec>, arrangement: Arrangement, widths: Vec<u8>) -> Self {
        let (cuts, made_from, partitions, provenance, sections, volumes, _lease) =
            Default::default();
        Self {
            codec,
            arrangement,
            cuts,
            made_from,
            partitions,
            provenance,
            widths,
            sections,
            volumes,
            _lease,
        }
    }

    fn with_provenance(self, provenance: Provenance) -> Self {
        Self { provenance: Arc::new(provenance.into()), ..self }
    }

    pub fn provenance(&self, context: &TaskContext) -> Result<&Provenance> {
        if let (None, Some(first)) = (self.provenance.get(), self.volumes.iter().flatten().next()) {
            let _ = self.provenance.set(first.read_provenance(context)?);
        }
        self.provenance.get().ok_or_else(|| {
            Error::state("an earlier release stored this snapshot, without the places of its rows")
                .with_help("run without the cache, or empty it with `loader cache clear`")
        })
    }

    /// One with the same columns, and these rows.
    fn with_sections(&self, sections: impl IntoIterator<Item = Vec<StoredRun>>) -> Self {
        let sections = sections.into_iter().filter(|section| !section.is_empty()).collect();
        Self {
            sections,
            ..Self::of(Arc::clone(&self.codec), self.arrangement, self.widths.clone())
        }
    }

    /// Its rows, and after them those of each of `others`.
    pub fn followed_by(&self, others: &[&Self]) -> Self {
        let all = [&self].into_iter().chain(others);
        let (provenance, volumes) =
            (Arc::clone(&self.provenance), all.clone().flat_map(|it| it.volumes.clone()));
        Self {
            provenance,
            volumes: volumes.collect(),
            ..self.with_sections(all.flat_map(|it| it.sections.clone()))
        }
    }

    /// Whether it is stored in volumes.
    pub fn is_large(&self) -> bool {
        !self.volumes.is_empty()
    }

    fn volume_entries(&self) -> impl Iterator<Item = &VolumeEntry> {
        self.volumes.iter().flatten().map(|volume| &volume.entry)
    }

    /// The columns, without the tags.
    fn stored_schema(&self) -> SchemaRef {
        let fields = self.codec.schema().fields();
        Arc::new(Schema::new(&fields[..fields.len() - self.arrangement.tags()]))
    }

    fn stored_runs(&self) -> impl Iterator<Item = &StoredRun> {
        self.sections.iter().flatten()
    }

    fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.stored_runs().map(|run| &run.rows)
    }

    pub fn rows(&self) -> u64 {
        let of_runs = self.stored_runs().map(|run| run.rows.rows_in(run.blocks.clone()) as u64);
        of_runs.chain(self.volume_entries().map(|volume| volume.rows)).sum()
    }

    pub fn bytes(&self) -> u64 {
        let of_runs =
            self.stored_runs().map(|run| run.rows.bytes_in(run.blocks.clone()).len() as u64);
        of_runs.chain(self.volume_entries().map(|volume| volume.bytes)).sum()
    }

    /// A hash of all the rows, in their stored order.
    pub fn digest(&self) -> String {
        format!("{:016x}", self.digest_bits())
    }

    fn digest_bits(&self) -> u64 {
        let all =
            self.runs().map(|run| run.digest).chain(self.volume_entries().map(|it| it.digest));
        all.fold(0, |digest, own| crate::random::mix(digest ^ own))
    }
}
