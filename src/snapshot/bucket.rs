//! A cache in an object store.
//!
//! A builder uploads parts, and publishes them by creating the head, `KEY.snapshot`, which succeeds
//! for only one builder. So all ranks read the same rows even if two of them build. `KEY.building`
//! only saves that work: others wait for as long as its contents keep changing.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Snapshot;
use super::cache_dir::{CacheDir, random_number};
use super::cache_files::{CacheFiles, FINISHED, READING, UNFINISHED, companion, split_name};
use super::entry::{BuildSnapshot, CacheEntry, ListedSnapshot, SnapshotRequest, WAITING};
use super::format::{self, SnapshotSource, Stored};
use super::lease::{Lease, SILENCE, is_fresh};
use crate::error::{Error, ErrorKind, Result};
use crate::rows::{StoredFile, Target, damaged};
use crate::store::{FileInfo, RemoteDir};
use crate::task::{CancelToken, TaskContext};
use crate::warning::Warning;

const BEAT: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Bucket<'a> {
    pub files: &'a CacheFiles,
    pub remote_dir: &'a RemoteDir,
    pub wanted: &'a SnapshotRequest<'a>,
    pub context: &'a TaskContext,
}

pub(super) fn open_or_build(bucket: &Bucket, build: BuildSnapshot) -> Result<(Snapshot, bool)> {
    let Bucket { files, remote_dir, context, .. } = *bucket;
    let (name, claim) = (files.name(UNFINISHED), random_number().to_string());
    let (mut waiting, mut last_beat, started) = (None, (None, Instant::now()), Instant::now());
    loop {
        if let Some(snapshot) = bucket.open()? {
            return Ok((snapshot, false));
        }
        let beat = remote_dir.write_if_absent(&name, claim.clone().into(), &context.cancel)?;
        if beat.as_deref() == Some(claim.as_bytes()) {
            break;
        } else if beat != last_beat.0 {
            last_beat = (beat, Instant::now());
        } else if last_beat.1.elapsed() > SILENCE {
            remote_dir.remove(&[&name], &context.cancel)?;
        }
        waiting.get_or_insert_with(|| context.monitor.enter(WAITING));
        let next_look = Instant::now() + (started.elapsed() / 4).min(BEAT);
        while Instant::now() < next_look {
            context.cancel.check()?;
            std::thread::sleep(POLL);
        }
    }
    drop(waiting);

    let _lease = Lease::keep(&files.dir, name, &claim, BEAT)?;
    // The last builder may have published between the look and the claim.
    if let Some(snapshot) = bucket.open()? {
        return Ok((snapshot, false));
    }
    let published = bucket.publish(build);
    let tidy = |cancel: &CancelToken| {
        let head = remote_dir.read(&files.name(FINISHED), cancel)?;
        let manifest = head.and_then(|head| format::read_manifest(Stored::Head(&head)).ok());
        files.tidy(&manifest.map(|(manifest, _)| manifest.parts()).unwrap_or_default(), cancel)
    };
    // What stays is only litter, which `cache clear` removes.
    let _ =
        tidy(&if published.is_ok() { context.cancel.clone() } else { CancelToken::for_cleanup() });
    published
}

