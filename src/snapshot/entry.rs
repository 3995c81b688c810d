//! What is asked of a cache, and what it holds.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::SystemTime;

use arrow::datatypes::SchemaRef;

use super::{Arrangement, Snapshot};
use crate::error::Result;
use crate::rows::Target;

pub(super) const WAITING: &str = "waiting for another process to build the snapshot";

/// The settings `cache` and `cache_size`.
#[derive(Clone)]
pub(crate) struct Cache {
    pub path: PathBuf,
    pub most_bytes: Option<u64>,
}

/// The snapshot that a plan wants.
pub(crate) struct SnapshotRequest<'a> {
    pub key: u128,
    /// The key of a snapshot of version 1, which is to be read if it is still there.
    pub earlier_key: Option<u128>,
    pub spec: &'a str,
    pub schema: &'a SchemaRef,
    pub arrangement: Arrangement,
}

/// One snapshot in a cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// Its file, or its URL.
    pub path: PathBuf,
    /// The disk that it takes. A shard that several snapshots have counts for the newest.
    pub bytes: u64,
    /// When it was built.
    pub built: SystemTime,
    /// The name of the spec that built it, and its rows. `None` if it is unfinished or damaged.
    pub contents: Option<(String, u64)>,
    /// Whether a process is reading or building it.
    pub in_use: bool,
}

/// An entry, with the keys in the folder of shards that belong to it.
pub(super) struct ListedSnapshot {
    pub entry: CacheEntry,
    pub key: u128,
    /// The shards that its epochs read.
    pub reads: BTreeSet<u128>,
    pub made_from: BTreeSet<u128>,
}

/// Takes the file that a build on this machine writes to.
pub(crate) type BuildSnapshot<'a> = &'a dyn Fn(&Target) -> Result<Snapshot>;
