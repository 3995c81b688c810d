//! A cache in an object store.
//!
//! A builder uploads parts, and publishes them by creating the head, `KEY.snapshot`, which succeeds
//! for only one builder. So all ranks read the same rows even if two of them build. `KEY.building`
//! only saves that work: others wait for as long as its contents keep changing.

use std::cell::OnceCell;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cache::{Build, Built, CacheEntry, WAITING, Wanted};
use super::depot::{FINISHED, READING, UNFINISHED, companion_key, is_key};
use super::format::{self, Home, Stored};
use super::{Depot, Snapshot};
use crate::error::{Error, ErrorKind, Result};
use crate::rows::{StoredFile, Target, damaged};
use crate::source::Shelf;
use crate::warning::Warning;
use crate::work::Work;

const BEAT: Duration = Duration::from_secs(4);
/// Readers are many, so they beat more slowly.
const READER_BEAT: Duration = Duration::from_secs(12);
/// A process that is silent for this long is taken to have died.
const SILENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

struct Bucket<'a> {
    depot: &'a Depot,
    shelf: &'a Shelf,
    wanted: &'a Wanted<'a>,
    work: &'a Work,
}

pub(super) fn open_or_build(
    url: &Path,
    wanted: &Wanted,
    work: &Work,
    build: Build,
) -> Result<(Snapshot, bool)> {
    let depot = &Depot::open(url, wanted.key)?;
    let shelf = depot.shelf().ok_or_else(|| Error::internal("a folder is not a bucket"))?;
    let bucket = Bucket { depot, shelf, wanted, work };
    let (name, claim) = (depot.name(UNFINISHED), Depot::random_number().to_string());
    let (mut waiting, mut last_beat, started) = (None, (None, Instant::now()), Instant::now());
    loop {
        if let Some(snapshot) = bucket.open()? {
            return Ok((snapshot, false));
        }
        let beat = shelf.note_if_absent(&name, claim.clone().into(), work)?;
        if beat.as_deref() == Some(claim.as_bytes()) {
            break;
        } else if beat != last_beat.0 {
            last_beat = (beat, Instant::now());
        } else if last_beat.1.elapsed() > SILENCE {
            shelf.remove(&[&name], work)?;
        }
        waiting.get_or_insert_with(|| work.monitor.enter(WAITING));
        let next_look = Instant::now() + (started.elapsed() / 4).min(BEAT);
        while Instant::now() < next_look {
            work.check()?;
            std::thread::sleep(POLL);
        }
    }
    drop(waiting);

    let _lease = Lease::keep(shelf, name, &claim, BEAT)?;
    // The last builder may have published between the look and the claim.
    if let Some(snapshot) = bucket.open()? {
        return Ok((snapshot, false));
    }
    let published = bucket.publish(build);
    let tidy = |work: &Work| {
        let head = shelf.note(&depot.name(FINISHED), work)?;
        let manifest = head.and_then(|head| format::read_manifest(Stored::Head(&head)).ok());
        depot.tidy(&manifest.map(|(manifest, _)| manifest.parts()).unwrap_or_default(), work)
    };
    // What stays is only litter, which `cache clear` removes.
    let _ = if published.is_ok() { tidy(work) } else { Work::briefly(tidy) };
    published
}

/// An object that keeps changing for as long as this lives, and is then removed.
struct Lease {
    shelf: Shelf,
    name: String,
    beating: Mutex<Option<Box<dyn Send>>>,
    process: u32,
}

impl Lease {
    fn keep(shelf: &Shelf, name: String, token: &str, period: Duration) -> Result<Self> {
        let beating = Mutex::new(Some(Box::new(shelf.keep_fresh(&name, token, period)?) as _));
        Ok(Self { shelf: shelf.clone(), name, beating, process: std::process::id() })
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
        let _ = Work::briefly(|work| self.shelf.remove(&[&self.name], work));
    }
}

