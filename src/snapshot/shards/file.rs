//! One shard's file: a header, its runs, and a head that lists them.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tempfile::TempPath;

use crate::batch::Cuts;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Kind;
use crate::rows::{Run, RunReader, StoredFile, Target};
use crate::snapshot::cache_dir::{CacheDir, CacheLocation, random_number};
use crate::snapshot::cache_files::{CacheFiles, SHARD, UNFINISHED, shard_file};
use crate::snapshot::claim::{lock, publish};
use crate::snapshot::evict::draft_name;
use crate::snapshot::format::{self, SHARD_HEADER_BYTES, SnapshotSource, Stored};
use crate::snapshot::lease::Lease;
use crate::snapshot::{Provenance, ShardPlace, Snapshot, TaskRuns};
use crate::task::TaskContext;
use crate::warning::Warning;

/// In an object store, a claim is rewritten this often, and taken over after this long without.
const BEAT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(5);

/// What another's claim in an object store last held, and since when.
#[derive(Default)]
pub(super) struct SeenClaim(Option<(Option<Bytes>, Instant)>);

pub(super) fn runs_of(shard: Snapshot) -> TaskRuns {
    let partitions = shard.provenance.get().map(|it| it.partitions.clone()).unwrap_or_default();
    TaskRuns { runs: shard.sections.concat(), partitions }
}

pub(super) struct BuiltShard {
    pub runs: TaskRuns,
    pub bytes: u64,
    pub cuts: Cuts,
}

pub(super) struct ShardFile<'a> {
    /// Of its key, in the cache that has `folder`.
    pub files: CacheFiles,
    pub folder: &'a CacheDir,
    /// Has its columns.
    pub like: &'a Snapshot,
    pub context: &'a TaskContext,
}

