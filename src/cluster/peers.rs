//! Fetches ranges of other executors' shuffle files, many in one call of Ballista's Flight service.

use std::collections::HashMap;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use arrow_flight::flight_service_client::FlightServiceClient;
use ballista_core::serde::protobuf;
use ballista_core::serde::scheduler::{Action, ByteRange, ShuffleFileKind, ShuffleLayout};
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tonic::transport::{Channel, Endpoint};

use super::secret::Secret;
use crate::error::{Error, Result};
use crate::memory::MIB;

/// The service buffers a whole range, so longer ones are asked for in parts.
pub(super) const RANGE_BYTES: usize = MIB;
/// Marks a call whose response is read at once, to its end.
pub(super) const ROWS_HEADER: &str = "sql-loader-rows";
const ATTEMPTS: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(10);

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A range of a file, and who waits for it.
pub(super) type WantedRange = (Range<u64>, SyncSender<Result<Vec<u8>, String>>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PeerFile {
    pub address: String,
    pub job: String,
    pub number: u64,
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
    pub fn fetch(&self, file: PeerFile, wanted: Vec<WantedRange>) {
        let (channel, mut wanted) = (self.channel(&file.address), VecDeque::from(wanted));
        self.runtime.spawn(async move {
            let mut cause = String::new();
            for attempt in 0..ATTEMPTS {
                let outcome = match &channel {
                    Ok(channel) => receive(channel.clone(), &file, &mut wanted).await,
                    Err(error) => Err(error.message().into()),
                };
                let Err(failure) = outcome else { return };
                cause = failure.to_string();
                tokio::time::sleep(attempt * Duration::from_millis(200)).await;
            }
            wanted.into_iter().for_each(|(_, waiter)| _ = waiter.send(Err(cause.clone())));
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
            .max_frame_size(RANGE_BYTES as u32);
        Ok(channels.entry(address.into()).or_insert(endpoint.connect_lazy()).clone())
    }
}

/// Takes each range out of `wanted` once it has been answered.
async fn receive(
    channel: Channel,
    file: &PeerFile,
    wanted: &mut VecDeque<WantedRange>,
) -> Result<(), Failure> {
    let ranges = wanted.iter().flat_map(|(range, _)| {
        let part = |offset: u64| ByteRange {
            offset,
            length: (range.end - offset).min(RANGE_BYTES as u64),
        };
        range.clone().step_by(RANGE_BYTES).map(part)
    });
    let action: protobuf::Action = Action::FetchPartition {
        job_id: file.job.clone().into(),
        stage_id: 0,
        partition_id: 0,
        host: String::new(),
        port: 0,
        file_id: Some(file.number),
        layout: ShuffleLayout::Passthrough,
        file_kind: ShuffleFileKind::Data,
        byte_ranges: ranges.collect(),
    }
    .try_into()?;
    let mut request = tonic::Request::new(arrow_flight::Action::new(
        "IO_BLOCK_TRANSPORT",
        action.encode_to_vec(),
    ));
    request.metadata_mut().insert(ROWS_HEADER, 1.into());
    let said = |status: tonic::Status| status.message().to_owned();
    let response = FlightServiceClient::new(channel).do_action(request).await.map_err(said)?;
    let (mut messages, mut rest) = (response.into_inner(), Bytes::new());
    while let Some((range, waiter)) = wanted.front() {
        let len = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            if rest.is_empty() {
                rest = messages.message().await.map_err(said)?.ok_or("its file is cut short")?.body;
            }
            bytes.extend_from_slice(&rest.split_to(rest.len().min(len - bytes.len())));
        }
        let _ = waiter.send(Ok(bytes));
        wanted.pop_front();
    }
    // A stream that is dropped before its end is reset, and a server hangs up after many resets.
    let _ = messages.message().await;
    Ok(())
}
