//! The snapshot: the query's rows, decoded and unpadded, from which every epoch is read.
//!
//! For a shuffle, each run is permuted once, with no seed, so one snapshot serves them all. An
//! epoch deals the runs' blocks over windows and permutes each window. That costs one write, and
//! one read for each epoch, with no sort.

mod bucket;
mod build;
pub(crate) mod cache;
mod cache_files;
mod claim;
mod download;
mod entry;
mod folder;
mod format;
mod pack;
mod read;
mod windows;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::batch::Cuts;
use crate::error::Result;
use crate::random::mix;
use crate::rows::{Codec, Run, sent};
pub(crate) use cache_files::CacheFiles;
pub(crate) use download::Download;
pub use entry::CacheEntry;
pub(crate) use entry::SnapshotRequest;
pub(crate) use pack::Packing;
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
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Snapshot {
    #[serde(with = "sent::codec")]
    pub codec: Arc<Codec>,
    pub arrangement: Arrangement,
    #[serde(skip)]
    pub cuts: Cuts,
    /// What the codec was narrowed by.
    widths: Vec<u8>,
    /// Sections follow each other in every epoch, and only the runs within one are mixed.
    sections: Vec<Vec<StoredRun>>,
    /// Whatever tells `cache clear` that it is in use.
    #[serde(skip)]
    _lease: Option<Box<dyn Send + Sync>>,
}

impl Snapshot {
    fn runs(&self) -> impl Iterator<Item = &Arc<Run>> {
        self.sections.iter().flatten().map(|run| &run.rows)
    }

    /// The parts of the cache that hold its runs.
    fn parts(&self) -> BTreeSet<u64> {
        self.runs().filter_map(|run| run.stored_at()?.0).collect()
    }

    pub fn rows(&self) -> u64 {
        self.runs().map(|run| run.rows_in(run.all()) as u64).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.runs().map(|run| run.bytes_in(run.all()).len() as u64).sum()
    }

    /// A hash of all the rows, in their stored order.
    pub fn digest(&self) -> String {
        format!("{:016x}", self.runs().fold(0, |digest, run| mix(digest ^ run.digest)))
    }
}
