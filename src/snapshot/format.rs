//! A snapshot as one file: a header, the runs, an index of their blocks, a manifest, a footer.
//! Without the runs, which then lie in parts or shards, it is called a head.
//! `docs/formats.md` describes each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::cache_dir::CacheDir;
use super::cache_files::{CacheFiles, HexKey, ListedPart, SHARD, VERSION, shard_file, split_name};
use super::entry::{CacheEntry, ListedSnapshot, SnapshotRequest};
use super::provenance::{Provenance, RunOrigin};
use super::{ShardPlace, Snapshot, StoredRun, Volume, VolumeEntry};
use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::memory::{Kind, MIB};
use crate::rows::{BlockEnd, Codec, Run, StoredFile, fetch};
use crate::task::TaskContext;

pub(super) const MAGIC: &[u8; 8] = b"SQLLSNAP";
pub(super) const HEADER_BYTES: usize = 12;
/// The header, the key, and where the head starts.
pub(super) const SHARD_HEADER_BYTES: usize = HEADER_BYTES + 24;
const FOOTER_BYTES: usize = 24;
const MAX_MANIFEST_BYTES: u64 = 64 * MIB as u64;

#[derive(Deserialize, Serialize)]
pub(super) struct Manifest {
    /// What the spec was called, for `cache list`.
    pub spec: String,
    /// The key in its name when it was written. Earlier releases left it out.
    key: Option<HexKey>,
    pub rows: u64,
    types: Vec<String>,
    #[serde(default)]
    widths: Vec<u8>,
    #[serde(default, skip_serializing_if = "Cuts::is_empty")]
    cuts: Cuts,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    made_from: Vec<HexKey>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<HexKey>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    provenance: Option<Provenance>,
    sections: Vec<Vec<RunEntry>>,
    /// In place of sections and provenance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<VolumeEntry>,
    index_start: u64,
    index_hash: u64,
}

impl Manifest {
    pub fn parts(&self) -> BTreeSet<u64> {
        self.sections.iter().flatten().filter_map(|run| run.part).collect()
    }

    fn shards(&self) -> BTreeSet<u128> {
        self.sections.iter().flatten().filter_map(|run| Some(run.shard?.0)).collect()
    }
}

/// `manifest` is `None` for one that is unfinished or damaged.
pub(super) fn listed(key: u128, entry: CacheEntry, manifest: Option<Manifest>) -> ListedSnapshot {
    let Some(manifest) = manifest else {
        return ListedSnapshot { entry, key, reads: BTreeSet::new(), made_from: BTreeSet::new() };
    };
    let mut reads = manifest.shards();
    reads.extend(manifest.partitions.iter().map(|key| key.0));
    reads.extend(manifest.volumes.iter().map(|volume| volume.key.0));
    let made_from = manifest.made_from.iter().map(|key| key.0).collect();
    let entry = CacheEntry { contents: Some((manifest.spec, manifest.rows)), ..entry };
    ListedSnapshot { entry, key, reads, made_from }
}

#[derive(Deserialize, Serialize)]
struct RunEntry {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard: Option<HexKey>,
    start: u64,
    blocks: u32,
    digest: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tags_start: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    numbers_start: Option<u64>,
    #[serde(default)]
    origin: RunOrigin,
}

pub(super) fn header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub(super) fn shard_header(key: u128, head_start: u64) -> Vec<u8> {
    [&header()[..], &key.to_le_bytes(), &head_start.to_le_bytes()].concat()
}