impl ShardFile<'_> {
    /// `None` if another has it.
    pub fn claim(&self, seen: &mut SeenClaim) -> Result<Option<Lease>> {
        let (name, cancel) = (self.files.name(UNFINISHED), &self.context.cancel);
        let remote_dir = match &self.folder.location {
            CacheLocation::Bucket(remote_dir) => remote_dir,
            CacheLocation::Folder(dir) => {
                let mut options = File::options();
                options.read(true).write(true).create(true).truncate(false);
                let held = lock(&dir.join(&name), &options, File::try_lock);
                let held = held.map_err(|cause| self.folder.unusable(cause))?;
                return Ok(held.map(|held| Lease::of_lock(self.folder, name, held.file)));
            }
        };
        let token = random_number().to_string();
        let beat = remote_dir.write_if_absent(&name, token.clone().into(), cancel)?;
        if beat.as_deref() == Some(token.as_bytes()) {
            return Lease::keep(self.folder, name, &token, BEAT).map(Some);
        }
        match seen.0.as_ref().filter(|(last, _)| *last == beat) {
            Some((_, since)) if since.elapsed() > SILENCE => remote_dir.remove(&[&name], cancel)?,
            Some(_) => {}
            None => seen.0 = Some((beat, Instant::now())),
        }
        Ok(None)
    }

    /// `None` if it is damaged, in which case it is withdrawn. `len` is the file's.
    pub fn open(&self, len: u64) -> Result<Option<Snapshot>> {
        match self.read(len) {
            Err(error) if error.kind() == ErrorKind::State => {
                if self.folder.find(&self.files.name(SHARD), &self.context.cancel)? == Some(len) {
                    return Err(error);
                }
                let warning = format_args!("{}; building it again", error.message());
                self.context.monitor.warn(Warning::DamagedCache, warning);
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    fn read(&self, len: u64) -> Result<Snapshot> {
        const MOST_HEAD_BYTES: u64 = 256 << 20;
        let (key, context) = (self.files.key(), self.context);
        let file = shard_file(self.folder, key);
        if len <= SHARD_HEADER_BYTES as u64 {
            return Err(file.damaged("it is cut short"));
        }
        let header = file.request(0..SHARD_HEADER_BYTES as u64)?(&context.cancel)?;
        let start = format::head_start(key, &header)
            .ok_or_else(|| file.damaged("its header is not that of this shard"))?;
        if start >= len || len - start > MOST_HEAD_BYTES {
            return Err(file.damaged("it is cut short, or its header is wrong"));
        }
        let _memory =
            context.pool.reserve(Kind::Shuffle, (len - start) as usize, "a shard's index")?;
        let source = SnapshotSource {
            stored: Stored::Head(&file.request(start..len)?(&context.cancel)?),
            file: None,
            files: &self.files,
            shard_end: Some(start),
            damaged: &|detail| file.damaged(detail),
        };
        self.like.as_request(key, |request| format::open(&source, request, context))
    }

    fn head(&self, task: &TaskRuns, cuts: Cuts) -> Result<Vec<u8>> {
        let provenance = Provenance { partitions: task.partitions.clone(), groups: Vec::new() };
        let shard = Snapshot { cuts, ..self.like.with_sections([task.runs.clone()]) };
        let shard = shard.with_provenance(provenance);
        self.like.as_request(self.files.key(), |request| format::head(&shard, request, None))
    }

    /// `None` if another builder was first.
    pub fn build(
        &self,
        owner: u64,
        write: &dyn Fn(&Target) -> Result<TaskRuns>,
    ) -> Result<Option<BuiltShard>> {
        let (key, name) = (self.files.key(), self.files.name(SHARD));
        let CacheLocation::Folder(dir) = &self.folder.location else {
            return self.upload(write).map(Some);
        };
        let failed = self.folder.failed("write", &name);
        let path = dir.join(draft_name(owner));
        let file = File::create_new(&path).map_err(&failed)?;
        let draft = TempPath::try_from_path(path).map_err(&failed)?;
        let (path, end) = (dir.join(&name), (SHARD_HEADER_BYTES as u64).into());
        let stored = Arc::new(StoredFile { file, path, end });
        let (runs, cuts) = Cuts::during(|| write(&Target::File(Arc::clone(&stored))));
        let mut runs = runs?;
        let start_of = |run: &Arc<Run>| run.stored_at().map_or(0, |(_, start)| start);
        for run in &mut runs.runs {
            run.in_shard = Some(ShardPlace { key, starts: run.parts().map(|it| it.map(start_of)) });
        }
        let (head, end) = (self.head(&runs, cuts)?, stored.end.load(Ordering::Relaxed));
        stored.write(0, &format::shard_header(key, end))?;
        stored.write(end, &head)?;
        stored.file.sync_data().map_err(&failed)?;
        if !publish(draft, &stored.path).map_err(&failed)? {
            return Ok(None);
        }
        // By its name from now on, since there may be far more shards than descriptors.
        let len = end + head.len() as u64;
        Ok(Some(BuiltShard { runs: runs_of(self.read(len)?), bytes: len, cuts }))
    }

    /// The runs that it gives stay on this machine, which so need not download them.
    fn upload(&self, write: &dyn Fn(&Target) -> Result<TaskRuns>) -> Result<BuiltShard> {
        let (runs, cuts) = Cuts::during(|| write(&Target::Temporary(Kind::Shuffle)));
        let (key, mut runs, mut end) = (self.files.key(), runs?, SHARD_HEADER_BYTES as u64);
        let mut all = Vec::new();
        for run in &mut runs.runs {
            let mut append = |run: &Arc<Run>| {
                all.push(Arc::clone(run));
                end += run.bytes() as u64;
                end - run.bytes() as u64
            };
            let starts = run.parts().map(|part| part.map(&mut append));
            run.in_shard = Some(ShardPlace { key, starts });
        }
        let (header, head) = (format::shard_header(key, end), self.head(&runs, cuts)?);
        let (len, mut reader) = (end + head.len() as u64, RunReader::new(all));
        let (mut header, mut head) = (&header[..], &head[..]);
        let unreadable = |cause| Error::io("read a shard", cause);
        self.folder.upload(&self.files.name(SHARD), len, &self.context.cancel, |out| {
            let filled = header.read(out).map_err(unreadable)?;
            head.read_exact(reader.fill(&mut out[filled..], self.context)?).map_err(unreadable)
        })?;
        Ok(BuiltShard { runs, bytes: len, cuts })
    }
}
