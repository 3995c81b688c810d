//! A cache in an object store. Each process works on a copy of the snapshot, in a spill file.
//!
//! A builder uploads `KEY.TOKEN.data`, and publishes it by creating `KEY.snapshot`, which succeeds
//! for only one of them. So all ranks read the same rows even if two of them build. `KEY.building`
//! only saves that work: others wait for as long as its contents keep changing.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Snapshot;
use super::cache::{CacheEntry, Wanted, is_key, key_name};
use super::format::{self, HEADER_BYTES};
use crate::error::{Error, Result};
use crate::memory::{MIN_LIMIT_BYTES, Pool, Spill};
use crate::rows::{StoredFile, Target};
use crate::source::Shelf;
use crate::tuning::Fault;
use crate::work::Work;

const BEAT: Duration = Duration::from_secs(4);
/// A builder that is silent for this long is taken to have died.
const SILENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

/// The contents of `KEY.snapshot`.
#[derive(Deserialize, Serialize)]
struct Pointer {
    token: u64,
    hash: u64,
    spec: String,
    rows: u64,
}

struct Names {
    key: String,
    pointer: String,
    lease: String,
}

impl Names {
    fn new(key: String) -> Self {
        Self { pointer: format!("{key}.snapshot"), lease: format!("{key}.building"), key }
    }

    fn data(&self, token: u64) -> String {
        format!("{}.{token:016x}.data", self.key)
    }
}

pub(super) fn open_or_build(
    url: &str,
    wanted: &Wanted,
    work: &Work,
    build: impl FnOnce(&Target) -> Result<Snapshot>,
) -> Result<(Snapshot, bool)> {
    let (shelf, names) = (Shelf::open(url)?, Names::new(key_name(wanted.key)));
    let token = RandomState::new().hash_one(std::process::id());
    let claim = token.to_string();
    let (mut waiting, mut last_beat, started) = (None, (None, Instant::now()), Instant::now());
    loop {
        if let Some(snapshot) = fetch(&shelf, &names, wanted, work)? {
            return Ok((snapshot, false));
        }
        let beat = shelf.note_if_absent(&names.lease, claim.clone().into(), work)?;
        if beat.as_deref() == Some(claim.as_bytes()) {
            break;
        } else if beat != last_beat.0 {
            last_beat = (beat, Instant::now());
        } else if last_beat.1.elapsed() > SILENCE {
            shelf.remove(&names.lease, work)?;
        }
        waiting.get_or_insert_with(|| {
            work.monitor.enter("waiting for another process to build the snapshot")
        });
        let next_look = Instant::now() + (started.elapsed() / 4).min(BEAT);
        while Instant::now() < next_look {
            work.check()?;
            std::thread::sleep(POLL);
        }
    }
    drop(waiting);

    let beating = shelf.keep_fresh(&names.lease, &claim, BEAT)?;
    // The last builder may have published between the look and the claim.
    let outcome = match fetch(&shelf, &names, wanted, work) {
        Ok(Some(snapshot)) => Ok((snapshot, false)),
        Ok(None) => publish(&shelf, &names, token, wanted, work, build),
        Err(error) => Err(error),
    };
    drop(beating);
    // If this fails, the lease runs out.
    let _ = shelf.remove(&names.lease, work);
    outcome
}

fn local_copy(shelf: &Shelf, names: &Names, work: &Work) -> Result<Arc<StoredFile>> {
    let (file, path) =
        (work.spill.whole_file()?, format!("the local copy of {}", shelf.url(&names.pointer)));
    Ok(Arc::new(StoredFile { file, path: path.into(), end: AtomicU64::new(HEADER_BYTES as u64) }))
}