impl Bucket<'_> {
    fn open_head(&self, head: &[u8]) -> Result<Snapshot> {
        let url = self.files.dir.location(&self.files.name(FINISHED));
        let source = SnapshotSource {
            stored: Stored::Head(head),
            file: None,
            files: self.files,
            shard_end: None,
            damaged: &|detail| damaged(&url, detail, true),
        };
        format::open(&source, self.wanted, self.context)
    }

    /// A reader that may not write goes without, and others will not know of it.
    fn lease(&self) -> Option<Box<dyn Send + Sync>> {
        let name = self.files.companion(random_number(), READING);
        Some(Box::new(Lease::hold(&self.files.dir, &name, "", &self.context.cancel).ok()?))
    }

    /// The published snapshot, if there is a sound one. A damaged one is withdrawn.
    pub fn open(&self) -> Result<Option<Snapshot>> {
        let (name, context) = (self.files.name(FINISHED), self.context);
        if self.files.dir.find(&name, &context.cancel)?.is_none() {
            return Ok(None);
        }
        // Whoever removes a head looks for leases afterwards, so one of the two sees the other.
        let _lease = self.lease();
        let Some(head) = self.remote_dir.read(&name, &context.cancel)? else { return Ok(None) };
        match self.open_head(&head) {
            Err(error) if error.kind() == ErrorKind::State => {
                // Another rank may have replaced it meanwhile.
                if self.remote_dir.read(&name, &context.cancel)? == Some(head) {
                    self.remote_dir.remove(&[&name], &context.cancel)?;
                }
                context.monitor.warn(
                    Warning::DamagedCache,
                    format_args!("{}; building it again", error.message()),
                );
                Ok(None)
            }
            opened => Ok(Some(Snapshot { _lease, ..opened? })),
        }
    }

    fn publish(&self, build: BuildSnapshot) -> Result<(Snapshot, bool)> {
        let (name, context) = (self.files.name(FINISHED), self.context);
        let path = format!("the local copy of {}", self.files.dir.location(&name)).into();
        let local =
            Arc::new(StoredFile { file: context.pool.spill.whole_file()?, path, end: 0.into() });
        let mut snapshot = build(&Target::File(Arc::clone(&local)))?;
        let _stage = context.monitor.enter("uploading the snapshot");
        let head = format::head(&snapshot, self.wanted, Some(self.upload(&local, &snapshot)?))?;
        // Rows that are read from the store need a lease, and so do shards, which others may want.
        if snapshot.runs().any(|run| run.remote_range(0..0).is_some())
            || !snapshot.made_from.is_empty()
            || snapshot.is_large()
        {
            snapshot._lease = self.lease();
        }
        if self
            .remote_dir
            .write_if_absent(&name, head.clone().into(), &context.cancel)?
            .is_some_and(|it| it == head)
        {
            return Ok((snapshot, true));
        }
        drop((snapshot, local));
        let url = self.files.dir.location(&name);
        let gone = || Error::io(format_args!("use {url}"), "it was removed while it was in use");
        Ok((self.open()?.ok_or_else(gone)?, false))
    }

    fn upload(&self, stored: &StoredFile, snapshot: &Snapshot) -> Result<u64> {
        let (len, mut offset) = (snapshot.end_of_runs(stored, 0)?, 0);
        let unreadable = |cause| Error::io("read the snapshot", cause);
        // A job that failed for want of memory may have left the end unwritten.
        stored.file.set_len(len).map_err(unreadable)?;
        let number = random_number();
        self.files.write_part(number, len, &self.context.cancel, |bytes| {
            stored.file.read_exact_at(bytes, offset).map_err(unreadable)?;
            offset += bytes.len() as u64;
            Ok(())
        })?;
        Ok(number)
    }
}

/// The snapshots in `dir`. Those whose key `removes` picks are removed, unless they are in use.
pub(super) fn visit_entries(
    dir: &CacheDir,
    removes: Option<&dyn Fn(u128) -> bool>,
    cancel: &CancelToken,
) -> Result<Vec<ListedSnapshot>> {
    let is_ours = |name: &str| {
        companion(name).is_some()
            || split_name(name).is_some_and(|(_, ending)| [FINISHED, UNFINISHED].contains(&ending))
    };
    let is_lease = |item: &FileInfo| {
        [UNFINISHED, READING].iter().any(|lease| item.name.ends_with(lease)) && is_fresh(item)
    };
    let stem = |item: &FileInfo| item.name.split('.').next().unwrap_or("").to_owned();
    let mut items = dir.items("", cancel)?;
    items.retain(|item| is_ours(&item.name));
    items.sort_by(|a, b| a.name.cmp(&b.name));
    let mut entries = Vec::new();
    for items in items.chunk_by(|a, b| stem(a) == stem(b)) {
        let (stem, key) = (stem(&items[0]), split_name(&items[0].name).map_or(0, |it| it.0));
        let name = format!("{stem}.{FINISHED}");
        let head = dir.read(&name, cancel)?;
        let manifest = head.as_ref().and_then(|it| format::read_manifest(Stored::Head(it)).ok());
        let mut in_use = items.iter().any(is_lease);
        if !in_use && removes.is_some_and(|removes| removes(key)) {
            dir.remove(&[&name], cancel)?;
            in_use = dir.items(&stem, cancel)?.iter().any(is_lease);
            match head.filter(|_| in_use) {
                Some(head) => dir.write(&name, head, false, cancel)?,
                None if in_use => {}
                None => dir.remove(&items.iter().map(|it| &it.name).collect::<Vec<_>>(), cancel)?,
            }
        }
        let entry = CacheEntry {
            path: dir.location(&name).into(),
            bytes: items.iter().map(|item| item.bytes).sum(),
            built: items.iter().find(|item| item.name == name).unwrap_or(&items[0]).modified,
            contents: None,
            in_use,
        };
        entries.push(format::listed(key, entry, manifest.map(|it| it.0)));
    }
    Ok(entries)
}
