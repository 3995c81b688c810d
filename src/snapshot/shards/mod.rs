//! Shards: the runs of one task, kept in the cache under a hash of what they were made from.
//!
//! Any process may build any shard, and all would write the same bytes. A claim only saves work.

mod file;
mod sources;
mod stage;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cache_dir::{CacheDir, random_number};
use super::cache_files::{CacheFiles, SHARD, file_name, split_name};
use super::entry::{Cache, WAITING};
use super::lease::Lease;
use super::{Snapshot, TaskRuns, evict};
use crate::batch::Cuts;
use crate::error::Result;
use crate::rows::Target;
use crate::source::{FileGroup, ScannedFiles};
use crate::task::{Driver, TaskContext};
use file::{BuiltShard, SeenClaim, ShardFile, runs_of};
pub(crate) use sources::PartitionKeys;

/// Writes the runs of each task, wherever that runs.
#[typetag::serde]
pub(super) trait ShardWriter: Send + Sync {
    fn write(&self, task: usize, target: &Target, context: &TaskContext) -> Result<TaskRuns>;
}

/// The same, in this process.
type WriteRuns<'a> = &'a (dyn Fn(usize, &Target, &TaskContext) -> Result<TaskRuns> + Sync);

/// A cache's shards, as one build sees them. Those that it has asked for stay while it lives.
pub(crate) struct ShardCache {
    path: PathBuf,
    files: CacheFiles,
    folder: CacheDir,
    most_bytes: Option<u64>,
    /// Other machines read the files and build the shards.
    is_on_cluster: bool,
    threads: usize,
    /// Tells this build's leases and drafts from those of any other.
    owner: u64,
    held: Mutex<HeldShards>,
    /// What may still be written before the cache is shrunk.
    room: AtomicU64,
}

