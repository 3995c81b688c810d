//! What is asked of a cache, and what it holds.

use std::path::PathBuf;
use std::time::SystemTime;

use arrow::datatypes::SchemaRef;

use super::{Arrangement, Snapshot};
use crate::error::Result;
use crate::rows::Target;

pub(super) const WAITING: &str = "waiting for another process to build the snapshot";

/// The snapshot that a plan wants.
pub(crate) struct SnapshotRequest<'a> {
    pub key: u128,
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
    /// The disk that it takes.
    pub bytes: u64,
    /// When it was built.
    pub built: SystemTime,
    /// The name of the spec that built it, and its rows. `None` if it is unfinished or damaged.
    pub contents: Option<(String, u64)>,
    /// Whether a process is reading or building it.
    pub in_use: bool,
}

/// Takes the file that a build on this machine writes to.
pub(crate) type BuildSnapshot<'a> = &'a dyn Fn(&Target) -> Result<Snapshot>;
