//! The output of earlier tasks, as the tasks of one job read it.
//!
//! A stage names that output by task, and never by executor. So it reads its inputs in their own
//! order, wherever they are, and is the same after one has been made again elsewhere.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use parking_lot::Mutex;

use super::peers::{PeerClient, WantedRange};
use super::request::{Locations, LostExecutors, PIECE_BYTES};
use super::shuffle_files::{Location, ShuffleFileId, ShuffleFiles};
use crate::error::{Error, Result};
use crate::rows::{PartId, RemotePart, Response};

pub(super) struct ExecutorShuffle {
    pub files: ShuffleFiles,
    pub peers: PeerClient,
    /// By the request whose tasks found them.
    pub lost: Mutex<HashMap<u64, LostExecutors>>,
}

pub(super) struct ShuffleReader {
    shuffle: Arc<ExecutorShuffle>,
    build: u64,
    request: u64,
    locations: HashMap<(u32, u32), Location>,
    unsent: Mutex<UnsentRanges>,
}

/// Ranges gather here until one of them is awaited.
#[derive(Default)]
struct UnsentRanges {
    round: u64,
    by_file: HashMap<(String, ShuffleFileId), Vec<WantedRange>>,
}

impl ShuffleReader {
    pub fn new(
        shuffle: &Arc<ExecutorShuffle>,
        build: u64,
        request: u64,
        locations: Locations,
    ) -> Arc<Self> {
        let (shuffle, locations) = (Arc::clone(shuffle), locations.into_iter().collect());
        Arc::new(Self { shuffle, build, request, locations, unsent: Mutex::default() })
    }

    pub fn open(self: &Arc<Self>, id: PartId) -> Arc<dyn RemotePart> {
        let files = &self.shuffle.files;
        let local = match id {
            PartId::Shuffled(stage, task) => (self.locations.get(&(stage, task)))
                .filter(|location| location.address == files.address)
                .map(|location| (files.path(self.build, stage, location.file), location.start)),
            _ => None,
        };
        Arc::new(ShuffledPart { reader: Arc::clone(self), id, local })
    }

    fn lose(&self, address: &str, cause: impl std::fmt::Display) -> Error {
        let mut lost = self.shuffle.lost.lock();
        lost.entry(self.request).or_default().insert(address.into(), cause.to_string());
        Error::io(format_args!("fetch rows from the executor {address}"), cause.to_string())
    }

    fn request(self: &Arc<Self>, output: (u32, u32), range: Range<u64>) -> Result<Response> {
        let Location { address, file, start } = (self.locations.get(&output).cloned())
            .ok_or_else(|| Error::internal("a stage reads rows that have no location"))?;
        let (reader, range) = (Arc::clone(self), start + range.start..start + range.end);
        if address == self.shuffle.files.address {
            let path = self.shuffle.files.path(self.build, output.0, file);
            return Ok(Box::new(move |_| {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                let read =
                    File::open(path).and_then(|it| it.read_exact_at(&mut bytes, range.start));
                read.map(|()| bytes).map_err(|cause| reader.lose(&address, cause))
            }));
        }
        let ((waiter, answer), mut unsent) = (sync_channel(1), self.unsent.lock());
        let file = ShuffleFileId { build: self.build, stage: output.0, number: file };
        unsent.by_file.entry((address.clone(), file)).or_default().push((range, waiter));
        let round = unsent.round;
        Ok(Box::new(move |cancel| {
            reader.send(round);
            loop {
                match answer.recv_timeout(Duration::from_millis(50)) {
                    Ok(answer) => return answer.map_err(|cause| reader.lose(&address, cause)),
                    Err(RecvTimeoutError::Timeout) => cancel.check()?,
                    Err(RecvTimeoutError::Disconnected) => return Err(Error::closed()),
                }
            }
        }))
    }

    fn send(&self, round: u64) {
        let mut unsent = self.unsent.lock();
        if unsent.round == round {
            unsent.round += 1;
            unsent.by_file.drain().for_each(|((address, file), ranges)| {
                self.shuffle.peers.fetch(&address, file, ranges)
            });
        }
    }
}

struct ShuffledPart {
    reader: Arc<ShuffleReader>,
    id: PartId,
    local: Option<(PathBuf, u64)>,
}

impl RemotePart for ShuffledPart {
    fn id(&self) -> PartId {
        self.id
    }

    fn file(&self) -> Option<(&Path, u64)> {
        self.local.as_ref().map(|(path, start)| (&**path, *start))
    }

    fn request(&self, range: Range<u64>) -> Result<Response> {
        let stage = match self.id {
            PartId::Shuffled(stage, task) => return self.reader.request((stage, task), range),
            PartId::Uploaded(stage) => stage,
            _ => return Err(Error::internal("a part of the cache is not in the shuffle")),
        };
        let size = PIECE_BYTES as u64;
        let pieces = (range.start / size..range.end.div_ceil(size)).map(|piece| {
            let [start, end] =
                [range.start, range.end].map(|at| at.saturating_sub(piece * size).min(size));
            self.reader.request((stage, piece as u32), start..end)
        });
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        Ok(Box::new(move |cancel| {
            let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
            pieces.into_iter().try_for_each(|piece| piece(cancel).map(|it| bytes.extend(it)))?;
            Ok(bytes)
        }))
    }

    fn damaged(&self, detail: &str) -> Error {
        let is_own = |&(stage, task): &(u32, u32)| {
            [PartId::Shuffled(stage, task), PartId::Uploaded(stage)].contains(&self.id)
        };
        let holders = self.reader.locations.iter().filter(|(output, _)| is_own(output));
        let errors: Vec<_> = holders.map(|(_, it)| self.reader.lose(&it.address, detail)).collect();
        errors.into_iter().next().unwrap_or_else(|| Error::internal(detail))
    }
}