/// The published snapshot, if there is a sound one. A damaged one is removed.
fn fetch(shelf: &Shelf, names: &Names, wanted: &Wanted, work: &Work) -> Result<Option<Snapshot>> {
    let Some(note) = shelf.note(&names.pointer, work)? else { return Ok(None) };
    let _stage = work.monitor.enter("downloading the snapshot");
    if let Ok(pointer) = serde_json::from_slice::<Pointer>(&note) {
        let (stored, mut hash) = (local_copy(shelf, names, work)?, Xxh3::new());
        let is_there = shelf.download(&names.data(pointer.token), work, |offset, bytes| {
            hash.update(bytes);
            stored.write(offset, bytes)
        })?;
        if is_there && hash.digest() == pointer.hash {
            return format::open(&stored, wanted.schema, wanted.arrangement, work).map(Some);
        }
        shelf.remove(&names.data(pointer.token), work)?;
    }
    // Another rank may have replaced it meanwhile.
    if shelf.note(&names.pointer, work)? == Some(note) {
        shelf.remove(&names.pointer, work)?;
    }
    work.monitor.warn(format_args!(
        "the snapshot {} is damaged; building it again",
        shelf.url(&names.pointer)
    ));
    Ok(None)
}

fn publish(
    shelf: &Shelf,
    names: &Names,
    token: u64,
    wanted: &Wanted,
    work: &Work,
    build: impl FnOnce(&Target) -> Result<Snapshot>,
) -> Result<(Snapshot, bool)> {
    let stored = local_copy(shelf, names, work)?;
    stored.write(0, &format::header())?;
    let snapshot = build(&Target::File(Arc::clone(&stored)))?;
    let _stage = work.monitor.enter("uploading the snapshot");
    format::finish(&snapshot, &stored, wanted.spec)?;
    let len = stored.file.metadata().map_err(|cause| Error::io("read the snapshot", cause))?.len();
    let mut hash = Xxh3::new();
    shelf.upload(&names.data(token), &stored.file, len, work, |bytes| hash.update(bytes))?;

    let pointer =
        Pointer { token, hash: hash.digest(), spec: wanted.spec.into(), rows: snapshot.rows() };
    let pointer = serde_json::to_vec(&pointer).map_err(Error::internal)?;
    if shelf
        .note_if_absent(&names.pointer, pointer.clone().into(), work)?
        .is_some_and(|it| it == pointer)
    {
        return Ok((snapshot, true));
    }
    drop((snapshot, stored));
    shelf.remove(&names.data(token), work)?;
    let theirs = fetch(shelf, names, wanted, work)?;
    let gone = || {
        Error::io(
            format_args!("use {}", shelf.url(&names.pointer)),
            "it was removed while it was in use",
        )
    };
    Ok((theirs.ok_or_else(gone)?, false))
}

/// The snapshots at `url`. With `clears`, all are removed but those being built.
pub(super) fn visit_entries(url: &str, clears: bool) -> Result<Vec<CacheEntry>> {
    let monitor = Default::default();
    let work = Work {
        pool: Pool::new(MIN_LIMIT_BYTES, None, Fault::on_call(0, &monitor)),
        spill: Spill::new(None, None, Fault::on_call(0, &monitor)),
        monitor,
        threads: 1,
        tuning: Default::default(),
        stops: Vec::new(),
    };
    let shelf = Shelf::open(url)?;
    let key_of = |name: &str| {
        let (key, ending) = name.split_once('.')?;
        let is_data = ending
            .strip_suffix(".data")
            .is_some_and(|token| u64::from_str_radix(token, 16).is_ok());
        (is_key(key) && (is_data || matches!(ending, "snapshot" | "building")))
            .then(|| key.to_owned())
    };
    let mut items = shelf.items(&work)?;
    items.retain(|item| key_of(&item.name).is_some());
    // Backwards, so that a pointer is removed before its data.
    items.sort_by(|a, b| b.name.cmp(&a.name));
    let mut entries = Vec::new();
    for items in items.chunk_by(|a, b| key_of(&a.name) == key_of(&b.name)).rev() {
        let names = Names::new(key_of(&items[0].name).unwrap_or_default());
        let pointer = shelf
            .note(&names.pointer, &work)?
            .and_then(|note| serde_json::from_slice::<Pointer>(&note).ok());
        let in_use = items.iter().any(|item| {
            item.name == names.lease && item.modified.elapsed().unwrap_or_default() < SILENCE
        });
        if clears && !in_use {
            items.iter().try_for_each(|item| shelf.remove(&item.name, &work))?;
        }
        entries.push(CacheEntry {
            path: shelf.url(&names.pointer).into(),
            bytes: items.iter().map(|item| item.bytes).sum(),
            built: items[0].modified,
            contents: pointer.map(|pointer| (pointer.spec, pointer.rows)),
            in_use,
        });
    }
    Ok(entries)
}