/// Where the head starts, if `bytes` are the header of the shard `key`.
pub(super) fn head_start(key: u128, bytes: &[u8]) -> Option<u64> {
    let start = u64::from_le_bytes(*bytes.last_chunk()?);
    (bytes == shard_header(key, start)).then_some(start)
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
        for BlockEnd(bytes, rows) in
            run.parts().into_iter().rev().flatten().flat_map(|it| it.ends())
        {
            index.extend(bytes.to_le_bytes().into_iter().chain(rows.to_le_bytes()));
        }
        index.extend(run.sums.iter().flat_map(|sum| sum.to_le_bytes()));
        let (part, starts) = match (run.in_shard, run.rows.stored_at()) {
            (Some(place), _) => (None, place.starts),
            (None, at) => {
                let starts = run.parts().map(|part| Some(part?.stored_at()?.1));
                (at.and_then(|at| at.0).or(own_part), starts)
            }
        };
        let [Some(start), tags_start, numbers_start] = starts else {
            return Err(Error::internal("a run of the cache is elsewhere"));
        };
        let (shard, blocks) = (run.in_shard.map(|it| HexKey(it.key)), run.blocks.len() as u32);
        let (digest, origin) = (run.rows.digest, run.origin);
        Ok(RunEntry { part, shard, start, blocks, digest, tags_start, numbers_start, origin })
    };
    let sections = snapshot
        .sections
        .iter()
        .map(|runs| runs.iter().map(&mut entry).collect())
        .collect::<Result<_>>()?;
    let manifest = Manifest {
        spec: wanted.spec.into(),
        key: Some(HexKey(wanted.key)),
        rows: snapshot.rows(),
        types: types(&snapshot.codec),
        widths: snapshot.widths.clone(),
        cuts: snapshot.cuts,
        made_from: snapshot.made_from.iter().copied().map(HexKey).collect(),
        partitions: snapshot.partitions.iter().copied().map(HexKey).collect(),
        provenance: snapshot.provenance.get().filter(|_| !snapshot.is_large()).cloned(),
        sections,
        volumes: snapshot.volumes.iter().flatten().map(|volume| volume.entry).collect(),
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
    let start = read(0, HEADER_BYTES as u64)?;
    if !(1..=VERSION).any(|version| start == [&MAGIC[..], &version.to_le_bytes()].concat()) {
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
    /// If it is the head of a shard, where the runs of that end.
    pub shard_end: Option<u64>,
    pub damaged: &'a dyn Fn(&str) -> Error,
}

pub(super) fn open(
    source: &SnapshotSource,
    wanted: &SnapshotRequest,
    context: &TaskContext,
) -> Result<Snapshot> {
    let SnapshotSource { stored, damaged, .. } = *source;
    let (manifest, manifest_start) = read_manifest(stored).map_err(|detail| damaged(&detail))?;
    if manifest.key.is_some_and(|key| key.0 != source.files.key()) {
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

    let parts = source.files.parts(&manifest.parts(), &context.cancel)?;
    let folder = source.files.dir.shards();
    let shards = match source.shard_end {
        Some(end) => [(wanted.key, (shard_file(&folder, wanted.key), end))].into(),
        None => sound_shards(&folder, &manifest.shards(), context)?,
    };

    let mut rest = index.as_chunks::<8>().0;
    let mut of_blocks = |entry: &RunEntry| {
        Some(rest.split_off(..entry.blocks as usize)?.iter().map(|it| u64::from_le_bytes(*it)))
    };
    let run = |start: u64, entry: &RunEntry, ends: Option<Vec<BlockEnd>>| {
        let within = |end: u64| ends.filter(|ends| is_sound(ends, end.saturating_sub(start)));
        let elsewhere = match (entry.shard, entry.part) {
            (Some(HexKey(key)), _) => Some((shards.get(&key), "a shard")),
            (None, part) => part.map(|part| (parts.get(&part), "a part")),
        };
        match (elsewhere, source.file) {
            (Some((found, what)), _) => {
                let (part, len) = found.ok_or_else(|| damaged(&format!("{what} is missing")))?;
                let ends = within(*len).ok_or_else(|| damaged(&format!("{what} is cut short")))?;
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
        let mut part = |start| {
            let end = |both: u64| BlockEnd(both as u32, (both >> 32) as u32);
            run(start, entry, of_blocks(entry).map(|ends| ends.map(end).collect()))
        };
        let numbers = entry.numbers_start.map(&mut part).transpose()?;
        let tags = entry.tags_start.map(&mut part).transpose()?;
        let rows = part(entry.start)?;
        let same_rows =
            |other: &Arc<Run>| other.ends().iter().zip(rows.ends()).all(|(a, b)| a.1 == b.1);
        if tags.is_some() != arrangement.size.is_some()
            || !tags.iter().chain(&numbers).all(same_rows)
        {
            return Err(wrong_index());
        }
        let sums = match arrangement.has_sums() {
            true => of_blocks(entry).ok_or_else(wrong_index)?.collect(),
            false => Arc::default(),
        };
        let starts = [Some(entry.start), entry.tags_start, entry.numbers_start];
        let in_shard = entry.shard.map(|HexKey(key)| ShardPlace { key, starts });
        Ok(StoredRun {
            tags,
            numbers,
            sums,
            origin: entry.origin,
            in_shard,
            ..StoredRun::new(rows)
        })
    };
    let sections = manifest
        .sections
        .iter()
        .map(|runs| runs.iter().map(&mut stored_run).collect())
        .collect::<Result<_>>()?;
    let files = Arc::new(source.files.clone());
    let volumes = Vec::from_iter(manifest.volumes.iter().map(|&it| Volume::stored(it, &files)));
    Ok(Snapshot {
        volumes: Vec::from_iter((!volumes.is_empty()).then_some(volumes)),
        cuts: manifest.cuts,
        made_from: manifest.made_from.iter().map(|key| key.0).collect(),
        partitions: manifest.partitions.iter().map(|key| key.0).collect(),
        provenance: Arc::new(manifest.provenance.map(OnceLock::from).unwrap_or_default()),
        sections,
        ..Snapshot::of(codec, arrangement, manifest.widths)
    })
}

/// Those of the shards `keys` that are there, and were not copied over another's name.
fn sound_shards(
    folder: &CacheDir,
    keys: &BTreeSet<u128>,
    context: &TaskContext,
) -> Result<BTreeMap<u128, ListedPart>> {
    if keys.is_empty() {
        return Ok(BTreeMap::new());
    }
    let found = folder.items("", &context.cancel)?.into_iter().filter_map(|item| {
        let (key, _) = split_name(&item.name).filter(|it| it.1 == SHARD && keys.contains(&it.0))?;
        (item.bytes > SHARD_HEADER_BYTES as u64)
            .then(|| (key, (shard_file(folder, key), item.bytes)))
    });
    let (found, mut sound): (Vec<_>, _) = (found.collect(), BTreeMap::new());
    let headers = found.iter().map(|(_, (file, _))| (&**file, 0..SHARD_HEADER_BYTES as u64));
    fetch(headers, &context.pool, &context.cancel, |index, _, bytes| {
        sound.extend(head_start(found[index].0, bytes).map(|_| found[index].clone()));
        Ok(())
    })?;
    Ok(sound)
}

/// Whether each block has rows, and more bytes than rows, and all lie within `room`.
fn is_sound(ends: &[BlockEnd], room: u64) -> bool {
    let starts = [BlockEnd::default()].into_iter().chain(ends.iter().copied());
    let grows = |(start, end): (BlockEnd, &BlockEnd)| {
        end.1 > start.1 && end.0.saturating_sub(start.0) > end.1 - start.1
    };
    starts.zip(ends).all(grows) && ends.last().is_some_and(|end| u64::from(end.0) <= room)
}
