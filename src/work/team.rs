//! What the stages need to know of other machines: stored bytes that lie elsewhere, and the part
//! that this process plays in a cluster.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::Work;
use crate::error::{Error, Result};
use crate::memory::{Kind, MIB};

/// Waits for the bytes that were asked for.
pub(crate) type Response = Box<dyn FnOnce(&Work) -> Result<Vec<u8>> + Send>;

/// A file or object in a shared cache, which never changes.
pub(crate) trait Remote: Send + Sync {
    /// What a manifest calls it.
    fn number(&self) -> u64;

    /// `None` in an object store, where each read is a request.
    fn path(&self) -> Option<&Path>;

    fn request(&self, range: Range<u64>) -> Result<Response>;

    /// Also withdraws the snapshot that it belongs to, so that the next run builds a sound one.
    fn damaged(&self, detail: &str) -> Error;
}

/// Reads `ranges` with many requests in flight. `take` gets each range's index, and its bytes in
/// order, each stretch with its offset in the range.
pub(crate) fn fetch<'a>(
    ranges: impl Iterator<Item = (&'a dyn Remote, Range<u64>)>,
    work: &Work,
    mut take: impl FnMut(usize, usize, &[u8]) -> Result<()>,
) -> Result<()> {
    const MOST_REQUESTS: usize = 64;
    let most_bytes = (work.pool.budget().pool_bytes / 16).clamp(4 * MIB, 64 * MIB);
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
            let memory = work.pool.reserve(Kind::Readers, len, "a download of stored rows")?;
            in_flight.push_back((index, offset, remote.request(range)?, memory));
            bytes += len;
        }
        let Some((index, offset, response, memory)) = in_flight.pop_front() else { return Ok(()) };
        work.check()?;
        take(index, offset, &response(work)?)?;
        bytes -= memory.bytes();
    }
}

#[derive(Clone)]
pub(crate) enum Role {
    Client(Arc<dyn Client>),
    Executor(Arc<dyn Replica>),
}

pub(crate) trait Client: Send + Sync {
    /// Has the cluster write the parts of the snapshot `key`, and gives its head.
    fn build(&self, key: u128, work: &Work) -> Result<Vec<u8>>;
}

/// One of the copies of a build that executors run in step.
pub(crate) trait Replica: Send + Sync {
    /// The key of the snapshot that is wanted.
    fn goal(&self) -> u128;

    /// Runs the jobs that fall to this executor, and gives the results of all `count`.
    fn round(
        &self,
        count: usize,
        job: &(dyn Fn(usize, &Work) -> Result<Parcel> + Sync),
        work: &Work,
    ) -> Result<Vec<Delivery>>;

    /// Reports the head of the finished snapshot.
    fn finish(&self, head: Vec<u8>, work: &Work) -> Result<()>;
}

/// The result of a job, to be sent.
#[derive(Default)]
pub(crate) struct Parcel {
    pub notes: Vec<u8>,
    /// Rows, which are stored end to end as one part.
    pub contents: Vec<Arc<dyn Contents>>,
}

pub(crate) trait Contents: Send + Sync {
    fn bytes(&self) -> usize;
    fn read_at(&self, offset: usize, out: &mut [u8], work: &Work) -> Result<()>;
}

/// A [`Parcel`], as every executor gets it.
pub(crate) struct Delivery {
    pub notes: Vec<u8>,
    pub part: Arc<dyn Remote>,
}

/// For a build that did not come to the snapshot that was ordered.
pub(crate) fn other_files() -> Error {
    Error::setting("the spec's files are not the ones that the client sees").with_help(
        "the client and every executor must have the same files, unchanged, at the same paths or URLs",
    )
}
