//! Bounded reads of one version of an object, and reading ahead.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Weak};

use futures::TryStreamExt;
use object_store::{GetOptions, GetResult};
use parking_lot::Mutex;

use super::address::Service;
use super::failure::{StoreResult, in_time, passing, status};
use super::session::Pending;
use super::{Store, version};
use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, Pool, Reservation};
use crate::task::CancelToken;

/// A file up to this size is fetched in one request, however it is read.
const SMALL_FILE_BYTES: u64 = 256 * KIB as u64;
const BLOCK_BYTES: Range<u64> = 32 * KIB as u64..2 * MIB as u64;
/// What the stretches of one file that are read side by side hold together.
const AHEAD_BYTES: u64 = 8 * MIB as u64;

/// A range that is on its way, or here.
struct Block {
    range: Range<u64>,
    pending: Option<Pending<Vec<u8>>>,
    bytes: Vec<u8>,
    _reservation: Reservation,
}

impl Block {
    fn request(remote: &RemoteFile, range: Range<u64>) -> Result<Self> {
        let (RemoteFile { reader, object, .. }, len) = (remote, (range.end - range.start) as usize);
        let what = format_args!("a download of {}", object.label);
        let (store, reservation) = (&reader.store, reader.pool.reserve(Kind::Readers, len, what)?);
        let path = store.path(&object.key)?;
        let (listed, size) =
            (object.version.split('\n').next().unwrap_or("").to_owned(), object.bytes);
        // Every response is checked, so the condition only saves a download. It is left out where
        // tags may lack their quotes, since servers differ on what then matches.
        let compares_tags = matches!(store.service, Service::S3 | Service::Azure);
        let if_match =
            (compares_tags && !listed.starts_with(['@', 'W'])).then(|| format!("\"{listed}\""));
        let options =
            GetOptions { range: Some(range.clone().into()), if_match, ..GetOptions::default() };
        // A commit's files never change, and their tags are not the hashes that are listed.
        let is_fixed = store.is_hub();
        let pending = store.start(move |client| {
            let (path, options, listed) = (path.clone(), options.clone(), listed.clone());
            in_time(async move {
                let response = client.objects.get_opts(&path, options).await?;
                if version(&response.meta) != listed && !is_fixed || response.meta.size != size {
                    return Err(object_store::Error::Precondition {
                        path: path.into(),
                        source: "changed".into(),
                    });
                }
                whole_body(response, len).await
            })
        })?;
        Ok(Self { range, pending: Some(pending), bytes: Vec::new(), _reservation: reservation })
    }

    /// Copies what it has from `offset` on, and says how much that was.
    fn copy(&mut self, remote: &RemoteFile, offset: u64, into: &mut [u8]) -> Result<usize> {
        let (store, label) = (&remote.reader.store, &remote.object.label);
        if self.bytes.is_empty() {
            // A wait that failed has used up the request.
            let pending = match self.pending.take() {
                Some(pending) => pending,
                None => {
                    return Self::request(remote, self.range.clone())?.copy(remote, offset, into);
                }
            };
            self.bytes = pending.wait(&remote.cancel)?.map_err(|cause| match cause {
                object_store::Error::Precondition { .. } => changed(label),
                _ if matches!(status(&cause), Some(404 | 412 | 416)) => changed(label),
                _ => store.failure(format_args!("read {label}"), &cause),
            })?;
        }
        let bytes = &self.bytes[(offset - self.range.start) as usize..];
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        Ok(len)
    }
}

pub(super) async fn whole_body(response: GetResult, len: usize) -> StoreResult<Vec<u8>> {
    let (mut bytes, mut body) = (Vec::with_capacity(len), response.into_stream());
    while let Some(chunk) = body.try_next().await?.filter(|_| bytes.len() <= len) {
        bytes.extend_from_slice(&chunk);
    }
    let wrong = || passing(std::io::Error::other("the response has a wrong length"));
    (bytes.len() == len).then_some(bytes).ok_or_else(wrong)
}

pub(crate) fn changed(file: impl Display) -> Error {
    Error::data(format!("{file} was changed or removed after it was listed"))
        .with_help("run again once nothing is writing to it")
}

/// The whole of a small object, for as long as anyone holds this.
pub(crate) struct SmallFile(Mutex<Block>);

/// Opens the objects of a store, so that those who read one small object share its download.
pub(crate) struct ObjectReader {
    store: Arc<Store>,
    pool: Arc<Pool>,
    small_files: Mutex<HashMap<String, Weak<SmallFile>>>,
}

/// The version of an object that was listed.
pub(crate) struct ObjectVersion {
    pub key: String,
    pub bytes: u64,
    pub version: String,
    /// What messages call it.
    pub label: String,
}

