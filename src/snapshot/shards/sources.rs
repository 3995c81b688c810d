//! The keys of the shards that files make, and how a touched or copied file is known again.
//!
//! A file goes by its stamp: its place, size and times. Once its shards are built, a record says
//! what its bytes hash to. A later file of the same size is read, and if it has those bytes it goes
//! by the same stamp. So no build waits for a hash unless that may save it.

use std::collections::HashMap;
use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3;

use crate::error::Result;
use crate::snapshot::cache_dir::CacheDir;
use crate::snapshot::cache_files::{file_name, split_name};
use crate::source::{FileGroup, ScannedFiles};
use crate::task::{CancelToken, Threads};

const RECORD: &str = "source";

/// All of it is in the name of an empty file, so one listing reads every record.
#[derive(Clone, Copy)]
struct SourceRecord {
    stamp: u128,
    sizes: u64,
    contents: u128,
    /// The stamp that it goes by.
    known_as: u128,
}

impl SourceRecord {
    fn write(self, folder: &CacheDir, cancel: &CancelToken) -> Result<()> {
        let Self { stamp, sizes, contents, known_as } = self;
        let ending = format!("{sizes:016x}-{contents:032x}-{known_as:032x}.{RECORD}");
        folder.touch(&file_name(stamp, &ending), cancel)
    }

    fn parse(name: &str) -> Option<Self> {
        let (stamp, ending) = split_name(name)?;
        let numbers = ending.strip_suffix(RECORD)?.strip_suffix('.')?.split('-');
        let mut numbers = numbers.map(|text| u128::from_str_radix(text, 16).ok());
        let (sizes, contents) = (numbers.next()?? as u64, numbers.next()??);
        Some(Self { stamp, sizes, contents, known_as: numbers.next()?? })
    }

    /// By stamp.
    fn list(folder: &CacheDir, cancel: &CancelToken) -> Result<HashMap<u128, Self>> {
        let items = folder.items("", cancel)?.into_iter();
        Ok(items.filter_map(|it| Self::parse(&it.name)).map(|it| (it.stamp, it)).collect())
    }
}

/// The key of each partition of a relation.
#[derive(Default)]
pub(crate) struct PartitionKeys {
    pub keys: Vec<u128>,
    /// The files that have no record yet, each with the last partition that reads it, in order.
    unrecorded: Vec<(usize, FileGroup)>,
}

impl From<Vec<u128>> for PartitionKeys {
    fn from(keys: Vec<u128>) -> Self {
        Self { keys, ..Self::default() }
    }
}

impl PartitionKeys {
    /// Also gives the stamps of the files, which are the keys of their records in `folder`. `pays`
    /// says whether files are worth reading to be known by their bytes.
    pub(super) fn of(
        scans: &[ScannedFiles],
        of_plan: &dyn Fn(usize) -> u128,
        pays: &(dyn Fn(&ScannedFiles, &FileGroup) -> bool + Sync),
        folder: &CacheDir,
        threads: &Threads,
    ) -> Result<(Self, Vec<u128>)> {
        let records = SourceRecord::list(folder, &threads.cancel)?;
        let mut by_sizes = HashMap::<u64, HashMap<u128, u128>>::new();
        for record in records.values() {
            by_sizes.entry(record.sizes).or_default().insert(record.contents, record.known_as);
        }
        let (mut all, mut stamps) = (Self::default(), Vec::new());
        for (branch, scan) in scans.iter().enumerate() {
            let identify = |index: usize, Threads { cancel, .. }: &Threads| {
                let group = &scan.groups[index];
                let (stamp, sizes) = (group.stamp(), group.sizes());
                let pays = pays(scan, group);
                Ok(match (records.get(&stamp), by_sizes.get(&sizes).filter(|_| pays)) {
                    (Some(record), _) => (stamp, record.known_as, false),
                    (None, None) => (stamp, stamp, pays),
                    (None, Some(alike)) => {
                        let contents = group.contents(cancel)?;
                        let known_as = alike.get(&contents).copied().unwrap_or(stamp);
                        SourceRecord { stamp, sizes, contents, known_as }.write(folder, cancel)?;
                        (stamp, known_as, false)
                    }
                })
            };
            let groups = threads.map(scan.groups.len(), identify)?;
            let mut last_readers = vec![0; groups.len()];
            for parts in &scan.partitions {
                let mut hash = Xxh3::new();
                (of_plan(all.keys.len()), branch).hash(&mut hash);
                for &(group, reading) in parts {
                    (groups[group].1, reading).hash(&mut hash);
                    last_readers[group] = all.keys.len();
                }
                all.keys.push(hash.digest128());
            }
            stamps.extend(groups.iter().map(|(stamp, ..)| stamp));
            for (index, (.., is_unrecorded)) in groups.into_iter().enumerate() {
                let group =
                    is_unrecorded.then(|| (last_readers[index], scan.groups[index].clone()));
                all.unrecorded.extend(group);
            }
        }
        Ok((all, stamps))
    }

    pub(super) fn record_ending_at(
        &self,
        partition: usize,
        folder: &CacheDir,
        cancel: &CancelToken,
    ) -> Result<()> {
        let first = self.unrecorded.partition_point(|(last, _)| *last < partition);
        let mut ending = self.unrecorded[first..].iter().take_while(|it| it.0 == partition);
        ending.try_for_each(|(_, group)| record(group, folder, cancel))
    }

    /// Writes the records that no process has yet.
    pub(super) fn record_all(&self, folder: &CacheDir, threads: &Threads) -> Result<()> {
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        let records = SourceRecord::list(folder, &threads.cancel)?;
        let groups = self.unrecorded.iter().map(|(_, group)| group);
        let groups: Vec<_> = groups.filter(|group| !records.contains_key(&group.stamp())).collect();
        threads.map(groups.len(), |index, it| record(groups[index], folder, &it.cancel)).map(drop)
    }
}

fn record(group: &FileGroup, folder: &CacheDir, cancel: &CancelToken) -> Result<()> {
    let (stamp, sizes, contents) = (group.stamp(), group.sizes(), group.contents(cancel)?);
    SourceRecord { stamp, sizes, contents, known_as: stamp }.write(folder, cancel)
}
