//! What a cache holds, and the removal of what no process is using.
//!
//! A builder writes a lease that lists its shards, and then waits while anyone is evicting. An
//! evictor says that it is, and then reads the leases. So one of the two sees the other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use super::cache_dir::{CacheDir, CacheLocation, DRAFT, random_number};
use super::cache_files::{PART, SHARD, file_name, split_name};
use super::entry::{CacheEntry, ListedSnapshot};
use super::lease::{Lease, is_alive};
use super::{bucket, claim, folder};
use crate::error::Result;
use crate::store::FileInfo;
use crate::task::CancelToken;

/// The names of leases, and of the drafts that their holders write, start with this and a number.
pub(super) const OWNED: &str = "sql-loader-";
const BUILDING: &str = "needs";
const EVICTING: &str = "evicts";
/// An empty file whose time says when the snapshot of its key was last opened.
const USED: &str = "used";

pub(super) fn draft_name(owner: u64) -> String {
    format!("{OWNED}{owner:016x}.{:016x}.{DRAFT}", random_number())
}

/// Those that `owner`'s tasks left when their processes were killed.
pub(super) fn remove_drafts(shards: &CacheDir, owner: u64) {
    if shards.remote_dir().is_none() {
        let cancel = &CancelToken::default();
        let owned = shards.items(&format!("{OWNED}{owner:016x}."), cancel).unwrap_or_default();
        let drafts = owned.iter().map(|item| &item.name).filter(|name| name.ends_with(DRAFT));
        let _ = shards.remove(&Vec::from_iter(drafts), cancel);
    }
}

fn lease_name(owner: u64, word: &str) -> String {
    format!("{OWNED}{owner:016x}.{:016x}.{word}", random_number())
}

fn is_lease(item: &FileInfo, word: &str) -> bool {
    let last = item.name.rsplit('.').next().unwrap_or("");
    item.name.starts_with(OWNED) && last.split('-').next() == Some(word)
}

/// Keeps the files of `keys` in `shards` for as long as the lease lives. Also lists that folder.
pub(super) fn protect(
    shards: &CacheDir,
    owner: u64,
    keys: &[u128],
    cancel: &CancelToken,
) -> Result<(Lease, Vec<FileInfo>)> {
    let text: String = keys.iter().map(|key| format!("{key:032x}\n")).collect();
    let lease = Lease::hold(shards, &lease_name(owner, BUILDING), &text, cancel)?;
    loop {
        let owned = shards.items(OWNED, cancel)?;
        if !owned.iter().any(|item| is_lease(item, EVICTING) && is_alive(shards, item)) {
            sweep(shards, &owned, cancel);
            return Ok((lease, shards.items("", cancel)?));
        }
        cancel.check()?;
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Removes the leases and drafts of processes that have died. Gives the leases that are left.
fn sweep<'a>(shards: &CacheDir, items: &'a [FileInfo], cancel: &CancelToken) -> Vec<&'a FileInfo> {
    let owner = |item: &'a FileInfo| item.name.split('.').next();
    let (drafts, leases): (Vec<_>, Vec<_>) = (items.iter())
        .filter(|item| item.name.starts_with(OWNED))
        .partition(|item| item.name.ends_with(DRAFT));
    let (alive, dead): (Vec<_>, Vec<_>) = leases.into_iter().partition(|it| is_alive(shards, it));
    let [living, died] =
        [&alive, &dead].map(|all| BTreeSet::from_iter(all.iter().map(|it| owner(it))));
    let is_old = |item: &FileInfo| item.modified.elapsed().unwrap_or_default() > claim::SILENCE;
    let abandoned = drafts.into_iter().filter(|draft| {
        !living.contains(&owner(draft)) && (died.contains(&owner(draft)) || is_old(draft))
    });
    // The drafts go first, since only their lease shows whose they were.
    let litter: Vec<_> = abandoned.chain(dead).map(|item| &item.name).collect();
    let _ = shards.remove(&litter, cancel);
    alive
}

pub(super) fn note_use(cache: &CacheDir, key: u128, cancel: &CancelToken) {
    // A reader that may not write goes without.
    let _ = cache.shards().touch(&file_name(key, USED), cancel);
}

fn snapshots(
    cache: &CacheDir,
    removes: Option<&dyn Fn(u128) -> bool>,
    cancel: &CancelToken,
) -> Result<Vec<ListedSnapshot>> {
    match &cache.location {
        CacheLocation::Folder(dir) => folder::visit_entries(dir, removes),
        CacheLocation::Bucket(_) => bucket::visit_entries(cache, removes, cancel),
    }
}

