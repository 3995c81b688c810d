//! What each partition of a scan is made from, so that its rows can be stored and known again.

use std::hash::Hash;
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::file::SourceFile;
use crate::error::Result;
use crate::memory::MIB;
use crate::task::CancelToken;

pub(crate) struct ScannedFiles {
    pub groups: Vec<FileGroup>,
    /// For each partition, the groups that it reads, each with a hash of what it reads there and
    /// how. No hash depends on where the files lie.
    pub partitions: Vec<Vec<(usize, u128)>>,
    /// They are text, which costs far more to read than stored rows do.
    pub are_parsed: bool,
    /// About this share of their bytes is read.
    pub read_share: f64,
}

/// One file, or a run of small ones.
#[derive(Clone)]
pub(crate) struct FileGroup(pub(super) Vec<Arc<SourceFile>>);

impl FileGroup {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|file| file.bytes).sum()
    }

    pub fn is_local(&self) -> bool {
        self.0.iter().all(|file| file.root.store.is_none())
    }

    /// A hash of the files' places, sizes and times of change.
    pub fn stamp(&self) -> u128 {
        let mut hash = Xxh3::new();
        self.0.iter().for_each(|it| (it.location(), it.bytes, &it.version).hash(&mut hash));
        hash.digest128()
    }

    /// A hash of their sizes, which a copy of them shares.
    pub fn sizes(&self) -> u64 {
        let mut hash = Xxh3::new();
        self.0.iter().for_each(|file| hash.update(&file.bytes.to_le_bytes()));
        hash.digest()
    }

    /// A hash of all their bytes, which it reads.
    pub fn contents(&self, cancel: &CancelToken) -> Result<u128> {
        let mut hash = Xxh3::new();
        for file in &self.0 {
            let handle = file.open(cancel)?;
            // A store is asked for more at once, and a disk for what the processor's cache holds.
            let step = if file.root.store.is_some() { 8 * MIB } else { MIB / 4 };
            for start in (0..file.bytes).step_by(step) {
                hash.update(&handle.read(start..file.bytes.min(start + step as u64), "a part")?);
            }
        }
        Ok(hash.digest128())
    }
}