impl ObjectReader {
    pub fn new(store: &Arc<Store>, pool: &Arc<Pool>) -> Arc<Self> {
        let (store, pool) = (Arc::clone(store), Arc::clone(pool));
        Arc::new(Self { store, pool, small_files: Mutex::default() })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn open(
        self: &Arc<Self>,
        object: ObjectVersion,
        cancel: &CancelToken,
    ) -> Result<RemoteFile> {
        let mut file =
            RemoteFile { reader: Arc::clone(self), object, cancel: cancel.clone(), small: None };
        let ObjectVersion { key, bytes, .. } = &file.object;
        if (1..=SMALL_FILE_BYTES).contains(bytes) && self.store.copy.get().is_none() {
            let mut known = self.small_files.lock();
            known.retain(|_, file| file.strong_count() > 0);
            let shared = match known.get(key).and_then(Weak::upgrade) {
                Some(shared) => shared,
                None => Arc::new(SmallFile(Mutex::new(Block::request(&file, 0..*bytes)?))),
            };
            known.insert(key.clone(), Arc::downgrade(&shared));
            file.small = Some(shared);
        }
        Ok(file)
    }
}

/// An open object.
pub(crate) struct RemoteFile {
    reader: Arc<ObjectReader>,
    object: ObjectVersion,
    cancel: CancelToken,
    pub small: Option<Arc<SmallFile>>,
}

impl RemoteFile {
    fn is_at_hand(&self) -> bool {
        self.small.is_some() || self.reader.store.copy.get().is_some()
    }

    pub fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        match (&self.small, self.reader.store.copy.get()) {
            (Some(small), _) => small.0.lock().copy(self, offset, bytes).map(drop),
            (_, Some(copy)) => copy.read(offset, bytes),
            _ => Blocks::new(offset..offset + bytes.len() as u64, 1)
                .eager()
                .read_into(self, offset, bytes),
        }
    }
}

/// The blocks of a range that is read mostly from front to back.
pub(crate) struct Blocks {
    range: Range<u64>,
    /// They follow one another without gaps.
    held: VecDeque<Block>,
    block_bytes: u64,
    most_ahead: u64,
    /// Reading ahead grows with what has been read, so that a look at the start costs little.
    read_bytes: u64,
}

impl Blocks {
    pub fn new(range: Range<u64>, sharers: usize) -> Self {
        let share = AHEAD_BYTES / sharers.max(1) as u64;
        let block_bytes = (share / 2).clamp(BLOCK_BYTES.start, BLOCK_BYTES.end);
        Self {
            range,
            held: VecDeque::new(),
            block_bytes,
            most_ahead: share.max(block_bytes),
            read_bytes: 0,
        }
    }

    fn eager(self) -> Self {
        Self { read_bytes: self.most_ahead, ..self }
    }

    /// Asks for the first block, so that the columns of a row group arrive together.
    pub fn begin(&mut self, remote: &RemoteFile) -> Result<()> {
        let start = self.range.start;
        if remote.is_at_hand() || self.range.is_empty() {
            Ok(())
        } else {
            self.request_up_to(remote, start, start + 1)
        }
    }

    pub fn read_into(
        &mut self,
        remote: &RemoteFile,
        mut offset: u64,
        mut bytes: &mut [u8],
    ) -> Result<()> {
        if remote.is_at_hand() || self.held.front().is_some_and(|block| offset < block.range.start)
        {
            return remote.read_into(offset, bytes);
        }
        // A short read is often made again, longer, so its first block stays.
        let kept = if bytes.len() as u64 <= self.block_bytes { offset } else { u64::MAX };
        while !bytes.is_empty() {
            while self.held.pop_front_if(|block| block.range.end <= offset.min(kept)).is_some() {}
            let ahead = self.read_bytes.min(self.most_ahead - self.block_bytes);
            let end = (offset + ahead).min(self.range.end).min(remote.object.bytes);
            self.request_up_to(remote, offset, end.max(offset + 1))?;
            let place = self.held.partition_point(|block| block.range.end <= offset);
            let len = self.held[place].copy(remote, offset, bytes)?;
            (offset, bytes) = (offset + len as u64, &mut bytes[len..]);
            self.read_bytes += len as u64;
        }
        Ok(())
    }

    fn request_up_to(&mut self, remote: &RemoteFile, offset: u64, end: u64) -> Result<()> {
        let mut start = self.held.back().map_or(offset, |block| block.range.end);
        while start < end {
            let len = self.read_bytes.max(SMALL_FILE_BYTES).min(self.block_bytes);
            let last = if start < self.range.end { self.range.end } else { u64::MAX };
            let range = start..(start + len).min(last).min(remote.object.bytes);
            start = range.end;
            self.held.push_back(Block::request(remote, range)?);
        }
        Ok(())
    }
}