#[derive(Default)]
struct HeldShards {
    leases: Vec<Lease>,
    keys: BTreeSet<u128>,
    /// The keys of the records of files, which the next lease is to list too.
    stamps: Vec<u128>,
    counts: ShardCounts,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ShardCounts {
    pub built: u64,
    pub reused: u64,
    /// What was cut when the reused ones were built.
    pub reused_cuts: Cuts,
}

/// A task that is still to be done here.
struct PendingShard {
    task: usize,
    /// The length of its shard, if that was listed.
    listed: Option<u64>,
    claim: SeenClaim,
    due: Instant,
}

/// Tasks in the order that they are wanted.
struct Backlog {
    untried: VecDeque<PendingShard>,
    /// Another process was building these.
    claimed: VecDeque<PendingShard>,
}

impl ShardCache {
    pub fn new(
        cache: &Cache,
        threads: usize,
        is_on_cluster: bool,
        context: &TaskContext,
    ) -> Result<Self> {
        let files = CacheFiles::open(&cache.path, 0, &context.pool)?;
        Ok(Self {
            path: cache.path.clone(),
            is_on_cluster,
            folder: files.dir.shards(),
            files,
            most_bytes: cache.most_bytes,
            threads,
            owner: random_number(),
            held: Mutex::default(),
            room: AtomicU64::new(0),
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Keeps the volumes `keys`, and gives the files of their snapshot.
    pub(super) fn for_volumes(
        &self,
        snapshot: u128,
        keys: &[u128],
        context: &TaskContext,
    ) -> Result<Arc<CacheFiles>> {
        self.protect(keys, context).map(|_| Arc::new(self.files.of_key(snapshot)))
    }

    pub fn counts(&self) -> ShardCounts {
        self.held.lock().counts
    }

    /// Every key that it has asked for.
    pub fn keys(&self) -> BTreeSet<u128> {
        self.held.lock().keys.clone()
    }

    /// `scans` give the partitions in turn. `of_plan` gives a hash of all else that decides the
    /// rows of one, by its number. `is_costly` says that making them takes far more than a read.
    pub fn keys_of(
        &self,
        scans: &[ScannedFiles],
        of_plan: &dyn Fn(usize) -> u128,
        is_costly: bool,
        context: &TaskContext,
    ) -> Result<PartitionKeys> {
        let threads = &context.threads(self.threads);
        // Otherwise a read of every byte costs as much as the build that it might save.
        let pays = |scan: &ScannedFiles, group: &FileGroup| {
            !self.is_on_cluster && (is_costly || group.is_local() && scan.read_share >= 0.125)
        };
        let (keys, stamps) = PartitionKeys::of(scans, of_plan, &pays, &self.folder, threads)?;
        self.held.lock().stamps.extend(stamps);
        Ok(keys)
    }

    /// For when a published snapshot keeps them.
    pub fn release(&self) {
        let leases = std::mem::take(&mut self.held.lock().leases);
        drop(leases);
    }

    /// Keeps the files of `keys`, and gives the length of each shard that is there.
    fn protect(&self, keys: &[u128], context: &TaskContext) -> Result<HashMap<u128, u64>> {
        let mut held = self.held.lock();
        let keys = [keys, &std::mem::take(&mut held.stamps)].concat();
        let (lease, items) = evict::protect(&self.folder, self.owner, &keys, &context.cancel)?;
        held.leases.push(lease);
        held.keys.extend(keys);
        let shards = items.iter().filter_map(|item| {
            split_name(&item.name).filter(|it| it.1 == SHARD).map(|(key, _)| (key, item.bytes))
        });
        Ok(shards.collect())
    }

    /// Whether all of `keys` are there. If so, they stay.
    pub fn has_all(&self, keys: &[u128], context: &TaskContext) -> Result<bool> {
        let listed = self.protect(keys, context)?;
        Ok(keys.iter().all(|key| listed.contains_key(key)))
    }

    /// The runs of each partition. The files that they come from are noted too.
    pub(super) fn obtain_partitions(
        &self,
        keys: &PartitionKeys,
        like: &Snapshot,
        writer: Arc<dyn ShardWriter>,
        driver: &Driver,
    ) -> Result<Vec<TaskRuns>> {
        if self.is_on_cluster {
            return self.obtain_as_a_stage(&keys.keys, like, writer, driver);
        }
        let context = &driver.context;
        let write = |partition: usize, target: &Target, context: &TaskContext| {
            let runs = writer.write(partition, target, context)?;
            // Now, while the system still has the file's pages.
            keys.record_ending_at(partition, &self.folder, &context.cancel).map(|()| runs)
        };
        let runs = self.obtain_here(&keys.keys, like, &write, context)?;
        self.record_files(keys, context).map(|()| runs)
    }

    pub(super) fn record_files(&self, keys: &PartitionKeys, context: &TaskContext) -> Result<()> {
        keys.record_all(&self.folder, &context.threads(self.threads))
    }

    /// The runs of a task for each of `keys`.
    pub(super) fn obtain_all(
        &self,
        keys: &[u128],
        like: &Snapshot,
        writer: Arc<dyn ShardWriter>,
        driver: &Driver,
    ) -> Result<Vec<TaskRuns>> {
        if self.is_on_cluster {
            return self.obtain_as_a_stage(keys, like, writer, driver);
        }
        self.obtain_here(keys, like, &|task, to, it| writer.write(task, to, it), &driver.context)
    }

    fn obtain_here(
        &self,
        keys: &[u128],
        like: &Snapshot,
        write: WriteRuns,
        context: &TaskContext,
    ) -> Result<Vec<TaskRuns>> {
        let (all, tasks) =
            (Mutex::new(vec![TaskRuns::default(); keys.len()]), Vec::from_iter(0..keys.len()));
        self.obtain(keys, &tasks, like, write, &|task, runs| all.lock()[task] = runs, context)?;
        Ok(all.into_inner())
    }

    /// Gives `take` the runs of each of `tasks`, which have the columns of `like`: from its shard,
    /// which is built here unless another process has built it or is at it.
    pub(super) fn obtain(
        &self,
        keys: &[u128],
        tasks: &[usize],
        like: &Snapshot,
        write: WriteRuns,
        take: &(dyn Fn(usize, TaskRuns) + Sync),
        context: &TaskContext,
    ) -> Result<()> {
        let listed = self.protect(keys, context)?;
        let pending = |&task: &usize| PendingShard {
            task,
            listed: listed.get(&keys[task]).copied(),
            claim: SeenClaim::default(),
            due: Instant::now(),
        };
        let untried: VecDeque<_> = tasks.iter().map(pending).collect();
        let missing = untried.iter().filter(|it| it.listed.is_none()).count();
        let counter = context.monitor.count_tasks(keys.len(), keys.len() - missing);
        let backlog = Mutex::new(Backlog { untried, claimed: VecDeque::new() });
        let waiting = Mutex::new(None);
        let poll = Duration::from_millis(if self.folder.remote_dir().is_some() { 250 } else { 10 });

        // Each call finishes one task, whichever is ready first.
        let finish_one = |context: &TaskContext| {
            let (started, mut has_looked) = (Instant::now(), false);
            loop {
                context.cancel.check()?;
                let next = backlog.lock().next(has_looked);
                let Some(mut pending) = next else {
                    if started.elapsed() > Duration::from_secs(2) {
                        waiting.lock().get_or_insert_with(|| context.monitor.enter(WAITING));
                    }
                    std::thread::sleep(poll.min(Duration::from_millis(20)));
                    continue;
                };
                let (task, was_listed) = (pending.task, pending.listed.is_some());
                let write = |target: &Target| write(task, target, context);
                match self.try_to_obtain(keys[task], &mut pending, like, &write, context) {
                    Ok(Some(runs)) => {
                        *waiting.lock() = None;
                        take(task, runs);
                        return Ok((!was_listed).then(|| counter.add_one()));
                    }
                    Ok(None) => {
                        (pending.due, has_looked) = (Instant::now() + poll, true);
                        backlog.lock().claimed.push_back(pending);
                    }
                    Err(error) => {
                        // If memory was short, it is tried again with one thread fewer.
                        backlog.lock().untried.push_front(pending);
                        return Err(error);
                    }
                }
            }
        };
        let threads = context.threads(self.threads);
        threads.map(tasks.len(), |_, it| finish_one(&context.with_cancel(it.cancel.clone())))?;
        Ok(())
    }

    /// `None` while another process is building it.
    fn try_to_obtain(
        &self,
        key: u128,
        pending: &mut PendingShard,
        like: &Snapshot,
        write: &dyn Fn(&Target) -> Result<TaskRuns>,
        context: &TaskContext,
    ) -> Result<Option<TaskRuns>> {
        let shard =
            ShardFile { files: self.files.of_key(key), folder: &self.folder, like, context };
        let find = || self.folder.find(&file_name(key, SHARD), &context.cancel);
        let reuse = |len: Option<u64>| {
            let Some(len) = len else { return Ok(None) };
            let Some(opened) = shard.open(len)? else { return Ok(None) };
            let counts = &mut self.held.lock().counts;
            counts.reused += 1;
            counts.reused_cuts = counts.reused_cuts.plus(opened.cuts);
            Ok::<_, crate::Error>(Some(runs_of(opened)))
        };
        if let Some(runs) = reuse(pending.listed.take())? {
            return Ok(Some(runs));
        }
        let claim = shard.claim(&mut pending.claim)?;
        // Its builder may have published it, and even have died before it let go of the claim.
        let found = reuse(find()?)?;
        if found.is_some() || claim.is_none() {
            return Ok(found);
        }
        let Some(BuiltShard { runs, bytes, .. }) = shard.build(self.owner, write)? else {
            return Ok(None);
        };
        let mut held = self.held.lock();
        held.counts.built += 1;
        held.leases.iter().for_each(Lease::touch);
        drop((held, claim));
        self.make_room(bytes, context).map(|()| Some(runs))
    }

    fn make_room(&self, written: u64, context: &TaskContext) -> Result<()> {
        let Some(most_bytes) = self.most_bytes else { return Ok(()) };
        let spend = |room: u64| room.checked_sub(written);
        if self.room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_err() {
            let bytes = evict::shrink(&self.files.dir, most_bytes, &context.cancel)?;
            // Shrinking lists the whole cache, so it is not done after every shard.
            let room = most_bytes.saturating_sub(bytes).max(bytes.max(most_bytes) / 16);
            self.room.store(room, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Backlog {
    /// A task of another's comes first if a look at it is due, since it is wanted sooner. But once
    /// such a look has been in vain, an untried task comes first.
    fn next(&mut self, has_looked: bool) -> Option<PendingShard> {
        let (may_look, now) = (!has_looked || self.untried.is_empty(), Instant::now());
        let due = self.claimed.pop_front_if(|first| may_look && first.due <= now);
        due.or_else(|| self.untried.pop_front())
    }
}
