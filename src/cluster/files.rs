//! The small files in the cache through which the processes of one build talk.

use bytes::Bytes;

use crate::error::{Error, Result};
use crate::snapshot::CacheFiles;
use crate::task::CancelToken;

const ANNOUNCEMENT: &str = "client";

#[derive(Clone)]
pub(super) struct BuildFiles {
    pub cache: CacheFiles,
    pub key: u128,
    build: u64,
}

#[derive(Clone, Copy)]
pub(super) enum BuildFile {
    Stage(usize),
    Broadcast(usize),
    /// Of all the tasks of a stage.
    Reports(usize),
}

impl BuildFiles {
    pub fn new(cache: &CacheFiles, key: u128, build: u64) -> Self {
        Self { cache: cache.of_key(key), key, build }
    }

    fn name(&self, file: BuildFile) -> String {
        self.companion(&match file {
            BuildFile::Stage(number) => format!("stage{number}"),
            BuildFile::Broadcast(id) => format!("broadcast{id}"),
            BuildFile::Reports(stage) => format!("reports{stage}"),
        })
    }

    fn companion(&self, word: &str) -> String {
        self.cache.companion(self.build, word)
    }

    /// The first writer wins, so reports that are gathered twice have one outcome.
    pub fn write(&self, file: BuildFile, bytes: Vec<u8>, cancel: &CancelToken) -> Result<()> {
        self.cache.dir.write(&self.name(file), bytes.into(), false, cancel)
    }

    pub fn read(&self, file: BuildFile, cancel: &CancelToken) -> Result<Bytes> {
        self.read_named(&self.name(file), cancel)
    }

    fn read_named(&self, name: &str, cancel: &CancelToken) -> Result<Bytes> {
        self.cache.dir.read(name, cancel)?.ok_or_else(|| {
            let location = self.cache.dir.location(name);
            Error::setting(format!("cannot see {location} in the cache")).with_help(
                "the client and every executor must have one cache, at the same path or URL: name a shared folder or a bucket",
            )
        })
    }

    pub fn announce(&self, cancel: &CancelToken) -> Result<()> {
        self.cache.dir.write(&self.companion(ANNOUNCEMENT), Bytes::new(), false, cancel)
    }

    /// Before the build's files are removed, so that an executor removes what it writes later.
    pub fn withdraw(&self) {
        let _ = self.cache.dir.remove(&[self.companion(ANNOUNCEMENT)], &CancelToken::for_cleanup());
    }

    pub fn check_announced(&self, cancel: &CancelToken) -> Result<()> {
        self.read_named(&self.companion(ANNOUNCEMENT), cancel).map(drop)
    }

    pub fn write_progress(
        &self,
        stage: usize,
        executor: u64,
        rows: u64,
        cancel: &CancelToken,
    ) -> Result<()> {
        let name = self.companion(&format!("rows{stage}-{executor:x}"));
        self.cache.dir.write(&name, rows.to_string().into(), true, cancel)
    }

    /// The rows that the executors have said they handled in `stage`.
    pub fn progress(&self, stage: usize, cancel: &CancelToken) -> Result<u64> {
        let files = self.cache.dir.items(&self.companion(&format!("rows{stage}-")), cancel)?;
        let counts = files.into_iter().map(|file| {
            let text = self.cache.dir.read(&file.name, cancel)?.unwrap_or_default();
            Ok(String::from_utf8_lossy(&text).parse::<u64>().unwrap_or(0))
        });
        counts.sum()
    }
}
