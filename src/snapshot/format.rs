//! A snapshot as one file: a header, the runs, an index of their blocks, a manifest, a footer.
//! Without the runs, which then lie in parts of their own, it is called a head.
//! `docs/formats.md` describes each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::cache_files::{CacheFiles, VERSION};
use super::entry::SnapshotRequest;
use super::{Arrangement, Snapshot, StoredRun};
use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::memory::{Kind, MIB};
use crate::rows::{BlockEnd, Codec, Run, StoredFile};
use crate::task::TaskContext;

pub(super) const MAGIC: &[u8; 8] = b"SQLLSNAP";
pub(super) const HEADER_BYTES: usize = 12;
const FOOTER_BYTES: usize = 24;
const MAX_MANIFEST_BYTES: u64 = 64 * MIB as u64;

#[derive(Deserialize, Serialize)]
pub(super) struct Manifest {
    /// What the spec was called, for `cache list`.
    pub spec: String,
    /// The key in its name when it was written. Earlier releases left it out.
    key: Option<String>,
    pub rows: u64,
    types: Vec<String>,
    #[serde(default)]
    widths: Vec<u8>,
    #[serde(default, skip_serializing_if = "Cuts::is_empty")]
    cuts: Cuts,
    sections: Vec<Vec<RunEntry>>,
    index_start: u64,
    index_hash: u64,
}

impl Manifest {
    pub fn parts(&self) -> BTreeSet<u64> {
        self.sections.iter().flatten().filter_map(|run| run.part).collect()
    }
}

#[derive(Deserialize, Serialize)]
struct RunEntry {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part: Option<u64>,
    start: u64,
    blocks: u32,
    digest: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tags_start: Option<u64>,
}

pub(super) fn header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

fn key_text(wanted: &SnapshotRequest) -> String {
    format!("{:032x}", wanted.key)
}

fn types(codec: &Codec) -> Vec<String> {
    codec.schema().fields().iter().map(|field| field.data_type().to_string()).collect()
}

/// `own_part` is what the file that `snapshot` was built in has become, if there was one.
pub(super) fn head(
    snapshot: &Snapshot,
    wanted: &SnapshotRequest,
    own_part: Option<u64>,
) -> Result<Vec<u8>> {
    Ok([header(), tail(snapshot, wanted, own_part, HEADER_BYTES as u64)?].concat())
}

/// All that follows the runs, from `index_start`.
pub(super) fn tail(
    snapshot: &Snapshot,
    wanted: &SnapshotRequest,
    own_part: Option<u64>,
    index_start: u64,
) -> Result<Vec<u8>> {
    let mut index = Vec::new();
    let mut entry = |run: &StoredRun| {
        for BlockEnd(bytes, rows) in run.tags.iter().chain([&run.rows]).flat_map(|run| run.ends()) {
            index.extend(bytes.to_le_bytes().into_iter().chain(rows.to_le_bytes()));
        }
        let (part, start) = run
            .rows
            .stored_at()
            .ok_or_else(|| Error::internal("a run of the cache is elsewhere"))?;
        Ok(RunEntry {
            part: part.or(own_part),
            start,
            blocks: run.rows.all().len() as u32,
            digest: run.rows.digest,
            tags_start: run.tags.as_ref().and_then(|tags| Some(tags.stored_at()?.1)),
        })
    };
    let sections = snapshot
        .sections
        .iter()
        .map(|runs| runs.iter().map(&mut entry).collect())
        .collect::<Result<_>>()?;
    let manifest = Manifest {
        spec: wanted.spec.into(),
        key: Some(key_text(wanted)),
        rows: snapshot.rows(),
        types: types(&snapshot.codec),
        widths: snapshot.widths.clone(),
        cuts: snapshot.cuts,
        sections,
        index_start,
        index_hash: xxh3_64(&index),
    };
    let mut tail = serde_json::to_vec(&manifest).map_err(Error::internal)?;
    tail.extend(
        [(tail.len() as u64).to_le_bytes(), xxh3_64(&tail).to_le_bytes(), *MAGIC].as_flattened(),
    );
    index.append(&mut tail);
    Ok(index)
}

/// A snapshot's own file, or a head from an object store.
#[derive(Clone, Copy)]
pub(super) enum Stored<'a> {
    File(&'a File),
    Head(&'a [u8]),
}

impl Stored<'_> {
    fn len(self) -> Result<u64, String> {
        match self {
            Self::File(file) => Ok(file.metadata().map_err(|cause| cause.to_string())?.len()),
            Self::Head(bytes) => Ok(bytes.len() as u64),
        }
    }

    fn read(self, offset: u64, len: u64) -> Result<Vec<u8>, String> {
        match self {
            Self::File(file) => {
                let mut bytes = vec![0; len as usize];
                file.read_exact_at(&mut bytes, offset).map_err(|cause| cause.to_string())?;
                Ok(bytes)
            }
            Self::Head(bytes) => {
                let bytes = bytes.get(offset as usize..(offset + len) as usize);
                Ok(bytes.ok_or("it is cut short")?.to_vec())
            }
        }
    }
}

