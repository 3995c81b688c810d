//! A cache in an object store.
//!
//! A builder uploads parts, and publishes them by creating the head, `KEY.snapshot`, which succeeds
//! for only one builder. So all ranks read the same rows even if two of them build. `KEY.building`
//! only saves that work: others wait for as long as its contents keep changing.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Snapshot;
use super::cache_files::{CacheFiles, FINISHED, READING, UNFINISHED, companion_key, is_key};
use super::entry::{BuildSnapshot, CacheEntry, SnapshotRequest, WAITING};
use super::format::{self, SnapshotSource, Stored};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pool;
use crate::rows::{StoredFile, Target, damaged};
use crate::store::RemoteDir;
use crate::task::{CancelToken, TaskContext};
use crate::warning::Warning;

const BEAT: Duration = Duration::from_secs(4);
/// Readers are many, so they beat more slowly.
const READER_BEAT: Duration = Duration::from_secs(12);
/// A process that is silent for this long is taken to have died.
const SILENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

struct Bucket<'a> {
    files: &'a CacheFiles,
    remote_dir: &'a RemoteDir,
    wanted: &'a SnapshotRequest<'a>,
    context: &'a TaskContext,
}

pub(super) fn open_or_build(
    url: &Path,
    wanted: &SnapshotRequest,
    context: &TaskContext,
    build: BuildSnapshot,
) -> Result<(Snapshot, bool)> {
    let files = &CacheFiles::open(url, wanted.key, &context.pool)?;
    let remote_dir =
        files.remote_dir().ok_or_else(|| Error::internal("a folder is not a bucket"))?;
    let bucket = Bucket { files, remote_dir, wanted, context };
    let (name, claim) = (files.name(UNFINISHED), CacheFiles::random_number().to_string());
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

    let _lease = Lease::keep(remote_dir, name, &claim, BEAT)?;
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

/// An object that keeps changing for as long as this lives, and is then removed.
struct Lease {
    remote_dir: RemoteDir,
    name: String,
    beating: Mutex<Option<Box<dyn Send>>>,
    process: u32,
}

impl Lease {
    fn keep(remote_dir: &RemoteDir, name: String, token: &str, period: Duration) -> Result<Self> {
        let beating = Mutex::new(Some(Box::new(remote_dir.keep_fresh(&name, token, period)?) as _));
        Ok(Self { remote_dir: remote_dir.clone(), name, beating, process: std::process::id() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let beating = self.beating.get_mut().take();
        if self.process != std::process::id() {
            // After a fork, it is the parent's.
            return std::mem::forget(beating);
        }
        drop(beating);
        // If this fails, the lease runs out.
        let _ = self.remote_dir.remove(&[&self.name], &CancelToken::for_cleanup());
    }
}

impl Bucket<'_> {
    fn open_head(&self, head: &[u8]) -> Result<Snapshot> {
        let url = self.files.location(&self.files.name(FINISHED));
        let damaged = |detail: &str| damaged(&url, detail, true);
        let source = SnapshotSource {
            stored: Stored::Head(head),
            file: None,
            files: self.files,
            damaged: &damaged,
        };
        let snapshot = format::open(&source, self.wanted, self.context)?;
        // A reader that may not write goes without, and `cache clear` will not know of it.
        let name = self.files.companion(CacheFiles::random_number(), READING);
        let lease = (self.remote_dir.write(&name, "".into(), &self.context.cancel))
            .and_then(|()| Lease::keep(self.remote_dir, name, "", READER_BEAT));
        Ok(Snapshot { _lease: lease.ok().map(|lease| Box::new(lease) as _), ..snapshot })
    }

    /// The published snapshot, if there is a sound one. A damaged one is withdrawn.
    fn open(&self) -> Result<Option<Snapshot>> {
        let (name, context) = (self.files.name(FINISHED), self.context);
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
            opened => opened.map(Some),
        }
    }

    fn publish(&self, build: BuildSnapshot) -> Result<(Snapshot, bool)> {
        let (name, context) = (self.files.name(FINISHED), self.context);
        let path = format!("the local copy of {}", self.files.location(&name)).into();
        let local =
            Arc::new(StoredFile { file: context.pool.spill.whole_file()?, path, end: 0.into() });
        let mut snapshot = build(&Target::File(Arc::clone(&local)))?;
        let _stage = context.monitor.enter("uploading the snapshot");
        let head = format::head(&snapshot, self.wanted, Some(self.upload(&local)?))?;
        // Rows that are read from the store need a lease.
        if !snapshot.parts().is_empty() {
            snapshot = self.open_head(&head)?;
        }
        if self
            .remote_dir
            .write_if_absent(&name, head.clone().into(), &context.cancel)?
            .is_some_and(|it| it == head)
        {
            return Ok((snapshot, true));
        }
        drop((snapshot, local));
        let url = self.files.location(&name);
        let gone = || Error::io(format_args!("use {url}"), "it was removed while it was in use");
        Ok((self.open()?.ok_or_else(gone)?, false))
    }

    fn upload(&self, stored: &StoredFile) -> Result<u64> {
        let (len, mut offset) = (stored.end.load(Ordering::Relaxed), 0);
        let unreadable = |cause| Error::io("read the snapshot", cause);
        // A job that failed for want of memory may have left the end unwritten.
        stored.file.set_len(len).map_err(unreadable)?;
        let number = CacheFiles::random_number();
        self.files.write_part(number, len, &self.context.cancel, |bytes| {
            stored.file.read_exact_at(bytes, offset).map_err(unreadable)?;
            offset += bytes.len() as u64;
            Ok(())
        })?;
        Ok(number)
    }
}

/// The snapshots at `url`. With `clears`, those that are not in use are removed.
pub(super) fn visit_entries(url: &str, clears: bool) -> Result<Vec<CacheEntry>> {
    let (remote_dir, cancel) = (RemoteDir::open(url, &Pool::minimal())?, &CancelToken::default());
    let key_of = |name: &str| {
        let own =
            name.split_once('.').filter(|(_, ending)| [FINISHED, UNFINISHED].contains(ending));
        own.map(|(key, _)| key).filter(|key| is_key(key)).or(companion_key(name)).map(String::from)
    };
    let mut items = remote_dir.items("", cancel)?;
    items.retain(|item| key_of(&item.name).is_some());
    items.sort_by(|a, b| a.name.cmp(&b.name));
    let mut entries = Vec::new();
    for items in items.chunk_by(|a, b| key_of(&a.name) == key_of(&b.name)) {
        let name = format!("{}.{FINISHED}", key_of(&items[0].name).unwrap_or_default());
        let head = remote_dir.read(&name, cancel).ok().flatten();
        let manifest = head.and_then(|head| format::read_manifest(Stored::Head(&head)).ok());
        let in_use = items.iter().any(|item| {
            [UNFINISHED, READING].iter().any(|lease| item.name.ends_with(lease))
                && item.modified.elapsed().unwrap_or_default() < SILENCE
        });
        if clears && !in_use {
            remote_dir.remove(&[&name], cancel)?;
            remote_dir.remove(&items.iter().map(|item| &item.name).collect::<Vec<_>>(), cancel)?;
        }
        entries.push(CacheEntry {
            path: remote_dir.url(&name).into(),
            bytes: items.iter().map(|item| item.bytes).sum(),
            built: items.iter().find(|item| item.name == name).unwrap_or(&items[0]).modified,
            contents: manifest.map(|(manifest, _)| (manifest.spec, manifest.rows)),
            in_use,
        });
    }
    Ok(entries)
}
