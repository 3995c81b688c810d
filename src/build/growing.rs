//! What a build of the progressive shuffle keeps while its threads are stopped.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::query::Relation;
use crate::snapshot::{GrowingSnapshot, PartitionKeys, ShardCache, Snapshot};

pub(crate) struct ProgressiveBuild {
    pub growing: GrowingSnapshot,
    /// `None` once they are stored, or if the cache has them all.
    pub(super) rows: Mutex<Option<Relation>>,
    pub(super) shards: Option<(ShardCache, PartitionKeys)>,
    /// The snapshot, and whether any of it was built here. Locked while it is built.
    pub(super) finished: Mutex<Option<(Arc<Snapshot>, bool)>>,
}