/// A cache's snapshots, and the files in its folder of shards.
struct Inventory {
    cache: CacheDir,
    snapshots: Vec<ListedSnapshot>,
    files: BTreeMap<u128, Vec<FileInfo>>,
    /// The keys that running builds need.
    leased: BTreeSet<u128>,
}

impl Inventory {
    fn take(cache: &CacheDir, cancel: &CancelToken) -> Result<Self> {
        let (shards, mut leased) = (cache.shards(), BTreeSet::new());
        // A builder publishes its snapshot before it lets its lease go, so leases are read first.
        let owned = shards.items(OWNED, cancel)?;
        for lease in sweep(&shards, &owned, cancel).into_iter().filter(|it| is_lease(it, BUILDING))
        {
            let text = shards.read(&lease.name, cancel)?.unwrap_or_default();
            let words = text.split(u8::is_ascii_whitespace).filter(|word| word.len() == 32);
            leased.extend(
                words.filter_map(|it| u128::from_str_radix(str::from_utf8(it).ok()?, 16).ok()),
            );
        }
        let snapshots = snapshots(cache, None, cancel)?;
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for item in shards.items("", cancel)? {
            if let Some((key, _)) = split_name(&item.name) {
                files.entry(key).or_default().push(item);
            }
        }
        Ok(Self { cache: cache.clone(), snapshots, files, leased })
    }

    fn bytes_of(&self, key: u128) -> u64 {
        self.files.get(&key).into_iter().flatten().map(|file| file.bytes).sum()
    }

    fn bytes(&self) -> u64 {
        let own = self.snapshots.iter().map(|snapshot| snapshot.entry.bytes);
        own.chain(self.files.keys().map(|&key| self.bytes_of(key))).sum()
    }

    fn written(&self, key: u128) -> Option<SystemTime> {
        self.files.get(&key)?.iter().map(|file| file.modified).max()
    }

    fn last_use(&self, snapshot: &ListedSnapshot) -> SystemTime {
        self.written(snapshot.key).into_iter().fold(snapshot.entry.built, SystemTime::max)
    }

    /// How many snapshots have each key.
    fn holders(&self) -> BTreeMap<u128, usize> {
        let mut holders = BTreeMap::new();
        self.snapshots
            .iter()
            .flat_map(keys_of)
            .for_each(|key| *holders.entry(key).or_default() += 1);
        holders
    }

    /// The shards that no snapshot has are one entry, or two if a build needs some of them.
    fn entries(&self) -> Vec<CacheEntry> {
        let mut entries: Vec<_> = self.snapshots.iter().map(|it| it.entry.clone()).collect();
        let mut newest_first: Vec<_> = self.snapshots.iter().zip(&mut entries).collect();
        newest_first.sort_by_key(|(_, entry)| (!entry.in_use, std::cmp::Reverse(entry.built)));
        let mut left: BTreeSet<_> = self.files.keys().copied().collect();
        for (snapshot, entry) in newest_first {
            let own = keys_of(snapshot).into_iter().filter(|key| left.remove(key));
            entry.bytes += own.map(|key| self.bytes_of(key)).sum::<u64>();
        }
        for in_use in [false, true] {
            let keys = left.iter().filter(|key| self.leased.contains(key) == in_use);
            let loose = keys
                .flat_map(|key| &self.files[key])
                .filter(|it| [SHARD, PART].iter().any(|word| it.name.ends_with(word)));
            let Some(built) = loose.clone().map(|file| file.modified).max() else { continue };
            let (path, bytes) = (self.cache.shards().location(""), loose.map(|it| it.bytes).sum());
            let path = path.trim_end_matches('/').into();
            entries.push(CacheEntry { path, bytes, built, contents: None, in_use });
        }
        entries
    }

    /// Removes the snapshots `victims` that turn out not to be in use.
    fn remove_snapshots(&mut self, victims: &BTreeSet<u128>, cancel: &CancelToken) -> Result<()> {
        self.snapshots = snapshots(&self.cache, Some(&|key| victims.contains(&key)), cancel)?;
        self.snapshots.retain(|it| it.entry.in_use || !victims.contains(&it.key));
        Ok(())
    }

    /// Spares those that a build needs.
    fn remove_files(
        &mut self,
        keys: impl IntoIterator<Item = u128>,
        cancel: &CancelToken,
    ) -> Result<()> {
        let keys = keys.into_iter().filter(|key| !self.leased.contains(key));
        let files = keys.filter_map(|key| self.files.remove(&key)).flatten();
        self.cache.shards().remove(&files.map(|file| file.name).collect::<Vec<_>>(), cancel)
    }

