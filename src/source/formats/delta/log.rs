//! Replaying a Delta log, from its last checkpoint up to a version.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::actions::{
    Action, DeletionVector, FileAction, Protocol, TableMetadata, read_actions, unsupported,
};
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::source::file::{Files, ReadAhead, SourceFile};
use crate::task::Threads;

/// A table at one version.
pub(super) struct TableState {
    pub version: u64,
    pub metadata: TableMetadata,
    /// In the order in which they were written, so that an append moves none. Their paths are
    /// decoded, and relative to the table.
    pub files: Vec<FileAction>,
    /// The last file of the log that was read.
    pub last: Arc<SourceFile>,
    pub memory: Reservation,
}

/// The files that give a version: a whole checkpoint or none, and then commits.
struct VersionFiles {
    version: u64,
    checkpoint: Vec<Arc<SourceFile>>,
    commits: Vec<Arc<SourceFile>>,
}

impl VersionFiles {
    fn find(log: &Files, wanted: Option<u64>, table: &str) -> Result<Self> {
        let (mut commits, mut checkpoints) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for file in log {
            let mut parts = file.name.split('.');
            let version =
                parts.next().filter(|it| it.len() == 20).and_then(|it| it.parse::<u64>().ok());
            let Some(version) = version else { continue };
            let (id, count) = match Vec::from_iter(parts)[..] {
                ["json"] => {
                    commits.insert(version, Arc::clone(file));
                    continue;
                }
                ["checkpoint", "parquet"] => ("", 1),
                ["checkpoint", id, "json" | "parquet"] => (id, 1),
                ["checkpoint", _, count, "parquet"] => (count, count.parse().unwrap_or(0)),
                _ => continue,
            };
            checkpoints.entry((version, id, count)).or_default().push(Arc::clone(file));
        }
        checkpoints.retain(|&(.., count), parts| parts.len() == count);
        let versions = commits.keys().copied().chain(checkpoints.keys().map(|it| it.0));
        let latest = versions.max().ok_or_else(|| {
            Error::spec(format!("'{table}' has no commit in its _delta_log"))
                .with_help("read_parquet takes its files as they lie")
        })?;
        let version = wanted.unwrap_or(latest);
        if version > latest {
            return Err(Error::spec(format!(
                "'{table}' has no version {version}: its last is {latest}"
            )));
        }
        let checkpoint = checkpoints.into_iter().rfind(|((at, ..), _)| *at <= version);
        let first = checkpoint.as_ref().map_or(0, |((at, ..), _)| at + 1);
        let commit = |at: u64| {
            commits.remove(&at).ok_or_else(|| {
                Error::data(format!(
                    "version {version} of '{table}' cannot be read: its log lacks commit {at}"
                ))
                .with_help("old commits are cleaned up after a time; read a later version")
            })
        };
        let commits = (first..=version).map(commit).collect::<Result<_>>()?;
        Ok(Self { version, checkpoint: checkpoint.map(|it| it.1).unwrap_or_default(), commits })
    }
}

struct Replay<'a> {
    table: &'a str,
    /// Where the table lies.
    location: &'a str,
    files: BTreeMap<(String, Option<DeletionVector>), FileAction>,
    metadata: Option<TableMetadata>,
    protocol: Option<Protocol>,
    sidecars: Vec<String>,
    memory: Reservation,
}

/// A path of the log, which is a URI, as a name below `location`.
pub(super) fn name_below(location: &str, path: &str, table: &str) -> Result<String> {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    if url::Url::parse(path).is_err() && !path.starts_with('/') {
        return Ok(decoded.into());
    }
    let plain = |text: &str| {
        text.replacen("s3a://", "s3://", 1)
            .trim_start_matches("file:")
            .trim_start_matches('/')
            .to_owned()
    };
    let name = plain(&decoded).strip_prefix(&plain(location)).map(String::from);
    name.ok_or_else(|| unsupported(table, "files outside its folder, as a shallow clone does"))
}