impl Bucket<'_> {
    fn open_head(&self, head: &[u8]) -> Result<Snapshot> {
        let url = self.depot.location(&self.depot.name(FINISHED));
        let damaged = |detail: &str| damaged(&url, detail, true);
        let home =
            Home { stored: Stored::Head(head), file: None, depot: self.depot, damaged: &damaged };
        let snapshot = format::open(&home, self.wanted, self.work)?;
        // A reader that may not write goes without, and `cache clear` will not know of it.
        let name = self.depot.companion(Depot::random_number(), READING);
        let lease = (self.shelf.write(&name, "".into(), self.work))
            .and_then(|()| Lease::keep(self.shelf, name, "", READER_BEAT));
        Ok(Snapshot { _lease: lease.ok().map(|lease| Box::new(lease) as _), ..snapshot })
    }

    /// The published snapshot, if there is a sound one. A damaged one is withdrawn.
    fn open(&self) -> Result<Option<Snapshot>> {
        let (name, work) = (self.depot.name(FINISHED), self.work);
        let Some(head) = self.shelf.note(&name, work)? else { return Ok(None) };
        match self.open_head(&head) {
            Err(error) if error.kind() == ErrorKind::State => {
                // Another rank may have replaced it meanwhile.
                if self.shelf.note(&name, work)? == Some(head) {
                    self.shelf.remove(&[&name], work)?;
                }
                work.monitor.warn(
                    Warning::DamagedCache,
                    format_args!("{}; building it again", error.message()),
                );
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    fn publish(&self, build: Build) -> Result<(Snapshot, bool)> {
        let (name, work, local) = (self.depot.name(FINISHED), self.work, OnceCell::new());
        let built = build(&|| {
            let path = format!("the local copy of {}", self.depot.location(&name)).into();
            let stored = StoredFile { file: work.spill.whole_file()?, path, end: 0.into() };
            Ok(Target::File(Arc::clone(local.get_or_init(|| Arc::new(stored)))))
        })?;
        let _stage = work.monitor.enter("uploading the snapshot");
        let (snapshot, head) = match built {
            Built::Elsewhere(head) => (self.open_head(&head)?, head),
            Built::Here(snapshot) => {
                let part = local.get().map(|stored| self.upload(stored)).transpose()?;
                let head = format::head(&snapshot, self.wanted.spec, part)?;
                (snapshot, head)
            }
        };
        if self.shelf.note_if_absent(&name, head.clone().into(), work)?.is_some_and(|it| it == head)
        {
            return Ok((snapshot, true));
        }
        drop((snapshot, local));
        let url = self.depot.location(&name);
        let gone = || Error::io(format_args!("use {url}"), "it was removed while it was in use");
        Ok((self.open()?.ok_or_else(gone)?, false))
    }

    fn upload(&self, stored: &StoredFile) -> Result<u64> {
        let (len, mut offset) = (stored.end.load(Ordering::Relaxed), 0);
        let unreadable = |cause| Error::io("read the snapshot", cause);
        // A job that failed for want of memory may have left the end unwritten.
        stored.file.set_len(len).map_err(unreadable)?;
        self.depot.write_part(len, self.work, |bytes| {
            stored.file.read_exact_at(bytes, offset).map_err(unreadable)?;
            offset += bytes.len() as u64;
            Ok(())
        })
    }
}

/// The snapshots at `url`. With `clears`, those that are not in use are removed.
pub(super) fn visit_entries(url: &str, clears: bool) -> Result<Vec<CacheEntry>> {
    let (shelf, work) = (Shelf::open(url)?, &Work::minimal());
    let key_of = |name: &str| {
        let own =
            name.split_once('.').filter(|(_, ending)| [FINISHED, UNFINISHED].contains(ending));
        own.map(|(key, _)| key).filter(|key| is_key(key)).or(companion_key(name)).map(String::from)
    };
    let mut items = shelf.items("", work)?;
    items.retain(|item| key_of(&item.name).is_some());
    items.sort_by(|a, b| a.name.cmp(&b.name));
    let mut entries = Vec::new();
    for items in items.chunk_by(|a, b| key_of(&a.name) == key_of(&b.name)) {
        let name = format!("{}.{FINISHED}", key_of(&items[0].name).unwrap_or_default());
        let head = shelf.note(&name, work).ok().flatten();
        let manifest = head.and_then(|head| format::read_manifest(Stored::Head(&head)).ok());
        let in_use = items.iter().any(|item| {
            [UNFINISHED, READING].iter().any(|lease| item.name.ends_with(lease))
                && item.modified.elapsed().unwrap_or_default() < SILENCE
        });
        if clears && !in_use {
            shelf.remove(&[&name], work)?;
            shelf.remove(&items.iter().map(|item| &item.name).collect::<Vec<_>>(), work)?;
        }
        entries.push(CacheEntry {
            path: shelf.url(&name).into(),
            bytes: items.iter().map(|item| item.bytes).sum(),
            built: items.iter().find(|item| item.name == name).unwrap_or(&items[0]).modified,
            contents: manifest.map(|(manifest, _)| (manifest.spec, manifest.rows)),
            in_use,
        });
    }
    Ok(entries)
}