    /// The snapshots and other keys that were used least recently, as many as free `excess` bytes.
    fn oldest(&self, mut excess: u64) -> BTreeSet<u128> {
        let mut holders = self.holders();
        let idle = self.snapshots.iter().filter(|snapshot| !snapshot.entry.in_use);
        let idle = idle.map(|it| (Some(self.last_use(it)), it.entry.bytes, keys_of(it)));
        let loose = self.files.keys().filter(|key| !holders.contains_key(key));
        let mut all: Vec<_> =
            idle.chain(loose.map(|&it| (self.written(it), 0, [it].into()))).collect();
        all.sort_by_key(|(used, ..)| *used);
        let mut victims = BTreeSet::new();
        for (_, mut freed, keys) in all {
            if excess == 0 {
                break;
            }
            for key in keys {
                let left = holders.entry(key).and_modify(|count| *count -= 1).or_default();
                if *left == 0 && !self.leased.contains(&key) && victims.insert(key) {
                    freed += self.bytes_of(key);
                }
            }
            excess = excess.saturating_sub(freed);
        }
        victims
    }
}

fn keys_of(snapshot: &ListedSnapshot) -> BTreeSet<u128> {
    snapshot.reads.iter().chain(&snapshot.made_from).copied().chain([snapshot.key]).collect()
}

fn announce(cache: &CacheDir, cancel: &CancelToken) -> Result<Lease> {
    Lease::hold(&cache.shards(), &lease_name(random_number(), EVICTING), "", cancel)
}

pub(super) fn list(cache: &CacheDir, cancel: &CancelToken) -> Result<Vec<CacheEntry>> {
    Ok(Inventory::take(cache, cancel)?.entries())
}

/// Removes all that is not in use. Gives all that it found.
pub(super) fn clear(cache: &CacheDir, cancel: &CancelToken) -> Result<Vec<CacheEntry>> {
    if cache.shards().items("", cancel)?.is_empty() {
        cache.shards().path("").map(std::fs::remove_dir);
        return Ok(snapshots(cache, Some(&|_| true), cancel)?
            .into_iter()
            .map(|it| it.entry)
            .collect());
    }
    let evicting = announce(cache, cancel)?;
    let mut inventory = Inventory::take(cache, cancel)?;
    inventory.snapshots = snapshots(cache, Some(&|_| true), cancel)?;
    let entries = inventory.entries();
    inventory.snapshots.retain(|snapshot| snapshot.entry.in_use);
    let held = inventory.holders();
    let unused: Vec<_> =
        inventory.files.keys().copied().filter(|it| !held.contains_key(it)).collect();
    inventory.remove_files(unused, cancel)?;
    drop(evicting);
    // It stays if anything is left in it.
    cache.shards().path("").map(std::fs::remove_dir);
    Ok(entries)
}

/// Removes what was used least recently, until at most `most_bytes` are left or all that is left is
/// in use. Gives the bytes that are left.
pub(super) fn shrink(cache: &CacheDir, most_bytes: u64, cancel: &CancelToken) -> Result<u64> {
    let listed = [cache.items("v", cancel)?, cache.shards().items("v", cancel)?];
    let bytes = listed.iter().flatten().map(|item| item.bytes).sum();
    if bytes <= most_bytes {
        return Ok(bytes);
    }
    let _evicting = announce(cache, cancel)?;
    let mut inventory = Inventory::take(cache, cancel)?;
    let victims = inventory.oldest(inventory.bytes().saturating_sub(most_bytes));
    inventory.remove_snapshots(&victims, cancel)?;
    let held = inventory.holders();
    inventory.remove_files(victims.into_iter().filter(|key| !held.contains_key(key)), cancel)?;

    // Last goes what snapshots in use were made from, which only a later build would miss.
    let mut excess = inventory.bytes().saturating_sub(most_bytes);
    let read: BTreeSet<_> = inventory.snapshots.iter().flat_map(|it| &it.reads).collect();
    let spare = held.into_keys().filter(|it| !read.contains(it) && !inventory.leased.contains(it));
    let mut spare: Vec<_> = spare.filter(|&key| inventory.bytes_of(key) > 0).collect();
    spare.sort_by_key(|&key| inventory.written(key));
    spare.retain(|&key| {
        let left = excess.saturating_sub(inventory.bytes_of(key));
        std::mem::replace(&mut excess, left) > 0
    });
    inventory.remove_files(spare, cancel)?;
    Ok(inventory.bytes())
}