fn held_bytes(file: &FileAction) -> usize {
    let values = file.partition_values.iter().flatten();
    let values =
        values.map(|(name, value)| 128 + name.len() + value.as_ref().map_or(0, String::len));
    let vector = file.deletion_vector.as_ref().map_or(0, |it| it.path_or_inline_dv.len());
    512 + 2 * (file.path.len() + vector) + values.sum::<usize>()
}

impl Replay<'_> {
    fn apply(&mut self, action: Action, is_checkpoint: bool) -> Result<()> {
        const WHAT: &str = "the files of a Delta table";
        // A file with another deletion vector is another file, so the order within a commit is
        // free.
        let key = |file: &FileAction| {
            let vector = file.deletion_vector.clone();
            let vector = vector.map(|it| DeletionVector { size_in_bytes: 0, cardinality: 0, ..it });
            (percent_decode_str(&file.path).decode_utf8_lossy().into_owned(), vector)
        };
        let mut gone =
            action.remove.filter(|_| !is_checkpoint).and_then(|it| self.files.remove(&key(&it)));
        if let Some(file) = action.add {
            self.memory.grow(held_bytes(&file), WHAT)?;
            gone = self.files.insert(key(&file), file).or(gone);
        }
        self.memory.resize(self.memory.bytes() - gone.as_ref().map_or(0, held_bytes), WHAT)?;
        self.sidecars.extend(action.sidecar.map(|sidecar| sidecar.path));
        self.metadata = action.meta_data.or(self.metadata.take());
        self.protocol = action.protocol.or(self.protocol.take());
        Ok(())
    }

    fn read(&mut self, files: &Files, is_checkpoint: bool, threads: &Threads) -> Result<()> {
        let ahead = ReadAhead::default();
        for (at, file) in files.iter().enumerate() {
            ahead.fetch(files[at..].iter(), &threads.cancel)?;
            read_actions(file, threads, &mut |action| self.apply(action, is_checkpoint))?;
        }
        Ok(())
    }
}

impl TableState {
    /// `log` is all that lies in `_delta_log`, and `table` is what messages call it.
    pub fn read(log: &Files, version: Option<u64>, table: &str, threads: &Threads) -> Result<Self> {
        let VersionFiles { version, checkpoint, commits } =
            VersionFiles::find(log, version, table)?;
        let location = log[0].root.location.trim_end_matches("_delta_log/");
        let (files, metadata, protocol, sidecars) = Default::default();
        let memory = threads.pool.nothing(Kind::Readers);
        let mut replay = Replay { table, location, files, metadata, protocol, sidecars, memory };
        replay.read(&checkpoint, true, threads)?;
        let by_name: HashMap<_, _> = log.iter().map(|file| (&*file.name, file)).collect();
        let sidecar = |path: String| {
            let name =
                percent_decode_str(path.rsplit('/').next().unwrap_or("")).decode_utf8_lossy();
            let found = by_name.get(&*format!("_sidecars/{name}")).copied().cloned();
            found
                .ok_or_else(|| checkpoint[0].damaged(format_args!("its sidecar {name} is missing")))
        };
        let sidecars = std::mem::take(&mut replay.sidecars).into_iter().map(sidecar);
        replay.read(&sidecars.collect::<Result<Vec<_>>>()?, true, threads)?;
        replay.read(&commits, false, threads)?;

        let last = Arc::clone(commits.last().unwrap_or_else(|| &checkpoint[0]));
        let (Some(metadata), Some(protocol)) = (replay.metadata, replay.protocol) else {
            return Err(last.damaged("the log has no metadata or no protocol"));
        };
        protocol.check(table)?;
        let mut files: Vec<_> = replay.files.into_values().collect();
        if let Some(pair) = files.windows(2).find(|pair| pair[0].path == pair[1].path) {
            return Err(last.damaged(format_args!("the log has {} twice", pair[0].path)));
        }
        for file in &mut files {
            file.path = name_below(replay.location, &file.path, replay.table)?;
        }
        files.sort_by_key(|file| file.modification_time);
        Ok(Self { version, metadata, files, last, memory: replay.memory })
    }
}
