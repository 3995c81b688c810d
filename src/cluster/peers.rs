//! Ranges of shuffle files between executors, many in one request.
//!
//! Ballista's Flight service can serve ranges too. But it opens the file and takes a buffer of
//! 8 MiB for each, and ours are often under 100 KiB, which made a build three times as slow.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use bytes::Bytes;
use futures::StreamExt;
use http::StatusCode;
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::codegen::Service;
use tonic::transport::{Channel, Endpoint};

use super::secret::Secret;
use super::shuffle_files::ShuffleFileId;
use crate::error::{Error, Result};
use crate::memory::MIB;

/// The most that one request asks for.
pub(super) const REQUEST_BYTES: usize = MIB;
const REQUESTS_IN_FLIGHT: usize = 4;
const ROUTE: &str = "/rows";
const ATTEMPTS: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(10);

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A range of a file, and who waits for it.
pub(super) type WantedRange = (Range<u64>, SyncSender<Result<Vec<u8>, String>>);

/// The response is their bytes, end to end.
#[derive(Deserialize, Serialize)]
struct RangeRequest(ShuffleFileId, Vec<Range<u64>>);

/// Has at most so many `responses` in memory.
pub(super) fn range_service(work_dir: PathBuf, responses: usize) -> Router {
    struct Response(Vec<u8>, #[expect(dead_code)] Option<OwnedSemaphorePermit>);
    impl AsRef<[u8]> for Response {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let turns = Arc::new(Semaphore::new(responses));
    let serve = async move |body: Bytes| {
        let turn = turns.acquire_owned().await.ok();
        let read = tokio::task::spawn_blocking(move || {
            let RangeRequest(file, ranges) = postcard::from_bytes(&body)?;
            let lens = ranges.iter().map(|range| range.end.saturating_sub(range.start) as usize);
            let len = lens.clone().fold(0, usize::saturating_add);
            if len > REQUEST_BYTES {
                return Err("the request is too large".into());
            }
            let (file, mut bytes, mut end) = (File::open(file.path(&work_dir))?, vec![0; len], 0);
            for (range, len) in ranges.iter().zip(lens) {
                file.read_exact_at(&mut bytes[end..][..len], range.start)?;
                end += len;
            }
            Ok::<_, Failure>(Bytes::from_owner(Response(bytes, turn)))
        });
        read.await
            .map_err(Failure::from)
            .flatten()
            .map_err(|it| (StatusCode::NOT_FOUND, it.to_string()))
    };
    Router::new().route(ROUTE, post(serve))
}

pub(super) struct PeerClient {
    runtime: tokio::runtime::Handle,
    secret: Secret,
    channels: Mutex<HashMap<String, Channel>>,
}

impl PeerClient {
    pub fn new(runtime: tokio::runtime::Handle, secret: Secret) -> Self {
        Self { runtime, secret, channels: Mutex::default() }
    }

    /// Each range gets its answer later.
    pub fn fetch(&self, address: &str, file: ShuffleFileId, wanted: Vec<WantedRange>) {
        let (channel, requests) =
            (self.channel(address), cut(wanted.iter().map(|it| it.0.clone())));
        self.runtime.spawn(async move {
            let ask = |ranges| with_retries(channel.clone(), RangeRequest(file, ranges));
            let responses = futures::stream::iter(requests).map(ask).buffered(REQUESTS_IN_FLIGHT);
            let mut frames = responses.flat_map(|it| {
                futures::stream::iter(it.map_or_else(
                    |cause| vec![Err(cause)],
                    |frames| frames.into_iter().map(Ok).collect(),
                ))
            });
            let mut rest: Result<Bytes, String> = Ok(Bytes::new());
            for (range, waiter) in wanted {
                let len = (range.end - range.start) as usize;
                let mut bytes = Vec::with_capacity(len);
                while let (Ok(frame), true) = (&mut rest, bytes.len() < len) {
                    match frame.len().min(len - bytes.len()) {
                        0 => {
                            rest =
                                frames.next().await.unwrap_or(Err("its answer is cut short".into()))
                        }
                        taken => bytes.extend_from_slice(&frame.split_to(taken)),
                    }
                }
                let _ = waiter.send(rest.as_ref().map(|_| bytes).map_err(Clone::clone));
            }
        });
    }

    fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        let _inside = self.runtime.enter();
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .and_then(|endpoint| endpoint.user_agent(self.secret.user_agent()))
            .map_err(Error::internal)?
            .connect_timeout(PATIENCE)
            .http2_keep_alive_interval(PATIENCE)
            .keep_alive_timeout(2 * PATIENCE)
            .max_frame_size(REQUEST_BYTES as u32);
        Ok(channels.entry(address.into()).or_insert(endpoint.connect_lazy()).clone())
    }
}

/// The same bytes, as the ranges of each request.
fn cut(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Vec<Range<u64>>> {
    let (mut requests, mut room) = (Vec::<Vec<_>>::new(), 0);
    for Range { mut start, end } in ranges {
        while start < end {
            if room == 0 {
                requests.push(Vec::new());
                room = REQUEST_BYTES as u64;
            }
            let len = room.min(end - start);
            requests.last_mut().into_iter().for_each(|last| last.push(start..start + len));
            (start, room) = (start + len, room - len);
        }
    }
    requests
}

async fn with_retries(
    channel: Result<Channel>,
    request: RangeRequest,
) -> Result<Vec<Bytes>, String> {
    let (channel, mut attempt) = (channel.map_err(|error| error.message().to_owned())?, 1);
    loop {
        match send(channel.clone(), &request).await {
            Err(_) if attempt < ATTEMPTS => {
                tokio::time::sleep(attempt * Duration::from_millis(100)).await
            }
            outcome => return outcome.map_err(|cause| cause.to_string()),
        }
        attempt += 1;
    }
}

/// Gives the response as it came, in frames.
async fn send(mut channel: Channel, request: &RangeRequest) -> Result<Vec<Bytes>, Failure> {
    let body = tonic::body::Body::new(Full::new(Bytes::from(postcard::to_stdvec(request)?)));
    std::future::poll_fn(|context| channel.poll_ready(context)).await?;
    let (head, mut body) = channel.call(http::Request::post(ROUTE).body(body)?).await?.into_parts();
    let mut frames = Vec::new();
    while let Some(frame) = body.frame().await {
        frames.extend(frame?.into_data());
    }
    match head.status {
        StatusCode::OK => Ok(frames),
        status => Err(format!("{status}: {}", String::from_utf8_lossy(&frames.concat())).into()),
    }
}
