//! The snapshot: the query's rows, decoded and unpadded, from which every epoch is read.
//!
//! For a shuffle, each run is permuted once, with no seed, so one snapshot serves them all. An
//! epoch deals the runs' blocks over windows and permutes each window. That costs one write, and
//! one read for each epoch, with no sort.

mod agreement;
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
mod lease;
mod mix;
mod pack;
mod progressive;
mod read;
mod shards;
mod windows;
mod writer;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::batch::Cuts;
use crate::error::Result;
use crate::rows::{Codec, Run, sent};
pub(crate) use agreement::{agree_on_files, announce_files};
pub(crate) use cache_dir::CacheDir;
#[cfg(feature = "cluster")]
pub(crate) use cache_dir::random_number;
#[cfg(feature = "cluster")]
pub(crate) use cache_files::CacheFiles;
pub(crate) use cache_files::VERSION;
pub(crate) use download::Download;
pub use entry::CacheEntry;
pub(crate) use entry::{Cache, SnapshotRequest};
pub(crate) use kept::keep_chunks;
pub(crate) use lease::Lease;
pub(crate) use pack::Packing;
pub(crate) use progressive::GrowingSnapshot;
pub(crate) use shards::{PartitionKeys, ShardCache, ShardCounts};
pub(crate) use windows::{Buckets, Windows};

/// How an epoch orders the stored rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Arrangement {
    Ordered,
    Shuffled,
    /// In order of a tag that numbers the sort keys, and shuffled within each.
    Grouped,
    /// Shuffled, and then batched by a tag that is the length of this column.
    Bucketed(usize),
}

impl Arrangement {
    fn is_tagged(self) -> bool {
        matches!(self, Self::Grouped | Self::Bucketed(_))
    }

    fn codec(self, stored: &SchemaRef, widths: &[u8]) -> Result<Arc<Codec>> {
        let tag = self.is_tagged().then(tag_field);
        let fields: Vec<_> = stored.fields().iter().cloned().chain(tag).collect();
        Codec::narrowed(&Arc::new(Schema::new(fields)), widths)
    }
}

fn tag_field() -> Arc<Field> {
    Arc::new(Field::new("tag", DataType::UInt64, true))
}

fn tag_codec() -> Result<Arc<Codec>> {
    Codec::new(&Arc::new(Schema::new(vec![tag_field()])))
}

#[derive(Clone, Deserialize, Serialize)]
struct StoredRun {
    #[serde(with = "sent::run")]
    rows: Arc<Run>,
    /// When bucketed, the tags again in matching blocks, to count batches without reading rows.
    #[serde(with = "sent::optional_run")]
    tags: Option<Arc<Run>>,
    /// All of them, except in the first epoch of the progressive shuffle.
    blocks: Range<usize>,
    /// The rows may be read from a local copy, which does not know this.
    #[serde(skip)]
    in_shard: Option<ShardPlace>,
}

#[derive(Clone, Copy, Hash)]
struct ShardPlace {
    key: u128,
    start: u64,
    tags_start: Option<u64>,
}

impl StoredRun {
    fn new(rows: Arc<Run>, tags: Option<Arc<Run>>) -> Self {
        Self { blocks: rows.all(), rows, tags, in_shard: None }
    }

    fn footprint(&self) -> usize {
        self.rows.footprint_in(self.blocks.clone())
    }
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
    /// What the codec was narrowed by.
    widths: Vec<u8>,
    /// Sections follow each other in every epoch, and only the runs within one are mixed.
    sections: Vec<Vec<StoredRun>>,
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
        let (cuts, made_from, partitions, sections, _lease) = Default::default();
        Self { codec, arrangement, cuts, made_from, partitions, widths, sections, _lease }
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
        self.with_sections([&self].into_iter().chain(others).flat_map(|it| it.sections.clone()))
    }

    /// The columns, without the tag.
    fn stored_schema(&self) -> SchemaRef {
        let fields = self.codec.schema().fields();
        Arc::new(Schema::new(&fields[..fields.len() - usize::from(self.arrangement.is_tagged())]))
    }

    fn stored_runs(&self) -> impl Iterator<Item = &StoredRun> {
        self.sections.iter().flatten()
    }

    fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.stored_runs().map(|run| &run.rows)
    }

    pub fn rows(&self) -> u64 {
        self.stored_runs().map(|run| run.rows.rows_in(run.blocks.clone()) as u64).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.stored_runs().map(|run| run.rows.bytes_in(run.blocks.clone()).len() as u64).sum()
    }

    /// A hash of all the rows, in their stored order.
    pub fn digest(&self) -> String {
        let digest = self.runs().fold(0, |digest, run| crate::random::mix(digest ^ run.digest));
        format!("{digest:016x}")
    }
}
