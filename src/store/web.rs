//! One file on a web server.

use std::io::{self, Write};
use std::sync::Arc;

use flate2::write::MultiGzDecoder;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{Attribute, GetOptions, GetResult, ObjectStoreExt};
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::copy::SpilledCopy;
use super::failure::{StoreResult, in_time, status};
use super::transport::is_gzip;
use super::{Object, Store, version};
use crate::error::{Error, Result};
use crate::memory::Spill;
use crate::secrets::hide_secrets;
use crate::task::CancelToken;

impl Store {
    /// The file, with its URL for a key, but for any password and query.
    pub fn find_on_web(&self, spill: &Arc<Spill>, cancel: &CancelToken) -> Result<Object> {
        let wrong = |cause| {
            Error::spec(format!("'{}' is not a valid URL: {cause}", hide_secrets(&self.bucket)))
        };
        let url = Url::parse(&self.bucket).map_err(wrong)?;
        let key = format!("{}{}", url.origin().ascii_serialization(), url.path());
        if url.path().ends_with('/') && url.query().is_none() || url.path().contains('*') {
            let message =
                format!("'{key}' names a folder or a glob, and a web server has no listing");
            return Err(Error::spec(message).with_help(
                "name the files in a list, as in \
                 read_parquet(['https://…/a.parquet', 'https://…/b.parquet'])",
            ));
        }
        // Some servers call a `.gz` file encoded, and mean only what its name says.
        let is_archive = [".gz", ".gzip", ".tgz"].iter().any(|it| url.path().ends_with(it));
        let is_packed = move |response: &GetResult| {
            let encoding = response.attributes.get(&Attribute::ContentEncoding);
            !is_archive && encoding.is_some_and(|encoding| is_gzip(encoding))
        };
        // A signed URL allows GET but not HEAD.
        let probe = self.start(move |client| async move {
            let options = GetOptions { range: Some((0..1).into()), ..GetOptions::default() };
            let response = in_time(client.objects.get_opts(&Path::default(), options)).await?;
            Ok((!is_packed(&response)).then_some(response.meta))
        });
        let failed = |cause| self.failure(format_args!("read {key}"), &cause);
        match probe?.wait(cancel)? {
            Ok(Some(meta)) if meta.e_tag.is_some() || meta.last_modified.timestamp() != 0 => {
                // The query may choose the file, so all of it counts but a signature's parts.
                let is_signed =
                    url.query_pairs().any(|(name, _)| name == "sig" || name.ends_with("Signature"));
                let query = url.query().filter(|_| !is_signed);
                let choice = query.map_or(String::new(), |query| {
                    format!("\n{:08x}", xxh3_64(query.as_bytes()) as u32)
                });
                return Ok(Object { version: version(&meta) + &choice, key, ..meta.into() });
            }
            Ok(_) | Err(object_store::Error::NotSupported { .. }) => {}
            Err(cause) if status(&cause) == Some(416) => {}
            Err(cause) => return Err(failed(cause)),
        }

        let spill = Arc::clone(spill);
        let download = self.start(move |client| {
            let spill = Arc::clone(&spill);
            async move {
                let response = in_time(client.objects.get(&Path::default())).await?;
                let (size, is_packed) = (response.meta.size, is_packed(&response));
                let copy = SpilledCopy::new(spill, size);
                Ok(match is_packed {
                    true => (receive(response, MultiGzDecoder::new(copy)).await?)
                        .and_then(MultiGzDecoder::finish),
                    false => receive(response, copy).await?,
                })
            }
        });
        let copy = download?.wait(cancel)?.map_err(failed)?.map_err(|cause| {
            cause.downcast::<Error>().unwrap_or_else(|cause| {
                Error::data(format!("{key} is sent with gzip, and cannot be unpacked: {cause}"))
                    .with_help("check the file on the server, and its Content-Encoding")
            })
        })?;
        let (bytes, version) = (copy.bytes, format!("{:032x}", copy.hash.digest128()));
        self.copy.get_or_init(|| copy);
        Ok(Object { key, bytes, version, modified: std::time::UNIX_EPOCH })
    }
}

/// Only a failure of the network, which is the outer one, is worth another attempt.
async fn receive<W: Write>(response: GetResult, mut sink: W) -> StoreResult<io::Result<W>> {
    let mut body = response.into_stream();
    while let Some(chunk) = in_time(body.try_next()).await? {
        if let Err(cause) = sink.write_all(&chunk) {
            return Ok(Err(cause));
        }
    }
    Ok(Ok(sink))
}
