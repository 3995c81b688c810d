//! A volume: some runs of a large snapshot, each a uniform sample of all its rows.
//!
//! In a cache it is a snapshot of its own among the shards, with a part for each run. The large
//! snapshot lists only its volumes, and a rank opens each when it comes to it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use xxhash_rust::xxh3::xxh3_64;

use super::cache_files::{CacheFiles, FINISHED, HexKey};
use super::entry::SnapshotRequest;
use super::format::{self, SnapshotSource, Stored};
use super::provenance::Provenance;
use super::{Snapshot, Volume, VolumeEntry, VolumeLocation};
use crate::error::{Error, Result};
use crate::memory::Kind;
use crate::rows::StoredFile;
use crate::task::TaskContext;

/// The first volume has this file too, for the whole snapshot. Only `trace` and `skip_rows` read
/// it.
const PROVENANCE: &str = "provenance";

impl Volume {
    pub fn new(key: u128, runs: Snapshot) -> Self {
        let sum = runs.stored_runs().flat_map(|run| &*run.sums).map(|&sum| u128::from(sum)).sum();
        let (rows, bytes, digest) = (runs.rows(), runs.bytes(), runs.digest_bits());
        let entry = VolumeEntry { key: HexKey(key), rows, bytes, sum, digest };
        Self { entry, location: VolumeLocation::Open(Arc::new(runs)) }
    }

    pub fn stored(entry: VolumeEntry, snapshot: &Arc<CacheFiles>) -> Self {
        Self { entry, location: VolumeLocation::Cached(Arc::clone(snapshot)) }
    }

    pub fn is_in_a_store(&self) -> bool {
        matches!(&self.location, VolumeLocation::Cached(files) if files.dir.remote_dir().is_some())
    }

    /// `like` has its columns.
    pub fn open(&self, like: &Snapshot, context: &TaskContext) -> Result<Arc<Snapshot>> {
        let files = match &self.location {
            VolumeLocation::Open(runs) => return Ok(Arc::clone(runs)),
            VolumeLocation::Cached(snapshot) => snapshot.volume(self.entry.key.0),
        };
        match read_head(&files, like, context)? {
            Some(runs) if runs.digest_bits() == self.entry.digest => Ok(Arc::new(runs)),
            _ => {
                Err(files.damaged(&files.name(FINISHED), "a volume is missing, or has other rows"))
            }
        }
    }

    pub fn read_provenance(&self, context: &TaskContext) -> Result<Provenance> {
        let VolumeLocation::Cached(snapshot) = &self.location else {
            return Err(Error::internal("the places of a snapshot's rows are lost"));
        };
        let files = snapshot.volume(self.entry.key.0);
        let (name, what) = (files.name(PROVENANCE), "the places of the snapshot's rows");
        let len = files.dir.find(&name, &context.cancel)?.unwrap_or(0);
        let _memory = context.pool.reserve(Kind::Shuffle, 3 * len as usize, what)?;
        let bytes = files.dir.read(&name, &context.cancel)?.unwrap_or_default();
        let json =
            bytes.split_last_chunk().filter(|(json, hash)| xxh3_64(json).to_le_bytes() == **hash);
        json.and_then(|(json, _)| serde_json::from_slice(json).ok())
            .ok_or_else(|| files.damaged(&name, "it is missing, or does not match its checksum"))
    }
}

/// `None` if the volume has not been finished.
pub(super) fn read_head(
    files: &CacheFiles,
    like: &Snapshot,
    context: &TaskContext,
) -> Result<Option<Snapshot>> {
    let name = files.name(FINISHED);
    let Some(head) = files.dir.read(&name, &context.cancel)? else { return Ok(None) };
    let damaged = &|detail: &str| files.damaged(&name, detail);
    let source =
        SnapshotSource { stored: Stored::Head(&head), file: None, files, shard_end: None, damaged };
    like.as_request(files.key(), |request| format::open(&source, request, context)).map(Some)
}

/// Finishes a volume whose runs are all in its parts.
pub(super) fn write_head(files: &CacheFiles, runs: &Snapshot, context: &TaskContext) -> Result<()> {
    let head = runs.as_request(files.key(), |request| format::head(runs, request, None))?;
    write(files, FINISHED, &head, context)
}

/// `files` are those of the first volume.
pub(super) fn write_provenance(
    files: &CacheFiles,
    provenance: &Provenance,
    context: &TaskContext,
) -> Result<()> {
    let mut bytes = serde_json::to_vec(provenance).map_err(Error::internal)?;
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    write(files, PROVENANCE, &bytes, context)
}

fn write(files: &CacheFiles, ending: &str, mut bytes: &[u8], context: &TaskContext) -> Result<()> {
    files.dir.replace(&files.name(ending), bytes.len() as u64, &context.cancel, |out| {
        std::io::Read::read_exact(&mut bytes, out).map_err(Error::internal)
    })
}

impl Snapshot {
    /// For a shard or a volume. It has no spec's name, so that its bytes are the same whoever
    /// builds it.
    pub(super) fn as_request<T>(&self, key: u128, job: impl FnOnce(&SnapshotRequest) -> T) -> T {
        let (schema, arrangement) = (&self.stored_schema(), self.arrangement);
        job(&SnapshotRequest { key, earlier_key: None, spec: "", schema, arrangement })
    }

    /// In the file that it was built in, from `start`. If they have all gone to volumes, the file
    /// is cut there.
    pub(super) fn end_of_runs(&self, stored: &StoredFile, start: u64) -> Result<u64> {
        if self.is_large() {
            stored.file.set_len(start).map_err(|cause| Error::io("save the snapshot", cause))?;
            stored.end.store(start, Ordering::Relaxed);
        }
        Ok(stored.end.load(Ordering::Relaxed))
    }
}