/// The manifest and where it starts, or what is wrong with the file.
pub(super) fn read_manifest(stored: Stored) -> Result<(Manifest, u64), String> {
    let (len, read) = (stored.len()?, |offset, len| stored.read(offset, len));
    let footer_start = len.checked_sub(FOOTER_BYTES as u64).ok_or("it is cut short")?;
    if read(0, HEADER_BYTES as u64)? != header() {
        return Err("its header is not that of this format".into());
    }
    let footer = read(footer_start, FOOTER_BYTES as u64)?;
    let Some([manifest_len, hash]) = footer.strip_suffix(MAGIC).map(|rest| rest.as_chunks().0)
    else {
        return Err("it is cut short".into());
    };
    let manifest_len = u64::from_le_bytes(*manifest_len);
    let start =
        footer_start.checked_sub(manifest_len).filter(|_| manifest_len <= MAX_MANIFEST_BYTES);
    let start = start.ok_or("its footer is wrong")?;
    let bytes = read(start, manifest_len)?;
    if xxh3_64(&bytes).to_le_bytes() != *hash {
        return Err("its manifest does not match its checksum".into());
    }
    Ok((serde_json::from_slice(&bytes).map_err(|cause| cause.to_string())?, start))
}

/// Where a snapshot is opened from.
pub(super) struct SnapshotSource<'a> {
    pub stored: Stored<'a>,
    /// The file that holds the runs which are in no part.
    pub file: Option<&'a Arc<StoredFile>>,
    pub files: &'a CacheFiles,
    pub damaged: &'a dyn Fn(&str) -> Error,
}

pub(crate) fn open(
    source: &SnapshotSource,
    wanted: &SnapshotRequest,
    context: &TaskContext,
) -> Result<Snapshot> {
    let SnapshotSource { stored, damaged, .. } = *source;
    let (manifest, manifest_start) = read_manifest(stored).map_err(|detail| damaged(&detail))?;
    if manifest.key.as_ref().is_some_and(|key| *key != key_text(wanted)) {
        return Err(damaged("it was built under another name, for another query or other files"));
    }
    let arrangement = wanted.arrangement;
    let codec = arrangement.codec(wanted.schema, &manifest.widths)?;
    let wrong_index = || damaged("its index is wrong");
    if manifest.types != types(&codec) {
        return Err(damaged("its columns are not the query's"));
    }
    let index_len = manifest_start.checked_sub(manifest.index_start).ok_or_else(wrong_index)?;
    let _memory =
        context.pool.reserve(Kind::Shuffle, index_len as usize, "the index of the snapshot")?;
    let index = (stored.read(manifest.index_start, index_len))
        .map_err(|cause| Error::io("read the snapshot's index", cause))?;
    if xxh3_64(&index) != manifest.index_hash {
        return Err(wrong_index());
    }

    let parts = if manifest.parts().is_empty() {
        BTreeMap::new()
    } else {
        source.files.parts(&context.cancel)?
    };

    let mut numbers = index.as_chunks::<4>().0.iter().map(|bytes| u32::from_le_bytes(*bytes));
    let mut run = |start: u64, entry: &RunEntry| {
        let ends: Option<Vec<_>> =
            (0..entry.blocks).map(|_| Some(BlockEnd(numbers.next()?, numbers.next()?))).collect();
        let within = |end: u64| ends.filter(|ends| is_sound(ends, end.saturating_sub(start)));
        match (entry.part, source.file) {
            (Some(part), _) => {
                let (part, len) = parts.get(&part).ok_or_else(|| damaged("a part is missing"))?;
                let ends = within(*len).ok_or_else(|| damaged("a part is cut short"))?;
                Run::remote(part, start, ends, entry.digest, &context.pool)
            }
            (None, Some(file)) => {
                let ends = within(manifest.index_start).ok_or_else(wrong_index)?;
                Run::stored(file, start, ends, entry.digest, &context.pool)
            }
            (None, None) => Err(wrong_index()),
        }
    };
    let mut stored_run = |entry: &RunEntry| {
        let tags = entry.tags_start.map(|start| run(start, entry)).transpose()?;
        let rows = run(entry.start, entry)?;
        let same_rows =
            |tags: &Arc<Run>| tags.ends().iter().zip(rows.ends()).all(|(a, b)| a.1 == b.1);
        if tags.as_ref().is_some_and(same_rows) != matches!(arrangement, Arrangement::Bucketed(_)) {
            return Err(wrong_index());
        }
        Ok(StoredRun { rows, tags })
    };
    let sections = manifest
        .sections
        .iter()
        .map(|runs| runs.iter().map(&mut stored_run).collect())
        .collect::<Result<_>>()?;
    Ok(Snapshot {
        codec,
        arrangement,
        cuts: manifest.cuts,
        widths: manifest.widths,
        sections,
        _lease: None,
    })
}

/// Whether each block has rows, and more bytes than rows, and all lie within `room`.
fn is_sound(ends: &[BlockEnd], room: u64) -> bool {
    let starts = [BlockEnd::default()].into_iter().chain(ends.iter().copied());
    let grows = |(start, end): (BlockEnd, &BlockEnd)| {
        end.1 > start.1 && end.0.saturating_sub(start.0) > end.1 - start.1
    };
    starts.zip(ends).all(grows) && ends.last().is_some_and(|end| u64::from(end.0) <= room)
}
