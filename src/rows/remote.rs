//! Stored rows that other processes can read too, and reading them with many requests in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::{Kind, MIB, Pool};
use crate::task::CancelToken;

/// Waits for the bytes that were asked for.
pub(crate) type Response = Box<dyn FnOnce(&CancelToken) -> Result<Vec<u8>> + Send>;

/// Bytes in a shared cache or on a cluster's executors, which never change.
pub(crate) trait RemotePart: Send + Sync {
    fn id(&self) -> PartId;

    /// The file that has it, and where in that it starts. `None` if each read is a request.
    fn file(&self) -> Option<(&Path, u64)>;

    fn request(&self, range: Range<u64>) -> Result<Response>;

    /// Also withdraws the snapshot that it belongs to, so that the next run builds a sound one.
    fn damaged(&self, detail: &str) -> Error;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(crate) enum PartId {
    /// With the key of the snapshot that it was written for, and what a manifest calls it.
    OfSnapshot(u128, u64),
    OfVolume(u128, u64),
    Shard(u128),
    /// What a task has left in a cluster's shuffle: the number of its stage, and its own.
    Shuffled(u32, u32),
    /// What a client has put there, in pieces, which are the tasks of that stage.
    Uploaded(u32),
}

/// Reads `ranges` with many requests in flight. `take` gets each range's index, and its bytes in
/// order, each stretch with its offset in the range.
pub(crate) fn fetch<'a>(
    ranges: impl Iterator<Item = (&'a dyn RemotePart, Range<u64>)>,
    pool: &Arc<Pool>,
    cancel: &CancelToken,
    mut take: impl FnMut(usize, usize, &[u8]) -> Result<()>,
) -> Result<()> {
    const MOST_REQUESTS: usize = 64;
    let most_bytes = (pool.budget().pool_bytes / 16).clamp(4 * MIB, 64 * MIB);
    let request_bytes = (most_bytes / 2).min(8 * MIB) as u64;
    let requests = ranges.enumerate().flat_map(|(index, (remote, range))| {
        range.clone().step_by(request_bytes as usize).map(move |start| {
            let end = range.end.min(start + request_bytes);
            (index, (start - range.start) as usize, remote, start..end)
        })
    });
    let (mut requests, mut in_flight, mut bytes) = (requests.peekable(), VecDeque::new(), 0);
    loop {
        while let Some((index, offset, remote, range)) = requests.next_if(|(.., range)| {
            in_flight.len() < MOST_REQUESTS
                && bytes + (range.end - range.start) as usize <= most_bytes
        }) {
            let len = (range.end - range.start) as usize;
            let memory = pool.reserve(Kind::Readers, len, "a download of stored rows")?;
            in_flight.push_back((index, offset, remote.request(range)?, memory));
            bytes += len;
        }
        let Some((index, offset, response, memory)) = in_flight.pop_front() else { return Ok(()) };
        cancel.check()?;
        take(index, offset, &response(cancel)?)?;
        bytes -= memory.bytes();
    }
}
