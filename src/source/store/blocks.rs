//! Bounded reads of one version of an object, and reading ahead.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use futures::TryStreamExt;
use object_store::{GetOptions, GetResult};
use parking_lot::Mutex;

use super::session::{Outcome, Pending, in_time, passing};
use super::{Store, version};
use crate::error::Result;
use crate::memory::{KIB, Kind, MIB, Reservation};
use crate::source::file::SourceFile;
use crate::work::Work;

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
    fn request(store: &Store, file: &SourceFile, range: Range<u64>, work: &Work) -> Result<Self> {
        let len = (range.end - range.start) as usize;
        let reservation =
            work.pool.reserve(Kind::Readers, len, format_args!("a download of {file}"))?;
        let path = store.path(&file.key())?;
        let (listed, size) = (file.version.split('\n').next().unwrap_or("").to_owned(), file.bytes);
        // A server compares only strong tags. Any version is checked again in the response.
        let if_match = (!listed.starts_with(['@', 'W'])).then(|| format!("\"{listed}\""));
        let options =
            GetOptions { range: Some(range.clone().into()), if_match, ..GetOptions::default() };
        let pending = store.start(move |client| {
            let (path, options, listed) = (path.clone(), options.clone(), listed.clone());
            in_time(async move {
                let response = client.objects.get_opts(&path, options).await?;
                if version(&response.meta) != listed || response.meta.size != size {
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
    fn copy(&mut self, remote: &Remote, offset: u64, into: &mut [u8]) -> Result<usize> {
        let Remote { store, file, work, .. } = remote;
        if self.bytes.is_empty() {
            // A wait that failed has used up the request.
            let pending = match self.pending.take() {
                Some(pending) => pending,
                None => {
                    return Self::request(store, file, self.range.clone(), work)?
                        .copy(remote, offset, into);
                }
            };
            self.bytes = pending.wait(work)?.map_err(|cause| match cause {
                object_store::Error::Precondition { .. } | object_store::Error::NotFound { .. } => {
                    file.changed()
                }
                _ if super::session::status(&cause) == Some(416) => file.changed(),
                _ => store.failure(format_args!("read {file}"), &cause),
            })?;
        }
        let bytes = &self.bytes[(offset - self.range.start) as usize..];
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        Ok(len)
    }
}

pub(super) async fn whole_body(response: GetResult, len: usize) -> Outcome<Vec<u8>> {
    let (mut bytes, mut body) = (Vec::with_capacity(len), response.into_stream());
    while let Some(chunk) = body.try_next().await?.filter(|_| bytes.len() <= len) {
        bytes.extend_from_slice(&chunk);
    }
    let wrong = || passing(std::io::Error::other("the response has a wrong length"));
    (bytes.len() == len).then_some(bytes).ok_or_else(wrong)
}

pub(super) struct SmallFile(Mutex<Block>);

/// An open object.
pub(in crate::source) struct Remote {
    store: Arc<Store>,
    file: Arc<SourceFile>,
    work: Work,
    small: Option<Arc<SmallFile>>,
}

impl Remote {
    pub fn open(store: &Arc<Store>, file: &Arc<SourceFile>, work: &Work) -> Result<Self> {
        let mut small = None;
        if (1..=SMALL_FILE_BYTES).contains(&file.bytes) && store.copy.get().is_none() {
            let mut known = store.small_files.lock();
            known.retain(|_, file| file.strong_count() > 0);
            let shared = match known.get(&file.key()).and_then(Weak::upgrade) {
                Some(shared) => shared,
                None => Arc::new(SmallFile(Mutex::new(Block::request(
                    store,
                    file,
                    0..file.bytes,
                    work,
                )?))),
            };
            known.insert(file.key(), Arc::downgrade(&shared));
            small = Some(shared);
        }
        Ok(Self { store: Arc::clone(store), file: Arc::clone(file), work: work.clone(), small })
    }

    fn is_at_hand(&self) -> bool {
        self.small.is_some() || self.store.copy.get().is_some()
    }

    pub fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        match (&self.small, self.store.copy.get()) {
            (Some(small), _) => small.0.lock().copy(self, offset, bytes).map(drop),
            (_, Some(copy)) => copy.read(offset, bytes),
            _ => Blocks::new(offset..offset + bytes.len() as u64, 1)
                .eager()
                .read_into(self, offset, bytes),
        }
    }
}

/// The blocks of a range that is read mostly from front to back.
pub(in crate::source) struct Blocks {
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
    pub fn begin(&mut self, remote: &Remote) -> Result<()> {
        let start = self.range.start;
        if remote.is_at_hand() || self.range.is_empty() {
            Ok(())
        } else {
            self.request_up_to(remote, start, start + 1)
        }
    }

    pub fn read_into(
        &mut self,
        remote: &Remote,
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
            let end = (offset + ahead).min(self.range.end).min(remote.file.bytes);
            self.request_up_to(remote, offset, end.max(offset + 1))?;
            let place = self.held.partition_point(|block| block.range.end <= offset);
            let len = self.held[place].copy(remote, offset, bytes)?;
            (offset, bytes) = (offset + len as u64, &mut bytes[len..]);
            self.read_bytes += len as u64;
        }
        Ok(())
    }

    fn request_up_to(&mut self, remote: &Remote, offset: u64, end: u64) -> Result<()> {
        let mut start = self.held.back().map_or(offset, |block| block.range.end);
        while start < end {
            let len = self.read_bytes.max(SMALL_FILE_BYTES).min(self.block_bytes);
            let last = if start < self.range.end { self.range.end } else { u64::MAX };
            let range = start..(start + len).min(last).min(remote.file.bytes);
            start = range.end;
            self.held.push_back(Block::request(&remote.store, &remote.file, range, &remote.work)?);
        }
        Ok(())
    }
}

/// Fetches small files before their turn, since each would otherwise cost a round trip.
#[derive(Default)]
pub(in crate::source) struct ReadAhead(Mutex<VecDeque<Arc<SmallFile>>>);

impl ReadAhead {
    pub fn fetch<'a>(
        &self,
        coming: impl Iterator<Item = &'a Arc<SourceFile>>,
        work: &Work,
    ) -> Result<()> {
        const FILES: usize = 12;
        for file in coming.take(FILES) {
            let Some(store) = &file.root.store else { continue };
            let Some(small) = Remote::open(store, file, work)?.small else { continue };
            let mut held = self.0.lock();
            if !held.iter().any(|other| Arc::ptr_eq(other, &small)) {
                if held.len() == 2 * FILES {
                    held.pop_front();
                }
                held.push_back(small);
            }
        }
        Ok(())
    }
}
